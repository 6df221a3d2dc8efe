"""Files of weights alone, whose layers have to be told from their arrays and joined by `select`."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import NamedTuple

from lstmext.errors import ModelError, listed, located
from lstmext.formats.common import selection
from lstmext.formats.common.selection import ACTIVATION, POOLING, Word
from lstmext.formats.keras import own_code
from lstmext.formats.keras.defaults import cell_in, with_defaults, with_settings
from lstmext.formats.keras.files.config import RECURRENT, Layer
from lstmext.formats.keras.files.containers import Saved
from lstmext.formats.keras.select import MOST_SUGGESTED, Selection
from lstmext.formats.keras.walk import Walker
from lstmext.ir.spec import Spec

_WITHOUT_EFFECT = re.compile("input|dropout|noise")  # Keras's name for such a layer has one of these.
_MASKING = "masking"
_FULL_FILE = "If you can build the model, load these weights into it, and use lstmext.from_keras or save a .keras file"
_OWN_CLASS = "The model is a subclass, whose code lstmext.from_keras can follow"
_NOTES = {
    POOLING: [
        f"Replace {POOLING} by what follows the last recurrent layer:",
        "  all      return_sequences=True, straight into the next layer",
        "  final    return_sequences=False, which is the default",
        "  mean     GlobalAveragePooling1D()",
        "  max      GlobalMaxPooling1D()",
    ],
    ACTIVATION: [f'Replace {ACTIVATION} by relu for Dense(activation="relu") and so on, or identity for none.'],
}


class _Part(NamedTuple):
    kind: str
    takes: int | None  # It takes this many features, or with None, tokens.
    gives: int


def read(saved: Saved, select: str | None) -> Spec:
    held = [name for name, weights in saved.weights.items() if weights]
    if select is None and (len(held) != 1 or saved.has_masking or not cell_in(saved.weights[held[0]])):
        raise _refusal(saved, held)
    names = [Word(held[0])] if select is None else _stored_names(saved, selection.split(select))
    spec = _chain(saved, names, is_trial=False)
    if select and saved.has_masking and _MASKING not in names:
        selection.check_skipped(select, {_MASKING: "Masking"})
    if select and not saved.groups:
        selection.check_skipped(select, _skipped(saved, names))
    elif select and sum(name in names for name in held) > 1:  # The file has no order, so any layer may lie between.
        own_names = any(name not in saved.weights for name in selection.split(select) if name not in selection.BUILT_IN)
        left_out = {saved.groups[name].own_name if own_names else name: name for name in held if name not in names}
        selection.check_skipped(select, {shown: str(saved.weights[name]) for shown, name in left_out.items()})
    return spec


def _stored_names(saved: Saved, names: list[Word]) -> list[Word]:
    """Keras 3 numbers its groups afresh, so a layer's own name may be another layer's group."""
    owners = {name: [key for key, group in saved.groups.items() if group.own_name == name] for name in names}
    chosen = [name for name in names if name in saved.weights or owners[name]]
    are_groups = all(name in saved.weights for name in chosen)
    if not all(owners[name] for name in chosen):
        return names
    if any(len(owners[name]) > 1 or (are_groups and owners[name] != [name]) for name in chosen):
        stored = listed(f"{group.own_name} as {key}" for key, group in saved.groups.items())
        raise ModelError(f"select is ambiguous: the file stores {stored}; load the full .keras file")
    return [Word(owners[name][0], name.settings) if owners[name] else name for name in names]


def _chain(saved: Saved, names: list[Word], is_trial: bool = True) -> Spec:
    """A trial only shows whether the layers fit together, which no setting changes."""
    parts = {name: Layer("", {}) for name, weights in saved.weights.items() if weights}  # A message lists these.
    for number, name in enumerate(names):
        if name in parts:
            with located(f"the layer {name!r}"):
                layer = with_defaults(saved, name, is_first=not number)
                parts[name] = layer if is_trial else with_settings(layer, name, saved.version)
    for name in (name for name in names if name == _MASKING and name not in parts):
        parts[name] = Layer("Masking", {"mask_value": 0.0, **name.only(["mask_value"])})
    words = [
        Word(name, {"mask": name.settings["mask"]} if "mask" in name.settings else {}) if name in parts else name
        for name in names
    ]
    return Selection(Layer("Sequential", {}, parts=parts), words, Walker(saved.version)).spec()


def _part(saved: Saved, name: str) -> _Part:
    layer = with_defaults(saved, name, is_first=False)
    takes = Walker(saved.version).runnable(layer).width
    if layer.kind in RECURRENT:
        return _Part(layer.kind, takes, _chain(saved, [Word(name)]).values[-1].width)
    return _Part(layer.kind, takes, max(layer.weights.arrays.values(), key=lambda array: array.ndim).shape[-1])


def _skipped(saved: Saved, names: list[Word]) -> dict[str, str]:
    """Return the layers that select skips. One without weights is known only by name, so any word may stand for it."""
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
    stored = _stored_names(saved, names := selection.split(suggestion))
    words = _outline(names, [known[name].kind for name in stored])
    words = [_MASKING] * (saved.has_masking and known[stored[0]].kind != "Embedding") + words
    left_out = [name for name in known if name not in stored]
    notes = [line for word in _NOTES if word in words or left_out for line in _NOTES[word]]
    notes.append("Give any setting that was not the default after its layer, as in lstm:activation=relu.")
    notes += selection.open_order(
        {name: known[key].takes for name, key in zip(names, stored, strict=True)} if saved.groups else {}
    )
    if left_out:
        notes.append(f"It leaves out {listed(left_out, 8)}. Name each in its place, with POOLING and ACTIVATION.")
    if saved.own_class:
        way_out = own_code.advice([saved.own_class]).replace("from_keras(model)", "from_keras(model, example)")
        return selection.SelectNeeded(reason, parts, ",".join(words), _OWN_CLASS, notes, way_out)
    return selection.SelectNeeded(reason, parts, ",".join(words), _FULL_FILE, notes)


def _outline(names: list[Word], kinds: list[str]) -> list[str]:
    """Return the names, with a placeholder for each thing that the file leaves open."""
    top, words = max(place for place, kind in enumerate(kinds) if kind in RECURRENT), list[str]()
    for place, (name, kind) in enumerate(zip(names, kinds, strict=True)):
        words += [name] + [POOLING] * (place == top < len(names) - 1) + [ACTIVATION] * (kind == "Dense")
    return words


def _tried(saved: Saved, select: str) -> Spec:
    return _chain(saved, _stored_names(saved, selection.split(select)))


def _candidates(saved: Saved, held: list[str], known: dict[str, _Part]) -> Iterator[str]:
    """Yield the whole model where its order can be told, and then less of it."""
    placeable = {name: part for name, part in known.items() if "Norm" not in part.kind}  # A norm fits either side.
    order = _order_by_width(placeable) if saved.groups else held
    if saved.groups and len(order) < len(held):  # What is left over could belong anywhere.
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
        if len(fitting) > 1 or not (fitting or order):  # A head follows the LSTMs far more often than it leads them.
            fitting = [queue for queue in fitting or waiting if known[queue[0]].kind in (*RECURRENT, "Embedding")]
        if len(fitting) != 1:
            break
        order.append(fitting[0].pop(0))
    return order
