"""NumPy's .npz, holding a bundle or named weights."""

import zipfile
from pathlib import Path

from lstmext.errors import ModelError, listed
from lstmext.files import read_numpy
from lstmext.formats import FORMATS, named
from lstmext.spec import Spec


def read(path: Path, select: str | None) -> Spec:
    if path.suffix.lower() not in (".npz", ".npy") and not zipfile.is_zipfile(path):
        suffixes = listed((suffix for entry in FORMATS for suffix in entry.suffixes), 20)
        raise ModelError(f"this kind of file is not supported; a model's name ends in {suffixes}")
    with path.open("rb") as file:
        arrays = read_numpy(file, ModelError)
    if not isinstance(arrays, dict):
        raise ModelError(f"the file is one array of shape {arrays.shape}, but a model is an .npz of named weights")
    return named.read(arrays, select)
