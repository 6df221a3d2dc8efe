"""What lstmext costs besides arithmetic: a stream's overhead, peak memory, a cold start, and speed on busy cores."""

import os
import signal
import subprocess
import sys
import time
import timeit
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from start_up import cold_start

from engines import ENGINES
from timing import in_fresh_process
from workloads import SUITES, Problem, Workload


def step_overhead() -> None:
    import lstmext

    problem, out = Problem(Workload("smallest", 1, 1, 1, 1, 1, 1)), np.empty(1, np.float32)
    names = {"step": lstmext.LSTM.from_arrays(problem.weights).stream().step, "x": problem.x[0, 0], "out": out}
    for call in ("step(x, out=out)", "step(x)"):
        seconds = min(timeit.repeat(call, number=100_000, repeat=9, globals=names)) / 100_000
        print(f"{call} with I = H = 1: {seconds * 1e6:.2f} microseconds, arithmetic included")


def least_microseconds(calls: list[str], names: dict[str, Any]) -> list[float]:
    """They take turns, so that a noisy moment can't favour one."""
    turns = [[timeit.timeit(call, number=1000, globals=names) * 1e3 for call in calls] for _ in range(60)]
    return [min(times) for times in zip(*turns, strict=True)]


def feed_overhead() -> None:
    """The arithmetic of a block is what a second block adds to the same call."""
    import lstmext

    problem, out = Problem(Workload("pedal", 1, 1, 1, 8, 64, 1)), np.empty((64, 8), np.float32)
    feed, x = lstmext.LSTM.from_arrays(problem.weights).stream().feed, problem.x[:, 0]
    names = {"feed": feed, "x": x[:32], "out": out[:32], "long_x": x, "long_out": out}
    one, two = least_microseconds(["feed(x, out=out)", "feed(long_x, out=long_out)"], names)
    print(f"feed(x, out=out) of 32 steps with H = 8: {one:.2f} microseconds, {2 * one - two:.2f} beyond its arithmetic")


def active_rows() -> None:
    import lstmext

    problem, rows = Problem(Workload("server", 1, 1, 16, 32, 1, 10)), np.arange(10) * 47
    model = lstmext.LSTM.from_arrays(problem.weights, batch_first=False)
    names = {"few": model.stream(10), "many": model.stream(500), "x": problem.x[0], "rows": rows}
    whole, chosen = least_microseconds(["few.step(x)", "many.step(x, rows=rows)"], names)
    print(f"a step of 10 rows of 500, with H = 32: {chosen / whole:.2f} times as long as in a stream of 10")


def memory_over_output(engine: str) -> float:
    def kibibytes(field: str) -> int:
        return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0])

    call = ENGINES[engine](Problem(Workload("long", 2, 1, 128, 128, 200_000, 1)), 1)
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = kibibytes("VmRSS")
    output_bytes = call().nbytes
    return (kibibytes("VmHWM") - before) * 1024 / output_bytes


def long_calls() -> None:
    import lstmext

    model = lstmext.LSTM.from_arrays(Problem(Workload("long", 2, 1, 128, 128, 1, 1)).weights, batch_first=False)
    x = np.ones((200_000, 128), np.float32)
    short, long = (min(timeit.repeat(partial(model, x[:steps]), number=1, repeat=5)) for steps in (20_000, 200_000))
    print(f"200,000 steps take {long / short:.1f} times as long as 20,000")

    signal.signal(signal.SIGALRM, signal.default_int_handler)
    delays = []
    for shape in SUITES["real"]:
        model = lstmext.LSTM.from_arrays((problem := Problem(shape)).weights, batch_first=False)
        endless = np.broadcast_to(problem.x[0], (10**9 if shape.directions == 1 else 30_000, shape.batch, shape.input))
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        start = time.perf_counter()
        try:
            model.final_state(endless)
        except KeyboardInterrupt:
            delays.append(time.perf_counter() - start - 0.2)
    print(f"Ctrl-C ends a call within {max(delays):.3f} s")


def busy_cores() -> None:
    """With every core taken by another process, threads should cost little. Means, since stalls are rare and long."""
    cores = len(os.sched_getaffinity(0))
    rivals = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(cores)]
    try:
        for shape in SUITES["real"]:
            rates = {1: 0.0, cores: 0.0}
            for threads in [*rates] * 2:
                call, count, start = ENGINES["simd"](Problem(shape), threads), 0, time.perf_counter()
                while (elapsed := time.perf_counter() - start) < 1:
                    call()
                    count += 1
                rates[threads] += count / elapsed
            print(f"{shape.name} on busy cores, {cores} threads: {rates[cores] / rates[1]:.2f} times the speed of one")
    finally:
        for rival in rivals:
            rival.kill()


def main() -> None:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    step_overhead()
    feed_overhead()
    active_rows()
    long_calls()
    cold_start()
    for engine in ENGINES:
        print(f"{engine}, peak extra memory: {in_fresh_process(memory_over_output, engine):.2f} times the output")
    busy_cores()


if __name__ == "__main__":
    main()
