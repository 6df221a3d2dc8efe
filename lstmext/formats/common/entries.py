"""The entries of a file's JSON objects, each checked for its type, since a damaged file may hold anything."""

import reprlib
from types import UnionType
from typing import Any

from lstmext.errors import ModelError

_REQUIRED: Any = object()


def entry(holder: Any, key: str, kind: type | UnionType = object, default: Any = _REQUIRED) -> Any:
    """Return holder[key]. If there is a default, it stands for an entry that is absent or null."""
    if not isinstance(holder, dict):
        raise ModelError(f"the file is damaged: it has {reprlib.repr(holder)} where an object with {key!r} belongs")
    if holder.get(key) is None and default is not _REQUIRED:
        return default
    if key not in holder:
        raise ModelError(f"the file lacks the entry {key!r}")
    if not isinstance(holder[key], kind):
        raise ModelError(f"the file is damaged: its entry {key!r} is {reprlib.repr(holder[key])}")
    return holder[key]
