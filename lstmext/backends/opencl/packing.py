"""Lays weights out for the kernels.

A unit's four gates lie side by side as one real4, with zeros for a gate that has no such weight. A GRU's are update,
reset and candidate, with the recurrent part of the candidate's sum apart in the fourth place. A plain RNN has only the
candidate. A cell's buffer holds, in real4s and padded with zeros:

    recurrent weights   (P to a multiple of 4, RECURRENT_STRIDE)
    peepholes           (H)
    norm weights        (H)
    late bias           (H)     the cell's bias if it has layer norm, or a GRU's reset bias
    projection          (H to a multiple of 4, PROJECTION_STRIDE)     where a real4 is four outputs
    projection bias     (PROJECTION_STRIDE)
"""

import math
from collections.abc import Sequence

import numpy as np

from lstmext.arrays import Array
from lstmext.backends.opencl.programs import NUMBERS, MacroValue
from lstmext.backends.opencl.tuning import DENSE_SIDE, WIDEST_STEP_TILE, divide_up, has_second_product
from lstmext.ir.stages.cell import GATES, NORM_EPSILON, Cell


def _padded(matrix: Array, row_grain: int, column_grain: int) -> Array:
    return np.pad(matrix, ((0, -len(matrix) % row_grain), (0, -matrix.shape[1] % column_grain)))


def pack_dense(weights: Array, bias: Array | None) -> Array:
    """Pad (inputs, outputs) weights to the tiles of dense.cl, and append the bias as a last row."""
    last = np.zeros_like(weights[:1]) if bias is None else bias[None]
    return np.concatenate([_padded(weights, DENSE_SIDE, 4 * DENSE_SIDE), _padded(last, 1, 4 * DENSE_SIDE)])


def _places(cell: Cell, lacking: str | None = None) -> list[int]:
    """Return where each of the cell's gate blocks goes in a real4."""
    if cell.kind != "lstm":
        return [2] if cell.kind == "rnn" else [0, 1, 2]
    return [at for at, name in enumerate(GATES) if name not in (cell.derived_gate, lacking)]


def _by_unit(cell: Cell, blocks: Array | None, places: Sequence[int]) -> Array:
    """Rearrange from (gate blocks, ...) to (..., 4 * H), with each unit's gates together."""
    result = np.zeros((*(() if blocks is None else blocks.shape[1:]), cell.hidden_size, 4), cell.bias.dtype)
    if blocks is not None:
        result[..., places] = blocks.reshape(len(places), cell.hidden_size, *blocks.shape[1:]).T
    return result.reshape(*result.shape[:-2], -1)


def pack_inputs(cell: Cell) -> Array:
    bias = cell.bias if cell.norm_weights is None else None
    return pack_dense(_by_unit(cell, cell.input_weights, _places(cell)), _by_unit(cell, bias, _places(cell)))


def order_of_sums(cell: Cell) -> Array:
    """Return which of the input product's sums goes in each place of the units' real4s, or -1 for none."""
    order = np.full((cell.hidden_size, 4), -1, np.int64)
    order[:, _places(cell)] = np.arange(len(cell.bias)).reshape(cell.gates, -1).T
    return order.ravel()


def pack_cell(cell: Cell) -> tuple[Array, dict[str, MacroValue]]:
    """Return the cell's buffer, and the constants of cell.cl that say where its parts are."""
    width, places = 4 * WIDEST_STEP_TILE, _places(cell)
    recurrent, projection, late_bias = cell.recurrent_weights, cell.projection, _by_unit(cell, cell.bias, places)
    if cell.kind == "gru":
        places, late_bias = [0, 1, 3], _by_unit(cell, cell.reset_bias, [3])
    if cell.kind == "gru_reset_before":
        places, (recurrent, projection) = [0, 1], np.split(recurrent, [2 * cell.hidden_size])
    projection_bias = (
        np.zeros(cell.output_size, cell.bias.dtype) if cell.projection_bias is None else cell.projection_bias
    )
    parts = {
        "RECURRENT_AT": _padded(_by_unit(cell, recurrent, places), 4, width),
        "PEEPHOLES_AT": _by_unit(cell, cell.peepholes, _places(cell, "candidate")),
        "NORM_WEIGHTS_AT": _by_unit(cell, cell.norm_weights, places),
        "LATE_BIAS_AT": late_bias,
        "PROJECTION_AT": _padded(np.zeros((0, 1), cell.bias.dtype) if projection is None else projection.T, 4, width),
        "PROJECTION_BIAS_AT": _padded(projection_bias[None], 1, width),
    }
    starts = np.cumsum([0, *(part.size // 4 for part in parts.values())]).tolist()
    packed = np.concatenate([part.ravel() for part in parts.values()])
    return packed, dict(zip([*parts, "CELL_STRIDE"], starts, strict=True))


def options_of(cell: Cell) -> dict[str, MacroValue]:
    """Return the constants of cell.cl that give a cell's sizes and options. Cells that agree in these pack alike."""
    width = 4 * WIDEST_STEP_TILE
    return {
        "KIND": NUMBERS[cell.kind],
        "HIDDEN": cell.hidden_size,
        "OUTPUTS": cell.output_size,
        "RECURRENT_STRIDE": WIDEST_STEP_TILE * divide_up(4 * cell.hidden_size, width),
        "PROJECTION_STRIDE": WIDEST_STEP_TILE * divide_up(cell.output_size, width),
        "PEEPHOLES": cell.peepholes is not None,
        "LAYER_NORM": cell.norm_weights is not None,
        "NORM_EPSILON": NORM_EPSILON,
        "PROJECTED": has_second_product(cell),
        "DERIVE_INPUT": cell.derived_gate == "input",
        "DERIVE_FORGET": cell.derived_gate == "forget",
        "GATE_CLIP": float(cell.gate_clip or math.inf),
        "CELL_CLIP": float(cell.cell_clip or math.inf),
        "PROJECTION_CLIP": float(cell.projection_clip or math.inf),
        "GATE_ACTIVATION": cell.gate_activation,
        "CANDIDATE_ACTIVATION": cell.candidate_activation,
        "OUTPUT_ACTIVATION": cell.output_activation,
    }
