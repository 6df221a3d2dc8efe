"""A recurrent layer, and its final state."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, TypeVar, get_args

from lstmext.arrays import Array
from lstmext.errors import ModelError
from lstmext.ir.fields import check_choice, check_matrix
from lstmext.ir.stages.cell import Cell
from lstmext.ir.stages.values import BaseStage, Reach, Value, numbers, one_sequence, weights_in
from lstmext.records import record

Merge = Literal["concat", "sum", "multiply", "average"]
AnyRead = TypeVar("AnyRead")


@record(frozen=True, eq=False)
class Recurrent(BaseStage):
    """A layer reads x, then a mask if it is `masked`, and then the states that it `starts` from.

    Each such state is one vector, with the cells side by side. A masked step keeps the state. It gives zeros, or else
    repeats the cell's last output, which is zeros at first.
    """

    cells: tuple[Cell, ...]  # one, or two that read the same input
    merge: Merge = "concat"
    reverse_output: bool = False  # each row's outputs run from its last step to its first
    masked: Literal["repeat", "zero"] | None = None
    starts: Literal["", "h", "c", "hc"] = ""

    @property
    def input_size(self) -> int:
        return self.cells[0].input_size

    @property
    def output_size(self) -> int:
        return sum(cell.output_size for cell in self.cells) if self.merge == "concat" else self.cells[0].output_size

    @property
    def reach(self) -> Reach:
        return "whole" if self.reverse_output or any(cell.backward for cell in self.cells) else "past"

    @property
    def parameters(self) -> list[Array]:
        return [array for cell in self.cells for array in weights_in(cell)]

    def widths(self, part: str) -> list[int]:
        """Return the width of each cell's "h" or "c"."""
        return [cell.output_size if part == "h" else cell.hidden_size for cell in self.cells]

    def operands(self, reads: Sequence[AnyRead]) -> tuple[AnyRead, AnyRead | None, dict[str, AnyRead]]:
        """Sort what the layer reads into x, the mask or None, and the initial "h" and "c" that it is given."""
        states = reads[2 if self.masked else 1 :]
        return reads[0], reads[1] if self.masked else None, dict(zip(self.starts, states, strict=True))

    def output(self, reads: Sequence[Value]) -> Value:
        self.check()
        x, mask, states = self.operands(numbers(reads, 1 + bool(self.masked) + len(self.starts)))
        one_sequence([x], self.input_size)
        if mask and (mask.kind, mask.width) != ("sequence", 1):
            raise ModelError("its mask must have one value for each step")
        for part, state in states.items():
            if (state.kind, state.width) != ("vector", sum(self.widths(part))):
                found = f"a {state.kind} of {state.width}"
                raise ModelError(f"its initial {part} is {found}, but must be a vector of {sum(self.widths(part))}")
        return Value("sequence", self.output_size, x.clock, (self.output_size, sum(self.widths("c"))))

    def check(self) -> None:
        check_choice("the merge mode", self.merge, get_args(Merge))
        check_choice("reverse_output", self.reverse_output, (True, False))
        check_choice("the output of a masked step", self.masked, (None, "repeat", "zero"))
        check_choice("the states that it starts from", self.starts, ("", "h", "c", "hc"))
        cells = self.cells if isinstance(self.cells, tuple) else ()
        if len(cells) not in (1, 2) or not all(isinstance(cell, Cell) for cell in cells):
            raise ModelError("a layer needs one or two cells")
        for cell in cells:
            cell.check()
            if "c" in self.starts and cell.kind != "lstm":
                raise ModelError(f"a cell of the kind {cell.kind} has no c to start from")
        first, last = cells[0], cells[-1]
        check_matrix("the second cell's input_weights", last.input_weights, ("rows", first.input_size))
        if self.merge != "concat" and first.output_size != last.output_size:
            raise ModelError(f"outputs of width {first.output_size} and {last.output_size} can't merge by {self.merge}")

    def describe(self, reads: Sequence[Value]) -> str:
        options = [" / ".join(dict.fromkeys(cell.describe() for cell in self.cells))]
        options += ["bidirectional"] if len(self.cells) == 2 else ["backward"] * self.cells[0].backward
        options += [f"merged by {self.merge}"] * (self.merge != "concat" and len(self.cells) == 2)
        options += ["output reversed"] * self.reverse_output
        options += ["masked"] * bool(self.masked) + [f"given its {' and '.join(self.starts)}"] * bool(self.starts)
        family = "/".join(dict.fromkeys(cell.family for cell in self.cells))
        return f"{family} {self.input_size} -> {self.output_size}: {', '.join(options)}"


@record(frozen=True)
class Final(BaseStage):
    """Gives the final h of the layer that it reads, merged as the outputs are, or its cells' final c side by side."""

    part: Literal["h", "c"] = "h"

    @property
    def reach(self) -> Reach:
        return "past"

    def output(self, reads: Sequence[Value]) -> Value:
        check_choice("the state", self.part, ("h", "c"))
        if not (states := one_sequence(reads).states):
            raise ModelError("'final' must directly follow an LSTM")
        return Value("vector", states[self.part == "c"])

    def describe(self, reads: Sequence[Value]) -> str:
        return f"final {self.part}"


FINAL = Final("h")
