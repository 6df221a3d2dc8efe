"""The order of a program's operations on a device, and where its buffers lie.

A device takes each operation for all steps at once, so every buffer is a whole sequence, and is written once. A move
from one buffer to another then needs no launch if one of the two can lie inside the other.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from lstmext.ir.program import Buffer, Copy, Part, Pass, Primitive, Program, Read, Recur, Write


class Task(NamedTuple):
    op: Primitive
    within: Pass


class Homes(dict[Buffer, Part]):
    """Maps each buffer that has no memory of its own to the part of another buffer where it lies."""

    def find(self, part: Part) -> Part:
        while home := self.get(part.buffer):
            part = home.columns(part.column, part.width)
        return part


def plan(program: Program, wants_y: bool) -> tuple[list[Task], Homes]:
    """Return the operations that need a launch, in order, and the homes of the buffers that are only views."""
    tasks = [
        task for phase in program.phases for task in _interleaved(phase) if wants_y or task.op in program.for_state
    ]
    writers: dict[Buffer, list[Task]] = defaultdict(list)
    for task in tasks:
        for buffer in task.op.written:
            writers[buffer].append(task)

    homes, launched = Homes(), []
    earlier_reads: dict[Hashable, Part] = {}
    for task in tasks:
        if isinstance(task.op, Read | Write | Copy):
            buffer, filling = task.op.target.buffer, writers[task.op.target.buffer]
            is_new = buffer.role != "output" and task is filling[0]
            if is_new and (home := _as_a_view(homes, filling) or _read_before(earlier_reads, buffer, filling)):
                homes[buffer] = home
            if buffer in homes or (is_move(task) and _make_in_place(homes, task.op.source, task.op.target)):
                continue
        launched.append(task)
    return launched, Homes({buffer: homes.find(buffer.whole) for buffer in homes})


def is_move(task: Task) -> bool:
    """Return whether the task only copies each step of its source to the same step of its target."""
    op = task.op
    if isinstance(op, Read):
        return op.is_plain(task.within.clock) and not op.tokens
    return isinstance(op, Copy) or (isinstance(op, Write) and op.step is None)


def _interleaved(phase: Sequence[Pass]) -> list[Task]:
    """Order a phase's operations so that a layer's two directions are neighbours, and each pass keeps its order."""
    cells = {op.index: op for one in phase for op in one.ops if isinstance(op, Recur)}
    turns: dict[Task, tuple[float, int]] = {}
    for one in phase:
        turn = math.inf  # an operation takes the turn of the next cell in its pass
        for op in reversed(one.ops):
            if isinstance(op, Recur):
                before = cells.get(op.index - 1, op)
                turn = op.index - (before.stage == op.stage and before.cell.backward != op.cell.backward)
            turns[Task(op, one)] = turn, op.index if isinstance(op, Recur) else -1
    return sorted((Task(op, one) for one in phase for op in one.ops), key=turns.__getitem__)


def _as_a_view(homes: Homes, writers: Sequence[Task]) -> Part | None:
    """Return where the pieces of a buffer lie, if they are side by side already."""
    starts, width = set(), 0
    for task in writers:
        if not (isinstance(task.op, Read | Write | Copy) and is_move(task)):
            return None
        source, width = homes.find(task.op.source), width + task.op.target.width
        starts.add((source.buffer, source.column - task.op.target.column))
    return Part(*starts.pop(), width) if len(starts) == 1 else None


def _read_before(earlier_reads: dict[Hashable, Part], buffer: Buffer, writers: Sequence[Task]) -> Part | None:
    """Return an earlier buffer with the same contents, as when both directions of a layer look up the same tokens."""
    reads = [op for op, _ in writers if isinstance(op, Read)]
    if len(reads) < len(writers):
        return None
    contents = tuple((op.source, op.target.column, op.clock, op.taps, op.pitch, op.hop, op.tokens) for op in reads)
    first = earlier_reads.setdefault((buffer.clock, contents), buffer.whole)
    return None if first.buffer is buffer else first


def _make_in_place(homes: Homes, source: Part, target: Part) -> bool:
    """Have the source made where it is wanted, if nothing else has fixed its place."""
    source = homes.find(source)
    buffer = source.buffer
    is_free = buffer.role in ("run", "between") and source == buffer.whole and buffer.clock == target.buffer.clock
    if is_free:
        homes[buffer] = target
    return is_free


def lives(moments: Sequence[Sequence[Task]], homes: Homes) -> list[tuple[list[Buffer], list[Buffer]]]:
    """Return, for each moment, the scratch buffers that it uses first and last. A cell's unread output is left out."""
    used = [[homes.find(part).buffer for op, _ in tasks for _, part in op.parts()] for tasks in moments]
    counts = Counter(buffer for buffers in used for buffer in buffers)
    outputs = {homes.find(op.target).buffer for tasks in moments for op, _ in tasks if isinstance(op, Recur)}
    first: dict[Buffer, int] = {}
    last: dict[Buffer, int] = {}
    for moment, buffers in enumerate(used):
        for buffer in buffers:
            if buffer.role in ("run", "between") and (counts[buffer] > 1 or buffer not in outputs):
                first.setdefault(buffer, moment)
                last[buffer] = moment
    found: list[tuple[list[Buffer], list[Buffer]]] = [([], []) for _ in moments]
    for buffer in first:
        found[first[buffer]][0].append(buffer)
        found[last[buffer]][1].append(buffer)
    return found
