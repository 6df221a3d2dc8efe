"""Keras's three kinds of file, read into one form."""

from __future__ import annotations

import io
import json
import re
import zipfile
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lstmext import limits
from lstmext.arrays import Array
from lstmext.formats.keras import hdf5

_INSIDE_A_LAYER = re.compile(r"(?:^|/)(?:forward_layer/|backward_layer/|layer/)?(?:cell/)?vars/\d+$")
_CONTAINERS = ("layers", "_layer_checkpoint_dependencies")


@dataclass(frozen=True)
class Layer:
    kind: str  # its class, in full unless it is one of Keras's own
    config: dict[str, Any]
    calls: list[Any]  # its inbound nodes


@dataclass
class Saved:
    version: str  # of Keras; empty if not recorded
    weights: dict[str, list[Array]]  # by layer, forward before backward
    own_names: dict[str, str] = field(default_factory=dict)  # where `weights` goes by Keras 3's group names
    layers: dict[str, Layer] | None = None  # None if the file has weights alone, or a subclassed model
    outputs: Any = None  # of a functional model


def layer_of(entry: dict[str, Any]) -> Layer:
    module, registered = entry.get("module") or "keras", entry.get("registered_name")
    is_own = module.split(".")[0] in ("keras", "tf_keras") and ">" not in (registered or "")
    kind = entry["class_name"] if is_own else f"{module}.{entry['class_name']}"
    return Layer(kind, entry["config"], entry.get("inbound_nodes", []))


def read(path: Path) -> Saved:
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            model, metadata = (json.loads(archive.read(name)) for name in ("config.json", "metadata.json"))
            member = io.BytesIO(archive.read("model.weights.h5"))  # the zip's checksum has vouched for it
        contents = hdf5.read(member, limits.MOST_BYTES)
        saved = _by_group(metadata["keras_version"], *contents)
        if _add_layers(saved, model):
            _rename_groups(saved)
        return saved

    arrays, attributes = hdf5.read_apart(path, limits.MOST_BYTES)
    version = _text(attributes[""].get("keras_version", ""))
    root = "model_weights" if "model_weights" in attributes else ""
    if "layer_names" not in attributes[root]:
        return _by_group(version, arrays, attributes)
    saved = Saved(version, {})
    for name in map(_text, attributes[root]["layer_names"]):
        group = f"{root}/{name}".lstrip("/")
        if weights := [arrays[f"{group}/{_text(key)}"] for key in attributes[group]["weight_names"]]:
            saved.weights[name] = weights
    if "model_config" in attributes[""]:
        _add_layers(saved, json.loads(attributes[""]["model_config"]))
    return saved


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value


def _by_group(version: str, arrays: dict[str, Array], attributes: dict[str, dict[str, Any]]) -> Saved:
    def natural_order(key: str) -> list[object]:
        return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", key.replace("/forward_", "/_"))]

    saved = Saved(version, {})
    for key in sorted(arrays, key=natural_order):
        if "seed_generator" not in key and not key.startswith("metrics"):
            path = _INSIDE_A_LAYER.sub("", key)
            group = ".".join(part for part in path.split("/") if part not in _CONTAINERS)
            saved.weights.setdefault(group, []).append(arrays[key])
            saved.own_names[group] = _text(attributes.get(f"{path}/vars", {}).get("name", group))
    return saved


def _add_layers(saved: Saved, model: dict[str, Any]) -> bool:
    if model["class_name"] not in ("Sequential", "Functional", "Model"):
        return False
    config = model["config"] if isinstance(model["config"], dict) else {"layers": model["config"]}
    saved.layers = {entry.get("name") or entry["config"]["name"]: layer_of(entry) for entry in config["layers"]}
    saved.outputs = config.get("output_layers")
    return True


def _rename_groups(saved: Saved) -> None:
    """A group is named for its layer's class, and numbered in the order of the layers."""
    seen: Counter[str] = Counter()
    groups, saved.weights = saved.weights, {}
    for name, layer in (saved.layers or {}).items():
        base = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=.)(?=[A-Z][a-z])", "_", layer.kind.rpartition(".")[2]).lower()
        saved.weights[name] = groups.get(f"{base}_{seen[base]}" if seen[base] else base, [])
        seen[base] += 1
