"""Lets buffers whose lives don't overlap share memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence

from lstmext.ir.clocks import ONCE
from lstmext.ir.program import Buffer, Pass, Primitive, Role


def assign_slots(phases: Sequence[Sequence[Pass]]) -> None:
    passes = [one for phase in phases for one in phase]
    _assign("run", ([op] for one in passes for op in one.ops), lambda buffer: buffer.clock == ONCE)
    _assign("between", ([op for one in phase for op in one.ops] for phase in phases), lambda buffer: buffer.clock)


def _assign(role: Role, moments: Iterable[list[Primitive]], pool_of: Callable[[Buffer], Hashable]) -> None:
    """Number the buffers of one role. A moment's operations may run at once, so their slots are freed only after it."""
    uses = [
        list(dict.fromkeys(part.buffer for op in ops for _, part in op.parts() if part.buffer.role == role))
        for ops in moments
    ]
    last_uses = {buffer: moment for moment, buffers in enumerate(uses) for buffer in buffers}
    widths: list[int] = []
    free: dict[Hashable, list[int]] = defaultdict(list)
    placed: set[Buffer] = set()
    for moment, buffers in enumerate(uses):
        for buffer in (buffer for buffer in buffers if buffer not in placed):
            if spare := free[pool_of(buffer)]:
                buffer.number = spare.pop(_best_fit([widths[slot] for slot in spare[-16:]], buffer.width))
                widths[buffer.number] = max(widths[buffer.number], buffer.width)
            else:
                buffer.number = len(widths)
                widths.append(buffer.width)
            placed.add(buffer)
        for buffer in (buffer for buffer in buffers if last_uses[buffer] == moment):
            free[pool_of(buffer)].append(buffer.number)


def _best_fit(widths: list[int], needed: int) -> int:
    """Return the negative index of the narrowest slot that is wide enough, or else of the widest."""
    return min(range(-len(widths), 0), key=lambda at: (widths[at] < needed, abs(widths[at] - needed)))
