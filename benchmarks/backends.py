"""Times the two CPU back ends on a few shapes: python benchmarks/backends.py"""

import timeit
from functools import partial

import numpy as np

import lstmext


def main() -> None:
    rng = np.random.default_rng(0)
    print(f"{'T':>4} {'B':>4} {'H':>4} {'simd ms':>9} {'blas ms':>9}")
    for steps, batch, hidden in ((512, 1, 40), (100, 1, 256), (100, 8, 64), (25, 128, 512)):
        weights = [rng.uniform(-1, 1, (4 * hidden, hidden)).astype(np.float32) / hidden**0.5 for _ in range(2)]
        x = rng.normal(size=(steps, batch, hidden)).astype(np.float32)
        models = [lstmext.LSTM.from_flat(weights, has_biases=False, backend=name) for name in ("simd", "blas")]
        seconds = [min(timeit.repeat(partial(model, x), number=1, repeat=9)) for model in models]
        print(f"{steps:4} {batch:4} {hidden:4}", *(f"{value * 1e3:9.3f}" for value in seconds))


if __name__ == "__main__":
    main()
