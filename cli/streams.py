"""Standard streams that are closed, full or broken."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class _Messages(io.FileIO):
    """A message that can't be shown is no reason to stop the work, or to change its exit status."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError:
            return len(data)


@contextmanager
def guarded() -> Iterator[None]:
    """Make the standard streams safe for a whole command. A closed sys.stdin or sys.stdout stays None."""
    # An output file must not get a closed stream's number, and with it whatever a library prints.
    while (null := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(null, True)
    messages = io.BufferedWriter(_Messages(2, "w", closefd=False))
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
