"""Sound files, a block at a time. Samples are floats in [-1, 1], and a block is (samples, channels)."""

from __future__ import annotations

import math
import os
import re
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, Any, NamedTuple

import numpy as np

from lstmext import limits, system
from lstmext.arrays import Array
from lstmext.errors import InputError, warn
from lstmext.io.extras import require
from lstmext.io.files import check_start

_KEPT_TYPES = ("PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE")
_MOST_BYTES_IN_A_WAV = (1 << 32) - (1 << 16)  # its sizes have 32 bits
_NOT_WHOLE = "it could not be written whole; the disk may be full"
# libsndfile's log gives the size that a header states and the true size, under a name for each kind of file.
_CUT_SHORT = re.compile(r"^ *(?:data|Riff size|riff|SSND|Data Size) *: (\d+) \(should be (\d+)\)", re.MULTILINE)
# A recorder that writes to a pipe can't know the size, and states one of these instead.
_UNKNOWN_SIZES = range(0x7FFF0000, 0x80010000), range(0xFFFF0000, 1 << 32)
_NO_END = "Last page lacks an end-of-stream bit"


class SoundHeader(NamedTuple):
    rate: int
    channels: int
    samples: int
    subtype: str


@contextmanager
def _opened(path: str) -> Iterator[Any]:
    """Yield a soundfile.SoundFile that only reads forwards."""
    require("reading sound", "sound", "soundfile")
    import soundfile

    class Forwards(soundfile.SoundFile):  # type: ignore[misc]
        def seekable(self) -> bool:
            """Otherwise soundfile seeks after each block, which restarts an MP3's decoder and spoils the next."""
            return False

    with open(path, "rb", buffering=0) as file:
        check_start(file.read(64), InputError)
        file.seek(0)
        try:
            sound = Forwards(system.for_a_library(file))
        except soundfile.LibsndfileError as cause:
            raise InputError(f"it can't be read as sound: {cause.error_string}") from cause
    with sound:
        yield sound


def header_of(path: str) -> SoundHeader:
    with _opened(path) as sound:
        limits.check("the sound's rate", sound.samplerate, limits.MOST_HERTZ, InputError)
        for stated, held in (map(int, sizes) for sizes in _CUT_SHORT.findall(sound.extra_info)):
            is_unknown = any(stated in sizes for sizes in _UNKNOWN_SIZES)
            if held + 1 < stated and not is_unknown:  # a byte of padding may be missing
                raise InputError(
                    f"the sound is truncated: it holds {held:,} of the {stated:,} bytes that its header states"
                )
        if _NO_END in sound.extra_info:
            raise InputError("the sound is truncated: its stream has no end")
        if not sound.frames:
            raise InputError("the sound has no samples")
        return SoundHeader(sound.samplerate, sound.channels, sound.frames, sound.subtype)


def blocks_of(path: str, samples: int, dtype: str) -> Iterator[Array]:
    import soundfile

    with _opened(path) as sound:
        read = 0
        try:
            while len(block := sound.read(samples, dtype, always_2d=True)):
                read += len(block)
                yield block
        except soundfile.LibsndfileError as cause:
            raise InputError(f"the sound is truncated or damaged: {cause.error_string}") from cause
        if not read or (read < sound.frames < 1 << 62 and (sound.format != "MP3" or _states_its_length(path))):
            raise InputError(
                f"the sound is truncated: it holds {read:,} of the {sound.frames:,} samples that its header states"
            )


def _states_its_length(mp3: str) -> bool:
    """An MP3 states its length in a Xing or Info frame. Without one, the length is only an estimate."""
    with open(mp3, "rb") as file:
        return bool(re.search(b"(Xing|Info)\0\0\0", file.read(1 << 16)))


def write(file: IO[bytes], name: str, blocks: Callable[[], Iterator[Array]], like: SoundHeader, gain: float) -> None:
    """Write in the format of `name`'s suffix, with `like`'s sample type if it fits. The blocks have their `gain`."""
    import soundfile

    container = "FLAC" if name.lower().endswith(".flac") else "WAV"
    kept = like.subtype in _KEPT_TYPES and soundfile.check_format(container, like.subtype)
    peak = _write(file, name, container, blocks(), like := like._replace(subtype=like.subtype if kept else "PCM_24"))
    if peak > 1 and container == "FLAC":
        fitting = math.floor(10 * (gain - 20 * math.log10(peak)) - 1e-3) / 10
        raise InputError(
            f"the result would clip, and a .flac can't hold floats; pass --gain {fitting:g}, or write a .wav"
        )
    if peak > 1 and like.subtype.startswith("PCM"):
        os.ftruncate(file.fileno(), os.lseek(file.fileno(), 0, os.SEEK_SET))
        peak = _write(file, name, container, blocks(), like._replace(subtype="FLOAT"))
    if peak > 1:
        warn(
            f"{name}: the peak is {20 * math.log10(peak):+.2f} dB, so it was written as floats, which keep every sample"
        )


def _write(file: IO[bytes], name: str, container: str, blocks: Iterator[Array], header: SoundHeader) -> float:
    """Write the blocks and return their peak. A WAV of integers is given up at the first block that would clip."""
    import soundfile

    size = header.samples * header.channels * {"PCM_16": 2, "PCM_24": 3, "DOUBLE": 8}.get(header.subtype, 4)
    container = "RF64" if container == "WAV" and size > _MOST_BYTES_IN_A_WAV else container
    peak, frames = 0.0, 0
    try:
        with soundfile.SoundFile(
            system.for_a_library(file), "w", header.rate, header.channels, header.subtype, format=container
        ) as sound:
            for block in blocks:
                if not np.isfinite(largest := np.abs(block).max(initial=0)):
                    raise InputError(f"the model gives {largest}, which is no sample; look for such in the input")
                if (peak := max(peak, float(largest))) > 1 and container != "FLAC" and header.subtype.startswith("PCM"):
                    return peak
                sound.write(np.ascontiguousarray(block))
                frames += len(block)
    except soundfile.LibsndfileError as cause:
        raise OSError(None, f"it can't be written as {container}: {cause.error_string}", name) from cause
    except AssertionError as cause:  # this is how soundfile reports a short write
        raise OSError(None, _NOT_WHOLE, name) from cause
    if stat.S_ISREG(os.fstat(file.fileno()).st_mode) and not _ends_at(file, frames):
        raise OSError(None, _NOT_WHOLE, name)
    return peak


def _ends_at(file: IO[bytes], frames: int) -> bool:
    """Read the file's end back, because libsndfile reports no failure in what it writes as it closes a file."""
    import soundfile

    os.lseek(file.fileno(), 0, os.SEEK_SET)
    try:
        with soundfile.SoundFile(system.for_a_library(file)) as sound:
            sound.seek(max(frames - 1, 0))
            return bool(sound.frames == frames and len(sound.read(1)) == min(frames, 1))
    except soundfile.LibsndfileError:
        return False
