"""Keras 2's records of TensorFlow's functions and graph nodes, as calls of the operations that we know."""

from __future__ import annotations

import re
from typing import Any

from lstmext.errors import ModelError
from lstmext.formats.keras.files.config import Layer, SavedCall, decoded, leaves

KINDS = ("TFOpLambda", "SlicingOpLambda", "TensorFlowOpLayer")
_MODULES = re.compile(r"(compat\.v[12]\.)?(math\.|nn\.|__operators__\.|linalg\.(?=matmul|l2_))?")
_DIFFERENT_IN_KERAS_3 = {"split": "splitbysize"}
_ATTRIBUTES = {"keep_dims", "alpha", "axis", "squeeze_dims", "DstT", "adj_x", "adj_y", "transpose_a", "transpose_b"}
_SLICE_MASKS = ("begin", "end", "ellipsis", "new_axis", "shrink_axis")
_TYPES = {"DT_FLOAT": "float32", "DT_DOUBLE": "float64", "DT_BOOL": "bool", "DT_INT32": "int32", "DT_INT64": "int64"}


def called(layer: Layer) -> str:
    """As the user would know it."""
    return str(layer.config["node_def"]["op"] if layer.kind == "TensorFlowOpLayer" else layer.config["function"])


def name_of(layer: Layer) -> str:
    name = _MODULES.sub("", called(layer), count=1).replace("_", "").lower()
    return _DIFFERENT_IN_KERAS_3.get(name, name)


def arguments(layer: Layer, call: SavedCall) -> SavedCall:
    if layer.kind != "TensorFlowOpLayer":
        return SavedCall(call.args, {key: value for key, value in call.options.items() if value is not None})
    node, args = layer.config["node_def"], leaves(call.args)
    for place, value in sorted((int(place), value) for place, value in (layer.config.get("constants") or {}).items()):
        args.insert(place, decoded(value))
    attributes = {key: _value(value) for key, value in node.get("attr", {}).items()}
    options = {key: value for key, value in attributes.items() if key in _ATTRIBUTES and value != []}
    match node["op"]:
        case "StridedSlice":
            args.append([attributes.get(f"{name}_mask", 0) for name in _SLICE_MASKS])
        case "ConcatV2":
            args = [args[:-1], args[-1]]
        case "Pack":
            args = [args]
        case "Split":
            args = [args[1], attributes["num_split"], args[0]]
        case "BiasAdd" if attributes.get("data_format", "TkhXQw==") != "TkhXQw==":  # NHWC, in base 64
            raise ModelError("BiasAdd with the channels first is not supported")
    return SavedCall(args, options)


def _value(attribute: dict[str, Any]) -> Any:
    """Protobuf's JSON writes an int64 as a string."""
    match attribute:
        case {"list": items}:
            return [int(item) for item in items.get("i", [])]
        case {"i": number}:
            return int(number)
        case {"type": name}:
            return _TYPES.get(name, name)
    return next(iter(attribute.values()), None)
