"""A model's config as a tree of layers, with every version's way of recording calls made one."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from lstmext import limits
from lstmext.errors import ModelError
from lstmext.formats.keras.files.weights import LayerWeights

MOST_DEPTH = 32  # of models and wrappers inside one another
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
    kind: str  # its class, in full unless it is one of Keras's own
    config: dict[str, Any]
    calls: list[SavedCall] = field(default_factory=list)
    weights: LayerWeights = field(default_factory=LayerWeights)
    parts: dict[str, Layer] = field(default_factory=dict)  # a model's layers, stacked cells, or what a wrapper wraps
    inputs: Any = None  # of a model: Refs, in lists or dicts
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
        """Itself, and all that it holds."""
        yield self
        for part in self.parts.values():
            yield from part.walk()


def release(version: str) -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d+", version)[:2])


def layer_of(entry: dict[str, Any], depth: int = 0) -> Layer:
    """A subclass of Model has no parts, whatever it is called, since its `call` may do anything."""
    limits.check("the depth of nested layers", depth, MOST_DEPTH)
    config = {"layers": entry["config"]} if isinstance(entry.get("config"), list) else entry.get("config", {})
    layer = Layer(_kind(entry), config, [_call(node) for node in entry.get("inbound_nodes", [])])
    is_sequential = layer.kind == "Sequential" and "layers" in config
    is_functional = layer.kind in ("Functional", "Model") and "output_layers" in config
    if is_sequential or is_functional or layer.kind == "StackedRNNCells":
        entries = config["cells" if layer.kind == "StackedRNNCells" else "layers"]
    else:
        entries = [config[key]] if (key := _WRAPPED.get(layer.kind)) in config else []
    limits.check("the number of layers", len(entries), limits.MOST_ENTRIES)
    for number, each in enumerate(entries):
        part = layer_of(each, depth + 1)
        name = each.get("name") or part.config.get("name")
        layer.parts[name if name and name not in layer.parts else f"#{number}"] = part
    if is_sequential:
        _connect_in_order(layer, config.get("build_input_shape") or entry.get("build_config", {}).get("input_shape"))
    elif is_functional:
        layer.inputs, layer.outputs = decoded(config["input_layers"]), decoded(config["output_layers"])
        _count_calls_from_zero(layer)
    return layer


def _kind(entry: dict[str, Any]) -> str:
    """A legacy .h5 has no modules, but puts a registered class's package in its name."""
    module, registered = entry.get("module", "keras") or "__main__", entry.get("registered_name") or ""
    is_built_in = module.split(".")[0] in ("keras", "tf_keras") and ">" not in registered
    if registered and module == "keras.layers":  # whose classes are public, and so never registered
        is_built_in = False
    return str(entry["class_name"]) if is_built_in else f"{module}.{entry['class_name']}"


def input_shape(layer: Layer) -> list[int | None] | None:
    """What the layer, or the first one inside it, was told to expect."""
    shapes = (part.config.get("batch_shape") or part.config.get("batch_input_shape") for part in _firsts(layer))
    return next((decoded(shape) for shape in shapes if shape), None)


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
    else:  # every call that is saved is used
        first_used = {ref.layer for ref in refs_in([calls, model.outputs]) if ref.call == 0}
        inside = at_the_end = {name: int(name not in first_used) for name in nested}
    model.outputs = substituted(model.outputs, lambda ref: ref._replace(call=ref.call - at_the_end.get(ref.layer, 0)))
    for layer in model.parts.values():
        layer.calls = substituted(layer.calls, lambda ref: ref._replace(call=ref.call - inside.get(ref.layer, 0)))


def _call(node: Any) -> SavedCall:
    if isinstance(node, dict) and "args" in node:
        return SavedCall(decoded(node["args"]), decoded(node["kwargs"]))
    entry = node  # Keras 2: [layer, call, position, options] for each tensor of the first argument
    while entry and not _is_ref(entry):
        if not isinstance(entry, list | dict):
            raise ModelError(f"the file is damaged: a layer is called on {entry!r}, which is no tensor")
        entry = next(iter(entry.values() if isinstance(entry, dict) else entry))
    return SavedCall([decoded(node)], decoded(entry[3]) if len(entry) > 3 else {})


def _is_ref(part: Any) -> bool:
    return isinstance(part, list) and len(part) >= 3 and isinstance(part[0], str) and isinstance(part[1], int)


def decoded(part: Any) -> Any:
    """With Refs, slices and arrays in place of their spellings in JSON."""
    if _is_ref(part):
        return decoded(part[2]) if part[0] == "_CONSTANT_VALUE" else Ref(*part[:3])
    if isinstance(part, list):
        return [decoded(item) for item in part]
    if not isinstance(part, dict):
        return part
    match part.get("class_name"):
        case "__keras_tensor__":
            return decoded(part["config"]["keras_history"])
        case "__tuple__" | "TensorShape":
            return decoded(part["config"]["value"] if "config" in part else part["items"])
        case "__numpy__" | "__tensor__":
            return np.array(part["config"]["value"])
        case "__slice__":
            return decoded(part["config"])
        case "__ellipsis__":
            return ...
    values = {key: decoded(value) for key, value in part.items()}
    return slice(values["start"], values["stop"], values["step"]) if set(part) == {"start", "stop", "step"} else values


def leaves(part: Any) -> list[Any]:
    """In Keras's order, which takes a dict by its sorted keys."""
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
