"""One module for each file format. Each returns a spec and knows no back end."""

import os
from pathlib import Path

from lstmext.errors import InputError, ModelError
from lstmext.files import check_readable, read_numpy
from lstmext.formats import named
from lstmext.spec import Spec


def read(path: str | os.PathLike[str], select: str | None) -> Spec:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"path must name a file, not be a {type(path).__name__}; LSTM.from_arrays takes a mapping")
    check_readable(Path(path), ModelError)
    with Path(path).open("rb") as file:
        arrays = read_numpy(file, ModelError)
    if not isinstance(arrays, dict):
        raise ModelError(f"the file is one array of shape {arrays.shape}, but a model is an .npz of named weights")
    return named.read(arrays, select)
