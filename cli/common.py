"""What the commands share: options, and turning a failure into one message."""

import os
import re
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import click

from lstmext import InputError, ModelError
from lstmext.backends import BACKENDS
from lstmext.errors import errors_go_to_a_terminal, printable
from lstmext.options import SPEECH
from lstmext.runtime.precisions import PRECISIONS

Function = TypeVar("Function", bound=Callable[..., object])

SECONDS_WITHOUT_A_BAR = 0.5
STANDARD_STREAM = Path("-")
PATH = click.Path(path_type=Path, allow_dash=True, readable=False)

model_argument = click.argument("model_path", metavar="MODEL", type=click.Path(path_type=Path))
select_option = click.option(
    "--select", metavar="PARTS", help="The parts of the file to chain, in order, such as 'embed,lstm,last,fc'."
)


def _numbers_by_name(context: click.Context, option: click.Parameter, settings: tuple[str, ...]) -> dict[str, float]:
    pairs = [setting.rpartition("=") for setting in settings]
    if not all(name for name, _, _ in pairs):
        raise click.BadParameter("it takes a name and a number, as in sr=16000")
    return {name: click.FLOAT(value, option, context) for name, _, value in pairs}


set_option = click.option(
    "--set",
    "constants",
    metavar="NAME=N",
    multiple=True,
    callback=_numbers_by_name,
    help="Fix a scalar input of the file, such as sr=16000.",
)
layout_option = click.option(
    "--batch-first/--time-major", default=None, help="Whether x is (batch, time, ...) or (time, batch, ...)."
)
backend_option = click.option(
    "--backend", type=click.Choice(BACKENDS), default="auto", show_default=True, help="Where to compute."
)
precision_option = click.option(
    "--precision",
    type=click.Choice(PRECISIONS),
    help="Permit matrix products in integers; full widens a narrow bundle.",
)
lengths_option = click.option("--lengths", type=PATH, metavar="F.npy", help="The steps in each row, as a .npy or .npz.")
state_option = click.option(
    "--state", type=PATH, metavar="F.npz", help="The h and c to start from, such as an earlier -o F.npz."
)
seconds_option = click.option(
    "--seconds", type=click.FloatRange(0, 3600), default=1.0, show_default=True, help="How long to time."
)
threads_option = click.option("--threads", type=click.IntRange(min=1), metavar="N", help="The most threads to use.")


def grouped(title: str, *options: Callable[[Any], Any]) -> Callable[[Function], Function]:
    """Options that --help lists together."""

    def decorate(command: Function) -> Function:
        for option in reversed(options):
            command = option(command)
            vars(vars(command)["__click_params__"][-1])["group"] = title
        return command

    return decorate


def scalers(scale_x: Path | None, scale_y: Path | None, allow_pickle: bool) -> list[object]:
    from lstmext.io.scalers import read_scaler

    return [path and read_scaler(path, allow_pickle) for path in (scale_x, scale_y)]


def refuse_to_replace(output: Path, sources: list[Path | None]) -> None:
    for source in filter(None, sources):
        with suppress(OSError):  # a file that is not there can't be lost
            if os.path.samestat(output.stat(), os.fstat(0) if source == STANDARD_STREAM else source.stat()):
                name = "the file on standard input" if source == STANDARD_STREAM else source
                raise InputError(f"the output would replace {name}; choose another name")


def time_unit(seconds: float) -> tuple[float, str]:
    """The factor and the name of the unit in which to show such a time."""
    return (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")


def echo(text: object, err: bool = False) -> None:
    """For any line that may hold a name from a file."""
    click.echo(printable(text), err=err)


def note(message: object) -> None:
    echo(f"Note: {message}", err=True)


@contextmanager
def progress() -> Iterator[Callable[[float], None]]:
    """The function takes the share that is done. A bar appears on a terminal once a run has proved long."""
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
    """Reports a bad file or argument with exit status 1 and no traceback, and each warning in one line."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.context_settings["help_option_names"] = ["-h", "--help"]

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """--segments may do without its number, and then a file that follows is no value of its."""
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
        except BrokenPipeError:
            raise  # click ends quietly, as other filters do
        except OSError as error:
            problem = f"{error.filename}: {error.strerror}" if error.filename else error
            raise click.ClickException(printable(problem)) from error
