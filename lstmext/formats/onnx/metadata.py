"""What an ONNX file says of itself and of its inputs and outputs, under the names that ONNX Runtime has for that."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from lstmext.errors import ModelError
from lstmext.formats.onnx.protos import ModelProto, TensorProto, dtype_of

_NO_VERSION = 2**63 - 1  # ONNX Runtime gives this for a file that records none.


class NodeArg(NamedTuple):
    name: str
    type: str  # It reads as in "tensor(float)".
    shape: list[int | str | None]  # An open size is its name, or None if it has none.


class ModelMetadata(NamedTuple):
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


class Declaration(NamedTuple):
    arg: NodeArg
    dtype: np.dtype[Any]
    sizes: tuple[int | None, ...] | None  # It is None if the file does not give the rank.


def metadata_of(model: ModelProto) -> ModelMetadata:
    version = model.model_version if model.HasField("model_version") else _NO_VERSION
    custom = {entry.key: entry.value for entry in model.metadata_props}
    graph = model.graph
    return ModelMetadata(
        model.producer_name, graph.name, model.domain, model.doc_string, graph.doc_string, version, custom
    )


def declarations_of(model: ModelProto) -> tuple[list[Declaration], list[Declaration]]:
    """Return those of the inputs and of the outputs. Older files list their weights among the inputs too."""
    stored = {tensor.name for tensor in model.graph.initializer}
    inputs = [value for value in model.graph.input if value.name not in stored]
    return list(map(_declaration, inputs)), list(map(_declaration, model.graph.output))


def _declaration(value: Any) -> Declaration:
    tensor = value.type.tensor_type
    if not tensor.elem_type or (dtype := dtype_of(tensor.elem_type)).kind not in "biuf":
        raise ModelError(f"{value.name!r} is not declared as a tensor of numbers")
    sizes = tuple(dim.dim_value if dim.dim_value > 0 else None for dim in tensor.shape.dim)
    shape = [size or dim.dim_param or None for size, dim in zip(sizes, tensor.shape.dim, strict=True)]
    arg = NodeArg(value.name, f"tensor({TensorProto.DataType.Name(tensor.elem_type).lower()})", shape)
    return Declaration(arg, dtype, sizes if tensor.HasField("shape") else None)
