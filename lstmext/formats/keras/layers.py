"""Turns one Keras layer into stages."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

import numpy as np

from lstmext.arrays import Array
from lstmext.checks import Shape, weight
from lstmext.errors import ModelError, listed
from lstmext.formats.keras.containers import Layer, layer_of
from lstmext.formats.selection import BUILT_IN
from lstmext.spec import Activation, Cell, Dense, Embedding, Masking, Merge, Pooling, Recurrent, Stage

_WITHOUT_EFFECT = (
    *("InputLayer", "Masking", "Identity", "ActivityRegularization", "Dropout", "SpatialDropout1D", "AlphaDropout"),
    *("GaussianDropout", "GaussianNoise"),
)
_MERGES: dict[str, Merge] = {"concat": "concat", "sum": "sum", "mul": "multiply", "ave": "average"}

# Settings that matter only in training or in building the model. Any other that is set and not read is refused.
_IGNORED = re.compile(
    r".*_(initializer|regularizer|constraint)|name|trainable|dtype|seed|(recurrent_)?dropout|unit_forget_bias"
    r"|implementation|unroll|use_cudnn|stateful|return_state|batch_input_shape|input_(shape|length|dim)|output_dim|units"
)
_READ = {
    "LSTM": (
        "activation",
        "recurrent_activation",
        "use_bias",
        "return_sequences",
        "go_backwards",
        "zero_output_for_mask",
    ),
    "Bidirectional": ("layer", "backward_layer", "merge_mode"),
    "TimeDistributed": ("layer",),
    "Dense": ("activation", "use_bias"),
    "Embedding": ("mask_zero",),
    "Activation": ("activation",),
    "Softmax": ("axis",),
    "ReLU": ("max_value",),
    "LeakyReLU": ("alpha", "negative_slope"),
    "ELU": ("alpha",),
}


def stages_of(layer: Layer, weights: list[Array], version: str) -> list[Stage]:
    if layer.kind in _WITHOUT_EFFECT:
        return []
    config = _settings(layer)
    match layer.kind:
        case "LSTM":
            cell = _cell(config, weights, version)
            sequences = config["return_sequences"]
            return [
                Recurrent((cell,), reverse_output=cell.backward and sequences),
                *[Pooling("final")] * (not sequences),
            ]
        case "Bidirectional":
            return _bidirectional(config, weights, version)
        case "TimeDistributed":
            inner = layer_of(config["layer"])
            if inner.kind in ("LSTM", "Bidirectional", "Embedding", "Masking"):
                raise ModelError(f"TimeDistributed({inner.kind}) is not supported")
            return stages_of(inner, weights, version)
        case "Dense":
            kernel = _take(weights, 1 + config["use_bias"], 0, "kernel", ("inputs", "units"))
            bias = _take(weights, 2, 1, "bias", kernel.shape[1:]) if config["use_bias"] else None
            return [Dense(kernel.T, bias), _activation(config["activation"], version)]
        case "Embedding":
            return [Embedding(_take(weights, 1, 0, "embeddings", ("tokens", "width")))]
        case "Activation":
            return [_activation(config["activation"], version)]
        case "Softmax":
            if config["axis"] not in (-1, [-1]):
                raise ModelError(f"axis={config['axis']} is not supported; only -1 is")
            return [Activation("softmax")]
        case "ReLU":
            limit = config.get("max_value")
            return [Activation("relu") if limit is None else Activation("clamp", 0.0, float(limit))]
        case "LeakyReLU":
            return [Activation("leaky_relu", float(config["alpha" if "alpha" in config else "negative_slope"]))]
    return [Activation("elu", float(config["alpha"]))]


def mask_value(layer: Layer) -> float | None:
    if layer.kind == "Masking":
        return float(layer.config["mask_value"])
    return 0.0 if layer.kind == "Embedding" and layer.config.get("mask_zero") else None


def masking_after(layer: Layer, masking: Masking) -> Masking:
    """What a hidden step gives once it has been through this layer."""
    inner = layer_of(layer.config["layer"]) if layer.kind in ("Bidirectional", "TimeDistributed") else layer
    if inner.kind == "Softmax":
        raise ModelError("Keras applies the mask inside a Softmax layer; use Activation('softmax')")
    if inner.kind != "LSTM":
        return masking
    sequences = inner.config["return_sequences"]
    zeros = sequences if layer.kind == "Bidirectional" else inner.config.get("zero_output_for_mask", False)
    if zeros and not sequences:
        raise ModelError("zero_output_for_mask is supported only with return_sequences")
    return replace(masking, output="zero" if zeros else "repeat")


def default_gate(version: str) -> str:
    """Stand-alone Keras changed its default in 2.3."""
    return "hard_sigmoid" if re.fullmatch(r"2\.[012]\.\d+", version) else "sigmoid"


def looks_like_lstm(weights: list[Array]) -> bool:
    shapes = [array.shape for array in weights]
    return len(shapes) in (2, 3, 4, 6) and len(shapes[1]) == 2 and shapes[1][1] == 4 * shapes[1][0]


def guess_stages(weights: list[Array], version: str, first: bool) -> list[Stage]:
    """Read a layer of which only the weights are known, with Keras's defaults."""
    if not looks_like_lstm(weights):
        kind = "Embedding" if first and len(weights) == 1 else "Dense"
        config = {"activation": "linear", "use_bias": len(weights) > 1} if kind == "Dense" else {}
        return stages_of(Layer(kind, config, []), weights, version)
    config = {"activation": "tanh", "recurrent_activation": default_gate(version), "return_sequences": True}
    config["use_bias"] = len(weights) % 3 == 0
    if len(weights) < 4:
        return stages_of(Layer("LSTM", config, []), weights, version)
    return _bidirectional({"layer": {"class_name": "LSTM", "config": config}, "merge_mode": "concat"}, weights, version)


def _settings(layer: Layer) -> dict[str, Any]:
    if layer.kind not in _READ:
        raise ModelError(f"{layer.kind} is not supported; these layers are: {listed([*_READ, *_WITHOUT_EFFECT], 30)}")
    config = layer.config
    if unknown := [
        key for key in config if config[key] and key not in _READ[layer.kind] and not _IGNORED.fullmatch(key)
    ]:
        raise ModelError(f"{listed(f'{key}={config[key]!r}' for key in unknown)} is not supported")
    return config


def _take(weights: list[Array], count: int, index: int, name: str, shape: Shape) -> Array:
    if len(weights) != count:
        raise ModelError(
            f"it has weights of shapes {listed(array.shape for array in weights) or '()'}, not {count} arrays"
        )
    if weights[index].dtype.kind in "iu":
        raise ModelError(f"its {name} is quantised; load the model as it was before")
    return weight(name, weights[index], shape)


def _activation(name: Any, version: str) -> Activation:
    if name == "hard_sigmoid":
        if not version:
            raise ModelError("hard_sigmoid differs between Keras 2 and 3, and the file names no version")
        return Activation("hard_sigmoid", 0.2 if version.startswith("2") else 1 / 6, 0.5)
    if name == "leaky_relu":
        return Activation("leaky_relu", 0.2)
    if not isinstance(name, str) or not isinstance(found := BUILT_IN.get(name), Activation):
        raise ModelError(f"the activation {name!r} is not supported")
    return found


def _cell(config: dict[str, Any], weights: list[Array], version: str) -> Cell:
    count = 2 + config["use_bias"]
    units = len(_take(weights, count, 1, "recurrent_kernel", ("units", "4 * units")))
    activation = _activation(config["activation"], version)
    return Cell(
        input_weights=_take(weights, count, 0, "kernel", ("inputs", 4 * units)).T,
        recurrent_weights=_take(weights, count, 1, "recurrent_kernel", (units, 4 * units)).T,
        bias=_take(weights, count, 2, "bias", (4 * units,)) if config["use_bias"] else np.zeros(4 * units),
        backward=bool(config.get("go_backwards")),
        gate_activation=_activation(config["recurrent_activation"], version),
        candidate_activation=activation,
        output_activation=activation,
    )


def _bidirectional(config: dict[str, Any], weights: list[Array], version: str) -> list[Stage]:
    layers = [layer_of(config["layer"]), layer_of(config.get("backward_layer") or config["layer"])]
    if other := [layer.kind for layer in layers if layer.kind != "LSTM"]:
        raise ModelError(f"Bidirectional({other[0]}) is not supported")
    if config["merge_mode"] not in _MERGES:
        raise ModelError(f"merge_mode={config['merge_mode']!r} is not supported; these are: {listed(_MERGES)}")
    first, second = map(_settings, layers)
    count = 2 + first["use_bias"]
    forward, other_cell = _cell(first, weights[:count], version), _cell(second, weights[count:], version)
    # Keras flips the second layer's output whichever way it read, so a swapped pair comes out reversed.
    cells, sequences = (forward, replace(other_cell, backward=not forward.backward)), first["return_sequences"]
    layer = Recurrent(cells, _MERGES[config["merge_mode"]], reverse_output=forward.backward and sequences)
    return [layer] if sequences else [layer, Pooling("final")]
