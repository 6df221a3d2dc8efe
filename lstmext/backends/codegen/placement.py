"""Where each buffer lies. A run buffer that only mirrors a stored one is a pointer into it, and costs no copy."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from lstmext.backends.codegen.interface import Interface
from lstmext.backends.codegen.session import Session
from lstmext.backends.codegen.weights import PANEL, TILE, WeightArrays, is_dots, round_up
from lstmext.ir.clocks import ONCE, Clock
from lstmext.ir.program import Buffer, Part, Pass, Primitive, Product, Program, Read, Recur, Write

CACHED_WEIGHTS = 1 << 14  # a model this small gains nothing from long pieces, and may be meant for little memory


class Rows(NamedTuple):
    array: str
    stride: int  # zero for a vector, which gives itself at every step
    column: int = 0
    stored: bool = True  # it holds every step, rather than those of one piece

    def shifted(self, columns: int) -> Rows:
        return self._replace(column=self.column + columns)

    def pointer(self, step: str = "0") -> str:
        terms = [f"{step} * {self.stride}"] if step != "0" and self.stride else []
        return " + ".join([self.array, *terms, *[str(self.column)] * bool(self.column)])


class Placement:
    """Places every buffer. With `holds_y`, the one output is made in the session, and copied once x has been read."""

    def __init__(self, program: Program, interface: Interface, weights_file: bool, holds_y: bool = False) -> None:
        self._program, self._interface = program, interface
        self.session, self.weights = Session(program), WeightArrays(weights_file)
        self.piece = min(TILE * (1 if program.parameter_count <= CACHED_WEIGHTS else 8), interface.max_steps)
        self.held_y = self._hold_y() if holds_y else None
        self._rows: dict[Buffer, Rows] = {}
        self._place_between()
        for one in program.passes:
            self._place_run(one)

    def __getitem__(self, part: Part) -> Rows:
        buffer = part.buffer
        if buffer not in self._rows:
            self._rows[buffer] = self._outside(buffer)
        return self._rows[buffer].shifted(part.column)

    def steps_at_once(self, clock: Clock) -> int:
        is_endless = self._interface.forward and clock.input is not None
        return self.piece if is_endless else min(self.piece, self._interface.room(clock))

    def spoils_x(self) -> bool:
        """Return whether a call that may pass one array as both x and y could overwrite a step before reading it."""
        inputs, outputs, passes = self._program.inputs, self._program.outputs, self._program.passes
        if len(inputs) + len(outputs) > 2 or outputs[0].port.width > inputs[0].port.width:
            return False
        if inputs[0].tokens:
            return True  # a compiler may assume that a float and an integer never overlap
        ops = [(one, op) for one in passes for op in one.ops]
        reads = [at for at, (_, op) in enumerate(ops) if any(self[part.whole].array == "x" for part in op.read)]
        first_write = min(at for at, (_, op) in enumerate(ops) if any(self[b.whole].array == "y" for b in op.written))
        if not reads or (reads[-1] < first_write and ops[reads[-1]][0] is not ops[first_write][0]):
            return False
        one, op = ops[first_write]
        # A cell takes in the whole of a piece before it gives anything.
        in_order = reads[-1] < first_write + isinstance(op, Recur)
        in_step = all(
            op.is_plain(one.clock) and op.source.buffer.clock == one.clock
            for op in one.ops
            if isinstance(op, Read) and op.source.buffer.role == "input"
        )
        return one.backward or not in_order or not in_step

    def _hold_y(self) -> Rows:
        port, clock, _ = self._program.outputs[0]
        whole = clock == ONCE or not self._interface.forward
        floats, rows = (self._interface.room(clock) * port.width, 1) if whole else (port.width, self.piece)
        return Rows(self.session.reserve("y", floats, rows), _stride(port.width, clock), stored=whole)

    def _outside(self, buffer: Buffer) -> Rows:
        if buffer.values is not None:
            is_table = buffer.values.ndim == 2
            name = self.weights.add(f"{'table' if is_table else 'constant'}_{buffer.number}", buffer.values)
            return Rows(name, buffer.width * is_table)
        stride = _stride(buffer.width, buffer.clock)
        if buffer.role == "input":
            return Rows(self._interface.of_input("x", buffer.number), stride)
        return self.held_y or Rows(self._interface.of_output("y", buffer.number), stride)

    def _place_between(self) -> None:
        """Make each clock's slots the columns of one array, so that a layer's two directions lie side by side."""
        by_clock: dict[Clock, list[Buffer]] = defaultdict(list)
        for buffer in (buffer for one in self._program.passes for op in one.ops for buffer in op.written):
            if buffer.role == "between":
                by_clock[buffer.clock].append(buffer)
        for number, (clock, buffers) in enumerate(by_clock.items()):
            assert clock == ONCE or not self._interface.forward
            columns, width = {}, 0
            for buffer in sorted(buffers, key=lambda buffer: (buffer.number, -buffer.width)):
                if buffer.number not in columns:
                    columns[buffer.number], width = width, width + buffer.width
            member = "vectors" if clock == ONCE else f"sequences{number}"
            array = self.session.reserve(member, self._interface.room(clock) * width)
            self._rows |= {buffer: Rows(array, _stride(width, clock), columns[buffer.number]) for buffer in buffers}

    def _place_run(self, one: Pass) -> None:
        makers: dict[Buffer, list[Primitive]] = defaultdict(list)
        for op in one.ops:
            for buffer in (buffer for buffer in op.written if buffer.role == "run"):
                makers[buffer].append(op)
        writes = {op.source: op.target for op in one.ops if isinstance(op, Write) and op.step is None}
        slots: dict[int, int] = {}
        for buffer, ops in makers.items():
            sources = {self._mirrored(op, one) for op in ops}
            fills_panels = isinstance(ops[0], Product) and not ops[0].windows and not is_dots(ops[0])
            stride = round_up(buffer.width, PANEL) if fills_panels else buffer.width
            if len(sources) == 1 and (source := sources.pop()):
                self._rows[buffer] = source
            elif buffer.whole in writes and stride == buffer.width:
                self._rows[buffer] = self[writes[buffer.whole]]
            else:
                member = f"piece{slots.setdefault(buffer.number, len(slots))}"
                array = self.session.reserve(member, stride, rows=self.steps_at_once(one.clock))
                self._rows[buffer] = Rows(array, stride, stored=False)

    def _mirrored(self, op: Primitive, one: Pass) -> Rows | None:
        """Return where the target's buffer would have to lie for a plain read to copy nothing, or else None."""
        if isinstance(op, Read) and op.is_plain(one.clock) and not op.tokens:
            return self[op.source].shifted(-op.target.column)
        return None


def _stride(width: int, clock: Clock) -> int:
    return 0 if clock == ONCE else width
