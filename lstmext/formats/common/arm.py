"""The cell of Arm NN, Compute Library and TFLite, by Arm's tensor names."""

from collections.abc import Iterable

import numpy as np

from lstmext.arrays import Array
from lstmext.errors import ModelError, listed
from lstmext.formats.common.named_tensors import Tensors
from lstmext.ir.fields import Shape, weight
from lstmext.ir.stages import SIGMOID, TANH, Activation, Cell

_GATES = ("input", "forget", "cell", "output")
_INPUT = {gate: f"input_to_{gate}_weights" for gate in _GATES}
_RECURRENT = {gate: f"recurrent_to_{gate}_weights" for gate in _GATES}
_PEEPHOLE = {gate: f"cell_to_{gate}_weights" for gate in _GATES if gate != "cell"}
_BIAS = {gate: "cell_bias" if gate == "cell" else f"{gate}_gate_bias" for gate in _GATES}
_NORM = {gate: f"{gate}_layer_norm_weights" for gate in _GATES}

# In the order of TFLite's operands.
WEIGHTS = (*_INPUT.values(), *_RECURRENT.values(), *_PEEPHOLE.values(), *_BIAS.values())
WEIGHTS += ("projection_weights", "projection_bias")
NORM_WEIGHTS = tuple(_NORM.values())
TENSORS = frozenset((*WEIGHTS, *NORM_WEIGHTS))
SETTINGS = frozenset(("cell_clip", "projection_clip", "activation"))

ACTIVATIONS = {
    "tanh": TANH,
    "sigmoid": SIGMOID,
    "relu": Activation("relu"),
    "relu6": Activation("clamp", 0.0, 6.0),
    "relu_n1_to_1": Activation("clamp", -1.0, 1.0),
}


def read_cell(tensors: Tensors) -> Cell:
    has_input_gate = _whole_or_absent(tensors, "the input gate", [t["input"] for t in (_INPUT, _RECURRENT, _BIAS)])
    gates = _GATES if has_input_gate else _GATES[1:]
    if not has_input_gate and (stray := [t["input"] for t in (_PEEPHOLE, _NORM) if t["input"] in tensors.names]):
        raise ModelError(f"{listed(stray)} can't be used: without {_INPUT['input']}, the input gate is coupled (CIFG)")
    if "projection_bias" in tensors.names:
        _whole_or_absent(tensors, "the projection", ["projection_weights", "projection_bias"])

    hidden, inputs = tensors.peek(_INPUT["forget"], ("units", "inputs")).shape
    projection = tensors.take_optional("projection_weights", ("outputs", hidden))
    outputs = hidden if projection is None else len(projection)

    def stack(names: dict[str, str], shape: Shape) -> Array:
        return np.concatenate([tensors.take(names[gate], shape) for gate in gates if gate in names])

    def stack_optional(feature: str, names: dict[str, str]) -> Array | None:
        present = _whole_or_absent(tensors, feature, [names[gate] for gate in gates if gate in names])
        return stack(names, (hidden,)) if present else None

    activation, projection_clip = _read_activation(tensors), _read_clip(tensors, "projection_clip")
    return Cell(
        input_weights=stack(_INPUT, (hidden, inputs)),
        recurrent_weights=stack(_RECURRENT, (hidden, outputs)),
        bias=stack(_BIAS, (hidden,)),
        peepholes=stack_optional("the peephole set", _PEEPHOLE),
        norm_weights=stack_optional("layer norm", _NORM),
        projection=projection,
        projection_bias=tensors.take_optional("projection_bias", (outputs,)),
        derived_gate=None if has_input_gate else "input",
        cell_clip=_read_clip(tensors, "cell_clip"),
        projection_clip=None if projection is None else projection_clip,
        candidate_activation=activation,
        output_activation=activation,
    )


def _whole_or_absent(tensors: Tensors, feature: str, names: Iterable[str]) -> bool:
    present = [name for name in names if name in tensors.names]
    if present and (missing := [tensors.prefix + name for name in names if name not in present]):
        raise ModelError(f"{feature} is incomplete: it has {listed(present)}, but lacks {listed(missing)}")
    return bool(present)


def _read_clip(tensors: Tensors, name: str) -> float | None:
    if name not in tensors.names:
        return None
    value = tensors.take_raw(name)
    clip = float(weight(tensors.prefix + name, value, (1,) * np.ndim(value)).item())
    if clip < 0:
        raise ModelError(f"{tensors.prefix}{name} is {clip:g}, but a clip is positive, or 0 for none")
    return clip or None


def _read_activation(tensors: Tensors) -> Activation:
    value = tensors.take_raw("activation") if "activation" in tensors.names else "tanh"
    name = ",".join(np.asarray(value).astype(str).flat).lower()
    if name == "none":
        raise ModelError(
            "activation 'none' is refused: Arm NN and TFLite then give h = o * candidate, ignoring the cell state, "
            "where the model was trained with h = o * c. Load the Keras model instead"
        )
    if name not in ACTIVATIONS:
        raise ModelError(f"{tensors.prefix}activation is {name!r}, but must be one of {listed(ACTIVATIONS)}")
    return ACTIVATIONS[name]
