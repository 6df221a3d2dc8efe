"""Finds the weights that fit a model's JSON, or the JSON that fits some weights, among the files in their folder."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from lstmext.errors import ModelError, listed, located
from lstmext.formats import HDF5, KERAS_JSON, checked_start
from lstmext.formats.keras.files import architecture, containers, shards
from lstmext.formats.keras.files.config import Layer, unwrapped
from lstmext.formats.keras.files.containers import Saved
from lstmext.formats.keras.files.hdf5 import Hdf5Contents
from lstmext.formats.keras.layers import READERS
from lstmext.formats.keras.walk import UNREADABLE, Walker
from lstmext.io.sources import Source

_GATES = {"LSTM": 4, "GRU": 3, "SimpleRNN": 1}
_HDF5 = re.compile(re.escape(HDF5))
_LATER_SHARD = re.compile(r".*_(?!00000)\d{5}\.weights\.h5")


def with_weights(json: Source, weights: Source | None) -> Saved:
    described = architecture.read(json)
    if not (model := described.model()).is_model:
        raise ModelError(f"the file describes a {model.kind}, and not its layers; load the weights alone, with select")
    if weights is not None:
        with located(f"the weights {weights}"):
            if not checked_start(weights).startswith(HDF5):
                raise ModelError("the file is not HDF5, as those of model.save_weights are")
            if not (saved := containers.paired(described, shards.read_whole(weights), by_order=True)):
                raise ModelError("they are for other layers than the model has")
            if name := _of_another_size(saved.model or model):
                raise ModelError(f"those of the layer {name!r} have other shapes than the model's")
        return saved
    paths = [path for path in architecture.files_beside(json, _HDF5) if not _is_later_shard(path)]

    def fitting() -> Iterator[tuple[Path, Saved]]:
        for path in paths:
            with suppress(ModelError, OSError):  # The folder may hold data in HDF5, or a damaged checkpoint.
                if (saved := containers.paired(described, shards.read_whole(path))) and _fits(saved):
                    yield path, saved

    found = dict(islice(fitting(), 2))
    if len(found) == 1:
        return found.popitem()[1]
    problem = f"{listed(path.name for path in found)} both fit it" if found else "no file of weights beside it fits it"
    tried = f" (there is {listed((path.name for path in paths), 6)})" * bool(paths and not found)
    raise ModelError(
        f"the file is a Keras model's architecture, and {problem}{tried}; name the weights with weights= or --weights"
    )


def with_architecture(weights: Source, contents: Hdf5Contents) -> tuple[Path, Saved] | None:
    found: dict[str, tuple[Path, Saved]] = {}  # Copies of one JSON count once.
    for path in architecture.files_beside(weights, KERAS_JSON):
        with suppress(ModelError, OSError):
            checked_start(path)
            described = architecture.read(path)
            if (saved := containers.paired(described, contents)) and _fits(saved):
                found.setdefault(described.text, (path, saved))
    if len(found) > 1:
        raise ModelError(
            f"the file has weights alone, and the architectures {listed(path.name for path, _ in found.values())} all "
            "fit them; load the right one of those, and name this file with weights= or --weights"
        )
    return next(iter(found.values()), None)


def _is_later_shard(path: Path) -> bool:
    has_map = path.with_name(f"{path.name.rpartition('_')[0]}.weights.json").exists()
    return has_map and bool(_LATER_SHARD.fullmatch(path.name))


def _fits(saved: Saved) -> bool:
    """Return whether each layer that we know has arrays of the shapes that its settings need."""
    assert saved.model
    problems = Walker(saved.version).problems(saved.model)
    return not _of_another_size(saved.model) and not any(problem.startswith(UNREADABLE) for problem in problems)


def _of_another_size(model: Layer) -> str | None:
    """Return the name of a layer whose arrays have another width than its settings. Its reader goes by the arrays."""
    for layer in model.walk():
        inner = unwrapped(layer)
        size = next((inner.config[key] for key in ("units", "filters", "output_dim") if key in inner.config), None)
        shapes = [array.shape for array in layer.weights.arrays.values()]
        if isinstance(size, int) and shapes and inner.kind in READERS:
            gates = next((count for kind, count in _GATES.items() if kind in inner.kind), None)
            if (size, gates * size) not in shapes if gates else all(shape[-1:] != (size,) for shape in shapes):
                return str(layer.config.get("name", layer.kind))
    return None
