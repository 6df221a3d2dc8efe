"""JSON objects that stand for our classes. The stored names are the format's own, and never follow a renaming."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from lstmext.arrays import Array
from lstmext.ir.fields import weight

Take = Callable[[str], Array]


class Record:
    def __init__(self, make: Callable[..., Any], names: str = "") -> None:
        """`names` are the stored ones. Where the class calls a field something else, it is `stored=field`."""
        self.make = make
        self.fields = {name.partition("=")[0]: name.rpartition("=")[2] for name in names.split()}

    def extended(self, names: str) -> Record:
        """As a later version has it, with more fields."""
        later = Record(self.make, names)
        later.fields = self.fields | later.fields
        return later


def decode(part: Any, records: Mapping[str, Record], take: Take) -> Any:
    """Raises KeyError or TypeError for what the records don't describe."""
    if isinstance(part, list):
        return tuple(decode(item, records, take) for item in part)
    if not isinstance(part, dict):
        return part
    if set(part) == {"array"}:
        array = take(part["array"])
        return array if array.dtype == np.int64 else weight(part["array"], array, array.shape)
    record = records[part["type"]]
    return record.make(**{record.fields[key]: decode(part[key], records, take) for key in part if key != "type"})


def encode(part: Any, records: Mapping[str, Record], arrays: dict[str, Array]) -> Any:
    """Adds the arrays to `arrays`, each once however often it is used."""
    kinds = {record.make: kind for kind, record in records.items()}
    names: dict[int, str] = {}

    def encoded(part: Any, path: str) -> Any:
        if isinstance(part, np.ndarray):
            arrays[names.setdefault(id(part), path)] = part
            return {"array": names[id(part)]}
        if kind := kinds.get(type(part)):
            fields = records[kind].fields.items()
            return {"type": kind} | {
                key: encoded(getattr(part, own), f"{path}.{key}".lstrip(".")) for key, own in fields
            }
        if isinstance(part, tuple):
            return [encoded(item, f"{path}.{index}") for index, item in enumerate(part)]
        return part

    return encoded(part, "")
