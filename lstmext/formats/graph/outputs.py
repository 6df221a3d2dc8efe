"""From a trace to a spec: which of the graph's outputs are a y, and in what shape."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from lstmext.errors import ModelError, located, warn
from lstmext.formats.graph.interpreter import Trace
from lstmext.formats.graph.model import Graph
from lstmext.formats.trace import time_axis
from lstmext.formats.trace.fuse.bidirectional import fuse_bidirectional
from lstmext.formats.trace.network import Network, places_in
from lstmext.formats.trace.ops.recurrent import without_idle_masks
from lstmext.formats.trace.sizes import Axis
from lstmext.formats.trace.tensors import Opaque, Tensor
from lstmext.ir import stages
from lstmext.ir.building import Builder
from lstmext.ir.spec import Output, Spec


def spec_of(graph: Graph, trace: Trace) -> Spec:
    tensors = data_outputs(graph, trace)
    states = [name for name, y in tensors.items() if _is_state(y)]
    found = []
    for name, y in tensors.items():
        with located(f"the output {name!r} can't be made"):
            found.append(y.node() if name in states else _shaped(graph, name, y, trace.batch_first))
    needs_own_length = _needs_own_length(graph, trace, tensors, found)
    if both := trace.states & trace.network.builder.ancestors(found):
        raise ModelError(
            f"the {trace.network.stage(min(both)).describe([])} is a cell's state, and is used elsewhere too"
        )
    builder, found = fuse_bidirectional(trace.network.builder, found)
    places = dict(zip(tensors, found, strict=True))

    ys = {name: place for name, place in places.items() if name not in states}
    ys = ys or _among_states(graph, builder, tensors, places)

    needed = builder.ancestors(places.values())
    inputs = [place for place in sorted(needed) if isinstance(builder.nodes[place].stage, stages.Input)]
    layers = [place for place in needed if isinstance(builder.nodes[place].stage, stages.Recurrent)]
    spec = builder.spec(inputs, map(Output, ys, ys.values()), trace.batch_first, trace.layers.stored, layers)
    _check_steps(graph, trace, spec)
    return without_idle_masks(replace(spec, length_rule="only") if needs_own_length else spec)


def _needs_own_length(graph: Graph, trace: Trace, outputs: Mapping[str, Tensor], ends: Sequence[int]) -> bool:
    """Return whether the file is known to be right only at the length that it was exported with."""
    network = trace.network
    if network.takes_one_step and trace.carries_state(graph):
        return False  # A longer sequence is that many calls of the file.
    if network.takes_one_step:
        drops_time = any(not y.time and not network.is_vector(y.node()) for y in outputs.values())
        if drops_time or trace.layers.computes_state:
            return True
    return network.needs_own_length or any(_holds_length(network, place) for place in network.builder.ancestors(ends))


def _holds_length(network: Network, place: int) -> bool:
    """Return whether a node has a number that the exporter may have worked out from the example's length.

    Traced at 30 steps, y[:, T - 1] is saved as y[:, 29], which is wrong at any other length. The same may be true of a
    late bound of a slice, a repeat of 30, a pooling window of 30, or a factor on a sum or a mean over time.
    """
    stage, reads = network.builder.nodes[place]
    if isinstance(stage, stages.Attention | stages.TimeSoftmax):
        return _divides_scores_by_length(network, place)
    if isinstance(stage, stages.Step | stages.Crop) and network.follows_a_fixed_length(reads[0]):
        steps = network.span(reads[0]).size
        if isinstance(stage, stages.Step):
            return steps <= 2 * stage.index
        is_late = any(max(2, steps // 2) <= bound <= steps for bound in (stage.start, stage.stop or 0))
        return is_late or -stage.start in network.fixed_lengths
    if isinstance(stage, stages.Repeat):
        return stage.steps in network.fixed_lengths
    if isinstance(stage, stages.Pool) and network.follows_a_fixed_length(reads[0]) and not stage.window.positions:
        return stage.window.size == network.span(reads[0]).size > 1
    if isinstance(stage, stages.Scale) and stage.scale is not None and np.ptp(stage.scale) == 0:
        is_total = network.stage(reads[0]) in (stages.Total("sum"), stages.Total("mean"))
        return is_total and network.follows_a_fixed_length(network.reads(reads[0])[0])
    return False


def _divides_scores_by_length(network: Network, place: int) -> bool:
    """Return whether the scores of a softmax over time are divided by a fixed length, or by its root.

    Scores are far more often divided by the root of a width, so a root that could be either is taken for that.
    """
    stage, reads = network.builder.nodes[place]
    values = network.builder.values
    if isinstance(stage, stages.Attention):
        scored, widths = reads[:2], {values[reads[0]].width, values[reads[0]].width // stage.heads}
    else:
        scored, widths = reads, {values[earlier].width for earlier in network.builder.ancestors(reads)}
    lengths = {network.span(read).size for read in scored if network.follows_a_fixed_length(read)} - {1}
    divisors = [*lengths, *map(math.sqrt, lengths - widths)]
    factor = math.prod(_last_factor(network, read) for read in scored)
    return any(math.isclose(factor * divisor, 1, rel_tol=1e-6) for divisor in divisors)


def _last_factor(network: Network, place: int) -> float:
    """Return the one number by which all of a node's features have just been multiplied, which may be 1."""
    factor, (stage, reads) = 1.0, network.builder.nodes[place]
    while isinstance(stage, stages.Scale | stages.Select):
        if isinstance(stage, stages.Scale) and stage.scale is not None and np.ptp(stage.scale) == 0:
            factor *= stage.scale.item(0)
        stage, reads = network.builder.nodes[reads[0]]
    return factor


def data_outputs(graph: Graph, trace: Trace) -> dict[str, Tensor]:
    """Return the outputs that depend on x, and so no constant, nor a state or lengths that come back unchanged."""
    outputs = {}
    for name in graph.outputs:
        value = trace.value(name)
        if isinstance(value, Opaque) and not value.given:
            raise ModelError(value.reason)
        if isinstance(value, Tensor) and value.is_data and set(places_in(value.values)) - set(trace.network.lengths):
            outputs[name] = value
    if not outputs:
        raise ModelError("no output of the graph depends on its input")
    return outputs


def _is_state(y: Tensor) -> bool:
    is_repeated = y.time is not None or len(set(y.values.ravel().tolist())) < y.values.size
    return not is_repeated and all(isinstance(y.network.stage(place), stages.Final) for place in places_in(y.values))


def _shaped(graph: Graph, name: str, y: Tensor, batch_first: bool) -> int:
    place = time_axis.output_node(y)
    if not y.time and y.network.is_vector(place) and (horizon := _horizon(y)) is not None:
        place = time_axis.output_node(y := time_axis.as_steps(y, horizon))
    if _is_transposed(y, batch_first) and graph.named[name][0].kind != "recurrent":
        warn(f"the file's output {name!r} is transposed, but here it has x's layout, with the features last")
    return place


def _horizon(y: Tensor) -> int | None:
    """Return the axis of steps, if a vector has been reshaped to (horizon, features)."""
    rows = [axis for axis in range(y.ndim) if y.spans[axis]] or [axis for axis, n in enumerate(y.shape) if n == 1][:1]
    axes = [axis for axis in range(y.ndim) if axis not in rows]
    horizon = next((axis for axis in axes[:-1] if y.shape[axis] > 1), None)
    if horizon is not None and y.shape[horizon] == 2 and horizon < max(rows, default=0) and _holds_directions(y):
        return None
    return horizon


def _holds_directions(y: Tensor) -> bool:
    """Return whether it still has the axis on which ONNX keeps a layer's two directions."""
    network, place = y.network, y.node()
    while isinstance(network.stage(place), stages.Activation | stages.Scale | stages.Step | stages.Final):
        (place,) = network.reads(place)
    return isinstance(layer := network.stage(place), stages.Recurrent) and len(layer.cells) == 2


def _is_transposed(y: Tensor, batch_first: bool) -> bool:
    """Return whether an output's axes lie in another order than ours. Channels-first is usual, and does not count."""
    axes: list[Axis | None] = []  # None stands for features.
    for axis in range(y.ndim):
        axes += y.labels(axis) or [None] * (y.shape[axis] > 1)
    if axes in ([Axis.BATCH, None, Axis.TIME], [None, Axis.TIME]):
        return False
    order = list(filter(None, axes))
    swapped = order == ([Axis.TIME, Axis.BATCH] if batch_first else [Axis.BATCH, Axis.TIME])
    return swapped or not (y.values.size == 1 or axes[-1] is None)


def _among_states(
    graph: Graph, builder: Builder, tensors: Mapping[str, Tensor], places: Mapping[str, int]
) -> dict[str, int]:
    """Choose y for a graph that returns only states: the top layers' h if it singles that out, or else their output."""
    finals = {name: _finals_in(builder, place) for name, place in places.items()}
    layers = {layer for found in finals.values() for layer, _ in found}
    tops = layers - builder.ancestors(read for layer in layers for read in builder.nodes[layer].reads)
    ys, waiting = {}, set(tops)
    for name, found in finals.items():
        own = {layer for layer, _ in found}
        if tensors[name].ndim <= 2 and all(part == "h" for _, part in found) and own <= tops and own & waiting:
            ys[name] = places[name]
            waiting -= own
    if not ys and len(graph.nodes) > 1:
        warn("the graph returns only states, which are in h and c; y is the top layer's whole output")
    return ys or {f"y{number}" if len(tops) > 1 else "y": top for number, top in enumerate(sorted(tops))}


def _finals_in(builder: Builder, place: int) -> set[tuple[int, str]]:
    stage, reads = builder.nodes[place]
    if isinstance(stage, stages.Final):
        return {(reads[0], stage.part)}
    return {final for read in reads for final in _finals_in(builder, read)}


def _check_steps(graph: Graph, trace: Trace, spec: Spec) -> None:
    """A file that takes one step and its state must give, over a sequence, what one call for each step would."""
    if not (trace.network.takes_one_step and trace.carries_state(graph)):
        return
    read = {stage for stage, _ in spec.nodes}
    if any(layer.starts for layer in spec.layers) or stages.Final("c") in read:
        raise ModelError(
            "the file takes one step at a time, and changes the state between steps, as a flag that clears it does. "
            "Export the model without that, and clear a row with stream.reset"
        )
    for place in spec.looking_ahead:
        if not isinstance(spec.nodes[place].stage, stages.Recurrent | stages.Reverse):
            raise ModelError(
                f"the file takes one step at a time, but over a sequence stage {spec.name(place)} would look ahead"
            )
