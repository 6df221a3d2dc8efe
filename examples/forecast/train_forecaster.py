"""Makes up two years of a shop's visits, and trains a model that predicts a day from the four weeks before it.

Needs PyTorch, onnx and pandas. Writes visits.csv, scaler.json and model.npz beside this file.
"""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import torch

import lstmext

DAYS, WINDOW, UPDATES = 730, 28, 400
BY_WEEKDAY = np.array([0.8, 0.75, 0.85, 0.95, 1.2, 1.5, 0.6])


class Forecaster(torch.nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.lstm, self.head = torch.nn.LSTM(1, 16, batch_first=True), torch.nn.Linear(16, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.lstm(x)[0][:, -1])


def main() -> None:
    torch.manual_seed(0)
    rng, dates = np.random.default_rng(0), pd.date_range("2024-01-01", periods=DAYS)
    season = np.sin(2 * np.pi * np.arange(DAYS) / 365)
    visits = rng.poisson((400 + 80 * season) * BY_WEEKDAY[dates.day_of_week])
    offset, scale = round(visits.mean(), 1), round(visits.std(), 1)
    scaled = torch.tensor((visits - offset) / scale, dtype=torch.float32)
    windows, next_days = scaled[:-1].unfold(0, WINDOW, 1)[..., None], scaled[WINDOW:, None]

    net = Forecaster()
    optimizer = torch.optim.Adam(net.parameters(), 0.01)
    for _ in range(UPDATES):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(net(windows), next_days).backward()
        optimizer.step()

    folder = Path(__file__).parent
    table = pd.DataFrame({"Date": dates, "Visits": visits, "Staff": 3 + visits // 200})
    table.to_csv(folder / "visits.csv", index=False)
    (folder / "scaler.json").write_text(json.dumps({"offset": [offset], "scale": [scale]}) + "\n")
    lstmext.from_torch(net, windows[:2]).save(folder / "model.npz")


if __name__ == "__main__":
    main()
