"""From a graph to a spec: the whole path from its input to its output, or a refusal that says what does run."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from lstmext import limits
from lstmext.errors import ModelError, listed, warn
from lstmext.formats import selection
from lstmext.formats.graph import resolving
from lstmext.formats.graph.operators import Graph, Opaque
from lstmext.formats.graph.selecting import read_selected
from lstmext.formats.graph.suggesting import candidates
from lstmext.formats.graph.symbolic import Tensor
from lstmext.formats.graph.tracing import Trace, best_trace
from lstmext.formats.linear import Spec, spec_of, with_padding
from lstmext.ir.stages import Recurrent, Stage


def read(graph: Graph, select: str | None, words: Mapping[str, Stage] = selection.BUILT_IN) -> Spec:
    """`words` are the stages that select may name besides the graph's own."""
    limits.check("the number of nodes", len(graph.nodes), limits.MOST_ENTRIES)
    lstms = [node for node in graph.nodes if node.kind == "lstm"]
    if not lstms:
        others = [node.op for node in graph.nodes if not node.supported]
        contents = selection.counted(others or (node.op for node in graph.nodes)) or "constants"
        contents += " besides the supported kinds" if 0 < len(others) < len(graph.nodes) else ""
        raise ModelError(
            f"the graph has no LSTM operator, only {contents}. "
            "A cell that is unrolled or inside a loop can't be run; load the framework's own file instead"
        )
    trace = best_trace(graph, lstms[0])
    read_part = partial(read_selected, graph, trace, words)
    if select is not None:
        return read_part(select)
    try:
        return _read_whole(graph, trace)
    except ModelError as error:
        unsupported = _unsupported(graph)
        reason = (
            f"{error}. Not supported in this graph: {selection.counted(unsupported)}" if unsupported else str(error)
        )
    if suggestion := selection.first_working(read_part, candidates(graph, trace, read_part)):
        parts = {graph.handle(node): node.op for node in graph.nodes if trace.is_stage(node)}
        raise selection.needed(reason, parts, suggestion)
    raise ModelError(reason)


def _unsupported(graph: Graph) -> list[str]:
    """The unknown operators that the outputs need."""
    needed, found = set(graph.outputs), []
    for node in reversed(graph.nodes):
        if needed.intersection(node.outputs):
            needed.update(filter(None, node.inputs))
            found += [] if node.supported else [node.op]
    return found[::-1]


def _read_whole(graph: Graph, trace: Trace) -> Spec:
    outputs: dict[str, Tensor] = {}
    for name in graph.outputs:
        value = trace.value(name)
        if isinstance(value, Opaque) and not value.given:
            raise ModelError(value.reason)
        if isinstance(value, Tensor) and value.chains:
            outputs[name] = value
    spec = spec_of(_path_to_y(graph, outputs, trace), trace.batch_first, trace.stored)

    reached = {cell for y in outputs.values() for chain in resolving.chains_in(y) for cell in Spec(chain.stages).cells}
    if reached - set(spec.cells):
        raise ModelError("the graph returns the state of an LSTM that is not on the way to y")
    ragged = {trace.takes_lengths[cell] for cell in spec.cells}
    taps = {chain.tap for value in trace.values.values() if isinstance(value, Tensor) for chain in value.chains}
    if len(ragged) > 1 or (True in ragged and ("last" in taps or _reverses(spec))):
        raise ModelError("part of the graph follows sequence_lens, and part reads the padding")
    if trace.labels == ("batch",) and trace.sizes["batch"] != 1:
        warn(
            "the file takes one step of a batch, but the model takes sequences, and would read those B rows as B "
            "steps. Put a time axis first, or use model.stream(B).step"
        )
    return with_padding(spec) if True in ragged else spec


def _reverses(spec: Spec) -> bool:
    return any(layer.reverse_output for layer in spec.layers)


def _is_state(output: Tensor) -> bool:
    return all(chain.tap in ("final", "cell") for chain in resolving.chains_in(output))


def _path_to_y(graph: Graph, outputs: dict[str, Tensor], trace: Trace) -> tuple[Stage, ...]:
    if not outputs:
        raise ModelError("no output of the graph depends on its input")
    lstm_outputs = {name for node in graph.nodes if node.kind == "lstm" for name in node.outputs}
    for name in outputs.keys() - lstm_outputs:
        _check_layout(name, outputs[name], trace.batch_first)
    paths = {name: _path_to(name, y) for name, y in outputs.items() if not _is_state(y)}
    if not paths:  # y is the top layer's h if the graph singles that out, else its whole output
        top = max((chain for y in outputs.values() for chain in y.chains), key=lambda chain: len(chain.stages))
        for name, y in outputs.items():
            chains = resolving.chains_in(y)
            if y.ndim <= 2 and all(chain.tap == "final" and len(chain.stages) == len(top.stages) for chain in chains):
                return _path_to(name, y)
        if len(graph.nodes) > 1:
            warn("the graph returns only states, which are in h and c; y is the top layer's whole output")
        return top.stages
    end = max(paths, key=lambda name: len(paths[name]))
    if forks := [name for name, path in paths.items() if path != paths[end][: len(path)]]:
        raise ModelError(f"the outputs {listed([end, *forks])} end separate branches, but a model has one y")
    if earlier := [name for name, path in paths.items() if path != paths[end]]:
        warn(f"y is the output {end}; the earlier output {listed(earlier)} is not returned")
    return paths[end]


def _check_layout(name: str, y: Tensor, batch_first: bool) -> None:
    axes = [label for axis in range(y.ndim) for label in y.labels(axis) or ["features"] * (y.shape[axis] > 1)]
    order = [label for label in axes if label != "features"]
    features_last = y.values.size == 1 or axes[-1] == "features"
    swapped = order == (["time", "batch"] if batch_first else ["batch", "time"])
    if not _is_state(y) and (swapped or not features_last):
        raise ModelError(f"the output {name!r} is transposed: y must have x's layout, with the features last")


def _path_to(name: str, y: Tensor) -> tuple[Stage, ...]:
    try:
        stages = resolving.stages_of(y)
    except ModelError as error:
        raise ModelError(f"the output {name!r} can't be made: {error}") from None
    layers = [index for index, stage in enumerate(stages) if isinstance(stage, Recurrent)]
    if y.reversed and layers:
        top = stages[layers[-1]]
        assert isinstance(top, Recurrent)
        return (*stages[: layers[-1]], replace(top, reverse_output=True), *stages[layers[-1] + 1 :])
    return stages
