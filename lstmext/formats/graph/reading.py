"""From a graph to a spec: the whole path from its input to its output, or the operators that `select` names."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from functools import partial

from lstmext.errors import ModelError, listed, warn
from lstmext.formats import selection
from lstmext.formats.chain import Rescale, spec_of
from lstmext.formats.graph import resolving
from lstmext.formats.graph.operators import Compute, Graph, Node, Opaque, Recur, is_constant
from lstmext.formats.graph.symbolic import Tensor
from lstmext.formats.graph.tracing import Trace, stored_state
from lstmext.spec import Pooling, Recurrent, Spec, Stage, width_taken


def read(graph: Graph, select: str | None) -> Spec:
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
    """Only an LSTM says which axis is time, so try each layout."""
    sources = {name: {name} for name in graph.inputs}
    for node in graph.nodes:
        found = set() if node.kind == "shape" else set().union(*(sources.get(name, ()) for name in node.inputs))
        sources.update(dict.fromkeys(node.outputs, found))
    candidates = sources.get(first_lstm.inputs[0], set())
    data = next((name for name in graph.inputs if name in candidates), None)
    lookups = [node.inputs for node in graph.nodes if node.kind == "lookup"]
    tokens = any(data in sources.get(indices, ()) and not sources.get(table) for table, indices, *_ in lookups)

    time_major = Trace(graph, data, tokens, False, 1)
    first = time_major.outcomes[first_lstm]
    width = width_taken(first.layer) or 1 if isinstance(first, Recur) else 1
    if not time_major.layout_fits or data is None or not (graph.inputs[data] or [None])[-1]:
        time_major = Trace(graph, data, tokens, False, width)
    if time_major.layout_fits:
        return time_major
    batch_first = Trace(graph, data, tokens, True, width)
    return batch_first if batch_first.layout_fits or time_major.layout_fits is False else time_major


def _read_whole(graph: Graph, trace: Trace) -> Spec:
    outputs: dict[str, Tensor] = {}
    for name in graph.outputs:
        value = trace.value(name)
        if isinstance(value, Opaque) and not value.given:
            raise ModelError(value.reason)
        if isinstance(value, Tensor) and value.chains:
            outputs[name] = value
    spec = spec_of(_path_to_y(outputs, trace), trace.batch_first, trace.stored)

    reached = {cell for y in outputs.values() for chain in resolving.chains_in(y) for cell in Spec(chain.stages).cells}
    if reached - set(spec.cells):
        raise ModelError("the graph returns the state of an LSTM that is not on the way to y")
    ragged = {trace.takes_lengths[cell] for cell in spec.cells}
    if len(ragged) > 1 or (True in ragged and (Pooling("last") in spec.stages or _reverses(spec))):
        raise ModelError("part of the graph follows sequence_lens, and part reads the padding")
    return spec


def _reverses(spec: Spec) -> bool:
    return any(layer.reverse_output for layer in spec.layers)


def _is_state(output: Tensor) -> bool:
    return all(chain.tap in ("final", "cell") for chain in resolving.chains_in(output))


def _path_to_y(outputs: dict[str, Tensor], trace: Trace) -> tuple[Stage, ...]:
    if not outputs:
        raise ModelError("no output of the graph depends on its input")
    paths = {name: _path_to(name, y, trace) for name, y in outputs.items() if not _is_state(y)}
    if not paths:  # y is the top layer's h if the graph singles that out, else its whole output
        top = max((chain for y in outputs.values() for chain in y.chains), key=lambda chain: len(chain.stages))
        for name, y in outputs.items():
            chains = resolving.chains_in(y)
            if y.ndim <= 2 and all(chain.tap == "final" and len(chain.stages) == len(top.stages) for chain in chains):
                return _path_to(name, y, trace)
        return top.stages
    end = max(paths, key=lambda name: len(paths[name]))
    if forks := [name for name, path in paths.items() if path != paths[end][: len(path)]]:
        raise ModelError(f"the outputs {listed([end, *forks])} end separate branches, but a model has one y")
    if earlier := [name for name, path in paths.items() if path != paths[end]]:
        warn(f"y is the output {end}; the earlier output {listed(earlier)} is not returned")
    return paths[end]


def _path_to(name: str, y: Tensor, trace: Trace) -> tuple[Stage, ...]:
    order = [label for axis in range(y.ndim) for label in y.labels(axis)]
    features_last = y.values.size == 1 or not y.labels(-1)
    if order == (["time", "batch"] if trace.batch_first else ["batch", "time"]) or not features_last:
        raise ModelError(f"the output {name!r} is transposed: y must have x's layout, with the features last")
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
    return next((name for name in names if _named(graph, name) == [node]), node.name)


def _named(graph: Graph, name: str) -> list[Node]:
    return [node for node in graph.nodes if name == node.name] or [node for node in graph.nodes if name in node.outputs]


def _is_stage(trace: Trace, node: Node) -> bool:
    return isinstance(trace.outcomes.get(node), Compute | Recur)


def _read_selected(graph: Graph, trace: Trace, select: str) -> Spec:
    stages: list[Stage | Rescale] = []
    stored, layouts = {}, []
    for name in selection.split(select):
        nodes = _named(graph, name)
        if len(nodes) > 1:
            raise ModelError(f"select names {name!r}, but {len(nodes)} nodes have that name; name an output instead")
        match trace.outcomes.get(nodes[0]) if nodes else None:
            case Compute() as operator:
                stages += operator.stages
            case Recur() as operator:
                stages.append(operator.layer)
                for cell, state in zip(operator.layer.cells, operator.states, strict=True):
                    h, c = (part if is_constant(part) else None for part in state)
                    stored[cell] = stored_state(cell, (h, c))
                # Where the file's own input reaches the LSTM, x is laid out as that input is.
                reached = trace.layout_fits and isinstance(operator.source, Tensor)
                layouts.append(trace.batch_first if reached else operator.layout == "batch-first")
            case Opaque(reason=reason):
                raise ModelError(reason)
            case _ if nodes:
                raise ModelError(f"select names {name!r}, but that {nodes[0].op} is not a stage of a model")
            case _:
                choices = [_handle(graph, node) for node in graph.nodes if _is_stage(trace, node)]
                stages.append(selection.built_in(name, choices))
    return spec_of(stages, layouts[0] if layouts else None, stored)
