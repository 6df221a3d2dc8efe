"""What a `select` may skip in a Keras model, and the select to suggest for one that can't be run whole."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from itertools import pairwise

from lstmext.errors import ModelError
from lstmext.formats.common import selection
from lstmext.formats.keras import own_code
from lstmext.formats.keras.files.config import RECURRENT, Layer, Ref, refs_in, release
from lstmext.formats.keras.layers.core import WITHOUT_EFFECT
from lstmext.formats.keras.select import MOST_SUGGESTED, Selection
from lstmext.formats.keras.walk import Walker
from lstmext.ir.spec import Spec

_MOST_STARTS = 4  # A suggestion is tried from the model's start, and from so many layers before an LSTM.


def read_selected(model: Layer, walker: Walker, select: str) -> Spec:
    names = selection.split(select)
    spec, matter = Selection(model, names, walker).spec(), _that_matter(model, walker.version)
    skipped = {name: model.parts[name] for name in _between(model, list(names)) if name in matter}
    selection.check_skipped(select, {name: one.kind for name, one in skipped.items() if _word_for(one) not in names})
    return spec


def _word_for(layer: Layer) -> object:
    """Return the word of select that does what a layer does, if there is one."""
    words = {"GlobalAveragePooling1D": "mean", "GlobalMaxPooling1D": "max", "Flatten": "flatten"}
    return layer.config.get("activation") if layer.kind == "Activation" else words.get(layer.kind)


def _that_matter(model: Layer, version: str) -> set[str]:
    """Return the layers that have an effect. Keras 2's Identity has one, if there is a mask for it to end."""
    has_mask = any(layer.kind == "Masking" or layer.config.get("mask_zero") for layer in model.walk())
    idle = set(WITHOUT_EFFECT) - ({"Identity"} if has_mask and release(version) < (3,) else set())
    return {name for name, layer in model.parts.items() if layer.kind not in idle}


def refusal(model: Layer, walker: Walker, reason: str) -> ModelError:
    problems = {name: list(walker.problems(layer)) for name, layer in model.parts.items()}
    if unsupported := [problem for each in problems.values() for problem in each]:
        reason += f". In all, these are not supported: {selection.counted(unsupported)}"
    way_out = own_code.advice_for(model, unsupported)
    usable = [name for name in problems if not problems[name]]
    alone = (f"{name}:mask=False" for name in usable if _is_recurrent(model.parts[name]))  # Lengths can stand in.
    candidates = itertools.chain(_candidates(model, usable, walker), alone)
    suggestion = selection.first_working(
        lambda text: Selection(model, selection.split(text), walker).spec(), candidates
    )
    parts = {name: layer.kind for name, layer in model.parts.items() if layer.kind != "InputLayer"}
    if suggestion:
        return selection.SelectNeeded(reason, parts, suggestion, way_out=way_out)
    return ModelError(f"{reason}. {way_out}" if way_out else reason)


def _is_recurrent(layer: Layer) -> bool:
    return any(part.kind in RECURRENT for part in layer.walk())


def _candidates(model: Layer, usable: list[str], walker: Walker) -> Iterator[str]:
    """Yield each unbroken stretch around an LSTM, with as much of the head as possible."""
    matter = _that_matter(model, walker.version)
    for whole_run in _runs(model, usable):
        run = [name for name in whole_run if name in matter]
        for first in [number for number, name in enumerate(run) if _is_recurrent(model.parts[name])]:
            for start in dict.fromkeys((0, *range(max(first - _MOST_STARTS, 0), first + 1))):
                for end in range(min(len(run), start + MOST_SUGGESTED), first, -1):
                    yield ",".join(run[start:end])


def _between(model: Layer, names: list[str]) -> list[str]:
    """Return the layers that data passes through on its way from one of `names` to the next."""
    sources = _sources(model)
    readers, found = _readers(sources), set()
    for before, after in pairwise(name for name in names if name in sources):
        found |= _reached(readers, before) & _reached(sources, after)
    return [name for name in sources if name in found and name not in names]


def _runs(model: Layer, usable: list[str]) -> list[list[str]]:
    """Cut `usable` into stretches in which each layer reads the one before, and nothing else does."""
    sources = _sources(model)
    readers, found = _readers(sources), dict[str, list[str]]()  # Each run goes by its last layer.
    for name in usable:
        layer = model.parts[name]
        is_plain = not any(ref.position for ref in _data(layer))
        is_plain &= not any(call.options.get("training") for call in layer.calls)
        follows = is_plain and len(sources[name]) == 1 and readers[sources[name][0]] == [name]
        found[name] = [*(found.pop(sources[name][0], []) if follows else []), name]
    places = {name: place for place, name in enumerate(usable)}
    return sorted(found.values(), key=lambda run: places[run[0]])


def _data(layer: Layer) -> list[Ref]:
    """Return what a layer reads, apart from masks."""
    return refs_in([[call.args, call.options | {"mask": None}] for call in layer.calls])


def _sources(model: Layer) -> dict[str, list[str]]:
    return {name: [ref.layer for ref in _data(layer)] for name, layer in model.parts.items()}


def _readers(sources: dict[str, list[str]]) -> dict[str, list[str]]:
    readers: dict[str, list[str]] = {name: [] for name in sources}
    for name in sources:
        for source in sources[name]:
            readers.setdefault(source, []).append(name)
    return readers


def _reached(edges: dict[str, list[str]], start: str) -> set[str]:
    found, front = set[str](), {start}
    while front := {name for each in front for name in edges.get(each, [])} - found:
        found |= front
    return found
