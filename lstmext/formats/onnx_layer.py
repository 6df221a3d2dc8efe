"""The weights and attributes of ONNX's LSTM operator. Needs no `onnx` package."""

from collections.abc import Iterator, Mapping
from numbers import Real
from typing import Any

import numpy as np

from lstmext.arrays import Array
from lstmext.errors import ModelError, listed
from lstmext.ir.fields import weight
from lstmext.ir.stages import Activation, Cell, Recurrent

_ATTRIBUTES = (
    *("activation_alpha", "activation_beta", "activations", "clip", "direction", "hidden_size", "input_forget"),
    *("layout", "output_sequence"),
)
NO_PROJECTION = "ONNX has no projection, so load a PyTorch model that has proj_size from its state dict"
_BACKWARD = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}

# Our function, and the defaults of the parameters that it takes. Implementations disagree where there is None.
ACTIVATIONS: dict[str, tuple[str, tuple[float | None, ...]]] = {
    "Sigmoid": ("sigmoid", ()),
    "Tanh": ("tanh", ()),
    "Relu": ("relu", ()),
    "Softsign": ("softsign", ()),
    "Softplus": ("softplus", ()),
    "LeakyRelu": ("leaky_relu", (0.01,)),
    "Elu": ("elu", (1.0,)),
    "HardSigmoid": ("hard_sigmoid", (0.2, 0.5)),
    "ThresholdedRelu": ("thresholded_relu", (None,)),
    "Affine": ("affine", (None, None)),
    "ScaledTanh": ("scaled_tanh", (None, None)),
}


def read_flag(attributes: Mapping[str, Any], name: str) -> bool:
    value = attributes.get(name, 0)
    if np.ndim(value) or value not in (0, 1):
        raise ModelError(f"{name} is {value!r}, but must be 0 or 1")
    return bool(value)


def read_layer(w: Any, r: Any, b: Any, p: Any, attributes: Mapping[str, Any]) -> Recurrent:
    if unknown := [name for name in attributes if name not in _ATTRIBUTES]:
        raise ModelError(f"the attribute {listed(unknown)} is not understood; LSTM has {listed(_ATTRIBUTES)}")
    direction = _text(attributes.get("direction", "forward"))
    if direction not in _BACKWARD:
        raise ModelError(f"direction is {direction!r}, but must be one of {listed(_BACKWARD)}")
    count = len(_BACKWARD[direction])

    recurrent = weight("R", r, (count, "4 * hidden_size", "hidden_size"))
    hidden = recurrent.shape[2]
    if recurrent.shape[1] != 4 * hidden or attributes.get("hidden_size", hidden) != hidden:
        raise ModelError(
            f"R has shape {recurrent.shape}, but must be ({count}, 4 * hidden_size, hidden_size), with hidden_size "
            f"{attributes.get('hidden_size', hidden)}. {NO_PROJECTION}"
        )
    inputs = weight("W", w, (count, 4 * hidden, "inputs"))
    biases = np.zeros((count, 8 * hidden)) if b is None else weight("B", b, (count, 8 * hidden))
    peepholes = None if p is None else weight("P", p, (count, 3 * hidden))
    clip = attributes.get("clip")
    if clip is not None and not (isinstance(clip, Real) and float(clip) > 0):
        raise ModelError(f"clip is {clip!r}, but must be a positive number; leave it out for none")

    coupled = read_flag(attributes, "input_forget")
    order = [0, 3, 1] if coupled else [0, 2, 3, 1]  # ONNX's blocks run input, output, forget, candidate

    def reordered(blocks: Array) -> Array:
        return np.concatenate([blocks[i * hidden : (i + 1) * hidden] for i in order])

    activations = _read_activations(attributes, count)
    cells = (
        Cell(
            input_weights=reordered(inputs[d]),
            recurrent_weights=reordered(recurrent[d]),
            bias=reordered(biases[d].reshape(2, -1).sum(axis=0, dtype=np.float64)),
            backward=backward,
            peepholes=None if peepholes is None else reordered(peepholes[d]),
            derived_gate="forget" if coupled else None,
            gate_clip=None if clip is None or clip == np.inf else float(clip),
            gate_activation=activations[3 * d],
            candidate_activation=activations[3 * d + 1],
            output_activation=activations[3 * d + 2],
        )
        for d, backward in enumerate(_BACKWARD[direction])
    )
    return Recurrent(tuple(cells))


def _text(value: object) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def _read_activations(attributes: Mapping[str, Any], directions: int) -> list[Activation]:
    names = [_text(name) for name in np.ravel(attributes.get("activations", []))]
    names = names or ["Sigmoid", "Tanh", "Tanh"] * directions
    if len(names) != 3 * directions:
        raise ModelError(f"activations has {len(names)} names, but needs three for each direction: {3 * directions}")
    queues: dict[str, Iterator[float]] = {}
    for parameter in ("activation_alpha", "activation_beta"):
        values = np.ravel(attributes.get(parameter, []))
        queues[parameter] = iter(weight(parameter, values, values.shape).astype(float).tolist())

    known = {name.lower(): entry for name, entry in ACTIVATIONS.items()}
    activations = []
    for name in names:
        if name.lower() not in known:
            raise ModelError(f"the activation {name!r} is not one of {listed(ACTIVATIONS)}")
        function, defaults = known[name.lower()]
        parameters = []
        for (parameter, queue), default in zip(queues.items(), defaults, strict=False):
            if (value := next(queue, default)) is None:
                raise ModelError(f"{name} has no agreed default, so it needs a value in {parameter}")
            parameters.append(value)
        activations.append(Activation(function, *parameters))
    return activations
