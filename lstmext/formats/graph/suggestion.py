"""Selects to suggest for a graph that can't be run whole. Each is an unbroken stretch of it, around an LSTM."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace

from lstmext.errors import ModelError
from lstmext.formats.graph.interpreter import Trace, best_trace
from lstmext.formats.graph.model import Graph, GraphNode
from lstmext.formats.graph.select import is_in_order
from lstmext.formats.trace.ops.deferred import RecurrentOp, StageOp
from lstmext.formats.trace.tensors import Tensor, is_data
from lstmext.ir.spec import Spec
from lstmext.ir.stages import FINAL, LAST, Flatten, Input, LengthMask, Recurrent, Stage, Total

_MOST_STARTS, _MOST_ENDS = 4, 16  # Each try passes over the whole graph.
_WORDS: dict[Stage, str] = {LAST: "last", FINAL: "final", Total("mean"): "mean", Total("max"): "max"}


def candidates(graph: Graph, trace: Trace, read: Callable[[str], Spec]) -> Iterator[str]:
    """Yield selects, the longest first. If the data can't be followed as far as an LSTM, start again from there."""
    lstms = [node for node in graph.nodes if isinstance(trace.results.get(node), RecurrentOp)]
    for lstm in lstms[:_MOST_STARTS]:
        followed = trace if isinstance(trace.value(lstm.inputs[0]), Tensor) else _trace_from(graph, trace, lstm)
        stages = [node for node in (lstm, *graph.downstream(lstm)) if _is_followed(followed, node)]
        for end in stages[::-1][:_MOST_ENDS]:
            if _is_on_the_way(graph, lstm, end) and (select := _faithful_select(graph, followed, end, read)):
                yield select
    yield from map(graph.handle, lstms)
    yield from (f"{graph.handle(lstm)}:reverse=True" for lstm in lstms)


def _trace_from(graph: Graph, trace: Trace, lstm: GraphNode) -> Trace:
    operator, x = trace.results[lstm], lstm.inputs[0]
    assert isinstance(operator, RecurrentOp)
    shape = graph.shapes.get(x) or [None, None, operator.layer.input_size]
    nodes = [node for node in graph.nodes if x not in node.outputs]
    return best_trace(replace(graph, nodes=nodes, inputs={x: shape} | graph.inputs), lstm)


def _is_on_the_way(graph: Graph, lstm: GraphNode, stage: GraphNode) -> bool:
    """Return whether all the data passes through a stage. It goes round attention's scores, and round its queries."""
    later = graph.downstream(stage)
    others = {lstm, *graph.downstream(lstm)} - {stage, *later}
    around, through = ({name for node in part for name in node.outputs if name} for part in (others, [stage, *later]))
    products = (node for node in later if node.op.lower().endswith(("matmul", "einsum")) and stage is not lstm)
    meets_itself = any(len(through.intersection(node.data)) > 1 for node in products)
    return not meets_itself and not any(around.intersection(node.data) for node in later)


def _is_followed(trace: Trace, node: GraphNode) -> bool:
    return trace.is_stage(node) and any(is_data(trace.value(name)) for name in node.outputs if name)


def _output(trace: Trace, node: GraphNode) -> Tensor:
    return next(value for name in node.outputs if name and isinstance(value := trace.value(name), Tensor))


def _faithful_select(graph: Graph, trace: Trace, end: GraphNode, read: Callable[[str], Spec]) -> str | None:
    """Return the select that gives a node's output, if there is one."""
    with suppress(ModelError):
        select = _select_up_to(graph, trace, end)
        spec = read(select)
        if _outline(node.stage for node in spec.nodes) == _outline(_chain_to(_output(trace, end))):
            return select
    return None


def _chain_to(x: Tensor) -> list[Stage]:
    """Return the stages that give x, if each reads only the one before."""
    network, places = x.network, [x.node()]
    while reads := [read for read in network.reads(places[-1]) if network.stage(read) != LengthMask()]:
        if len(reads) > 1:
            raise ModelError("no select joins branches")
        places += reads
    return [network.stage(place) for place in reversed(places)]


def _select_up_to(graph: Graph, trace: Trace, end: GraphNode) -> str:
    names: list[str] = []
    words: list[str] = []
    for node in (*graph.upstream(end), end):
        operator = trace.results.get(node)
        if not (isinstance(operator, StageOp | RecurrentOp) and _is_followed(trace, node)):
            continue
        if names and isinstance(source := operator.source, Tensor):
            if source.reversed or not is_in_order(source):
                raise ModelError("no select reorders steps or features")
            if not words and source.network.is_vector(source.node()):
                words = ["flatten" if isinstance(x, Flatten) else _WORDS.get(x, "") for x in _chain_to(source)]
                names += filter(None, words)
        names.append(graph.handle(node))
    return ",".join(names)


def _outline(stages: Iterable[Stage]) -> list[object]:
    """Describe how layers are joined and which way they read, but not where the last step is taken."""
    return [
        [cell.backward for cell in stage.cells]
        if isinstance(stage, Recurrent)
        else [type(stage), *(array.shape for array in stage.parameters)]
        if stage.parameters
        else stage
        for stage in stages
        if not isinstance(stage, Input | LengthMask) and stage not in (LAST, FINAL)
    ]
