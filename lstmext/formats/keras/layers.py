"""Turns one Keras layer into stages."""

from __future__ import annotations

import re
import reprlib
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from lstmext.arrays import Array
from lstmext.errors import ModelError, listed
from lstmext.formats.keras.containers import Layer, layer_of, release
from lstmext.formats.keras.weights import Weights
from lstmext.formats.linear import Masking
from lstmext.formats.selection import BUILT_IN, built_in
from lstmext.ir.fields import Shape, weight
from lstmext.ir.stages import FINAL, Activation, Cell, Dense, Embedding, Merge, Recurrent, Softmax, Stage

MOST_SUGGESTED = 30  # layers in a select, so that a refusal fits a screen
RECURRENT = ("LSTM", "Bidirectional")
WITHOUT_EFFECT = (
    *("InputLayer", "Identity", "ActivityRegularization", "Dropout", "SpatialDropout1D", "AlphaDropout"),
    *("GaussianDropout", "GaussianNoise"),
)
_WITH_WEIGHTS = (*RECURRENT, "TimeDistributed", "Dense", "Embedding")
_OWN_CLASS = "; it may be a class of your own with that name"
_WORDS = BUILT_IN | {"leaky_relu": Activation("leaky_relu", 0.2)}
_MERGES: dict[str, Merge] = {"concat": "concat", "sum": "sum", "mul": "multiply", "ave": "average"}

# Settings that matter only in training or in building the model. Any other that is set and not read is refused.
_IGNORED = re.compile(
    r".*_(initializer|regularizer|constraint)|name|trainable|dtype|seed|(recurrent_)?dropout|unit_forget_bias"
    r"|implementation|unroll|use_cudnn|stateful|return_state|batch_input_shape|input_(shape|length|dim)|output_dim|units"
    r"|autocast"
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
    "Dense": ("activation", "use_bias", "lora_rank", "lora_alpha"),
    "Embedding": ("mask_zero", "lora_rank", "lora_alpha"),
    "Activation": ("activation",),
    "Softmax": ("axis",),
    "ReLU": ("max_value",),
    "LeakyReLU": ("alpha", "negative_slope"),
    "ELU": ("alpha",),
    "Masking": ("mask_value",),
    **dict.fromkeys(WITHOUT_EFFECT, ("rate", "noise_shape", "stddev", "l1", "l2")),
}
_ALWAYS_SAVED = {
    "LSTM": ("activation", "recurrent_activation", "use_bias", "return_sequences"),
    "Bidirectional": ("layer", "merge_mode"),
    "Dense": ("activation", "use_bias"),
    **{kind: _READ[kind] for kind in ("TimeDistributed", "Activation", "Softmax", "ELU", "Masking")},
}


class Unsupported(ModelError):
    """A kind of layer or a setting that we do not run."""

    what: str


def _unsupported(what: str, remark: str = "") -> Unsupported:
    error = Unsupported(f"{what} is not supported{remark}")
    error.what = what
    return error


def word(name: str, parts: Iterable[str], version: str) -> Stage:
    """What Keras means by a name in `select` that is not among the file's `parts`."""
    return _activation(name, version) if name == "hard_sigmoid" else built_in(name, parts, _WORDS)


def stages_of(layer: Layer, weights: Weights, version: str) -> list[Stage]:
    if layer.kind == "InputLayer":
        return []
    config = _settings(layer)
    if layer.kind not in _WITH_WEIGHTS and any(array.dtype.kind == "f" for array in weights.arrays.values()):
        raise _unsupported(f"{layer.kind} with weights", _OWN_CLASS)
    if layer.kind in (*WITHOUT_EFFECT, "Masking"):
        return []
    match layer.kind:
        case "LSTM":
            cell = _cell(config, weights, version)
            sequences = config["return_sequences"]
            return [
                Recurrent((cell,), reverse_output=cell.backward and sequences),
                *[FINAL] * (not sequences),
            ]
        case "Bidirectional":
            return _bidirectional(config, weights, version)
        case "TimeDistributed":
            inner = layer_of(config["layer"])
            if inner.kind in ("LSTM", "Bidirectional", "Embedding", "Masking"):
                raise _unsupported(f"TimeDistributed({inner.kind})")
            return stages_of(inner, weights, version)
        case "Dense":
            arrays = _with_lora(config, weights, "kernel", *["bias"] * config["use_bias"])
            kernel = _take(arrays, "kernel", ("inputs", "units"))
            bias = _take(arrays, "bias", kernel.shape[1:]) if config["use_bias"] else None
            return [Dense(kernel.T, bias), _activation(config["activation"], version)]
        case "Embedding":
            return [Embedding(_take(_with_lora(config, weights, "embeddings"), "embeddings", ("tokens", "width")))]
        case "Activation":
            return [_activation(config["activation"], version)]
        case "Softmax":
            if config["axis"] not in (-1, [-1]):
                raise _unsupported(f"Softmax with axis={config['axis']}", "; only -1 is")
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


def _settings(layer: Layer) -> dict[str, Any]:
    if layer.kind not in _READ:
        raise _unsupported(layer.kind, f"; these layers are: {listed(_READ, 30)}")
    config = layer.config
    if unknown := [
        key for key in config if config[key] and key not in _READ[layer.kind] and not _IGNORED.fullmatch(key)
    ]:
        raise _unsupported(f"{layer.kind} with {listed((f'{key}={reprlib.repr(config[key])}' for key in unknown), 3)}")
    if missing := [key for key in _ALWAYS_SAVED.get(layer.kind, ()) if key not in config]:
        raise _unsupported(f"{layer.kind} without the setting {missing[0]}", _OWN_CLASS)
    return config


def _named(weights: Weights, *names: str) -> dict[str, Array]:
    if any(array.dtype.kind in "iu" for array in weights.arrays.values()):
        raise _unsupported("a quantised layer", "; load the model as it was before")
    return weights.named(*names)


def _take(arrays: dict[str, Array], name: str, shape: Shape) -> Array:
    return weight(name, arrays[name], shape)


def _with_lora(config: dict[str, Any], weights: Weights, matrix: str, *others: str) -> dict[str, Array]:
    """A legacy .h5 keeps LoRA's two factors apart. Other files have added them to the matrix."""
    rank, factors = config.get("lora_rank"), (f"lora_{matrix}_a", f"lora_{matrix}_b")
    if not rank or factors[0] not in weights.names:
        return _named(weights, matrix, *others)
    arrays = _named(weights, matrix, *others, *factors)
    base = _take(arrays, matrix, ("rows", "columns"))
    a, b = _take(arrays, factors[0], (len(base), rank)), _take(arrays, factors[1], (rank, base.shape[1]))
    return arrays | {matrix: base + (config.get("lora_alpha") or rank) / rank * (a.astype(np.float64) @ b)}


def _activation(name: Any, version: str) -> Any:
    if name == "hard_sigmoid":
        if not version:
            raise ModelError("hard_sigmoid differs between Keras 2 and 3, and the file names no version")
        return Activation("hard_sigmoid", 0.2 if release(version) < (3,) else 1 / 6, 0.5)
    if isinstance(name, dict):  # a function or an object that is not among Keras's activations, whatever it is called
        called = name.get("registered_name") or name.get("class_name")
        raise _unsupported(f"the custom activation {reprlib.repr(called)}")
    if not isinstance(found := _WORDS.get(name), Activation | Softmax):
        raise _unsupported(f"the activation {name!r}")
    return found


def _cell(config: dict[str, Any], weights: Weights, version: str) -> Cell:
    arrays = _named(weights, "kernel", "recurrent_kernel", *["bias"] * config["use_bias"])
    units = len(_take(arrays, "recurrent_kernel", ("units", "4 * units")))
    activation = _activation(config["activation"], version)
    return Cell(
        input_weights=_take(arrays, "kernel", ("inputs", 4 * units)).T,
        recurrent_weights=_take(arrays, "recurrent_kernel", (units, 4 * units)).T,
        bias=_take(arrays, "bias", (4 * units,)) if config["use_bias"] else np.zeros(4 * units),
        backward=bool(config.get("go_backwards")),
        gate_activation=_activation(config["recurrent_activation"], version),
        candidate_activation=activation,
        output_activation=activation,
    )


def _bidirectional(config: dict[str, Any], weights: Weights, version: str) -> list[Stage]:
    layers = [layer_of(config["layer"]), layer_of(config.get("backward_layer") or config["layer"])]
    if other := [layer.kind for layer in layers if layer.kind != "LSTM"]:
        raise _unsupported(f"Bidirectional({other[0]})")
    if config["merge_mode"] not in _MERGES:
        raise _unsupported(f"merge_mode={config['merge_mode']!r}", f"; these are: {listed(_MERGES)}")
    first, second = map(_settings, layers)
    halves = weights.halves()
    forward, other_cell = _cell(first, halves[0], version), _cell(second, halves[1], version)
    # Keras flips the second layer's output whichever way it read, so a swapped pair comes out reversed.
    cells, sequences = (forward, replace(other_cell, backward=not forward.backward)), first["return_sequences"]
    layer = Recurrent(cells, _MERGES[config["merge_mode"]], reverse_output=forward.backward and sequences)
    return [layer] if sequences else [layer, FINAL]
