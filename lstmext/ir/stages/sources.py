"""The stages that data comes from."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import get_args

from lstmext.arrays import Array
from lstmext.errors import ModelError
from lstmext.ir.clocks import Clock
from lstmext.ir.fields import check_choice, check_count, check_number, check_shape
from lstmext.ir.stages.values import BaseStage, Kind, Value, numbers, one, one_sequence
from lstmext.records import record


@record(frozen=True)
class Input(BaseStage):
    name: str
    kind: Kind
    width: int  # 1 for tokens
    steps: int | None = None  # the length that the file was built for
    inner: tuple[int, ...] = ()  # a step's axes in the file, where it has several
    channels_first: bool = False  # the file has time after the features, and the user has not given a layout
    time_axis: int | None = None  # where the file has time, if that is after some features

    def output(self, reads: Sequence[Value]) -> Value:
        """Leave the clock unset, because `value_of` gives a sequence its clock from its place among the inputs."""
        numbers(reads, 0)
        check_choice("its kind", self.kind, get_args(Kind))
        check_count("its width", self.width, most=1 if self.kind == "tokens" else 2**62)
        check_choice("channels_first", self.channels_first, (True, False))
        for name, count in (("its number of steps", self.steps), ("its time axis", self.time_axis)):
            if count is not None:
                check_count(name, count, most=2**62)
        if not isinstance(self.name, str) or not isinstance(self.inner, tuple):
            raise ModelError("its name or its inner axes are damaged")
        for size in self.inner:
            check_count("an inner axis", size)
        if self.inner and (math.prod(self.inner) != self.width or self.kind == "tokens"):
            raise ModelError(f"its inner axes {self.inner} don't hold its {self.width} features")
        return Value(self.kind, self.width)

    def describe(self, reads: Sequence[Value]) -> str:
        return f"input {self.name}"


@record(frozen=True, eq=False)
class Constant(BaseStage):
    """The same vector for every row."""

    values: Array

    def output(self, reads: Sequence[Value]) -> Value:
        numbers(reads, 0)
        check_shape("the values", self.values, ("features",))
        return Value("vector", len(self.values))

    def describe(self, reads: Sequence[Value]) -> str:
        return f"constant {self.values[0]:g}" if len(self.values) == 1 else f"constant of {len(self.values)}"


@record(frozen=True, eq=False)
class Embedding(BaseStage):
    """Gives the table's row for a token, or for each feature that is the number of a category.

    Such a number is rounded towards zero. One that is outside the table gives NaN, unless the call has refused it.
    """

    table: Array  # (tokens, width)

    def output(self, reads: Sequence[Value]) -> Value:
        check_shape("the table", self.table, ("tokens", "width"))
        if [value.kind for value in reads] == ["tokens"]:
            return Value("sequence", self.table.shape[1], reads[0].clock)
        return one(reads).of_width(reads[0].width * self.table.shape[1])

    def describe(self, reads: Sequence[Value]) -> str:
        return f"embedding {len(self.table)} tokens -> {self.table.shape[1]}"


@record(frozen=True)
class Mask(BaseStage):
    """Gives 0 for a step whose token, or every one of whose features, equals `value`, and 1 for any other."""

    value: float

    def output(self, reads: Sequence[Value]) -> Value:
        check_number("the value to mask", self.value)
        return _mask_of(reads)

    def describe(self, reads: Sequence[Value]) -> str:
        return f"mask: hides steps that equal {self.value:g}"


@record(frozen=True)
class LengthMask(BaseStage):
    """Gives 1 for the steps of an input that lie within the call's lengths, and 0 for its padding.

    It is for a file that itself takes lengths. In a model that has one, the lengths cut nothing short.
    """

    def output(self, reads: Sequence[Value]) -> Value:
        mask = _mask_of(reads)
        if mask.clock.input is None or mask.clock != Clock(mask.clock.input):
            raise ModelError("lengths can only count the steps of an input")
        return mask

    def describe(self, reads: Sequence[Value]) -> str:
        return "mask: hides steps past the lengths"


def _mask_of(reads: Sequence[Value]) -> Value:
    is_tokens = [value.kind for value in reads] == ["tokens"]
    return Value("sequence", 1, (reads[0] if is_tokens else one_sequence(reads)).clock)
