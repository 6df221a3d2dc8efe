"""NumPy's .npz, holding a bundle or named weights."""

import zipfile
from typing import IO, Any

from lstmext.errors import ModelError, listed
from lstmext.formats import FORMATS, bundle, state_dict
from lstmext.formats.common.named_tensors import Unread
from lstmext.formats.state_dict import parts
from lstmext.io import npy
from lstmext.io.files import check_archive
from lstmext.io.sources import Source, size_in_bytes
from lstmext.ir.spec import Spec


def read(path: Source, select: str | None) -> Spec:
    with path.open("rb") as file:
        if npy.is_archive(file):
            return state_dict.read(_read_members(file), select)
        if path.suffix.lower() not in (".npz", ".npy"):
            suffixes = listed(entry.suffixes[0] for entry in FORMATS)
            raise ModelError(f"this kind of file is not supported; its contents are those of none of {suffixes}")
        shape = npy.read_header(file, size_in_bytes(path), ModelError).shape
    raise ModelError(f"the file is one array of shape {shape}, but a model is an .npz of named weights")


def _read_members(file: IO[bytes]) -> dict[str, Any]:
    try:
        return npy.read_archive(file, ModelError)
    except ModelError:
        if not zipfile.is_zipfile(file):
            raise
        check_archive(file, ModelError)
        with zipfile.ZipFile(file) as archive:
            members = {info.filename.removesuffix(".npy"): _read_member(archive, info) for info in archive.infolist()}
        if bundle.ENTRY not in members and any(map(parts.is_lstm, parts.group(members).values())):
            return members
        if any(info.file_size == 0 for info in archive.infolist()):
            raise ModelError(f"the file is a zip archive, but not of arrays: it holds {listed(members, 6)}") from None
        raise


def _read_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Any:
    with archive.open(member) as stream:
        try:
            return npy.read_values(stream, npy.read_header(stream, member.file_size, ModelError), ModelError)
        except ModelError as error:
            lacking = "not a valid dtype" in str(error)
            return Unread("NumPy lacks its type, which may be float8" if lacking else str(error))
