"""TFLite's loop, the lists that it fills, and its variables."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace

from lstmext.errors import ModelError, zipped
from lstmext.formats.graph import lists
from lstmext.formats.graph.model import Graph, GraphNode
from lstmext.formats.trace.ops import array
from lstmext.formats.trace.ops.deferred import LoopOp, OpResult, RunGraph
from lstmext.formats.trace.tensors import Operand


def while_loop(condition: Graph, body: Graph, *initial: Operand) -> LoopOp:
    def goes_on(run: RunGraph, at: Callable[[int], list[Operand]], k: int) -> list[Operand]:
        return run(condition, dict(zipped(condition.inputs, at(k))), condition.outputs)

    def step(run: RunGraph, values: list[Operand], _: Callable[[Operand], Operand]) -> list[Operand]:
        return run(body, dict(zipped(body.inputs, values)), body.outputs)

    unchanged = {at for at, name in enumerate(body.inputs) if name == body.outputs[at]}
    return LoopOp(initial, list(body.inputs.values()), unchanged, goes_on, step, list)


def without_variables(graph: Graph, setup: Graph | None, handles: Mapping[GraphNode, str]) -> None:
    """A variable that starts at zero becomes an input and an output, and any other its first value."""
    setup = setup or Graph()
    variables, starts = (
        {name: handles[node] for node in one.nodes if node in handles for name in node.outputs}
        for one in (graph, setup)
    )
    setters = [node for node in setup.nodes if node.op == "ASSIGN_VARIABLE"]
    first = {_variable(node, starts): setup.constants.get(node.inputs[-1]) for node in setters}
    latest: dict[str, str] = {}
    nodes, needed = [], set(graph.needed())  # A dropout's seed is not needed.
    for node in graph.nodes:
        if node.op == "ASSIGN_VARIABLE":
            latest[_variable(node, variables)] = node.inputs[-1]
        elif node.op == "READ_VARIABLE" and node in needed:
            if (value := first.get(name := _variable(node, variables))) is None:
                raise ModelError(f"its variable {name!r} has no first value in the file")
            if value.any():
                graph.constants[name] = value
            else:
                graph.inputs[name], graph.variables = list(value.shape), graph.variables | {name}
            nodes.append(replace(node, inputs=[latest.get(name, name)]))
        elif node.op not in ("VAR_HANDLE", "CALL_ONCE", "READ_VARIABLE"):
            nodes.append(node)
    graph.nodes = nodes
    # Without a loop, each call is a step, so what one call leaves for the next matters.
    if (lost := latest.keys() & graph.constants.keys()) and not any(node.kind == "loop" for node in nodes):
        raise ModelError(f"it keeps {min(lost)!r} from call to call, and starts it at something other than zero")
    graph.outputs += [value for name, value in latest.items() if name in graph.variables and value not in graph.outputs]


def _variable(node: GraphNode, variables: Mapping[str, str]) -> str:
    if not node.inputs or node.inputs[0] not in variables:
        raise ModelError(f"the file is damaged: its {node.op} has no variable")
    return variables[node.inputs[0]]


LISTS: dict[str, Callable[..., OpResult]] = {
    "CUSTOM FlexTensorListFromTensor": lambda _, x, shape: x,
    "CUSTOM FlexTensorListGetItem": lambda _, items, index, shape: array.index_axis(items, 0, index.one_int()),
    "CUSTOM FlexTensorListStack": lambda _, items, shape: items,
    "READ_VARIABLE": lambda _, x: x,
}
FILLING: dict[str, Callable[..., OpResult]] = {
    "CUSTOM FlexTensorListReserve": lambda _, shape, count: lists.reserved(count.one_int()),
    "CUSTOM FlexTensorListSetItem": lambda _, items, index, item: lists.with_item(items, index.one_int(), item),
    "DYNAMIC_UPDATE_SLICE": lambda _, items, rows, starts: lists.with_rows_replaced(items, rows, starts),
}
