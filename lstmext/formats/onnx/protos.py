"""ONNX's generated protobuf classes, and the plain values in them.

Importing the onnx package takes several times as long as a whole short run, and most files need only these classes.
So their module is run by itself, and the package is imported for what is rare. Protobuf keeps one class for each kind
of message, so these are the package's own, whether that is imported before or after.
"""

from __future__ import annotations

import math
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from lstmext.arrays import Array

__all__ = ["AttributeProto", "GraphProto", "ModelProto", "NodeProto", "TensorProto"]


def _generated_module() -> ModuleType:
    package = find_spec("onnx")
    spec = package and PathFinder.find_spec("onnx.onnx_ml_pb2", package.submodule_search_locations)
    if not (spec and spec.loader):
        raise ImportError("the onnx package is missing, or lacks its module onnx_ml_pb2")
    spec.loader.exec_module(module := module_from_spec(spec))
    return module


if TYPE_CHECKING:
    from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto
else:
    AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto = map(vars(_generated_module()).get, __all__)

# NumPy's own types, and the field that holds a tensor's numbers if its raw_data does not. Float16's holds bits.
_TYPES: dict[int, tuple[str, str | None]] = {
    TensorProto.FLOAT: ("float32", "float_data"),
    TensorProto.DOUBLE: ("float64", "double_data"),
    TensorProto.INT64: ("int64", "int64_data"),
    TensorProto.INT32: ("int32", "int32_data"),
    TensorProto.FLOAT16: ("float16", None),
    TensorProto.INT8: ("int8", None),
    TensorProto.UINT8: ("uint8", None),
    TensorProto.BOOL: ("bool", None),
}
_SINGLES: dict[int, str] = {
    AttributeProto.FLOAT: "f",
    AttributeProto.INT: "i",
    AttributeProto.STRING: "s",
    AttributeProto.TENSOR: "t",
    AttributeProto.GRAPH: "g",
}
_LISTS: dict[int, str] = {
    AttributeProto.FLOATS: "floats",
    AttributeProto.INTS: "ints",
    AttributeProto.STRINGS: "strings",
}


def dtype_of(element_type: int) -> np.dtype[Any]:
    if element_type in _TYPES:
        return np.dtype(_TYPES[element_type][0])
    from onnx import helper

    return helper.tensor_dtype_to_np_dtype(element_type)


def is_external(tensor: TensorProto) -> bool:
    return tensor.data_location == TensorProto.EXTERNAL


def array_of(tensor: TensorProto) -> Array:
    """The onnx package reads a tensor that is rare or whose size is wrong, and says what is wrong with it."""
    if tensor.data_type in _TYPES and not (is_external(tensor) or tensor.HasField("segment")):
        name, field = _TYPES[tensor.data_type]
        dtype, data, size = np.dtype(name), tensor.raw_data, math.prod(max(dim, 0) for dim in tensor.dims)
        if data and len(data) == size * dtype.itemsize:
            return np.frombuffer(data, dtype.newbyteorder("<")).astype(dtype, copy=False).reshape(tensor.dims)
        values = getattr(tensor, field) if field else ()
        if not data and len(values) == size and min(tensor.dims, default=0) >= 0:
            return np.array(values, dtype).reshape(tensor.dims)
    from onnx import numpy_helper

    return numpy_helper.to_array(tensor)


def value_of(attribute: AttributeProto) -> Any:
    if not attribute.ref_attr_name:
        if attribute.type in _SINGLES:
            return getattr(attribute, _SINGLES[attribute.type])
        if attribute.type in _LISTS:
            return list(getattr(attribute, _LISTS[attribute.type]))
    from onnx import helper

    return helper.get_attribute_value(attribute)


def make_node(*arguments: Any, **attributes: Any) -> NodeProto:
    from onnx import helper

    return helper.make_node(*arguments, **attributes)
