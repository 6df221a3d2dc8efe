"""What every format's GRU needs, if it resets after its recurrent product."""

from dataclasses import replace

import numpy as np

from lstmext.arrays import Array
from lstmext.ir.stages import Cell


def resetting_after(cell: Cell, input_bias: Array, recurrent_bias: Array) -> Cell:
    """Sum a GRU's two biases, except for the candidate's recurrent one, which the reset gate scales."""
    gates = len(recurrent_bias) * 2 // 3
    bias = np.r_[(input_bias + recurrent_bias)[:gates], input_bias[gates:]]
    return replace(cell, kind="gru", bias=bias, reset_bias=recurrent_bias[gates:])
