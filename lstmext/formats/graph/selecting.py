"""The model made of the operators that `select` names, with a warning for what that leaves out."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np

from lstmext.arrays import Array
from lstmext.errors import ModelError, located, warn
from lstmext.formats import selection
from lstmext.formats.graph import resolving
from lstmext.formats.graph.operators import Compute, Graph, Node, Opaque, Recur, is_constant
from lstmext.formats.graph.symbolic import Tensor
from lstmext.formats.graph.tracing import Trace, check_axis, is_given, stored_state
from lstmext.formats.linear import Rescale, Spec, spec_of, with_padding
from lstmext.ir.stages import Activation, Cell, Dense, Stage


def read_selected(graph: Graph, trace: Trace, words: Mapping[str, Stage], select: str) -> Spec:
    stages: list[Stage | Rescale] = []
    stored: dict[Cell, tuple[Array, Array]] = {}
    parts: list[Node | Stage] = []
    layouts, takes_lengths = [], False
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
                takes_lengths = isinstance(operator.lengths, Opaque)
                # Where the file's own input reaches the LSTM, x is laid out as that input is.
                reached = trace.layout_fits and isinstance(operator.source, Tensor)
                layouts.append(trace.batch_first if reached else operator.layout == "batch-first" or None)
            case Opaque(reason=reason):
                raise ModelError(reason)
            case _ if nodes:
                raise ModelError(f"select names {name!r}, but that {nodes[0].op} is not a stage of a model")
            case _:
                choices = [graph.handle(node) for node in graph.nodes if trace.is_stage(node)]
                stages.append(word := selection.built_in(name, choices, words))
        parts.append(nodes[0] if nodes else word)
    spec = spec_of(stages, layouts[0] if layouts else None, stored)
    _warn_of_omissions(graph, trace, parts)
    return with_padding(spec) if takes_lengths else spec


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


def _warn_of_omissions(graph: Graph, trace: Trace, parts: Sequence[Node | Stage]) -> None:
    named = [(place, part) for place, part in enumerate(parts) if isinstance(part, Node)]
    skipped: list[Node] = []
    for (start, first), (end, second) in pairwise(named):
        changes = _changes_between(graph, trace, first, second)
        for word in parts[start + 1 : end]:
            if stood_for := next((node for node in changes if _is_activation(trace, node, word)), None):
                changes.remove(stood_for)
        skipped += changes
    selection.warn_of_skipped({graph.handle(node): node.op for node in skipped if node not in parts})
    for _, node in named:
        if (bias := _bias_of(graph, trace, node)) and bias not in (*parts, *skipped):
            warn(f"select names {graph.handle(node)} but not its bias, which {graph.handle(bias)} ({bias.op}) adds")


def _changes_between(graph: Graph, trace: Trace, first: Node, second: Node) -> list[Node]:
    """The operators that change values on the way from one node to another."""
    operator, before = trace.outcomes[second], set(graph.upstream(second))
    assert isinstance(operator, Compute | Recur)
    # Moves may take the features apart and put them back, so they count only if the order is different at the end.
    jumbled = isinstance(operator.source, Tensor) and not resolving.is_in_order(operator.source)

    def changes(node: Node) -> bool:
        if not node.moves or isinstance(trace.outcomes.get(node), Compute | Opaque):
            return True
        given, made = trace.value(node.inputs[0]), trace.value(node.outputs[0])
        if not (jumbled and isinstance(given, Tensor) and isinstance(made, Tensor)):
            return False
        return not np.array_equal(given.values.ravel(), made.values.ravel())

    return [node for node in graph.downstream(first) if node in before and changes(node)]


def _is_activation(trace: Trace, node: Node, word: Node | Stage) -> bool:
    match trace.outcomes.get(node), word:
        case Compute(stages=[Activation() as own]), Activation(function=function, alpha=alpha, beta=beta):
            return own.function == function and np.allclose([own.alpha, own.beta], [alpha, beta], 1e-6, 0)
    return False


def _bias_of(graph: Graph, trace: Trace, product: Node) -> Node | None:
    """The operator that adds a constant to a bare matrix product, at most a few moves later."""
    match trace.outcomes[product]:
        case Compute(stages=[Dense(bias=None)]):
            for node in graph.downstream(product):
                match trace.outcomes.get(node):
                    case Compute(stages=[Rescale(scale=scale), *_]) if (scale == 1).all():
                        return node
                if not node.moves:
                    break
    return None
