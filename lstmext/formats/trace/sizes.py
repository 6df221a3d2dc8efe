"""The sizes that a call may change: the number of steps and of rows.

A trace runs with the file's own sizes, or stand-ins for those that it leaves open. `symbolic` says what each would be
for another input.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from enum import Enum
from typing import NamedTuple

from lstmext import limits
from lstmext.errors import ModelError
from lstmext.formats.trace import symbolic
from lstmext.formats.trace.symbolic import Formula, Origin, Term

_MOST_AXES = 16
MOST_ELEMENTS = 1 << 27  # This limits any tensor that the graph computes.
MOST_STRETCHED = 1_000_000  # This limits one whose size follows the input's, which is only a stand-in.

# Primes, so that reshapes can be followed. Steps times rows fit an int32.
OPEN_STEPS, OPEN_BATCH = 1_000_003, 1009
GROWS = "it needs a constant that grows with the input's steps or rows"
NOT_FOLLOWED = "it depends on the input's shape in a way that can't be followed; export the model with fixed sizes"


class Axis(str, Enum):
    """What an axis counts, if not features."""

    TIME = "time"
    BATCH = "batch"
    QUERY = "query"  # This and the next are the two axes of a tensor that pairs every step with every other.
    KEY = "key"
    PHASE = "phase"  # This and the next exist only inside TensorFlow's dilated convolution.
    PHASED_TIME = "phases of time"

    def __str__(self) -> str:
        return "time" if self in (Axis.QUERY, Axis.KEY) else self.value


class Misplaced(ModelError):
    """A layer does not fit its operand's axes. A file that its framework runs gives this only under a wrong layout."""


class Span(NamedTuple):
    """Marks an axis as time or batch. A span of size 1 is only a hint, since a graph may treat it as any unit axis."""

    label: Axis
    size: int
    formula: Formula | None = None  # It is None if every input gives this size.
    open: bool = False  # The file leaves the size open, so `size` is a stand-in.


class Size(int):
    """A number that the graph computed from the steps or rows."""

    origin: Origin

    def __new__(cls, value: int, origin: Origin) -> Size:
        size = super().__new__(cls, value)
        size.origin = origin
        return size

    def __add__(self, other: int) -> int:
        return size_of(int(self) + int(other), symbolic.origin_of(symbolic.add, self.origin, term_of(other)))

    __radd__ = __add__


def size_of(value: int, origin: Origin | None) -> int:
    return value if origin is None else Size(value, origin)


def term_of(size: int) -> Term:
    return size.origin if isinstance(size, Size) else size


def not_attention(reason: str) -> ModelError:
    return ModelError(
        f"it pairs every step with every other, and {reason}. Except as attention, that needs a file with a fixed "
        "number of steps"
    )


def across(labels: Sequence[Axis]) -> ModelError:
    """Return the error for an operator that can't work along an axis with these labels."""
    if Axis.QUERY in labels or Axis.KEY in labels:
        return not_attention("then works across those steps")
    return ModelError(f"it works across the {' and '.join(labels)} axis, but each row must stand alone")


def check_size(shape: Sequence[int], stretched: bool = False) -> None:
    """Call this before a tensor's elements are written out."""
    if stretched and math.prod(shape) > MOST_STRETCHED:
        raise ModelError(GROWS)
    if math.prod(shape) > MOST_ELEMENTS:
        raise ModelError(f"it makes a tensor of shape {tuple(shape)}, past the limit of {MOST_ELEMENTS:,} elements")


def check_rank(rank: int) -> None:
    limits.check("the number of axes", rank, _MOST_AXES)
