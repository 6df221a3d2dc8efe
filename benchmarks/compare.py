"""Times lstmext beside ONNX Runtime, PyTorch and OpenVINO, and prints the tables of docs/performance.md.

A shared machine's cores change speed from second to second. So the engines take short turns, each in a process of its
own, and on one thread all of a round's turns are on the same core. A time is the median over the rounds, and a speed-up
is the median of the rounds' ratios. Every result is checked against float64. A peer gets its best thread count up to
the one given; lstmext gets that one.
"""

import argparse
import os
import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from importlib.metadata import version
from itertools import cycle, islice, product
from pathlib import Path

import numpy as np
from reporting import print_table

from engines import ENGINES, INT8_PEERS, NARROW_ENGINES, PEERS, Call, exact_result
from peer_models import Array
from timing import fresh_process, median_seconds
from workloads import SUITES, Problem, Workload

HERE = Path(__file__).parent
ALL_ENGINES = ENGINES | NARROW_ENGINES
RIVALS = {"simd": PEERS, "int16": PEERS, "int8": PEERS + INT8_PEERS}
TOLERANCES = {"simd": 5e-6, "blas": 5e-6, "int16": 1e-3, "int8": 0.03}
TOLERANCES |= dict.fromkeys(PEERS, 5e-5) | dict.fromkeys(INT8_PEERS, 0.1)

Rounds = dict[tuple[str, int, str], list[float]]  # seconds, by engine, threads and workload
Errors = dict[tuple[str, str], float]  # RMS, by engine and workload

_calls: dict[Workload, Call] = {}  # in a worker, whose engine is set up once for each workload


def prepare(engine: str, threads: int, shape: Workload, want: Array) -> float:
    """Returns the RMS error."""
    _calls.clear()
    _calls[shape] = ALL_ENGINES[engine](Problem(shape), threads)
    np.testing.assert_allclose(y := _calls[shape](), want, atol=TOLERANCES[engine], rtol=0, err_msg=engine)
    return float(np.sqrt(np.mean(np.square(y - want))))


def take_turn(shape: Workload, core: int | None) -> float:
    if core is not None:
        os.sched_setaffinity(0, {core})
    seconds = median_seconds(_calls[shape], 0.04)
    if core is None:
        time.sleep(0.05)  # until its threads stop spinning
    return seconds


def measure(shapes: list[Workload], thread_counts: list[int], rounds: int) -> tuple[Rounds, Errors]:
    times: Rounds = defaultdict(list)
    errors: Errors = {}
    cores: Sequence[int | None] = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else [None]
    with ExitStack() as stack:
        workers = {(name, n): stack.enter_context(fresh_process()) for n in thread_counts for name in ALL_ENGINES}
        for shape in shapes:
            want = exact_result(shape)
            for (engine, threads), worker in workers.items():
                os.environ["OPENBLAS_NUM_THREADS"] = str(threads)  # a worker starts at its first task
                errors[engine, shape.name] = worker.submit(prepare, engine, threads, shape, want).result()
            for core, ((engine, threads), worker) in product(islice(cycle(cores), rounds), workers.items()):
                turn = worker.submit(take_turn, shape, core if threads == 1 else None)
                times[engine, threads, shape.name].append(turn.result())
    return times, errors


def peak_gflops(family: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-O2", f"-I{HERE.parent / 'src_c'}", f'-DISA_HEADER="kernels/isa_{family}.h"']
        subprocess.run(["cc", *flags, HERE / "peak.c", "-o", f"{folder}/peak"], check=True)
        return float(subprocess.check_output(f"{folder}/peak"))


def speed_up(times: Rounds, shape: Workload, engine: str, threads: int) -> float:
    """Over the fastest of its rivals."""
    mine = np.array(times[engine, threads, shape.name])
    return min(float(np.median(times[peer, n, shape.name] / mine)) for peer in RIVALS[engine] for n in (1, threads))


def milliseconds(times: Rounds, shape: Workload, engine: str, threads: int) -> str:
    counts = (1, threads) if engine in PEERS + INT8_PEERS else (threads,)
    return f"{min(np.median(times[engine, n, shape.name]) for n in counts) * 1e3:#.3g}".rstrip(".")


def report_speed_ups(shapes: list[Workload], ratios: dict[int, dict[str, list[float]]]) -> None:
    columns = {
        f"{name_of(engine)}, {threads}": [*row, statistics.geometric_mean(row)]
        for threads, rows in ratios.items()
        for engine, row in rows.items()
    }
    rows = [{"Workload": shape.name, "L, I, H, T, B": shape.describe()} for shape in shapes]
    rows.append({"Workload": "**Geometric mean**", "L, I, H, T, B": ""})
    print_table([row | {name: f"{cells[n]:.2f}" for name, cells in columns.items()} for n, row in enumerate(rows)], 2)


def report_times(shapes: list[Workload], times: Rounds, threads: int, peak: float) -> None:
    rows = []
    for shape in shapes:
        mine = times["simd", threads, shape.name]
        row = {"Workload": shape.name} | {name_of(one): milliseconds(times, shape, one, threads) for one in ALL_ENGINES}
        row["Share of peak"] = f"{Problem(shape).flops() / min(mine) / 1e9 / (peak * threads):.0%}"
        rows.append(row | {"Spread": f"{max(mine) / min(mine) - 1:.0%}"})
    print_table(rows)


def report_errors(shapes: list[Workload], errors: Errors) -> None:
    print_table(
        [
            {"Workload": shape.name}
            | {name_of(one): f"{errors[one, shape.name]:.1e}" for one in ("simd", *NARROW_ENGINES)}
            for shape in shapes
        ]
    )


def name_of(engine: str) -> str:
    return "float32" if engine == "simd" else engine


def main() -> None:
    from lstmext.backends.cpu import family, integer_set

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suite", choices=SUITES, default="real")
    parser.add_argument("--threads", type=int, default=2, help="timed as well as one thread")
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    shapes, counts, peak = SUITES[arguments.suite], sorted({1, arguments.threads}), peak_gflops(family())
    print(
        f"{family()} with {integer_set()} integers, {peak} GFLOP/s a core;",
        *(f"{x} {version(x)}" for x in ("onnxruntime", "torch", "openvino", "scipy")),
    )
    times, errors = measure(shapes, counts, arguments.rounds)
    ratios = {n: {engine: [speed_up(times, shape, engine, n) for shape in shapes] for engine in RIVALS} for n in counts}
    report_speed_ups(shapes, ratios)
    for threads in counts:
        report_times(shapes, times, threads, peak)
    report_errors(shapes, errors)


if __name__ == "__main__":
    main()
