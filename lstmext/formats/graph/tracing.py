"""Follows the data through a graph, under one assumption about the input's layout."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lstmext.arrays import Array
from lstmext.errors import ModelError
from lstmext.formats.graph import operators, resolving, symbolic
from lstmext.formats.graph.operators import Combine, Compute, Graph, Node, Opaque, Outcome, Recur, Value, fixed
from lstmext.formats.graph.symbolic import OPEN_BATCH, OPEN_STEPS, Chain, Span, Tensor
from lstmext.formats.linear import Pooling, Rescale, extended, width_given, width_taken
from lstmext.ir.fields import weight
from lstmext.ir.stages import Cell, Dense, Embedding, Recurrent, Stage


class Input(NamedTuple):
    """An assumption about the graph's input that is x."""

    name: str
    shape: list[int | None]
    labels: tuple[str, ...]  # of its leading axes; an axis after them holds the features
    width: int  # the features in a step, or 0 for tokens


class Trace:
    """Every tensor's value. What can't be understood becomes Opaque, and matters only if an output needs it."""

    def __init__(self, graph: Graph, x: Input | None = None) -> None:
        self.values: dict[str, Value] = {name: symbolic.constant(array) for name, array in graph.constants.items()}
        self.outcomes: dict[Node, Outcome] = {}
        self.stored: dict[Cell, tuple[Array, Array]] = {}
        self.takes_lengths: dict[Cell, bool] = {}
        self.layout_fits: bool | None = None  # None until the data reaches an LSTM
        self.labels = x.labels if x else ()
        self.batch_first = self.labels == ("batch", "time")
        self.sizes = {"time": 1, "batch": 1}

        for name in graph.inputs:
            self.values[name] = Opaque(f"the input {name!r} is not x, an initial state or the lengths", given=True)
        if x:
            self.values[x.name] = self._input(x)
        with np.errstate(all="ignore"):
            for node in graph.nodes:
                self.values.update(zip(node.outputs, self._run(node), strict=False))

    def _input(self, x: Input) -> Tensor:
        for label, size in zip(x.labels, x.shape, strict=False):
            self.sizes[label] = size or (OPEN_STEPS if label == "time" else OPEN_BATCH)
        spans = tuple((Span(label, self.sizes[label]),) for label in x.labels)
        if len(x.labels) == len(x.shape):
            return Tensor(np.zeros((1,) * len(spans), np.int64), spans, (Chain((), x.width),))
        return symbolic.output_of(Chain((), x.width), spans)

    def _run(self, node: Node) -> list[Value]:
        operands = [self.value(name) if name else None for name in node.inputs]
        opaque = sorted((value for value in operands if isinstance(value, Opaque)), key=lambda value: value.given)
        try:
            if opaque and node.kind in ("move", "lookup") and isinstance(operands[0], Opaque):
                return [operands[0]] * len(node.outputs)
            if opaque and node.kind == "join":
                if not all(map(_is_blank, operands)):
                    raise ModelError(f"it joins data or a constant with something else: {opaque[0].reason}")
                return [opaque[0]]
            outcome = self.outcomes[node] = node.describe(*operands)
            results = self._carry_out(outcome)
        except (ValueError, IndexError, ArithmeticError) as error:  # NumPy's, too, for operands that don't fit
            failure = Opaque(f"{node.op} {node.name!r} can't be run: {error}")
            self.outcomes.setdefault(node, failure)
            results = [opaque[0] if opaque and not opaque[0].given else failure] * len(node.outputs)
        return results

    def value(self, name: str) -> Value:
        return self.values.get(name) or Opaque(f"nothing makes the tensor {name!r}")

    def is_stage(self, node: Node) -> bool:
        """Whether `select` may name it."""
        outcome = self.outcomes.get(node)
        if isinstance(outcome, Compute) and isinstance(outcome.stages[0], Rescale):  # it may only work out a size
            return isinstance(outcome.source, Tensor) or outcome.stages[0].shift.size > 1
        return isinstance(outcome, Compute | Recur)

    def _carry_out(self, outcome: Outcome) -> list[Value]:
        match outcome:
            case Compute(source=source, stages=stages, axis=axis):
                x = _data(source)
                for stage in stages:
                    x = _apply(x, stage, axis)
                return [x]
            case Combine(a=a, b=b, merge=merge):
                return [_in_place_of(_data(a), resolving.merged(_data(a), _data(b), merge))]
            case Recur():
                return list(outcome.shape_outputs(*self._recur(outcome)))
            case list():
                return list(outcome)
        return [outcome]

    def _recur(self, operator: Recur) -> tuple[Tensor, Tensor, Tensor]:
        x = _data(operator.source)
        x = symbolic.unsqueeze(x, [0]) if operator.layout == "step" else x
        labels = ("batch", "time") if operator.layout == "batch-first" else ("time", "batch")
        spans = [(Span(label, self.sizes[label]),) for label in labels]
        stages = resolving.stages_of(x)
        fits = x.ndim == 3 and x.values.shape == (1, 1, width_taken(operator.layer)) and not x.labels(2)
        fits = fits and all(x.labels(axis) == [span.label] * (span.size != 1) for axis, (span,) in enumerate(spans))
        if self.layout_fits is None:
            fits = self.layout_fits = fits and all(labels[1 - axis] not in x.labels(axis, True) for axis in (0, 1))
        if any(isinstance(stage, Pooling) for stage in stages):
            raise ModelError("its input is a single step of an earlier sequence")
        if not fits:
            raise ModelError("its input's time, batch and feature axes are not where the sequence has them")

        cells = tuple(replace(cell, backward=cell.backward != x.reversed) for cell in operator.layer.cells)
        for cell, state in zip(cells, operator.states, strict=True):
            self.stored[cell] = stored_state(cell, state)
            self.takes_lengths[cell] = self._takes_lengths(operator.lengths, x)
        chain = Chain((*stages, Recurrent(cells)), operator.layer.output_size)
        y, rows = symbolic.output_of(chain, spans, x.reversed), [(Span("batch", self.sizes["batch"]),)]
        h = symbolic.output_of(chain._replace(tap="final"), rows)
        c = symbolic.output_of(Chain(chain.stages, sum(cell.hidden_size for cell in cells), "cell"), rows)
        return symbolic.squeeze(y, [0]) if operator.layout == "step" else y, h, c

    def _takes_lengths(self, lengths: Value | None, x: Tensor) -> bool:
        if is_given(lengths) and not x.reversed:
            return True
        if lengths is None or (isinstance(lengths, Tensor) and not lengths.chains and self._is_all_steps(lengths)):
            return False
        raise ModelError("its sequence_lens are stored or computed in the file; pass lengths= to a selected LSTM")

    def _is_all_steps(self, lengths: Tensor) -> bool:
        return bool((symbolic.distinct(lengths.values) == self.sizes["time"]).all())


def best_trace(graph: Graph, first_lstm: Node) -> Trace:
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


def stored_state(cell: Cell, state: tuple[Value | None, Value | None]) -> tuple[Array, Array]:
    """The h and c that the file stores for a cell: zeros for what it takes as an input."""
    parts = []
    for name, value, width in zip(("h", "c"), state, (cell.output_size, cell.hidden_size), strict=True):
        name = f"the initial {name}"
        if isinstance(value, Tensor) and not value.chains and value.ndim == 2 and not value.values.strides[0]:
            value = symbolic.cut(value, 0, slice(1))  # rows that repeat serve any batch size
        parts.append(
            np.zeros((1, width))
            if value is None or is_given(value)
            else weight(name, fixed(value, name), ("batch", width))
        )
    return parts[0], parts[1]


def is_given(value: Value | None) -> bool:
    return isinstance(value, Opaque) and value.given


def _is_blank(value: Value | None) -> bool:
    return is_given(value) or operators.is_zero(value)


def check_axis(x: Tensor, axis: int | None) -> None:
    if axis is not None and (x.labels(axis) or x.values.shape[axis] != x.values.size):
        raise ModelError("it works along an axis that does not hold a step's features")


def _data(value: Value) -> Tensor:
    if isinstance(value, Opaque):
        raise ModelError(value.reason)
    if not value.chains:
        raise ModelError("it computes on a constant, not on the input")
    return value


def _in_place_of(x: Tensor, stages: tuple[Stage, ...]) -> Tensor:
    """The output of `stages`, laid out as x is."""
    ids = np.arange(x.values.size).reshape(x.values.shape)
    return replace(x, values=ids, chains=(Chain(stages, ids.size),))


def _apply(x: Tensor, stage: Stage | Rescale, axis: int | None) -> Tensor:
    is_tokens = not x.chains[0].width
    if is_tokens != isinstance(stage, Embedding) or (is_tokens and x.values.size != 1):
        raise ModelError("tokens must go straight from the input to an embedding")
    if isinstance(stage, Embedding):
        return symbolic.output_of(Chain((stage,), stage.table.shape[1]), x.spans, x.reversed)
    check_axis(x, axis)
    if isinstance(stage, Dense):
        if width_taken(stage) != x.values.size:
            raise ModelError(f"it takes {width_taken(stage)} features, but is given {x.values.size}")
        chain = Chain((*resolving.stages_of(x), stage), width_given(stage) or 0)
        return symbolic.output_of(chain, x.spans[:-1], x.reversed)
    if isinstance(stage, Rescale) and max(stage.scale.size, stage.shift.size) not in (1, x.values.size):
        raise ModelError("its constant does not have one value for each feature")
    return _in_place_of(x, extended(resolving.stages_of(x), stage))
