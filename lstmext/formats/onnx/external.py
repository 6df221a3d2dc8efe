"""The tensors that an ONNX model keeps in files beside it."""

import os
from pathlib import Path

from lstmext.errors import ModelError, located
from lstmext.formats.onnx.protos import GraphProto, TensorProto, is_external
from lstmext.io.files import check_start


def load_external_data(graph: GraphProto, folder: Path | None) -> None:
    in_nodes = [attribute.t for node in graph.node for attribute in node.attribute if attribute.HasField("t")]
    for tensor in filter(is_external, (*graph.initializer, *in_nodes)):
        from onnx.external_data_helper import ExternalDataInfo

        location = ExternalDataInfo(tensor).location
        with located(f"its external data {location!r}"):
            if folder is None:
                raise ModelError("bytes have no folder in which to find it; pass the model's path instead")
            _load(tensor, folder, Path(location))


def _load(tensor: TensorProto, folder: Path, location: Path) -> None:
    from onnx import checker, external_data_helper, numpy_helper

    path, fits = folder / location, True
    try:
        external_data_helper.load_external_data_for_tensor(tensor, str(folder))
        numpy_helper.to_array(tensor)
    except checker.ValidationError as error:  # The onnx package keeps external data to the model's folder.
        if not location.is_absolute() and ".." not in location.parts and not os.path.lexists(path):
            raise ModelError(f"the file is missing; it belongs at {path}") from error
        raise ModelError(f"it must be a plain file in the model's own folder: {error}") from error
    except ValueError:
        fits = False
    with path.open("rb") as file:
        check_start(file.read(64), ModelError)  # A Git LFS pointer's text is long enough to pass for a small tensor.
    if not fits:
        size = path.stat().st_size
        raise ModelError(f"the file is cut short, or is another model's: its {size:,} bytes don't hold {tensor.name!r}")
