"""Times the OpenCL back end beside cuDNN, with the data on the device for both, and beside simd on the host.

cuDNN is torch.nn.LSTM on CUDA in float32, with TF32 off; a ragged batch is packed before the clock starts. Every call
is waited for. Each engine has a process of its own, a time is the best round's median call, and every result is
checked against float64.
"""

import argparse
import statistics
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from engines import as_torch, exact_result, with_lstmext
from peer_models import Array
from timing import in_fresh_process, median_seconds
from workloads import SUITES, Problem, Workload

Prepared = tuple[Callable[[], object], Array]  # the call, and its y


def on_opencl(problem: Problem) -> Prepared:
    import pyopencl.array

    import lstmext
    from lstmext.backends.opencl import discovery

    queue = discovery.own_queue(discovery.chosen_device())
    model = lstmext.LSTM.from_arrays(problem.weights, batch_first=False, backend="opencl")
    x, h0, c0 = (pyopencl.array.to_device(queue, array) for array in (problem.x, problem.h0, problem.c0))
    lengths = problem.lengths if problem.shape.ragged else None

    def call() -> Any:
        y = model(x, (h0, c0), lengths=lengths)[0]
        queue.finish()
        return y

    return call, call().get()


def on_torch(device: str, problem: Problem) -> Prepared:
    import torch
    from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    model, ragged = as_torch(problem).to(device), problem.shape.ragged
    x, h0, c0 = (torch.from_numpy(array).to(device) for array in (problem.x, problem.h0, problem.c0))
    x = pack_padded_sequence(x, torch.from_numpy(problem.lengths), enforce_sorted=False) if ragged else x
    wait = getattr(torch, device).synchronize

    def call() -> Any:
        y = model(x, (h0, c0))[0]
        wait()
        return y

    return call, (pad_packed_sequence(call())[0] if ragged else call()).cpu().numpy()


def from_the_host(backend: str, problem: Problem) -> Prepared:
    from lstmext.backends.cpu import threads

    call = with_lstmext(problem, threads.default_count(), backend)
    return call, call()


def time_engine(prepare: Callable[[Problem], Prepared], expected: dict[Workload, Array]) -> list[float]:
    seconds = []
    for shape, want in expected.items():
        call, y = prepare(Problem(shape))
        np.testing.assert_allclose(y, want, atol=2e-5, rtol=0, err_msg=shape.name)
        seconds.append(median_seconds(call))
    return seconds


def describe_devices(peer_device: str) -> str:
    import torch

    from lstmext.backends.opencl import discovery

    ours = discovery.chosen_device()
    if peer_device == "cpu":
        theirs = "the CPU, without cuDNN"
    elif torch.cuda.is_available():
        theirs = f"{torch.cuda.get_device_name()}, cuDNN {torch.backends.cudnn.version()}"
    else:
        sys.exit("This PyTorch has no CUDA device. --peer-device cpu tries the benchmark out without one.")
    return f"OpenCL on {ours.name.strip()}, driver {ours.driver_version}; PyTorch {torch.__version__} on {theirs}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=[shape.name for shape in SUITES["real"]])
    parser.add_argument("--peer-device", choices=["cuda", "cpu"], default="cuda")
    arguments = parser.parse_args()
    print(in_fresh_process(describe_devices, arguments.peer_device), flush=True)

    shapes = [shape for shape in SUITES["real"] if not arguments.only or shape.name in arguments.only]
    expected = {shape: exact_result(shape) for shape in shapes}
    peer = "cuDNN" if arguments.peer_device == "cuda" else "PyTorch on the CPU"
    engines: dict[str, Callable[[Problem], Prepared]] = {
        "opencl": on_opencl,
        peer: partial(on_torch, arguments.peer_device),
        "opencl, NumPy in and out": partial(from_the_host, "opencl"),
        "simd": partial(from_the_host, "simd"),
    }
    rounds = [
        [in_fresh_process(time_engine, one, expected) for one in engines.values()] for _ in range(arguments.rounds)
    ]
    best = np.min(rounds, axis=0).T * 1e3
    print(f"\n| Workload, ms | {' | '.join(engines)} | Speed-up over {peer} |\n|---|{'--:|' * (len(engines) + 1)}")
    for shape, row in zip(shapes, best, strict=True):
        print(f"| {shape.name} | {' | '.join(f'{ms:.3f}' for ms in row)} | **{row[1] / row[0]:.2f}** |")
    print(f"\nGeometric mean {statistics.geometric_mean(best[:, 1] / best[:, 0]):.2f}.")


if __name__ == "__main__":
    main()
