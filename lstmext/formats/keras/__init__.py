"""Keras 1, 2 and 3: .keras, legacy .h5, and files of weights alone."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from lstmext.errors import ModelError, warn
from lstmext.formats import selection
from lstmext.formats.keras import bare, containers, topology, whole
from lstmext.formats.keras.config import RECURRENT, Layer, layer_of, release
from lstmext.formats.keras.layers.core import WITHOUT_EFFECT
from lstmext.formats.keras.selecting import MOST_SUGGESTED, Chain
from lstmext.formats.keras.tracing import Tracer
from lstmext.ir.spec import Spec


def read(path: Path, select: str | None) -> Spec:
    saved = containers.read(path)
    if (model := saved.model) is None:
        return bare.read(saved, select, path)
    return replace(_of_model(model, saved.version, select), stateful=any(map(_is_stateful, model.walk())))


def _is_stateful(layer: Layer) -> bool:
    inner = layer_of(layer.config["layer"]) if layer.kind == "Bidirectional" and "layer" in layer.config else layer
    return inner.config.get("stateful") is True


def _of_model(model: Layer, version: str, select: str | None) -> Spec:
    tracer = Tracer(version)
    if select is None:
        try:
            return whole.read(model, tracer)
        except ModelError as error:
            raise _refusal(model, tracer, str(error)) from None
    chain = Chain(model, names := selection.split(select), tracer)
    spec, matter = chain.spec(), _that_matter(model, version)
    selection.warn_of_skipped(
        {name: model.parts[name].kind for name in topology.between(model, names) if name in matter}
    )
    if chain.doubt:
        warn(chain.doubt)
    return spec


def _that_matter(model: Layer, version: str) -> set[str]:
    """Keras 2's Identity does, where there is a mask for it to end."""
    has_mask = any(layer.kind == "Masking" or layer.config.get("mask_zero") for layer in model.walk())
    idle = set(WITHOUT_EFFECT) - ({"Identity"} if has_mask and release(version) < (3,) else set())
    return {name for name, layer in model.parts.items() if layer.kind not in idle}


def _refusal(model: Layer, tracer: Tracer, reason: str) -> ModelError:
    problems = {name: list(tracer.problems(layer)) for name, layer in model.parts.items()}
    if unsupported := [problem for each in problems.values() for problem in each]:
        reason += f". In all, these are not supported: {selection.counted(unsupported)}"
    usable = [name for name in problems if not problems[name]]
    suggestion = selection.first_working(partial(_without_doubt, model, tracer), _candidates(model, usable, tracer))
    if not suggestion:  # a lone LSTM can do without its mask, given lengths
        alone = (name for name in usable if _is_recurrent(model.parts[name]))
        suggestion = selection.first_working(lambda name: Chain(model, selection.split(name), tracer).spec(), alone)
    parts = {name: layer.kind for name, layer in model.parts.items() if layer.kind != "InputLayer"}
    return selection.needed(reason, parts, suggestion) if suggestion else ModelError(reason)


def _is_recurrent(layer: Layer) -> bool:
    return any(part.kind in RECURRENT for part in layer.walk())


def _without_doubt(model: Layer, tracer: Tracer, select: str) -> Spec:
    spec = (chain := Chain(model, selection.split(select), tracer)).spec()
    if chain.doubt:
        raise ModelError(chain.doubt)
    return spec


def _candidates(model: Layer, usable: list[str], tracer: Tracer) -> Iterator[str]:
    """Each unbroken stretch around an LSTM, with as much of the head as possible."""
    matter = _that_matter(model, tracer.version)
    for whole_run in topology.runs(model, usable):
        run = [name for name in whole_run if name in matter]
        for first in [number for number, name in enumerate(run) if _is_recurrent(model.parts[name])]:
            for start in dict.fromkeys((0, first)):
                for end in range(min(len(run), start + MOST_SUGGESTED), first, -1):
                    yield ",".join(run[start:end])
