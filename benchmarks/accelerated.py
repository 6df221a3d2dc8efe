"""Times `nn.LSTM` before and after `lstmext.accelerate`, tensors in and out. A ragged batch is a PackedSequence."""

import argparse
import copy
import statistics
from typing import Any

import torch
from torch.nn.utils.rnn import pack_padded_sequence

import lstmext

from timing import median_seconds
from workloads import SUITES, Problem

THREADS = (1, 2)


def speed_up(problem: Problem, rounds: int) -> float:
    """The median of the turns' ratios."""
    shape = problem.shape
    original = torch.nn.LSTM(shape.input, shape.hidden, shape.layers, bidirectional=shape.directions == 2).eval()
    original.load_state_dict({name: torch.from_numpy(array) for name, array in problem.weights.items()})
    accelerated = lstmext.accelerate(copy.deepcopy(original))
    x, state = torch.from_numpy(problem.x), (torch.from_numpy(problem.h0), torch.from_numpy(problem.c0))
    if shape.ragged:
        x = pack_padded_sequence(x, torch.from_numpy(problem.lengths), enforce_sorted=False)

    def seconds(module: Any) -> float:
        return median_seconds(lambda: module(x, state), budget=0.05)

    torch.testing.assert_close(accelerated(x, state), original(x, state), atol=1e-5, rtol=0)
    return statistics.median(seconds(original) / seconds(accelerated) for _ in range(rounds))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    rounds, table = parser.parse_args().rounds, []
    print("| Workload | One thread | Two |\n|---|--:|--:|")
    for shape in SUITES["real"]:
        problem, row = Problem(shape), []
        for threads in THREADS:
            torch.set_num_threads(threads)
            with torch.no_grad():
                row.append(speed_up(problem, rounds))
        table.append(row)
        print(f"| {shape.name} | {' | '.join(f'{ratio:.2f}' for ratio in row)} |")
    means = (statistics.geometric_mean(column) for column in zip(*table, strict=True))
    print(f"| **Geometric mean** | {' | '.join(f'{mean:.2f}' for mean in means)} |")


if __name__ == "__main__":
    main()
