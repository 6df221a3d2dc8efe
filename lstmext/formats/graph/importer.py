"""From a graph to a spec: the whole network, or a refusal that says what does run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from lstmext import limits
from lstmext.errors import ModelError, listed
from lstmext.formats import Constants
from lstmext.formats.common import selection
from lstmext.formats.graph import silero
from lstmext.formats.graph.cells import one_step, one_step_shapes
from lstmext.formats.graph.interpreter import Trace, best_trace
from lstmext.formats.graph.model import Graph, GraphNode
from lstmext.formats.graph.outputs import spec_of
from lstmext.formats.graph.select import read_selected
from lstmext.formats.graph.suggestion import candidates
from lstmext.formats.graph.tokens import skip_wrapping
from lstmext.formats.trace.tensors import Opaque
from lstmext.ir.spec import Spec
from lstmext.ir.stages import GroupNorm, Pad, Stage

_NO_CONV_LSTM = ". It looks like a ConvLSTM, whose gates are convolutions, and that is not supported"


def read(
    graph: Graph, select: str | None, constants: Constants, words: Mapping[str, Stage] = selection.BUILT_IN
) -> Spec:
    """`words` are the stages that select may name besides the graph's own."""
    limits.check("the number of nodes", len(graph.nodes), limits.MOST_NODES)
    rate = silero.rate_of(graph, constants) if select is None else None
    graph = graph.specialised({}, {"sr": rate, **constants} if rate and "sr" in graph.scalars else constants)
    skip_wrapping(graph)
    try:
        spec = _read(graph, select, words)
    except ModelError as error:
        needed = graph.needed()
        branches = any(node.kind == "branch" for node in needed)  # Without one, an input of shape (1,) may be an x.
        used = {name for node in needed for name in node.inputs if branches or not graph.inputs.get(name)}
        if unset := [name for name in graph.scalars if name in used and (branches or select is None)]:
            raise ModelError(
                f"the file needs a value for its input {listed(map(repr, unset))}; give one as in "
                f"constants={{{unset[0]!r}: VALUE}} or --set {unset[0]}=VALUE"
            ) from error
        raise
    if kept := graph.variables & {port.name for port in spec.inputs}:
        raise ModelError(f"it keeps {min(kept)!r} from call to call, which is not the state of a cell")
    is_spelled_out = not any(node.kind == "recurrent" for node in graph.nodes)
    wide = graph.doubles and (is_spelled_out or spec.dtype == "float64")
    spec = replace(spec, dtype="float64" if wide else "float32", dequantised=graph.dequantised)
    return silero.with_frames(spec, rate) if rate else spec


def _read(graph: Graph, select: str | None, words: Mapping[str, Stage]) -> Spec:
    has_operator = any(node.kind == "recurrent" for node in graph.nodes)
    as_one_step = None if has_operator or select is not None else _as_one_step(graph)
    if isinstance(as_one_step, Spec):
        return as_one_step
    trace = best_trace(graph)
    if not graph.first_cell and not trace.layers.stored:
        raise ModelError(_without_a_cell(graph, trace, as_one_step) + _NO_CONV_LSTM * _has_convolved_gates(graph.nodes))
    read_part = partial(read_selected, graph, trace, words)
    if select is not None:
        return read_part(select)
    try:
        spec = spec_of(graph, trace)
        if trace.carries_state(graph) and _works_on_frames(spec) and isinstance(framed := _as_one_step(graph), Spec):
            return framed
        # With one row of one step, a converter drops the transpose that would show the layout.
        is_unclear = not has_operator and next(iter(trace.layout.values())).shape[:2] == (1, 1)
        return replace(spec, batch_first=True) if is_unclear else spec
    except ModelError as error:
        unsupported = [node.op for node in graph.needed() if not node.supported]
        reason = (
            f"{error}. Not supported in this graph: {selection.counted(unsupported)}" if unsupported else str(error)
        )
        reason += _NO_CONV_LSTM * any(_has_convolved_gates(node.body) for node in graph.needed())
    if has_operator and isinstance(as_one_step := _as_one_step(graph), Spec):
        return as_one_step
    if suggestion := selection.first_working(read_part, candidates(graph, trace, read_part)):
        parts = {graph.handle(node): node.op for node in graph.nodes if trace.is_stage(node)}
        raise selection.SelectNeeded(reason, parts, suggestion)
    raise ModelError(reason)


def _has_convolved_gates(nodes: Sequence[GraphNode]) -> bool:
    ops = {node.op.lower() for node in nodes}
    return "tanh" in ops and any(op.startswith("conv") for op in ops)


def _works_on_frames(spec: Spec) -> bool:
    """Return whether the model treats the ends of x as special. If it takes a state too, each call is one frame."""
    mirrors = any(isinstance(stage, Pad) and stage.mode != "constant" for stage, _ in spec.nodes)
    return mirrors or any(isinstance(stage, GroupNorm) for stage, _ in spec.nodes)


def _as_one_step(graph: Graph) -> Spec | ModelError | None:
    """Return the spec, or the error of the likeliest layout, or None for a file that takes no state."""
    errors: list[tuple[int, int, ModelError]] = []
    try:
        for trace in one_step_shapes.traces(graph) if len(graph.inputs) > 1 else ():
            try:
                return one_step.spec_of(graph, trace)
            except one_step.Ambiguous as error:
                return error
            except ModelError as error:
                errors.append((trace.failures, len(errors), error))
    except ModelError as error:
        return error
    return min(errors)[2] if errors else None


def _without_a_cell(graph: Graph, trace: Trace, as_one_step: ModelError | None) -> str:
    others = [node.op for node in graph.nodes if not node.supported]
    contents = selection.counted(others or (node.op for node in graph.nodes)) or "constants"
    contents += " besides the supported kinds" if 0 < len(others) < len(graph.nodes) else ""
    failures = [y.reason for y in map(trace.value, graph.outputs) if isinstance(y, Opaque) and not y.given]
    cause = as_one_step or next(iter(failures), "no cell with the same weights runs through all the steps of its input")
    return f"{cause}. The graph has no LSTM operator, and none could be read from its {contents}"
