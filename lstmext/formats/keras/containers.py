"""Keras's three kinds of file, read into one form."""

from __future__ import annotations

import io
import json
import re
import zipfile
from dataclasses import dataclass, field
from itertools import count, takewhile
from pathlib import Path
from typing import Any

from lstmext import limits
from lstmext.errors import ModelError, listed
from lstmext.formats import is_zip
from lstmext.formats.keras import hdf5, shards
from lstmext.formats.keras.weights import Weights

_INSIDE_A_LAYER = re.compile(r"(?:^|/)((?:layer/)?(?:forward_layer/|backward_layer/)?(?:cell/)?vars/\d+)$")
_CONTAINERS = ("layers", "_layer_checkpoint_dependencies")


@dataclass(frozen=True)
class Layer:
    kind: str  # its class, in full unless it is one of Keras's own
    config: dict[str, Any]
    calls: list[Any]  # its inbound nodes


@dataclass(frozen=True)
class Group:
    """What a file says of a layer apart from any config. `.keras` and `.weights.h5` files have these."""

    own_name: str  # the group's, where the file has no other
    kind: str | None  # its class in snake case; None if it is stored under an attribute's name


@dataclass
class Saved:
    version: str  # of Keras; just "2" or "3" if only the layout shows it, and empty if nothing does
    weights: dict[str, Weights]  # by layer; in the model's order, unless there are `groups`
    groups: dict[str, Group] = field(default_factory=dict)  # where `weights` goes by the names of groups
    layers: dict[str, Layer] | None = None  # None if the file has weights alone, or a subclassed model
    outputs: Any = None  # of a functional model


def release(version: str) -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d+", version)[:2])


def layer_of(entry: dict[str, Any]) -> Layer:
    """A legacy .h5 has no modules, but puts a registered class's package in its name."""
    module, registered = entry.get("module", "keras") or "__main__", entry.get("registered_name") or ""
    is_built_in = module.split(".")[0] in ("keras", "tf_keras") and ">" not in registered
    if registered and module == "keras.layers":  # whose classes are public, and so never registered
        is_built_in = False
    kind = entry["class_name"] if is_built_in else f"{module}.{entry['class_name']}"
    return Layer(kind, entry.get("config", {}), entry.get("inbound_nodes", []))


def read(path: Path) -> Saved:
    if is_zip(path):
        return _read_archive(path)
    contents = shards.read_whole(path)
    top = contents.attributes[""]
    root = "model_weights" if "model_weights" in contents.attributes else ""
    if not contents.attributes[root].keys() & {"layer_names", "layer_names0"}:
        return _by_group(_text(top.get("keras_version", "")), contents)
    saved = Saved(_text(top.get("keras_version", "2")), {})
    for name in _names(contents.attributes[root], "layer_names"):
        group = f"{root}/{name}".lstrip("/")
        paths = _names(contents.attributes[group], "weight_names")
        saved.weights[name] = Weights({path: contents.arrays[f"{group}/{path}"] for path in paths})
    if "model_config" in top:
        saved.layers, saved.outputs = _connections(json.loads(top["model_config"]))
        saved.weights = {name: Weights() for name in saved.layers or {}} | saved.weights
    return saved


def _read_archive(path: Path) -> Saved:
    with zipfile.ZipFile(path) as archive:

        def read_member(name: str, most_bytes: int) -> hdf5.Contents:
            return hdf5.read(io.BytesIO(archive.read(name)), most_bytes)  # the zip's checksum has vouched for it

        model, metadata = (json.loads(archive.read(name)) for name in ("config.json", "metadata.json"))
        members = archive.namelist()
        if "model.weights.h5" in members:
            contents = read_member("model.weights.h5", limits.MOST_BYTES)
        elif "model.weights.json" in members:
            mapped = shards.mapped(archive.read("model.weights.json"))
            contents = shards.joined(mapped, members.__contains__, read_member)
        else:
            raise ModelError(f"the archive has no model.weights.h5, and no map of shards; it holds {listed(members)}")
    version = metadata["keras_version"]
    layers, outputs = _connections(model)
    if layers is None:
        return _by_group(version, contents)
    return Saved(version, _by_layer(version, contents, layers), layers=layers, outputs=outputs)


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value


def _names(attributes: dict[str, Any], key: str) -> list[str]:
    """A list too long for one attribute is cut into numbered ones."""
    keys = [key] if key in attributes else takewhile(attributes.__contains__, (f"{key}{n}" for n in count()))
    return [_text(name) for each in keys for name in attributes[each]]


def _connections(model: dict[str, Any]) -> tuple[dict[str, Layer] | None, Any]:
    """The layers and the outputs. A subclass has neither, whatever it is called, since its `call` may do anything."""
    config = {"layers": model["config"]} if isinstance(model.get("config"), list) else model.get("config", {})
    kind = layer_of(model).kind
    if not (
        "layers" in config if kind == "Sequential" else kind in ("Functional", "Model") and "output_layers" in config
    ):
        return None, None
    layers = {entry.get("name") or entry["config"]["name"]: layer_of(entry) for entry in config["layers"]}
    return layers, config.get("output_layers")


def _natural_order(path: str) -> list[object]:
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", path)]


def _weight_paths(contents: hdf5.Contents) -> list[str]:
    paths = (path for path in contents.arrays if "seed_generator" not in path and not path.startswith("metrics"))
    return sorted(paths, key=_natural_order)


def _by_group(version: str, contents: hdf5.Contents) -> Saved:
    by_folder: dict[str, Weights] = {}
    for path in _weight_paths(contents):
        folder, inside = _INSIDE_A_LAYER.split(path)[:2] if _INSIDE_A_LAYER.search(path) else (path, "")
        by_folder.setdefault(folder, Weights(numbered=True)).arrays[inside] = contents.arrays[path]

    has_names = any("name" in values for values in contents.attributes.values())  # which Keras 2 never wrote
    saved = Saved(version or "3" * has_names, {})
    for folder, weights in by_folder.items():
        parts = folder.split("/")
        name = ".".join(part for part in parts if part not in _CONTAINERS) or "model"
        if name in saved.weights or (name != folder and name in by_folder):  # an attribute has that name
            name = ".".join(parts)
        kind = re.sub(r"_\d+$", "", parts[-1]) if len(parts) > 1 and parts[-2] in _CONTAINERS else None
        saved.weights[name] = weights
        saved.groups[name] = Group(_text(contents.attributes.get(f"{folder}/vars", {}).get("name", name)), kind)
    return saved


def _by_layer(version: str, contents: hdf5.Contents, layers: dict[str, Layer]) -> dict[str, Weights]:
    """A group is named for its layer's class, and numbered in the order of the layers."""
    groups: dict[str, Weights] = {}
    for path in _weight_paths(contents):
        if len(parts := path.split("/", 2)) == 3 and parts[0] in _CONTAINERS:
            groups.setdefault(parts[1], Weights(numbered=True)).arrays[parts[2]] = contents.arrays[path]

    by_class: dict[str, list[str]] = {}
    for name, layer in layers.items():
        snake = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=.)(?=[A-Z][a-z])", "_", layer.kind.rpartition(".")[2]).lower()
        by_class.setdefault(snake, []).append(name)
    found: dict[str, Weights] = {}
    for snake, names in by_class.items():
        if release(version) >= (3,):
            keys = [f"{snake}_{number}" if number else snake for number in range(len(names))]
        else:  # Keras 2 may count a layer twice or not at all, so only the order holds, and only if all are there
            keys = [key for key in groups if re.fullmatch(rf"{re.escape(snake)}(_\d+)?", key)]
        if len(keys) == len(names):
            found |= {name: groups[key] for name, key in zip(names, keys, strict=True) if key in groups}
    return {name: found.get(name, Weights()) for name in layers}
