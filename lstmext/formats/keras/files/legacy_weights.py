"""Keras 1's arrays, as Keras 2 names and joins them."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from lstmext.arrays import Array
from lstmext.errors import ModelError
from lstmext.formats.keras.files.weights import LayerWeights

_ROLES = {
    "W": "kernel",
    "U": "recurrent_kernel",
    "b": "bias",
    "gamma": "gamma",
    "beta": "beta",
    "running_mean": "moving_mean",
    "running_std": "moving_variance",  # It has held the variance since 1.0.7, the first to save whole models.
    "alphas": "alpha",
}
_GATES = {"i": "ifco", "z": "zrh"}  # The gates are in Keras 2's order, and are found by the first.
_PLACES = {12: (0, 6, 3, 9), 9: (0, 3, 6)}  # For each number of arrays, each gate's W, U and b start here.
_NAMELESS = re.compile(r"(param|Variable)(_\d+)?(:\d+)?")

# A name such as lstm_1_W_i_2:0 has the layer, the role, a gate, and what TensorFlow adds.
NAME = re.compile(rf"(.+?)_({'|'.join(_ROLES)})(?:_([ifcozrh]))?((?:_\d+)?(?::\d+)?)")


def upgraded(weights: LayerWeights) -> LayerWeights:
    """Upgrade a top-level layer's or model's arrays. What is not understood stays, so that its layer is refused."""
    if any(map(_NAMELESS.fullmatch, weights.arrays)):  # An initialiser of the user's own may drop a name.
        return _by_place(weights)
    found = {path: NAME.fullmatch(path) for path in weights.arrays}
    with_bias = {match[1] for match in found.values() if match and match[2] == "b"}
    arrays = {}
    for path, match in found.items():
        if not match:
            arrays[path] = weights.arrays[path]
            continue
        layer, role, gate, ending = match.groups()
        name = "param" if role == "W" and layer not in with_bias else _ROLES[role]  # A lone W may be a table.
        if not gate:
            arrays[f"{layer}/{name}{ending}"] = weights.arrays[path]
        elif gate in _GATES:
            blocks = [weights.arrays.get(f"{layer}_{role}_{each}{ending}") for each in _GATES[gate]]
            arrays[f"{layer}/{name}{ending}"] = _joined(blocks)
    return LayerWeights(arrays)


def _by_place(weights: LayerWeights) -> LayerWeights:
    arrays = list(weights.arrays.values())
    shapes = [array.shape for array in arrays]
    if len(arrays) in _PLACES and shapes[3:] == shapes[:-3]:
        arrays = [_joined([arrays[place + role] for place in _PLACES[len(shapes)]]) for role in range(3)]
    return LayerWeights({f"param_{number}": array for number, array in enumerate(arrays)})


def _joined(gates: list[Any]) -> Array:
    if len({np.shape(gate) for gate in gates}) > 1 or not np.ndim(gates[0]):
        raise ModelError("the file is damaged: the arrays for a cell's gates are missing, or differ in shape")
    return np.hstack(gates)
