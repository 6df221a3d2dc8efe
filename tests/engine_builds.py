"""Builds the engine into tests/c/driver.c, sends it models and calls, and checks what it gives."""

import math
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from lstmext.backends.cpu import engine
from lstmext.backends.cpu.describing import MATRICES, describe
from lstmext.backends.signature import alone_or_all
from lstmext.ir.quantised import Quantised
from lstmext.ir.quantising import with_precision
from lstmext.ir.stages import Dense
from lstmext.runtime.model import core_of

import reference
from builders import (
    QUANTISED_TOLERANCE,
    TOLERANCE,
    assert_close,
    assert_same_bits,
    each,
    lengths_of,
    program_of,
    random_call,
    rows_of,
    spec_of,
)
from strategies import SLACK

ROOT = Path(__file__).parents[1]
SHARING = re.compile(r"sharing (\d) (\d+) (\d)\n")


def counted(array):
    return [0] if array is None else [array.size, array]


def encode_array(name, array):
    if isinstance(array, Quantised):
        return [array.values.itemsize, *counted(array.values), *counted(array.scales), *counted(array.input_scales)]
    return [0, *counted(array), 0, 0] if name in MATRICES else counted(array)


def numbers_in(struct):
    """In the order of its fields."""
    parts = struct.values() if isinstance(struct, dict) else struct
    return (
        [number for part in parts for number in numbers_in(part)]
        if isinstance(struct, dict | list | tuple)
        else [struct]
    )


def encode_model(model):
    description = describe(program_of(model))
    yield from (model.dtype.itemsize, *numbers_in(description.outline), *counted(description.memory))
    yield from numbers_in([clock | {"most": min(clock["most"], 2**53)} for clock in description.clocks])
    for values in description.constants:
        yield from (*values.shape, *counted(values))
    yield from numbers_in(description.outputs)
    for sweep in description.passes:
        yield from (sweep.phase, sweep.clock, sweep.backward, sweep.steps_for_y, len(sweep.ops))
        for spec, arrays in sweep.ops:
            yield from (*numbers_in(spec), *(part for pair in arrays.items() for part in encode_array(*pair)))


def encode_call(model, x, state, lengths, threads):
    """Returns it, and the shapes of its results."""
    signature = core_of(model).signature
    layout = signature.layout(tuple(part.shape for part in each(x)), False)
    ends = [None] * len(layout.x) if lengths is None else signature.convert_lengths(lengths, layout)
    words = [layout.rows, threads, len(layout.x)]
    for port, part, steps, own in zip(model.inputs, each(x), layout.steps, ends, strict=True):
        words += [port.kind == "tokens", port.kind != "vector", port.width, steps]
        words += [*counted(np.maximum(part, 0) if port.kind == "tokens" else part), *counted(own)]
    words += [*counted(state[0]), *counted(state[1])]
    for port, form in zip(model.outputs, layout.y, strict=True):
        words += [port.kind != "vector", port.width, math.prod(form.shape)]
    return [*words, state[0].size, state[1].size], [*(form.shape for form in layout.y), layout.h, layout.c]


def expected(model, x, state, lengths):
    """The reference's results, their tolerance, and the very y that is wanted, if any.

    A quantised product is exact, so with no bias every CPU has to give this one's bits.
    """
    spec = with_precision(spec_of(model), None)
    if model.precision and isinstance(spec.nodes[-1].stage, Dense):
        y = model(x, state, lengths=lengths)[0]
        return (y, reference.run(spec, x, state, lengths)[1]), SLACK * TOLERANCE["float32"], y
    tolerance = QUANTISED_TOLERANCE.get(model.precision, SLACK * TOLERANCE[model.dtype.name])
    return reference.run(spec, x, state, lengths), tolerance, None


def encoded(found, threads=3):
    """Each model with three calls: a batch on one thread, the same on several, and its first row alone."""
    stream, expectations = [], []
    for number, (model, steps, batch) in enumerate(found):
        x, (h, c), lengths = random_call(model, steps, batch, ragged=number % 3 == 0)
        stream += [*encode_model(model), 3]
        calls = []
        for rows, count in ((slice(None), 1), (slice(None), threads), (slice(1), 1)):
            some_x, ends = rows_of(x, model.inputs, rows), lengths_of(lengths, rows)
            words, shapes = encode_call(model, some_x, (h[:, rows], c[:, rows]), ends, count)
            stream += words
            calls.append(shapes)
        expectations.append((model, calls, expected(model, x, (h, c), lengths)))
    return np.concatenate([np.ravel(part) for part in (*stream, 0)], dtype=np.float64).tobytes(), expectations


def is_run(source, kernels):
    family, _, kind = source.stem.rpartition("_")
    return kind not in ("f32", "f64", "int") or any(family == pair[kind == "int"] for pair in kernels)


def build(compiler, kernels, folder):
    """Kernels take long to compile, so those that won't be run are only read, and then left out."""

    def compile_one(source):
        target = folder / f"{source.stem}.o"
        flags = ["-std=c11", "-ffp-contract=off", "-Wall", "-Wextra", "-Werror", f"-I{ROOT / 'src_c'}"]
        if not is_run(source, kernels):
            subprocess.run([*compiler.split(), *flags, "-fsyntax-only", source], check=True)
            return None
        subprocess.run([*compiler.split(), *flags, "-c", source, "-o", target], check=True)
        return target

    with ThreadPoolExecutor(2) as pool:
        objects = list(pool.map(compile_one, [*(ROOT / "src_c").rglob("*.c"), ROOT / "tests" / "c" / "driver.c"]))
    linking = ["-lm", "-pthread", "-Wl,--unresolved-symbols=ignore-in-object-files", "-no-pie"]
    subprocess.run([*compiler.split(), *filter(None, objects), *linking, "-o", folder / "driver"], check=True)
    return folder / "driver"


def check(command, stream, expectations, path):
    """Returns each (split, threads, assisted) that a call had."""
    with path.open("w+b") as results:
        ended = subprocess.run(command, input=stream, stdout=results, stderr=subprocess.PIPE, timeout=600)
        told = ended.stderr.decode()
        assert ended.returncode == 0, SHARING.sub("", told)
        results.seek(0)
        for model, calls, (want, tolerance, exact_y) in expectations:
            arrays = [[np.fromfile(results, model.dtype, math.prod(n)).reshape(n) for n in call] for call in calls]
            (y, (h, c)), threaded, row = ((alone_or_all(ys), (h, c)) for *ys, h, c in arrays)
            assert_close((y, (h, c)), want, tolerance)
            assert exact_y is None or np.array_equal(y, exact_y)
            assert_same_bits(threaded, (y, (h, c)))
            assert_same_bits(row, (rows_of(y, model.outputs, slice(1)), (h[:, :1], c[:, :1])))
    return {
        (engine.SPLITS[int(split)], int(threads), helped == "1") for split, threads, helped in SHARING.findall(told)
    }
