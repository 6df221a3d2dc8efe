"""Resamples and frames a sound that comes in blocks, each (samples, channels), as if it had come whole."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from lstmext import limits
from lstmext.arrays import Array
from lstmext.errors import InputError

ZERO_CROSSINGS = 10  # the filter has this many on either side, as in SciPy's resample_poly


def resampled(blocks: Iterable[Array], rate: int, new_rate: int) -> Iterator[Array]:
    if rate == new_rate:
        yield from blocks
        return
    from scipy.signal import firwin, resample_poly

    up, down = (one // math.gcd(rate, new_rate) for one in (new_rate, rate))
    limits.check(
        f"the larger term of the ratio of {rate} Hz to {new_rate} Hz", max(up, down), limits.MOST_RATIO, InputError
    )
    half = ZERO_CROSSINGS * max(up, down)
    taps = firwin(2 * half + 1, 1 / max(up, down), window=("kaiser", 5.0))
    margin = down * math.ceil((half / up + 1) / down)  # the filter's reach, in whole periods of both rates
    held, before = None, 0  # the first `before` samples held have been given already, and are only context

    for block in blocks:
        held = block if held is None else np.concatenate([held, block])
        if (end := (len(held) - margin) // down * down) > before:
            yield resample_poly(held, up, down, window=taps)[before * up // down : end * up // down]
            held, before = held[max(0, end - margin) :], min(end, margin)
    if held is not None and len(held) > before:
        yield resample_poly(held, up, down, window=taps)[before * up // down :]


def cut(blocks: Iterable[Array], length: Callable[[], int]) -> Iterator[Array]:
    """Drop the samples past `length()`, which grows as the sound is read."""
    given = 0
    for block in blocks:
        yield (block := block[: length() - given])
        given += len(block)


def framed(blocks: Iterable[Array], frame: int, hop: int) -> Iterator[Array]:
    """Yield views of shape (frames, channels, frame). frame - hop zeros begin the first, and zeros fill the last."""
    held = None  # (channels, samples), so that each frame is contiguous
    for block in blocks:
        held = np.zeros((block.shape[1], frame - hop), block.dtype) if held is None else held
        held = np.ascontiguousarray(np.concatenate([held, block.T], axis=1))
        if count := (held.shape[1] - frame + hop) // hop:
            yield sliding_window_view(held, frame, axis=1)[:, ::hop].swapaxes(0, 1)
            held = held[:, count * hop :]
    if held is not None and held.shape[1] > frame - hop:
        yield np.pad(held, ((0, 0), (0, frame - held.shape[1])))[None]
