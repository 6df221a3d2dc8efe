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
from lstmext.ir.spec import FUNCTIONS, Activation, Dense, Embedding, Pooling

import reference
from builders import TOLERANCE, assert_close, assert_same_bits, model_of, random_call, torch_model
from strategies import SLACK, specs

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


def encode_activation(activation):
    return [FUNCTIONS.index(activation.function), activation.alpha, activation.beta]


def encode_cell(cell):
    yield from (cell.hidden_size, cell.output_size, cell.backward, [None, "input", "forget"].index(cell.derived_gate))
    for name in ("input_weights", "recurrent_weights", "bias", "peepholes", "norm_weights", "projection"):
        yield from counted(getattr(cell, name))
    yield from counted(cell.projection_bias)
    yield from (clip or math.inf for clip in (cell.gate_clip, cell.cell_clip, cell.projection_clip))
    yield from map(encode_activation, (cell.gate_activation, cell.candidate_activation, cell.output_activation))


def encode_stage(stage):
    match stage:
        case Embedding():
            return [0, len(stage.table), *counted(stage.table)]
        case Dense():
            return [1, len(stage.weights), *counted(stage.weights), *counted(stage.bias)]
        case Activation():
            return [2, 0, encode_activation(stage)]
        case Pooling():
            return [4, 1 if stage.keep == "last" else 2]
    cells = [part for cell in stage.cells for part in encode_cell(cell)]
    return [
        3,
        len(stage.cells),
        *cells,
        ["concat", "sum", "multiply", "average"].index(stage.merge),
        stage.reverse_output,
    ]


@pytest.fixture(scope="module")
def cases():
    """Each model with three calls: a batch on one thread, the same on three, and its first row alone."""
    found = []

    @settings(max_examples=80)
    @given(specs())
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
        spec, (x, (h, c), lengths) = model._spec, random_call(model, steps, batch, ragged=number % 3 == 0)
        stream += [model.dtype.itemsize, spec.tokens, spec.input_size, spec.output_size, len(spec.stages)]
        stream += [*(part for stage in spec.stages for part in encode_stage(stage)), 3]
        shapes = []
        for rows, threads in ((batch, 1), (batch, 3), (1, 1)):
            shapes.append(model.output_shapes(x[:, :rows].shape))
            arrays = x[:, :rows], None if lengths is None else lengths[:rows], h[:, :rows], c[:, :rows]
            stream += [steps, rows, threads, *(part for array in arrays for part in counted(array))]
            stream += map(math.prod, shapes[-1])
        expectations.append((model.dtype, shapes, reference.run(spec, x, (h, c), lengths)))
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
            for dtype, calls, want in expectations:
                arrays = [
                    [np.fromfile(results, dtype, math.prod(shape)).reshape(shape) for shape in call] for call in calls
                ]
                (y, (h, c)), threaded, row = ((y, (h, c)) for y, h, c in arrays)
                assert_close((y, (h, c)), want, SLACK * TOLERANCE[dtype.name])
                assert_same_bits(threaded, (y, (h, c)))
                assert_same_bits(row, (y[..., :1, :], (h[:, :1], c[:, :1])))
