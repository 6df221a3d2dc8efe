"""Settles whether a model of a module is right at other lengths than its example's.

An export at the example's shapes turns each size into a number. So the module is exported again with its length free,
and the reader follows that length or refuses. What neither export can show is what Python itself did with the length.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from lstmext.errors import ModelError
from lstmext.ir.checks import prepare
from lstmext.ir.spec import Spec
from lstmext.pytorch.calling import is_script
from lstmext.pytorch.checking import BY_ROWS, BY_VALUES, Example
from lstmext.pytorch.exporting import NotExported, spec_of
from lstmext.pytorch.watching import INDEX, TRUTH, NotTraced, Place, Watch, is_harmless, watch
from lstmext.runtime.agreement import with_steps
from lstmext.runtime.model import model_of

_TRIED: tuple[Callable[[int], int], ...] = (lambda n: max(1, n // 2), lambda n: n + 1, lambda n: 2 * n + 1)
_FAR = 1000  # a loop in Python is also tried this much longer, since it may treat its later turns differently


def with_length_rule(fixed: Spec, example: Example) -> Spec:
    """Return a spec that takes any length if that proves right, or else `fixed`, held to the example's length."""
    pinned = replace(fixed, length_rule="only")
    here = _watched(example, example.arguments)
    for place, escape in here.escapes.items():
        if escape.from_data and not is_harmless(example.module, example.arguments, here, place):
            raise ModelError(f"{BY_VALUES} ({place})")
    _check_branches_on_rows(example, here)
    if not example.time_axes:
        return replace(fixed, length_rule="example")
    try:
        longer = _watched(example, example.resized(_TRIED[-1]))
    except NotTraced:  # the module itself takes no other length
        return pinned

    loops = longer.operations != here.operations
    for place in _changing(here, longer):
        way = here.escapes[place].way
        if not (
            is_harmless(example.module, example.arguments, here, place) if way == TRUTH else loops and way == INDEX
        ):
            return pinned
    if loops:  # the reader has rolled the steps up, and no export can leave their number free
        candidates, tried = [fixed], (*_TRIED, lambda n: n + _FAR)
    else:
        candidates, tried = _without_loops(fixed, example, here.pool_sizes != longer.pool_sizes), _TRIED
    for spec in candidates:
        model = model_of(prepare(spec), "auto")
        if all(example.agrees(model, example.resized(steps)) for steps in (int, *tried)):
            return spec if spec.length_rule == "only" else replace(spec, length_rule="example")
    return pinned


def _watched(example: Example, arguments: tuple[object, ...]) -> Watch:
    """TorchScript runs no Python and exports its branches as they are, so there is nothing to watch in it."""
    return Watch({}) if is_script(example.module) else watch(example.module, arguments, example.places)


def _changing(here: Watch, there: Watch) -> list[Place]:
    """Return the places at which Python reads a size that differs between two calls."""
    sizes = {place: escape.sizes for place, escape in there.escapes.items()}
    return [place for place, escape in here.escapes.items() if escape.sizes != sizes.get(place, frozenset())]


def _check_branches_on_rows(example: Example, here: Watch) -> None:
    """Refuse a branch on the number of rows, unless it is another way to the same numbers, such as a squeeze."""
    if not (example.has_rows and here.escapes):
        return
    try:
        wider = _watched(example, example.with_more_rows())
    except NotTraced:  # the module itself takes no other number of rows
        return
    for place in _changing(here, wider):
        is_branch = here.escapes[place].way == TRUTH
        if is_branch and not is_harmless(example.module, example.arguments, here, place, same_graph=False):
            raise ModelError(f"{BY_ROWS} ({place})")


def _without_loops(fixed: Spec, example: Example, pools_by_length: bool) -> list[Spec]:
    """Return the specs that may be right at any length. There are none if the reader can't follow the length.

    Where an operator takes the length as a setting, as in max_pool1d(y, y.size(2)), the exporter fails or keeps the
    example's. The reader makes that a pool of any length, but only from the fixed export.
    """
    if pools_by_length:
        return [fixed]
    try:
        free = spec_of(example.module, example.arguments, example.time_axes)
    except NotExported:
        return [fixed]
    except ModelError:
        return []
    return [with_steps(free, {one.name: one.steps for one in fixed.inputs}), fixed]
