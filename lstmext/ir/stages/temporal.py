"""The stages that move steps about, or that go between a sequence and a vector."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, get_args

from lstmext import limits
from lstmext.errors import ModelError
from lstmext.ir.clocks import Clock, fixed
from lstmext.ir.fields import check_choice, check_count, check_number
from lstmext.ir.stages.stepwise import Reduction
from lstmext.ir.stages.values import BaseStage, Reach, Value, group_size, one_sequence, one_vector
from lstmext.records import record

# These are NumPy's, and like it they repeat a sequence that is shorter than its padding.
PadMode = Literal["constant", "reflect", "symmetric", "edge", "wrap"]


class _OverTheWhole(BaseStage):
    @property
    def reach(self) -> Reach:
        return "whole"


@record(frozen=True)
class Crop(_OverTheWhole):
    """Gives x[start:stop], as in Python. A start that counts from the end needs a stop that does too."""

    start: int = 0
    stop: int | None = None

    def clock(self, source: Clock) -> Clock:
        dropped = min(self.stop or 0, 0)
        if self.start < 0:
            return source.at_most(-self.start).then(dropped)
        return (source if self.stop is None or dropped else source.at_most(self.stop)).then(dropped - self.start)

    def output(self, reads: Sequence[Value]) -> Value:
        for bound in (self.start, 0 if self.stop is None else self.stop):
            check_count("a bound", bound, -limits.MOST_REACH, limits.MOST_REACH)
        if self.start < 0 and self.stop is not None and self.stop >= 0:
            raise ModelError("it counts its start from the end of the sequence, and its stop from the beginning")
        return Value("sequence", one_sequence(reads).width, self.clock(reads[0].clock))

    def describe(self, reads: Sequence[Value]) -> str:
        return f"crop: steps [{self.start or ''}:{'' if self.stop is None else self.stop}]"


@record(frozen=True)
class Pad(_OverTheWhole):
    before: int
    after: int
    value: float = 0.0
    mode: PadMode = "constant"

    def output(self, reads: Sequence[Value]) -> Value:
        check_count("the padding before", self.before, 0)
        check_count("the padding after", self.after, 0)
        check_number("the padding's value", self.value)
        check_choice("the padding's mode", self.mode, get_args(PadMode))
        return Value("sequence", one_sequence(reads).width, reads[0].clock.then(self.before + self.after))

    def describe(self, reads: Sequence[Value]) -> str:
        mode = "" if self.mode == "constant" else f", in the mode {self.mode}"
        return f"padding: {self.before} steps before and {self.after} after{mode}"


@record(frozen=True)
class Reverse(_OverTheWhole):
    def output(self, reads: Sequence[Value]) -> Value:
        return one_sequence(reads).of_width(reads[0].width)

    def describe(self, reads: Sequence[Value]) -> str:
        return "reverse time"


@record(frozen=True)
class TimeSoftmax(_OverTheWhole):
    """A softmax of each feature over the steps, as in attention pooling."""

    def output(self, reads: Sequence[Value]) -> Value:
        return one_sequence(reads).of_width(reads[0].width)

    def describe(self, reads: Sequence[Value]) -> str:
        return "softmax over time"


@record(frozen=True)
class GroupNorm(_OverTheWhole):
    """Gives (x - mean) / sqrt(variance + epsilon), over all the steps of each group of features."""

    groups: int
    epsilon: float

    def output(self, reads: Sequence[Value]) -> Value:
        check_number("epsilon", self.epsilon, 0)
        group_size(one_sequence(reads), self.groups)
        return reads[0].of_width(reads[0].width)

    def describe(self, reads: Sequence[Value]) -> str:
        if self.groups == reads[0].width:
            return "instance norm over time"
        return f"group norm over time: {self.groups} group{'s' * (self.groups > 1)}"


@record(frozen=True)
class Step(BaseStage):
    """Gives x[index], as in Python, or zeros for a row that has no such step."""

    index: int

    @property
    def reach(self) -> Reach:
        return "past" if self.index == -1 else "whole"

    def clock(self, source: Clock) -> Clock:
        """Return a clock that counts one step for a row that is long enough to have this one, and none otherwise."""
        return source.then(-max(self.index, -1 - self.index)).at_most(1)

    def output(self, reads: Sequence[Value]) -> Value:
        check_count("the step", self.index, -limits.MOST_REACH, limits.MOST_REACH)
        if self.clock(one_sequence(reads).clock).is_empty:
            raise ModelError(f"the sequence never has a step {self.index}")
        return Value("vector", reads[0].width)

    def describe(self, reads: Sequence[Value]) -> str:
        return "last step" if self.index == -1 else f"step {self.index}"


LAST = Step(-1)


@record(frozen=True)
class Total(BaseStage):
    """Gives each feature's sum, mean or maximum over the steps, or zeros for a row that has no steps."""

    operation: Reduction

    @property
    def reach(self) -> Reach:
        return "past"

    def output(self, reads: Sequence[Value]) -> Value:
        check_choice("the reduction", self.operation, get_args(Reduction))
        return Value("vector", one_sequence(reads).width)

    def describe(self, reads: Sequence[Value]) -> str:
        return f"{self.operation} over time"


@record(frozen=True)
class Flatten(_OverTheWhole):
    """Puts all the steps side by side in one vector. Every row must have exactly `steps` of them."""

    steps: int

    def output(self, reads: Sequence[Value]) -> Value:
        check_count("the number of steps", self.steps)
        return Value("vector", self.steps * one_sequence(reads).width)

    def lined_up(self, reads: Sequence[Value]) -> list[Clock]:
        return [reads[0].clock, fixed(self.steps)]

    def describe(self, reads: Sequence[Value]) -> str:
        return f"flatten {self.steps} steps"


@record(frozen=True)
class Unflatten(_OverTheWhole):
    """Cuts a vector into `steps` equal steps."""

    steps: int

    def output(self, reads: Sequence[Value]) -> Value:
        return Value("sequence", group_size(one_vector(reads), self.steps), fixed(self.steps))

    def describe(self, reads: Sequence[Value]) -> str:
        return f"reshape to {self.steps} steps"


@record(frozen=True)
class Repeat(BaseStage):
    """Repeats a vector at every step. Without `steps`, it takes their number from a second value, maybe of tokens."""

    steps: int | None = None

    @property
    def reach(self) -> Reach:
        return "step" if self.steps is None else "whole"

    def output(self, reads: Sequence[Value]) -> Value:
        if self.steps is not None:
            check_count("the number of steps", self.steps)
            return Value("sequence", one_vector(reads).width, fixed(self.steps))
        if len(reads) != 2 or reads[1].kind == "vector":
            raise ModelError("it needs a number of steps, or a sequence to take it from")
        return Value("sequence", one_vector(reads[:1]).width, reads[1].clock)

    def describe(self, reads: Sequence[Value]) -> str:
        return f"repeat for {'each step' if self.steps is None else f'{self.steps} steps'}"
