"""The options for tables and sounds, which running, converting and comparing all take."""

from typing import Any

import click

from lstmext.options import SPEECH

from .common import PATH, grouped

COUNT, COUNT_OR_NONE = click.IntRange(min=1), click.IntRange(min=0)


def _switch(name: str, text: str) -> Any:
    """With a way to turn off one that a bundle keeps."""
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
