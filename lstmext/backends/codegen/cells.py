"""A cell's packed weights and scratch, and the values that fill in its templates."""

from __future__ import annotations

import numpy as np

from lstmext.arrays import Array
from lstmext.backends.codegen.literals import applied, clipped, literal
from lstmext.backends.codegen.session import Session
from lstmext.backends.codegen.weights import PANEL, UNIT_GRAIN, WeightArrays, by_gate, round_up
from lstmext.ir.program import Recur
from lstmext.ir.stages import Activation
from lstmext.ir.stages.cell import NORM_EPSILON, Cell

SMALL_UNITS = 48  # with no more units, a step's sums fit in the registers of AVX-512
_LONE_GATES = ("input", "forget", "update", "reset")  # `_gated` writes the output gate, with what it scales


def cell_values(op: Recur, owner: str, weights: WeightArrays, session: Session, steps: int) -> dict[str, object]:
    """Add a cell's weights and scratch, and return its templates' values. It takes at most `steps` steps at once."""
    cell, units = op.cell, round_up(op.cell.hidden_size, UNIT_GRAIN)
    columns, output_columns = round_up(cell.gates * units, PANEL), round_up(cell.output_size, PANEL)
    session.reserve("sums", columns, rows=steps)
    if cell.projection is not None:
        session.reserve("h", output_columns)
    if cell.family == "gru" or cell.projection is not None:
        session.reserve("spare", columns if cell.kind == "gru" else units)
    return {
        **{kind: kind == cell.kind for kind in ("lstm", "gru", "gru_reset_before", "rnn")},
        "small": units <= SMALL_UNITS,
        "unroll": "UNROLL_GATES " * (units <= SMALL_UNITS),
        "projected": op.projected,
        "gates": cell.gates,
        "inputs": cell.input_size,
        "hidden": cell.hidden_size,
        "padded": units,
        "outputs": cell.output_size,
        "columns": columns,
        "output_columns": output_columns,
        "projection_clip": cell.projection_clip and literal(cell.projection_clip),
        **_add_weights(cell, owner, weights, op.projected),
        **{f"{gate}_gate": applied(cell.gate_activation, gate, cell.gate_clip) for gate in _LONE_GATES},
        "candidate": applied(cell.candidate_activation, "candidate", cell.gate_clip),
        **(_lstm_gates(cell, units) if cell.kind == "lstm" else {}),
    }


def _add_weights(cell: Cell, owner: str, weights: WeightArrays, is_projected: bool) -> dict[str, str | None]:
    units = cell.hidden_size
    bias = by_gate(cell.bias, units)
    matrices = {"input": cell.input_weights, "recurrent": cell.recurrent_weights}
    biases: dict[str, tuple[Array | None, int]] = {"bias": (bias, len(bias))}
    vectors = {} if cell.peepholes is None else {"peepholes": by_gate(cell.peepholes, units)}
    if cell.norm_weights is not None:  # the bias is added after the norm
        biases["bias"] = None, len(bias)
        vectors |= {"norm_weights": by_gate(cell.norm_weights, units), "norm_bias": bias}
    if cell.projection is not None:
        matrices["projection"], biases["projection_bias"] = cell.projection, (cell.projection_bias, cell.output_size)
    if cell.kind == "gru":
        shift = None if cell.reset_bias is None else by_gate(np.pad(cell.reset_bias, (2 * units, 0)), units)
        biases["recurrent_bias"] = shift, len(bias)
    if cell.kind == "gru_reset_before":
        matrices["recurrent"], matrices["after_reset"] = (
            cell.recurrent_weights[: 2 * units],
            cell.recurrent_weights[2 * units :],
        )
    if is_projected:
        del matrices["input"], biases["bias"]
    return {
        **dict.fromkeys(("peepholes", "norm_weights", "projection")),
        **{
            part: weights.add_matrix(f"{owner}_{part}", matrix, None if part == "projection" else units)
            for part, matrix in matrices.items()
        },
        **{part: weights.add_bias(f"{owner}_{part}", *shift) for part, shift in biases.items()},
        **{part: weights.add(f"{owner}_{part}", vector) for part, vector in vectors.items()},
    }


def _lstm_gates(cell: Cell, units: int) -> dict[str, object]:
    return {
        "derived": cell.derived_gate,
        "derives_input": cell.derived_gate == "input",
        "derives_forget": cell.derived_gate == "forget",
        "forget_at": (cell.gates - 3) * units,
        "candidate_at": (cell.gates - 2) * units,
        "output_at": (cell.gates - 1) * units,
        "epsilon": literal(NORM_EPSILON),
        "cell_clip": cell.cell_clip and literal(cell.cell_clip),
        "gated_candidate": _gated(cell, "input", cell.candidate_activation, clipped("candidate", cell.gate_clip)),
        "gated_cell": _gated(cell, "output", cell.output_activation, "cell"),
    }


def _gated(cell: Cell, gate: str, activation: Activation, value: str) -> str:
    gate = clipped(gate, cell.gate_clip)
    if (cell.gate_activation.function, activation.function) == ("sigmoid", "tanh"):
        return f"gated_tanh({gate}, {value})"
    return f"{applied(cell.gate_activation, gate)} * {applied(activation, value)}"
