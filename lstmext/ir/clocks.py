"""How many steps a sequence has, given how many an input has."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from lstmext import limits
from lstmext.records import record


@record(frozen=True)
class Clock:
    """Where the input has n steps, this counts (n + offset) // stride, but at most `most`, and none if n < least.

    Windows and crops of any depth compose to this form, so sequences whose clocks are equal always line up.
    """

    input: int | None  # None: there are always `offset` steps
    offset: int = 0
    stride: int = 1
    least: int = 1
    most: int | None = None
    padded: bool = False  # n is all the steps of x, whatever the row's length

    def steps(self, n: Any) -> Any:
        """Return the clock's steps where the input has n. `n` may be an array of lengths."""
        if self.input is None:
            return self.offset
        steps = (n + self.offset) // self.stride * (n >= self.least)
        if self.most is None:
            return steps
        return np.minimum(steps, self.most) if isinstance(steps, np.ndarray) else min(steps, self.most)

    def then(self, offset: int, stride: int = 1) -> Clock:
        """Return the clock of a stage that makes m > 0 steps into (m + offset) // stride."""
        if self.input is None:
            return fixed(max(0, (self.offset + offset) // stride) if self.offset else 0)
        needed = max(1, stride - offset)
        clock = replace(
            self,
            offset=self.offset + offset * self.stride,
            stride=self.stride * stride,
            least=max(self.least, needed * self.stride - self.offset),
            most=None if self.most is None else max(0, (self.most + offset) // stride),
        )
        limits.check("its reach in steps", max(abs(clock.offset), clock.stride, clock.least), limits.MOST_REACH)
        return clock

    def at_most(self, most: int) -> Clock:
        if self.input is None:
            return fixed(min(self.offset, most))
        return replace(self, most=most if self.most is None else min(self.most, most))

    @property
    def is_empty(self) -> bool:
        return self.most == 0 or (self.input is None and self.offset == 0)


def fixed(steps: int) -> Clock:
    return Clock(None, steps)


ONCE = fixed(1)  # the clock of a vector
