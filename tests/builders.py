"""Seeded weights and inputs, and the comparisons that tests share."""

import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import lstmext
from lstmext.backends.cpu import engine
from lstmext.ir.checks import prepare

import reference

# Rounding alone: float32 sums of a few hundred terms near 1, carried through a short recurrence.
TOLERANCE = {"float32": 3e-6, "float64": 1e-13}

on_the_cpu = pytest.mark.parametrize("backend", ["simd", "blas"])


def torch_weights(inputs=5, hidden=7, layers=1, bidirectional=False, bias=True, projection=0, seed=0):
    """A state dict with PyTorch's names and default initialisation."""
    rng, weights, outputs = np.random.default_rng(seed), {}, projection or hidden
    for layer in range(layers):
        width = outputs * (1 + bidirectional) if layer else inputs
        shapes = {"weight_ih": (4 * hidden, width), "weight_hh": (4 * hidden, outputs)}
        shapes |= {"bias_ih": (4 * hidden,), "bias_hh": (4 * hidden,)} if bias else {}
        shapes |= {"weight_hr": (projection, hidden)} if projection else {}
        for suffix in ("", "_reverse")[: 1 + bidirectional]:
            for name, shape in shapes.items():
                weights[f"{name}_l{layer}{suffix}"] = (rng.uniform(-1, 1, shape) / hidden**0.5).astype(np.float32)
    return weights


def torch_model(backend="auto", dtype=None, **sizes):
    return lstmext.LSTM.from_arrays(torch_weights(**sizes), backend=backend, dtype=dtype)


def model_of(spec, backend="auto", dtype=None):
    return lstmext.LSTM._from_prepared(prepare(spec, dtype), backend)


def normal(*shape, seed=1):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def random_call(model, steps, batch, ragged=False, seed=1):
    """Time-major x, a state and maybe lengths. The padding holds what would spoil any result that read it."""
    rng, tokens = np.random.default_rng(seed), model._spec.tokens
    x = rng.integers(tokens, size=(steps, batch)) if tokens else normal(steps, batch, model.input_size, seed=seed)
    shapes = model.output_shapes(x.shape, batch_first=False)[1:]
    state = tuple(rng.uniform(-1, 1, shape).astype(np.float32) for shape in shapes)
    lengths = rng.integers(0, steps + 1, batch) if ragged else None
    if ragged:
        x[np.arange(steps)[:, None] >= lengths] = -1 if tokens else np.nan
    return x, state, lengths


def flat(result):
    y, (h, c) = result
    return y, h, c


def assert_close(got, want, tolerance):
    for name, mine, theirs in zip("yhc", flat(got), flat(want), strict=True):
        assert mine.shape == np.shape(theirs), name
        np.testing.assert_allclose(mine, theirs, atol=tolerance, rtol=tolerance, equal_nan=False, err_msg=name)


def assert_same_bits(got, want):
    for name, mine, theirs in zip("yhc", flat(got), flat(want), strict=True):
        assert (mine.shape, mine.dtype) == (theirs.shape, theirs.dtype), name
        assert mine.tobytes() == theirs.tobytes(), name


def assert_matches_reference(model, x, state=None, lengths=None, batch_first=False, slack=1, **options):
    """Runs time-major x in the given layout, into a buffer of NaN, so that a missed element shows."""
    given = np.ascontiguousarray(x.swapaxes(0, 1)) if batch_first else x
    out = np.full(model.output_shapes(given.shape, batch_first=batch_first)[0], np.nan, model.dtype)
    y, final = model(given, state, lengths=lengths, batch_first=batch_first, out=out, **options)
    y = y.swapaxes(0, 1) if batch_first and not model._spec.pooled else y
    assert_close((y, final), reference.run(model._spec, x, state, lengths), slack * TOLERANCE[model.dtype.name])


def insist_on_threads():
    """For a script, which would otherwise hold its threads back on a busy machine."""
    engine.set_threads(3, 3, polite=False)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def run_script(script, preamble="from builders import *\n", **environment):
    """What a script prints in a process of its own, which has three threads however few cores there are."""
    tests = str(Path(__file__).parent)
    environment = os.environ | {"OMP_NUM_THREADS": "3", "PYTHONPATH": tests} | environment
    command = [sys.executable, "-c", preamble + script]
    return subprocess.run(command, env=environment, cwd=tests, stdout=subprocess.PIPE, check=True, timeout=120).stdout
