"""Hands a file's arrays down to the layers that own them, however deeply they are nested."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import islice

import numpy as np

from lstmext.arrays import Array
from lstmext.formats.keras.files.config import Layer, release
from lstmext.formats.keras.files.weights import LayerWeights

CONTAINERS = ("layers", "_layer_checkpoint_dependencies")
_WRAPPER = re.compile(r"^(\w+ward_layer/)?(layer|cell)/")
_WEIGHTED = re.compile(r"Dense|Embedding|PReLU|\w*Conv\dD|(LSTM|GRU|SimpleRNN)(Cell)?|BatchNormalization\w*")

Arrays = dict[str, Array]


def hand_down(layer: Layer, weights: LayerWeights, version: str) -> None:
    """Give each part its arrays. One with no clear owner goes to none, so the layer that lacks it is refused."""
    layer.weights = weights
    if not layer.parts:
        return
    if not layer.is_model and layer.kind != "StackedRNNCells":
        inside = {_WRAPPER.sub("", path) if weights.numbered else path: array for path, array in weights.arrays.items()}
        shares = dict.fromkeys(layer.parts, inside)
    elif weights.numbered:
        shares = _by_class(layer, weights.arrays, version)
    else:
        shares = _by_name(layer, weights.arrays) or _by_order(layer, weights.arrays)
    for name, part in layer.parts.items():
        hand_down(part, LayerWeights(shares.get(name, {}), weights.numbered), version)


def share(model: Layer) -> None:
    """Give all the appearances of a layer the same weights. A .keras stores them at the first, and an .h5 at each."""
    if any(_ids(layer) - set().union(*map(_ids, layer.parts.values())) for layer in model.walk() if layer.parts):
        return  # A layer without arrays may be the owner of those left over.
    by_name: dict[tuple[str, str], list[Layer]] = {}
    for layer in model.walk():
        if not layer.parts:
            settings = re.sub(r", 'shared_object_id': \d+", "", repr(layer.config))  # Not every copy has one.
            by_name.setdefault((layer.kind, settings), []).append(layer)
    for alike in by_name.values():
        held = [layer.weights for layer in alike if layer.weights]
        if held and "name" in alike[0].config and all(_are_equal(held[0], other) for other in held[1:]):
            for layer in alike:
                layer.weights = held[0]


def owns_all(model: Layer, stored: list[LayerWeights]) -> bool:
    """Return whether there are arrays, and each has gone to one of the model's layers."""
    arrays = {id(array) for weights in stored for array in weights.arrays.values()}
    owned = set[int]().union(*map(_ids, model.parts.values()))
    return bool(arrays) and arrays <= owned


def _ids(layer: Layer) -> set[int]:
    return set(map(id, layer.weights.arrays.values()))


def _are_equal(first: LayerWeights, second: LayerWeights) -> bool:
    return first.names == second.names and all(map(np.array_equal, first.arrays.values(), second.arrays.values()))


def _by_class(model: Layer, arrays: Arrays, version: str) -> dict[str, Arrays]:
    """A group is named for its layer's class, and numbered in the order of the layers."""
    groups: dict[str, Arrays] = {}
    for path, array in arrays.items():
        if len(parts := path.split("/", 2)) == 3 and parts[0] in (*CONTAINERS, "cells"):
            groups.setdefault(parts[1], {})[parts[2]] = array

    by_class: dict[str, list[str]] = {}
    for name, layer in model.parts.items():
        snake = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=.)(?=[A-Z][a-z])", "_", layer.kind.rpartition(".")[2]).lower()
        by_class.setdefault(snake, []).append(name)
    found: dict[str, Arrays] = {}
    for snake, names in by_class.items():
        if release(version) >= (3,):
            keys = [f"{snake}_{number}" if number else snake for number in range(len(names))]
        else:  # Keras 2 may count a layer twice or not at all, so only the order holds, and only if all are there.
            keys = [key for key in groups if re.fullmatch(rf"{re.escape(snake)}(_\d+)?", key)]
            names = names if len(keys) == len(names) else [name for name in names if _holders(model.parts[name])]
        if len(keys) == len(names):
            found |= {name: groups[key] for name, key in zip(names, keys, strict=True) if key in groups}
    return found


def _by_name(model: Layer, arrays: Arrays) -> dict[str, Arrays]:
    """A path names its layer, and maybe the models around it. Return nothing unless every path does."""
    owners: dict[str, list[str]] = {}
    for name, part in model.parts.items():
        for inner in {inner for layer in part.walk() for inner in layer.parts}:
            owners.setdefault(inner, []).append(name)
    found: dict[str, Arrays] = {}
    for path, array in arrays.items():
        folders = path.split("/")[-2::-1]
        names = [folder for folder in folders if folder in model.parts][:1]
        if not (names := names or next((owners[folder] for folder in folders if folder in owners), [])):
            return {}
        for name in names:
            found.setdefault(name, {})[path] = array
    return found


def _by_order(model: Layer, arrays: Arrays) -> dict[str, Arrays]:
    """Go by order, for layers that were renamed. Frozen weights are stored last, so all must be frozen or none."""
    groups: dict[tuple[str, ...], Arrays] = {}
    for path, array in arrays.items():
        groups.setdefault((path.rpartition("/")[0], *re.findall(r"_(\d+)(?::\d+)?$", path)), {})[path] = array
    holders = {name: _holders(part) for name, part in model.parts.items()}
    trainable = [is_trainable for each in holders.values() for is_trainable in each]
    if len(trainable) != len(groups) or len(set(trainable)) > 1:
        return {}
    waiting: Iterator[Arrays] = iter(groups.values())
    return {
        name: {path: group[path] for group in islice(waiting, len(each)) for path in group}
        for name, each in holders.items()
    }


def _holders(layer: Layer) -> list[bool]:
    """Say, for each layer or cell inside that has arrays of its own, whether they are trainable."""
    config, is_trainable = layer.config, bool(layer.config.get("trainable", True))
    if layer.kind == "Bidirectional":
        halves = config["layer"], config.get("backward_layer") or config["layer"]
        return [is_trainable and half["config"].get("trainable", True) for half in halves]
    if layer.kind == "Normalization":
        return [False] * (config.get("mean") is None)
    if _WEIGHTED.fullmatch(layer.kind) or (
        layer.kind == "LayerNormalization" and (config["scale"] or config["center"])
    ):
        return [is_trainable]
    return [is_trainable and inner for part in layer.parts.values() for inner in _holders(part)]
