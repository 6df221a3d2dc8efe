"""Keras's three cells as ours."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from lstmext.formats.common.gru import resetting_after
from lstmext.formats.keras.files.config import Layer
from lstmext.formats.keras.layers.core import activation
from lstmext.formats.keras.layers.settings import Settings, unsupported
from lstmext.ir.stages import Activation, Cell

GATES = {"LSTM": 4, "GRU": 3, "SimpleRNN": 1}


def cells_of(settings: Settings) -> list[Cell]:
    """Return the cells of an LSTM, a GRU, a SimpleRNN or an RNN, from the lowest up."""
    if settings.layer.kind != "RNN":
        return [_cell(settings, settings.layer.kind)]
    settings.get("cell")
    return _inside(settings.layer.wrapped, settings.version)


def _inside(layer: Layer, version: str) -> list[Cell]:
    if layer.kind == "StackedRNNCells" and layer.parts:
        return [cell for part in layer.parts.values() for cell in _inside(part, version)]
    if layer.kind not in [f"{kind}Cell" for kind in GATES]:
        raise unsupported(f"RNN({layer.kind})")
    cell = _cell(settings := Settings(layer, version), layer.kind.removesuffix("Cell"))
    settings.finish()
    return [cell]


def _activation(settings: Settings, key: str) -> Activation:
    if not isinstance(function := activation(settings, key), Activation):
        raise unsupported(f"the activation {settings.get(key)!r} in a cell")
    return function


def _cell(settings: Settings, kind: str) -> Cell:
    function, has_bias = _activation(settings, "activation"), bool(settings.get("use_bias"))
    is_cudnn = settings.get("cudnn", False)
    resets_after = kind == "GRU" and (settings.get("reset_after", False) or is_cudnn)
    settings.expect("kernel", "recurrent_kernel", *["bias"] * has_bias)
    units = len(settings.take("recurrent_kernel", ("units", "gates * units")))
    rows = GATES[kind] * units
    bias_shape = (2, rows) if resets_after else (rows,)
    kernels = settings.take("kernel", ("inputs", rows)), settings.take("recurrent_kernel", (units, rows))
    if is_cudnn:  # Each gate's block holds the bytes of its transpose, and every gate has two biases.
        weights = [np.vstack([block.reshape(units, -1) for block in np.hsplit(each, GATES[kind])]) for each in kernels]
        bias = settings.take("bias", (2 * rows,)).reshape(2, rows)
        bias = bias if resets_after else bias.sum(0, dtype=np.float64)
    else:
        weights = [each.T for each in kernels]
        bias = settings.take("bias", bias_shape) if has_bias else np.zeros(bias_shape)
    cell = Cell(input_weights=weights[0], recurrent_weights=weights[1], bias=bias, candidate_activation=function)
    if kind == "SimpleRNN":
        return replace(cell, kind="rnn")
    cell = replace(cell, gate_activation=_activation(settings, "recurrent_activation"))
    if kind == "LSTM":
        return replace(cell, output_activation=function)
    if not resets_after:
        return replace(cell, kind="gru_reset_before")
    return resetting_after(cell, *cell.bias.astype(np.float64))
