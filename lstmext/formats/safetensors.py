"""A .safetensors file of named weights."""

from pathlib import Path

import ml_dtypes  # noqa: F401  # teaches NumPy bfloat16
from safetensors import safe_open

from lstmext.formats import named
from lstmext.spec import Spec


def read(path: Path, select: str | None) -> Spec:
    with safe_open(path, "numpy") as file:
        tensors, metadata = {name: file.get_tensor(name) for name in file.offset_keys()}, file.metadata() or {}
    tied = {name: tensors[kept] for name, kept in metadata.items() if kept in tensors}  # as save_model records them
    return named.read(tied | tensors, select)
