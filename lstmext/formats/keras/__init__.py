"""Keras 1, 2 and 3: .keras, legacy .h5, and files of weights alone."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from lstmext.errors import ModelError
from lstmext.formats.keras.files import containers
from lstmext.formats.keras.files.config import Layer, layer_of
from lstmext.formats.keras.model import read_model
from lstmext.formats.keras.walk import Walker
from lstmext.ir.spec import Spec


def read(path: Path, select: str | None) -> Spec:
    """What only a select or a refusal needs is imported then, which keeps the usual load short."""
    saved = containers.read(path)
    if (model := saved.model) is None:
        from lstmext.formats.keras import weights_only

        return weights_only.read(saved, select)
    return replace(_of_model(model, Walker(saved.version), select), stateful=any(map(_is_stateful, model.walk())))


def _of_model(model: Layer, walker: Walker, select: str | None) -> Spec:
    if select is not None:
        from lstmext.formats.keras.suggestion import read_selected

        return read_selected(model, walker, select)
    try:
        return read_model(model, walker)
    except ModelError as error:
        from lstmext.formats.keras.suggestion import refusal

        raise refusal(model, walker, str(error)) from None


def _is_stateful(layer: Layer) -> bool:
    inner = layer_of(layer.config["layer"]) if layer.kind == "Bidirectional" and "layer" in layer.config else layer
    return inner.config.get("stateful") is True
