"""A reader for each kind of layer. It checks the settings and weights once, and gives a function for each call."""

from __future__ import annotations

from typing import NamedTuple

from lstmext.formats.keras.calls import Forward
from lstmext.formats.keras.files.config import Layer
from lstmext.formats.keras.layers import attention, convolution, core, merging, norms, recurrent, reshaping
from lstmext.formats.keras.layers.settings import Settings, unsupported

_KINDS = (core, norms, merging, reshaping, convolution, attention, recurrent)
READERS = {kind: reader for module in _KINDS for kind, reader in module.READERS.items()}


class Runnable(NamedTuple):
    forward: Forward
    width: int | None  # It takes this many features, where its weights show that.


def read(layer: Layer, version: str) -> Runnable:
    if layer.kind not in READERS:
        raise unsupported(layer.kind)
    settings = Settings(layer, version)
    forward = READERS[layer.kind](settings)
    settings.finish()
    return Runnable(forward, settings.width)
