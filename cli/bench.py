"""`lstmext bench`."""

import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import click
import numpy as np

from lstmext.arrays import Array
from lstmext.backends.layouts import features_of
from lstmext.backends.signature import alone_or_all
from lstmext.ir.program import Inlet
from lstmext.runtime.comparing import times_of
from lstmext.runtime.model import core_of

from . import flags
from .common import Command, time_unit
from .settings import ModelFile, take

COUNT = click.IntRange(1, 10**9)


@click.command(cls=Command)
@flags.model_argument
@flags.file_options
@click.option("--steps", type=COUNT, help="The length of each sequence; by default the file's own, or else 100.")
@click.option("--batch", type=COUNT, default=1, show_default=True, help="The number of sequences.")
@flags.backend_option
@flags.precision_option
@flags.threads_option
@flags.seconds_option
def bench(steps: int | None, batch: int, threads: int | None, seconds: float, **given: Any) -> None:
    """Time a model on random input, as a whole call and as a stream.

    \b
    Example:
      lstmext bench weights.npz --steps 500 --batch 8
    """
    model = take(ModelFile, given)._replace(batch_first=False).load()
    core = core_of(model)
    program = core.program
    xs = [_random_input(one, steps or one.port.steps or 100, batch, program.dtype) for one in program.inputs]
    layout = core.layout_of(xs)
    state = tuple(np.zeros(shape, model.dtype) for shape in (layout.h, layout.c))

    click.echo(f"{max(layout.steps)} steps of a batch of {batch}, on {core.arithmetic}")
    flops = sum(program.flops({clock: batch * layout.count(clock) for clock in program.clocks}))
    _report("call", partial(model, alone_or_all(xs), state, threads=threads), flops, seconds)
    if not program.looks_ahead:
        x_t = alone_or_all([x if port.kind == "vector" else x[0] for x, port in zip(xs, model.inputs, strict=True)])
        flops = sum(program.flops(dict.fromkeys(program.clocks, batch)))
        _report("step", partial(model.stream(batch, state, threads=threads).step, x_t), flops, seconds)


def _random_input(inlet: Inlet, steps: int, batch: int, dtype: str) -> Array:
    rng, shape = np.random.default_rng(0), (steps, batch, *features_of(inlet.port))[inlet.port.kind == "vector" :]
    return rng.integers(inlet.tokens, size=shape) if inlet.tokens else rng.standard_normal(shape).astype(dtype)


def _report(name: str, call: Callable[[], object], flops: int, seconds: float) -> None:
    call()
    times = times_of(call, seconds, fewest=5)
    median, (low, *_, high) = statistics.median(times), statistics.quantiles(times, n=10, method="inclusive")
    scale, unit = time_unit(median)
    click.echo(
        f"{name}: {median * scale:.2f} {unit} (median of {len(times)}; 80% took {low * scale:.2f} to "
        f"{high * scale:.2f}), {flops / median / 1e9:.1f} GFLOP/s"
    )
