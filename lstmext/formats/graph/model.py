"""A file's graph of nodes and named tensors, in the terms that ONNX and TFLite share."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from graphlib import CycleError, TopologicalSorter
from typing import Any, Literal

import numpy as np

from lstmext.arrays import Array
from lstmext.errors import InputError, ModelError, listed
from lstmext.formats.trace.ops.deferred import OpResult
from lstmext.records import cached_property, record

# A lookup's second operand may be tokens, and an ordering's either operand may be the lengths.
NodeKind = Literal["recurrent", "loop", "branch", "lookup", "move", "join", "shape", "ordering", "other"]


@record(frozen=True, eq=False)
class GraphNode:
    name: str
    op: str
    inputs: Sequence[str]  # An absent operand is "".
    outputs: Sequence[str]
    describe: Callable[..., OpResult]  # It takes the operands' values, with None for an absent one.
    kind: NodeKind
    supported: bool = True  # The format knows this kind of operator.
    lengths: str = ""  # This operand gives a recurrent operator its rows' lengths.
    carried: Sequence[str] = ()  # A loop replaces these operands as it goes.
    body: Sequence[GraphNode] = ()  # A loop repeats these.
    guards: Sequence[tuple[str, bool]] = ()  # It runs only if each of these conditions has that truth.

    @property
    def moves(self) -> bool:
        """Return whether it only picks and arranges elements."""
        return self.kind in ("move", "join", "lookup", "branch")

    @property
    def data(self) -> Sequence[str]:
        """Return the operands whose values may pass through it. Those of a shape or an initial state do not."""
        if self.kind in ("recurrent", "move"):
            return self.inputs[:1]
        return () if self.kind == "shape" else [name for name in self.inputs if name not in self.carried]


@dataclass
class Graph:
    nodes: list[GraphNode] = field(default_factory=list)  # Each comes after those that it reads.
    constants: dict[str, Array] = field(default_factory=dict)
    inputs: dict[str, list[int | None] | None] = field(default_factory=dict)  # An open size is None.
    outputs: list[str] = field(default_factory=list)
    shapes: dict[str, list[int | None] | None] = field(default_factory=dict)  # Not every tensor declares one.
    integers: set[str] = field(default_factory=set)  # These inputs have an integer type.
    booleans: set[str] = field(default_factory=set)
    scalars: dict[str, np.dtype[Any]] = field(default_factory=dict)  # `constants` may fix these inputs.
    variables: set[str] = field(default_factory=set)  # The file keeps these inputs for itself between calls.
    doubles: bool = False  # It computes in float64.
    dequantised: bool = False
    numbers_ends: bool = False  # See `Dialect`.

    @cached_property
    def named(self) -> dict[str, list[GraphNode]]:
        """Map each name to the nodes that have it, or else to the one that makes the tensor of that name."""
        own: dict[str, list[GraphNode]] = {}
        for node in self.nodes:
            own.setdefault(node.name, []).append(node)
        return {name: [node] for node in self.nodes for name in node.outputs} | own

    @property
    def first_cell(self) -> GraphNode | None:
        """Return the first recurrent operator or loop."""
        return next((node for node in self.nodes if node.kind in ("recurrent", "loop")), None)

    def specialised(self, shapes: Mapping[str, Sequence[int | None]], values: Mapping[str, float]) -> Graph:
        """Return a copy in which some inputs have these shapes, and some scalar ones are constants."""
        inputs = self.inputs | {name: list(shape) for name, shape in shapes.items() if shape}
        graph = replace(self, inputs=inputs, constants=dict(self.constants), scalars=dict(self.scalars))
        for name, value in values.items():
            if name not in self.scalars:
                known = f"its scalar inputs are {listed(self.scalars)}" if self.scalars else "it has none"
                raise InputError(f"{name!r} is no scalar input of the file, so it can't be set; {known}")
            with np.errstate(all="ignore"):
                array = np.full(np.array(self.inputs[name] or (), int), np.array(value).astype(self.scalars[name]))
            if array.dtype.kind != "f" and array.item() != value:
                raise InputError(f"the input {name!r} is of the type {array.dtype}, so it can't be {value!r}")
            graph.constants[name] = array
            del graph.inputs[name], graph.scalars[name]
        return graph

    def sort(self) -> None:
        """Optimisers may list a node after those that read it."""
        makers = {name: place for place, node in enumerate(self.nodes) for name in node.outputs if name}
        reads = [[*node.inputs, *(name for name, _ in node.guards)] for node in self.nodes]
        before = {place: [makers[name] for name in names if name in makers] for place, names in enumerate(reads)}
        if any(maker >= place for place, found in before.items() for maker in found):
            try:
                self.nodes = [self.nodes[place] for place in TopologicalSorter(before).static_order()]
            except CycleError as cycle:
                raise ModelError(f"the node {self.nodes[cycle.args[1][0]].name!r} depends on its own result") from None

    def free_names(self) -> list[str]:
        """Return the tensors that an inner graph takes from the one around it."""
        own = {"", *self.inputs, *self.constants, *(name for node in self.nodes for name in node.outputs)}
        read = [*(name for node in self.nodes for name in node.inputs), *self.outputs]
        return [name for name in dict.fromkeys(read) if name not in own]

    def needed(self) -> list[GraphNode]:
        """Return the nodes that the outputs depend on in any way, in order."""
        return self.giving(self.outputs)

    def giving(self, names: Iterable[str], known: Container[str] = ()) -> list[GraphNode]:
        """Return the nodes that these tensors depend on, as far back as the known ones, in order."""
        wanted = [name for name in names if name not in known]
        return self._before(wanted, lambda node: [name for name in node.inputs if name not in known])

    def upstream(self, end: GraphNode) -> list[GraphNode]:
        """Return the nodes whose values reach this one, in order."""
        return self._before(end.data, lambda node: node.data)

    def _before(self, names: Iterable[str], operands: Callable[[GraphNode], Sequence[str]]) -> list[GraphNode]:
        needed, found = set(names), []
        for node in reversed(self.nodes):
            if needed.intersection(filter(None, node.outputs)):
                needed.update(operands(node))
                found.append(node)
        return found[::-1]

    def downstream(self, start: GraphNode) -> list[GraphNode]:
        """Return the nodes that this one's values reach, in order."""
        reached, found = set(start.outputs), []
        for node in self.nodes:
            if reached.intersection(filter(None, node.data)):
                reached.update(node.outputs)
                found.append(node)
        return found

    def handle(self, node: GraphNode) -> str:
        """Return a name that selects this node: its own if that will do, and else an output's."""
        names = [name for name in (node.name, *node.outputs) if name and name == name.strip() and "," not in name]
        return next((name for name in names if self.named.get(name) == [node]), node.name)


def checked_call(
    function: Callable[..., OpResult], operands: Sequence[object], attributes: Mapping[str, Any]
) -> OpResult:
    """Call an operator's function, whose signature says which operands and attributes are understood."""
    _check_call(function, tuple(operand is not None for operand in operands), tuple(attributes))
    return function(*operands, **attributes)


@cache
def _check_call(function: Callable[..., OpResult], present: tuple[bool, ...], attributes: tuple[str, ...]) -> None:
    signature = inspect.signature(function)
    try:
        bound = signature.bind(*present, **dict.fromkeys(attributes, True)).arguments
    except TypeError as error:
        raise ModelError(f"its operands or attributes are not understood ({error})") from None
    for name, parameter in signature.parameters.items():
        is_required = parameter.default is parameter.empty and "None" not in str(parameter.annotation)
        if is_required and not np.all(bound.get(name, True) if parameter.kind != parameter.VAR_KEYWORD else True):
            raise ModelError(f"its operand {name} is missing")
