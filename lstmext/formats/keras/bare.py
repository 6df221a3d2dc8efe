"""Files of weights alone, whose layers have to be told from their arrays and joined by `select`."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from lstmext.errors import ModelError, listed, located, warn
from lstmext.formats import selection
from lstmext.formats.keras.config import RECURRENT, Layer
from lstmext.formats.keras.containers import Saved
from lstmext.formats.keras.defaults import cell_in, default_gate, is_cudnn, with_defaults
from lstmext.formats.keras.selecting import MOST_SUGGESTED, Chain
from lstmext.formats.keras.tracing import Tracer
from lstmext.ir.spec import Spec

_WITHOUT_EFFECT = re.compile("input|dropout|noise")  # in the name that Keras gives such a layer


class _Part(NamedTuple):
    kind: str
    takes: int | None  # features; None for tokens
    gives: int


def read(saved: Saved, select: str | None, path: Path) -> Spec:
    held = [name for name, weights in saved.weights.items() if weights]
    if select is None and (len(held) != 1 or not cell_in(saved.weights[held[0]])):
        raise _refusal(saved, held)
    names = held if select is None else _stored_names(saved, selection.split(select))
    spec = _chain(saved, names)

    gates = default_gate(saved.version)
    cells = [saved.weights[name] for name in held if name in names and cell_in(saved.weights[name])]
    if all(map(is_cudnn, cells)):
        gates = "sigmoid"
    elif saved.version == "2.2.4-tf":
        gates += " (as in TensorFlow 2; TensorFlow 1.13 to 1.15 write the same version and have hard_sigmoid)"
    message = (
        f"{path} holds weights alone, so Keras's defaults are assumed: tanh and {gates} in an LSTM or GRU, no "
        "activation in a Dense, epsilon 0.001 in a norm, and no mask, go_backwards or merge mode. "
        "Load the full .keras file to be sure"
    )
    left_out = [name for name in held if name not in names]
    if not saved.groups:
        selection.warn_of_skipped(_skipped(saved, names))
    elif left_out and len(held) - len(left_out) > 1:
        message += f". It has no order either, so select skips {listed(left_out)}, which may lie between those named"
    warn(message)
    return spec


def _stored_names(saved: Saved, names: list[str]) -> list[str]:
    """Keras 3 numbers its groups afresh, so a layer's own name may be another layer's group."""
    owners = {name: [key for key, group in saved.groups.items() if group.own_name == name] for name in names}
    chosen = [name for name in names if name in saved.weights or owners[name]]
    are_groups = all(name in saved.weights for name in chosen)
    if not all(owners[name] for name in chosen):
        return names
    if any(len(owners[name]) > 1 or (are_groups and owners[name] != [name]) for name in chosen):
        stored = listed(f"{group.own_name} as {key}" for key, group in saved.groups.items())
        raise ModelError(f"select is ambiguous: the file stores {stored}; load the full .keras file")
    return [owners[name][0] if owners[name] else name for name in names]


def _chain(saved: Saved, names: list[str]) -> Spec:
    parts = {name: Layer("", {}) for name, weights in saved.weights.items() if weights}  # for a message to list
    for number, name in enumerate(names):
        if name in parts:
            with located(f"the layer {name!r}"):
                parts[name] = with_defaults(saved, name, is_first=not number)
    return Chain(Layer("Sequential", {}, parts=parts), names, Tracer(saved.version)).spec()


def _part(saved: Saved, name: str) -> _Part:
    layer = with_defaults(saved, name, is_first=False)
    takes = Tracer(saved.version).runnable(layer).width
    if layer.kind in RECURRENT:
        return _Part(layer.kind, takes, _chain(saved, [name]).values[-1].width)
    return _Part(layer.kind, takes, max(layer.weights.arrays.values(), key=lambda array: array.ndim).shape[-1])


def _skipped(saved: Saved, names: list[str]) -> dict[str, str]:
    """Of a layer without weights only the name is known, so any word of `select` may stand for it."""
    order, skipped = list(saved.weights), {}
    for (start, before), (end, after) in pairwise(pair for pair in enumerate(names) if saved.weights.get(pair[1])):
        for name in order[order.index(before) + 1 : order.index(after)]:
            if name not in names and (saved.weights[name] or (end == start + 1 and not _WITHOUT_EFFECT.search(name))):
                skipped[name] = str(saved.weights[name]) or "no weights"
    return skipped


def _refusal(saved: Saved, held: list[str]) -> ModelError:
    parts = {name: str(saved.weights[name]) for name in held}
    known, problems = {}, {}
    for name in held:
        try:
            known[name] = _part(saved, name)
        except ModelError as error:
            problems[name] = f"{name} ({error})"
    suggestion = selection.first_working(partial(_tried, saved), _candidates(saved, held, known))
    if suggestion is None and any(part.kind in RECURRENT for part in known.values()):
        return ModelError(
            "the names of its layers are ambiguous, or their weights do not fit; load the full .keras file"
        )
    if suggestion is None:
        refused = [problems[name] for name in problems if cell_in(saved.weights[name])]
        contents = listed((f"{name} ({shapes})" for name, shapes in parts.items()), 30) or "none"
        return ModelError(f"no layer has an LSTM's weights that can be run; there are {listed(refused, 3) or contents}")
    reason = "the file does not record how its layers connect, where `final` belongs, or a Dense's activation"
    if problems:
        kinds = ((saved.groups[name].kind if saved.groups else None) or re.sub(r"_\d+$", "", name) for name in problems)
        reason += f". These layers are not supported: {selection.counted(kinds)}"
    return selection.needed(reason, parts, suggestion)


def _tried(saved: Saved, select: str) -> Spec:
    return _chain(saved, _stored_names(saved, selection.split(select)))


def _candidates(saved: Saved, held: list[str], known: dict[str, _Part]) -> Iterator[str]:
    """The whole model where its order can be told, and then less of it."""
    placeable = {name: part for name, part in known.items() if "Norm" not in part.kind}  # a norm fits either side
    order = _order_by_width(placeable) if saved.groups else held
    if saved.groups and len(order) < len(held):  # what is left over could belong anywhere
        order = []
    lstms = [name for name in held if name in known and known[name].kind in RECURRENT]
    runs = []
    if lstms and order:
        first = order.index(next(name for name in order if name in lstms))
        ends = range(min(len(order), first + MOST_SUGGESTED), first, -1)
        runs = [order[start:end] for start in dict.fromkeys((0, first)) for end in ends]
    for run in [*runs, *([name] for name in lstms)]:
        yield ",".join(run)
        if saved.groups:
            yield ",".join(saved.groups[name].own_name for name in run)


def _order_by_width(known: dict[str, _Part]) -> list[str]:
    """Follow the widths while they leave no choice. Layers of one class are numbered in order."""
    queues: dict[str, list[str]] = {}
    for name in known:
        queues.setdefault(re.sub(r"_\d+$", "", name), []).append(name)
    given, order = [part.gives for part in known.values()], list[str]()
    while waiting := [queue for queue in queues.values() if queue]:
        if order:
            fitting = [queue for queue in waiting if known[queue[0]].takes == known[order[-1]].gives]
        else:
            fitting = [queue for queue in waiting if known[queue[0]].takes not in given]
        if len(fitting) > 1 or not (fitting or order):  # a head follows the LSTMs far more often than it leads them
            fitting = [queue for queue in fitting or waiting if known[queue[0]].kind in (*RECURRENT, "Embedding")]
        if len(fitting) != 1:
            break
        order.append(fitting[0].pop(0))
    return order
