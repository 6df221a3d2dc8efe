"""The sizes that a call may change: the number of steps and of rows.

A trace runs with the file's own sizes, or stand-ins for those that it leaves open. Beside each it carries what the
size would be *elsewhere*, for an input of quite another shape. That tells T - 1 from a constant that happens to equal
it, and one input's length from another's.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from lstmext.errors import ModelError

MOST_ELEMENTS = 1 << 27  # in a tensor that the graph computes
MOST_STRETCHED = 1_000_000  # in one whose size follows the input's, which is only a stand-in

# Primes, so that reshapes can be followed. Steps times rows fit an int32.
OPEN_STEPS, OPEN_BATCH = 1_000_003, 1009
OTHER_STEPS, OTHER_BATCH = 500_009, 2003
GROWS = "it needs a constant that grows with the input's steps or rows"


class Span(NamedTuple):
    """Time or batch. One of size 1 is only a hint, since a graph may drop it, or use it as any other unit axis."""

    label: str
    size: int
    elsewhere: int
    open: bool = False  # the size is a stand-in


class Size(int):
    """A number that the graph computed from the steps or rows."""

    elsewhere: int

    def __new__(cls, here: int, elsewhere: int) -> Size:
        size = super().__new__(cls, here)
        size.elsewhere = elsewhere
        return size

    def __add__(self, other: int) -> int:
        return size_of(int(self) + int(other), self.elsewhere + (other.elsewhere if isinstance(other, Size) else other))

    __radd__ = __add__


def size_of(here: int, elsewhere: int) -> int:
    return here if here == elsewhere else Size(here, elsewhere)


def check_size(shape: Sequence[int], stretched: bool = False) -> None:
    """Call this before a tensor's elements are written out."""
    if stretched and math.prod(shape) > MOST_STRETCHED:
        raise ModelError(GROWS)
    if math.prod(shape) > MOST_ELEMENTS:
        raise ModelError(f"it makes a tensor of shape {tuple(shape)}, past the limit of {MOST_ELEMENTS:,} elements")
