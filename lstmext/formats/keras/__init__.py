"""Keras 2 and 3: .keras, legacy .h5, and files of weights alone."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from pathlib import Path

from lstmext.errors import ModelError, located, warn
from lstmext.formats import selection
from lstmext.formats.chain import spec_of
from lstmext.formats.keras import containers, layers, topology
from lstmext.formats.keras.containers import Saved
from lstmext.spec import Masking, Pooling, Spec, Stage


def read(path: Path, select: str | None) -> Spec:
    saved = containers.read(path)
    if saved.layers is None:
        return _read_bare_weights(saved, select, path)
    if select is not None:
        spec = _read_layers(saved, names := selection.split(select))
        if spec.masking and (doubt := topology.lost_mask(saved, names)):
            warn(f"{doubt}; here the mask reaches every selected layer")
        return spec
    parts = {name: layer.kind for name, layer in saved.layers.items() if layer.kind != "InputLayer"}
    try:
        chain, final_of = topology.chain_of(saved)
        spec = _read_layers(saved, chain, final_of)
        topology.check_masks(saved, chain, spec.masking)
    except ModelError as error:
        for name in parts:
            if selection.works(partial(_read_layers, saved, [name])):
                raise selection.needed(str(error), parts, name) from None
        raise
    if spec.masking and (doubt := topology.lost_mask(saved, chain)):
        reason = f"{doubt}. Selecting every layer masks them all, as earlier releases do, and unlike Keras 3.16"
        raise selection.needed(reason, parts, ",".join(name for name in chain if name in parts))
    return spec


def _read_layers(saved: Saved, names: list[str], final_of: Collection[str] = ()) -> Spec:
    assert saved.layers is not None
    stages: list[Stage] = []
    masking = None
    for name in names:
        if name not in saved.layers:
            stage = selection.built_in(name, saved.layers)
            if stages[-1:] != [stage]:
                stages.append(stage)
            elif stage != Pooling("final"):  # which a layer without return_sequences has kept already
                raise ModelError(f"select names {name!r}, but the layer before it applies that itself")
            continue
        layer = saved.layers[name]
        with located(f"the layer {name!r} ({layer.kind})"):
            if masking and layer.kind == "Embedding":
                raise ModelError("Keras drops a Masking layer's mask here; use mask_zero, or select without Masking")
            if (mask_value := layers.mask_value(layer)) is not None:
                if stages or masking:
                    raise ModelError("a mask is supported only where it reads the model's input")
                masking = Masking(mask_value)
            if masking and not any(isinstance(stage, Pooling) for stage in stages):
                masking = layers.masking_after(layer, masking)
            stages += layers.stages_of(layer, saved.weights.get(name, []), saved.version)
            stages += [Pooling("final")] * (name in final_of and stages[-1] != Pooling("final"))
    spec = replace(spec_of(stages, True), masking=masking)
    if not spec.layers:
        raise ModelError("there is no LSTM layer")
    return spec


def _read_bare_weights(saved: Saved, select: str | None, path: Path) -> Spec:
    weights = saved.weights
    names = list(weights) if select is None else selection.split(select)
    if select is None and (len(weights) != 1 or not layers.looks_like_lstm(*weights.values())):
        parts = {name: ", ".join(" x ".join(map(str, array.shape)) for array in weights[name]) for name in weights}
        if lstms := [name for name in weights if layers.looks_like_lstm(weights[name])]:
            raise selection.needed("the file does not record how its layers connect", parts, lstms[0])
        raise ModelError(f"no layer has an LSTM's weights; there are {parts or 'none'}")

    # Keras 3 numbers its groups afresh, so a layer's own name may be another layer's group.
    own_names = {own: group for group, own in saved.own_names.items() if group in weights}
    chosen = [name for name in names if name in weights or name in own_names]
    if select is not None and all(name in own_names for name in chosen):
        if all(name in weights for name in chosen) and any(own_names[name] != name for name in chosen):
            raise ModelError(f"select is ambiguous: the layers are stored as {own_names}; load the full .keras file")
        weights = {own: weights[group] for own, group in own_names.items()}

    stages: list[Stage] = []
    for name in names:
        with located(f"the layer {name!r}"):
            found = weights.get(name)
            stages += (
                layers.guess_stages(found, saved.version, first=not stages)
                if found
                else [selection.built_in(name, weights)]
            )
    warn(
        f"{path} holds weights alone, so Keras's defaults are assumed: tanh and "
        f"{layers.default_gate(saved.version)} in an LSTM, no activation in a Dense, and no mask, go_backwards or "
        "merge mode. Load the full .keras file to be sure"
    )
    return spec_of(stages, True)
