"""From a trace to a spec: which of the graph's outputs are a y, and in what shape."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from lstmext.errors import ModelError, listed, located, warn
from lstmext.formats.graph import steps
from lstmext.formats.graph.model import Graph
from lstmext.formats.graph.network import Network, places_in
from lstmext.formats.graph.pairing import paired
from lstmext.formats.graph.recurring import without_idle_masks
from lstmext.formats.graph.tensors import Opaque, Tensor
from lstmext.formats.graph.tracing import Trace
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
    if both := trace.states & trace.network.builder.ancestors(found):
        raise ModelError(
            f"the {trace.network.stage(min(both)).describe([])} is a cell's state, and is used elsewhere too"
        )
    builder, found = paired(trace.network.builder, [*found, *_pins(trace.network, found)])
    places = dict(zip(tensors, found, strict=False))

    ys = {name: place for name, place in places.items() if name not in states}
    if not ys:
        ys = _among_states(graph, builder, tensors, places)
    elif len(ys) > 1 and not graph.keeps_outputs and (end := _end_of_plain_chain(graph, trace, builder, ys)):
        if earlier := [name for name, place in ys.items() if place != ys[end]]:
            warn(f"y is the output {end}; the earlier output {listed(earlier)} is not returned")
        ys = {end: ys[end]}

    needed = builder.ancestors(places.values())
    inputs = [place for place in sorted(needed) if isinstance(builder.nodes[place].stage, stages.Input)]
    layers = [place for place in needed if isinstance(builder.nodes[place].stage, stages.Recurrent)]
    kept = [*layers, *found[len(places) :]]
    spec = builder.spec(inputs, map(Output, ys, ys.values()), trace.batch_first, trace.layers.stored, kept)
    _check_steps(trace, spec)
    return without_idle_masks(spec)


def _pins(network: Network, ends: Sequence[int]) -> list[int]:
    """A flatten makes a model refuse another length than the file's, where that length is built into its numbers."""
    needed = sorted(network.builder.ancestors(ends))
    bound = {source for place in needed if (source := _built_for_its_length(network, place)) is not None}
    firsts = {place: network.gathered(network.ids(place)[:1]) for place in sorted(bound)}
    return [network.add(stages.Flatten(network.span(place).size), first) for place, first in firsts.items()]


def _built_for_its_length(network: Network, place: int) -> int | None:
    """The sequence, if this node takes a step of its later half by number, or divides its sum by that length."""
    stage, reads = network.builder.nodes[place]
    if isinstance(stage, stages.Step):
        time = network.span(reads[0])
        return reads[0] if not time.open and time.size <= 2 * stage.index else None
    if isinstance(stage, stages.Scale) and stage.scale is not None and network.stage(reads[0]) == stages.Total("sum"):
        time = network.span(summed := network.reads(reads[0])[0])
        return summed if not time.open and np.allclose(stage.scale * time.size, 1) else None
    return None


def data_outputs(graph: Graph, trace: Trace) -> dict[str, Tensor]:
    """Constants are left out, and so are states and lengths that the file hands back as it got them."""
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
    """The node that gives an output, with all of a step's features side by side."""
    y = steps.forwards(y)
    for axis in range(y.ndim):
        if y.labels(axis) and (y.values.shape[axis] > 1 or "phase" in y.labels(axis)):
            raise ModelError("it mixes steps or rows with features")
    if not y.time and y.network.is_vector(y.node()) and (horizon := _horizon(y)) is not None:
        y = steps.as_steps(y, horizon)
    if _is_transposed(y, batch_first) and graph.named[name][0].kind != "recurrent":
        warn(f"the file's output {name!r} is transposed, but here it has x's layout, with the features last")
    return y.sequence() if y.time else y.node()


def _horizon(y: Tensor) -> int | None:
    """The axis of a vector that has been given the shape (horizon, features)."""
    rows = [axis for axis in range(y.ndim) if y.spans[axis]] or [axis for axis, n in enumerate(y.shape) if n == 1][:1]
    axes = [axis for axis in range(y.ndim) if axis not in rows]
    horizon = next((axis for axis in axes[:-1] if y.shape[axis] > 1), None)
    if horizon is not None and y.shape[horizon] == 2 and horizon < max(rows, default=0) and _holds_directions(y):
        return None
    return horizon


def _holds_directions(y: Tensor) -> bool:
    """Whether it still has the axis on which ONNX keeps a layer's two directions."""
    network, place = y.network, y.node()
    while isinstance(network.stage(place), stages.Activation | stages.Scale | stages.Step | stages.Final):
        (place,) = network.reads(place)
    return isinstance(layer := network.stage(place), stages.Recurrent) and len(layer.cells) == 2


def _is_transposed(y: Tensor, batch_first: bool) -> bool:
    """Channels-first is a layout of its own, and no surprise."""
    axes = [label for axis in range(y.ndim) for label in y.labels(axis) or ["features"] * (y.shape[axis] > 1)]
    if axes in (["batch", "features", "time"], ["features", "time"]):
        return False
    order = [label for label in axes if label != "features"]
    swapped = order == (["time", "batch"] if batch_first else ["batch", "time"])
    return swapped or not (y.values.size == 1 or axes[-1] == "features")


def _among_states(
    graph: Graph, builder: Builder, tensors: Mapping[str, Tensor], places: Mapping[str, int]
) -> dict[str, int]:
    """y is the top layers' h where the graph singles that out, and else their whole output."""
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


def _end_of_plain_chain(graph: Graph, trace: Trace, builder: Builder, ys: Mapping[str, int]) -> str | None:
    """The last output, if the others are earlier points of one plain chain. docs/onnx.md says what that is."""
    (main, *others), end = trace.readings.values(), max(ys, key=ys.__getitem__)
    if others or main.is_vector or len(main.features) > 1 or not main.features_last:
        return None
    chain = [ys[end]]
    while (place := _before_in_plain_chain(builder, chain[0])) is not None:
        chain.insert(0, place)
    kinds = [type(builder.nodes[place].stage) for place in chain]
    if kinds[0] is not stages.Input or kinds[1:2] == [stages.Select] or not all(node.plain for node in graph.needed()):
        return None
    # A slice is a branch, and a dense layer is one with the scaling after it.
    pairs = zip(chain, kinds, kinds[1:], strict=False)
    points = {at for at, *two in pairs if two[0] is not stages.Select and two != [stages.Dense, stages.Scale]}
    upstream = {name for node in graph.upstream(graph.named[end][0]) for name in node.outputs}

    def is_point(name: str) -> bool:
        stage, reads = builder.nodes[ys[name]]
        was_merged = isinstance(stage, stages.Scale) and name in upstream and reads[0] in points  # into a later one
        return ys[name] in points or ys[name] == ys[end] or was_merged

    return end if all(map(is_point, ys)) else None


def _before_in_plain_chain(builder: Builder, place: int) -> int | None:
    stage, reads = builder.nodes[place]
    match stage:
        case stages.Join(operation="add" | "multiply"):  # of a layer's two directions
            halves = [builder.nodes[read] for read in reads]
            if all(isinstance(half.stage, stages.Select) for half in halves) and halves[0].reads == halves[1].reads:
                return halves[0].reads[0]
        case stages.Recurrent(starts="") if stage.cells[0].kind == "lstm":
            return reads[0]
        case stages.Activation(function=function) if function not in ("silu", "square", "gelu_tanh"):
            return reads[0]
        case stages.Dense(groups=1) | stages.Softmax(groups=1) | stages.Step(index=-1) | stages.Final(part="h"):
            return reads[0]
        case stages.Embedding() | stages.Scale() | stages.Select() | stages.Reverse() | stages.Unflatten():
            return reads[0]
    return None


def _check_steps(trace: Trace, spec: Spec) -> None:
    """For a file that takes one step of a sequence."""
    main = next(iter(trace.readings.values()))
    if main.time is None and not main.is_vector and main.rows != 1:
        warn(
            "the file takes one step of a batch, but the model takes sequences, and would read those B rows as B "
            "steps. Put a time axis first, or use model.stream(B).step"
        )
    if trace.network.takes_one_step and (trace.layers.takes_state or main.time is None):
        for place in spec.looking_ahead:
            stage = spec.nodes[place].stage
            if stage.starts if isinstance(stage, stages.Recurrent) else not isinstance(stage, stages.Reverse):
                raise ModelError(
                    f"the file takes one step at a time, but over a sequence stage {spec.name(place)} would look ahead"
                )
