"""Opens a file from torch.save without running anything that it names."""

import pickle
import re
import threading
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import serialization
from torch.torch_version import TorchVersion

from lstmext.errors import ModelError
from lstmext.formats import torch_archive
from lstmext.formats.pickled_numpy import STAND_INS
from lstmext.formats.torch_archive import WAY_OUT
from lstmext.io.files import check_archive

OLDEST_SAFE = "2.10"  # as in pyproject.toml

_loading = threading.Lock()  # PyTorch has one list of allowed names for the whole process


def load(path: Path) -> Any:
    if TorchVersion(torch.__version__) < OLDEST_SAFE:
        raise ModelError(
            f"PyTorch {torch.__version__} is installed, but before {OLDEST_SAFE} a crafted file can make its "
            f"weights_only loader run code (CVE-2026-24747): pip install 'torch>={OLDEST_SAFE}'"
        )
    with path.open("rb") as file:
        if file.read(2) == b"PK" and zipfile.is_zipfile(file):
            check_archive(file, ModelError)
            torch_archive.is_checkpoint(file)
    with _loading, _standing_in(), warnings.catch_warnings(record=True) as remarks:
        warnings.simplefilter("always")
        try:
            return torch.load(path, weights_only=True, map_location="cpu")
        except (pickle.UnpicklingError, RuntimeError) as error:
            if "weights_only" not in str(error):
                raise
            raise ModelError(_cause(str(error), " ".join(str(remark.message) for remark in remarks))) from error


def _cause(error: str, remarks: str) -> str:
    """PyTorch's own message advises turning the protection off."""
    if found := re.search(r"GLOBAL (\S+)", error):
        return f"the file holds a {found[1]}, and loading that could run code; {WAY_OUT}"
    if "Unsupported operand" in error and (found := re.search(r"pickle protocol ([345]) ", remarks)):
        return (
            f"the file uses pickle protocol {found[1]}, which PyTorch's weights_only loader can't read; "
            f"{WAY_OUT}, leaving pickle_protocol at its default of 2"
        )
    return f"the file is damaged, or holds objects other than tensors, and loading that could run code; {WAY_OUT}"


@contextmanager
def _standing_in() -> Iterator[None]:
    """Allow the stand-ins, in place of any of NumPy's own functions that the program has allowed."""

    def name_of(entry: Any) -> str:
        return str(entry[1]) if isinstance(entry, tuple) else f"{entry.__module__}.{entry.__qualname__}"

    displaced = [entry for entry in serialization.get_safe_globals() if name_of(entry) in STAND_INS]
    with serialization.safe_globals(displaced):
        pass  # leaving the block is the one public way to remove some entries alone
    try:
        with serialization.safe_globals([(stand_in, name) for name, stand_in in STAND_INS.items()]):
            yield
    finally:
        serialization.add_safe_globals(displaced)
