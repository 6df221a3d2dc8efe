"""ONNX files. `recurrent_weights` must work without the onnx package, so that is imported only to read a file."""

from collections.abc import Iterator
from contextlib import contextmanager

from lstmext.errors import InputError, ModelError, warn
from lstmext.formats import Constants
from lstmext.io.sources import Source
from lstmext.ir.spec import Spec


def read(source: Source, select: str | None, constants: Constants) -> Spec:
    from lstmext.formats.graph import importer
    from lstmext.formats.onnx.file import graph_of, model_in

    with checked_on_failure(source):
        spec = importer.read(graph_of(model_in(source), source), select, constants)
    if spec.dequantised:
        warn(
            f"{source} has integer weights, which were dequantised to run in float32. Where the file also rounds the "
            "data, lstmext does not, so ONNX Runtime's results differ by that rounding"
        )
    return spec


@contextmanager
def checked_on_failure(source: Source) -> Iterator[None]:
    """Our code trusts a file to follow ONNX's schemas.

    Checking that takes longer than most loads, so it is done only after a failure, to tell a file's fault from ours.
    """
    try:
        yield
    except (ModelError, InputError, MemoryError, Warning):
        raise
    except Exception:
        from lstmext.formats.onnx.file import check_valid

        check_valid(source)
        raise
