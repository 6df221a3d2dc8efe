"""Keras 2 and 3: .keras, legacy .h5, and files of weights alone."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from lstmext.errors import ModelError, located, warn
from lstmext.formats import selection
from lstmext.formats.keras import bare, containers, layers, masks, topology
from lstmext.formats.keras.containers import Layer, Saved
from lstmext.formats.linear import Pooling, Spec, spec_of
from lstmext.ir.stages import FINAL, Stage


def read(path: Path, select: str | None) -> Spec:
    saved = containers.read(path)
    if saved.layers is None:
        return bare.read(saved, select, path)
    if select is not None:
        spec, mask = _read_layers(saved, names := selection.split(select))
        skipped = {name: saved.layers[name] for name in topology.between(saved, names)}
        selection.warn_of_skipped({name: layer.kind for name, layer in skipped.items() if _matters(saved, layer)})
        if mask.doubt:
            here = "the mask reaches every selected layer" if mask.masking else "there is no mask, so pass lengths="
            warn(f"{mask.doubt}; here {here}")
        return spec
    try:
        chain, final_of = topology.chain_of(saved)
        spec, mask = _read_layers(saved, chain, final_of)
    except ModelError as error:
        raise _refusal(saved, str(error)) from None
    if mask.lost_in_3_16:
        reason = f"{mask.doubt}. Selecting every layer masks them all, as earlier releases do, and unlike Keras 3.16"
        every = ",".join(name for name in chain if name in _parts(saved))
        if selection.works(lambda: _read_layers(saved, selection.split(every))[0]):
            raise selection.needed(reason, _parts(saved), every)
    if mask.doubt:
        raise _refusal(saved, mask.doubt)
    return spec


def _read_layers(saved: Saved, names: list[str], final_of: Collection[str] = ()) -> tuple[Spec, masks.Mask]:
    assert saved.layers is not None
    stages: list[Stage] = []
    on_sequences = names  # the layers that a mask could reach
    for number, name in enumerate(names):
        if name in saved.layers:
            layer = saved.layers[name]
            with located(f"the layer {name!r} ({layer.kind})"):
                stages += layers.stages_of(layer, saved.weights[name], saved.version)
            stages += [FINAL] * (name in final_of and stages[-1] != FINAL)
        elif stages[-1:] != [stage := layers.word(name, saved.layers, saved.version)]:
            stages.append(stage)
        elif stage != FINAL:  # which a layer without return_sequences has kept already
            raise ModelError(f"select names {name!r}, but the layer before it applies that itself")
        if stages and isinstance(stages[-1], Pooling):
            on_sequences = on_sequences[: number + 1]
    mask = masks.mask_of(saved, names, on_sequences)
    spec = replace(spec_of(stages, True), masking=mask.masking)
    if not spec.layers:
        raise ModelError("there is no LSTM layer")
    return spec, mask


def _parts(saved: Saved) -> dict[str, str]:
    return {name: layer.kind for name, layer in (saved.layers or {}).items() if layer.kind != "InputLayer"}


def _matters(saved: Saved, layer: Layer) -> bool:
    has_mask = any(layers.mask_value(each) is not None for each in (saved.layers or {}).values())
    return layer.kind not in layers.WITHOUT_EFFECT or (has_mask and masks.ends_mask(layer, saved.version))


def _refusal(saved: Saved, reason: str) -> ModelError:
    usable, unsupported = [], []
    for name, layer in (saved.layers or {}).items():
        try:
            layers.stages_of(layer, saved.weights[name], saved.version)
            usable.append(name)
        except ModelError as error:
            if not masks.is_mask_operation(layer):
                unsupported.append(error.what if isinstance(error, layers.Unsupported) else f"unreadable {layer.kind}")
    if unsupported:
        reason += f". In all, these are not supported: {selection.counted(unsupported)}"
    suggestion = selection.first_working(partial(_without_doubt, saved), _candidates(saved, usable))
    if not suggestion:  # a lone LSTM can do without its mask, given lengths
        alone = (name for name in usable if _parts(saved).get(name) in layers.RECURRENT)
        suggestion = selection.first_working(lambda name: _read_layers(saved, selection.split(name))[0], alone)
    return selection.needed(reason, _parts(saved), suggestion) if suggestion else ModelError(reason)


def _without_doubt(saved: Saved, select: str) -> Spec:
    spec, mask = _read_layers(saved, selection.split(select))
    if mask.doubt:
        raise ModelError(mask.doubt)
    return spec


def _candidates(saved: Saved, usable: list[str]) -> Iterator[str]:
    """Each unbroken stretch around an LSTM, with as much of the head as possible."""
    known = saved.layers or {}
    for whole_run in topology.runs(saved, usable):
        run = [name for name in whole_run if _matters(saved, known[name])]
        for first in [number for number, name in enumerate(run) if known[name].kind in layers.RECURRENT]:
            for start in dict.fromkeys((0, first)):
                for end in range(min(len(run), start + layers.MOST_SUGGESTED), first, -1):
                    yield ",".join(run[start:end])
