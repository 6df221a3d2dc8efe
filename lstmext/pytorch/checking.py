"""Holds a model against the module that it was exported from. A port's name ends in its tensor's place."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from lstmext.arrays import Array, real_array
from lstmext.backends.signature import alone_or_all, each_output
from lstmext.errors import InputError, warn
from lstmext.pytorch.calling import outputs_of, tensors_in
from lstmext.runtime.model import LSTM

TOLERANCE = 1e-4  # of an output's largest value, or of 1; float32 rounding stays far below, and a wrong reading above
OTHER_VALUES = (-1.0, 0.125)  # times the example; a trace keeps only the branch that the example took


def disagreement(model: LSTM, module: Any, arguments: tuple[Any, ...]) -> str | None:
    error, reading = _least_error(model, module, arguments, 1.0)
    if not error <= TOLERANCE:
        problem = f"differs from it by {error:.2g}" if np.isfinite(error) else "does not fit its shapes"
        return (
            "on the example, it gives NaN" if np.isnan(error) else f"on the example, the model that was read {problem}"
        )
    for factor in OTHER_VALUES:
        with suppress(AssertionError, ValueError, RuntimeError):  # the module may refuse such values
            if _least_error(model, module, arguments, factor)[0] > TOLERANCE:
                return "what it computes depends on the example's values, as through an if, which an export can't keep"
    for larger in _at_other_sizes(model, arguments):
        with suppress(AssertionError, ValueError, RuntimeError, IndexError):  # either may take one size alone
            if _least_error(model, module, larger, 1.0, reading)[0] > TOLERANCE:
                shapes = [tuple(tensors_in(one)[0].shape) for one in (larger, arguments)]
                warn("the model differs from the module on an x of shape {}, so keep to {}".format(*shapes))
                break
    if reading:
        layout = "(batch, time, features)" if model.batch_first else "(time, batch, features)"
        warn(f"the model takes and gives sequences as {layout}, unlike the module")
    return None


def _at_other_sizes(model: LSTM, arguments: tuple[Any, ...]) -> Iterator[tuple[Any, ...]]:
    """The example with each axis doubled, as if it were the rows and as if the steps. An export fixes `x.size(1)`."""
    given, places = tensors_in(arguments), [_place(port.name) for port in model.inputs]

    def doubled(at: int, axis: int, is_time: bool) -> Any:
        one = given[at]
        if at in places:
            fits = one.shape[axis : axis + 1] == given[places[0]].shape[axis : axis + 1]
            return one.repeat_interleave(2, axis) if fits else one
        if is_time:
            return one if one.is_floating_point() else 2 * one  # a state, or lengths
        return one.repeat_interleave(2, int(one.ndim == 3))

    for axis in range(given[places[0]].ndim):
        for is_time in (False, True)[: 1 + (len(given) > len(places))]:
            yield _with_tensors(arguments, (doubled(at, axis, is_time) for at in range(len(given))))


def _least_error(
    model: LSTM, module: Any, arguments: tuple[Any, ...], factor: float, known: int | None = None
) -> tuple[float, int]:
    """Over the readings, or in the known one. Tensors that are no inputs are lengths, or a state, tried at zero."""
    given, places = tensors_in(arguments), [_place(port.name) for port in model.inputs]
    tried = [one * factor * (at in places) if one.is_floating_point() else one for at, one in enumerate(given)]
    outputs = outputs_of(module, _with_tensors(arguments, iter(tried)))
    wanted = [_array(outputs[_place(port.name)]) for port in model.outputs]
    if not all(np.isfinite(part).all() for part in wanted):
        return np.nan, 0
    lengths = [_array(one) for at, one in enumerate(given) if at not in places and not one.is_floating_point()]

    def error_of(xs: Sequence[Array]) -> float:
        y, _ = model(alone_or_all(xs), lengths=alone_or_all(lengths) if lengths else None)
        return max(map(_error, each_output(y), wanted))

    readings = list(_readings(model, [_array(tried[at]) for at in places]))
    if known is not None:
        return error_of(readings[known]), known
    least = np.inf
    for number, xs in enumerate(readings):
        with suppress(InputError):
            if (least := min(least, error_of(xs))) <= TOLERANCE:
                return least, number
    return least, 0


def _with_tensors(value: Any, tensors: Iterator[Any]) -> Any:
    if isinstance(value, dict):
        return {name: _with_tensors(part, tensors) for name, part in value.items()}
    if isinstance(value, tuple | list):
        return tuple([_with_tensors(part, tensors) for part in value])
    return next(tensors) if tensors_in(value) else value


def _array(tensor: Any) -> Array:
    return real_array("a tensor of the module", tensor.cpu(), InputError)


def _place(name: str) -> int:
    return int(name[1:] or 0)


def _readings(model: LSTM, xs: Sequence[Array]) -> Iterator[list[Array]]:
    """The example in each layout that a module may have, starting with ours."""
    timed = [port.kind == "sequence" for port in model.inputs]
    yield list(xs)
    yield [x.swapaxes(1, 2) if has and x.ndim == 3 else x for x, has in zip(xs, timed, strict=True)]
    yield [x[None] if has else x for x, has in zip(xs, timed, strict=True)]  # one step for each call
    yield [x[..., None] if has else x for x, has in zip(xs, timed, strict=True)]


def _error(y: Array, wanted: Array) -> float:
    """Ours has the features last, and drops a reshape at the end."""
    if y.size != wanted.size:
        return np.inf
    forms = [y, y.swapaxes(1, 2), y.swapaxes(0, 1)] if y.ndim == 3 else [y]
    largest = max(1, np.abs(wanted).max(initial=0))
    return float(
        min(np.nan_to_num(np.abs(form.ravel() - wanted.ravel()).max(), nan=np.inf) for form in forms) / largest
    )
