"""TFLite files."""

from __future__ import annotations

from lstmext.errors import warn
from lstmext.formats import Constants
from lstmext.formats.common import selection
from lstmext.formats.graph import importer
from lstmext.formats.tflite.file import File
from lstmext.io.sources import Source
from lstmext.ir.spec import Spec
from lstmext.ir.stages import Activation

_WORDS = selection.BUILT_IN | {"leaky_relu": Activation("leaky_relu", 0.2)}  # That is TensorFlow's slope.


def read(path: Source, select: str | None, constants: Constants) -> Spec:
    file = File(path.read_bytes())
    spec = importer.read(file.main_graph(), select, constants, _WORDS)
    if spec.dequantised:
        warn(
            f"{path} has int8 weights, which were dequantised to run in float32. TFLite also rounds the data as it "
            "goes, so its results differ by that rounding"
        )
    return spec
