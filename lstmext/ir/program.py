"""What every back end runs: a few primitives, grouped in passes over time.

A pass takes each row through its operations, in order, for every step of one clock. An operation reads only the same
step of `run` buffers, plus a state of its own, so a back end may take a pass a few steps at a time or all at once.
Anything else goes through a stored buffer, which an earlier phase has finished. A phase's passes are independent.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from typing import Literal, NamedTuple

import numpy as np

from lstmext.arrays import Array
from lstmext.ir.clocks import ONCE, Clock
from lstmext.ir.fourier import Fourier
from lstmext.ir.stages import Activation, Cell, Kind, Operation, PadMode
from lstmext.records import cached_property, record

Role = Literal["run", "input", "output", "between", "constant"]


@dataclass(eq=False)
class Buffer:
    """A `run` buffer belongs to one pass. The other roles are stored: they hold every step of their clock.

    `number` is the place of an input, an output or a constant. For the other roles it is a slot, which buffers share
    if their lives don't overlap: `between` buffers of one clock, and `run` buffers whose clocks are both ONCE or both
    not. Inside a pass, no operation's target shares a slot with what it reads.
    """

    role: Role
    width: int
    clock: Clock = ONCE  # a stored buffer whose clock is ONCE gives its one vector for every step
    number: int = 0
    values: Array | None = None  # of a constant, the same for every row: (width,), or (tokens, width) for a table

    @property
    def whole(self) -> Part:
        return Part(self, 0, self.width)


class Part(NamedTuple):
    buffer: Buffer
    column: int
    width: int

    def columns(self, first: int, width: int) -> Part:
        return Part(self.buffer, self.column + first, width)


@record(frozen=True, eq=False, kw_only=True)
class _Primitive:
    """Unless a primitive says otherwise, it reads parts of run buffers, and its target is the whole of one."""

    stage: int = 0  # its place in Program.stages

    def parts(self) -> Iterator[tuple[str, Part]]:
        return ((one.name, value) for one in fields(self) if isinstance(value := getattr(self, one.name), Part))

    @property
    def written(self) -> list[Buffer]:
        return [part.buffer for name, part in self.parts() if name == "target" or name.startswith("final")]

    @property
    def read(self) -> list[Buffer]:
        return [part.buffer for name, part in self.parts() if name != "target" and not name.startswith("final")]


# An anchor says where step 0 of a Read begins, for a row with n steps in the source and m in the pass. With
# short = max(0, (m - 1) * stride + (size - 1) * dilation + 1 - n):
#   start: 0      end: n - m      last: n - 1      same: -(short // 2)      same_lower: -((short + 1) // 2)
Anchor = Literal["start", "end", "last", "same", "same_lower"]


class Taps(NamedTuple):
    """Tap k of step t is the source's step anchor + offset + t * stride + k * dilation, if it has one, or padding."""

    size: int = 1
    stride: int = 1
    dilation: int = 1
    offset: int = 0
    anchor: Anchor = "start"
    fill: float = 0.0  # may be minus infinity
    mode: PadMode = "constant"


@record(frozen=True, eq=False)
class Read(_Primitive):
    """Copies from a stored buffer to part of a run buffer. Tap k goes `k * pitch` columns after the target."""

    source: Part
    target: Part
    clock: Clock  # counts the source's steps
    taps: Taps = field(default_factory=Taps)
    pitch: int = 0
    hop: int = 0  # step t reads t * hop columns further on
    tokens: Part | None = None  # if given, this input is tapped instead, and chooses rows of the source, a table

    def is_plain(self, pass_clock: Clock) -> bool:
        """Return whether each step of the pass reads the same step of the source, and nothing else."""
        return self.clock == pass_clock and self.taps == Taps() and not self.hop


@record(frozen=True, eq=False)
class Write(_Primitive):
    """Copies to part of an output or a `between` buffer. With `step`, a Python index, it copies that step alone."""

    source: Part
    target: Part
    step: int | None = None  # a row that has no such step gets zeros


@record(frozen=True, eq=False)
class Copy(_Primitive):
    """Copies between run buffers. The target may be part of one."""

    source: Part
    target: Part


@record(frozen=True, eq=False)
class Gather(_Primitive):
    source: Part
    target: Part
    indices: Array  # int64, into the source


@record(frozen=True, eq=False)
class LookUp(_Primitive):
    """Puts side by side the rows of a constant that the source's features number. A number outside it gives NaN."""

    source: Part
    target: Part
    table: Part
    rows: int


class Windows(NamedTuple):
    """Where in a step the taps of some windows lie. A tap is `channels` columns, or is padding if it starts at -1."""

    starts: Array  # (windows, taps) of int64
    channels: int

    def runs(self) -> Array:
        """Return the windows in order as pairs of a start and a width, with each window's neighbouring taps joined."""
        starts, is_first = self.starts, np.ones(self.starts.shape, bool)
        is_first[:, 1:] = starts[:, 1:] != np.where(starts[:, :-1] < 0, -1, starts[:, :-1] + self.channels)
        firsts = np.flatnonzero(is_first)
        return np.stack([starts.ravel()[firsts], np.diff(firsts, append=starts.size) * self.channels], axis=1)


@record(frozen=True, eq=False)
class Product(_Primitive):
    """Gives weights @ source + bias, or that of each window's taps side by side. Padding is zeros."""

    source: Part
    target: Part
    weights: Array  # (outputs, inputs); for simd alone it may be a Quantised, as may a cell's matrices
    bias: Array | None
    windows: Windows | None = None
    fourier: Fourier | None = None  # what the weights are, so that a back end may take an FFT instead

    @property
    def count(self) -> int:
        return self.target.width // len(self.weights)


@record(frozen=True, eq=False)
class Channelwise(_Primitive):
    """Gives each channel's sum or maximum over each window's taps. Padding takes no part, and NaN wins."""

    source: Part
    target: Part
    operation: Literal["sum", "max"]
    windows: Windows
    weights: Array | None = None  # (1 + taps, channels): what a sum starts from, and then each tap's factor


@record(frozen=True, eq=False)
class Attend(_Primitive):
    """Runs an `Attention` stage on whole sequences. Its parts are stored, and its pass has the clock ONCE."""

    source: Part  # the queries
    target: Part  # a `between` buffer
    keys: Part
    values: Part
    mask: Part | None
    clock: Clock  # counts the queries
    key_clock: Clock
    heads: int
    causal: bool
    additive: Array | None


@record(frozen=True, eq=False)
class Apply(_Primitive):
    source: Part
    target: Part
    activation: Activation


@record(frozen=True, eq=False)
class Combine(_Primitive):
    """Either operand may be a constant, and may have one column, which then counts for all."""

    source: Part
    other: Part
    target: Part
    operation: Operation


@record(frozen=True, eq=False)
class ReduceGroups(_Primitive):
    """Gives the sum, the maximum or the first maximum's index, of each `size` features in turn. NaN wins."""

    source: Part
    target: Part
    operation: Literal["sum", "max", "argmax"]
    size: int


@record(frozen=True, eq=False)
class Normalize(_Primitive):
    """Applies layer norm to each group of len(weights) features, taking the mean first and then the variance."""

    source: Part
    target: Part
    weights: Array
    bias: Array
    epsilon: float


@record(frozen=True, eq=False)
class SoftmaxGroups(_Primitive):
    """Takes the softmax, or its logarithm, of each of `groups` equal parts of the source."""

    source: Part
    target: Part
    logarithm: bool
    groups: int


@record(frozen=True, eq=False)
class Recall(_Primitive):
    """Puts the steps t - (taps - 1) * dilation, ..., t - dilation, t side by side. Its pass must run forward.

    Its memory is the `history` steps before the call's first, oldest first.
    """

    source: Part
    target: Part
    taps: int
    dilation: int
    memory: int  # where its part of a row's memory starts

    @property
    def history(self) -> int:
        return (self.taps - 1) * self.dilation


@record(frozen=True, eq=False)
class Accumulate(_Primitive):
    """Keeps a running sum or maximum, in the pass's direction. NaN wins.

    Its memory is the result so far, and then, for a sum, as many terms of Kahan's compensation, without which a long
    sequence's mean would drift. A term that is not finite counts as zero.
    """

    source: Part
    operation: Literal["sum", "max"]
    memory: int
    target: Part | None = None  # the result up to each step
    final: Part | None = None  # a `between` vector: the result at the end, even of no steps


@record(frozen=True, eq=False)
class Recur(_Primitive):
    """Runs a cell, in a pass of the cell's direction. The target gets h at every step, masked or not.

    The initial and final parts are stored vectors. A cell that is not an LSTM ignores the given c, and leaves zeros.
    """

    source: Part
    target: Part
    cell: Cell
    index: int  # of its entry in h and c
    mask: Part | None = None  # one column: a step where it is zero keeps the state, and its source is never used
    initial_h: Part | None = None  # takes the place of the call's entry, unless the row has started
    initial_c: Part | None = None
    memory: int | None = None  # with either of those, one value: nonzero once the row has started, and 1 after a call
    final_h: Part | None = None
    final_c: Part | None = None
    projected: bool = False  # the source is the cell's input product already, as in ir/projecting.py


Primitive = (
    Read
    | Write
    | Copy
    | Gather
    | Product
    | Apply
    | Combine
    | ReduceGroups
    | Normalize
    | SoftmaxGroups
    | Recall
    | Accumulate
    | Recur
    | LookUp
    | Channelwise
    | Attend
)


@record(frozen=True, eq=False)
class Pass:
    clock: Clock
    backward: bool
    ops: tuple[Primitive, ...]

    @property
    def steps_for_y(self) -> int | None:
        """Return after how many of a row's steps the pass may stop if no state is wanted, or None if it needs all."""
        most = 0
        for op in (op for op in self.ops if any(buffer.role != "run" for buffer in op.written)):
            if not isinstance(op, Write) or op.step is None or (op.step < 0) != self.backward:
                return None
            most = max(most, -op.step, op.step + 1)
        return most


@record(frozen=True)
class Port:
    """An input or output of a model, as users see it."""

    name: str
    kind: Kind
    width: int  # 1 for tokens
    steps: int | None  # the length that the file was built for


class Inlet(NamedTuple):
    port: Port
    inner: tuple[int, ...]  # a step's axes in the file
    tokens: int  # the size of the vocabulary, or zero
    fewest_steps: int  # with fewer, some window or crop would give no steps
    channels_first: bool  # a square x could be in the file's own shape, so the call must give its layout
    categories: tuple[tuple[int, int], ...]  # each feature that an embedding reads, and the size of its table
    time_axis: int | None  # where the file has time, if that is after some features

    @property
    def from_the_files_shape(self) -> str:
        """Say how to make x of an array in the file's own shape, or nothing if the two are the same."""
        if self.time_axis is None:
            return ""
        recipe = f"np.moveaxis(x, {self.time_axis}, 1).reshape(len(x), -1, {self.port.width})"
        return f"the file has time on axis {self.time_axis}, so pass an array of its shape as {recipe}"


class Outlet(NamedTuple):
    port: Port
    clock: Clock  # counts the output's steps, padding included
    filled: Clock  # counts the steps that a row keeps; the back end makes the rest zero, whatever was written


class Agreement(NamedTuple):
    """Two clocks that a call must make equal, for the whole of x and in each row. Back ends rely on it."""

    first: Clock
    second: Clock
    stage: int | None  # None where the model as a whole is right at one length alone


class StageNote(NamedTuple):
    name: str
    description: str
    for_state: bool  # h or c depends on it
    is_mask: bool


@record(frozen=True, eq=False)
class Program:
    dtype: Literal["float32", "float64"]
    batch_first: bool | None
    inputs: tuple[Inlet, ...]
    outputs: tuple[Outlet, ...]
    input_size: int  # of the first sequence, or of its embedding
    phases: tuple[tuple[Pass, ...], ...]
    constants: tuple[Buffer, ...]
    agreements: tuple[Agreement, ...]
    stages: tuple[StageNote, ...]
    parameter_count: int

    cells: int
    state_widths: tuple[int, int]
    initial_h: Array | None  # (cells, 1 or B, widest P)
    initial_c: Array | None
    memory: Array  # (M,): all that a row carries from call to call besides h and c, as it is before the first
    implied_memory: Array | None  # what it is after some steps, if h and c are enough to tell

    takes_lengths: bool  # the lengths reach only a mask, and every other clock is padded
    looks_ahead: str | None  # why it can't be run a piece at a time
    only_cells_look_ahead: bool
    needs_state: bool  # there is no default to start from

    @property
    def passes(self) -> list[Pass]:
        return [one for phase in self.phases for one in phase]

    @property
    def carries_memory(self) -> bool:
        """Return whether a later call can carry on from an earlier one, and needs more than h and c for that."""
        return bool(self.memory.size) and not self.looks_ahead

    @property
    def is_summary(self) -> bool:
        """Return whether the size of every output is fixed, however long the inputs are."""
        return all(one.clock.input is None for one in self.outputs)

    @cached_property
    def clocks(self) -> tuple[Clock, ...]:
        """Return every clock whose steps a back end has to work out for a call."""
        clocks = [ONCE, *(clock for output in self.outputs for clock in output[1:])]
        for one in self.passes:
            clocks += [one.clock, *(op.clock for op in one.ops if isinstance(op, Read | Attend))]
            clocks += [op.key_clock for op in one.ops if isinstance(op, Attend)]
        return tuple(dict.fromkeys(clocks))

    @cached_property
    def for_state(self) -> frozenset[Primitive]:
        """Return the operations that the state depends on. A call that wants no y runs these alone."""
        ops: set[Primitive] = set()
        wanted: set[Buffer] = set()
        for op in reversed([op for one in self.passes for op in one.ops]):
            remembers = self.carries_memory and isinstance(op, Recall | Accumulate)
            if isinstance(op, Recur) or remembers or wanted.intersection(op.written):
                ops.add(op)
                wanted.update(op.read)
        return frozenset(ops)

    def flops(self, steps: dict[Clock, int]) -> list[int]:
        """Return the flops of each stage's matrix products, given each clock's steps in all rows together."""
        flops = [0] * len(self.stages)
        for one in self.passes:
            for op in one.ops:
                if isinstance(op, Product) and not op.fourier:
                    flops[op.stage] += 2 * steps[one.clock] * op.count * op.weights.size
                if isinstance(op, Channelwise) and op.weights is not None:
                    flops[op.stage] += 2 * steps[one.clock] * op.windows.starts.size * op.windows.channels
                if isinstance(op, Attend):  # This takes every row to have the mean number of keys.
                    pairs = steps[op.clock] * steps[op.key_clock] // max(1, steps[ONCE] * (1 + op.causal))
                    flops[op.stage] += 2 * pairs * (op.keys.width + op.values.width)
                if isinstance(op, Recur):
                    matrices = (
                        None if op.projected else op.cell.input_weights,
                        op.cell.recurrent_weights,
                        op.cell.projection,
                    )
                    flops[op.stage] += 2 * steps[one.clock] * sum(m.size for m in matrices if m is not None)
        return flops
