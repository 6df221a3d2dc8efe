"""Weights that `max_shard_size` spread over NAME_00000.weights.h5 and so on, with a map in NAME.weights.json."""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path

from lstmext import limits
from lstmext.errors import ModelError, listed, located
from lstmext.formats.common.entries import entry
from lstmext.formats.keras.files import hdf5
from lstmext.io import json_text
from lstmext.io.files import check_start
from lstmext.io.sources import Source

Shards = dict[str, list[str]]  # This maps each file to the groups that it holds some of.


def mapped(text: bytes) -> Shards:
    shards: Shards = {}
    for group, names in entry(json_text.parse(text, ModelError), "weight_map", dict).items():
        for name in map(str, names if isinstance(names, list) else [names]):
            shards.setdefault(name, []).append(group.lstrip("/"))
    limits.check("the number of shards", len(shards), limits.MOST_ENTRIES)
    return shards


def joined(
    shards: Shards, exists: Callable[[str], bool], read: Callable[[str, int], hdf5.Hdf5Contents]
) -> hdf5.Hdf5Contents:
    """`read` takes a shard's name and the most bytes that it may hold."""
    if missing := [name for name in shards if not exists(name)]:
        raise ModelError(f"the weights are in shards, and these are missing: {listed(missing)}")
    arrays, attributes = whole = hdf5.Hdf5Contents({}, {})
    for name, groups in shards.items():
        part = read(name, limits.MOST_BYTES - sum(array.nbytes for array in arrays.values()))
        found = {path.rpartition("/")[0] for path in part.arrays}
        if found != set(filter(hdf5.is_wanted, groups)) or part.arrays.keys() & arrays.keys():
            raise ModelError(f"the shard {name} does not hold what the map says; they may come from different saves")
        arrays |= part.arrays
        for path, values in part.attributes.items():
            attributes.setdefault(path, {}).update(values)
    return whole


def read_whole(path: Source) -> hdf5.Hdf5Contents:
    """Read an HDF5 file, with the other shards if it is one."""
    if not isinstance(path, Path) or not (match := re.fullmatch(r"(.*)_(\d{5})\.weights\.h5", path.name)):
        return hdf5.read_apart(path, limits.MOST_BYTES)

    def read(name: str, most_bytes: int) -> hdf5.Hdf5Contents:
        with located(f"the shard {name}"), path.with_name(name).open("rb") as file:
            check_start(file.read(64), ModelError)
        return hdf5.read_apart(path.with_name(name), most_bytes)

    map_path = path.with_name(f"{match[1]}.weights.json")
    if map_path.is_file() and path.name in (shards := mapped(map_path.read_bytes())):
        return joined(shards, lambda name: path.with_name(name).is_file(), read)
    # Checkpoints are numbered like this too. Of shards, only the first has the model's own group.
    contents = hdf5.read_apart(path, limits.MOST_BYTES)
    if not int(match[2]) or not ("vars" in contents.attributes or "keras_version" in contents.attributes[""]):
        raise ModelError(
            f"the file looks like one shard of a model's weights, but no {map_path.name} beside it lists it. "
            "Put the map and all the shards in one folder or, if this file is whole, rename it"
        )
    return contents
