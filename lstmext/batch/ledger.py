"""A hidden file in a job's output folder that says what made each output, so that resuming keeps only the right ones.

It has a line of JSON for each output, and a later line counts over an earlier one. Jobs only append, so they can share
it. An output whose line is lost is merely made again.
"""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Iterable
from contextlib import suppress

import numpy as np

from lstmext import __version__, system
from lstmext.formats import bundle
from lstmext.io.files import replacing
from lstmext.options import Options
from lstmext.runtime.core import Core

NAME = ".lstmext-ledger"


def job_digest(core: Core, options: Options) -> str:
    """Hash all that decides an output except its input. The bundle covers the scalers, layout and precision."""
    digest = hashlib.sha256(repr((__version__, core.backend, options)).encode())
    for array in bundle.to_arrays(core.spec).values():
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()[:24]


def origin_of(job: str, source: str, status: os.stat_result) -> str:
    """Identify a job and its input. Unlike the mtime, the time of the last change is not one that a copy sets back."""
    return f"{job} {status.st_size} {status.st_mtime_ns} {system.changed_at(source, status)}"


def _version(output: os.stat_result) -> str:
    return f"{output.st_size} {output.st_mtime_ns}"


class Ledger:
    def __init__(self, folder: str) -> None:
        self._path = os.path.join(folder, NAME)
        self._entries: dict[str, tuple[str, str]] = {}  # for each output's name, its origin and its version
        self._lines = 0
        with suppress(OSError), open(self._path, "rb") as file:
            for line in file:
                self._lines += 1
                with suppress(ValueError, TypeError, RecursionError):  # a job may be killed in the middle of a line
                    name, origin, version = json.loads(line)
                    self._entries[name] = origin, version

    def origin(self, name: str, status: os.stat_result | None) -> str | None:
        """Return what made this file, or None if no job did or the file has changed since."""
        origin, version = self._entries.get(name, (None, None))
        return origin if status and version == _version(status) else None

    def record(self, outputs: Iterable[tuple[str, str]]) -> None:
        """Note outputs that have just been written, each given as its path and its origin."""
        made = {}
        for path, origin in outputs:
            with suppress(OSError):
                made[os.path.basename(path)] = origin, _version(os.stat(path))
        if made:
            with suppress(OSError), open(self._path, "ab", buffering=0) as file:
                file.write(_text(made))

    def tidy(self) -> None:
        """Drop the lines that later ones have outdated, once they are most of the file."""
        if self._lines > 3 * len(self._entries) + 1000:
            with suppress(OSError), replacing(self._path) as file:
                file.write(_text(self._entries))


def _text(entries: dict[str, tuple[str, str]]) -> bytes:
    """Each line begins with its newline, so that one that was cut short spoils no other."""
    return "".join(f"\n{json.dumps([name, *entry])}" for name, entry in entries.items()).encode()
