"""Keras 1, 2 and 3: .keras, legacy .h5, and files of weights alone."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from lstmext.errors import ModelError
from lstmext.formats.common import selection
from lstmext.formats.keras import topology, weights_only
from lstmext.formats.keras.files import containers
from lstmext.formats.keras.files.config import RECURRENT, Layer, layer_of, release
from lstmext.formats.keras.layers.core import WITHOUT_EFFECT
from lstmext.formats.keras.model import read_model
from lstmext.formats.keras.select import MOST_SUGGESTED, Selection
from lstmext.formats.keras.walk import Walker
from lstmext.ir.spec import Spec


def read(path: Path, select: str | None) -> Spec:
    saved = containers.read(path)
    if (model := saved.model) is None:
        return weights_only.read(saved, select)
    return replace(_of_model(model, saved.version, select), stateful=any(map(_is_stateful, model.walk())))


def _is_stateful(layer: Layer) -> bool:
    inner = layer_of(layer.config["layer"]) if layer.kind == "Bidirectional" and "layer" in layer.config else layer
    return inner.config.get("stateful") is True


def _of_model(model: Layer, version: str, select: str | None) -> Spec:
    walker = Walker(version)
    if select is None:
        try:
            return read_model(model, walker)
        except ModelError as error:
            raise _refusal(model, walker, str(error)) from None
    chain = Selection(model, names := selection.split(select), walker)
    spec, matter = chain.spec(), _that_matter(model, version)
    skipped = {name: model.parts[name] for name in topology.between(model, list(names)) if name in matter}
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


def _refusal(model: Layer, walker: Walker, reason: str) -> ModelError:
    problems = {name: list(walker.problems(layer)) for name, layer in model.parts.items()}
    if unsupported := [problem for each in problems.values() for problem in each]:
        reason += f". In all, these are not supported: {selection.counted(unsupported)}"
    usable = [name for name in problems if not problems[name]]
    alone = (f"{name}:mask=False" for name in usable if _is_recurrent(model.parts[name]))  # Lengths can stand in.
    candidates = itertools.chain(_candidates(model, usable, walker), alone)
    suggestion = selection.first_working(
        lambda text: Selection(model, selection.split(text), walker).spec(), candidates
    )
    parts = {name: layer.kind for name, layer in model.parts.items() if layer.kind != "InputLayer"}
    return selection.SelectNeeded(reason, parts, suggestion) if suggestion else ModelError(reason)


def _is_recurrent(layer: Layer) -> bool:
    return any(part.kind in RECURRENT for part in layer.walk())


def _candidates(model: Layer, usable: list[str], walker: Walker) -> Iterator[str]:
    """Yield each unbroken stretch around an LSTM, with as much of the head as possible."""
    matter = _that_matter(model, walker.version)
    for whole_run in topology.runs(model, usable):
        run = [name for name in whole_run if name in matter]
        for first in [number for number, name in enumerate(run) if _is_recurrent(model.parts[name])]:
            for start in dict.fromkeys((0, first)):
                for end in range(min(len(run), start + MOST_SUGGESTED), first, -1):
                    yield ",".join(run[start:end])
