"""The model made of the operators that `select` names. What lies between two of them is not left out unasked."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from lstmext.arrays import Array
from lstmext.errors import ModelError, located
from lstmext.formats.common import selection
from lstmext.formats.common.chain import chain_of
from lstmext.formats.graph.interpreter import Fit, Trace
from lstmext.formats.graph.model import Graph, GraphNode
from lstmext.formats.trace.network import NODE_STRIDE, Network, places_in
from lstmext.formats.trace.ops.deferred import RecurrentOp, StageOp
from lstmext.formats.trace.ops.recurrent import stored_state, without_idle_masks
from lstmext.formats.trace.tensors import Opaque, Operand, Tensor, is_constant, is_given
from lstmext.ir.building import StoredStates
from lstmext.ir.spec import Output, Spec
from lstmext.ir.stages import LAST, Activation, Cell, Dense, Flatten, LengthMask, Recurrent, Reverse, Scale, Stage, Step


def read_selected(graph: Graph, trace: Trace, words: Mapping[str, Stage], select: str) -> Spec:
    stages: list[Stage] = []
    stored: dict[Cell, tuple[Array, Array]] = {}
    parts: list[GraphNode | Stage] = []
    layouts, takes_lengths, needs_state = [], False, False
    for name in selection.split(select):
        nodes = graph.named.get(name, [])
        if len(nodes) > 1:
            raise ModelError(f"select names {name!r}, but {len(nodes)} nodes have that name; name an output instead")
        match trace.results.get(nodes[0]) if nodes else None:
            case StageOp() as operator:
                with located(f"{nodes[0].op} {name!r}"):
                    _check_axes(operator)
                name.only()
                stages += operator.stages
            case RecurrentOp() as operator:
                stages += [Reverse()] * _reverses(name, operator) + [operator.layer]
                stored |= _stored_states(operator)
                states = (part for state in operator.states for part in state if part is not None)
                needs_state |= not all(is_constant(part) or is_given(part) for part in states)
                takes_lengths = operator.lengths is not None and not is_constant(operator.lengths)
                # Where the file's own input reaches the LSTM, x is laid out as that input is.
                reached = trace.fit is Fit.EXACT and isinstance(operator.source, Tensor)
                layouts.append(trace.batch_first if reached else operator.layout == "batch-first" or None)
            case Opaque(reason=reason):
                raise ModelError(reason)
            case _ if nodes:
                raise ModelError(f"select names {name!r}, but that {nodes[0].op} is not a stage of a model")
            case _:
                choices = [graph.handle(node) for node in graph.nodes if trace.is_stage(node)]
                stages.append(word := selection.built_in(name, choices, words))
        parts.append(nodes[0] if nodes else word)
    spec = _rebuilt(chain_of(stages, layouts[0] if layouts else None), stored, takes_lengths)
    selection.check_skipped(select, {graph.handle(node): node.op for node in _skipped(graph, trace, parts)})
    return replace(spec, needs_state=needs_state)


def _check_axes(operator: StageOp) -> None:
    """In a chain, a stage takes all of a step's features, and a window slides over time."""
    if len(operator.along) > 1:
        raise ModelError("it slides along several axes, so it runs only in the whole model")
    if not isinstance(x := operator.source, Tensor):
        return
    axes = list(map(x.axis, operator.axes))
    if not all(map(x.is_time, operator.along)):
        raise ModelError("its window does not slide over time")
    if axes and (any(map(x.labels, axes)) or math.prod(x.values.shape[axis] for axis in axes) != x.values.size):
        raise ModelError("it works along an axis that does not hold a step's features")


def _rebuilt(chain: Spec, stored: StoredStates, takes_lengths: bool) -> Spec:
    """Make each product and its bias one stage, and mask the layers if the file takes lengths."""
    network, values = Network(), chain.values
    place = x = network.builder.add(chain.inputs[0])
    for (stage, _), value in zip(chain.nodes[1:], values[1:], strict=True):
        if takes_lengths and isinstance(stage, Recurrent) and value.clock == values[x].clock:
            place = network.add(replace(stage, masked="zero"), place, network.add(LengthMask(), x))
        else:
            place = network.add(stage, place)
    return without_idle_masks(network.builder.spec([x], [Output("y", place)], chain.batch_first, stored))


def _reverses(name: selection.Word, operator: RecurrentOp) -> bool:
    """Return whether time is to be reversed before a selected layer."""
    name.only(["reverse"])
    if name.flag("reverse") is None and isinstance(operator.source, Tensor) and operator.source.reversed:
        raise ModelError(
            f"the graph reverses time before {name!r}. In select, write {name}:reverse=True to do that too, or "
            f"{name}:reverse=False if what you give it is reversed already"
        )
    return bool(name.flag("reverse"))


def _stored_states(operator: RecurrentOp) -> dict[Cell, tuple[Array, Array]]:
    return {
        cell: stored_state(cell, (h if is_constant(h) else None, c if is_constant(c) else None))
        for cell, (h, c) in zip(operator.layer.cells, operator.states, strict=True)
    }


def _skipped(graph: Graph, trace: Trace, parts: Sequence[GraphNode | Stage]) -> list[GraphNode]:
    """Return what changes values between the selected operators, and any bias of a selected product."""
    named = [(place, part) for place, part in enumerate(parts) if isinstance(part, GraphNode)]
    skipped: list[GraphNode] = []
    for (start, first), (end, second) in pairwise(named):
        changes = _changes_between(graph, trace, first, second)
        for word in parts[start + 1 : end]:
            if stood_for := next((node for node in changes if _stands_for(word, trace, node)), None):
                changes.remove(stood_for)
        skipped += changes
    skipped += filter(None, (_bias_of(graph, trace, node) for _, node in named))
    return [node for node in skipped if node not in parts]


def _changes_between(graph: Graph, trace: Trace, first: GraphNode, second: GraphNode) -> list[GraphNode]:
    """Return the operators that change values on the way from one node to another."""
    operator, before = trace.results[second], set(graph.upstream(second))
    assert isinstance(operator, StageOp | RecurrentOp)
    # Moves may take the features apart and put them back, so they count only if the order is different at the end.
    jumbled = not is_in_order(operator.source)

    def changes(node: GraphNode) -> bool:
        if not node.moves or isinstance(trace.results.get(node), StageOp | Opaque):
            return True
        given, made = trace.value(node.inputs[0]), trace.value(node.outputs[0])
        if not (isinstance(given, Tensor) and isinstance(made, Tensor) and given.is_data):
            return False
        if any(stage not in (LAST, Step(0)) for stage in _stages_made(trace, node)):
            return True
        return jumbled and not np.array_equal(given.values.ravel() % NODE_STRIDE, made.values.ravel() % NODE_STRIDE)

    return [node for node in graph.downstream(first) if node in before and changes(node)]


def is_in_order(x: Operand) -> bool:
    """Return whether x, if it is known, holds all of one stage's features as that stage gives them."""
    if not isinstance(x, Tensor) or not x.is_data:
        return True
    return np.array_equal(x.values.ravel() % NODE_STRIDE, np.arange(x.values.size)) and any(
        place >= 0 and len(x.network.ids(place)) == x.values.size for place in places_in(x.values)
    )


def _stages_made(trace: Trace, node: GraphNode) -> list[Stage]:
    """Return the stages that give an operator's result and none of its operands."""
    return [trace.network.stage(place) for place in trace.makers(node.outputs) - trace.makers(node.inputs)]


def _stands_for(word: GraphNode | Stage, trace: Trace, node: GraphNode) -> bool:
    result = trace.results.get(node)
    match result.stages if isinstance(result, StageOp) else _stages_made(trace, node), word:
        case [Activation() as own], Activation(function=function, alpha=alpha, beta=beta):
            return own.function == function and np.allclose([own.alpha, own.beta], [alpha, beta], 1e-6, 0)
        case [Flatten()], Flatten():
            return True
        case [own], _:
            return bool(own == word)
    return False


def _bias_of(graph: Graph, trace: Trace, product: GraphNode) -> GraphNode | None:
    """Find the operator that adds a constant to a plain matrix product, at most a few moves later."""
    match trace.results[product]:
        case StageOp(stages=[Dense(bias=None)]):
            for node in graph.downstream(product):
                match trace.results.get(node):
                    case StageOp(stages=[Scale(scale=None)] | [Scale(scale=None), Activation()]):
                        return node
                if not node.moves:
                    break
    return None
