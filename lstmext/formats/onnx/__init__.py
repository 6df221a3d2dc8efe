"""ONNX files. `layer` needs no onnx package, so nothing that does is imported until a file is read."""

from pathlib import Path

from lstmext.errors import warn
from lstmext.formats import Constants
from lstmext.ir.spec import Spec


def read(path: Path, select: str | None, constants: Constants) -> Spec:
    from lstmext.formats.graph import importer
    from lstmext.formats.onnx.file import graph_of

    spec = importer.read(graph_of(path), select, constants)
    if spec.dequantised:
        warn(
            f"{path} has integer weights, which were dequantised to run in float32. Where the file also rounds the "
            "data, lstmext does not, so ONNX Runtime's results differ by that rounding"
        )
    return spec
