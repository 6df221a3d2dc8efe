"""Traces a whole model: gives it inputs in the layout that suits it, and makes a spec of its outputs."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from lstmext import limits
from lstmext.errors import ModelError, located, warn
from lstmext.formats.keras import masks
from lstmext.formats.keras.calls import Context, Retrace
from lstmext.formats.keras.files.config import Layer, Ref, input_shape, refs_in
from lstmext.formats.keras.masks import KerasTensor
from lstmext.formats.keras.walk import Walker
from lstmext.formats.trace import pairs, time_axis
from lstmext.formats.trace.layouts import InputAxes, InputLayout, search
from lstmext.formats.trace.network import Dialect, Network, places_in
from lstmext.formats.trace.sizes import Axis
from lstmext.formats.trace.tensors import Tensor
from lstmext.ir.spec import Output, Spec
from lstmext.ir.stages import Embedding, Recurrent

Body = Callable[[Context, list[KerasTensor]], dict[str, KerasTensor]]  # It gives the outputs by name.


class ModelInput(NamedTuple):
    shape: list[int | None]  # It includes the batch.
    is_boolean: bool = False


def read_model(model: Layer, walker: Walker) -> Spec:
    inputs, outputs = _named(model.inputs), _named(model.outputs)

    def body(context: Context, xs: list[KerasTensor]) -> dict[str, KerasTensor]:
        ys = walker.evaluate(context, model, dict(zip(inputs, xs, strict=True)), list(outputs))
        results = list(zip(outputs, ys, strict=True))
        if results and all(y.is_state and ref.position for ref, y in results):  # The last layer's h comes first, as y.
            results.insert(0, min(reversed(results), key=lambda result: result[0].position))
        return {outputs[ref]: y for ref, y in results}

    return spec_of({name: _input(model, ref, name, walker) for ref, name in inputs.items()}, body)


def _named(ends: object) -> dict[Ref, str]:
    """Give each of a model's inputs or outputs a name of its own, in the file's order."""
    found: dict[Ref, str] = {}
    for key, part in ends.items() if isinstance(ends, dict) else [(None, ends)]:
        for ref in refs_in(part):
            name = key or ref.layer
            found.setdefault(ref, f"{name}:{len(found)}" if name in found.values() else name)
    return found


def _input(model: Layer, ref: Ref, name: str, walker: Walker) -> ModelInput:
    source = model.part(ref)
    shape = input_shape(source)
    if model.kind == "Sequential" and (not shape or (len(shape) == 3 and shape[1:] == [None, None])):
        shape = sequence_for([layer for layer in model.parts.values() if layer is not source], walker)
    if not shape:
        raise ModelError(f"the input {name!r} has no shape")
    return ModelInput(shape, source.config.get("dtype") == "bool")


def sequence_for(chain: list[Layer], walker: Walker) -> list[int | None]:
    """Return the shape that the first weights in these layers take, with any number of steps."""
    first = next((part for layer in chain for part in layer.walk() if part.weights and not part.parts), None)
    if first and first.kind == "Embedding":
        return [None, None]
    return [None, None, next(filter(None, map(walker.width, chain)), 1)]


def spec_of(inputs: Mapping[str, ModelInput], body: Body) -> Spec:
    """Time is an input's second axis, unless the cells and windows that read it all run along its last or its first."""
    limits.check("the number of inputs", len(inputs), 4 * limits.MOST_PORTS)  # Some of them may be states.
    best = _best(inputs, body, Dialect(is_exported=False))
    if isinstance(best.result, ModelError) and best.context.network.pairs_steps:
        flat = _best(inputs, body, Dialect(is_exported=False, flattens_pairs=True))
        best = best if isinstance(flat.result, ModelError) else flat
    if isinstance(best.result, ModelError):
        raise best.result
    if not any(one.channels_first for one in best.result.inputs):
        for name in best.context.transposed:
            warn(f"the file's output {name!r} is transposed, but here it has x's layout, with the features last")
    return best.result


def _best(inputs: Mapping[str, ModelInput], body: Body, dialect: Dialect) -> _Attempt:
    attempt = partial(_Attempt, inputs, body, dialect)
    usual = attempt({})
    return search(attempt, usual, _other_layouts(inputs, usual))


def _other_layouts(inputs: Mapping[str, ModelInput], usual: _Attempt) -> Iterator[InputLayout]:
    if shapes := {name: tuple(one.shape) for name, one in inputs.items() if len(one.shape) == 3}:
        yield {
            name: InputAxes(shapes[name], time=2, batch=0) for name in usual.context.crossed & shapes.keys() or shapes
        }
        yield {name: InputAxes(shape, time=0, batch=1) for name, shape in shapes.items()}
    for name, (shape, _) in inputs.items():
        if len(shape) > 3 and (usual.context.has_images or isinstance(usual.result, ModelError) or None in shape[2:]):
            yield from ({name: InputAxes(tuple(shape), time, batch=0)} for time in range(2, len(shape)))


class _Attempt:
    """A trace in which some inputs have an unusual layout."""

    def __init__(self, inputs: Mapping[str, ModelInput], body: Body, dialect: Dialect, unusual: InputLayout) -> None:
        self._dialect = dialect
        self.result: Spec | ModelError
        try:
            self.result = self._trace(inputs, body, unusual)
        except ModelError as error:
            self.result, error.args = error, (self.context.network.in_words(str(error)),)
        fits = isinstance(self.result, Spec) and unusual.keys() <= self.context.followed - self.context.crossed
        is_doubtful = self.context.crossed or (self.context.has_images and self.context.network.unflattened)
        self.is_certain = fits and bool(unusual or not is_doubtful)
        self.score = (fits, self.is_certain)

    def _trace(self, inputs: Mapping[str, ModelInput], body: Body, unusual: InputLayout) -> Spec:
        tokens, data = set[str](), set[str]()
        while True:  # Each round that ends early has added an input to one of those sets.
            layout = {name: unusual.get(name) or _usual_axes(one.shape) for name, one in inputs.items()}
            rows = next((axes.rows for axes in layout.values() if axes.rows), None)
            self.context = context = Context(Network(None, self._dialect), rows, tokens, data)
            xs = {name: _tensor(context, name, axes) for name, axes in layout.items()}
            given = [KerasTensor(masks.truth(x) if inputs[name].is_boolean else x) for name, x in xs.items()]
            with suppress(Retrace), np.errstate(all="ignore"):
                return _finished(context, xs, body(context, given), not any(axes.batch for axes in layout.values()))


def _usual_axes(shape: list[int | None]) -> InputAxes:
    is_sequence = len(shape) > 2 or shape[1:] == [None]
    return InputAxes(tuple(shape), 1 if is_sequence else None, 0, is_vector=not is_sequence)


def _tensor(context: Context, name: str, axes: InputAxes) -> Tensor:
    if name in context.tokens:
        axes = axes._replace(tokens=True, is_vector=False, time=1 if len(axes.shape) == 2 else axes.time)
    with located(f"the input {name!r}"):
        if not all(axes.features):
            raise ModelError(f"its shape is {axes.shape}, but only the rows and the steps may vary in number")
        return axes.tensor(context.network, name)


def _finished(context: Context, xs: dict[str, Tensor], ys: dict[str, KerasTensor], batch_first: bool) -> Spec:
    """What return_state gives is left to h and c, unless the model has no other output."""
    network, states = context.network, [name for name, y in ys.items() if y.is_state]
    outputs = []
    for name in [name for name in ys if name not in states] or states[:1]:
        with located(f"the output {name!r}"):
            outputs.append(Output(name, _output(ys[name].tensor)))
        if (y := ys[name].tensor).time and math.prod(y.values.shape[: y.time_axis or 0]) > 1:
            context.transposed.append(name)
    beside = network.builder.ancestors([*(ys[name].tensor.node() for name in states), *context.measured])
    layers = [place for place in beside if isinstance(network.stage(place), Recurrent | Embedding)]
    needed = network.builder.ancestors([*(output.node for output in outputs), *layers])
    if used := context.states & context.inputs_among(needed):
        context.data |= used
        raise Retrace
    given = [places_in(x.values)[0] for name, x in xs.items() if name not in context.states]
    spec = network.builder.spec(given, outputs, batch_first, also=layers)
    if not spec.layers:
        raise ModelError("there is no LSTM layer, nor a GRU or plain RNN")
    return replace(spec, length_rule="only") if network.needs_own_length else spec


def _output(y: Tensor) -> int:
    """Return a node that gives y in Keras's shape, as far as a sequence or a vector can have that."""
    batch = next((axis for axis in range(y.ndim) if Axis.BATCH in y.labels(axis)), None)
    if batch is None or len(y.spans[batch]) > 1:
        raise ModelError("it mixes steps or rows with features")
    if y.ndim == 2 and y.time and not y.time.open:
        y = time_axis.flattened(y)
    elif y.ndim > 2 and not (y.time or pairs.is_paired(y)):
        y = time_axis.with_time(y, int(batch == 0))
    return time_axis.output_node(y)
