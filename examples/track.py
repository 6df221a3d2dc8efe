"""Runs the example tracker and says how much of the noise it removes."""

from pathlib import Path

import numpy as np

import lstmext

folder = Path(__file__).parent
seen, truth = np.load(folder / "input.npy"), np.load(folder / "truth.npy")

model = lstmext.load(folder / "weights.npz")
y, (h, c) = model(seen)  # (500, 2) noisy positions -> (500, 4) positions and velocities

for name, positions in (("measured", seen), ("tracked", y[:, :2])):
    print(f"{name:9} position error: {np.sqrt(np.mean((positions - truth[:, :2]) ** 2)):.3f} rms")
