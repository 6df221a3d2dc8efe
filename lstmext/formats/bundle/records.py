"""JSON objects that stand for our classes. The stored names are the format's own, and never follow a renaming."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from lstmext.arrays import Array
from lstmext.errors import ModelError, listed
from lstmext.formats.common.entries import entry
from lstmext.ir.fields import weight
from lstmext.ir.spec import Node, Output, Spec
from lstmext.records import cached_property

DAMAGED = "the bundle's lstmext.json entry is damaged"
Take = Callable[[str], Array]


class Record:
    def __init__(self, make: Callable[..., Any], names: str = "") -> None:
        """`names` are the stored ones. Where the class calls a field something else, it is `stored=field`."""
        self.make = make
        self.fields = {name.partition("=")[0]: name.rpartition("=")[2] for name in names.split()}

    @cached_property
    def required(self) -> set[str]:
        parameters = inspect.signature(self.make).parameters
        needed = {name for name, parameter in parameters.items() if parameter.default is parameter.empty}
        return {key for key, own in self.fields.items() if own in needed}

    def extended(self, names: str) -> Record:
        """Return the record as a later version has it, with more fields."""
        later = Record(self.make, names)
        later.fields = self.fields | later.fields
        return later


def decode(part: Any, records: Mapping[str, Record], take: Take) -> Any:
    if isinstance(part, list):
        return tuple(decode(item, records, take) for item in part)
    if not isinstance(part, dict):
        return part
    if set(part) == {"array"}:
        array = take(entry(part, "array", str))
        return array if array.dtype == np.int64 else weight(part["array"], array, array.shape)
    if (record := records.get(kind := entry(part, "type", str))) is None:
        raise ModelError(f"{DAMAGED}: it has a record of the unknown type {kind!r}")
    stored = part.keys() - {"type"}
    if wrong := (stored - record.fields.keys()) | (record.required - stored):
        raise ModelError(f"{DAMAGED}: a {kind} has or lacks {listed(sorted(wrong))}")
    return record.make(**{record.fields[key]: decode(part[key], records, take) for key in part if key != "type"})


def checked_spec(part: object) -> Spec:
    if not isinstance(part, Spec) or not (are_all(part.nodes, Node) and are_all(part.outputs, Output)):
        raise ModelError(f"{DAMAGED}: it does not describe a model")
    return part


def are_all(parts: object, kind: Any) -> bool:
    return type(parts) is tuple and all(isinstance(part, kind) for part in parts)


def encode(part: Any, records: Mapping[str, Record], arrays: dict[str, Array]) -> Any:
    """Return JSON for a part, and add its arrays to `arrays`, each once however often it is used."""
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
