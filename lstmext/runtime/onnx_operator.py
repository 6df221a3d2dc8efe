"""ONNX's LSTM operator as a function."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from lstmext.arrays import Array, real_array
from lstmext.errors import InputError
from lstmext.formats.common.chain import chain_of
from lstmext.formats.onnx.recurrent_weights import read_flag, read_layer
from lstmext.ir.checks import prepare
from lstmext.runtime.core import Core
from lstmext.runtime.precisions import Request


def onnx_lstm(
    X: ArrayLike,
    W: ArrayLike,
    R: ArrayLike,
    B: ArrayLike | None = None,
    sequence_lens: ArrayLike | None = None,
    initial_h: ArrayLike | None = None,
    initial_c: ArrayLike | None = None,
    P: ArrayLike | None = None,
    *,
    precision: Request | None = None,
    **attributes: Any,
) -> tuple[Array, Array, Array]:
    """Run the ONNX operator, in its shapes and with its attributes, and return `Y, Y_h, Y_c`.

    The weights are packed at every call; to run them often, load a model instead.
    """
    attributes = {name: value for name, value in attributes.items() if value is not None}
    layer, batch_first = read_layer(W, R, B, P, attributes), read_flag(attributes, "layout")
    core = Core(prepare(chain_of([layer], batch_first)), "auto", precision=precision)
    x = real_array("X", X, InputError)
    if x.ndim != 3 or x.shape[2] != layer.input_size:
        axes = "batch_size, seq_length" if batch_first else "seq_length, batch_size"
        raise InputError(f"X has shape {x.shape}, but this layout and W need ({axes}, {layer.input_size})")
    steps, batch = x.shape[1::-1] if batch_first else x.shape[:2]
    directions, units = len(layer.cells), layer.cells[0].hidden_size

    def swapped(state: Array) -> Array:
        return np.ascontiguousarray(state.swapaxes(0, 1)) if batch_first else state

    def initial(name: str, value: ArrayLike | None) -> Array:
        shape = (batch, directions, units) if batch_first else (directions, batch, units)
        state = np.zeros(shape, core.signature.dtype) if value is None else real_array(name, value, InputError)
        if state.shape != shape:
            raise InputError(f"{name} has shape {state.shape}, but this call needs {shape}")
        return swapped(state)

    state = initial("initial_h", initial_h), initial("initial_c", initial_c)
    lengths = None
    if sequence_lens is not None:
        layout = core.signature.layout((x.shape,), batch_first)
        (lengths,) = core.signature.convert_lengths(sequence_lens, layout, "sequence_lens")
    y, (h, c) = core.run(x, state, lengths=lengths)
    empty = np.full(batch, steps == 0) if lengths is None else lengths == 0
    h[:, empty] = c[:, empty] = 0  # ONNX Runtime gives zeros for a row with no steps
    y = y.reshape(*x.shape[:2], directions, units)
    return y if batch_first else np.ascontiguousarray(y.swapaxes(1, 2)), swapped(h), swapped(c)
