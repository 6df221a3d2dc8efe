"""How a Keras model's layers connect."""

from __future__ import annotations

from itertools import pairwise
from typing import Any, NamedTuple

from lstmext.errors import ModelError, listed
from lstmext.formats.keras.containers import Layer, Saved


class Output(NamedTuple):
    layer: str
    position: int  # after 0 come an LSTM's states


def chain_of(saved: Saved) -> tuple[list[str], set[str]]:
    """The names of the layers from the input to the output, and of those whose final h is what goes on."""
    layers = saved.layers or {}
    if saved.outputs is None:
        return list(layers), set()
    outputs = _outputs_in(saved.outputs)
    ends = [*dict.fromkeys(output for output in outputs if output.position == 0)]
    if len(ends) > 1:
        raise ModelError(f"the model has the outputs {listed(end.layer for end in ends)}, but can have only one y")
    chain: list[str] = []
    final_of: set[str] = set()

    def follow(source: Output) -> None:
        if source.position and (source.position, layers[source.layer].kind) != (1, "LSTM"):
            raise ModelError(f"the data path goes through a state of {source.layer!r} that can only be returned")
        if source.layer in chain:
            raise ModelError(f"the layer {source.layer!r} is part of a loop")
        chain.insert(0, source.layer)
        final_of.update([source.layer] * source.position)

    follow(ends[0] if ends else min(reversed(outputs), key=lambda output: output.position))
    while layers[chain[0]].kind != "InputLayer":
        name, layer = chain[0], layers[chain[0]]
        if len(layer.calls) != 1:
            raise ModelError(f"the layer {name!r} is called {len(layer.calls)} times")
        inputs, options = arguments(layer)
        if constant := [key for key in ("mask", "initial_state") if _is_constant(options.get(key))]:
            raise ModelError(f"the layer {name!r} is called with a constant {constant[0]}, which is not supported")
        source, *states = inputs + _outputs_in(options.pop("initial_state", None))
        takes_state = layer.kind in ("LSTM", "Bidirectional")
        if not all(takes_state and layers[state.layer].kind == "InputLayer" for state in states):
            sources = listed(output.layer for output in (source, *states))
            raise ModelError(f"the layer {name!r} ({layer.kind}) reads {sources}, but a model must be one chain")
        if unknown := [key for key, value in options.items() if value and key != "mask"]:
            raise ModelError(f"the layer {name!r} is called with {listed(unknown)}, which is not supported")
        follow(source)
    if apart := [output.layer for output in outputs if output.layer not in chain]:
        raise ModelError(f"the output of {listed(apart)} is not on the way to y")
    return chain, final_of


def mask_given(layer: Layer) -> list[Output]:
    return _outputs_in(arguments(layer)[1].get("mask"))


def between(saved: Saved, names: list[str]) -> list[str]:
    """The layers that data passes through on its way from one of `names` to the next."""
    sources = _sources(saved)
    readers, found = _readers(sources), set()
    for before, after in pairwise(name for name in names if name in sources):
        found |= _reached(readers, before) & _reached(sources, after)
    return [name for name in sources if name in found and name not in names]


def runs(saved: Saved, usable: list[str]) -> list[list[str]]:
    """Cut `usable` into stretches in which each layer reads the one before, and nothing else does."""
    layers, sources = saved.layers or {}, _sources(saved)
    readers, found = _readers(sources), dict[str, list[str]]()  # by their last layers
    for name in usable:
        inputs, options = arguments(layers[name])
        is_plain = not any(source.position for source in inputs) and not options.get("training")
        follows = is_plain and len(sources[name]) == 1 and readers[sources[name][0]] == [name]
        found[name] = [*(found.pop(sources[name][0], []) if follows else []), name]
    return sorted(found.values(), key=lambda run: usable.index(run[0]))


def _sources(saved: Saved) -> dict[str, list[str]]:
    """What each layer reads, apart from masks."""
    layers = saved.layers or {}
    if saved.outputs is None:
        return {name: [before] * bool(before) for before, name in pairwise(["", *layers])}
    sources = {}
    for name, layer in layers.items():
        mask = mask_given(layer)
        sources[name] = [source.layer for source in _every_input(layer) if source not in mask]
    return sources


def _every_input(layer: Layer) -> list[Output]:
    calls = (arguments(layer, number) for number in range(len(layer.calls)))
    return [source for inputs, options in calls for source in inputs + _outputs_in(options)]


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


def arguments(layer: Layer, number: int = 0) -> tuple[list[Output], dict[str, Any]]:
    call = layer.calls[number] if layer.calls else []
    if isinstance(call, dict):
        return _outputs_in(call["args"]), dict(call["kwargs"])
    call = [call] if call and isinstance(call[0], str) else call  # Keras 2: [layer, call, position, options] each
    return _outputs_in(call), {key: value for entry in call for options in entry[3:] for key, value in options.items()}


def _is_constant(part: Any) -> bool:
    """Whether any of an argument is a value stored in the file, and not some layer's output."""
    if isinstance(part, dict) and part.get("class_name") == "__tuple__":
        part = part["config"]["value"] if "config" in part else part["items"]
    if isinstance(part, list) and not any(isinstance(item, str) for item in part[:1]):
        return any(map(_is_constant, part))
    return part is not None and not _outputs_in(part)


def _outputs_in(part: Any) -> list[Output]:
    if isinstance(part, dict):
        return _outputs_in(part.get("keras_history") or list(part.values()))
    if not isinstance(part, list):
        return []
    if len(part) >= 3 and isinstance(part[0], str) and isinstance(part[1], int):
        return [Output(part[0], part[2])]
    return [output for item in part for output in _outputs_in(item)]
