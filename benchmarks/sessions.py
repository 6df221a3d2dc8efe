"""Times a session's `run` beside ONNX Runtime's, on files that take one step: sessions.py MODEL.onnx...

Both get the same random feeds and one thread, and take short turns. Open sizes are 1, but for the samples of a frame.
"""

import argparse
import statistics
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from reporting import print_table

from lstmext import onnxruntime

from peer_models import Array, onnxruntime_session
from timing import median_seconds


def feeds_for(session: Any, frame: int) -> dict[str, Array]:
    rng, feeds = np.random.default_rng(0), {}
    for one in session.get_inputs():
        shape = [size if isinstance(size, int) else 1 for size in one.shape]
        if len(shape) == 2 and not isinstance(one.shape[1], int):
            shape[1] = frame
        feeds[one.name] = np.array(16000) if one.name == "sr" else rng.uniform(0, 0.5, shape).astype(np.float32)
    return feeds


def measure(path: Path, frame: int, rounds: int) -> dict[str, str]:
    options = onnxruntime.SessionOptions(intra_op_num_threads=1)
    sessions = onnxruntime_session(path.read_bytes(), 1), onnxruntime.InferenceSession(path, options)
    feeds = feeds_for(sessions[0], frame)
    theirs, ours = (partial(session.run, None, feeds) for session in sessions)
    for found, wanted in zip(ours(), theirs(), strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-4, rtol=1e-4)
    turns = [(median_seconds(theirs, 0.05), median_seconds(ours, 0.05)) for _ in range(rounds)]
    slow, fast = (f"{statistics.median(times) * 1e6:.1f}" for times in zip(*turns, strict=True))
    ratio = statistics.median(first / second for first, second in turns)
    return {"File": str(path), "ONNX Runtime, us": slow, "lstmext, us": fast, "Speed-up": f"{ratio:.2f}"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="+", type=Path)
    parser.add_argument(
        "--frame", type=int, default=576, help="the samples in a frame, where the file leaves that open"
    )
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    print_table([measure(path, arguments.frame, arguments.rounds) for path in arguments.paths])


if __name__ == "__main__":
    main()
