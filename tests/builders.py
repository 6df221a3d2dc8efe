"""Seeded weights and inputs, and the comparisons that tests share."""

import os
import re
import signal
import subprocess
import sys
import threading
import time
import tracemalloc
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import lstmext
from lstmext.backends.cpu import engine
from lstmext.backends.layouts import features_of, label
from lstmext.backends.signature import alone_or_all
from lstmext.batch import ledger
from lstmext.formats.common.chain import chain_of
from lstmext.ir.checks import prepare
from lstmext.ir.spec import Node, Output, Spec
from lstmext.ir.stages import Convolution, Dense, Input, Mask, Window
from lstmext.runtime import model as models

import reference

# Rounding alone: float32 sums of a few hundred terms near 1, carried through a short recurrence.
TOLERANCE = {"float32": 3e-6, "float64": 1e-13}
# Rounding leaves each value within half a step, of 127 in int8, and of about 4,000 for 128 like values in int16.
QUANTISED_TOLERANCE = {"int8": 0.06, "int16": 1e-3}

on_posix = pytest.mark.skipif(
    os.name != "posix", reason="it needs a fork, terminal, limit, file name or the like that Windows lacks"
)
on_the_cpu = pytest.mark.parametrize("backend", ["simd", "blas"])
in_each_precision = pytest.mark.parametrize("precision", ["int16", "int8"])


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


def time_major(weights, **options):
    return lstmext.LSTM.from_arrays(weights, **{"batch_first": False} | options)


def torch_model(backend="auto", dtype=None, precision=None, **sizes):
    return time_major(torch_weights(**sizes), backend=backend, dtype=dtype, precision=precision)


def headed_model(inputs=1, outputs=1, pooled=True, steps=None, batch_first=True, **sizes):
    """Cells and a dense head, on the last step or on each, as if built for so many steps."""
    width = sizes.get("hidden", 7) * (1 + sizes.get("bidirectional", False))
    weights = {f"rnn.{name}": 3 * value for name, value in torch_weights(inputs, **sizes).items()}
    weights |= {"fc.weight": normal(outputs, width) / 2, "fc.bias": normal(outputs) / 9}
    spec = spec_of(lstmext.LSTM.from_arrays(weights, select="rnn,last,fc" if pooled else "rnn,fc"))
    nodes = (Node(Input("x", "sequence", inputs, steps)), *spec.nodes[1:])
    return model_of(replace(spec, nodes=nodes, batch_first=batch_first))


def outputs_in(folder):
    """All that a job's folder holds, hidden files too, but for its ledger."""
    return sorted(set(os.listdir(folder)) - {ledger.NAME})


def lstmext_command(line, status=0):
    from click.testing import CliRunner

    from lstmext.cli.main import main

    result = CliRunner().invoke(main, line.split(), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def model_of(spec, backend="auto", dtype=None, precision=None):
    return models.model_of(prepare(spec, dtype, bool(spec.batch_first)), backend, precision)


def lone_product(weights, bias=None):
    """A model whose y is one narrow product of x. The cell beside it is there because a model needs one."""
    spec = chain_of([torch_layer(inputs=weights.shape[1], hidden=1)], False)
    nodes, outputs = (*spec.nodes, Node(Dense(weights, bias), (0,))), (Output("y", len(spec.nodes)),)
    return model_of(replace(spec, nodes=nodes, outputs=outputs, precision=weights.values.dtype.name))


def spec_of(model):
    return models.core_of(model).spec


def program_of(model):
    return models.core_of(model).program


def torch_layer(**sizes):
    return spec_of(torch_model(**sizes)).layers[0]


def masked_chain(output, value, *head):
    """torch_model's layer under a mask, and then some stages."""
    layer = replace(torch_layer(), masked=output)
    nodes = [Node(Input("x", "sequence", 5)), Node(Mask(value), (0,)), Node(layer, (0, 1))]
    nodes += [Node(stage, (place,)) for place, stage in enumerate(head, 2)]
    return Spec(tuple(nodes), (Output("y", len(nodes) - 1),), batch_first=False)


def fourier_basis(size, taps=None, cosines=1, sines=-1):
    """Filters under an uneven window, small enough that a frame's sums are near 1."""
    taps = taps or size
    angles = 2 * np.pi / size * (np.outer(np.arange(size // 2 + 1), np.arange(taps)) % size)
    halves = [np.cos(angles)] * cosines + [sines * np.sin(angles)] * abs(sines)
    return np.concatenate(halves) * np.random.default_rng(size).uniform(-1, 1, taps) / taps**0.5


def spectrum_network(filters, positions=None):
    """Its y is the filters' sums, over time or inside a step. A model needs the cell beside them."""
    outputs, taps = filters.shape
    convolution = Convolution(filters[..., None], normal(outputs), Window(taps, 13, positions=positions))
    spec = chain_of([torch_layer(inputs=positions or 1, hidden=1)], False)
    return replace(spec, nodes=(*spec.nodes, Node(convolution, (0,))), outputs=(Output("y", len(spec.nodes)),))


def each(value):
    """Inputs or outputs, as a tuple even of one."""
    return value if isinstance(value, tuple) else (value,)


def named(letter, value):
    """As in an .npz."""
    return {label(letter, number, len(each(value))): part for number, part in enumerate(each(value))}


def mapped(function, value, ports):
    """function(array, whether it has a time axis) of each input or output."""
    return alone_or_all([function(part, port.kind != "vector") for part, port in zip(each(value), ports, strict=True)])


def swapped(value, ports):
    return mapped(lambda part, timed: np.ascontiguousarray(part.swapaxes(0, 1)) if timed else part, value, ports)


def rows_of(value, ports, rows):
    """Of time-major inputs or outputs."""
    return mapped(lambda part, timed: part[:, rows] if timed else part[rows], value, ports)


def steps_of(value, ports, steps):
    return mapped(lambda part, timed: part[steps] if timed else part, value, ports)


def normal(*shape, seed=1):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def first_that_fits(check, candidates):
    for candidate in candidates:
        with suppress(lstmext.InputError):
            return candidate, check(candidate)
    raise AssertionError("the model takes none of these")


def random_call(model, steps, batch, ragged=False, seed=1):
    """Time-major x, a state and maybe lengths. The padding holds what would spoil any result that read it.

    Inputs differ in length if they may. A model that can't take so many steps gets those that it was built for.
    """
    rng, spec, program = np.random.default_rng(seed), spec_of(model), program_of(model)
    signature, ports = models.core_of(model).signature, model.inputs

    def shapes(counts):
        return tuple(
            (n, batch, *features_of(port))[port.kind == "vector" :] for n, port in zip(counts, ports, strict=True)
        )

    counts = ([steps + number for number in range(len(ports))], [steps] * len(ports), [port.steps for port in ports])
    shapes, layout = first_that_fits(lambda shapes: signature.layout(shapes, False), map(shapes, counts))
    xs = [
        rng.integers(one.tokens, size=shape) if one.tokens else normal(*shape, seed=seed + number)
        for number, (one, shape) in enumerate(zip(program.inputs, shapes, strict=True))
    ]
    for stage, reads in spec.nodes:
        if isinstance(stage, Mask):
            xs[reads[0]][rng.random(shapes[reads[0]][:2]) < 0.35] = stage.value
    state = tuple(rng.uniform(-1, 1, shape).astype(np.float32) for shape in (layout.h, layout.c))
    if not ragged:
        return alone_or_all(xs), state, None

    own = [
        None if port.kind == "vector" else rng.integers(0, n + 1, batch)
        for n, port in zip(layout.steps, ports, strict=True)
    ]
    shared = next((part for part in own if part is not None), None)
    candidates = (alone_or_all(own), shared, None)
    lengths, by_input = first_that_fits(lambda one: one is None or signature.convert_lengths(one, layout), candidates)
    for x, port, ends in zip(xs, ports, () if lengths is None else by_input, strict=False):
        if ends is not None and (port.kind == "tokens" or not program.takes_lengths):
            x[np.arange(len(x))[:, None] >= ends] = -1 if port.kind == "tokens" else np.nan
    return alone_or_all(xs), state, lengths


def lengths_of(lengths, rows):
    return None if lengths is None else alone_or_all([None if part is None else part[rows] for part in each(lengths)])


def flat(result):
    y, (h, c) = result
    return *each(y), h, c


def pairs(got, want):
    names = [*(f"y{number}" for number in range(len(each(got[0])))), "h", "c"]
    return zip(names, flat(got), flat(want), strict=True)


def assert_close(got, want, tolerance):
    for name, mine, theirs in pairs(got, want):
        assert mine.shape == np.shape(theirs), name
        np.testing.assert_allclose(mine, theirs, atol=tolerance, rtol=tolerance, equal_nan=False, err_msg=name)


def assert_same_bits(got, want):
    for name, mine, theirs in pairs(got, want):
        assert (mine.shape, mine.dtype) == (theirs.shape, theirs.dtype), name
        assert mine.tobytes() == theirs.tobytes(), name


def assert_matches_reference(model, x, state=None, lengths=None, batch_first=False, slack=1, **options):
    """Runs time-major x in the given layout, into a buffer of NaN, so that a missed element shows."""
    given = swapped(x, model.inputs) if batch_first else x
    shapes = model.output_shapes(mapped(lambda part, _: part.shape, given, model.inputs), batch_first=batch_first)[0]
    out = alone_or_all(
        [np.full(shape, np.nan, model.dtype) for shape in (shapes if len(model.outputs) > 1 else [shapes])]
    )
    y, final = model(given, state, lengths=lengths, batch_first=batch_first, out=out, **options)
    y = swapped(y, model.outputs) if batch_first else y
    assert_close((y, final), reference.run(spec_of(model), x, state, lengths), slack * TOLERANCE[model.dtype.name])


def insist_on_threads():
    """For a script, which would otherwise hold its threads back on a busy machine."""
    engine.set_threads(3, 3, polite=False)


def interrupt_when(condition):
    """Has this process get Ctrl-C. On Windows, only a console can send that from outside."""

    def interrupt():
        wait_until(condition)
        os.kill(os.getpid(), signal.SIGINT) if os.name == "posix" else signal.raise_signal(signal.SIGINT)

    threading.Thread(target=interrupt, daemon=True).start()


def interrupt_after(seconds):
    deadline = time.monotonic() + seconds
    interrupt_when(lambda: time.monotonic() > deadline)


def interruptible(*arguments):
    """The command for an lstm-run that gets Ctrl-C once there is a file called `stop`."""
    script = f"""import sys; sys.path.append({str(Path(__file__).parent)!r})
from builders import *; from lstmext.cli.start import lstm_run
interrupt_when(Path("stop").exists); lstm_run()"""
    return [sys.executable, "-c", script, *arguments]


def link(path, target):
    """Windows lets only some users make a symbolic link, and Wine only pretends to."""
    with suppress(OSError):
        Path(path).symlink_to(target)
    if not Path(path).is_symlink():
        pytest.skip("needs symbolic links")


def as_on_posix(message):
    """Windows has its own separator, and its own words for a missing file."""
    return re.sub("(File|Path) not found", "No such file", message.replace(os.sep, "/"))


def limiting(name, most):
    """A preexec_fn that sets one of POSIX's limits."""
    import resource

    return lambda: resource.setrlimit(getattr(resource, f"RLIMIT_{name}"), (most, most))


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@contextmanager
def within_megabytes(most):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < most << 20
    finally:
        tracemalloc.stop()


def run_script(script, preamble="from builders import *\n", **environment):
    """What a script prints in a process of its own, which has three threads however few cores there are."""
    tests = str(Path(__file__).parent)
    environment = os.environ | {"OMP_NUM_THREADS": "3", "PYTHONPATH": tests} | environment
    command = [sys.executable, "-c", preamble + script]
    done = subprocess.run(command, env=environment, cwd=tests, stdout=subprocess.PIPE, check=True, timeout=120)
    return done.stdout.replace(os.linesep.encode(), b"\n")
