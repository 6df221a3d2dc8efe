"""What lstmext costs besides arithmetic: a step's overhead, peak memory, a cold start, and speed on busy cores."""

import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from functools import partial
from pathlib import Path

import numpy as np

from engines import ENGINES, as_onnx
from timing import in_fresh_process
from workloads import SUITES, Problem, Workload

ONNXRUNTIME_SCRIPT = """
import numpy as np, onnxruntime
x = np.load("x.npy")
zeros = np.zeros((1, x.shape[1], 128), np.float32)
np.save("y.npy", onnxruntime.InferenceSession("model.onnx").run(None, {"x0": x, "h0": zeros, "c0": zeros})[0])
"""


def step_overhead() -> None:
    import lstmext

    problem, out = Problem(Workload("smallest", 1, 1, 1, 1, 1, 1)), np.empty(1, np.float32)
    names = {"step": lstmext.LSTM.from_arrays(problem.weights).stream().step, "x": problem.x[0, 0], "out": out}
    for call in ("step(x, out=out)", "step(x)"):
        seconds = min(timeit.repeat(call, number=100_000, repeat=9, globals=names)) / 100_000
        print(f"{call} with I = H = 1: {seconds * 1e6:.2f} microseconds, arithmetic included")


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

    model = lstmext.LSTM.from_arrays(Problem(Workload("long", 2, 1, 128, 128, 1, 1)).weights)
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


def cold_start() -> None:
    problem = Problem(Workload("voice detector", 1, 1, 128, 128, 200, 4))
    commands: dict[str, list[str]] = {
        "lstm-run": [
            str(Path(sys.executable).with_name("lstm-run")),
            "model.npz",
            "x.npy",
            "-o",
            "y.npy",
            "--time-major",
        ],
        "ONNX Runtime script": [sys.executable, "-c", ONNXRUNTIME_SCRIPT],
    }
    times: dict[str, list[float]] = {name: [] for name in commands}
    with tempfile.TemporaryDirectory() as folder:
        np.savez(Path(folder, "model.npz"), allow_pickle=False, **problem.weights)
        np.save(Path(folder, "x.npy"), problem.x)
        Path(folder, "model.onnx").write_bytes(as_onnx(problem)[0])
        for name in [*commands] * 30:
            times[name].append(timeit.timeit(partial(subprocess.run, commands[name], cwd=folder, check=True), number=1))
    for name, seconds in times.items():
        print(f"{name}, whole process: {statistics.median(seconds) * 1e3:.0f} ms")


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
    long_calls()
    cold_start()
    for engine in ENGINES:
        print(f"{engine}, peak extra memory: {in_fresh_process(memory_over_output, engine):.2f} times the output")
    busy_cores()


if __name__ == "__main__":
    main()
