"""A .safetensors file of named weights."""

import json
from typing import Any

import ml_dtypes
import numpy as np
from safetensors import deserialize

from lstmext.formats import state_dict
from lstmext.formats.common.named_tensors import Unread
from lstmext.formats.state_dict import shards
from lstmext.io.sources import Source
from lstmext.ir.spec import Spec

_TYPES: dict[str, Any] = {"BOOL": bool, "BF16": ml_dtypes.bfloat16}
_TYPES |= {f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "FIU" for size in (1, 2, 4, 8)}


def read(path: Source, select: str | None) -> Spec:
    metadata: dict[str, str] = {}

    def read_one(shard: Source) -> dict[str, Any]:
        found = dict(deserialize(data := shard.read_bytes()))  # type: ignore[no-untyped-call]
        header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])  # The library has checked it by now.
        metadata.update(header.get("__metadata__") or {})
        return {name: _tensor(**found[name]) for name in sorted(found, key=lambda name: header[name]["data_offsets"])}

    tensors = shards.read_all(path, read_one)
    tied = {name: tensors[kept] for name, kept in metadata.items() if kept in tensors}  # save_model records these.
    return state_dict.read({**tied, **tensors}, select, keeps_order=False)  # The format sorts by type and name.


def _tensor(dtype: str, shape: list[int], data: bytes) -> Any:
    if dtype in _TYPES:
        return np.frombuffer(data, _TYPES[dtype]).reshape(shape)
    dtype = dtype.lower().replace("f", "float", 1)
    return Unread(f"it is {dtype}, and weights must be floats of 16 bits or more", dtype, tuple(shape))
