"""Speeds up a PyTorch module in one line: python examples/speed_up.py

The attention stays in PyTorch, and the LSTM runs on lstmext.
"""

import timeit

import torch

import lstmext


class Classifier(torch.nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.lstm = torch.nn.LSTM(40, 64, num_layers=2, bidirectional=True, batch_first=True)
        self.attention = torch.nn.MultiheadAttention(128, 4, batch_first=True)
        self.head = torch.nn.Linear(128, 10)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        steps, _ = self.lstm(x)
        return self.head(self.attention(steps[:, -1:], steps, steps)[0][:, 0])


def milliseconds() -> float:
    return min(timeit.repeat(lambda: net(x), number=1, repeat=20)) * 1e3


torch.manual_seed(0)
net, x = Classifier().eval(), torch.randn(1, 300, 40)
with torch.no_grad():
    before, slow = net(x), milliseconds()
    lstmext.accelerate(net)
    after, fast = net(x), milliseconds()
print(f"{slow:.2f} ms before and {fast:.2f} ms after; the scores differ by {(after - before).abs().max():.1e}")
