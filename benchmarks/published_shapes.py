"""Whole networks with random weights, in the shapes and sizes that people publish."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class Task(NamedTuple):
    about: str
    network: nn.Module
    x: Tensor  # It is batch-first, or one series if there is a window.
    window: int | None = None


class Apply(nn.Module):  # type: ignore[misc]
    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x)


class Recurrent(nn.Module):  # type: ignore[misc]
    """Gives each step's output, or with `final` the directions' last states."""

    def __init__(self, *sizes: int, kind: type = nn.LSTM, both: bool = False, final: bool = False) -> None:
        super().__init__()
        self.layers, self.final = kind(*sizes, batch_first=True, bidirectional=both), final

    def forward(self, x: Tensor) -> Any:
        y, state = self.layers(x)
        return torch.cat([state[0][0], state[0][1]], 1) if self.final else y


class SelfAttention(nn.Module):  # type: ignore[misc]
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.attention, self.norm = nn.MultiheadAttention(width, heads, batch_first=True), nn.LayerNorm(width)

    def forward(self, x: Tensor) -> Any:
        return self.norm(x + self.attention(x, x, x)[0]).mean(1)


LAST, SWAP = Apply(lambda x: x[:, -1]), Apply(lambda x: x.transpose(1, 2))


def over_time(*layers: nn.Module) -> nn.Module:
    return nn.Sequential(SWAP, *layers, SWAP)


def spectrum(size: int, hop: int) -> nn.Module:
    angles = 2 * torch.pi / size * torch.outer(torch.arange(size // 2 + 1), torch.arange(size)).double()
    filters = nn.Conv1d(1, size + 2, size, hop, bias=False)
    filters.weight.data[:, 0] = torch.cat([angles.cos(), -angles.sin()]) * torch.hann_window(size)
    bins = size // 2 + 1
    return nn.Sequential(filters, Apply(lambda z: torch.sqrt(z[:, :bins].square() + z[:, bins:].square())))


def separable(inputs: int, outputs: int, stride: int) -> nn.Module:
    depthwise = nn.Conv1d(inputs, inputs, 5, stride, 2, groups=inputs)
    return nn.Sequential(depthwise, nn.ReLU(), nn.Conv1d(inputs, outputs, 1, stride), nn.ReLU())


def normed(inputs: int, outputs: int, taps: int, stride: int = 1) -> nn.Module:
    norm = nn.InstanceNorm1d(outputs, affine=True)
    return nn.Sequential(nn.Conv1d(inputs, outputs, taps, stride), nn.MaxPool1d(3), norm, nn.LeakyReLU())


def pooled(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2))


def tasks() -> dict[str, Task]:
    torch.manual_seed(0)
    chain, dense, relu, noise = nn.Sequential, nn.Linear, nn.ReLU(), torch.randn
    forecaster = chain(Recurrent(1, 50, 2), LAST, dense(50, 1))
    encoder = chain(Recurrent(4, 128), Recurrent(128, 64), LAST, Apply(lambda x: x[:, None].repeat(1, 30, 1)))
    poses = chain(Recurrent(1662, 64), Recurrent(64, 128), Recurrent(128, 64), LAST)
    motion = over_time(nn.Conv1d(9, 64, 3), relu, nn.Conv1d(64, 64, 3), nn.BatchNorm1d(64), relu, nn.MaxPool1d(2))
    gains = chain(dense(400, 600), relu, dense(600, 600), relu, dense(600, 257), nn.Sigmoid())
    speech = over_time(spectrum(256, 64), separable(129, 32, 1), separable(32, 64, 2))
    voices = over_time(normed(1, 80, 251, 10), normed(80, 60, 5), normed(60, 60, 5))
    columns = Apply(lambda x: x.permute(0, 2, 3, 1).flatten(2))
    picture = chain(Apply(lambda x: x[:, None]), pooled(1, 32), pooled(32, 64), columns, dense(768, 64), relu)
    return {
        "Prices": Task("2 x 50 units, on 501 windows of 60", forecaster, noise(560, 1), 60),
        "One prediction": Task("The same, on one window", forecaster, noise(1, 60, 1)),
        "Engine life": Task(
            "100 and 50 units, on 201 windows of 50",
            chain(Recurrent(25, 100), Recurrent(100, 50), LAST, dense(50, 1)),
            noise(250, 25),
            50,
        ),
        "Gestures": Task(
            "1,662 features, on 31 windows of 30", chain(poses, dense(64, 32), relu, dense(32, 10)), noise(60, 1662), 30
        ),
        "Last step, both ways": Task(
            "64 units, 64 rows of 48", chain(Recurrent(12, 64, both=True), LAST, dense(128, 1)), noise(64, 48, 12)
        ),
        "Sentiment": Task(
            "10,000 words, 64 units both ways, 16 rows of 200",
            chain(nn.Embedding(10_000, 128), Recurrent(128, 64, both=True, final=True), dense(128, 1)),
            torch.randint(10_000, (16, 200)),
        ),
        "Characters": Task(
            "65 letters, 256 units, 300 steps",
            chain(nn.Embedding(65, 256), Recurrent(256, 256), dense(256, 65)),
            torch.randint(65, (1, 300)),
        ),
        "Autoencoder": Task(
            "128 and 64 units each way, 32 rows of 30",
            chain(encoder, Recurrent(64, 64), Recurrent(64, 128), dense(128, 4)),
            noise(32, 30, 4),
        ),
        "Activity": Task(
            "Two convolutions, 100 units, 32 rows of 128",
            chain(motion, Recurrent(64, 100), LAST, dense(100, 6)),
            noise(32, 128, 9),
        ),
        "Self-attention": Task(
            "64 units, 4 heads, 16 rows of 96",
            chain(Recurrent(8, 64), SelfAttention(64, 4), dense(64, 1)),
            noise(16, 96, 8),
        ),
        "Denoiser": Task(
            "Two GRUs of 400, 100 frames",
            chain(dense(257, 400), Recurrent(400, 400, 2, kind=nn.GRU), gains),
            noise(1, 100, 257),
        ),
        "Voice detector": Task(
            "A spectrum and separable convolutions, 4 s",
            chain(speech, Recurrent(64, 64, 2), dense(64, 1), nn.Sigmoid()),
            noise(1, 64_000, 1) / 3,
        ),
        "Speakers": Task(
            "A filter bank, 4 x 128 units both ways, 3 s",
            chain(voices, Recurrent(60, 128, 4, both=True), dense(256, 128), nn.LeakyReLU(), dense(128, 7)),
            noise(1, 48_000, 1),
        ),
        "Captcha": Task(
            "2-D convolutions on 200 x 48 pixels",
            chain(picture, Recurrent(64, 128, both=True), Recurrent(256, 64, both=True), dense(128, 20)),
            torch.rand(1, 200, 48),
        ),
    }
