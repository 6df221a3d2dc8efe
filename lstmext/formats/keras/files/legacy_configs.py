"""The configs of Keras 1, and of the layers that Keras 2 later dropped, in Keras 2's words."""

from __future__ import annotations

import re
from functools import partial
from typing import Any

from lstmext.errors import ModelError
from lstmext.formats.common.entries import entry
from lstmext.formats.keras.files.config import input_shape, layer_of, release
from lstmext.io import json_text

Entry = dict[str, Any]  # It has a class_name and a config.

_KINDS = {"Convolution1D": "Conv1D", "AtrousConvolution1D": "Conv1D", "TimeDistributedDense": "Dense"}
_KEYS = {
    "inner_activation": "recurrent_activation",
    "bias": "use_bias",
    "nb_filter": "filters",
    "filter_length": "kernel_size",
    "subsample_length": "strides",
    "atrous_rate": "dilation_rate",
    "border_mode": "padding",
    "pool_length": "pool_size",
    "stride": "strides",
    "length": "size",
}
_IDLE = re.compile(r"(\w+_)?init|consume_less|dropout_[WU]|p|sigma|input_dtype")
_IMPLIED: dict[str, dict[str, Any]] = {
    **{kind: {"use_bias": True} for kind in ("LSTM", "GRU", "SimpleRNN")},
    "BatchNormalization": {"scale": True, "center": True},
    "PReLU": {"shared_axes": None},
}
CUDNN = {"activation": "tanh", "recurrent_activation": "sigmoid", "use_bias": True, "cudnn": True}
_MERGES = {"sum": "Add", "mul": "Multiply", "ave": "Average", "max": "Maximum", "concat": "Concatenate", "dot": "Dot"}


def parsed(text: str, version: str, on_theano: bool) -> Any:
    """Parse the model_config of a legacy .h5."""
    return json_text.parse(text, ModelError, object_hook=partial(_upgraded, version, on_theano))


def _upgraded(version: str, on_theano: bool, saved: Entry) -> Entry:
    """JSON hands over the inner objects first, so the layers inside this one are done."""
    kind, config = saved.get("class_name"), saved.get("config")
    if kind == "Sequential" and isinstance(config, list) and config and entry(config[0], "branches", list, None):
        return saved | {"class_name": "Model", "config": _as_graph(saved)}
    if not isinstance(kind, str) or not isinstance(config, dict):
        return saved
    if kind == "Merge" and "mode_type" in config:
        return saved | _merge(config)
    if kind in ("CuDNNLSTM", "CuDNNGRU"):
        kind, config = kind.removeprefix("CuDNN"), config | CUDNN
    if release(version) < (2,):
        kind = _KINDS.get(kind, kind)
        renamed = {_KEYS.get(key, key): value for key, value in config.items() if not _IDLE.fullmatch(key)}
        config = _IMPLIED.get(kind, {}) | renamed
    if on_theano and _differs_on_theano(kind, config, version):
        config = config | {"backend": "theano"}  # A layer that does not read this is then refused.
    return saved | {"class_name": kind, "config": config}


def _differs_on_theano(kind: str, config: dict[str, Any], version: str) -> bool:
    if kind == "BatchNormalization":
        return version == "1.0.7"  # That release added epsilon after the square root.
    return kind.endswith("Conv1D") or (kind.endswith("Pooling1D") and config.get("padding") == "same")


def _merge(config: dict[str, Any]) -> Entry:
    mode = str(config.get("mode")) if config["mode_type"] == "raw" else "a function"
    settings = {
        "concat": {"axis": config.get("concat_axis")},
        "dot": {"axes": config.get("dot_axes"), "normalize": False},
    }
    saved = {
        "class_name": _MERGES.get(mode, f"Merge by {mode}"),
        "config": {"name": config.get("name"), **settings.get(mode, {})},
    }
    return saved | ({"branches": config["layers"]} if "layers" in config else {})


def _as_graph(sequential: Entry) -> dict[str, Any]:
    """Rewrite a Sequential that starts with a Merge of other models, whose weights are stored as if its own."""
    layers: dict[str, Entry] = {}
    inputs: list[Any] = []

    def called(saved: Entry, sources: list[Any]) -> list[Any]:
        name = entry(layer_of(saved).config, "name", str, "") or f"#{len(layers)}"
        nodes = layers.setdefault(name, saved | {"name": name, "inbound_nodes": []})["inbound_nodes"]
        nodes += [sources] * (bool(sources) and sources not in nodes)
        return [name, nodes.index(sources) if sources else 0, 0]

    def end_of(model: Entry) -> list[Any]:
        config = entry(model, "config", dict | list)
        if entry(model, "class_name") == "Model":
            own = {entry(each, "name", str): each for each in entry(config, "layers", list)}
            if shared := [name for name in own if layers.setdefault(name, own[name]) != own[name]]:
                raise ModelError(f"a Merge of models that share the layer {shared[0]!r} is not supported")
            inputs.extend(entry(config, "input_layers", list))
            return next(iter(entry(config, "output_layers", list)), [])
        first, *others = config if model["class_name"] == "Sequential" and config else [model]
        sources = [end_of(branch) for branch in entry(first, "branches", list, [])]
        if not sources and entry(first, "class_name") != "InputLayer":
            layer = layer_of(first)
            port = {"name": f"{layer.config.get('name', len(layers))}_input", "batch_input_shape": input_shape(layer)}
            sources = [called({"class_name": "InputLayer", "config": port}, [])]
            inputs.extend(sources)
        end = called(first, sources)
        inputs.extend([] if sources else [end])
        for saved in others:
            end = called(saved, [end])
        return end

    output = end_of(sequential)
    return {"layers": list(layers.values()), "input_layers": inputs, "output_layers": [output]}
