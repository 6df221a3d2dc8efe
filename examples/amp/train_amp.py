"""Makes up a plucked chord, and trains a model of an overdrive on it: soft clipping, and then a low-pass filter.

Needs PyTorch and soundfile. Writes guitar.wav and amp.nam beside this file.
"""

import json
from pathlib import Path

import numpy as np
import soundfile
import torch
from numpy.typing import NDArray
from scipy.signal import lfilter

RATE, CELLS, STEPS, UPDATES = 16000, 8, 100, 1500
NOTES = (82.4, 123.5, 164.8, 207.7)  # in Hz


def chord() -> NDArray[np.float64]:
    """One second. Each string starts a little after the last, and its higher partials die first."""
    seconds, partials = np.arange(RATE) / RATE, np.arange(1, 13)[:, None]
    sound = np.zeros(RATE)
    for string, hertz in enumerate(NOTES):
        since = np.maximum(seconds - 0.06 * string, 0)
        sound += (np.sin(2 * np.pi * hertz * partials * since) * np.exp(-since * (2 + partials)) / partials).sum(0)
    return np.asarray(0.5 * sound / np.abs(sound).max())


def overdrive(sound: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.asarray(lfilter([0.5], [1, -0.5], 0.7 * np.tanh(8 * sound)))


def main() -> None:
    torch.manual_seed(0)
    clean = chord()
    x, target = (torch.tensor(one, dtype=torch.float32).view(-1, STEPS, 1) for one in (clean, overdrive(clean)))
    lstm, head = torch.nn.LSTM(1, CELLS, batch_first=True), torch.nn.Linear(CELLS, 1)
    optimizer = torch.optim.Adam([*lstm.parameters(), *head.parameters()])
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=UPDATES)
    for _ in range(UPDATES):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(head(lstm(x)[0])[:, 10:], target[:, 10:]).backward()  # once the filter has settled
        optimizer.step()
        schedule.step()

    # NAM's order: the two matrices side by side, the bias, the first h and c, and the head.
    matrix, bias = torch.cat([lstm.weight_ih_l0, lstm.weight_hh_l0], 1), lstm.bias_ih_l0 + lstm.bias_hh_l0
    parts = (matrix, bias, torch.zeros(2 * CELLS), head.weight, head.bias)
    model = {
        "version": "0.5.4",
        "architecture": "LSTM",
        "config": {"input_size": 1, "hidden_size": CELLS, "num_layers": 1},
        "sample_rate": RATE,
        "weights": [round(weight, 6) for part in parts for weight in part.flatten().tolist()],
    }
    folder = Path(__file__).parent
    (folder / "amp.nam").write_text(json.dumps(model) + "\n")
    soundfile.write(folder / "guitar.wav", clean, RATE, "PCM_16")


if __name__ == "__main__":
    main()
