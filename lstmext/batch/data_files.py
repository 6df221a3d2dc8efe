"""One table or sound of a batch job, from its file to its output."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from lstmext.batch import tabular
from lstmext.batch.recipe import Recipe, source_of
from lstmext.batch.sounds import SoundRun, gives_sound
from lstmext.io import npy, sound
from lstmext.io.files import replacing
from lstmext.ir.program import Program
from lstmext.runtime.core import Core


def output_suffix(program: Program, recipe: Recipe, suffix: str) -> str:
    """For an input that ends in `suffix`."""
    if source_of(suffix) == "array":
        return ".npy"
    return suffix.lower() if source_of(suffix) == "sound" and gives_sound(program, recipe) else ".csv"


def run(core: Core, source: str, output: str, recipe: Recipe, threads: int | None, pause: Callable[[], None]) -> None:
    """`pause` may raise, between pieces, to stop."""
    if source_of(source) == "sound":
        with sound.opened(source) as opened:
            running = SoundRun(core, opened, recipe, threads)
            with replacing(output) as file:
                running.write(file, output, running.results(pause))
                pause()
        return
    table = tabular.read(core, source, recipe)
    pieces = tabular.results(core, table, recipe, threads, pause)
    with replacing(output) as file:
        if source_of(output) == "table":
            tabular.write_csv(file, output, table, pieces, recipe, pause)
        else:
            npy.write(file, np.concatenate([piece.y for piece in pieces]))
        pause()
