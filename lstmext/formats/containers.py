"""Files that hold a model's file inside them: a pickled Keras model, and the zip that Stable-Baselines3 saves."""

from __future__ import annotations

import io
import re
import zipfile
from collections.abc import Callable
from importlib import import_module

from lstmext import limits
from lstmext.errors import ModelError
from lstmext.formats import COMPRESSIONS, PICKLE, POLICY
from lstmext.formats.state_dict import torch_archive
from lstmext.io.files import blaming_the_file, check_archive
from lstmext.io.sources import InMemory, Source

_NAMES_IN_A_MODEL = 3  # Keras 3 names getattr, the model's class and BytesIO.
_MOST_OPCODES = 100_000
_WAY_OUT = "lstmext never unpickles, so do that yourself, and then call model.save('model.keras')"


def policy_in(source: Source) -> InMemory:
    with source.open("rb") as file:
        check_archive(file, ModelError)
        with zipfile.ZipFile(file) as archive:
            return InMemory(archive.read(POLICY), str(source))


def keras_archive_in(source: Source) -> InMemory:
    """Keras pickles a model as one bytes object, which is a whole .keras file. The pickle is only listed, never run."""
    import pickletools

    archives, names, data = list[bytes](), 0, _decompressed(source.read_bytes())
    try:
        for count, (opcode, argument, _) in enumerate(pickletools.genops(data)):
            names += opcode.name.endswith("GLOBAL") and argument != "_codecs encode"
            names += _NAMES_IN_A_MODEL * isinstance(argument, float)  # Such a number may be a scaler's.
            if isinstance(argument, str) and argument.startswith("PK\x03\x04"):  # Protocol 2 has no bytes.
                argument = argument.encode("latin-1")
            if isinstance(argument, bytes | bytearray) and argument.startswith(b"PK\x03\x04"):
                archives.append(bytes(argument))
            if names > _NAMES_IN_A_MODEL or count > _MOST_OPCODES:
                break
        else:
            if len(archives) == 1:
                return InMemory(archives[0], str(source))
    except ValueError as cause:
        raise ModelError(f"the file is damaged or cut short: it begins as a pickle, but {cause}") from cause
    if b"_unpickle_model" in data or b"deserialize_model_from_bytecode" in data:
        raise ModelError(
            f"the pickle holds other things beside a Keras model, which may change its results, "
            f"as a scaler does; {_WAY_OUT}"
        )
    if b"keras" in data:
        raise ModelError(
            f"the file is a pickle that holds no .keras archive, as those of older Keras don't; {_WAY_OUT}"
        )
    raise ModelError(
        f"the file is a plain pickle, not one from torch.save or of a Keras model. "
        f"In Keras, call model.save; in PyTorch, {torch_archive.WAY_OUT}"
    )


def _decompressed(data: bytes) -> bytes:
    def bounded(read: Callable[[int], bytes]) -> bytes:
        with blaming_the_file(ModelError, "the file is compressed, but is damaged or cut short ({})"):
            if not re.match(PICKLE, start := read(2)):
                raise ModelError("the file is compressed, and holds no pickle; unpack it first")
            pieces, size = [start], 0
            while piece := read(1 << 24):
                pieces.append(piece)
                limits.check("the unpacked size in bytes", size := size + len(piece), limits.MOST_BYTES)
        return b"".join(pieces)

    module = next((module for module, sign in COMPRESSIONS.items() if re.match(sign, data)), None)
    if module is None:
        return data
    return bounded(_zlib_reader(data) if module == "zlib" else import_module(module).open(io.BytesIO(data)).read)


def _zlib_reader(data: bytes) -> Callable[[int], bytes]:
    import zlib

    stream, waiting = zlib.decompressobj(), [data]

    def read(count: int) -> bytes:
        try:
            return stream.decompress(waiting.pop() if waiting else stream.unconsumed_tail, count)
        except zlib.error as cause:
            raise ModelError(f"the file is compressed, but is damaged ({cause})") from cause

    return read
