"""A threaded batch script: python examples/batch.py

One model serves every thread, because a call releases the GIL. For files on disk, `lstmext.run_files` does all of this.
"""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import lstmext

folder = Path(__file__).parent
model = lstmext.load(folder / "weights.npz")
seen = np.load(folder / "input.npy")
flights = [seen[:steps] for steps in range(100, 501, 10)]


def top_speed(flight: NDArray[np.float32]) -> float:
    y, _ = model(flight)
    return float(np.hypot(y[:, 2], y[:, 3]).max())


with ThreadPoolExecutor() as pool:
    speeds = list(pool.map(top_speed, flights))
print(f"{len(speeds)} flights; the top speed was {max(speeds):.4f}")
