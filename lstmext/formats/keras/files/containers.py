"""Keras's kinds of file, read into one form."""

from __future__ import annotations

import io
import re
import zipfile
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from itertools import count, takewhile
from pathlib import Path
from typing import Any

from lstmext import limits
from lstmext.errors import ModelError, listed, located
from lstmext.formats import checked_start
from lstmext.formats.common.entries import entry
from lstmext.formats.keras.files import hdf5, legacy_configs, legacy_weights, shards, weight_owners
from lstmext.formats.keras.files.architecture import Architecture
from lstmext.formats.keras.files.config import Layer, layer_of, release
from lstmext.formats.keras.files.weights import LayerWeights
from lstmext.io import json_text
from lstmext.io.files import check_archive
from lstmext.io.sources import Source
from lstmext.records import record

_INSIDE_A_LAYER = re.compile(r"(?:^|/)((?:layer/)?(?:forward_layer/|backward_layer/)?(?:cell/)?vars/\d+)$")
_SAVED_MODEL = """it is a SavedModel, which only TensorFlow can read. Convert it once, after pip install {packages}:
    model = {loading}
    lstmext.from_keras(model{example}).save("model.npz")  # this file runs without TensorFlow"""
_MASKING = re.compile(r"(?:^|/)masking(?:_\d+)?$")


@record(frozen=True)
class Group:
    """What a file says of a layer apart from any config. `.keras` and `.weights.h5` files have these."""

    own_name: str  # It is the group's name, where the file has no other.
    kind: str | None  # This is its class in snake case, or None if it is stored under an attribute's name.


@dataclass
class Saved:
    version: str  # It is just "1", "2" or "3" if only the file's layout shows it, and empty if nothing does.
    weights: dict[str, LayerWeights]  # They are in the model's order, unless there are `groups`.
    groups: dict[str, Group] = field(default_factory=dict)  # If there are any, `weights` goes by their names.
    has_masking: bool = False  # A layer without weights is a Masking, going by its name.
    own_class: str = ""  # The model is of this subclass, and so has only its weights to show.
    model: Layer | None = None  # It is None if the file has weights alone, or a subclassed model.


def read_hdf5(contents: hdf5.Hdf5Contents) -> Saved:
    top = contents.attributes[""]
    if (root := _legacy_root(contents)) is None:
        return _by_group(_text(top.get("keras_version", "")), contents)
    saved, on_theano = _read_legacy(contents, root)
    if "model_config" in top:
        model = layer_of(legacy_configs.parsed(_text(top["model_config"]), saved.version, on_theano))
        if model.is_model:
            _hand_out(model, saved)
    return saved


def paired(described: Architecture, contents: hdf5.Hdf5Contents, by_order: bool = False) -> Saved | None:
    """Return the model with these weights, or None if some of them have no layer.

    With `by_order`, the layers may have other names in the two files, as they have after a model is built again.
    """
    if (root := _legacy_root(contents)) is None:
        if not (model := described.model()).is_model:
            return None
        recorded = {
            _text(one["name"]) for path, one in contents.attributes.items() if _is_of_a_layer(path) and "name" in one
        }
        if not (by_order or recorded <= model.parts.keys()):
            return None
        saved = _numbered(model, _text(contents.attributes[""].get("keras_version", described.version)), contents)
        stored = [model.weights]
    else:
        saved, on_theano = _read_legacy(contents, root)
        saved.version = saved.version if described.version == "3" and saved.version[0] == "3" else described.version
        if not (model := described._replace(on_theano=described.on_theano or on_theano).model()).is_model:
            return None
        names = [name for name, layer in model.parts.items() if layer.kind != "InputLayer"]
        given = [one for name, one in saved.weights.items() if one or "input" not in name]
        if by_order and not saved.weights.keys() <= model.parts.keys() and len(names) == len(given):
            saved.weights = dict(zip(names, given, strict=True))
        _hand_out(model, saved)
        stored = list(saved.weights.values())
    return saved if weight_owners.owns_all(model, stored) else None


def _is_of_a_layer(path: str) -> bool:
    """Return whether a group holds the variables of one of the model's own layers, other than an input."""
    return bool(re.fullmatch(r"layers/(?!input_layer)[^/]+/vars", path))


def _legacy_root(contents: hdf5.Hdf5Contents) -> str | None:
    root = "model_weights" if "model_weights" in contents.attributes else ""
    return root if contents.attributes[root].keys() & {"layer_names", "layer_names0"} else None


def _read_legacy(contents: hdf5.Hdf5Contents, root: str) -> tuple[Saved, bool]:
    """Also return whether Keras ran on Theano."""
    top, stored = contents.attributes[""], {}
    for name in _names(contents.attributes[root], "layer_names"):
        group = f"{root}/{name}".lstrip("/")
        paths = _names(_member(contents.attributes, group), "weight_names")
        stored[name] = LayerWeights({path: _member(contents.arrays, f"{group}/{path}") for path in paths})
    paths = [path for weights in stored.values() for path in weights.arrays]
    saved = Saved(
        _text(top.get("keras_version", "1" if any(map(legacy_weights.NAME.fullmatch, paths)) else "2")), stored
    )
    saved.has_masking = any(map(_MASKING.search, stored))
    on_theano = _text(top.get("backend", "")) == "theano"
    if release(saved.version) < (2,):
        saved.weights = {name: legacy_weights.upgraded(weights) for name, weights in stored.items()}
        on_theano = not any(":" in path for path in paths)  # It records no back end, but TensorFlow's names end in :0.
    return saved, on_theano


def _hand_out(model: Layer, saved: Saved) -> None:
    """Before Keras 2.2.3, a Sequential's config has no name, so one inside another is known by its place."""
    unnamed = [name for name, layer in model.parts.items() if layer.is_model and name not in saved.weights]
    spare = [name for name in saved.weights if name not in model.parts]
    stored_as = dict(zip(unnamed, spare, strict=True)) if len(unnamed) == len(spare) else {}
    for name, layer in model.parts.items():
        weight_owners.hand_down(layer, saved.weights.get(stored_as.get(name, name), LayerWeights()), saved.version)
    weight_owners.share(model)
    saved.model = model


def read_archive(source: Source) -> Saved:
    with source.open("rb") as file:
        check_archive(file, ModelError)
        archive = zipfile.ZipFile(file)

        def read_weights(name: str, most_bytes: int) -> hdf5.Hdf5Contents:
            return hdf5.read(io.BytesIO(archive.read(name)), most_bytes)  # The zip's checksum has vouched for it.

        return _read_members(archive.namelist(), archive.read, read_weights)


def read_folder(path: Path) -> Saved:
    """Read what Keras 3 saves with zipped=False. `path` may also be a SavedModel's own file."""
    folder = path if path.is_dir() else path.parent
    names = sorted(one.name for one in folder.iterdir() if one.is_file())
    if "saved_model.pb" in names:
        raise ModelError(_saved_model_advice(str(folder), "keras_metadata.pb" in names))
    if not {"config.json", "metadata.json"} <= {*names}:
        raise ModelError(
            f"it is a folder, but not a Keras model's; name the model's file. It holds {listed(names, 6) or 'no file'}"
        )

    def checked(name: str) -> Path:
        with located(name):
            checked_start(folder / name)
        return folder / name

    return _read_members(
        names, lambda name: checked(name).read_bytes(), lambda name, most: hdf5.read_apart(checked(name), most)
    )


def _saved_model_advice(path: str, is_from_keras_2: bool) -> str:
    if is_from_keras_2:
        return _SAVED_MODEL.format(
            packages="tf_keras tf2onnx", loading=f"tf_keras.models.load_model({path!r})", example=""
        )
    loading = f"keras.layers.TFSMLayer({path!r}, call_endpoint='serving_default')"
    return _SAVED_MODEL.format(packages="tensorflow tf2onnx", loading=loading, example=", example")


def _read_members(
    names: Collection[str], read: Callable[[str], bytes], read_weights: Callable[[str, int], hdf5.Hdf5Contents]
) -> Saved:
    config, metadata = (json_text.parse(read(name), ModelError) for name in ("config.json", "metadata.json"))
    if "model.weights.h5" in names:
        contents = read_weights("model.weights.h5", limits.MOST_BYTES)
    elif "model.weights.json" in names:
        contents = shards.joined(shards.mapped(read("model.weights.json")), names.__contains__, read_weights)
    else:
        raise ModelError(f"it has no model.weights.h5, and no map of shards; it holds {listed(names)}")
    version, model = entry(metadata, "keras_version", str), layer_of(config)
    return (
        _numbered(model, version, contents)
        if model.is_model
        else replace(_by_group(version, contents), own_class=model.kind)
    )


def _numbered(model: Layer, version: str, contents: hdf5.Hdf5Contents) -> Saved:
    arrays = {
        path: contents.arrays[path] for path in _weight_paths(contents) if path.startswith(weight_owners.CONTAINERS)
    }
    weight_owners.hand_down(model, LayerWeights(arrays, numbered=True), version)
    weight_owners.share(model)
    return Saved(version, {}, model=model)


def _member(members: dict[str, Any], path: str) -> Any:
    if path not in members:
        raise ModelError(f"the file is damaged: it lists {path!r}, but does not hold it")
    return members[path]


def _text(value: object) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def _names(attributes: dict[str, Any], key: str) -> list[str]:
    """A list too long for one attribute is cut into numbered ones."""
    keys = [key] if key in attributes else takewhile(attributes.__contains__, (f"{key}{n}" for n in count()))
    return [_text(name) for each in keys for name in entry(attributes, each, list)]


def _natural_order(path: str) -> list[object]:
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", path)]


def _weight_paths(contents: hdf5.Hdf5Contents) -> list[str]:
    paths = (path for path in contents.arrays if "seed_generator" not in path and not path.startswith("metrics"))
    return sorted(paths, key=_natural_order)


def _by_group(version: str, contents: hdf5.Hdf5Contents) -> Saved:
    by_folder: dict[str, LayerWeights] = {}
    for path in _weight_paths(contents):
        folder, inside = _INSIDE_A_LAYER.split(path)[:2] if _INSIDE_A_LAYER.search(path) else (path, "")
        by_folder.setdefault(folder, LayerWeights(numbered=True)).arrays[inside] = contents.arrays[path]

    has_names = any("name" in values for values in contents.attributes.values())  # Keras 2 wrote none.
    saved = Saved(version or "3" * has_names, {}, has_masking=any(map(_MASKING.search, contents.attributes)))
    for folder, weights in by_folder.items():
        parts = folder.split("/")
        name = ".".join(part for part in parts if part not in weight_owners.CONTAINERS) or "model"
        if name in saved.weights or (name != folder and name in by_folder):  # An attribute has that name.
            name = ".".join(parts)
        kind = re.sub(r"_\d+$", "", parts[-1]) if len(parts) > 1 and parts[-2] in weight_owners.CONTAINERS else None
        saved.weights[name] = weights
        saved.groups[name] = Group(_text(contents.attributes.get(f"{folder}/vars", {}).get("name", name)), kind)
    return saved
