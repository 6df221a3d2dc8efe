"""Times `lstm-run --jobs 2` on 2,000 short files beside a two-thread ONNX Runtime loop, each as a whole process."""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from engines import as_onnx
from workloads import Problem, Workload

FILES, FEWEST_STEPS, MOST_STEPS = 2000, 20, 200
MODELS = [Workload("tagger", 1, 2, 32, 64, 1, 1), Workload("keyword", 2, 1, 40, 128, 1, 1)]

ONNXRUNTIME_LOOP = """
import os
from concurrent.futures import ThreadPoolExecutor
import numpy as np, onnxruntime

options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
session = onnxruntime.InferenceSession("model.onnx", options)
zeros = {value.name: np.zeros(value.shape, np.float32) for value in session.get_inputs()[1:]}
wanted = [session.get_outputs()[0].name]

def run(name):
    np.save(f"out/{name}", session.run(wanted, {"x0": np.load(f"in/{name}")[:, None], **zeros})[0][:, 0])

os.makedirs("out")
with ThreadPoolExecutor(2) as pool:
    list(pool.map(run, os.listdir("in")))
"""


def compare(shape: Workload, folder: Path) -> dict[str, float]:
    problem, rng = Problem(shape), np.random.default_rng(0)
    np.savez(folder / "model.npz", allow_pickle=False, **problem.weights)
    (folder / "model.onnx").write_bytes(as_onnx(problem, any_length=True)[0])
    (folder / "in").mkdir()
    for number, steps in enumerate(rng.integers(FEWEST_STEPS, MOST_STEPS + 1, FILES)):
        np.save(folder / "in" / f"{number}.npy", rng.standard_normal((steps, shape.input), np.float32))

    lstm_run = str(Path(sys.executable).with_name("lstm-run"))
    commands = {
        "ours": [lstm_run, "model.npz", "in", "-o", "out", "--jobs", "2", "--time-major"],
        "peer": [sys.executable, "-c", ONNXRUNTIME_LOOP],
    }
    times: dict[str, list[float]] = {name: [] for name in commands}
    results = {}
    for name in [*commands] * 7:
        start = time.perf_counter()
        subprocess.run(commands[name], cwd=folder, check=True, stdout=subprocess.DEVNULL)
        times[name].append(time.perf_counter() - start)
        results[name] = np.concatenate([np.load(path) for path in sorted((folder / "out").glob("*.npy"))])
        shutil.rmtree(folder / "out")
    np.testing.assert_allclose(results["ours"], results["peer"], atol=1e-5)
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def main() -> None:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    print("| Layers, I, H | ONNX Runtime loop, s | lstm-run, s | Speed-up |\n|---|--:|--:|--:|")
    for shape in MODELS:
        with tempfile.TemporaryDirectory() as folder:
            ours, peer = compare(shape, Path(folder)).values()
        print(f"| {shape.describe().rsplit(',', 2)[0]} | {peer:.2f} | {ours:.2f} | {peer / ours:.2f} |")


if __name__ == "__main__":
    main()
