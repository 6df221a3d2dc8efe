"""An LSTM operator that takes one step, written out in plain stages, so that it is read as any other step is."""

from __future__ import annotations

from dataclasses import replace

from lstmext.errors import ModelError
from lstmext.formats.trace.fuse.reroll import alike
from lstmext.formats.trace.ops import array
from lstmext.formats.trace.ops.deferred import RecurrentOp
from lstmext.formats.trace.ops.elementwise import activate, combine
from lstmext.formats.trace.ops.recurrent import time_major
from lstmext.formats.trace.ops.stagewise import apply_stage
from lstmext.formats.trace.tensors import Tensor, known
from lstmext.ir.stages import Cell, Dense


def spelled_out(operator: RecurrentOp) -> tuple[Tensor, Tensor, Tensor]:
    """Return the operator's y, h and c."""
    (cell, *others), (h, c) = operator.layer.cells, operator.states[0]
    plain = Cell(cell.input_weights, cell.recurrent_weights, cell.bias)
    plain = replace(plain, **{name: value for name, value in vars(cell).items() if name.endswith("activation")})
    x = time_major(operator)
    if others or not alike(cell, plain) or x.shape[0] > 1 or h is None or c is None or operator.lengths:
        raise ModelError("as part of a step, only a plain LSTM that takes one step from a given state is understood")

    from_x = apply_stage(x.squeeze([0]), Dense(cell.input_weights, cell.bias), [-1])
    sums = combine("add", from_x, apply_stage(known(h), Dense(cell.recurrent_weights), [-1]))
    functions = [cell.gate_activation] * 2 + [cell.candidate_activation, cell.gate_activation]
    i, f, g, o = map(activate, array.split(sums, 1, [cell.hidden_size] * 4), functions)
    new_c = combine("add", combine("multiply", f, c), combine("multiply", i, g))
    new_h = combine("multiply", o, activate(new_c, cell.output_activation))
    return new_h if operator.layout == "step" else new_h.unsqueeze([operator.layout == "batch-first"]), new_h, new_c
