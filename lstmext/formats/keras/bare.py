"""Files of weights alone, whose layers have to be told from their arrays and joined by `select`."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

from lstmext.errors import ModelError, listed, located, warn
from lstmext.formats import selection
from lstmext.formats.keras import layers
from lstmext.formats.keras.containers import Layer, Saved, release
from lstmext.formats.keras.weights import Weights
from lstmext.formats.linear import Spec, spec_of, width_given
from lstmext.ir.stages import Dense, Embedding, Recurrent, Stage

_CLASSES = (None, "lstm", "rnn", "bidirectional", "time_distributed", "dense", "embedding")
_WITHOUT_EFFECT = re.compile("input|dropout|noise")  # in the name that Keras gives such a layer


def read(saved: Saved, select: str | None, path: Path) -> Spec:
    held = [name for name, weights in saved.weights.items() if weights]
    if select is None and (len(held) != 1 or not _is_lstm(saved.weights[held[0]])):
        raise _refusal(saved, held)
    names = held if select is None else _stored_names(saved, selection.split(select))
    spec = _chain(saved, names)

    gates = _default_gate(saved.version)
    if saved.version == "2.2.4-tf":
        gates += " (as in TensorFlow 2; TensorFlow 1.13 to 1.15 write the same version and have hard_sigmoid)"
    message = (
        f"{path} holds weights alone, so Keras's defaults are assumed: tanh and {gates} in an LSTM, no activation in "
        "a Dense, and no mask, go_backwards or merge mode. Load the full .keras file to be sure"
    )
    left_out = [name for name in held if name not in names]
    if not saved.groups:
        selection.warn_of_skipped(_skipped(saved, names))
    elif left_out and len(held) - len(left_out) > 1:
        message += f". It has no order either, so select skips {listed(left_out)}, which may lie between those named"
    warn(message)
    return spec


def _default_gate(version: str) -> str:
    """Stand-alone Keras changed it in 2.3, and TensorFlow in 2.0, whose Keras is 2.2.4-tf."""
    return "hard_sigmoid" if (0,) < release(version) < (2, 3) and version != "2.2.4-tf" else "sigmoid"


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
    held = [name for name, weights in saved.weights.items() if weights]
    stages: list[Stage] = []
    for name in names:
        with located(f"the layer {name!r}"):
            stages += _stages(saved, name, not stages) if name in held else [layers.word(name, held, saved.version)]
    return spec_of(stages, True)


def _stages(saved: Saved, name: str, first: bool) -> list[Stage]:
    """Read a layer with Keras's defaults."""
    weights, kind = saved.weights[name], saved.groups[name].kind if saved.groups else None
    if kind not in _CLASSES:
        raise ModelError(f"its class, {kind}, is not supported")

    def lstm(half: Weights) -> dict[str, Any]:
        defaults = {"activation": "tanh", "recurrent_activation": _default_gate(saved.version)}
        return {"class_name": "LSTM", "config": {**defaults, "return_sequences": True, "use_bias": len(half) > 2}}

    may_be_table = first and len(weights) == 1 and kind is None and "kernel" not in weights.names
    if _is_lstm(weights) and len(weights) > 3:
        forward, backward = map(lstm, weights.halves())
        layer = Layer("Bidirectional", {"layer": forward, "backward_layer": backward, "merge_mode": "concat"}, [])
    elif _is_lstm(weights):
        layer = Layer("LSTM", lstm(weights)["config"], [])
    elif kind == "embedding" or "embeddings" in weights.names or may_be_table:
        layer = Layer("Embedding", {}, [])
    else:
        layer = Layer("Dense", {"activation": "linear", "use_bias": len(weights) > 1}, [])
    return layers.stages_of(layer, weights, saved.version)


def _is_lstm(weights: Weights) -> bool:
    matrices = [array for array in weights.arrays.values() if array.ndim == 2]
    return len(matrices) in (2, 4) and any(array.shape[1] == 4 * len(array) for array in matrices)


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
    stages, problems = {}, {}
    for name in held:
        try:
            stages[name] = _stages(saved, name, False)[0]
        except ModelError as error:
            problems[name] = f"{name} ({error})"
    suggestion = selection.first_working(partial(_tried, saved), _candidates(saved, held, stages))
    if suggestion is None and any(isinstance(stage, Recurrent) for stage in stages.values()):
        return ModelError(
            "the names of its layers are ambiguous, or their weights do not fit; load the full .keras file"
        )
    if suggestion is None:
        refused = [problems[name] for name in problems if _is_lstm(saved.weights[name])]
        contents = listed((f"{name} ({shapes})" for name, shapes in parts.items()), 30) or "none"
        return ModelError(f"no layer has an LSTM's weights that can be run; there are {listed(refused, 3) or contents}")
    reason = "the file does not record how its layers connect, where `final` belongs, or a Dense's activation"
    if problems:
        kinds = ((saved.groups[name].kind if saved.groups else None) or re.sub(r"_\d+$", "", name) for name in problems)
        reason += f". These layers are not supported: {selection.counted(kinds)}"
    return selection.needed(reason, parts, suggestion)


def _tried(saved: Saved, select: str) -> Spec:
    return _chain(saved, _stored_names(saved, selection.split(select)))


def _candidates(saved: Saved, held: list[str], stages: dict[str, Stage]) -> Iterator[str]:
    """The whole model where its order can be told, and then less of it."""
    order = _order_by_width(stages) if saved.groups else held
    if saved.groups and len(order) < len(held):  # what is left over could belong anywhere
        order = []
    lstms = [name for name in held if isinstance(stages.get(name), Recurrent)]
    runs = []
    if lstms and order:
        first = order.index(next(name for name in order if name in lstms))
        ends = range(min(len(order), first + layers.MOST_SUGGESTED), first, -1)
        runs = [order[start:end] for start in dict.fromkeys((0, first)) for end in ends]
    for run in [*runs, *([name] for name in lstms)]:
        yield ",".join(run)
        if saved.groups:
            yield ",".join(saved.groups[name].own_name for name in run)


def _order_by_width(stages: dict[str, Stage]) -> list[str]:
    """Follow the widths while they leave no choice. Layers of one class are numbered in order."""

    def width_taken(stage: Stage) -> int | None:
        if isinstance(stage, Recurrent):
            return int(stage.cells[0].input_weights.shape[1])
        return int(stage.weights.shape[1]) if isinstance(stage, Dense) else None

    queues: dict[str, list[str]] = {}
    for name in stages:
        queues.setdefault(re.sub(r"_\d+$", "", name), []).append(name)
    given, order = [width_given(stage) for stage in stages.values()], list[str]()
    while waiting := [queue for queue in queues.values() if queue]:
        if order:
            fitting = [queue for queue in waiting if width_taken(stages[queue[0]]) == width_given(stages[order[-1]])]
        else:
            fitting = [queue for queue in waiting if width_taken(stages[queue[0]]) not in given]
        if len(fitting) > 1 or not (fitting or order):  # a head follows the LSTMs far more often than it leads them
            fitting = [queue for queue in fitting or waiting if isinstance(stages[queue[0]], Recurrent | Embedding)]
        if len(fitting) != 1:
            break
        order.append(fitting[0].pop(0))
    return order
