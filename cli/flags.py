"""The options that several commands take."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from lstmext.backends import BACKENDS
from lstmext.options import SPEECH
from lstmext.runtime.precisions import PRECISIONS

Callback = TypeVar("Callback", bound=Callable[..., object])

COUNT, COUNT_OR_NONE = click.IntRange(min=1), click.IntRange(min=0)
PATH = click.Path(path_type=Path, allow_dash=True, readable=False)


def grouped(title: str, *options: Callable[[Any], Any]) -> Callable[[Callback], Callback]:
    """Combine options into one decorator. --help lists them together under `title`."""

    def decorate(command: Callback) -> Callback:
        for option in reversed(options):
            command = option(command)
            vars(vars(command)["__click_params__"][-1])["group"] = title
        return command

    return decorate


model_argument = click.argument("path", metavar="MODEL", type=click.Path(path_type=Path))
_select_option = click.option(
    "--select", metavar="PARTS", help="The parts of the file to chain, in order, such as 'embed,lstm,last,fc'."
)


def _numbers_by_name(context: click.Context, option: click.Parameter, settings: tuple[str, ...]) -> dict[str, float]:
    pairs = [setting.rpartition("=") for setting in settings]
    if not all(name for name, _, _ in pairs):
        raise click.BadParameter("it takes a name and a number, as in sr=16000")
    return {name: click.FLOAT(value, option, context) for name, _, value in pairs}


_weights_option = click.option(
    "--weights", metavar="FILE", type=click.Path(path_type=Path), help="The weights for a Keras model's JSON."
)
_set_option = click.option(
    "--set",
    "constants",
    metavar="NAME=N",
    multiple=True,
    callback=_numbers_by_name,
    help="Fix a scalar input of the file, such as sr=16000.",
)
FILE_OPTIONS = (_select_option, _set_option, _weights_option)
file_options = grouped("Options", *FILE_OPTIONS)
layout_option = click.option(
    "--batch-first/--time-major", default=None, help="Whether x is (batch, time, ...) or (time, batch, ...)."
)
backend_option = click.option(
    "--backend", type=click.Choice(BACKENDS), default="auto", show_default=True, help="Where to compute."
)
precision_option = click.option(
    "--precision",
    type=click.Choice(PRECISIONS),
    help="Permit matrix products in integers; full widens a quantised bundle.",
)
lengths_option = click.option("--lengths", type=PATH, metavar="F.npy", help="The steps in each row, as a .npy or .npz.")
state_option = click.option(
    "--state", type=PATH, metavar="F.npz", help="The h and c to start from, such as an earlier -o F.npz."
)
seconds_option = click.option(
    "--seconds", type=click.FloatRange(0, 3600), default=1.0, show_default=True, help="How long to time."
)
threads_option = click.option("--threads", type=COUNT, metavar="N", help="The most threads to use.")


def _switch(name: str, text: str) -> Any:
    """Make a flag that also has a --no- form, which turns off one that a bundle keeps."""
    return click.option(f"--{name}/--no-{name}", default=None, help=text)


table_options = grouped(
    "Tables",
    click.option("--columns", metavar="A,B", help="The features, in the model's order."),
    click.option("--window", type=COUNT, metavar="N", help="Run each stretch of N rows by itself."),
    click.option("--hop", type=COUNT, metavar="N", help="The rows between windows, or the samples between frames."),
    click.option("--target", metavar="A,B", help="The columns that y predicts; prints the errors."),
    click.option("--lead", type=COUNT_OR_NONE, metavar="N", help="How far after a window's last row its target lies."),
    click.option("--forecast", type=COUNT_OR_NONE, metavar="N", help="Feed y back as x, and give the next N steps."),
    click.option("--id", metavar="COLUMN", help="The column that tells many series apart."),
    click.option("--static", metavar="A,B", help="Constant columns, for a model's vector input."),
    _switch("score", "Give an autoencoder's error on each window."),
    click.option("--fill", type=click.Choice(["linear", "last"]), help="Fill gaps in the features."),
    _switch("keep-order", "Take the rows as they stand, and not by date."),
    click.option("--decimal", type=click.Choice([".", ","]), help="The decimal mark, if the numbers don't show it."),
)
scaler_options = grouped(
    "Scalers",
    click.option("--scale-x", type=PATH, metavar="F", help="Scale the input: a .json or .npz of offset and scale."),
    click.option("--scale-y", type=PATH, metavar="F", help="Unscale the output with this scaler."),
    click.option("--allow-pickle", is_flag=True, help="Load a pickled scaler, which can run any code."),
)
sound_options = grouped(
    "Sound",
    click.option("--knobs", metavar="A,B", help="The settings of a plug-in model's knobs."),
    click.option("--gain", type=float, metavar="DB", help="Change the level of the sound that comes out."),
    click.option(
        "--segments", type=float, metavar="[P]", help=f"Give the times at which a probability passes P, or {SPEECH}."
    ),
    _switch("mono", "Mix the channels down."),
    click.option("--frame", type=COUNT, metavar="N", help="Make each step N samples; it needs --hop."),
    click.option("--rate", type=COUNT, metavar="HZ", help="The model's rate, if its file does not record it."),
)
