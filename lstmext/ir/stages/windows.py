"""Convolution and pooling, over time or over the positions inside a step."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, get_args

from lstmext import limits
from lstmext.arrays import Array
from lstmext.errors import ModelError
from lstmext.ir.clocks import Clock, fixed
from lstmext.ir.fields import check_choice, check_count, check_matrix, check_optional
from lstmext.ir.stages.values import BaseStage, Reach, Value, group_size, one, one_sequence
from lstmext.records import record

# "same" pads to ceil(n / stride) results, with an odd step of padding at the end; "same_lower" puts it at the start.
# "ceil" is "given", and also keeps a last window that hangs over the end, unless it would start in the padding.
Padding = Literal["given", "same", "same_lower", "ceil"]


@record(frozen=True)
class Window:
    size: int
    stride: int = 1
    dilation: int = 1
    before: int = 0  # padding; for a convolution, a negative amount crops
    after: int = 0
    padding: Padding = "given"
    positions: int | None = None  # if given, it slides over this many positions inside a step, not over time

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1

    @property
    def is_same(self) -> bool:
        return self.padding in ("same", "same_lower")

    @property
    def may_pad(self) -> bool:
        return self.span > 1 if self.is_same else max(self.ends(1)) > 0

    @property
    def overhang(self) -> int:
        """Return how far past the padding a window may reach."""
        return min(self.stride - 1, self.span - 1 - self.after) if self.padding == "ceil" else 0

    @property
    def reach(self) -> Reach:
        if self.positions:
            return "step"
        ends = self.ends(1)
        return "whole" if self.stride > 1 or ends != (self.span - 1, 0) else "past" if self.span > 1 else "step"

    def ends(self, n: int) -> tuple[int, int]:
        """Return the padding before and after n steps. It depends on n only if it is "same" with a stride."""
        if not self.is_same:
            return self.before, self.after + self.overhang
        total = max(0, (n - 1) // self.stride * self.stride + self.span - n)
        before = (total + (self.padding == "same_lower")) // 2
        return before, total - before

    def clock(self, source: Clock) -> Clock:
        return source.then(
            self.stride - 1 if self.is_same else sum(self.ends(1)) - self.span + self.stride, self.stride
        )

    def slide(self, reads: Sequence[Value], channels: int | None, outputs: int | None) -> Value:
        """Return the value of a stage that maps `channels` to `outputs`. Pooling takes any, and passes None."""
        if self.positions is None:
            value = one_sequence(reads, channels)
            limits.check("the size of its window", self.span * value.width, limits.MOST_FEATURES)
            return Value("sequence", outputs or value.width, self.clock(value.clock))

        found = group_size(one(reads), self.positions)
        one(reads, self.positions * (channels or found))
        if not (places := self.clock(fixed(self.positions)).offset):
            raise ModelError(f"its window spans {self.span} positions, but a step has {self.positions}")
        padded = self.positions + sum(map(abs, self.ends(self.positions)))
        limits.check("the size of its windows", max(padded, places * self.size) * found, limits.MOST_FEATURES)
        return reads[0].of_width(places * (outputs or found))

    def describe(self) -> str:
        options = {
            f"window {self.size}": True,
            f"stride {self.stride}": self.stride > 1,
            f"dilation {self.dilation}": self.dilation > 1,
            "causal" if self.reach == "past" else f"padded {self.before} and {self.after}": self.before or self.after,
            f"{self.padding} padding": self.padding != "given",
            f"over {self.positions} positions of a step": self.positions,
        }
        return ", ".join(text for text, present in options.items() if present)


def _checked(window: object, may_crop: bool) -> Window:
    if not isinstance(window, Window):
        raise ModelError(f"{window!r} is not a window")
    for name in ("size", "stride", "dilation"):
        check_count(name, getattr(window, name))
    check_choice("the padding", window.padding, get_args(Padding))
    least = -limits.MOST_FEATURES if may_crop and window.padding == "given" else 0
    for name in ("before", "after"):
        check_count(f"the padding {name}", getattr(window, name), least)
    if window.is_same and (window.before or window.after):
        raise ModelError("its padding is both given and 'same'")
    return window


@record(frozen=True, eq=False)
class Convolution(BaseStage):
    """A convolution, whose padding is zeros."""

    weights: Array  # (outputs, window's size, channels); may be a Quantised
    bias: Array | None
    window: Window

    @property
    def reach(self) -> Reach:
        return self.window.reach

    def output(self, reads: Sequence[Value]) -> Value:
        check_matrix("weights", self.weights, ("outputs", _checked(self.window, may_crop=True).size, "channels"))
        check_optional("bias", self.bias, (len(self.weights),))
        return self.window.slide(reads, self.weights.shape[2], len(self.weights))

    def describe(self, reads: Sequence[Value]) -> str:
        return f"convolution {self.weights.shape[2]} -> {len(self.weights)}: {self.window.describe()}"


@record(frozen=True)
class Pool(BaseStage):
    """Each channel's mean or maximum over a window. Padding takes no part, unless a mean counts it as zeros."""

    operation: Literal["mean", "max"]
    window: Window
    counts_padding: bool = False

    @property
    def reach(self) -> Reach:
        return self.window.reach

    def output(self, reads: Sequence[Value]) -> Value:
        check_choice("the pooling", self.operation, ("mean", "max"))
        check_choice("counts_padding", self.counts_padding, (False, self.operation == "mean"))
        return _checked(self.window, may_crop=False).slide(reads, None, None)

    def describe(self, reads: Sequence[Value]) -> str:
        return f"{self.operation} pooling: {self.window.describe()}{', counting padding' * self.counts_padding}"
