"""Standard streams that are closed, full or broken."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lstmext import system


class _Messages(io.RawIOBase):
    """A message that can't be shown is no reason to stop the work, or to change its exit status."""

    def __init__(self, stream: Any) -> None:
        """`stream` is the raw one of sys.stderr. Only that knows how to write to a console on Windows."""
        self._stream = stream

    def write(self, data: Any) -> int:
        try:
            return int(self._stream.write(data) or 0)
        except OSError:
            return len(data)

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return 2

    def isatty(self) -> bool:
        return bool(self._stream.isatty())


@contextmanager
def guarded() -> Iterator[None]:
    """Make the standard streams safe for a whole command. A closed sys.stdin or sys.stdout stays None."""
    # An output file must not get a closed stream's number, and with it whatever a library prints.
    while (null := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(null, True)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            system.write_any_text(stream)
    buffer = sys.stderr.buffer if sys.stderr else io.FileIO(2, "w", closefd=False)
    messages = io.BufferedWriter(_Messages(getattr(buffer, "raw", buffer)))
    encoding = sys.stderr.encoding if sys.stderr else "utf-8"
    sys.stderr = io.TextIOWrapper(messages, encoding, "backslashreplace", line_buffering=True)
    try:
        yield
    except OSError as error:  # --help and --version print before a command can catch this
        sys.exit(f"Error: {error}")
    finally:
        try:
            print(end="", flush=True)
        except OSError:  # it has been reported, and would be again at exit
            os.dup2(null, 1)
