"""From a graph to a spec: the whole path from its input to its output, or the operators that `select` names."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from functools import partial

from lstmext import limits
from lstmext.arrays import Array
from lstmext.errors import ModelError, listed, located, warn
from lstmext.formats import selection
from lstmext.formats.chain import Rescale, spec_of
from lstmext.formats.graph import resolving
from lstmext.formats.graph.operators import Compute, Graph, Node, Opaque, Recur, is_constant
from lstmext.formats.graph.symbolic import Tensor
from lstmext.formats.graph.tracing import Input, Trace, check_axis, is_given, stored_state
from lstmext.spec import Cell, Recurrent, Spec, Stage, width_taken


def read(graph: Graph, select: str | None) -> Spec:
    limits.check("the number of nodes", len(graph.nodes), limits.MOST_ENTRIES)
    lstms = [node for node in graph.nodes if node.kind == "lstm"]
    if not lstms:
        contents = listed(f"{count} {op}" for op, count in Counter(node.op for node in graph.nodes).items())
        raise ModelError(
            f"the graph has no LSTM operator, only {contents or 'constants'}. "
            "A cell that is unrolled or inside a loop can't be run; load the framework's own file instead"
        )
    trace = _trace(graph, lstms[0])
    if select is not None:
        return _read_selected(graph, trace, select)
    try:
        return _read_whole(graph, trace)
    except ModelError as error:
        parts = {_handle(graph, node): node.op for node in graph.nodes if _is_stage(trace, node)}
        for name in (_handle(graph, node) for node in lstms):
            if selection.works(partial(_read_selected, graph, trace, name)):
                raise selection.needed(str(error), parts, name) from None
        raise


def _trace(graph: Graph, first_lstm: Node) -> Trace:
    """Only an LSTM says which axis is which, so try each reading of the input until one suits it."""
    traces = []
    for x in _readings_of_x(graph, first_lstm):
        traces.append(Trace(graph, x))
        if traces[-1].layout_fits:
            return traces[-1]
    # The most telling error is that of a reading which the LSTM did not contradict.
    return min(traces, key=lambda trace: trace.layout_fits is False, default=None) or Trace(graph)


def _readings_of_x(graph: Graph, first_lstm: Node) -> list[Input]:
    sources = {name: {name} for name in graph.inputs}
    for node in graph.nodes:
        found = set() if node.kind == "shape" else set().union(*(sources.get(name, ()) for name in node.inputs))
        sources.update(dict.fromkeys(node.outputs, found))
    name = next((name for name in graph.inputs if name in sources.get(first_lstm.inputs[0], ())), None)
    if name is None:
        return []
    lookups = [node.inputs for node in graph.nodes if node.kind == "lookup"]
    tokens = any(name in sources.get(indices, ()) and not sources.get(table) for table, indices, *_ in lookups)
    shape = graph.inputs[name] or [None] * (2 if tokens else 3)

    def readings(axes: int, width: int) -> list[Input]:
        orders = (("time", "batch"), ("batch", "time"))
        return [Input(name, shape, labels[:axes], width) for labels in orders if axes in (1, 2)]

    if tokens:
        return readings(len(shape), 0)
    if shape[-1]:
        return readings(len(shape) - 1, shape[-1]) + readings(len(shape), 1)
    first = Trace(graph).outcomes[first_lstm]
    width = isinstance(first, Recur) and width_taken(first.layer)
    return readings(len(shape), 1) + readings(len(shape) - 1, width or 1)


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
    return spec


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


def _handle(graph: Graph, node: Node) -> str:
    """A name that selects this node: its own if that will do, else an output's."""
    names = [name for name in (node.name, *node.outputs) if name and name == name.strip() and "," not in name]
    return next((name for name in names if graph.named.get(name) == [node]), node.name)


def _is_stage(trace: Trace, node: Node) -> bool:
    outcome = trace.outcomes.get(node)
    if isinstance(outcome, Compute) and isinstance(outcome.stages[0], Rescale):  # it may only be working out a size
        return isinstance(outcome.source, Tensor) or outcome.stages[0].shift.size > 1
    return isinstance(outcome, Compute | Recur)


def _states_of_selected(name: str, operator: Recur) -> dict[Cell, tuple[Array, Array]]:
    """The stored states, with a warning for whatever else the graph does to this LSTM that select leaves out."""
    if not all(part is None or is_constant(part) or is_given(part) for state in operator.states for part in state):
        warn(f"the graph computes the initial state of {name!r}, but here it starts at zero; pass state=")
    if isinstance(operator.source, Tensor) and operator.source.reversed:
        warn(f"the graph reverses time before {name!r}, but here it reads x as it is given")
    return {
        cell: stored_state(cell, (h if is_constant(h) else None, c if is_constant(c) else None))
        for cell, (h, c) in zip(operator.layer.cells, operator.states, strict=True)
    }


def _read_selected(graph: Graph, trace: Trace, select: str) -> Spec:
    stages: list[Stage | Rescale] = []
    stored: dict[Cell, tuple[Array, Array]] = {}
    layouts = []
    for name in selection.split(select):
        nodes = graph.named.get(name, [])
        if len(nodes) > 1:
            raise ModelError(f"select names {name!r}, but {len(nodes)} nodes have that name; name an output instead")
        match trace.outcomes.get(nodes[0]) if nodes else None:
            case Compute() as operator:
                if isinstance(operator.source, Tensor):
                    with located(f"{nodes[0].op} {name!r}"):
                        check_axis(operator.source, operator.axis)
                stages += operator.stages
            case Recur() as operator:
                stages.append(operator.layer)
                stored |= _states_of_selected(name, operator)
                # Where the file's own input reaches the LSTM, x is laid out as that input is.
                reached = trace.layout_fits and isinstance(operator.source, Tensor)
                layouts.append(trace.batch_first if reached else operator.layout == "batch-first" or None)
            case Opaque(reason=reason):
                raise ModelError(reason)
            case _ if nodes:
                raise ModelError(f"select names {name!r}, but that {nodes[0].op} is not a stage of a model")
            case _:
                choices = [_handle(graph, node) for node in graph.nodes if _is_stage(trace, node)]
                stages.append(selection.built_in(name, choices))
    return spec_of(stages, layouts[0] if layouts else None, stored)
