"""What each input of a graph is for, and the ways in which its axes may be read."""

from __future__ import annotations

import math
from collections.abc import Iterator

from lstmext import limits
from lstmext.formats.graph.model import Graph, GraphNode
from lstmext.formats.trace.layouts import InputAxes


class Roles:
    """Finds what each input is: an x, the lengths of an x, or else something that is left to be a state."""

    def __init__(self, graph: Graph, first: GraphNode | None) -> None:
        self._graph, self._sources = graph, _sources(graph)
        self.tokens = {
            name
            for node in graph.nodes
            if node.kind == "lookup" and len(node.inputs) > 1 and not self._reaching(node.inputs[0])
            for name in self._reaching(node.inputs[1])
        }
        self.main = self._main_input(first)  # The first recurrent operator reads this x.
        self.lengths = dict(self._lengths())  # This maps each to the x whose steps it counts.
        computed = _computed_with(graph) | {self.main}
        self.data = [name for name in graph.inputs if name in computed and name not in self.lengths]
        limits.check("the number of inputs", len(self.data), limits.MOST_PORTS)
        self.main = self.main or next(iter(self.data), "")

    def _reaching(self, name: str) -> list[str]:
        return sorted(self._sources.get(name, ()))

    def _rank(self, name: str) -> int:
        shape = self._graph.inputs[name]
        return 3 * (name not in self._graph.scalars) if shape is None else len(shape) + (name in self.tokens)

    def _main_input(self, node: GraphNode | None) -> str:
        found = self._graph.inputs if node is None else {name for data in node.data for name in self._reaching(data)}
        return max((name for name in self._graph.inputs if name in found), key=self._rank, default="")

    def _lengths(self) -> Iterator[tuple[str, str]]:
        """Yield the inputs that a recurrent operator takes as lengths, or that are compared with the steps' numbers."""
        graph = self._graph
        for node in graph.nodes:
            names = [name for name in self._reaching(node.lengths) if len(graph.inputs[name] or ()) <= 1]
            yield from ((name, x) for name in names if name != (x := self._main_input(node)))
        for node in graph.nodes:
            sizes = [graph.constants[name].size for name in node.inputs if name in graph.constants]
            found = [name for operand in node.inputs for name in self._reaching(operand)]
            is_candidate = node.kind == "ordering" and len(found) == 1 and sizes != [1] and found != [self.main]
            if is_candidate and found[0] in graph.integers and self._rank(found[0]) == 1:
                yield found[0], self.main

    def possible_axes(self, name: str, width: int) -> list[InputAxes]:
        """List the axes that an input may have, the likeliest first. `width` stands in for an open last axis."""
        as_tokens = self._axes(name, width, tokens=True) if name in self.tokens else []
        return as_tokens + self._axes(name, width, tokens=False)  # An embedding may read only some of its features.

    def _axes(self, name: str, width: int, tokens: bool) -> list[InputAxes]:
        declared = self._graph.inputs[name]
        shape = tuple([None] * (2 if tokens else self._rank(name)) if declared is None else declared)
        filled, rank = (*shape[:-1], shape[-1] or width) if shape else shape, len(shape)
        both = [InputAxes(shape if rank == 2 else filled, *axes, tokens) for axes in ((0, 1), (1, 0))] * (rank > 1)
        one = [InputAxes(filled if rank == 2 else shape, time, batch, tokens) for time, batch in ((0, None), (None, 0))]
        one *= rank == 1 or (rank == 2 and not tokens)
        found = [*one, *both] if shape and shape[-1] else [*both, *one]
        found += [InputAxes(shape, time, 0, tokens) for time in range(rank - 1, 1, -1)]
        if not tokens:
            found += [InputAxes(shape, 1, None)] * (rank == 2)
            found += [InputAxes(shape, None, batch, is_vector=True) for batch in (*range(min(rank, 2)), None)]
        found = [one for one in found if all(one.features) and (not tokens or math.prod(one.features) == 1)]
        found = [one for one in found if not one.is_vector or name != self.main or _is_flat(one)]
        return [one for one in found if math.prod(one.features) <= limits.MOST_FEATURES] or found


def steering_scalars(graph: Graph, floats: bool = False) -> list[str]:
    """Return the scalar inputs that can't be data, since they choose a branch or are whole numbers such as a size."""
    if not graph.scalars:
        return []
    roles, sources, needed = Roles(graph, graph.first_cell), _sources(graph), graph.needed()
    conditions = {name for node in needed for guard, _ in node.guards for name in sources.get(guard, ())}
    used = {name for node in needed for name in node.inputs} - {roles.main, *roles.lengths, *roles.tokens}
    return [
        name
        for name, dtype in graph.scalars.items()
        if name in conditions or (name in used and (floats or dtype.kind != "f"))
    ]


def beside(main: InputAxes, choices: list[InputAxes]) -> list[InputAxes]:
    """Keep those of a further input's choices that suit the main input's axes, and put the most alike first."""

    def suits(one: InputAxes) -> bool:
        same_rows = main.rows == 1 if one.batch is None else None in (one.rows, main.rows) or one.rows == main.rows
        is_step = one.time is None and not one.is_vector and not one.tokens
        hides_time = main.rows == 1 and one.batch == 1 and one.shape == (1, None)  # It has one row, not T.
        return same_rows and not hides_time and (main.time is None or not is_step)

    def distance(one: InputAxes) -> tuple[bool, ...]:
        could_be_vector = not (one.tokens or one.features) and one.shape != main.shape
        alike = (one.time, one.batch, one.is_vector) == (main.time, main.batch, main.is_vector) and not could_be_vector
        return not alike, not (one.is_vector and _is_flat(one)), one.batch != main.batch, one.is_vector

    return sorted(filter(suits, choices), key=distance)


def _is_flat(axes: InputAxes) -> bool:
    return sum(size > 1 for size in axes.features) <= 1


def _sources(graph: Graph) -> dict[str, frozenset[str]]:
    """Map each tensor to the inputs that its values depend on."""
    sources = {name: frozenset([name]) for name in graph.inputs}
    for node in graph.nodes:
        operands = node.data if node.kind in ("shape", "recurrent", "loop") else node.inputs
        found = frozenset[str]().union(*(sources.get(name, ()) for name in operands))
        sources.update(dict.fromkeys(node.outputs, found))
    return sources


def _computed_with(graph: Graph) -> set[str]:
    """Return the tensors that the outputs are computed from. One that is only moved to a state is not among them."""
    computed: set[str] = set()
    moved = set(graph.inputs)
    for node in graph.nodes:
        if node.moves and moved.intersection(node.data) and not computed.intersection(node.data):
            is_embedding = node.kind == "lookup" and node.inputs[0] not in moved
            (computed if is_embedding else moved).update(node.outputs)
        elif node.kind != "shape" and any(name in moved or name in computed for name in node.data):
            computed.update(node.outputs)
    needed = set(graph.outputs) - moved
    for node in reversed(graph.nodes):
        if needed.intersection(filter(None, node.outputs)):
            needed.update(node.data, set(node.inputs) - moved if node.kind in ("recurrent", "loop") else ())
    return needed
