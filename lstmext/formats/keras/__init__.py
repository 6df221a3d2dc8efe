"""Keras 1, 2 and 3: .keras and its folder, legacy .h5, a model's JSON beside its weights, and weights alone."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from lstmext.errors import ModelError
from lstmext.formats import KERAS_JSON, START, is_folder
from lstmext.formats.keras.files import containers, shards
from lstmext.formats.keras.files.config import Layer, leaves, unwrapped
from lstmext.formats.keras.model import read_model
from lstmext.formats.keras.walk import Walker
from lstmext.formats.trace.fuse.reroll import alike
from lstmext.io.sources import Source, start_of
from lstmext.ir.spec import Spec

# Each of these releases treats some mask in a way of its own.
_RELEASES_OF_KERAS_3 = ("3.15.0", "3.16.0", "3.0.0", "3.3.0", "3.4.0", "3.8.0", "3.10.0")


def read(source: Source, select: str | None, weights: Source | None = None) -> Spec:
    """What only a select or a refusal needs is imported then, which keeps the usual load short."""
    if isinstance(source, Path) and (is_folder(source) or source.name == "saved_model.pb"):
        return _of_saved(containers.read_folder(source), select)
    if (start := start_of(source, START)).startswith(b"PK"):
        return _of_saved(containers.read_archive(source), select)
    if KERAS_JSON.match(start):
        from lstmext.formats.keras import pairing

        return _of_saved(pairing.with_weights(source, weights), select)
    saved = containers.read_hdf5(contents := shards.read_whole(source))
    if saved.model is None and select is None:
        from lstmext.formats.keras import pairing

        if pair := pairing.with_architecture(source, contents):
            try:
                return _of_saved(pair[1], None)
            except ModelError as error:  # A select of the weights alone would lose the layers' settings.
                advice = f". To select a part, load {pair[0].name}" * hasattr(error, "suggestion")
                raise ModelError(
                    f"with the layers in {pair[0].name}, {getattr(error, 'reason', error)}{advice}"
                ) from None
    return _of_saved(saved, select)


def _of_saved(saved: containers.Saved, select: str | None) -> Spec:
    if (model := saved.model) is None:
        from lstmext.formats.keras import weights_only

        return weights_only.read(saved, select)
    spec = _in_any_release(model, select) if saved.version == "3" else _of_model(model, Walker(saved.version), select)
    return replace(spec, stateful=any(unwrapped(layer).config.get("stateful") is True for layer in model.walk()))


def _in_any_release(model: Layer, select: str | None) -> Spec:
    """Keras 3's JSON does not record its release, so a model with masks must mean the same in each."""
    usual, *others = _RELEASES_OF_KERAS_3
    spec = _of_model(model, Walker(usual), select)

    def agrees(version: str) -> bool:
        with suppress(ModelError):
            nodes = _of_model(model, Walker(version), select).nodes
            pairs = zip(nodes, spec.nodes, strict=False)
            return len(nodes) == len(spec.nodes) and all(
                a.reads == b.reads and alike(a.stage, b.stage) for a, b in pairs
            )
        return False

    if any(map(_has_mask, model.walk())) and not all(map(agrees, others)):
        raise ModelError(
            "releases of Keras 3 differ in where they send this model's masks, and its JSON records no release. "
            "Load it in Keras, and call model.save('model.keras') or lstmext.from_keras(model)"
        )
    return spec


def _has_mask(layer: Layer) -> bool:
    given = leaves([value for call in layer.calls for key, value in call.options.items() if key.endswith("mask")])
    return layer.kind == "Masking" or bool(layer.config.get("mask_zero")) or any(one is not None for one in given)


def _of_model(model: Layer, walker: Walker, select: str | None) -> Spec:
    if select is not None:
        from lstmext.formats.keras.suggestion import read_selected

        return read_selected(model, walker, select)
    try:
        return read_model(model, walker)
    except ModelError as error:
        from lstmext.formats.keras.suggestion import refusal

        raise refusal(model, walker, str(error)) from None
