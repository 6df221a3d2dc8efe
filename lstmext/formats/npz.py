"""NumPy's .npz, holding a bundle or named weights."""

from pathlib import Path

from lstmext import npy
from lstmext.errors import ModelError, listed
from lstmext.formats import FORMATS, named
from lstmext.spec import Spec


def read(path: Path, select: str | None) -> Spec:
    with path.open("rb") as file:
        if npy.is_archive(file):
            return named.read(npy.read_archive(file, ModelError), select)
        if path.suffix.lower() not in (".npz", ".npy"):
            suffixes = listed((suffix for entry in FORMATS for suffix in entry.suffixes), 20)
            raise ModelError(f"this kind of file is not supported; a model's name ends in {suffixes}")
        shape = npy.read_header(file, path.stat().st_size, ModelError).shape
    raise ModelError(f"the file is one array of shape {shape}, but a model is an .npz of named weights")
