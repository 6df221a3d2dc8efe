"""What flows between stages, and what every stage says of itself."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from lstmext.arrays import Array
from lstmext.errors import ModelError
from lstmext.ir.clocks import ONCE, Clock
from lstmext.ir.fields import check_count
from lstmext.ir.quantised import Quantised

Kind = Literal["sequence", "vector", "tokens"]
Reach = Literal["step", "past", "whole"]  # a result reads its own step, earlier steps too, or any step


class Value(NamedTuple):
    kind: Kind
    width: int
    clock: Clock = ONCE
    states: tuple[int, int] | None = None  # the widths of the final h and c, straight out of a recurrent layer

    def of_width(self, width: int) -> Value:
        return Value(self.kind, width, self.clock)


class BaseStage(ABC):
    @abstractmethod
    def output(self, reads: Sequence[Value]) -> Value:
        """Return the stage's value, or raise ModelError if the stage is ill-formed or can't take these values."""

    @abstractmethod
    def describe(self, reads: Sequence[Value]) -> str:
        """Describe the stage in one line. What comes before a colon serves as its name."""

    @property
    def reach(self) -> Reach:
        return "step"

    def lined_up(self, reads: Sequence[Value]) -> list[Clock]:
        """Return the clocks that must agree in every row of a call."""
        return [value.clock for value in reads if value.kind != "vector"]

    @property
    def parameters(self) -> list[Array]:
        return weights_in(self)


def weights_in(part: object) -> list[Array]:
    return [value for value in vars(part).values() if _is_weight(value)]


def _is_weight(value: object) -> bool:
    return isinstance(value, Quantised) or (isinstance(value, np.ndarray) and value.dtype.kind == "f")


def numbers(reads: Sequence[Value], count: int) -> Sequence[Value]:
    """Check that there are `count` values and that none holds tokens, and return them."""
    if len(reads) != count:
        raise ModelError(f"it takes {count} values, but is given {len(reads)}")
    if any(value.kind == "tokens" for value in reads):
        raise ModelError("tokens must go straight from the input to an embedding")
    return reads


def one(reads: Sequence[Value], width: int | None = None) -> Value:
    (value,) = numbers(reads, 1)
    if width not in (None, value.width):
        raise ModelError(f"it takes {width} features, but the stage before it gives {value.width}")
    return value


def one_sequence(reads: Sequence[Value], width: int | None = None) -> Value:
    if one(reads).kind != "sequence":
        raise ModelError("it needs a sequence, but is given a vector, as after 'last' or 'final'")
    return one(reads, width)


def one_vector(reads: Sequence[Value]) -> Value:
    if one(reads).kind != "vector":
        raise ModelError("it needs a vector, but is given a sequence")
    return reads[0]


def joined(reads: Sequence[Value], width: int) -> Value:
    """Return the value that joining these gives. A vector among sequences counts for every step."""
    clocks = [value.clock for value in reads if value.kind == "sequence"]
    if not clocks:
        return Value("vector", width)
    return Value("sequence", width, min(clocks, key=lambda clock: clock.input is None))


def group_size(value: Value, groups: int) -> int:
    """Return the features in each of `groups` equal parts of a step, refusing a width that does not divide."""
    check_count("the number of groups", groups)
    if value.width % groups:
        raise ModelError(f"it takes {groups} equal groups of features, but is given {value.width} features")
    return value.width // groups


def in_groups(groups: int) -> str:
    return f", at each of {groups} positions" if groups > 1 else ""
