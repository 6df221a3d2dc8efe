"""A layer told from its arrays alone, with the settings that Keras gives it by default."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from lstmext.errors import ModelError
from lstmext.formats.common.selection import Word
from lstmext.formats.keras.files.config import Layer, release
from lstmext.formats.keras.files.containers import Saved
from lstmext.formats.keras.files.legacy_configs import CUDNN
from lstmext.formats.keras.files.weights import LayerWeights
from lstmext.formats.keras.layers.cells import GATES

_NORMS = ("batch_normalization", "layer_normalization")
_CLASSES = (
    None,
    "lstm",
    "gru",
    "simple_rnn",
    "rnn",
    "bidirectional",
    "time_distributed",
    "dense",
    "embedding",
    *_NORMS,
)
_NORM = {"axis": -1, "epsilon": 1e-3, "scale": True, "center": True}


def default_gate(version: str) -> str:
    """Stand-alone Keras changed the default in 2.3, and TensorFlow in 2.0, whose Keras is 2.2.4-tf."""
    return "hard_sigmoid" if (0,) < release(version) < (2, 3) and version != "2.2.4-tf" else "sigmoid"


def with_settings(layer: Layer, word: Word, version: str) -> Layer:
    """Give a layer from `with_defaults` the settings that select has for it, in the words of its constructor."""
    config, is_pair = layer.config, layer.kind == "Bidirectional"
    cell = config["layer"]["config"] if is_pair else config
    keys = [
        key
        for key in ("activation", "recurrent_activation", "epsilon", "return_sequences", "reset_after")
        if key in cell
    ]
    keys += (
        ["merge_mode"] * is_pair
        + ["go_backwards"] * (layer.kind in GATES)
        + ["mask_zero"] * (layer.kind == "Embedding")
    )
    settings = {key: value for key, value in word.only([*keys, "mask"]).items() if key != "mask"}
    for key in settings.keys() & {"return_sequences", "reset_after", "go_backwards", "mask_zero"}:
        word.flag(key)
    if version == "2.2.4-tf" and "recurrent_activation" in cell.keys() - settings.keys() and not cell.get("cudnn"):
        raise ModelError(
            "its gates are sigmoid if it came from TensorFlow 2, and hard_sigmoid if from TensorFlow 1, and both write "
            f"this version. In select, say which, as in {word}:recurrent_activation=sigmoid"
        )
    if not is_pair:
        return replace(layer, config=config | settings)
    merge = {"merge_mode": settings.pop("merge_mode", "concat")}
    halves = {key: config[key] | {"config": config[key]["config"] | settings} for key in ("layer", "backward_layer")}
    return replace(layer, config=halves | merge)


def cell_in(weights: LayerWeights) -> str | None:
    """Return the kind of cell whose recurrent kernel is here, if any. Without names, that is the second array."""
    by_name = zip(weights.arrays.items(), weights.names, strict=True)
    found = [array for (path, array), name in by_name if name == "recurrent_kernel" or path.endswith("cell/vars/1")]
    found = found or list(weights.arrays.values())[1:2] * weights.are_nameless
    ratios = {array.shape[1] / len(array) for array in found if array.ndim == 2 and array.size}
    return next((kind for kind, gates in GATES.items() if ratios == {gates}), None)


def is_cudnn(weights: LayerWeights) -> bool:
    """A CuDNN layer's bias is flat, and twice as long as its kernels are wide."""
    shapes = [array.shape for array in weights.arrays.values()]
    return cell_in(weights) in ("LSTM", "GRU") and any(
        (2 * shape[-1],) in shapes for shape in shapes if len(shape) == 2
    )


def with_defaults(saved: Saved, name: str, is_first: bool) -> Layer:
    weights, kind = saved.weights[name], saved.groups[name].kind if saved.groups else None
    if kind not in _CLASSES:
        raise ModelError(f"its class, {kind}, is not supported")
    ranks = [array.ndim for array in weights.arrays.values()]
    may_be_table = is_first and ranks == [2] and kind is None and "kernel" not in weights.names
    config: dict[str, Any]
    if (cell := cell_in(weights)) and len(weights) > 3:
        forward, backward = (
            {"class_name": cell, "config": _cell(cell, half, saved.version)} for half in weights.halves()
        )
        called, config = "Bidirectional", {"layer": forward, "backward_layer": backward, "merge_mode": "concat"}
    elif cell:
        called, config = cell, _cell(cell, weights, saved.version)
    elif kind == "batch_normalization" or ranks == [1] * 4:
        if (1,) <= release(saved.version) < (2,):
            raise ModelError("BatchNormalization changed during Keras 1, and weights alone do not show its form")
        called, config = "BatchNormalization", _NORM
    elif kind == "layer_normalization" or (kind is None and "layer_norm" in name):  # Other norms have its arrays too.
        called, config = "LayerNormalization", _NORM
    elif kind == "embedding" or "embeddings" in weights.names or may_be_table:
        called, config = "Embedding", {}
    else:
        called, config = "Dense", {"activation": "linear", "use_bias": len(weights) > 1}
    return Layer(called, config, weights=weights)


def _cell(kind: str, weights: LayerWeights, version: str) -> dict[str, Any]:
    config = {"activation": "tanh", "return_sequences": True, "use_bias": len(weights) > 2}
    if is_cudnn(weights):
        return config | CUDNN
    if kind == "GRU":  # Its bias shows its form; without one, it is TensorFlow 2 that changed the default.
        has_two_biases = all(array.ndim == 2 for array in weights.arrays.values())
        is_new = default_gate(version) == "sigmoid" and (release(version) != (2, 3) or version.endswith("-tf"))
        config["reset_after"] = has_two_biases if len(weights) > 2 else is_new
    return config if kind == "SimpleRNN" else config | {"recurrent_activation": default_gate(version)}
