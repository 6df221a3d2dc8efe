"""Opens a file from torch.save or torch.jit.save without running anything that it names or holds."""

import io
import pickle
import tarfile
import warnings
import zipfile
import zlib
from typing import IO, Any

import torch
from torch.torch_version import TorchVersion

from lstmext.errors import ModelError, listed
from lstmext.formats.state_dict import torch_archive
from lstmext.formats.state_dict.pickles import stand_ins
from lstmext.formats.state_dict.pickles.rewriting import rewrite
from lstmext.formats.state_dict.torch_archive import WAY_OUT
from lstmext.io.files import check_archive
from lstmext.io.sources import Source
from lstmext.locks import ForkSafeLock

OLDEST_SAFE = "2.10"  # pyproject.toml asks for the same.
_LEGACY_PICKLES = 5  # They hold a magic number, a version, the system's sizes, the object and its storages' keys.

_loading = ForkSafeLock()  # PyTorch has one list of allowed names for the whole process.


def load(path: Source) -> Any:
    if TorchVersion(torch.__version__) < OLDEST_SAFE:
        raise ModelError(
            f"PyTorch {torch.__version__} is installed, but before {OLDEST_SAFE} a crafted file can make its "
            f"weights_only loader run code (CVE-2026-24747): pip install 'torch>={OLDEST_SAFE}'"
        )
    with path.open("rb") as file:
        start = file.read(32)
        file.seek(0)
        if not (start.startswith(b"PK") or torch_archive.is_legacy(start)):
            raise ModelError(_other_kind(file, start))
        rewritten = _rewrite_zip(file) if start.startswith(b"PK") else _rewrite_legacy(file)
    with _loading, torch.serialization.safe_globals(stand_ins.ALLOWED), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return torch.load(rewritten, weights_only=True, map_location="cpu", mmap=False)
        except pickle.UnpicklingError as cause:  # PyTorch's own message advises turning the protection off.
            raise ModelError(f"the file is damaged: its pickle does not describe tensors; {WAY_OUT}") from cause
        except (RuntimeError, EOFError) as cause:
            detail = str(cause).partition("\n")[0].partition(". ")[0]
            raise ModelError(f"the file is damaged or cut short: its tensors can't be read ({detail})") from cause


def _other_kind(file: IO[bytes], start: bytes) -> str:
    if tarfile.is_tarfile(file):
        return (
            "the file is a tar archive; unpack it, or if it is from PyTorch 0.1, whose format can't be read safely, "
            + WAY_OUT
        )
    return (
        f"the file is damaged, or is not from torch.save with a pickle protocol of 2 or more: it begins {start[:16]!r}"
    )


def _rewrite_legacy(file: IO[bytes]) -> io.BytesIO:
    stream = io.BytesIO(file.read())
    return io.BytesIO(b"".join([*(rewrite(stream) for _ in range(_LEGACY_PICKLES)), stream.read()]))


def _rewrite_zip(file: IO[bytes]) -> io.BytesIO:
    """Only the pickle and its tensors are kept, so that TorchScript's code never reaches PyTorch."""
    if not zipfile.is_zipfile(file):
        raise ModelError("the file is damaged or cut short: it begins as a zip archive, but lacks the directory of one")
    check_archive(file, ModelError)
    rewritten = io.BytesIO()
    with zipfile.ZipFile(file) as source, zipfile.ZipFile(rewritten, "w") as target:
        if not torch_archive.is_checkpoint(source.namelist()):
            raise ModelError(f"the file is a zip archive, but not PyTorch's: it holds {listed(source.namelist(), 6)}")
        for member in source.infolist():
            name = member.filename.partition("/")[2]
            if name == "data.pkl":
                target.writestr(f"model/{name}", rewrite(io.BytesIO(_read(source, member))))
            elif name in ("version", ".data/version", "byteorder") or name.startswith("data/"):
                target.writestr(f"model/{name}", _read(source, member))
    rewritten.seek(0)
    return rewritten


def _read(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bytes:
    if not member.CRC:  # Torch.save can be told to write no checksums, and zipfile checks those that a member has.
        del member.CRC
    try:
        return archive.read(member)
    except (zipfile.BadZipFile, zlib.error, EOFError) as cause:
        raise ModelError(f"the file is damaged: {member.filename} can't be unpacked ({cause})") from cause
