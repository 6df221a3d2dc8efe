"""The tensor names of torch.nn.LSTM and torch.nn.LSTMCell."""

import re

import numpy as np

from lstmext.errors import ModelError
from lstmext.formats.tensors import Tensors
from lstmext.ir.spec import Cell, Recurrent

NAME = re.compile(r"(?:weight_(?:ih|hh|hr)|bias_(?:ih|hh))(?:_l(?P<layer>0|[1-9]\d*)(?P<reverse>_reverse)?)?")


def read_layers(tensors: Tensors) -> list[Recurrent]:
    """Read one module. What any of its cells has, all of them must, as in PyTorch."""
    matches = [match for name in tensors.names if (match := NAME.fullmatch(name))]
    numbers = [int(match["layer"]) for match in matches if match["layer"]]
    directions = ("", "_reverse") if any(match["reverse"] for match in matches) else ("",)
    biased = any(match[0].startswith("bias") for match in matches)
    projected = any(match[0].startswith("weight_hr") for match in matches)

    layers: list[Recurrent] = []
    for number in range(max(numbers, default=0) + 1):
        width: int | str = layers[-1].output_size if layers else "inputs"
        cells = []
        for direction in directions:
            cells.append(_read_cell(tensors, f"_l{number}{direction}" if numbers else "", width, biased, projected))
            width = cells[0].input_weights.shape[1]
        layers.append(Recurrent(tuple(cells)))
    return layers


def _read_cell(tensors: Tensors, suffix: str, inputs: int | str, biased: bool, projected: bool) -> Cell:
    recurrent = tensors.take("weight_hh" + suffix, ("4 * hidden_size", "hidden_size"))
    rows, outputs = recurrent.shape
    if rows % 4 or not (projected or rows == 4 * outputs):
        other = {3 * outputs: "; these look like a GRU's weights", 1 * outputs: "; these look like a plain RNN's"}
        hint = "; it may be transposed" if outputs == 4 * rows else other.get(rows, "")
        raise ModelError(
            f"{tensors.prefix}weight_hh{suffix} has shape {recurrent.shape}, but an LSTM without "
            f"weight_hr{suffix} needs (4 * hidden_size, hidden_size){hint}"
        )
    bias = np.zeros(rows)  # float64, so that the sum is exact whichever type is asked for
    for name in ("bias_ih", "bias_hh") if biased else ():
        bias += tensors.take(name + suffix, (rows,))
    return Cell(
        input_weights=tensors.take("weight_ih" + suffix, (rows, inputs)),
        recurrent_weights=recurrent,
        bias=bias,
        backward=suffix.endswith("_reverse"),
        projection=tensors.take("weight_hr" + suffix, (outputs, rows // 4)) if projected else None,
    )
