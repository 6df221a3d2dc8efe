"""Keras's three cells as ours."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from lstmext.formats.common.gru import resetting_after
from lstmext.formats.keras.files.config import Layer
from lstmext.formats.keras.layers.core import activation
from lstmext.formats.keras.layers.settings import Reading, unsupported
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
    function, has_bias = _activation(reading, "activation"), bool(reading.get("use_bias"))
    is_cudnn = reading.get("cudnn", False)
    resets_after = kind == "GRU" and (reading.get("reset_after", False) or is_cudnn)
    reading.expect("kernel", "recurrent_kernel", *["bias"] * has_bias)
    units = len(reading.take("recurrent_kernel", ("units", "gates * units")))
    rows = GATES[kind] * units
    bias_shape = (2, rows) if resets_after else (rows,)
    kernels = reading.take("kernel", ("inputs", rows)), reading.take("recurrent_kernel", (units, rows))
    if is_cudnn:  # each gate's block holds the bytes of its transpose, and every gate has two biases
        weights = [np.vstack([block.reshape(units, -1) for block in np.hsplit(each, GATES[kind])]) for each in kernels]
        bias = reading.take("bias", (2 * rows,)).reshape(2, rows)
        bias = bias if resets_after else bias.sum(0, dtype=np.float64)
    else:
        weights = [each.T for each in kernels]
        bias = reading.take("bias", bias_shape) if has_bias else np.zeros(bias_shape)
    cell = Cell(input_weights=weights[0], recurrent_weights=weights[1], bias=bias, candidate_activation=function)
    if kind == "SimpleRNN":
        return replace(cell, kind="rnn")
    cell = replace(cell, gate_activation=_activation(reading, "recurrent_activation"))
    if kind == "LSTM":
        return replace(cell, output_activation=function)
    if not resets_after:
        return replace(cell, kind="gru_reset_before")
    return resetting_after(cell, *cell.bias.astype(np.float64))
