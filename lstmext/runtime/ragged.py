"""Runs sequences of any lengths in shared batches, so that each gives what it would alone."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from lstmext.arrays import Array
from lstmext.runtime.core import Core
from lstmext.runtime.windows import VALUES_IN_A_PIECE


def of_each(core: Core, sequences: Sequence[Array], vectors: Array | None = None, **options: Any) -> list[list[Array]]:
    """Return each sequence's outputs. If the model also takes a vector, `vectors` has a row for each sequence."""
    program, results = core.program, [list[Array]() for _ in sequences]
    # Where a file itself takes lengths, padding shows in its results, so there must be none.
    for group in groups(list(map(len, sequences)), steps_in_a_batch(core), pads=not program.takes_lengths):
        x, lengths = padded([sequences[place] for place in group])
        xs = [vectors[group] if vectors is not None and one.port.kind == "vector" else x for one in program.inputs]
        ys = list(zip(core.outputs_of(xs, lengths=lengths, **options), program.outputs, strict=True))
        for row, (place, steps) in enumerate(zip(group, lengths, strict=True)):
            kept = [y[row] if one.port.kind == "vector" else y[row, : one.clock.steps(steps)] for y, one in ys]
            results[place] = [part.copy() for part in kept]
    return results


def padded(sequences: Sequence[Array]) -> tuple[Array, list[int]]:
    """Return one batch-first array of the sequences, and their lengths. The longest must come first."""
    x = np.zeros((len(sequences), *sequences[0].shape), sequences[0].dtype)
    for row, sequence in zip(x, sequences, strict=True):
        row[: len(sequence)] = sequence
    return x, list(map(len, sequences))


def steps_in_a_batch(core: Core) -> int:
    return max(1, VALUES_IN_A_PIECE // max(value.width for value in core.spec.values))


def groups(lengths: list[int], room: int, pads: bool = True) -> Iterator[list[int]]:
    """Yield the places of rows that can share a batch of `room` steps, longest first."""
    group = list[int]()
    for place in sorted(range(len(lengths)), key=lambda place: -lengths[place]):
        longest = lengths[group[0]] if group else 0
        if group and (longest * (len(group) + 1) > room or (not pads and lengths[place] != longest)):
            yield group
            group = []
        group.append(place)
    if group:
        yield group
