"""A model's config as a tree of layers, with every version's way of recording calls made one."""

from __future__ import annotations

import re
import reprlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from lstmext import limits
from lstmext.arrays import real_array
from lstmext.errors import ModelError
from lstmext.formats.common.entries import entry
from lstmext.formats.keras.files.weights import LayerWeights

MOST_DEPTH = 32  # This limits how deeply models and wrappers lie inside one another.
RECURRENT = ("LSTM", "GRU", "SimpleRNN", "RNN", "Bidirectional")
_WRAPPED = {"TimeDistributed": "layer", "RNN": "cell"}


class Ref(NamedTuple):
    """One result of one call of a layer."""

    layer: str
    call: int = 0
    position: int = 0


class SavedCall(NamedTuple):
    args: list[Any]
    options: dict[str, Any]


@dataclass(eq=False)
class Layer:
    kind: str  # This is its class, with the module unless it is one of Keras's own.
    config: dict[str, Any]
    calls: list[SavedCall] = field(default_factory=list)
    weights: LayerWeights = field(default_factory=LayerWeights)
    parts: dict[str, Layer] = field(default_factory=dict)  # These are its layers or cells, or what it wraps.
    inputs: Any = None  # A model has Refs here, in lists or dicts.
    outputs: Any = None

    @property
    def is_model(self) -> bool:
        return self.outputs is not None

    @property
    def wrapped(self) -> Layer:
        return next(iter(self.parts.values()))

    def part(self, ref: Ref) -> Layer:
        if ref.layer not in self.parts:
            raise ModelError(f"the file is damaged: it has no layer {ref.layer!r}")
        return self.parts[ref.layer]

    def walk(self) -> Iterator[Layer]:
        """Yield this layer, and all that it holds."""
        yield self
        for part in self.parts.values():
            yield from part.walk()


def release(version: str) -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d+", version)[:2])


def layer_of(saved: Any, depth: int = 0) -> Layer:
    """Read a layer's record. A subclass of Model gets no parts, whatever it is called, since it may do anything."""
    limits.check("the depth of nested layers", depth, MOST_DEPTH)
    config = entry(saved, "config", dict | list, {})
    config = {"layers": config} if isinstance(config, list) else config
    layer = Layer(_kind(saved), config, [_call(node) for node in entry(saved, "inbound_nodes", list, [])])
    is_sequential = layer.kind == "Sequential" and "layers" in config
    is_functional = layer.kind in ("Functional", "Model") and "output_layers" in config
    if is_sequential or is_functional or layer.kind == "StackedRNNCells":
        inside = entry(config, "cells" if layer.kind == "StackedRNNCells" else "layers", list)
    else:
        inside = [config[key]] if (key := _WRAPPED.get(layer.kind)) in config else []
    limits.check("the number of layers", len(inside), limits.MOST_ENTRIES)
    for number, each in enumerate(inside):
        part = layer_of(each, depth + 1)
        name = entry(each, "name", str, "") or entry(part.config, "name", str, "")
        layer.parts[name if name and name not in layer.parts else f"#{number}"] = part
    if is_sequential:
        built_for = config.get("build_input_shape") or entry(saved, "build_config", dict, {}).get("input_shape")
        _connect_in_order(layer, built_for)
    elif is_functional:
        layer.inputs, layer.outputs = (
            decoded(entry(config, f"{end}_layers", list | dict)) for end in ("input", "output")
        )
        _count_calls_from_zero(layer)
    return layer


def _kind(saved: dict[str, Any]) -> str:
    """A legacy .h5 has no modules, but puts a registered class's package in its name."""
    module = entry(saved, "module", str, "__main__" if "module" in saved else "keras") or "__main__"
    name, registered = entry(saved, "class_name", str), entry(saved, "registered_name", str, "")
    is_built_in = module.split(".")[0] in ("keras", "tf_keras") and ">" not in registered
    if registered and module == "keras.layers":  # The classes there are public, and so are never registered.
        is_built_in = False
    return name if is_built_in else f"{module}.{name}"


def unwrapped(layer: Layer) -> Layer:
    """Return the forward layer of a Bidirectional, and any other layer as it is."""
    return layer_of(layer.config["layer"]) if layer.kind == "Bidirectional" and "layer" in layer.config else layer


def input_shape(layer: Layer) -> list[int | None] | None:
    """Return the shape that the layer, or the first one inside it, was told to expect."""
    shapes = (part.config.get("batch_shape") or part.config.get("batch_input_shape") for part in _firsts(layer))
    shape = decoded(next(filter(None, shapes), None))
    if shape and not (
        isinstance(shape, list) and all(size is None or (type(size) is int and size > 0) for size in shape)
    ):
        raise ModelError(f"the file is damaged: an input has the shape {reprlib.repr(shape)}")
    return shape or None


def _firsts(layer: Layer) -> list[Layer]:
    return [layer, *(_firsts(layer.wrapped) if layer.is_model else [])]


def _connect_in_order(model: Layer, built_for: Any) -> None:
    if not model.parts or model.wrapped.kind != "InputLayer":
        shape = (input_shape(model.wrapped) if model.parts else None) or built_for
        model.parts = {
            f"{next(iter(model.parts), '')}_input": Layer("InputLayer", {"batch_shape": shape})
        } | model.parts
    refs = [Ref(name) for name in model.parts]
    for source, layer in zip(refs, list(model.parts.values())[1:], strict=False):
        layer.calls = [SavedCall([source], {})]
    model.inputs, model.outputs = refs[0], refs[-1]


def _count_calls_from_zero(model: Layer) -> None:
    """Keras may count the making of a nested model as its first call, and Keras 3 does so in the outputs alone."""
    calls = [call for layer in model.parts.values() for call in layer.calls]
    nested = {name: layer for name, layer in model.parts.items() if layer.is_model}
    if any("batch_shape" in layer.config for layer in model.parts.values()):
        inside, at_the_end = {}, {name: int(layer.kind != "Sequential") for name, layer in nested.items()}
    else:  # Every call that is saved is used.
        first_used = {ref.layer for ref in refs_in([calls, model.outputs]) if ref.call == 0}
        inside = at_the_end = {name: int(name not in first_used) for name in nested}
    model.outputs = substituted(model.outputs, lambda ref: ref._replace(call=ref.call - at_the_end.get(ref.layer, 0)))
    for layer in model.parts.values():
        layer.calls = substituted(layer.calls, lambda ref: ref._replace(call=ref.call - inside.get(ref.layer, 0)))


def _call(node: Any) -> SavedCall:
    if isinstance(node, dict) and "args" in node:
        args, options = entry(node, "args", list), entry(node, "kwargs", dict)
        return SavedCall(list(map(decoded, args)), {key: decoded(value) for key, value in options.items()})
    first = node  # Keras 2 writes [layer, call, position, options] for each tensor of the first argument.
    while not _is_ref(first):
        if not isinstance(first, list | dict):
            raise ModelError(f"the file is damaged: a layer is called on {first!r}, which is no tensor")
        if not first:
            return SavedCall([decoded(node)], {})
        first = next(iter(first.values() if isinstance(first, dict) else first))
    options = entry({"options": first[3]}, "options", dict) if first[3:] else {}
    return SavedCall([decoded(node)], {key: decoded(value) for key, value in options.items()})


def _is_ref(part: Any) -> bool:
    match part:
        case ["_CONSTANT_VALUE", int(), _, *_] | [str(), int(), int(), *_]:
            return True
    return False


def decoded(part: Any) -> Any:
    """Return a copy with Refs, slices and arrays in place of their spellings in JSON."""
    match part:
        case list() if _is_ref(part):
            return decoded(part[2]) if part[0] == "_CONSTANT_VALUE" else Ref(*part[:3])
        case list():
            return [decoded(item) for item in part]
        case {"class_name": "__keras_tensor__", "config": {"keras_history": inner}}:
            return decoded(inner)
        case {"class_name": "__tuple__" | "TensorShape"}:
            return decoded(entry(part["config"], "value") if "config" in part else entry(part, "items"))
        case {"class_name": "__numpy__" | "__tensor__", "config": {"value": values}}:
            return real_array("a constant", values, ModelError)
        case {"class_name": "__slice__", "config": inner}:
            return decoded(inner)
        case {"class_name": "__ellipsis__"}:
            return ...
        case {"start": start, "stop": stop, "step": step} if len(part) == 3:
            return slice(decoded(start), decoded(stop), decoded(step))
        case dict():
            return {key: decoded(value) for key, value in part.items()}
    return part


def leaves(part: Any) -> list[Any]:
    """Flatten nested lists and dicts in Keras's order, which takes a dict by its sorted keys."""
    if isinstance(part, dict):
        part = [part[key] for key in sorted(part)]
    if isinstance(part, slice):
        part = [part.start, part.stop, part.step]
    return [leaf for item in part for leaf in leaves(item)] if isinstance(part, list | SavedCall) else [part]


def refs_in(part: Any) -> list[Ref]:
    return [leaf for leaf in leaves(part) if isinstance(leaf, Ref)]


def substituted(part: Any, replacement: Callable[[Any], Any], kind: type = Ref) -> Any:
    """Return a copy in which each leaf of this kind is replaced."""
    again = partial(substituted, replacement=replacement, kind=kind)
    if isinstance(part, kind):
        return replacement(part)
    if isinstance(part, dict):
        return {key: again(value) for key, value in part.items()}
    if isinstance(part, SavedCall):
        return SavedCall(*map(again, part))
    if isinstance(part, slice):
        return slice(*map(again, (part.start, part.stop, part.step)))
    return list(map(again, part)) if isinstance(part, list) else part
