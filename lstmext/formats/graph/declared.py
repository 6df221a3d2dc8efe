"""A graph read just as it is declared, for a caller who passes and takes the file's own tensors.

Nothing is set apart as a state here. One that comes in is a vector like any other, and one that goes out is an output.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import islice, product
from typing import NamedTuple

from lstmext.arrays import Array
from lstmext.errors import ModelError, located
from lstmext.formats.common.selection import counted
from lstmext.formats.graph.cells import one_step_shapes, unrolled
from lstmext.formats.graph.cells.equations import cells_among
from lstmext.formats.graph.interpreter import Trace, best_trace
from lstmext.formats.graph.model import Graph
from lstmext.formats.graph.tokens import skip_wrapping
from lstmext.formats.trace import time_axis
from lstmext.formats.trace.fuse.bidirectional import fuse_bidirectional
from lstmext.formats.trace.layouts import InputAxes
from lstmext.formats.trace.network import Dialect
from lstmext.formats.trace.ops.recurrent import without_idle_masks
from lstmext.formats.trace.sizes import Axis
from lstmext.formats.trace.tensors import Tensor, known
from lstmext.ir.spec import Node, Output, Spec
from lstmext.ir.stages import Input, LengthMask, Recurrent

_MOST_TRIES = 12
_LITERAL = Dialect(holds_length=True, is_literal=True)


class OutputAxes(NamedTuple):
    """Each axis of an output holds some of the rows and steps, and inside those, a part of the features."""

    number: int  # This is its place among the spec's outputs.
    marks: tuple[tuple[Axis, ...], ...]
    features: tuple[int, ...]


class Declared(NamedTuple):
    spec: Spec
    inputs: dict[str, InputAxes]  # They are in the spec's order. One with no batch axis serves every row.
    lengths: dict[str, str]  # This maps an x to the input that counts its steps.
    outputs: dict[str, OutputAxes | Array]


def read(graph: Graph) -> Declared:
    """The result is right for all sizes that the graph leaves open, as long as none of them is 1."""
    skip_wrapping(graph)
    errors: list[ModelError] = []
    for trace in _traces(graph):
        try:
            return _declared(graph, trace)
        except ModelError as error:
            errors.append(error)
    raise errors[0]


def check_operators(graph: Graph) -> None:
    """Refuse what no values of the inputs could make run."""
    if unsupported := [node.op for node in graph.needed() if not node.supported and not node.guards]:
        raise ModelError(f"these operators are not supported: {counted(unsupported)}")


def _traces(graph: Graph) -> Iterator[Trace]:
    """Yield traces in which some inputs are sequences, and ones in which all are vectors, the quicker to run first.

    Vectors are quicker where the cells take one step, even if a frame of sound has many samples.
    """
    layouts = sorted(
        one_step_shapes.whole_layouts(graph), key=lambda one: all(axes.batch is None for axes in one.values())
    )
    as_steps = best_trace(graph, usual=_LITERAL) if graph.first_cell else None
    for layout in layouts if not as_steps or _takes_one_step(as_steps) else ():
        trace = Trace(graph, layout, is_one_step=True, dialect=_LITERAL)
        if unrolled.has_chains(trace.network, trace.places(graph.outputs)):
            break
        if trace.is_complete:
            yield trace
    yield from _with_states(graph, as_steps or best_trace(graph, usual=_LITERAL))
    yield from (Trace(graph, layout, dialect=_LITERAL) for layout in layouts)


def _takes_one_step(trace: Trace) -> bool:
    network = trace.network
    layers = (place for place, node in enumerate(network.builder.nodes) if isinstance(node.stage, Recurrent))
    return all(network.span(place).size == 1 for place in layers)


def _with_states(graph: Graph, trace: Trace) -> Iterator[Trace]:
    """Trace again with the other inputs as vectors, whose rows may lie along any axis of the right size."""
    used = {name for node in graph.needed() for name in node.inputs} | {*graph.outputs}
    states = [name for name in graph.inputs if name in used and name not in (*trace.layout, *trace.lengths)]
    if not trace.layout or not states:
        yield trace
        return
    rows = next(iter(trace.layout.values())).rows
    choices = [_as_vector(tuple(graph.inputs[name] or ()), rows) for name in states]
    layouts = sorted(islice(product(*choices), _MOST_TRIES**2), key=lambda axes: len({one.batch for one in axes}))
    for axes in layouts[:_MOST_TRIES]:
        layout = {**trace.layout, **dict(zip(states, axes, strict=True))}
        yield Trace(graph, layout, trace.lengths, dialect=trace.network.dialect)
    if not layouts:
        raise ModelError(f"the sizes of the input {states[choices.index([])]!r} are not known")


def _as_vector(shape: tuple[int | None, ...], rows: int | None) -> list[InputAxes]:
    """List an input's possible axes. The rows are likeliest to lie just before the last axis."""
    order = [*range(len(shape) - 2, -1, -1), *range(len(shape))[-1:]]
    batches = [axis for axis in order if shape[axis] == rows != 1]
    found = (InputAxes(shape, None, batch, is_vector=True) for batch in (*batches, None))
    return [axes for axes in found if all(axes.features)]


def _declared(graph: Graph, trace: Trace) -> Declared:
    network, outputs, ends = trace.network, dict[str, OutputAxes | Array](), dict[str, int]()
    for name in dict.fromkeys(graph.outputs):
        y = known(trace.value(name))
        with located(f"the output {name!r} can't be made"):
            if y.is_data:
                outputs[name] = OutputAxes(len(ends), _marks(y, network.batch.size), y.values.shape)
                ends[name] = time_axis.forwards(y).sequence() if y.time else y.node()
            else:
                outputs[name] = _constant(graph, y)
    if not (trace.layers.stored or any(cells_among(network, network.builder.ancestors(ends.values())))):
        raise ModelError("the model has no LSTM layer, nor a GRU or plain RNN")
    builder, places = fuse_bidirectional(network.builder, list(ends.values()))
    given = [at for at in sorted(builder.ancestors(places)) if isinstance(builder.nodes[at].stage, Input)]
    spec = builder.spec(given, map(Output, ends, places), trace.batch_first, trace.layers.stored)
    inputs = {one.name: trace.layout[one.name] for one in spec.inputs}
    lengths = _lengths(spec, trace.lengths)
    flat = tuple(Node(replace(stage, inner=())) for stage in spec.inputs)  # The caller merges a step's axes.
    spec = replace(spec, nodes=flat + spec.nodes[len(flat) :], dtype="float64" if graph.doubles else "float32")
    return Declared(without_idle_masks(spec), inputs, lengths, outputs)


def _marks(y: Tensor, rows: int) -> tuple[tuple[Axis, ...], ...]:
    marks = tuple(tuple(y.labels(axis)) for axis in range(y.ndim))
    found = [mark for axis in marks for mark in axis]
    if len(found) > len({Axis.BATCH, Axis.TIME}.intersection(found)) or (rows > 1 and Axis.BATCH not in found):
        raise ModelError("it does not have one result for each row, or for each step of each row")
    return marks


def _constant(graph: Graph, y: Tensor) -> Array:
    if (y.from_sizes or y.stretched) and any(None in (shape or ()) for shape in graph.inputs.values()):
        raise ModelError("it depends on a size that the file leaves open")
    return y.values


def _lengths(spec: Spec, counts: Mapping[str, str]) -> dict[str, str]:
    masks = (value for (stage, _), value in zip(spec.nodes, spec.values, strict=True) if isinstance(stage, LengthMask))
    masked = {spec.inputs[mask.clock.input or 0].name for mask in masks}
    lengths = {x: name for name, x in counts.items() if x in masked}
    if len(lengths) < sum(x in masked for x in counts.values()):
        raise ModelError("several inputs give the lengths of one sequence")
    return lengths
