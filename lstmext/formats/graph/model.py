"""A file's graph, in terms that the formats share."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from lstmext.arrays import Array
from lstmext.formats.graph.outcomes import Outcome

# A lookup's second operand may be tokens, and an ordering's either operand may be the lengths.
NodeKind = Literal["recurrent", "lookup", "move", "join", "shape", "ordering", "other"]


@dataclass(frozen=True, eq=False)
class Node:
    name: str
    op: str
    inputs: Sequence[str]  # "" is an absent operand
    outputs: Sequence[str]
    describe: Callable[..., Outcome]  # takes the operands' values, with None for an absent one
    kind: NodeKind
    supported: bool = True  # the format knows this kind of operator
    plain: bool = False  # a plain chain may hold it: see `outputs`
    lengths: str = ""  # the operand that gives a recurrent operator its rows' lengths

    @property
    def moves(self) -> bool:
        """Whether it only picks and arranges elements."""
        return self.kind in ("move", "join", "lookup")

    @property
    def data(self) -> Sequence[str]:
        """The operands whose values may pass through it, as a shape's or an initial state's do not."""
        return () if self.kind == "shape" else self.inputs[:1] if self.kind in ("recurrent", "move") else self.inputs


@dataclass
class Graph:
    nodes: list[Node] = field(default_factory=list)  # each after those that it reads
    constants: dict[str, Array] = field(default_factory=dict)
    inputs: dict[str, list[int | None] | None] = field(default_factory=dict)  # shapes, with None for what is open
    outputs: list[str] = field(default_factory=list)
    shapes: dict[str, list[int | None] | None] = field(default_factory=dict)  # of the tensors that declare one
    integers: set[str] = field(default_factory=set)  # the inputs of an integer type

    @cached_property
    def named(self) -> dict[str, list[Node]]:
        """The nodes that have each name, or else the one that makes the tensor of that name."""
        own: dict[str, list[Node]] = {}
        for node in self.nodes:
            own.setdefault(node.name, []).append(node)
        return {name: [node] for node in self.nodes for name in node.outputs} | own

    def needed(self) -> list[Node]:
        """The nodes that the outputs depend on in any way, in order."""
        return self._before(self.outputs, lambda node: node.inputs)

    def upstream(self, end: Node) -> list[Node]:
        """The nodes whose values reach this one, in order."""
        return self._before(end.data, lambda node: node.data)

    def _before(self, names: Iterable[str], operands: Callable[[Node], Sequence[str]]) -> list[Node]:
        needed, found = set(names), []
        for node in reversed(self.nodes):
            if needed.intersection(filter(None, node.outputs)):
                needed.update(operands(node))
                found.append(node)
        return found[::-1]

    def downstream(self, start: Node) -> list[Node]:
        """The nodes that this one's values reach, in order."""
        reached, found = set(start.outputs), []
        for node in self.nodes:
            if reached.intersection(filter(None, node.data)):
                reached.update(node.outputs)
                found.append(node)
        return found

    def handle(self, node: Node) -> str:
        """A name that selects this node: its own if that will do, else an output's."""
        names = [name for name in (node.name, *node.outputs) if name and name == name.strip() and "," not in name]
        return next((name for name in names if self.named.get(name) == [node]), node.name)
