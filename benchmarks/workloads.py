"""The shapes that are timed, and seeded weights and inputs for them."""

from dataclasses import dataclass

import numpy as np

from peer_models import Array


@dataclass(frozen=True)
class Workload:
    name: str
    layers: int
    directions: int
    input: int
    hidden: int
    steps: int
    batch: int
    ragged: bool = False

    def suffixes(self, layer: int) -> list[str]:
        return [f"_l{layer}", f"_l{layer}_reverse"][: self.directions]

    def describe(self) -> str:
        layers = f"{self.layers}{' bi' * (self.directions - 1)}"
        return f"{layers}, {self.input}, {self.hidden}, {self.steps}{' ragged' * self.ragged}, {self.batch}"


SUITES = {
    # The sizes of deployed models.
    "real": [
        Workload("amp-block", 1, 1, 1, 40, 512, 1),
        Workload("vad-step", 1, 1, 128, 128, 1, 1),
        Workload("denoise", 2, 1, 257, 128, 500, 1),
        Workload("ocr-line", 2, 2, 512, 256, 64, 1),
        Workload("sensors", 2, 1, 9, 64, 128, 8),
        Workload("jets", 1, 1, 6, 20, 20, 1024),
        Workload("tagger", 2, 2, 100, 200, 60, 32, ragged=True),
        Workload("streamflow", 1, 1, 32, 256, 365, 64),
        Workload("speech-1024", 1, 1, 1024, 1024, 25, 4),
        Workload("bulk-512", 1, 1, 512, 512, 25, 128),
    ],
    # Sizes that fit no tile, at the batch sizes between the kernels.
    "odd": [
        Workload("h8", 1, 1, 1, 8, 2047, 1),
        Workload("h13", 2, 1, 3, 13, 51, 257),
        Workload("h21", 1, 2, 7, 21, 301, 3),
        Workload("h52", 2, 2, 20, 52, 283, 7, ragged=True),
        Workload("h77", 3, 1, 39, 77, 99, 2),
        Workload("h126", 1, 1, 4, 126, 721, 3),
        Workload("h161", 1, 1, 83, 161, 47, 13),
        Workload("h299", 2, 1, 151, 299, 33, 5),
        Workload("h385", 1, 2, 129, 385, 21, 37),
        Workload("h651", 1, 1, 301, 651, 35, 1),
    ],
}


class Problem:
    """Weights with PyTorch's names and initialisation, an input, an initial state and lengths."""

    def __init__(self, shape: Workload) -> None:
        rng = np.random.default_rng(0)

        def draw(scale: float, *size: int) -> Array:
            return rng.uniform(-scale, scale, size).astype(np.float32)

        self.shape = shape
        self.weights: dict[str, Array] = {}
        for layer in range(shape.layers):
            inputs = shape.hidden * shape.directions if layer else shape.input
            sizes = {"weight_ih": (inputs,), "weight_hh": (shape.hidden,), "bias_ih": (), "bias_hh": ()}
            for suffix in shape.suffixes(layer):
                self.weights |= {k + suffix: draw(shape.hidden**-0.5, 4 * shape.hidden, *v) for k, v in sizes.items()}
        self.x = draw(2, shape.steps, shape.batch, shape.input)
        self.h0, self.c0 = draw(1, 2, shape.layers * shape.directions, shape.batch, shape.hidden)
        self.lengths = np.full(shape.batch, shape.steps, np.int32)
        if shape.ragged:
            self.lengths[1:] = rng.integers(5, shape.steps + 1, shape.batch - 1)

    def flops(self) -> int:
        """Of the matrix products alone."""
        return 2 * int(self.lengths.sum()) * sum(array.size for array in self.weights.values() if array.ndim == 2)
