"""A checkpoint that is split over several files. Any of them stands for all, since a layer may be split too."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from lstmext import limits
from lstmext.errors import ModelError, listed, located
from lstmext.io import json_text
from lstmext.io.files import check_start
from lstmext.io.sources import Source

_NUMBERED = re.compile(r"(.*\D|)(\d{5,6})(-of-(\d{5,6})\..*)")


def read_all(path: Source, read_one: Callable[[Source], Mapping[str, Any]]) -> Mapping[str, Any]:
    shards = [path.with_name(name) for name in _indexed(path) or _numbered(path)] if isinstance(path, Path) else []
    if len(shards) <= 1:
        return read_one(path)
    if missing := [shard.name for shard in shards if not shard.is_file()]:
        raise ModelError(f"the file is one shard of {len(shards)}, and its folder lacks {listed(missing, 4)}")
    limits.check("the shards' size in bytes", sum(shard.stat().st_size for shard in shards), limits.MOST_BYTES)
    tensors: dict[str, Any] = {}
    for shard in shards:
        with located(f"the shard {shard.name}"):
            with shard.open("rb") as file:
                check_start(file.read(64), ModelError)
            found = read_one(shard)
            if repeated := [name for name in found if name in tensors]:
                raise ModelError(f"an earlier shard also holds {listed(repeated, 4)}")
        tensors.update(found)
    return tensors


def _indexed(path: Path) -> list[str]:
    """Return the files in an index beside this one that lists it, as Hugging Face's libraries write one."""
    for index in sorted(path.parent.glob("*.index*.json")):
        with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):  # It is no such index.
            names = {Path(name).name for name in json_text.read(index, ModelError)["weight_map"].values()}
            if path.name in names:
                return sorted(names)
    return []


def _numbered(path: Path) -> list[str]:
    if not (match := _NUMBERED.fullmatch(path.name)):
        return []
    start, number, end, count = match.groups()
    limits.check("the number of shards", int(count), limits.MOST_ENTRIES)
    names = [f"{start}{place:0{len(number)}}{end}" for place in range(int(count) + 1)]
    names = names[:-1] if path.with_name(names[0]).exists() else names[1:]
    return names if path.name in names else []
