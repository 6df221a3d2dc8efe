"""The C engine built in other ways: for every instruction set, with sanitizers, and without OpenMP.

Needs Debian's clang, libomp-dev, gcc-aarch64-linux-gnu, qemu-user and libsimde-dev, on x86-64.
"""

import math
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings

from lstmext.backends import cpu
from lstmext.backends.cpu.describing import describe
from lstmext.backends.signature import alone_or_all
from lstmext.runtime.model import core_of

import reference
from builders import (
    TOLERANCE,
    assert_close,
    assert_same_bits,
    each,
    lengths_of,
    model_of,
    program_of,
    random_call,
    rows_of,
    spec_of,
    torch_model,
)
from strategies import SLACK, chains, networks

pytestmark = pytest.mark.builds
ROOT = Path(__file__).parents[2]
SANITIZE = "-O1 -fsanitize=address,undefined -fno-sanitize-recover=all"
EMULATE = "" if "avx512" in cpu.families() else "-DLSTMEXT_EMULATE_AVX512 -Wno-psabi"

# The compiler, what runs its program, and the families to run.
BUILDS = {
    "neon": ("aarch64-linux-gnu-gcc -O2 -fopenmp -static", ["qemu-aarch64"], ["neon", "generic"]),
    "avx512": (f"gcc -O1 -fopenmp {EMULATE}", [], ["avx512"]),
    "sanitizers": (f"gcc {SANITIZE} -fopenmp", [], cpu.families()),
    "clang": ("clang -O2 -fopenmp", [], cpu.families()),
    "no OpenMP": ("gcc -O2", [], cpu.families()[:1]),
}


def counted(array):
    return [0] if array is None else [array.size, array]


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
        yield from (sweep.phase, sweep.clock, sweep.backward, len(sweep.ops))
        for spec, arrays in sweep.ops:
            yield from (*numbers_in(spec), *(part for array in arrays.values() for part in counted(array)))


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


@pytest.fixture(scope="module")
def cases():
    """Each model with three calls: a batch on one thread, the same on three, and its first row alone."""
    found = []

    @settings(max_examples=200)
    @given(chains() | networks() | networks())
    def add_random_spec(spec):
        found.append((model_of(spec, dtype=("float32", "float64")[len(found) % 2]), 4, 1 + len(found) % 9))

    add_random_spec()
    for batch in range(1, 15):  # every tile, for each family's panels
        found += [(torch_model(inputs=batch, hidden=hidden), 3, batch) for hidden in (batch, 8 * batch + 3)]
    found += [
        (torch_model(hidden=60, layers=2), 30, 70),
        (torch_model(hidden=130, layers=2, bidirectional=True), 70, 2),
        (torch_model(hidden=70, layers=3), 200, 1),
        (torch_model(inputs=40, hidden=401, projection=300), 30, 1),
    ]
    stream, expectations = [], []
    for number, (model, steps, batch) in enumerate(found):
        x, (h, c), lengths = random_call(model, steps, batch, ragged=number % 3 == 0)
        stream += [*encode_model(model), 3]
        calls = []
        for rows, threads in ((slice(None), 1), (slice(None), 3), (slice(1), 1)):
            some_x, ends = rows_of(x, model.inputs, rows), lengths_of(lengths, rows)
            words, shapes = encode_call(model, some_x, (h[:, rows], c[:, rows]), ends, threads)
            stream += words
            calls.append(shapes)
        expectations.append((model, calls, reference.run(spec_of(model), x, (h, c), lengths)))
    return np.concatenate([np.ravel(part) for part in (*stream, 0)], dtype=np.float64).tobytes(), expectations


def build(compiler, folder):
    def compile_one(source):
        target = folder / f"{source.stem}.o"
        flags = ["-std=c11", "-ffp-contract=off", "-Wall", "-Wextra", "-Werror", f"-I{ROOT / 'src_c'}"]
        subprocess.run([*compiler.split(), *flags, "-c", source, "-o", target], check=True)
        return target

    with ThreadPoolExecutor(2) as pool:
        objects = list(pool.map(compile_one, [*(ROOT / "src_c").rglob("*.c"), ROOT / "tests" / "c" / "driver.c"]))
    subprocess.run([*compiler.split(), *objects, "-lm", "-o", folder / "driver"], check=True)
    return folder / "driver"


@pytest.mark.parametrize("name", BUILDS)
def test_matches_the_reference_with_the_same_bits(tmp_path, cases, name):
    (compiler, launcher, families), (stream, expectations) = BUILDS[name], cases
    driver = build(compiler, tmp_path)
    for family in families:
        with (tmp_path / "results").open("w+b") as results:
            subprocess.run([*launcher, driver, family], input=stream, stdout=results, check=True)
            results.seek(0)
            for model, calls, want in expectations:
                arrays = [[np.fromfile(results, model.dtype, math.prod(n)).reshape(n) for n in call] for call in calls]
                (y, (h, c)), threaded, row = ((alone_or_all(ys), (h, c)) for *ys, h, c in arrays)
                assert_close((y, (h, c)), want, SLACK * TOLERANCE[model.dtype.name])
                assert_same_bits(threaded, (y, (h, c)))
                assert_same_bits(row, (rows_of(y, model.outputs, slice(1)), (h[:, :1], c[:, :1])))
