"""Lays weights out for the kernels.

A unit's four gates lie side by side as one real4, with zeros for a gate that has no such weight. A cell's buffer holds,
in real4s and padded with zeros:

    recurrent weights   (P to a multiple of 4, RECURRENT_STRIDE)
    peepholes           (H)
    norm weights        (H)
    norm bias           (H)     which is the cell's bias, if it has layer norm
    projection          (H to a multiple of 4, PROJECTION_STRIDE)     where a real4 is four outputs
    projection bias     (PROJECTION_STRIDE)
"""

import math

import numpy as np

from lstmext.arrays import Array
from lstmext.backends.opencl.programs import Constant
from lstmext.backends.opencl.tuning import DENSE_SIDE, WIDEST_STEP_TILE, divide_up
from lstmext.ir.spec import GATES, NORM_EPSILON, Cell


def _padded(matrix: Array, row_grain: int, column_grain: int) -> Array:
    return np.pad(matrix, ((0, -len(matrix) % row_grain), (0, -matrix.shape[1] % column_grain)))


def pack_dense(weights: Array, bias: Array | None) -> Array:
    """`weights` is (inputs, outputs)."""
    last = np.zeros_like(weights[:1]) if bias is None else bias[None]
    return np.concatenate([_padded(weights, DENSE_SIDE, 4 * DENSE_SIDE), _padded(last, 1, 4 * DENSE_SIDE)])


def _by_unit(cell: Cell, blocks: Array | None, lacking: str | None = None) -> Array:
    """From (gate blocks, ...) to (..., 4 * H), with each unit's gates together."""
    result = np.zeros((*(() if blocks is None else blocks.shape[1:]), cell.hidden_size, 4), cell.bias.dtype)
    gates = [at for at, name in enumerate(GATES) if name not in (cell.derived_gate, lacking)]
    if blocks is not None:
        result[..., gates] = blocks.reshape(len(gates), cell.hidden_size, *blocks.shape[1:]).T
    return result.reshape(*result.shape[:-2], -1)


def pack_inputs(cell: Cell) -> Array:
    return pack_dense(
        _by_unit(cell, cell.input_weights), _by_unit(cell, cell.bias if cell.norm_weights is None else None)
    )


def pack_cell(cell: Cell) -> tuple[Array, dict[str, Constant]]:
    """The cell's buffer, and the constants of cell.cl. Cells whose constants are equal can share a launch."""
    width = 4 * WIDEST_STEP_TILE
    projection = np.zeros((0, 1), cell.bias.dtype) if cell.projection is None else cell.projection.T
    projection_bias = (
        np.zeros(cell.output_size, cell.bias.dtype) if cell.projection_bias is None else cell.projection_bias
    )
    parts = {
        "RECURRENT_AT": _padded(_by_unit(cell, cell.recurrent_weights), 4, width),
        "PEEPHOLES_AT": _by_unit(cell, cell.peepholes, "candidate"),
        "NORM_WEIGHTS_AT": _by_unit(cell, cell.norm_weights),
        "NORM_BIAS_AT": _by_unit(cell, cell.bias),
        "PROJECTION_AT": _padded(projection, 4, width),
        "PROJECTION_BIAS_AT": _padded(projection_bias[None], 1, width),
    }
    *starts, size = np.cumsum([0, *(part.size // 4 for part in parts.values())]).tolist()
    constants: dict[str, Constant] = {
        **dict(zip(parts, starts, strict=True)),
        "CELL_STRIDE": size,
        "HIDDEN": cell.hidden_size,
        "OUTPUTS": cell.output_size,
        "RECURRENT_STRIDE": WIDEST_STEP_TILE * divide_up(4 * cell.hidden_size, width),
        "PROJECTION_STRIDE": WIDEST_STEP_TILE * divide_up(cell.output_size, width),
        "PEEPHOLES": cell.peepholes is not None,
        "LAYER_NORM": cell.norm_weights is not None,
        "NORM_EPSILON": NORM_EPSILON,
        "PROJECTED": cell.projection is not None,
        "DERIVE_INPUT": cell.derived_gate == "input",
        "DERIVE_FORGET": cell.derived_gate == "forget",
        "GATE_CLIP": float(cell.gate_clip or math.inf),
        "CELL_CLIP": float(cell.cell_clip or math.inf),
        "PROJECTION_CLIP": float(cell.projection_clip or math.inf),
        "GATE_ACTIVATION": cell.gate_activation,
        "CANDIDATE_ACTIVATION": cell.candidate_activation,
        "OUTPUT_ACTIVATION": cell.output_activation,
    }
    return np.concatenate([part.ravel() for part in parts.values()]), constants
