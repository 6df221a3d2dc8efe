"""Tells the files of torch.save and torch.jit.save by their contents, whatever they are named, and without PyTorch."""

import zipfile
from contextlib import suppress
from pathlib import Path

from lstmext.errors import ModelError

WAY_OUT = "save the weights alone, with torch.save(model.state_dict(), path)"
_MAGIC = 0x1950A86A20F9469CFC6C.to_bytes(10, "little")  # A file from before PyTorch 1.6 pickles this first.


def is_legacy(start: bytes) -> bool:
    return start.startswith(b"\x80") and _MAGIC in start[:32]


def is_checkpoint(archive: zipfile.ZipFile) -> bool:
    """Return whether it holds a pickle of tensors. PyTorch's other kinds of zip file are refused."""
    members = {name.partition("/")[2] for name in archive.namelist()}
    if "archive_format" in members or "serialized_exported_program.json" in archive.namelist():
        raise ModelError(f"the file is a program from torch.export, which is not supported; {WAY_OUT}")
    if {"model.json", "version"} <= members:
        raise ModelError(f"the file is TorchScript from before PyTorch 1.3, which is not supported; {WAY_OUT}")
    return "data.pkl" in members


def is_from_torch(path: Path) -> bool:
    with path.open("rb") as file:
        if (start := file.read(32)).startswith(b"PK"):
            with (
                suppress(zipfile.BadZipFile, NotImplementedError, UnicodeError, OSError),
                zipfile.ZipFile(file) as archive,
            ):
                return is_checkpoint(archive)
    return is_legacy(start)
