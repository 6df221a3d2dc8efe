"""`lstmext bench`."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import click
import numpy as np

import lstmext
from lstmext.ir.summary import stage_flops

from .common import Command, backend_option, model_argument, select_option, threads_option

COUNT = click.IntRange(1, 10**9)


@click.command(cls=Command)
@model_argument
@select_option
@click.option("--steps", type=COUNT, default=100, show_default=True, help="The length of each sequence.")
@click.option("--batch", type=COUNT, default=1, show_default=True, help="The number of sequences.")
@backend_option
@threads_option
@click.option("--seconds", type=click.FloatRange(0, 3600), default=1.0, show_default=True, help="How long to time.")
def bench(
    model_path: Path, select: str | None, steps: int, batch: int, backend: str, threads: int | None, seconds: float
) -> None:
    """Time a model on random input, as a whole call and as a stream.

    \b
    Example:
      lstmext bench weights.npz --steps 500 --batch 8
    """
    model = lstmext.load(model_path, select=select, batch_first=False, backend=backend)
    spec, rng = model._spec, np.random.default_rng(0)
    if spec.tokens:
        x = rng.integers(spec.tokens, size=(steps, batch))
    else:
        x = rng.standard_normal((steps, batch, model.input_size)).astype(model.dtype)
    state = [np.zeros(shape, model.dtype) for shape in model.output_shapes(x.shape)[1:]]

    click.echo(f"{steps} steps of a batch of {batch}, on {model.backend} in {model.dtype}")
    _report(
        "call", partial(model, x, tuple(state), threads=threads), sum(stage_flops(spec, steps * batch, batch)), seconds
    )
    if spec.forward:
        step = model.stream(batch, state, threads=threads).step
        _report("step", partial(step, x[0]), sum(stage_flops(spec, batch, batch)), seconds)


def _report(name: str, call: Callable[[], object], flops: int, seconds: float) -> None:
    call()
    times: list[float] = []
    end = time.perf_counter() + seconds
    while len(times) < 5 or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    median, (low, *_, high) = statistics.median(times), statistics.quantiles(times, n=10, method="inclusive")
    scale, unit = (1e3, "ms") if median >= 1e-3 else (1e6, "us")
    click.echo(
        f"{name}: {median * scale:.2f} {unit} (median of {len(times)}; 80% took {low * scale:.2f} to "
        f"{high * scale:.2f}), {flops / median / 1e9:.1f} GFLOP/s"
    )
