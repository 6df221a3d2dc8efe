"""The stages that carry something from step to step: cells, and totals over time."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import Literal

from lstmext.ir.clocks import ONCE
from lstmext.ir.lowering import emitting
from lstmext.ir.lowering.scheduling import Features, OpenPass, Schedule, in_store, side_by_side
from lstmext.ir.program import Accumulate, Apply, Buffer, Part, Recur, Taps
from lstmext.ir.projecting import Projected, input_products, projected, repays_projecting
from lstmext.ir.stages import Activation, Merge, Recurrent, Reduction


def recur(
    schedule: Schedule, layer: Recurrent, reads: Sequence[Features], first_cell: int, wanted: Collection[str]
) -> dict[str, Features]:
    """Emit the layer, and return whichever are wanted of its output "y" and its final, unmerged "h" and "c"."""
    x, mask, given = layer.operands(reads)
    if x.is_steady and x.clock != ONCE and repays_projecting(layer):
        x = side_by_side(x.clock, [emitting.dense(schedule, product, x) for product in input_products(layer)])
        layer = projected(layer)
    steps = [x, mask] if mask else [x]
    starts = {part: schedule.stored(vector) for part, vector in given.items()}
    earliest = max((ready for _, ready in starts.values()), default=0)
    # Both directions go in one phase, where they can run side by side.
    for _ in range(2):
        passes = [schedule.place(x.clock, steps, cell.backward, earliest) for cell in layer.cells]
        earliest = max(where.phase for where in passes)

    finals = {part: Buffer("between", sum(layer.widths(part))).whole for part in "hc" if part in wanted}
    initials, outputs = {part: stored for part, (stored, _) in starts.items()}, []
    for place, (cell, where) in enumerate(zip(layer.cells, passes, strict=True)):
        is_projected = isinstance(layer, Projected)
        own = x.columns(place * len(layer.cells[0].bias), len(cell.bias)) if is_projected else x
        source, mask_part = schedule.fetch(where, own), mask and schedule.fetch(where, mask)
        target, y = schedule.result(where, cell.output_size)
        (h0, c0), (h, c) = ([_of_cell(layer, place, parts, part) for part in "hc"] for parts in (initials, finals))
        started = schedule.remember(1, implied=1) if starts else None
        op = Recur(source, target, cell, first_cell + place, mask_part, h0, c0, started, h, c, is_projected)
        schedule.emit(where, op)
        if "y" in wanted and mask:
            y = emitting.combine(schedule, "where", y, mask if layer.masked == "zero" else _seen(schedule, where, mask))
        outputs.append(y)

    results = {part: in_store(ONCE, stored, earliest + 1) for part, stored in finals.items()}
    if "y" in wanted:
        y = merged(schedule, layer.merge, side_by_side(x.clock, outputs), len(outputs))
        results["y"] = reverse(schedule, y) if layer.reverse_output else y
    return results


def _of_cell(layer: Recurrent, place: int, parts: dict[str, Part], part: str) -> Part | None:
    widths = layer.widths(part)
    return parts[part].columns(sum(widths[:place]), widths[place]) if part in parts else None


def _seen(schedule: Schedule, where: OpenPass, mask: Features) -> Features:
    """Return whether any step so far was unmasked. A masked step repeats the cell's h only from then on."""
    visible, (target, seen) = schedule.result(where, 1)[0], schedule.result(where, 1)
    schedule.emit(where, Apply(schedule.fetch(where, mask), visible, Activation("differs", 0)))
    schedule.emit(where, Accumulate(visible, "max", schedule.remember(1, implied=1), target))
    return seen


def merged(schedule: Schedule, merge: Merge, both: Features, cells: int) -> Features:
    if merge == "concat" or cells == 1:
        return both
    first, second = (both.columns(start, both.width // 2) for start in (0, both.width // 2))
    result = emitting.combine(schedule, "multiply" if merge == "multiply" else "add", first, second)
    return emitting.apply(schedule, result, Activation("affine", 0.5)) if merge == "average" else result


def reverse(schedule: Schedule, x: Features) -> Features:
    return schedule.tap(x, x.clock, Taps(stride=-1, anchor="last"))


def total(schedule: Schedule, operation: Reduction, x: Features) -> Features:
    result = accumulate(schedule, "max" if operation == "max" else "sum", x)
    if operation == "sum":
        return result
    where = schedule.place(x.clock, x.split()[:1])
    count = Buffer("between", 1).whole
    ones = schedule.fetch(where, schedule.constant([1]))
    schedule.emit(where, Accumulate(ones, "sum", schedule.remember(2), final=count))
    steps = in_store(ONCE, count, where.phase + 1)
    if operation == "mean":
        result = emitting.combine(schedule, "divide", result, steps)
    return emitting.combine(schedule, "where", result, steps)


def accumulate(schedule: Schedule, operation: Literal["sum", "max"], x: Features) -> Features:
    """Total each piece of x in the pass that makes it, so that a layer's two directions need not be stored."""
    results, ready = Buffer("between", x.width), 0
    for (start, _), piece in zip(x.placed(), x.split(), strict=True):
        where = schedule.place(x.clock, [piece])
        source = schedule.fetch(where, piece)
        is_sum = operation == "sum"
        memory = schedule.remember(2 * piece.width) if is_sum else schedule.remember(piece.width, -math.inf)
        schedule.emit(where, Accumulate(source, operation, memory, final=Part(results, start, piece.width)))
        ready = max(ready, where.phase + 1)
    return in_store(ONCE, results.whole, ready)
