"""A .safetensors file of named weights."""

import re
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  # It teaches NumPy bfloat16.
from safetensors import safe_open

from lstmext.formats import state_dict
from lstmext.formats.common.named_tensors import Unread
from lstmext.formats.state_dict import shards
from lstmext.ir.spec import Spec

_READABLE = re.compile(r"BOOL|BF16|F(16|32|64)|[IU](8|16|32|64)")


def read(path: Path, select: str | None) -> Spec:
    metadata: dict[str, str] = {}

    def read_one(shard: Path) -> dict[str, Any]:
        with safe_open(shard, "numpy") as file:
            metadata.update(file.metadata() or {})
            return {name: _tensor(file, name) for name in file.offset_keys()}

    tensors = shards.read_all(path, read_one)
    tied = {name: tensors[kept] for name, kept in metadata.items() if kept in tensors}  # save_model records these.
    return state_dict.read({**tied, **tensors}, select, keeps_order=False)  # The format sorts by type and name.


def _tensor(file: Any, name: str) -> Any:
    stored = file.get_slice(name)
    if _READABLE.fullmatch(dtype := stored.get_dtype()):
        return file.get_tensor(name)
    dtype = re.sub("^f", "float", dtype.lower())
    return Unread(f"it is {dtype}, and weights must be floats of 16 bits or more", dtype, tuple(stored.get_shape()))
