"""Proves that a matrix is a windowed Fourier basis, as the first convolution of many speech models is."""

from __future__ import annotations

from itertools import product
from typing import NamedTuple

import numpy as np

from lstmext.arrays import Array

SMALLEST, LARGEST = 32, 8192
_FACTORS = 2 * 3 * 5 * 7  # A larger prime would make the transform slow.
_ROUNDINGS = 4  # A weight may be off by so many roundings of the largest, as it is when a framework makes the basis.
_OUR_ROUNDING = 5e-15  # of the window's fit, in float64


class Fourier(NamedTuple):
    """The rows are the window times cos(2 pi k n / size) for each k up to size / 2, and then times those sines."""

    size: int
    cosines: bool  # Either half may be absent.
    sines: int  # This is their sign, or zero.
    window: Array  # It may be shorter than the size.

    def roots(self) -> Array:
        """Return the cosine and the sine of 2 pi n / size, as (size, 2)."""
        angles = 2 * np.pi / self.size * np.arange(self.size)
        return np.stack([np.cos(angles), np.sin(angles)], axis=1)


def fourier_of(weights: object) -> Fourier | None:
    if not isinstance(weights, np.ndarray):
        return None
    matrix = weights.reshape(len(weights), -1)
    outputs, taps = matrix.shape
    for cosines, sines in product((True, False), (-1, 1, 0)):
        halves = cosines + abs(sines)
        size = 2 * (outputs // max(halves, 1) - 1)
        fits = outputs == halves * (size // 2 + 1) and max(SMALLEST, taps) <= size <= min(LARGEST, 4 * taps)
        if not fits or pow(_FACTORS, LARGEST.bit_length(), size):
            continue
        guess, column = Fourier(size, cosines, sines, matrix[0]), np.array([taps // 3 | 1])
        if _fitted(matrix, guess, column) and (found := _fitted(matrix, guess, np.arange(taps))):
            return found  # One column alone refutes nearly any other matrix.
    return None


def _fitted(matrix: Array, guess: Fourier, columns: Array) -> Fourier | None:
    """Return the guess with the window that fits these columns best, if it fits them to within rounding."""
    given, turns = matrix[:, columns], np.outer(np.arange(guess.size // 2 + 1), columns) % guess.size
    cosines, sines = guess.roots().T
    basis = np.concatenate([cosines[turns]] * guess.cosines + [guess.sines * sines[turns]] * abs(guess.sines))
    window = (given * basis).sum(axis=0) / np.maximum(np.square(basis).sum(axis=0), 1)
    allowed = _ROUNDINGS * max(float(np.finfo(matrix.dtype).eps), _OUR_ROUNDING) * np.abs(window).max()
    return guess._replace(window=window) if np.abs(given - window * basis).max() <= allowed else None
