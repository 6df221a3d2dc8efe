"""How a format puts a spec together: a stage at a time, each checked as it comes."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from lstmext import limits
from lstmext.arrays import Array
from lstmext.ir.simplifying import simplified
from lstmext.ir.spec import Node, Output, Spec, value_of
from lstmext.ir.stages import Cell, Input, Pad, Scale, Select, Stage, Value

StoredStates = Mapping[Cell, tuple[Array, Array]]  # h and c, each (1 or B, width)
_MOST_KEPT = 4096


class Builder:
    """Collects nodes, named by their places. `spec` drops those that no output needs, so a trial costs little."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.values: list[Value] = []

    def add(self, stage: Stage, *reads: int) -> int:
        """Return the place of a node that gives the stage's result, which may be an earlier or a simpler node."""
        limits.check("the number of stages, used or not", len(self.nodes) + 1, limits.MOST_STAGES_TRIED)
        node = Node(stage, reads)
        value = value_of(node, self.values)
        simpler = simplified(node, self.nodes, self.values)
        if isinstance(simpler, int):
            return simpler
        if simpler is not None:
            return self.add(simpler.stage, *simpler.reads)
        if isinstance(stage, Select) and isinstance((earlier := self.nodes[reads[0]]).stage, Pad):
            return self.add(earlier.stage, self.add(stage, *earlier.reads))  # A convolution can then take the padding.
        return self.append(node, value)

    def append(self, node: Node, value: Value | None = None) -> int:
        """Add a node just as it is. Its value is worked out unless it is given."""
        self.values.append(value or value_of(node, self.values))
        self.nodes.append(node)
        return len(self.nodes) - 1

    def chain(self, place: int, stages: Iterable[Stage]) -> int:
        for stage in stages:
            place = self.add(stage, place)
        return place

    def spec(
        self,
        inputs: Iterable[int],
        outputs: Iterable[Output],
        batch_first: bool | None,
        stored: StoredStates | None = None,
        also: Iterable[int] = (),
    ) -> Spec:
        """Finish the spec. `inputs` are in the caller's order, and `also` are layers to keep for their state alone."""
        outputs = list(outputs)
        needed = self.ancestors([*(output.node for output in outputs), *also])
        order = list(dict.fromkeys([*inputs, *sorted(needed, key=lambda at: (not self._is_input(at), at))]))
        places = {old: new for new, old in enumerate(order)}
        shortened = cache(_shortened)  # A stage that is used twice stays one.
        nodes = (
            Node(shortened(stage) if isinstance(stage, Scale) else stage, tuple(places[read] for read in reads))
            for stage, reads in (self.nodes[at] for at in order)
        )
        spec = Spec(tuple(nodes), tuple(Output(name, places[at]) for name, at in outputs), batch_first=batch_first)
        return with_type_and_state(spec, stored or {})

    def ancestors(self, places: Iterable[int], boundary: Container[int] = ()) -> set[int]:
        """Return these nodes, and all that they depend on, as far back as the boundary."""
        found, waiting = set(), list(places)
        while waiting:
            if (place := waiting.pop()) not in found:
                found.add(place)
                waiting += () if place in boundary else self.nodes[place].reads
        return found

    def _is_input(self, place: int) -> bool:
        return isinstance(self.nodes[place].stage, Input)


def _shortened(scaling: Scale) -> Scale:
    """Keep one position's numbers, where a norm of an image's channels has the same ones at every position."""
    parts = {name: part for name in ("scale", "shift", "centre") if len(part := np.ravel(getattr(scaling, name))) > 1}
    if len({len(part) for part in parts.values()}) != 1:
        return scaling
    features = np.stack(list(parts.values()), axis=1)
    repeats = np.flatnonzero((features == features[0]).all(axis=1))[1:]
    # A short scaling that is all one number stays, since generated code must not change with its model's values.
    is_chance = len(repeats) == len(features) - 1 < _MOST_KEPT
    for size in () if is_chance else repeats[len(features) % repeats == 0]:
        if np.array_equal(features[size:], features[:-size]):
            shorter: dict[str, Any] = {name: part[:size] for name, part in parts.items()}
            return replace(scaling, **shorter)
    return scaling


def with_type_and_state(spec: Spec, stored: StoredStates) -> Spec:
    """Set the element type from the cells' weights, and add the stored state unless it is all zeros."""
    if any(cell.input_weights.dtype.type is np.float64 for cell in spec.cells):
        spec = replace(spec, dtype="float64")
    states = {index: stored[cell] for index, cell in enumerate(spec.cells) if cell in stored}
    if not any(part.any() for state in states.values() for part in state):
        return spec
    states = {index: (_without_repeats(h), _without_repeats(c)) for index, (h, c) in states.items()}
    rows = max(len(part) for state in states.values() for part in state)
    initial_h, initial_c = (np.zeros((len(spec.cells), rows, width)) for width in spec.state_widths)
    for index, (h, c) in states.items():
        initial_h[index, :, : h.shape[1]], initial_c[index, :, : c.shape[1]] = h, c
    return replace(spec, initial_h=initial_h, initial_c=initial_c)


def _without_repeats(rows: Array) -> Array:
    """Keep one row if all are alike, because one row serves any batch size."""
    return rows[:1] if (rows == rows[:1]).all() else rows
