"""From a graph to a spec: the whole network, or a refusal that says what does run."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

from lstmext import limits
from lstmext.errors import ModelError
from lstmext.formats import selection
from lstmext.formats.graph.model import Graph
from lstmext.formats.graph.outputs import spec_of
from lstmext.formats.graph.selecting import read_selected
from lstmext.formats.graph.suggesting import candidates
from lstmext.formats.graph.tracing import best_trace
from lstmext.ir.spec import Spec
from lstmext.ir.stages import Stage


def read(graph: Graph, select: str | None, words: Mapping[str, Stage] = selection.BUILT_IN) -> Spec:
    """`words` are the stages that select may name besides the graph's own."""
    limits.check("the number of nodes", len(graph.nodes), limits.MOST_ENTRIES)
    recurrent = [node for node in graph.nodes if node.kind == "recurrent"]
    if not recurrent:
        others = [node.op for node in graph.nodes if not node.supported]
        contents = selection.counted(others or (node.op for node in graph.nodes)) or "constants"
        contents += " besides the supported kinds" if 0 < len(others) < len(graph.nodes) else ""
        raise ModelError(
            f"the graph has no LSTM operator, only {contents}. "
            "A cell that is unrolled or inside a loop can't be run; load the framework's own file instead"
        )
    trace = best_trace(graph, recurrent[0])
    read_part = partial(read_selected, graph, trace, words)
    if select is not None:
        return read_part(select)
    try:
        return spec_of(graph, trace)
    except ModelError as error:
        unsupported = [node.op for node in graph.needed() if not node.supported]
        reason = (
            f"{error}. Not supported in this graph: {selection.counted(unsupported)}" if unsupported else str(error)
        )
    if suggestion := selection.first_working(read_part, candidates(graph, trace, read_part)):
        parts = {graph.handle(node): node.op for node in graph.nodes if trace.is_stage(node)}
        raise selection.needed(reason, parts, suggestion)
    raise ModelError(reason)
