"""An If, as plain nodes: those of both branches, each guarded by the condition, and a choice for each output."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from lstmext.errors import ModelError
from lstmext.formats.graph.model import Graph, GraphNode
from lstmext.formats.trace.tensors import Operand, known, truth


def inline_if(graph: Graph, condition: str, outputs: Sequence[str], when_true: Graph, when_false: Graph) -> None:
    results = [
        _inline(graph, branch, (condition, branch is when_true), outputs[0]) for branch in (when_true, when_false)
    ]
    for place, (output, *choices) in enumerate(zip(outputs, *results, strict=True)):
        same_values = len({_unsqueezed(branch, branch.outputs[place]) for branch in (when_true, when_false)}) == 1
        graph.nodes.append(
            GraphNode(output, "If", [condition, *choices], [output], partial(_select, same_values), "branch")
        )


def _unsqueezed(branch: Graph, name: str) -> object:
    """Return the outer tensor whose values a branch's result holds, if the branch only adds and drops axes."""
    for node in reversed(branch.nodes):
        if name in node.outputs:
            if node.op not in ("Identity", "Squeeze", "Unsqueeze"):
                return node
            name = node.inputs[0]
    return object() if name in branch.constants else name


def _inline(graph: Graph, branch: Graph, guard: tuple[str, bool], owner: str) -> list[str]:
    """Two branches may use one name for different things, so each name gets its branch's in front."""
    own = {*branch.constants, *(name for node in branch.nodes for name in node.outputs if name)}

    def named(names: Sequence[str]) -> list[str]:
        return [f"{owner}/{'then' if guard[1] else 'else'}/{name}" if name in own else name for name in names]

    graph.constants.update(zip(named(list(branch.constants)), branch.constants.values(), strict=True))
    for node in branch.nodes:
        guards = [guard, *((named([name])[0], wanted) for name, wanted in node.guards)]
        names = {"inputs": named(node.inputs), "outputs": named(node.outputs), "carried": named(node.carried)}
        graph.nodes.append(replace(node, **names, lengths=named([node.lengths])[0], guards=guards))  # type: ignore[arg-type]
    return named(branch.outputs)


def _select(same_values: bool, condition: Operand, when_true: Operand, when_false: Operand) -> Operand:
    if (holds := truth(condition)) is None:
        raise ModelError("its condition is not settled by constants")
    if known(condition).from_sizes and not same_values:
        raise ModelError("its condition depends on a size that the file leaves open; export it with that fixed")
    return when_true if holds else when_false
