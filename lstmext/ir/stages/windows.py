"""Convolution and pooling, over time, over the positions inside a step, or both.

A stage has a window for each axis that it slides along. Only the first may slide over time. A step's features are then
the other axes' positions, in the windows' order, with the channels last.
"""

from __future__ import annotations

import math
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
_MOST_AXES = 16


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

    @property
    def results(self) -> int:
        """Return how many positions a window inside a step gives."""
        return self.clock(fixed(self.positions or 0)).offset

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


def _check(window: object, may_crop: bool) -> None:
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
    if window.positions is not None:
        check_count("the number of positions", window.positions)
        if not window.results:
            raise ModelError(f"its window spans {window.span} positions, but a step has {window.positions}")


class _Sliding(BaseStage):
    window: Window
    inner: tuple[Window, ...]

    @property
    def reach(self) -> Reach:
        return self.window.reach

    @property
    def windows(self) -> tuple[Window, ...]:
        return self.window, *self.inner

    @property
    def inside(self) -> list[Window]:
        """Return the windows that slide inside a step."""
        return [window for window in self.windows if window.positions]

    @property
    def positions(self) -> int:
        return math.prod(window.positions or 1 for window in self.windows)

    @property
    def taps(self) -> int:
        return math.prod(window.size for window in self.windows)

    @property
    def may_pad(self) -> bool:
        return any(window.may_pad for window in self.windows)

    def _check_windows(self, may_crop: bool) -> None:
        if not isinstance(self.inner, tuple) or len(self.inner) >= _MOST_AXES:
            raise ModelError(f"it may slide along up to {_MOST_AXES} axes")
        for window in self.windows:
            _check(window, may_crop)
        if not all(window.positions for window in self.inner):
            raise ModelError("only its first window may slide over time")

    def _slid(self, reads: Sequence[Value], channels: int, outputs: int) -> Value:
        x = (one if self.window.positions else one_sequence)(reads, self.positions * channels)
        results = math.prod(window.results for window in self.inside)
        limits.check("the number of taps in all its windows", results * self.taps, limits.MOST_FEATURES)
        if self.window.positions:
            return x.of_width(results * outputs)
        widest = max(self.positions, results) * channels
        limits.check("the size of its window", self.window.span * widest, limits.MOST_FEATURES)
        return Value("sequence", results * outputs, self.window.clock(x.clock))

    def _described(self, name: str) -> str:
        rank = f"{len(self.windows)}-D " if self.inner else ""
        texts = [window.describe() for window in self.windows]
        alike = self.inner and len(set(texts)) == 1
        return f"{rank}{name}: " + (f"{texts[0]}, along each axis" if alike else "; ".join(texts))


@record(frozen=True, eq=False)
class Convolution(_Sliding):
    """A convolution, whose padding is zeros. Each group of outputs reads only its own group of the channels."""

    weights: Array  # (outputs, taps, a group's channels), with the last window's taps innermost; may be a Quantised
    bias: Array | None
    window: Window
    inner: tuple[Window, ...] = ()
    groups: int = 1

    @property
    def channels(self) -> int:
        return self.groups * int(self.weights.shape[2])

    def output(self, reads: Sequence[Value]) -> Value:
        self._check_windows(may_crop=True)
        check_matrix("weights", self.weights, ("outputs", self.taps, "channels"))
        check_optional("bias", self.bias, (len(self.weights),))
        check_count("the number of groups", self.groups)
        if len(self.weights) % self.groups:
            raise ModelError(f"its {len(self.weights)} outputs don't fall into {self.groups} groups")
        return self._slid(reads, self.channels, len(self.weights))

    def describe(self, reads: Sequence[Value]) -> str:
        name = f"convolution {self.channels} -> {len(self.weights)}"
        if self.groups > 1:
            name = f"depthwise {name}" if self.groups == self.channels else f"{name} in {self.groups} groups"
        return self._described(name)


@record(frozen=True)
class Pool(_Sliding):
    """Each channel's mean or maximum over a window. Padding takes no part, unless a mean counts it as zeros."""

    operation: Literal["mean", "max"]
    window: Window
    counts_padding: bool = False
    inner: tuple[Window, ...] = ()

    def output(self, reads: Sequence[Value]) -> Value:
        check_choice("the pooling", self.operation, ("mean", "max"))
        check_choice("counts_padding", self.counts_padding, (False, self.operation == "mean"))
        self._check_windows(may_crop=False)
        channels = group_size(one(reads), self.positions)
        return self._slid(reads, channels, channels)

    def describe(self, reads: Sequence[Value]) -> str:
        return self._described(f"{self.operation} pooling") + ", counting padding" * self.counts_padding
