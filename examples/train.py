"""Trains the example model: a tracker that turns noisy 2-D positions into clean positions and velocities.

Needs PyTorch. Writes weights.npz, a sample input.npy and its truth.npy beside this file.
"""

from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

NOISE = 0.2
VELOCITY_SCALE = 10  # velocities are in units per ten steps, which makes them as large as positions
UPDATES = 2500


def flights(rng: np.random.Generator, steps: int, count: int) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Smooth random paths: noisy (x, y) and true (x, y, vx, vy), time-major."""
    waves = (3, 1, count, 2)
    rate, height = rng.uniform(0.01, 0.08, waves), rng.uniform(0.1, 0.6, waves)
    angle = rate * np.arange(steps)[:, None, None] + rng.uniform(0, 2 * np.pi, waves)
    position, velocity = (height * np.sin(angle)).sum(0), (height * rate * np.cos(angle)).sum(0)
    truth = np.concatenate([position, velocity * VELOCITY_SCALE], axis=-1)
    return rng.normal(position, NOISE).astype(np.float32), truth.astype(np.float32)


def main() -> None:
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    model = torch.nn.LSTM(input_size=2, hidden_size=32, proj_size=4)
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=UPDATES)
    for _ in range(UPDATES):
        seen, truth = map(torch.from_numpy, flights(rng, 100, 64))
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(seen)[0], truth).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()

    folder = Path(__file__).parent
    np.savez(folder / "weights.npz", **{name: value.numpy() for name, value in model.state_dict().items()})
    for name, array in zip(("input", "truth"), flights(rng, 500, 1), strict=True):
        np.save(folder / f"{name}.npy", array[:, 0])


if __name__ == "__main__":
    main()
