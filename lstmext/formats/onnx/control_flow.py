"""ONNX's loops, and the sequences of tensors that they fill."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lstmext.errors import ModelError, zipped
from lstmext.formats.graph import lists
from lstmext.formats.graph.model import Graph
from lstmext.formats.trace.ops import array
from lstmext.formats.trace.ops.deferred import LoopOp, OpResult, RunGraph
from lstmext.formats.trace.tensors import Opaque, Operand, Tensor, constant, fold, known, shape_of


def unchanged(body: Graph, pairs: Sequence[tuple[str, str]]) -> list[bool]:
    """Say, for each of a body's inputs and the output that takes its place, whether they are one tensor."""
    copies: dict[str, str] = {}
    for node in body.nodes:
        if node.op == "Identity":
            copies[node.outputs[0]] = copies.get(node.inputs[0], node.inputs[0])
    return [copies.get(output, output) == name for name, output in pairs]


def loop(
    body: Graph, outer: dict[str, Operand], most: Operand | None, wanted: Operand | None, *initial: Operand
) -> LoopOp:
    """The body takes the number of the iteration and the condition first, and gives the next condition first."""
    names = list(body.inputs)
    kept = unchanged(body, list(zip(names[2:], body.outputs[1:], strict=False)))

    def goes_on(run: RunGraph, at: Callable[[int], list[Operand]], k: int) -> list[Operand]:
        within: list[Operand] = [fold(np.less, constant(k), most)] if most else []
        if not wanted or not k:
            return [*within, wanted or constant(True)]
        return [*within, *run(body, outer | dict(zipped(names, at(k - 1))), body.outputs[:1])]

    def step(run: RunGraph, values: list[Operand], with_steps: Callable[[Operand], Operand]) -> list[Operand]:
        given = {name: with_steps(value) for name, value in outer.items()} | dict(zipped(names, values))
        condition, *results = run(body, given, body.outputs)
        is_refused = wanted and isinstance(condition, Opaque)
        return [constant(known(values[0]).values + 1), condition if is_refused else values[1], *results]

    if len(names) != len(initial) + 2 or len(body.outputs) <= len(initial):
        raise ModelError("its body's inputs and outputs don't match its own")
    start = [constant(np.int64(0)), constant(True), *initial]
    places = {at for at, same in enumerate(kept, 2) if same}
    return LoopOp(start, list(body.inputs.values()), places, goes_on, step, lambda outputs: outputs[2:])


def scan(
    body: Graph,
    outer: dict[str, Operand],
    *operands: Operand,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> LoopOp:
    states = len(operands) - num_scan_inputs
    kept = unchanged(body, list(zip(body.inputs, body.outputs[:states], strict=False)))
    scanned = [
        _in_direction(known(x).move_axis(_nth(scan_input_axes, at), 0), _nth(scan_input_directions, at))
        for at, x in enumerate(operands[states:])
    ]

    def step(run: RunGraph, values: list[Operand], with_steps: Callable[[Operand], Operand]) -> list[Operand]:
        (k,) = values[0].ints()
        given = [*values[1:], *(array.index_axis(known(with_steps(x)), 0, k) for x in scanned)]
        return [constant(k + 1), *run(body, outer | dict(zipped(body.inputs, given)), body.outputs)]

    def goes_on(run: RunGraph, at: Callable[[int], list[Operand]], k: int) -> list[Operand]:
        return [fold(np.less, constant(k), array.index_axis(shape_of(scanned[0]), 0, 0))]

    def finish(outputs: list[Operand]) -> list[Operand]:
        return outputs[1 : 1 + states] + [
            _in_direction(y, _nth(scan_output_directions, at)).move_axis(0, _nth(scan_output_axes, at))
            if isinstance(y, Tensor)
            else y
            for at, y in enumerate(outputs[1 + states :])
        ]

    start, shapes = [constant(0), *operands[:states]], [None, *body.inputs.values()]
    places = {at for at, same in enumerate(kept, 1) if same}
    return LoopOp(start, shapes, places, goes_on, step, finish)


def _nth(settings: Sequence[int], at: int) -> int:
    return settings[at] if settings else 0


def _in_direction(x: Tensor, backward: int) -> Tensor:
    return array.slice_axis(x, 0, slice(None, None, -1)) if backward else x


def _insert(items: Tensor, item: Operand, position: Operand | None = None, /) -> Tensor:
    if position and position.ints() != [items.shape[0]]:
        raise ModelError("it is understood only where it adds an item at the end")
    return lists.with_item(items, items.shape[0], item)


def _split(x: Tensor, sizes: Operand | None = None, /, axis: int = 0, keepdims: int = 1) -> Tensor:
    if sizes and set(sizes.ints()) != {1}:
        raise ModelError("it is understood only where each item is one element of the axis")
    items = x.move_axis(axis, 0)
    return items.unsqueeze([x.axis(axis) + 1]) if sizes or keepdims else items


def _joined(items: Tensor, /, axis: int, new_axis: int = 0) -> Tensor:
    if new_axis:
        return items.move_axis(0, axis)
    axis %= items.ndim - 1
    x = items.move_axis(0, axis)
    return array.reshape(x, [*x.shape[:axis], x.shape[axis] * x.shape[axis + 1], *x.shape[axis + 2 :]])


LOOPS: dict[str, Callable[..., Any]] = {"Loop": loop, "Scan": scan}
SEQUENCES: dict[str, Callable[..., OpResult]] = {
    "ConcatFromSequence": _joined,
    "SequenceAt": lambda items, index, /: array.index_axis(items, 0, index.one_int()),
    "SequenceConstruct": lambda *items: array.stack(items, 0),
    "SequenceEmpty": lambda dtype=1: lists.reserved(0),
    "SequenceInsert": _insert,
    "SequenceLength": lambda items, /: array.index_axis(shape_of(items), 0, 0),
    "SplitToSequence": _split,
}
