"""A .safetensors file of named weights."""

from pathlib import Path

import ml_dtypes  # noqa: F401  # teaches NumPy bfloat16
from safetensors.numpy import load_file

from lstmext.formats import named
from lstmext.spec import Spec


def read(path: Path, select: str | None) -> Spec:
    return named.read(dict(sorted(load_file(path).items())), select)
