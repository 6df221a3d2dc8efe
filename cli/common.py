"""What the commands share: messages, progress bars, and turning a failure into one line."""

import errno
import os
import re
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import click

from lstmext import InputError, ModelError, system
from lstmext.errors import errors_go_to_a_terminal, printable
from lstmext.io.files import identity
from lstmext.options import SPEECH

SECONDS_WITHOUT_A_BAR = 0.5
STANDARD_STREAM = Path("-")


def refuse_to_replace(output: Path, sources: list[Path | None]) -> None:
    for source in filter(None, sources):
        with suppress(OSError):  # a file that is not there can't be lost
            status = os.fstat(0) if source == STANDARD_STREAM else source.stat()
            if identity(output, output.stat()) == identity(source, status):
                name = "the file on standard input" if source == STANDARD_STREAM else source
                raise InputError(f"the output would replace {name}; choose another name")


def in_words(error: Exception) -> str:
    """Python would give an OSError's number, and its file's name in quotes."""
    return f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and error.filename else str(error)


def time_unit(seconds: float) -> tuple[float, str]:
    """Return the factor and the name of the unit in which to show such a time."""
    return (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")


def echo(text: object, err: bool = False) -> None:
    """Print a line with its control codes escaped, since it may hold a name from a file."""
    click.echo(printable(text), err=err)


def note(message: object) -> None:
    echo(f"Note: {message}", err=True)


@contextmanager
def progress() -> Iterator[Callable[[float], None]]:
    """Yield a function that takes the share that is done. A bar appears on a terminal once a run has proved long."""
    start, bars = time.monotonic(), list[Any]()
    is_seen = errors_go_to_a_terminal()
    with ExitStack() as stack:

        def advance(done: float) -> None:
            if is_seen and not bars and time.monotonic() - start > SECONDS_WITHOUT_A_BAR:
                bars.append(stack.enter_context(click.progressbar(length=1000, file=sys.stderr)))
            for bar in bars:
                bar.update(round(1000 * done) - bar.pos)

        yield advance
        if bars:
            advance(1)


class Command(click.Command):
    """A command that reports a bad file or argument with status 1 and no traceback, and each warning in one line."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.context_settings["help_option_names"] = ["-h", "--help"]

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Give a bare --segments its default, so that click does not take the file after it for its number."""
        pairs = zip(args, [*args[1:], ""], strict=False)
        args = [
            f"{word}={SPEECH}" if word == "--segments" and not re.fullmatch(r"[-+.\de]+", after) else word
            for word, after in pairs
        ]
        return super().parse_args(ctx, args)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        groups: dict[str, list[tuple[str, str]]] = {}
        for option in self.get_params(ctx):
            if isinstance(option, click.Option) and (record := option.get_help_record(ctx)):
                groups.setdefault(getattr(option, "group", "Options"), []).append(record)
        for title, records in groups.items():
            with formatter.section(title):
                formatter.write_dl(records)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with warnings.catch_warnings():
                warnings.showwarning = lambda message, *_, **__: note(message)
                return super().invoke(ctx)
        except (ModelError, InputError, MemoryError) as error:
            raise click.ClickException(str(error) or "out of memory") from error
        except OSError as error:
            if system.is_broken_pipe(error):  # click ends quietly on this, as other filters do
                raise BrokenPipeError(errno.EPIPE, error.strerror) from error
            raise click.ClickException(printable(in_words(error))) from error
