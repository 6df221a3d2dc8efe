"""How a Keras model's layers connect."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

from lstmext.errors import ModelError, listed
from lstmext.formats.keras.containers import Layer, Saved
from lstmext.spec import Masking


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
        inputs, options = _arguments(layer)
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


def check_masks(saved: Saved, chain: list[str], masking: Masking | None) -> None:
    """Keras 3 spells out the mask that Masking or mask_zero makes. Any other is the user's own."""
    layers = saved.layers or {}
    for name in chain:
        for source in _outputs_in(_arguments(layers[name])[1].get("mask")):
            maker = layers[source.layer]
            if maker.kind == "Any":
                maker = layers[_arguments(maker)[0][0].layer]
            compared = maker.calls[0]["args"] if maker.kind == "NotEqual" else [None, None]
            if not masking or compared[1] != masking.value or _outputs_in(compared[0]) != [Output(chain[0], 0)]:
                raise ModelError(f"the layer {name!r} is given a mask that comes from neither Masking nor mask_zero")


def lost_mask(saved: Saved, names: list[str]) -> str | None:
    """Why an LSTM may not have seen the mask: Keras 3.16 drops it at these layers, and 3.15 and earlier pass it on."""
    kinds = {name: layer.kind for name in names if (layer := (saved.layers or {}).get(name))}
    droppers = [name for name, kind in kinds.items() if kind in ("LSTM", "Bidirectional", "TimeDistributed")]
    missed = [name for name in droppers[1:] if kinds[name] != "TimeDistributed"]
    if missed and [int(number) for number in re.findall(r"\d+", saved.version)[:2]] >= [3, 16]:
        return f"Keras 3.16 loses the mask between {droppers[0]!r} and {missed[0]!r}, and {saved.version} saved this"
    return None


def _arguments(layer: Layer) -> tuple[list[Output], dict[str, Any]]:
    call = layer.calls[0] if layer.calls else []
    if isinstance(call, dict):
        return _outputs_in(call["args"]), dict(call["kwargs"])
    call = [call] if call and isinstance(call[0], str) else call  # Keras 2: [layer, call, position, options] each
    return _outputs_in(call), {key: value for entry in call for options in entry[3:] for key, value in options.items()}


def _outputs_in(part: Any) -> list[Output]:
    if isinstance(part, dict):
        return _outputs_in(part.get("keras_history") or list(part.values()))
    if not isinstance(part, list):
        return []
    if len(part) >= 3 and isinstance(part[0], str) and isinstance(part[1], int):
        return [Output(part[0], part[2])]
    return [output for item in part for output in _outputs_in(item)]
