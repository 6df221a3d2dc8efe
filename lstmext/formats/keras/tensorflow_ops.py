"""Keras 2's records of TensorFlow's functions and graph nodes, as calls of the operations that we know."""

from __future__ import annotations

import re
from typing import Any

from lstmext.errors import ModelError
from lstmext.formats.common.entries import entry
from lstmext.formats.keras.files.config import Layer, SavedCall, decoded, leaves

KINDS = ("TFOpLambda", "SlicingOpLambda", "TensorFlowOpLayer")
_MODULES = re.compile(r"(compat\.v[12]\.)?(math\.|nn\.|__operators__\.|linalg\.(?=matmul|l2_))?")
_DIFFERENT_IN_KERAS_3 = {"split": "splitbysize"}
# These attributes change no result, or are read apart from the options. Any other must be a parameter of its operation.
_NO_OPTIONS = re.compile(
    r"T.*|SrcT|Index|out_type|_.*|.*_mask|N|num_split|data_format|grad_[abxy]|incompatible_shape_error|validate_indices"
)
_SLICE_MASKS = ("begin", "end", "ellipsis", "new_axis", "shrink_axis")
_TYPES = {"DT_FLOAT": "float32", "DT_DOUBLE": "float64", "DT_BOOL": "bool", "DT_INT32": "int32", "DT_INT64": "int64"}


def called(layer: Layer) -> str:
    """Return the operation's name as the user would know it."""
    is_node = layer.kind == "TensorFlowOpLayer"
    return str(entry(entry(layer.config, "node_def"), "op") if is_node else entry(layer.config, "function"))


def name_of(layer: Layer) -> str:
    name = _MODULES.sub("", called(layer), count=1).replace("_", "").lower()
    return _DIFFERENT_IN_KERAS_3.get(name, name)


def arguments(layer: Layer, call: SavedCall) -> SavedCall:
    if layer.kind != "TensorFlowOpLayer":
        return SavedCall(call.args, {key: value for key, value in call.options.items() if value is not None})
    node, args = layer.config["node_def"], leaves(call.args)
    for place, value in sorted(
        (_integer(place), value) for place, value in entry(layer.config, "constants", dict, {}).items()
    ):
        args.insert(place, decoded(value))
    attributes = {key: _value(value) for key, value in entry(node, "attr", dict, {}).items()}
    options = {key: value for key, value in attributes.items() if not _NO_OPTIONS.fullmatch(key) and value != []}
    match node["op"]:
        case "StridedSlice":
            args.append([entry(attributes, f"{name}_mask", int, 0) for name in _SLICE_MASKS])
        case "ConcatV2" if args:
            args = [args[:-1], args[-1]]
        case "Pack":
            args = [args]
        case "Split" if len(args) == 2:
            args = [args[1], attributes.get("num_split"), args[0]]
        case "BiasAdd" if attributes.get("data_format", "TkhXQw==") != "TkhXQw==":  # That is NHWC in base 64.
            raise ModelError("BiasAdd with the channels first is not supported")
    return SavedCall(args, options)


def _value(attribute: Any) -> Any:
    match attribute:
        case {"list": items}:
            return [_integer(item) for item in entry(items, "i", list, [])]
        case {"i": number}:
            return _integer(number)
        case {"type": str(name)}:
            return _TYPES.get(name, name)
    return next(iter(attribute.values()), None) if isinstance(attribute, dict) else attribute


def _integer(text: object) -> int:
    """Protobuf's JSON writes an int64 as a string."""
    if not re.fullmatch(r"-?\d{1,19}", str(text)):
        raise ModelError(f"the file is damaged: {text!r} is no integer")
    return int(str(text))
