"""Our own format: the spec as one JSON entry, with its arrays beside it. docs/bundle.md defines it."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from lstmext.arrays import Array
from lstmext.errors import ModelError, listed
from lstmext.formats.bundle import version1, version2, version3
from lstmext.formats.common.entries import entry
from lstmext.io import json_text
from lstmext.io.files import replacing
from lstmext.ir.spec import Spec

ENTRY = "lstmext.json"
VERSION = 3

_READERS = {1: version1.read, 2: version2.read, 3: version3.read}


def write(spec: Spec, path: Path) -> None:
    with replacing(path) as file:
        np.savez(file, **to_arrays(spec))


def to_arrays(spec: Spec) -> dict[str, Any]:
    model, arrays = version3.write(spec)
    return {ENTRY: np.array(json.dumps({"version": VERSION, "model": model})), **arrays}


def from_arrays(arrays: Mapping[str, Any]) -> Spec:
    used: dict[str, Array] = {}

    def take(name: str) -> Array:
        if name not in arrays:
            raise ModelError(f"the bundle lacks its array {name}")
        return used.setdefault(name, np.asarray(arrays[name]))

    try:
        document = json_text.parse(str(arrays[ENTRY]), ModelError)
    except json.JSONDecodeError as cause:
        raise ModelError(f"the bundle's {ENTRY} entry is damaged ({cause})") from cause
    if (version := entry(document, "version", int)) not in _READERS:
        raise ModelError(
            f"the bundle has format version {version}, but this release reads up to {VERSION}; upgrade lstmext"
        )
    spec = _READERS[version](entry(document, "model"), take)
    if unused := set(arrays) - {ENTRY, *used}:
        raise ModelError(f"the bundle holds arrays that its model does not use: {listed(sorted(unused))}")
    return spec
