"""Keras's three cells as ours."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from lstmext.formats.keras.config import Layer
from lstmext.formats.keras.layers.core import activation
from lstmext.formats.keras.layers.reading import Reading, unsupported
from lstmext.ir.stages import Activation, Cell

GATES = {"LSTM": 4, "GRU": 3, "SimpleRNN": 1}


def cells_of(reading: Reading) -> list[Cell]:
    """Of an LSTM, a GRU, a SimpleRNN or an RNN, from the lowest up."""
    if reading.layer.kind != "RNN":
        return [_cell(reading, reading.layer.kind)]
    reading.get("cell")
    return _inside(reading.layer.wrapped, reading.version)


def _inside(layer: Layer, version: str) -> list[Cell]:
    if layer.kind == "StackedRNNCells" and layer.parts:
        return [cell for part in layer.parts.values() for cell in _inside(part, version)]
    if layer.kind not in [f"{kind}Cell" for kind in GATES]:
        raise unsupported(f"RNN({layer.kind})")
    cell = _cell(reading := Reading(layer, version), layer.kind.removesuffix("Cell"))
    reading.finish()
    return [cell]


def _activation(reading: Reading, key: str) -> Activation:
    if not isinstance(function := activation(reading, key), Activation):
        raise unsupported(f"the activation {reading.get(key)!r} in a cell")
    return function


def _cell(reading: Reading, kind: str) -> Cell:
    function, has_bias = _activation(reading, "activation"), reading.get("use_bias")
    resets_after = kind == "GRU" and reading.get("reset_after", False)
    reading.expect("kernel", "recurrent_kernel", *["bias"] * has_bias)
    units = len(reading.take("recurrent_kernel", ("units", "gates * units")))
    rows = GATES[kind] * units
    bias_shape = (2, rows) if resets_after else (rows,)
    cell = Cell(
        input_weights=reading.take("kernel", ("inputs", rows)).T,
        recurrent_weights=reading.take("recurrent_kernel", (units, rows)).T,
        bias=reading.take("bias", bias_shape) if has_bias else np.zeros(bias_shape),
        candidate_activation=function,
    )
    if kind == "SimpleRNN":
        return replace(cell, kind="rnn")
    cell = replace(cell, gate_activation=_activation(reading, "recurrent_activation"))
    if kind == "LSTM":
        return replace(cell, output_activation=function)
    if not resets_after:
        return replace(cell, kind="gru_reset_before")
    of_input, of_state = cell.bias.astype(np.float64)
    bias = of_input + np.pad(of_state[:-units], (0, units))
    return replace(cell, kind="gru", bias=bias, reset_bias=of_state[-units:])
