"""Times tiny cells as audio programs run them: one input, one LSTM layer and a dense head of one output.

The engine is called from Python, and generated C from a loop in C. All are built with -march=native unless told.
"""

import argparse
import ctypes
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

import lstmext

from peer_models import Array
from timing import in_turns

SIZES = (8, 16, 20, 32, 40)
LEVELS = ("-O3", "-O2", "-Os")
SAMPLES, BLOCK = 4096, 64
WAYS = {"blocks": f"blocks of {BLOCK}", "samples": "each sample"}
Call = Callable[[], Array]

LOOPS = f"""
#include "m.h"
static m_session session;
void blocks(const float *x, float *y) {{
    m_reset(&session);
    for (size_t at = 0; at < {SAMPLES}; at += {BLOCK}) m_run(&session, x + at, {BLOCK}, y + at);
}}
void samples(const float *x, float *y) {{
    m_reset(&session);
    for (size_t at = 0; at < {SAMPLES}; at++) m_step(&session, x + at, y + at);
}}
"""
GENERATE = """
import sys, pathlib, lstmext
assert pathlib.Path(lstmext.__file__).is_relative_to(sys.argv[1]), f"no build of lstmext in {sys.argv[1]}"
for path in map(pathlib.Path, sys.argv[2:]):
    lstmext.generate_c(lstmext.load(path, select="lstm,head"), path.parent / "older", name="m")
"""


def save_model(hidden: int, path: Path) -> None:
    shapes = {
        "lstm.weight_ih_l0": (4 * hidden, 1),
        "lstm.weight_hh_l0": (4 * hidden, hidden),
        "lstm.bias_ih_l0": (4 * hidden,),
        "lstm.bias_hh_l0": (4 * hidden,),
        "head.weight": (1, hidden),
        "head.bias": (1,),
    }
    random, bound = np.random.default_rng(hidden), hidden**-0.5
    weights = {name: random.uniform(-bound, bound, shape).astype(np.float32) for name, shape in shapes.items()}
    path.parent.mkdir()
    np.savez(path, allow_pickle=False, **weights)


def with_engine(model: lstmext.LSTM, x: Array, block: int) -> Call:
    stream, y = model.stream(threads=1), np.empty_like(x)
    pairs = [(x[at : at + block], y[at : at + block]) for at in range(0, SAMPLES, block)]

    def call() -> Array:
        stream.reset()
        for part, out in pairs:
            stream.feed(part, out=out)
        return y

    return call


def with_generated_c(folder: Path, command: list[str], label: str, x: Array) -> dict[str, Call]:
    """A call for each way. The loops are compiled apart from the model, as a host program's are."""
    built = folder / f"m{command[-1]}.so"
    (folder / "loops.c").write_text(LOOPS)
    flags = ["-std=c99", "-shared", "-fPIC", "-Wl,-Bsymbolic"]
    subprocess.run([*command, *flags, folder / "m.c", folder / "loops.c", "-o", built, "-lm"], check=True)
    library = ctypes.CDLL(str(built))

    def looping(function: str) -> Call:
        y = np.full_like(x, np.nan)
        loop, arguments = library[function], [ctypes.c_void_p(array.ctypes.data) for array in (x, y)]

        def call() -> Array:
            loop(*arguments)
            return y

        return call

    return {f"{label}, {way}": looping(function) for function, way in WAYS.items()}


def measure(path: Path, compiler: list[str], older: bool) -> dict[str, float]:
    """In ns per sample."""
    x = np.random.default_rng(0).uniform(-1, 1, (SAMPLES, 1)).astype(np.float32)
    model = lstmext.load(path, select="lstm,head")
    calls = {f"engine, blocks of {block}": with_engine(model, x, block) for block in (BLOCK, SAMPLES)}
    lstmext.generate_c(model, path.parent, name="m")
    for level in LEVELS:
        calls |= with_generated_c(path.parent, [*compiler, level], f"C {level}", x)
    if older:
        calls |= with_generated_c(path.parent / "older", [*compiler, "-O3"], "older C -O3", x)
    exact = lstmext.load(path, select="lstm,head", dtype="float64")(x.astype(np.float64))[0]
    for name, call in calls.items():
        np.testing.assert_allclose(call(), exact, atol=1e-6, rtol=0, err_msg=name)
    return {name: seconds / SAMPLES * 1e9 for name, seconds in in_turns(calls, rounds=50, budget=0.005).items()}


def report(times: list[dict[str, float]], older: bool) -> None:
    sizes = " | ".join(f"H = {hidden}" for hidden in SIZES)
    print(f"| ns per sample | {sizes} |\n|---|{'--:|' * len(SIZES)}")
    for name in times[0]:
        print(f"| {name} | {' | '.join(f'{row[name]:.0f}' for row in times)} |")

    pairs = [(f"C {level}, {way}", f"C -O3, {way}") for level in LEVELS[1:] for way in WAYS.values()]
    if older:
        pairs += [(f"older C -O3, {way}", f"C -O3, {way}") for way in WAYS.values()]
    baseline = f"{'older ' * older}C -O3, {WAYS['blocks']}"
    pairs += [(baseline, name) for name in times[0] if name.startswith("engine")]
    print(f"\n| Ratio of times | {sizes} | Geometric mean |\n|---|{'--:|' * (len(SIZES) + 1)}")
    for above, below in pairs:
        ratios = [row[above] / row[below] for row in times]
        cells = " | ".join(f"{ratio:.2f}" for ratio in ratios)
        print(f"| {above} / {below} | {cells} | **{statistics.geometric_mean(ratios):.2f}** |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--older", type=Path, metavar="DIR", help="a folder with another build of lstmext")
    parser.add_argument("--compiler", default="gcc")
    parser.add_argument("--march", default="native")
    options = parser.parse_args()
    compiler, older = [options.compiler, f"-march={options.march}"], options.older and options.older.resolve()
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, str(hidden), "model.npz") for hidden in SIZES]
        for hidden, path in zip(SIZES, paths, strict=True):
            save_model(hidden, path)
        if older:
            command = [sys.executable, "-c", GENERATE, older, *paths]
            subprocess.run(command, cwd=folder, env=os.environ | {"PYTHONPATH": str(older)}, check=True)
        report([measure(path, compiler, bool(older)) for path in paths], bool(older))


if __name__ == "__main__":
    main()
