"""Our own format: the spec as one JSON entry, with its arrays beside it. docs/bundle.md defines it."""

import json
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lstmext.arrays import Array
from lstmext.errors import ModelError, listed
from lstmext.io.files import replacing
from lstmext.ir.checks import weight
from lstmext.ir.spec import Activation, Cell, Dense, Embedding, Masking, Pooling, Recurrent, Spec

ENTRY = "lstmext.json"
VERSION = 1

_TYPES = {
    kind.__name__.lower(): kind for kind in (Spec, Embedding, Dense, Activation, Recurrent, Cell, Pooling, Masking)
}


def write(spec: Spec, path: Path) -> None:
    with replacing(path) as file:
        np.savez(file, **to_arrays(spec))


def to_arrays(spec: Spec) -> dict[str, Any]:
    arrays: dict[str, Array] = {}

    def encode(part: Any, path: tuple[str, ...]) -> Any:
        if isinstance(part, np.ndarray):
            arrays[".".join(path)] = part
            return {"array": ".".join(path)}
        if isinstance(part, tuple):
            return [encode(item, (*path, str(index))) for index, item in enumerate(part)]
        if is_dataclass(part):
            values = {field.name: encode(getattr(part, field.name), (*path, field.name)) for field in fields(part)}
            return {"type": type(part).__name__.lower(), **values}
        return part

    document = {"version": VERSION, "model": encode(spec, ())}
    return {ENTRY: np.array(json.dumps(document)), **arrays}


def from_arrays(arrays: Mapping[str, Any]) -> Spec:
    unused = set(arrays) - {ENTRY}

    def decode(part: Any) -> Any:
        if isinstance(part, list):
            return tuple(map(decode, part))
        if not isinstance(part, dict):
            return part
        if name := part.get("array"):
            if name not in arrays:
                raise ModelError(f"the bundle lacks its array {name}")
            unused.discard(name)
            return weight(name, arrays[name], np.shape(arrays[name]))
        return _TYPES[part["type"]](**{key: decode(value) for key, value in part.items() if key != "type"})

    try:
        document = json.loads(str(arrays[ENTRY]))
        if document["version"] != VERSION:
            raise ModelError(
                f"the bundle has format version {document['version']}, but this release reads up to {VERSION}; "
                "upgrade lstmext"
            )
        spec = decode(document["model"])
        if not isinstance(spec, Spec) or not all(isinstance(layer.cells, tuple) for layer in spec.layers):
            raise TypeError("it does not describe a model")
    except (json.JSONDecodeError, KeyError, TypeError, RecursionError) as cause:
        raise ModelError(f"the bundle's {ENTRY} entry is damaged ({cause})") from cause
    if unused:
        raise ModelError(f"the bundle holds arrays that its model does not use: {listed(sorted(unused))}")
    return spec
