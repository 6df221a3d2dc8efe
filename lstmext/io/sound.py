"""Sound files, a block at a time. Samples are floats in [-1, 1], and a block is (samples, channels)."""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import numpy as np

from lstmext import limits
from lstmext.arrays import Array
from lstmext.errors import InputError, warn
from lstmext.io.extras import require
from lstmext.io.files import check_start

SUFFIXES = (".wav", ".flac")
_KEPT_TYPES = ("PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE")
_MOST_BYTES_IN_A_WAV = (1 << 32) - (1 << 16)  # its sizes have 32 bits
_NOT_WHOLE = "it could not be written whole; the disk may be full"
# From libsndfile's log. A recorder that writes to a pipe states a size of 2 or 4 GB, which means that it is unknown.
_CUT_SHORT = re.compile(r"^data : (\d+) \(should be (\d+)\)", re.MULTILINE)


@contextmanager
def opened(path: str) -> Iterator[Any]:
    """A soundfile.SoundFile."""
    require("reading sound", "sound", "soundfile")
    import soundfile

    with open(path, "rb", buffering=0) as file:
        check_start(os.pread(file.fileno(), 64, 0), InputError)
        try:
            sound = soundfile.SoundFile(os.dup(file.fileno()))  # libsndfile closes it on a failure, whatever it is told
        except soundfile.LibsndfileError as cause:
            raise InputError(f"it can't be read as sound: {cause.error_string}") from cause
    with sound:
        limits.check("the sound's rate", sound.samplerate, limits.MOST_HERTZ, InputError)
        if (cut := _CUT_SHORT.search(sound.extra_info)) and int(cut[2]) < int(cut[1]) < _MOST_BYTES_IN_A_WAV // 2:
            warn(f"{path} holds {cut[2]} of the {cut[1]} bytes of sound that its header states; it may be truncated")
        yield sound


def blocks_of(sound: Any, samples: int, dtype: str) -> Iterator[Array]:
    import soundfile

    try:
        while len(block := sound.read(samples, dtype, always_2d=True)):
            yield block
    except soundfile.LibsndfileError as cause:
        raise InputError(f"the sound is truncated or damaged: {cause.error_string}") from cause


def write(file: IO[bytes], name: str, blocks: Iterator[Array], like: Any, rate: int) -> None:
    """In the format that `name` ends in, with the channels of the sound `like`, and its sample type if it can be."""
    import soundfile

    container = "FLAC" if name.lower().endswith(".flac") else "WAV"
    kept = like.subtype in _KEPT_TYPES and soundfile.check_format(container, like.subtype)
    subtype = like.subtype if kept else "PCM_24"
    sample_bytes = {"PCM_16": 2, "PCM_24": 3, "DOUBLE": 8}.get(subtype, 4)
    if (
        container == "WAV"
        and like.frames * rate / like.samplerate * like.channels * sample_bytes > _MOST_BYTES_IN_A_WAV
    ):
        container = "RF64"
    over, peak, frames = 0, 0.0, 0
    try:
        with soundfile.SoundFile(os.dup(file.fileno()), "w", rate, like.channels, subtype, format=container) as sound:
            for block in blocks:
                sizes = np.abs(block)
                if not np.isfinite(largest := sizes.max(initial=0)):
                    raise InputError(f"the model gives {largest}, which is no sample; look for such in the input")
                over, peak = over + int(np.count_nonzero(sizes > 1)), max(peak, float(largest))
                sound.write(np.ascontiguousarray(block))
                frames += len(block)
    except soundfile.LibsndfileError as cause:
        raise OSError(None, f"it can't be written as {container}: {cause.error_string}", name) from cause
    except AssertionError as cause:  # soundfile's report of a short write
        raise OSError(None, _NOT_WHOLE, name) from cause
    if stat.S_ISREG(os.fstat(file.fileno()).st_mode) and not _ends_at(file, frames):
        raise OSError(None, _NOT_WHOLE, name)
    if over:
        fate = "are kept, but would clip when played" if subtype in ("FLOAT", "DOUBLE") else "were clipped"
        warn(f"{name}: {over:,} samples lie outside [-1, 1] and {fate}. The peak is {20 * np.log10(peak):+.2f} dB")


def _ends_at(file: IO[bytes], frames: int) -> bool:
    """libsndfile writes the last block and the header as it closes a file, and reports no failure there."""
    import soundfile

    os.lseek(file.fileno(), 0, os.SEEK_SET)
    try:
        with soundfile.SoundFile(os.dup(file.fileno())) as sound:
            sound.seek(max(frames - 1, 0))
            return bool(sound.frames == frames and len(sound.read(1)) == min(frames, 1))
    except soundfile.LibsndfileError:
        return False
