"""The weights and attributes of ONNX's LSTM, GRU and RNN operators. Needs no `onnx` package."""

from collections.abc import Iterator, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from lstmext.arrays import Array
from lstmext.errors import ModelError, listed
from lstmext.formats.common.gru import resetting_after
from lstmext.ir.fields import weight
from lstmext.ir.stages import Activation, Cell, CellKind, Recurrent

GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
_ATTRIBUTES = (
    *("activation_alpha", "activation_beta", "activations", "clip", "direction", "hidden_size", "layout"),
    "output_sequence",
)
_OWN_ATTRIBUTES = {"LSTM": ["input_forget"], "GRU": ["linear_before_reset"], "RNN": []}
_DEFAULT_ACTIVATIONS = {
    "LSTM": {"gate_activation": "Sigmoid", "candidate_activation": "Tanh", "output_activation": "Tanh"},
    "GRU": {"gate_activation": "Sigmoid", "candidate_activation": "Tanh"},
    "RNN": {"candidate_activation": "Tanh"},
}
NO_PROJECTION = (
    "ONNX has no projection, so use from_torch, or load a PyTorch model that has proj_size from its state dict"
)
PROJECTED_LSTM = "lstmext.ProjectedLSTM"  # from_torch exports such a layer as this operator.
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


def read_layer(w: Any, r: Any, b: Any, p: Any, attributes: Mapping[str, Any], op: str = "LSTM") -> Recurrent:
    gates, known = GATES[op], sorted([*_ATTRIBUTES, *_OWN_ATTRIBUTES[op]])
    if unknown := [name for name in attributes if name not in known]:
        raise ModelError(f"the attribute {listed(unknown)} is not understood; {op} has {listed(known)}")
    direction = _text(attributes.get("direction", "forward"))
    if direction not in _BACKWARD:
        raise ModelError(f"direction is {direction!r}, but must be one of {listed(_BACKWARD)}")
    count = len(_BACKWARD[direction])

    recurrent = weight("R", r, (count, f"{gates} * hidden_size", "hidden_size"))
    hidden = recurrent.shape[2]
    if recurrent.shape[1] != gates * hidden or attributes.get("hidden_size", hidden) != hidden:
        raise ModelError(
            f"R has shape {recurrent.shape}, but must be ({count}, {gates} * hidden_size, hidden_size), "
            f"with hidden_size {attributes.get('hidden_size', hidden)}" + f". {NO_PROJECTION}" * (op == "LSTM")
        )
    inputs = weight("W", w, (count, gates * hidden, "inputs"))
    biases = np.zeros((count, 2 * gates * hidden)) if b is None else weight("B", b, (count, 2 * gates * hidden))
    peepholes = None if p is None else weight("P", p, (count, 3 * hidden))
    clip = attributes.get("clip")
    if clip is not None and not (isinstance(clip, Real) and float(clip) > 0):
        raise ModelError(f"clip is {clip!r}, but must be a positive number; leave it out for none")

    coupled = read_flag(attributes, "input_forget")
    # An LSTM's blocks run input, output, forget, candidate. A GRU's are in our order.
    order = range(gates) if op != "LSTM" else [0, 3, 1] if coupled else [0, 2, 3, 1]
    gru: CellKind = "gru" if read_flag(attributes, "linear_before_reset") else "gru_reset_before"
    kind: CellKind = "lstm" if op == "LSTM" else "rnn" if op == "RNN" else gru

    def reordered(blocks: Array) -> Array:
        return np.concatenate([blocks[i * hidden : (i + 1) * hidden] for i in order])

    halves = biases.astype(np.float64).reshape(count, 2, -1)
    activations: list[dict[str, Any]] = _read_activations(attributes, _DEFAULT_ACTIVATIONS[op], count)
    cells = (
        Cell(
            input_weights=reordered(inputs[d]),
            recurrent_weights=reordered(recurrent[d]),
            bias=reordered(halves[d].sum(axis=0)),
            backward=backward,
            peepholes=None if peepholes is None else reordered(peepholes[d]),
            derived_gate="forget" if coupled else None,
            gate_clip=None if clip is None or clip == np.inf else float(clip),
            kind=kind,
            **activations[d],
        )
        for d, backward in enumerate(_BACKWARD[direction])
    )
    pairs = zip(cells, halves, strict=True)
    return Recurrent(tuple(resetting_after(cell, *both) if kind == "gru" else cell for cell, both in pairs))


def read_projected(weights: Sequence[Array]) -> Recurrent:
    """Read PyTorch's weights for one layer. Each direction has two matrices, any two biases, and its projection."""
    if len(weights) not in (3, 5, 6, 10):
        raise ModelError(f"it has {len(weights)} weights, which are not those of one layer")
    each, cells = 3 if len(weights) % 5 else 5, list[Cell]()
    for first in range(0, len(weights), each):
        w, r, *biases, projection = weights[first : first + each]
        w = weight("W", w, ("4 * hidden_size", "inputs"))
        bias = sum((weight("B", one, (len(w),)) for one in biases), np.zeros(len(w)))
        cells.append(Cell(w, r, bias, backward=bool(first), projection=projection))
    return Recurrent(tuple(cells))


def _text(value: object) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def _read_activations(
    attributes: Mapping[str, Any], usual: Mapping[str, str], directions: int
) -> list[dict[str, Activation]]:
    """Return each direction's activations, by the names that a Cell has for them."""
    names = [_text(name) for name in np.ravel(attributes.get("activations", []))]
    names = names or [*usual.values()] * directions
    if len(names) != (needed := len(usual) * directions):
        each = ("one", "two", "three")[len(usual) - 1]
        raise ModelError(f"activations has {len(names)} names, but needs {each} for each direction: {needed}")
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
    return [dict(zip(usual, activations[d * len(usual) :], strict=False)) for d in range(directions)]
