"""Builds a spec from the stages that a format has read."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from lstmext import limits
from lstmext.arrays import Array
from lstmext.errors import ModelError
from lstmext.ir.spec import Activation, Cell, Dense, Masking, Spec, Stage, width_given

StoredStates = Mapping[Cell, tuple[Array, Array]]  # h and c, each (1 or B, width)


@dataclass(frozen=True, eq=False)
class Rescale:
    """x * scale + shift, each a scalar or a vector. It becomes part of another stage."""

    scale: Array
    shift: Array


def extended(stages: tuple[Stage, ...], stage: Stage | Rescale) -> tuple[Stage, ...]:
    limits.check("the number of stages", len(stages) + 1, limits.MOST_STAGES)
    if not isinstance(stage, Rescale):
        return stages if stage == Activation("identity") else (*stages, stage)
    size = max(stage.scale.size, stage.shift.size)
    dense = stages[-1] if stages and isinstance(stages[-1], Dense) else None
    # Raw inputs may lie far from zero, where (x - mean) * scale is exact enough but x * scale + bias is not.
    if dense and dense.bias is not None and (stage.scale != 1).any() and not Spec(stages).layers:
        dense = None
    if size == 1 and not dense:
        return (*stages, Activation("affine", float(stage.scale.item()), float(stage.shift.item())))
    width = next((width for earlier in reversed(stages) if (width := width_given(earlier))), size)
    if size not in (1, width):
        raise ModelError(f"its constant has {size} values, but there are {width} features")
    limits.check("the size of its matrix in bytes", 0 if dense else 8 * width * width, limits.MOST_BYTES)
    before, dense = (stages[:-1], dense) if dense else (stages, Dense(np.eye(width, dtype=np.float32)))
    bias = np.zeros(width) if dense.bias is None else dense.bias.astype(np.float64)
    return (*before, Dense(dense.weights * stage.scale.reshape(-1, 1), bias * stage.scale + stage.shift))


def spec_of(stages: Iterable[Stage | Rescale], batch_first: bool | None, stored: StoredStates | None = None) -> Spec:
    """The LSTM's own weights decide the type, and a stored state of zeros counts as none."""
    chain: tuple[Stage, ...] = ()
    for stage in stages:
        chain = extended(chain, stage)
    spec = Spec(chain, batch_first=batch_first)
    if any(cell.input_weights.dtype.type is np.float64 for cell in spec.cells):
        spec = replace(spec, dtype="float64")

    states = {index: stored[cell] for index, cell in enumerate(spec.cells) if stored and cell in stored}
    if not any(part.any() for state in states.values() for part in state):
        return spec
    states = {index: (_without_repeats(h), _without_repeats(c)) for index, (h, c) in states.items()}
    rows = max(len(part) for state in states.values() for part in state)
    initial_h, initial_c = (np.zeros((len(spec.cells), rows, width)) for width in spec.state_widths)
    for index, (h, c) in states.items():
        initial_h[index, :, : h.shape[1]], initial_c[index, :, : c.shape[1]] = h, c
    return replace(spec, initial_h=initial_h, initial_c=initial_c)


def with_padding(spec: Spec) -> Spec:
    """For a file that takes lengths: its LSTM gives zeros past a row's end, and its head runs on them."""
    has_head = bool(spec.layers) and spec.head_start < len(spec.stages) and not spec.pooled
    return replace(spec, masking=Masking(None, "zero")) if has_head else spec


def _without_repeats(rows: Array) -> Array:
    """Rows that are all alike serve any batch size."""
    return rows[:1] if (rows == rows[:1]).all() else rows
