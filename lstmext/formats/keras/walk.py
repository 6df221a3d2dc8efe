"""Runs a model's calls on tensors, through nested models, so that its stages are made."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from lstmext import limits
from lstmext.errors import ModelError, listed, located
from lstmext.formats.keras import arithmetic, layers, masks, operations, shaping
from lstmext.formats.keras.files.config import RECURRENT, Call, Layer, Ref, leaves, refs_in, substituted
from lstmext.formats.keras.layers.settings import Reading, Unsupported, Use, unsupported
from lstmext.formats.keras.tensors import Network, Tensor, with_time
from lstmext.ir.stages import Repeat

Values = dict[Ref, Tensor]


class Tracer:
    """Reads each layer once, however often it is called, so that the calls share its arrays."""

    def __init__(self, version: str) -> None:
        self.version = version
        self._read: dict[int, layers.Runnable] = {}

    def runnable(self, layer: Layer) -> layers.Runnable:
        if (key := id(layer.weights or layer)) not in self._read:
            self._read[key] = layers.read(layer, self.version)
        return self._read[key]

    def width(self, layer: Layer) -> int | None:
        """Of the features that it takes, going by the first weights in it."""
        if _is_container(layer):
            return next(filter(None, map(self.width, layer.parts.values())), None)
        return self.runnable(layer).width if layer.weights else None

    def problems(self, layer: Layer) -> Iterator[str]:
        """Each kind of thing in the layer that can't be run, wherever it is called."""
        try:
            if _is_container(layer):
                for part in layer.parts.values():
                    yield from self.problems(part)
            elif operations.is_operation(layer, self.version):
                operations.function_of(layer)
            elif layer.kind != "InputLayer":
                self.runnable(layer)
        except ModelError as error:
            yield error.what if isinstance(error, Unsupported) else f"unreadable {layer.kind}"

    def evaluate(self, network: Network, model: Layer, values: Values, wanted: list[Ref]) -> list[Tensor]:
        """Makes the calls that lead to `wanted`, in the file's order as far as it allows. `values` is added to."""
        done, needed, waiting = {ref[:2] for ref in values}, {}, list(wanted)
        while waiting:
            if (key := waiting.pop()[:2]) not in done and key not in needed:
                if model.parts[key[0]].kind == "InputLayer":
                    raise ModelError(f"the input {key[0]!r} is not given")
                needed[key] = refs_in(model.parts[key[0]].calls[key[1]])
                waiting += needed[key]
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
                    results = self.call(network, layer, substituted(layer.calls[number], values.__getitem__))
                values |= {Ref(name, number, position): y for position, y in enumerate(results)}
                done.add(key)
        return [values[ref] for ref in wanted]

    def call(self, network: Network, layer: Layer, call: Call) -> list[Tensor]:
        if operations.is_operation(layer, self.version):
            _count_call(network)
            return operations.apply(layer, call)
        inputs, given_masks = ([_tensor(network, each) for each in part] for part in arguments(layer, call))
        xs = [x for x in inputs if x]
        if layer.is_model:  # which takes a mask for each input
            xs = [replace(x, mask=mask or x.mask) for x, mask in zip(xs, given_masks + [None] * len(xs), strict=False)]
        return self.use(layer, Use(xs, None if layer.is_model else given_masks[0]))

    def use(self, layer: Layer, use: Use) -> list[Tensor]:
        _count_call(network := use.inputs[0].network)
        if layer.kind == "TimeDistributed":
            return [self._at_each_step(layer, use)]
        if not layer.is_model:
            return self.runnable(layer).apply(use)
        if len(sources := refs_in(layer.inputs)) != len(use.inputs):
            raise ModelError(f"it takes {len(sources)} inputs, but is given {len(use.inputs)}")
        return self.evaluate(network, layer, dict(zip(sources, use.inputs, strict=True)), refs_in(layer.outputs))

    def _at_each_step(self, layer: Layer, use: Use) -> Tensor:
        (reading := Reading(layer, self.version)).get("layer")
        reading.finish()
        if inside := [part.kind for part in layer.wrapped.walk() if part.kind in (*RECURRENT, "Masking")]:
            raise unsupported(f"TimeDistributed({inside[0]})")
        if use.x.rank < 3 and use.x.time is None:  # as after `last` in a select
            return self.use(layer.wrapped, use)[0]
        x = use.x if {use.x.batch, use.x.time} == {0, 1} else with_time(use.x, use.x.axis(1))
        if isinstance(use.mask, Tensor) and use.mask.rank != 2:
            raise ModelError("a mask inside each step is not supported")
        doubt = use.mask and "Keras hands the layer inside TimeDistributed the mask of its step"
        step = Tensor(x.network, x.node, x.index[0], mask=doubt)
        y, *others = self.use(layer.wrapped, Use([step]))
        if others or isinstance(y.mask, Tensor) or y.time is not None or y.batch:
            raise unsupported("TimeDistributed of a layer that makes a mask, or several outputs,")
        node = y.node if y.is_inside_a_step else x.network.add(Repeat(), y.node, x.node)
        mask = masks.after_a_loop(use.mask_passed(self.version), self.version)
        return Tensor(x.network, node, shaping.expanded(y, 1).index, x.batch, x.time, mask)


def _is_container(layer: Layer) -> bool:
    return layer.is_model or (layer.kind == "TimeDistributed" and bool(layer.parts))


def _count_call(network: Network) -> None:
    """Shared models inside one another can double the calls at each level."""
    network.calls += 1
    limits.check("the number of calls of layers", network.calls, limits.MOST_ENTRIES)


def arguments(layer: Layer, call: Call) -> tuple[list[Any], list[Any]]:
    """A call's inputs, followed by any initial states, and its masks. Either may have Nones."""
    order = ["inputs", *["initial_state"] * (layer.kind in RECURRENT), *["training"] * layer.is_model, "mask"]
    options = dict(zip(order, call.args, strict=False)) | call.options
    inputs, states = leaves(options.pop("inputs", options.pop("sequences", None))), options.pop("initial_state", None)
    given_masks = leaves(options.pop("mask", None))
    if unknown := [
        key for key, value in options.items() if any(each is not None and each is not False for each in leaves(value))
    ]:
        raise ModelError(f"it is called with {listed(unknown)}, which is not supported")
    if len(call.args) > len(order):
        raise ModelError(f"it is called with {len(call.args)} arguments, which is not supported")
    return inputs + (leaves(states) if len(inputs) == 1 else []), given_masks or [None]


def _tensor(network: Network, value: Any) -> Tensor | None:
    if isinstance(value, int | float):  # Keras 2 writes a constant as lists, in which no tensor's shape survives
        raise ModelError("it is called with a constant, which is not supported")
    return value if value is None or isinstance(value, Tensor) else arithmetic.constant(network, value)
