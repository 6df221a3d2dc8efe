"""The stretches of a sound in which a probability, such as that of speech, is high."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from lstmext.arrays import Array

SLACK = 0.15  # a pause begins when the probability falls this far under its threshold
PAUSE, SHORTEST, MARGIN = 0.1, 0.25, 0.03  # in seconds


def segments_of(probabilities: Array, threshold: float, hop: int, samples: int, rate: int) -> Array:
    """Return the start and end of each segment in seconds, as (segments, 2). A probability covers `hop` samples."""
    found = np.array(list(_stretches(probabilities, threshold, hop, samples, PAUSE * rate)), float).reshape(-1, 2)
    found = found[found[:, 1] - found[:, 0] >= SHORTEST * rate]
    return np.asarray(np.clip(found + np.array([-MARGIN, MARGIN]) * rate, 0, samples) / rate)


def _stretches(
    probabilities: Array, threshold: float, hop: int, samples: int, pause: float
) -> Iterator[tuple[int, int]]:
    low, start, quiet = max(threshold - SLACK, 0.01), None, None
    for at, probability in zip(range(0, samples, hop), map(float, probabilities), strict=False):
        if probability >= threshold:
            start, quiet = at if start is None else start, None
        elif start is not None and probability < low:
            quiet = at if quiet is None else quiet
            if at - quiet >= pause:
                yield start, quiet
                start = quiet = None
    if start is not None:
        yield start, samples
