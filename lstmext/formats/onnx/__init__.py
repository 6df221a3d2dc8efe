"""ONNX files. `recurrent_weights` must work without the onnx package, so that is imported only to read a file."""

from pathlib import Path

from lstmext.errors import InputError, ModelError, warn
from lstmext.formats import Constants
from lstmext.ir.spec import Spec


def read(path: Path, select: str | None, constants: Constants) -> Spec:
    from lstmext.formats.graph import importer
    from lstmext.formats.onnx.file import check_valid, graph_of

    try:
        spec = importer.read(graph_of(path), select, constants)
    except (ModelError, InputError, MemoryError, Warning):
        raise
    except Exception:
        # Our code trusts a file to follow ONNX's schemas. Checking that takes longer than most loads, so it is done
        # only now, to tell a file's fault from one of ours.
        check_valid(path)
        raise
    if spec.dequantised:
        warn(
            f"{path} has integer weights, which were dequantised to run in float32. Where the file also rounds the "
            "data, lstmext does not, so ONNX Runtime's results differ by that rounding"
        )
    return spec
