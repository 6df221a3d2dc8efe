"""Times whole networks beside ONNX Runtime, PyTorch and OpenVINO, each giving y alone on one thread.

The engines take short turns on one core, and a speed-up is the median of the turns' ratios. Every result is checked
against PyTorch's. Where the task is every window of a series, the peers get the windows already cut.
"""

import argparse
import os
import platform
import statistics
import tempfile
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import torch
from published_shapes import Task, tasks
from reporting import draw, print_table

import lstmext

from engines import PEERS, Call, openvino_call
from peer_models import onnxruntime_session
from timing import median_seconds

TOLERANCES = {"float32": 1e-4, "int16": 5e-3, "int8": 0.1}  # as shares of the largest output


def calls_for(task: Task, path: Path) -> dict[str, Call]:
    network, x = task.network.eval(), task.x
    batch = x.unfold(0, task.window, 1).transpose(1, 2).contiguous() if task.window else x
    with torch.enable_grad(), warnings.catch_warnings():  # Without gradients, attention can't be exported.
        warnings.simplefilter("ignore")
        torch.onnx.export(network, (batch,), path, dynamo=False, input_names=["x"])
    session, feeds = onnxruntime_session(path.read_bytes(), 1), {"x": batch.numpy()}
    calls: dict[str, Call] = {
        "ONNX Runtime": lambda: session.run(None, feeds)[0],
        "PyTorch": lambda: network(batch).numpy(),
        "OpenVINO": openvino_call(path.read_bytes(), feeds, 1),
    }
    for name, precision in zip(TOLERANCES, ("full", "int16", "int8"), strict=True):
        model = lstmext.load(path, precision=precision)  # type: ignore[arg-type]
        calls[name] = partial(model.predict, x.numpy(), window=task.window, threads=1)
    return calls


def measure(task: Task, rounds: int) -> dict[str, list[float]]:
    with tempfile.TemporaryDirectory() as folder:
        calls = calls_for(task, Path(folder, "model.onnx"))
    wanted = calls["PyTorch"]()
    for name, call in calls.items():
        allowed = TOLERANCES.get(name, TOLERANCES["float32"]) * max(0.1, np.abs(wanted).max())
        np.testing.assert_allclose(call(), wanted, atol=allowed, rtol=0, err_msg=name)
    turns = [{name: median_seconds(call, 0.05) for name, call in calls.items()} for _ in range(rounds)]
    return {name: [turn[name] for turn in turns] for name in calls}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--chart", type=Path, help="also draw the speed-ups in this file")
    parser.add_argument("--cpu", default=platform.machine(), help="its name, for the chart")
    arguments = parser.parse_args()
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)

    rows, ratios = [], {name: list[float]() for name in TOLERANCES}
    for title, task in tasks().items():
        times = measure(task, arguments.rounds)
        for name, found in ratios.items():
            found.append(min(float(np.median(np.divide(times[peer], times[name]))) for peer in PEERS))
        row = {"Model": title, "Sizes": task.about, "float32, ms": f"{np.median(times['float32']) * 1e3:#.3g}"}
        rows.append(row | {name: f"{found[-1]:.2f}" for name, found in ratios.items()})
    means = {name: f"**{statistics.geometric_mean(found):.2f}**" for name, found in ratios.items()}
    print_table([*rows, dict.fromkeys(rows[0], "") | {"Model": "**Geometric mean**"} | means], 2)
    if arguments.chart:
        draw([row["Model"] for row in rows], ratios, f"{arguments.cpu}, one thread", arguments.chart)


if __name__ == "__main__":
    main()
