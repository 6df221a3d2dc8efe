"""The tensor names of torch.nn's recurrent modules and their cells, and of its norms."""

import re
from dataclasses import replace

import numpy as np

from lstmext.arrays import Array
from lstmext.errors import ModelError
from lstmext.formats.common.gru import resetting_after
from lstmext.formats.common.named_tensors import Tensors
from lstmext.ir.fields import check_choice, check_number
from lstmext.ir.stages import Activation, Cell, CellKind, Embedding, LayerNorm, Recurrent, Scale

NAME = re.compile(r"(?:weight_(?:ih|hh|hr)|bias_(?:ih|hh))(?:_l(?P<layer>0|[1-9]\d*)(?P<reverse>_reverse)?)?")
EPSILON = 1e-5  # Both norms have this default.
_KINDS: dict[float, CellKind] = {4: "lstm", 3: "gru", 1: "rnn"}  # The key is the number of gates.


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
    recurrent = tensors.take("weight_hh" + suffix, ("gates * hidden_size", "hidden_size"))
    rows, outputs = recurrent.shape
    kind = "lstm" if projected and rows % 4 == 0 else None if projected else _KINDS.get(rows / outputs)
    if kind is None:
        raise ModelError(
            f"{tensors.prefix}weight_hh{suffix} has shape {recurrent.shape}, but an LSTM without weight_hr{suffix} "
            "needs (4 * hidden_size, hidden_size), a GRU 3 times and a plain RNN once"
            + "; it may be transposed"
            * (outputs / rows in _KINDS)
        )
    # In float64, so that their sum is exact whichever type is asked for.
    input_bias, recurrent_bias = (
        tensors.take(name + suffix, (rows,)).astype(np.float64) if biased else np.zeros(rows)
        for name in ("bias_ih", "bias_hh")
    )
    cell = Cell(
        input_weights=tensors.take("weight_ih" + suffix, (rows, inputs)),
        recurrent_weights=recurrent,
        bias=input_bias + recurrent_bias,
        backward=suffix.endswith("_reverse"),
        projection=tensors.take("weight_hr" + suffix, (outputs, rows // 4)) if projected else None,
        kind=kind,
    )
    check_choice(
        f"{tensors.prefix}nonlinearity", function := tensors.settings.get("nonlinearity", "tanh"), ("tanh", "relu")
    )
    if kind == "rnn":
        return replace(cell, candidate_activation=Activation(function))
    return _as_gru(cell, input_bias, recurrent_bias) if kind == "gru" else cell


def _as_gru(cell: Cell, input_bias: Array, recurrent_bias: Array) -> Cell:
    """PyTorch's blocks run reset, update, candidate."""
    hidden = cell.hidden_size
    order = np.r_[hidden : 2 * hidden, :hidden, 2 * hidden : 3 * hidden]
    cell = replace(cell, input_weights=cell.input_weights[order], recurrent_weights=cell.recurrent_weights[order])
    return resetting_after(cell, input_bias[order], recurrent_bias[order])


def read_batch_norm(tensors: Tensors) -> Scale:
    mean = tensors.take("running_mean", ("features",))
    variance = tensors.take("running_var", mean.shape).astype(np.float64)
    if "num_batches_tracked" in tensors.names:
        tensors.take_raw("num_batches_tracked")
    if variance.min() < 0:
        raise ModelError(f"{tensors.prefix}running_var holds {variance.min():g}, which is no variance")
    weights, bias = (tensors.take_optional(name, mean.shape) for name in ("weight", "bias"))
    return Scale((1 if weights is None else weights) / np.sqrt(variance + _epsilon(tensors)), bias, mean)


def read_layer_norm(tensors: Tensors) -> LayerNorm:
    weights = tensors.take("weight", ("features",))
    if "bias" not in tensors.names:
        raise ModelError(
            f"{tensors.prefix}weight is a vector with no bias, which may be a PReLU, an RMSNorm or a LayerNorm; "
            "export the model to ONNX, which records that"
        )
    return LayerNorm(weights, tensors.take("bias", weights.shape), _epsilon(tensors))


def _epsilon(tensors: Tensors) -> float:
    check_number(f"{tensors.prefix}eps", epsilon := tensors.settings.get("eps", EPSILON), least=0)
    return float(epsilon)


def read_embedding(table: Array, tensors: Tensors) -> Embedding:
    """With `max_norm`, PyTorch shortens each row that it looks up."""
    if (most := tensors.settings.get("max_norm")) is None:
        return Embedding(table)
    order = tensors.settings.get("norm_type", 2)
    check_number(f"{tensors.prefix}max_norm", most, least=0)
    if order != np.inf:
        check_number(f"{tensors.prefix}norm_type", order, least=0)
    norms = np.linalg.norm(table.astype(np.float64), order, axis=1, keepdims=True)
    return Embedding(table * np.where(norms > most, most / (norms + 1e-7), 1))
