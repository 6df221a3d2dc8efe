"""A reader for each kind of layer. It checks the settings and weights once, and gives a function for each call."""

from __future__ import annotations

from typing import NamedTuple

from lstmext.formats.keras.files.config import Layer
from lstmext.formats.keras.layers import convolution, core, merging, norms, recurrent, reshaping
from lstmext.formats.keras.layers.settings import Apply, Reading, unsupported

READERS = core.READERS | norms.READERS | merging.READERS | reshaping.READERS | convolution.READERS | recurrent.READERS


class Runnable(NamedTuple):
    apply: Apply
    width: int | None  # of the features that it takes, where its weights show that


def read(layer: Layer, version: str) -> Runnable:
    if layer.kind not in READERS:
        raise unsupported(layer.kind)
    reading = Reading(layer, version)
    apply = READERS[layer.kind](reading)
    reading.finish()
    return Runnable(apply, reading.width)
