"""Sets of ids, and random values.

NumPy's own functions for these import numpy.ma and numpy.random, which made loading Silero VAD take 1.2 times as long.
"""

import math
from random import Random

import numpy as np
from numpy.typing import ArrayLike

from lstmext.arrays import Array


def unique(ids: Array) -> Array:
    """Return each id once, in order."""
    ordered = np.sort(ids, axis=None)
    return np.concatenate([ordered[:1], ordered[1:][ordered[1:] != ordered[:-1]]])


def among(ids: Array, others: ArrayLike) -> Array:
    """Return whether each id is one of the others."""
    ordered = np.sort(others, axis=None)
    return np.asarray(ordered.searchsorted(ids, "right") > ordered.searchsorted(ids, "left"))


def random_normal(source: Random, *shape: int) -> Array:
    """Draw standard normal values, by Box and Muller's method."""
    bits = np.frombuffer(source.randbytes(8 * math.prod(shape)), "<u4")
    radius, angle = (bits.reshape(2, *shape) + 0.5) / 2**32
    return np.asarray(np.sqrt(-2 * np.log(radius)) * np.cos(2 * np.pi * angle))
