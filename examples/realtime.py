"""A real-time loop: python examples/realtime.py

Frames arrive at a fixed rate, and each is answered before the next. With `out=`, a step allocates nothing.
"""

import time
from pathlib import Path

import numpy as np

import lstmext

FRAMES_PER_SECOND = 2000

folder = Path(__file__).parent
stream = lstmext.load(folder / "weights.npz").stream(threads=1)
frames = np.load(folder / "input.npy")  # stands in for a sensor
y_t = np.empty(4, np.float32)

start, slowest = time.perf_counter(), 0.0
for number, frame in enumerate(frames):
    time.sleep(max(0, start + number / FRAMES_PER_SECOND - time.perf_counter()))
    arrived = time.perf_counter()
    stream.step(frame, out=y_t)
    slowest = max(slowest, time.perf_counter() - arrived)
print(f"ended at x = {y_t[0]:.4f}, y = {y_t[1]:.4f}; the slowest step took {slowest * 1e6:.0f} microseconds")
