"""Which of a model's layers read which, for what `select` skips and what is suggested."""

from __future__ import annotations

from itertools import pairwise

from lstmext.formats.keras.files.config import Layer, Ref, refs_in


def between(model: Layer, names: list[str]) -> list[str]:
    """Return the layers that data passes through on its way from one of `names` to the next."""
    sources = _sources(model)
    readers, found = _readers(sources), set()
    for before, after in pairwise(name for name in names if name in sources):
        found |= _reached(readers, before) & _reached(sources, after)
    return [name for name in sources if name in found and name not in names]


def runs(model: Layer, usable: list[str]) -> list[list[str]]:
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
