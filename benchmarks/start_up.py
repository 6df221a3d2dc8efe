"""A whole `lstm-run` process against a minimal ONNX Runtime script, in paired turns.

Give the path of silero_vad.onnx, from the package silero-vad, to time that too.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import timeit
from functools import partial
from pathlib import Path

import numpy as np

from engines import as_onnx
from workloads import Problem, Workload

TURNS = 30
ONE_LAYER_SCRIPT = """
import sys, numpy as np, onnxruntime
x = np.load("x.npy")
zeros = np.zeros((1, x.shape[1], 128), np.float32)
np.save("theirs.npy", onnxruntime.InferenceSession(sys.argv[1]).run(None, {"x0": x, "h0": zeros, "c0": zeros})[0])
"""
SILERO_SCRIPT = """
import sys, numpy as np, onnxruntime
session, x = onnxruntime.InferenceSession(sys.argv[1]), np.load("x.npy")
state, ys = np.zeros((2, x.shape[1], 128), np.float32), []
for frame in x:
    y, state = session.run(None, {"input": frame, "state": state, "sr": np.array(16000)})
    ys.append(y)
np.save("theirs.npy", ys)
"""


def compare(name: str, folder: Path, ours: list[str], script: str, onnx_path: str) -> None:
    # Both get their bytecode from the first turn, as an installed package has it from pip.
    environment = os.environ | {
        "PYTHONDONTWRITEBYTECODE": "",
        "PYTHONPYCACHEPREFIX": str(folder / "bytecode"),
        "ORT_DISABLE_TELEMETRY": "1",
    }
    commands = (
        [str(Path(sys.executable).with_name("lstm-run")), *ours, "x.npy", "-o", "ours.npy", "--time-major"],
        [sys.executable, "-c", script, onnx_path],
    )
    runs = [partial(subprocess.run, command, cwd=folder, env=environment, check=True) for command in commands]
    turns = [[timeit.timeit(run, number=1) for run in runs] for _ in range(TURNS + 1)][1:]
    y = np.load(folder / "ours.npy")
    np.testing.assert_allclose(y, np.load(folder / "theirs.npy").reshape(y.shape), atol=1e-4)
    mine, theirs = (statistics.median(seconds) * 1e3 for seconds in zip(*turns, strict=True))
    low, ratio, high = statistics.quantiles(first / second for first, second in turns)
    print(
        f"lstm-run on {name}, whole process: {mine:.0f} ms, against ONNX Runtime's {theirs:.0f}; "
        f"{ratio:.2f} times as long (quartiles {low:.2f} and {high:.2f})"
    )


def cold_start(silero: str | None = None) -> None:
    problem = Problem(Workload("voice detector", 1, 1, 128, 128, 200, 4))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        np.savez(folder / "model.npz", allow_pickle=False, **problem.weights)
        (folder / "model.onnx").write_bytes(as_onnx(problem)[0])
        np.save(folder / "x.npy", problem.x)
        for model in ("model.npz", "model.onnx"):
            compare(f"one layer's {Path(model).suffix}", folder, [model], ONE_LAYER_SCRIPT, "model.onnx")
        if silero:
            np.save(folder / "x.npy", np.random.default_rng(0).normal(0, 0.1, (40, 2, 576)).astype(np.float32))
            path = os.path.abspath(silero)
            compare("Silero's .onnx", folder, [path, "--set", "sr=16000"], SILERO_SCRIPT, path)


if __name__ == "__main__":
    cold_start(*sys.argv[1:])
