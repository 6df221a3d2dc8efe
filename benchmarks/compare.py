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

from engines import ENGINES, PEERS, Call, exact_result
from peer_models import Array
from timing import fresh_process, median_seconds
from workloads import SUITES, Problem, Workload

HERE = Path(__file__).parent
Rounds = dict[tuple[str, int, str], list[float]]  # seconds, by engine, threads and workload


_calls: dict[Workload, Call] = {}  # in a worker, whose engine is set up once for each workload


def prepare(engine: str, threads: int, shape: Workload, want: Array) -> None:
    _calls.clear()
    _calls[shape] = ENGINES[engine](Problem(shape), threads)
    np.testing.assert_allclose(_calls[shape](), want, atol=5e-5 if engine in PEERS else 5e-6, rtol=0, err_msg=engine)


def take_turn(shape: Workload, core: int | None) -> float:
    if core is not None:
        os.sched_setaffinity(0, {core})
    seconds = median_seconds(_calls[shape], 0.08)
    time.sleep(0.05)  # until its threads stop spinning
    return seconds


def measure(shapes: list[Workload], thread_counts: list[int], rounds: int) -> Rounds:
    times: Rounds = defaultdict(list)
    cores: Sequence[int | None] = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else [None]
    with ExitStack() as stack:
        workers = {(name, n): stack.enter_context(fresh_process()) for n in thread_counts for name in ENGINES}
        for shape in shapes:
            want = exact_result(shape)
            for (engine, threads), worker in workers.items():
                os.environ["OPENBLAS_NUM_THREADS"] = str(threads)  # a worker starts at its first task
                worker.submit(prepare, engine, threads, shape, want).result()
            for core, ((engine, threads), worker) in product(islice(cycle(cores), rounds), workers.items()):
                turn = worker.submit(take_turn, shape, core if threads == 1 else None)
                times[engine, threads, shape.name].append(turn.result())
    return times


def peak_gflops(family: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-O2", f"-I{HERE.parent / 'src_c'}", f'-DISA_HEADER="kernels/isa_{family}.h"']
        subprocess.run(["cc", *flags, HERE / "peak.c", "-o", f"{folder}/peak"], check=True)
        return float(subprocess.check_output(f"{folder}/peak"))


def report(shapes: list[Workload], times: Rounds, threads: int, peak: float) -> list[float]:
    """Prints a table, and returns simd's speed over the fastest peer's for each workload."""
    columns = [
        "Workload",
        "L, I, H, T, B",
        *ENGINES,
        "Speed-up",
        "Share of peak",
        *["Scaling"] * (threads > 1),
        "Spread",
    ]
    print(f"\nThreads: {threads}\n\n| {' | '.join(columns)} |\n|---|---|{'--:|' * (len(columns) - 2)}")
    ratios = []
    for shape in shapes:
        turns = {(engine, n): np.array(row) for (engine, n, name), row in times.items() if name == shape.name}
        mine = turns["simd", threads]
        ratios.append(min(float(np.median(turns[peer, n] / mine)) for peer in PEERS for n in (1, threads)))
        typical = {engine: np.median(turns[engine, threads]) for engine in ENGINES}
        typical |= {peer: min(typical[peer], np.median(turns[peer, 1])) for peer in PEERS}
        cells = [shape.name, shape.describe(), *(f"{seconds * 1e3:#.3g}".rstrip(".") for seconds in typical.values())]
        cells += [f"**{ratios[-1]:.2f}**", f"{Problem(shape).flops() / mine.min() / 1e9 / (peak * threads):.0%}"]
        cells += [f"{np.median(turns['simd', 1] / mine):.2f}"] * (threads > 1)
        print(f"| {' | '.join(cells)} | {mine.max() / mine.min() - 1:.0%} |")
    print(f"\nGeometric mean {statistics.geometric_mean(ratios):.2f}, lowest {min(ratios):.2f}.")
    return ratios


def draw(shapes: list[Workload], ratios: dict[int, list[float]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((7, 4.2), layout="constrained")
    axes, height = figure.subplots(), 0.8 / len(ratios)
    for index, (threads, row) in enumerate(ratios.items()):
        places = np.arange(len(row)) - 0.4 + (index + 0.5) * height
        bars = axes.barh(places, row, height, label=f"{threads} thread{'s' * (threads > 1)}")
        axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(shapes)), [shape.name for shape in shapes])
    axes.set_xlabel("Speed over the fastest of ONNX Runtime, PyTorch and OpenVINO")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(path, dpi=110)


def main() -> None:
    from lstmext.backends.cpu import family

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suite", choices=SUITES, default="real")
    parser.add_argument("--threads", type=int, default=2, help="timed as well as one thread")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--chart", type=Path, help="also draw the speed-ups in this file")
    arguments = parser.parse_args()
    shapes, counts, peak = SUITES[arguments.suite], sorted({1, arguments.threads}), peak_gflops(family())
    print(
        f"{family()}, {peak} GFLOP/s a core;",
        *(f"{x} {version(x)}" for x in ("onnxruntime", "torch", "openvino", "scipy")),
    )
    times = measure(shapes, counts, arguments.rounds)
    ratios = {threads: report(shapes, times, threads, peak) for threads in counts}
    if arguments.chart:
        draw(shapes, ratios, arguments.chart)


if __name__ == "__main__":
    main()
