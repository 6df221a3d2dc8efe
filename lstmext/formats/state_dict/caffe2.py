"""The flat parameter list of Caffe2's InferenceLSTM, which is PyTorch's LSTM without the names."""

from collections.abc import Iterable
from typing import Any

from lstmext.arguments import whole_number
from lstmext.errors import ModelError
from lstmext.formats import state_dict
from lstmext.ir.spec import Spec


def read(params: Iterable[Any], num_layers: int, has_biases: bool, bidirectional: bool) -> Spec:
    if not isinstance(params, Iterable):
        raise ModelError(f"params must be a list of arrays, not {type(params).__name__}")
    tensors, layers = list(params), whole_number("num_layers", num_layers, 1)
    kinds = ("weight_ih", "weight_hh", "bias_ih", "bias_hh") if has_biases else ("weight_ih", "weight_hh")
    directions = ("", "_reverse") if bidirectional else ("",)
    if len(tensors) != (needed := layers * len(directions) * len(kinds)):
        raise ModelError(
            f"params has {len(tensors)} arrays, but num_layers={layers}, has_biases={has_biases} and "
            f"bidirectional={bidirectional} need {needed}: {', '.join(kinds)} for each layer and direction"
        )
    names = [f"{kind}_l{layer}{direction}" for layer in range(layers) for direction in directions for kind in kinds]
    spec = state_dict.read(dict(zip(names, tensors, strict=True)), None)
    if (kind := spec.cells[0].family) != "lstm":
        raise ModelError(f"params are shaped as for a {kind.upper()}, but an LSTM's w_hh is (4 * hidden, hidden)")
    return spec
