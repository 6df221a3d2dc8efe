"""ONNX files. `layer` needs no onnx package, so nothing that does is imported until a file is read."""

from pathlib import Path

from lstmext.formats import Constants
from lstmext.ir.spec import Spec


def read(path: Path, select: str | None, constants: Constants) -> Spec:
    from lstmext.formats.graph import reading
    from lstmext.formats.onnx.file import graph_of

    return reading.read(graph_of(path), select, constants)
