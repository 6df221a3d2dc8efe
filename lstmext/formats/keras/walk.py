"""Runs a model's calls on tensors, through nested models, so that its stages are made."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from typing import Any

import numpy as np

from lstmext import limits
from lstmext.errors import ModelError, listed, located
from lstmext.formats.keras import layers, masks, operations
from lstmext.formats.keras.arguments import operand
from lstmext.formats.keras.calls import Context, LayerCall
from lstmext.formats.keras.files.config import RECURRENT, Layer, Ref, SavedCall, leaves, refs_in, release, substituted
from lstmext.formats.keras.layers import attention
from lstmext.formats.keras.layers.settings import Settings, Unsupported, unsupported
from lstmext.formats.keras.masks import Doubt, KerasTensor
from lstmext.formats.keras.stripped_masks import stripped_masks
from lstmext.formats.trace import time_axis
from lstmext.formats.trace.network import places_in
from lstmext.formats.trace.numerics import unique
from lstmext.formats.trace.ops.elementwise import is_tokens
from lstmext.formats.trace.sizes import Axis
from lstmext.formats.trace.tensors import Tensor, distinct

UNREADABLE = "unreadable"  # This begins the problem of a layer whose settings or weights are damaged.
Values = dict[Ref, KerasTensor]


class Walker:
    """Reads each layer once, however often it is called, so that the calls share its arrays."""

    def __init__(self, version: str) -> None:
        self.version = version
        self._read: dict[int, layers.Runnable] = {}

    def runnable(self, layer: Layer) -> layers.Runnable:
        if (key := id(layer.weights or layer)) not in self._read:
            self._read[key] = layers.read(layer, self.version)
        return self._read[key]

    def width(self, layer: Layer) -> int | None:
        """Return how many features a layer takes, going by the first weights in it."""
        if _is_container(layer):
            return next(filter(None, map(self.width, layer.parts.values())), None)
        return self.runnable(layer).width if layer.weights else None

    def problems(self, layer: Layer) -> Iterator[str]:
        """Yield each kind of thing in the layer that can't be run, wherever it is called."""
        try:
            if _is_container(layer):
                for part in layer.parts.values():
                    yield from self.problems(part)
            elif operations.is_operation(layer, self.version):
                operations.function_of(layer)
            elif layer.kind != "InputLayer":
                self.runnable(layer)
        except ModelError as error:
            yield error.what if isinstance(error, Unsupported) else f"{UNREADABLE} {layer.kind}"

    def evaluate(self, context: Context, model: Layer, values: Values, wanted: list[Ref]) -> list[KerasTensor]:
        """Make the calls that lead to `wanted`, in the file's order as far as it allows, and add them to `values`."""

        def value_of(ref: Ref) -> KerasTensor:
            if ref not in values:
                raise ModelError(f"the file is damaged: the layer {ref.layer!r} has no output {ref.position}")
            return values[ref]

        def as_read(reader: tuple[str, int], ref: Ref) -> KerasTensor:
            x = value_of(ref)
            return x._replace(mask=x.mask and stripped.get((reader, ref), x.mask))

        done, needed, waiting = {ref[:2] for ref in values}, {}, list(wanted)
        while waiting:
            if (key := (ref := waiting.pop())[:2]) not in done and key not in needed:
                if model.part(ref).kind == "InputLayer":
                    raise ModelError(f"the input {ref.layer!r} is not given")
                if not 0 <= ref.call < len(model.part(ref).calls):
                    raise ModelError(f"the file is damaged: the layer {ref.layer!r} has no call {ref.call}")
                needed[key] = refs_in(model.part(ref).calls[ref.call])
                waiting += needed[key]
        stripped = stripped_masks(model, needed) if release(self.version) >= (3, 8) else {}
        places, opened = {name: place for place, name in enumerate(model.parts)}, set()
        stack = sorted(needed, key=lambda key: (places[key[0]], key[1]), reverse=True)
        while stack:
            name, number = key = stack[-1]
            if key in done:
                stack.pop()
            elif missing := [ref[:2] for ref in needed[key] if ref[:2] not in done]:
                if key in opened:
                    raise ModelError(f"the layer {name!r} is part of a loop")
                opened.add(key)
                stack += reversed(missing)
            else:
                layer = model.parts[name]
                with located(f"the layer {name!r} ({layer.kind})"):
                    results = self.call(context, layer, substituted(layer.calls[number], partial(as_read, key)))
                values |= {Ref(name, number, position): y for position, y in enumerate(results)}
                done.add(key)
        return list(map(value_of, wanted))

    def call(self, context: Context, layer: Layer, saved: SavedCall) -> list[KerasTensor]:
        if operations.is_operation(layer, self.version):
            _count_call(context)
            given = [x for x in leaves(saved) if isinstance(x, KerasTensor)]
            return [_tidied(y, given) for y in operations.apply(context, layer, saved)]
        if layer.kind in attention.MASKS:
            return self.forward(layer, _attention_call(context, layer, saved))
        inputs, given_masks = ([_keras_tensor(each) for each in part] for part in _arguments(layer, saved))
        xs, given_tensors = [x for x in inputs if x], [mask and mask.tensor for mask in given_masks]
        if not xs:
            raise ModelError("it is called with no input")
        if layer.is_model:  # A model takes a mask for each input.
            xs = [x._replace(mask=mask or x.mask) for x, mask in zip_longest(xs, given_tensors[: len(xs)])]
        return self.forward(layer, LayerCall(context, xs, None if layer.is_model else given_tensors[0]))

    def forward(self, layer: Layer, call: LayerCall) -> list[KerasTensor]:
        _count_call(call.context)
        if layer.kind == "TimeDistributed":
            return [self._at_each_step(layer, call)]
        if not layer.is_model:
            return [_tidied(y, call.inputs) for y in self.runnable(layer).forward(call)]
        if len(sources := refs_in(layer.inputs)) != len(call.inputs):
            raise ModelError(f"it takes {len(sources)} inputs, but is given {len(call.inputs)}")
        return self.evaluate(call.context, layer, dict(zip(sources, call.inputs, strict=True)), refs_in(layer.outputs))

    def _at_each_step(self, layer: Layer, call: LayerCall) -> KerasTensor:
        """Run TimeDistributed's layer with time folded into the batch axis."""
        (settings := Settings(layer, self.version)).get("layer")
        settings.finish()
        if inside := [part.kind for part in layer.wrapped.walk() if part.kind in (*RECURRENT, "Masking")]:
            raise unsupported(f"TimeDistributed({inside[0]})")
        if (x := call.x).ndim < 3 and not x.time:  # This is so after `last` in a select.
            return self.forward(layer.wrapped, call)[0]
        x = x if x.is_time(0) and x.labels(1) == [Axis.BATCH] else time_axis.with_time(x, 1)
        if isinstance(call.mask, Tensor) and call.mask.ndim != 2:
            raise ModelError("a mask inside each step is not supported")
        if len(x.spans[0]) > 1 or x.values.shape[0] > 1:
            raise ModelError("a sequence inside each step of another is not supported")
        doubt = call.mask and Doubt("Keras hands the layer inside TimeDistributed the mask of its step")
        step = replace(x, values=x.values[0], spans=(x.spans[0] + x.spans[1], *x.spans[2:]))
        (y, mask, _), *others = self.forward(layer.wrapped, LayerCall(call.context, [KerasTensor(step, doubt)]))
        if others or isinstance(mask, Tensor) or y.spans[:1] != step.spans[:1]:
            raise unsupported("TimeDistributed of a layer that makes a mask, or several outputs,")
        y = replace(y, values=y.values[None], spans=(*x.spans[:2], *y.spans[1:]))
        return KerasTensor(y, masks.after_a_loop(call.mask_passed(self.version), self.version))


def _tidied(result: KerasTensor, inputs: list[KerasTensor]) -> KerasTensor:
    """Settle a layer's result at once, since Keras's shapes, unlike an exporter's, leave nothing to guess."""
    y, is_state = result.tensor, result.is_state
    if 0 in y.shape:
        raise ModelError("it leaves an empty tensor")
    if all(x.is_state for x in inputs) and inputs and y.is_data:  # A state that is only moved about is still one.
        is_state = np.array_equal(unique(y.values), unique(np.hstack([x.tensor.values.ravel() for x in inputs])))
    return KerasTensor(_settled(y), _settled(result.mask) if isinstance(result.mask, Tensor) else result.mask, is_state)


def _settled(x: Tensor) -> Tensor:
    """Keras computes truth values in floats, and a single step without a time axis is a vector."""
    if not x.is_data:
        return x
    if not (x.time or is_tokens(x) or all(map(x.network.is_vector, places_in(distinct(x.values))))):
        x = replace(x, values=x.network.settled(x.values, None))
    return replace(x, is_integer=False)


def _is_container(layer: Layer) -> bool:
    return layer.is_model or (layer.kind == "TimeDistributed" and bool(layer.parts))


def _count_call(context: Context) -> None:
    """Shared models inside one another can double the calls at each level."""
    context.calls += 1
    limits.check("the number of calls of layers", context.calls, limits.MOST_ENTRIES)


def _arguments(layer: Layer, call: SavedCall) -> tuple[list[Any], list[Any]]:
    """Return a call's inputs, followed by any initial states, and its masks. Either list may hold None."""
    order = ["inputs", *["initial_state"] * (layer.kind in RECURRENT), *["training"] * layer.is_model, "mask"]
    options = dict(zip(order, call.args, strict=False)) | call.options
    inputs, states = leaves(options.pop("inputs", options.pop("sequences", None))), options.pop("initial_state", None)
    given_masks = leaves(options.pop("mask", None))
    _check_unset(options, call, order)
    return inputs + (leaves(states) if len(inputs) == 1 else []), given_masks or [None]


def _attention_call(context: Context, layer: Layer, call: SavedCall) -> LayerCall:
    names = ["query", "value", "key"] if layer.kind == "MultiHeadAttention" else ["inputs"]
    order = names + ["mask"] * (names == ["inputs"])
    options = dict(zip(order, call.args, strict=False)) | call.options
    inputs = list(map(_keras_tensor, leaves([options.pop(name, None) for name in names])))
    own = {name: list(map(_keras_tensor, leaves(options.pop(name, None)))) for name in attention.MASKS[layer.kind]}
    own |= {name: options.pop(name, None) for name in attention.FLAGS}
    _check_unset(options, call, order)
    return LayerCall(context, [x for x in inputs if x], options=own)


def _check_unset(options: dict[str, Any], call: SavedCall, order: list[str]) -> None:
    if unknown := [
        key for key, value in options.items() if any(each is not None and each is not False for each in leaves(value))
    ]:
        raise ModelError(f"it is called with {listed(unknown)}, which is not supported")
    if len(call.args) > len(order):
        raise ModelError(f"it is called with {len(call.args)} arguments, which is not supported")


def _keras_tensor(value: Any) -> KerasTensor | None:
    if isinstance(value, int | float):  # Keras 2 writes a constant as lists, in which no tensor's shape survives.
        raise ModelError("it is called with a constant, which is not supported")
    return value if value is None or isinstance(value, KerasTensor) else KerasTensor(operand(value))
