"""Convolution and pooling, over time or inside a step. Each ends a mask, and only the global mean uses one."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from lstmext import limits
from lstmext.arrays import Array
from lstmext.errors import ModelError
from lstmext.formats.keras import logic, masks
from lstmext.formats.keras.activations import applied
from lstmext.formats.keras.arithmetic import join, reduced
from lstmext.formats.keras.files.config import release
from lstmext.formats.keras.layers.core import activation
from lstmext.formats.keras.layers.reshaping import is_channels_first
from lstmext.formats.keras.layers.settings import Apply, Readers, Reading, Use, ending_mask, unsupported
from lstmext.formats.keras.shaping import expanded, moved
from lstmext.formats.keras.tensors import Tensor, run_along
from lstmext.ir.stages import Convolution, Pool, Window


def _window(reading: Reading, size: int, on_theano: bool = False) -> Window:
    window = Window(size, reading.single("strides") or size, reading.single("dilation_rate", 1))
    match padding := reading.get("padding"):
        case "valid":
            return window
        case "same" if on_theano:  # whatever the stride, and with the odd step first
            return replace(window, before=window.span // 2, after=(window.span - 1) // 2)
        case "full" if on_theano:
            return replace(window, before=window.span - 1, after=window.span - 1)
        case "same":
            return replace(window, padding="same")
        case "causal":
            return replace(window, before=window.span - 1)
    raise unsupported(f"{reading.layer.kind} with padding={padding!r}")


def _sliding(reading: Reading, stage: Convolution | Pool) -> Callable[[Tensor], Tensor]:
    channels_at = -2 if is_channels_first(reading) else -1

    def apply(x: Tensor) -> Tensor:
        if x.rank < 3:
            raise ModelError("it needs a sequence, but is given a vector")
        x = moved(x, x.axis(channels_at), -1)
        places = x.axis(-2)
        is_inside = x.is_inside_a_step or (x.time is not None and x.time < places)
        x = x if is_inside else run_along(x, places)
        *outer, positions, channels = x.index.shape
        if max(outer) > 1:
            raise unsupported(f"{reading.layer.kind} over several sequences in a row or step")
        window = replace(stage.window, positions=positions if is_inside else None)
        node = x.network.add(replace(stage, window=window), x.flat())
        channels = len(stage.weights) if isinstance(stage, Convolution) else channels
        return moved(x.holding(node, (*outer, x.network.values[node].width // channels, channels)), -1, channels_at)

    return apply


def _ungrouped(kernel: Array, groups: int) -> Array:
    """(size, channels / groups, filters) as (size, channels, filters), with zeros between the groups."""
    size, channels, filters = kernel.shape
    if groups == 1:
        return kernel
    if groups < 1 or filters % groups:
        raise ModelError(f"its {filters} filters do not make {groups} groups")
    limits.check("the size of its kernel in bytes", 8 * kernel.size * groups, limits.MOST_BYTES)
    in_group = np.arange(groups)[:, None] == np.arange(filters) // (filters // groups)
    return np.where(in_group[:, None], kernel[:, None], 0).reshape(size, groups * channels, filters)


def _keras_1_kernel(reading: Reading) -> Array:
    """It is that of a 2-D convolution, whose axes changed places in 1.1."""
    size, filters = reading.get("kernel_size"), reading.get("filters")
    if (shape := reading.take("kernel").shape)[:2] == (size, 1) and shape[-1] == filters:
        return reading.take("kernel", (size, 1, "channels", filters))[:, 0]
    return reading.take("kernel", (filters, "channels", size, 1))[..., 0].T


def _kernel(reading: Reading, *others: str) -> Array:
    """Every kind of convolution as the plain one that does the same."""
    shape, groups = ("size", "channels", "filters"), reading.get("groups", 1)
    if reading.layer.kind == "Conv1D":
        reading.expect_with_lora("kernel", *others)
        if release(reading.version) < (2,):
            return _keras_1_kernel(reading)
        return _ungrouped(reading.take("kernel", shape), groups)
    if reading.layer.kind == "DepthwiseConv1D":
        reading.expect(name := "kernel" if release(reading.version) >= (3,) else "depthwise_kernel", *others)
        kernel = reading.take(name, shape)
        return _ungrouped(kernel.reshape(len(kernel), 1, -1), kernel.shape[1])
    reading.expect("depthwise_kernel", "pointwise_kernel", *others)
    first = reading.take("depthwise_kernel", shape)
    second = reading.take("pointwise_kernel", (1, first[0].size, "filters"))
    limits.check("the size of its kernel in bytes", 8 * len(first) * second.size, limits.MOST_BYTES)
    return np.asarray(np.einsum("kcm,cmf->kcf", first, second.reshape(*first.shape[1:], -1), dtype=np.float64))


def _convolution(reading: Reading) -> Apply:
    function, has_bias = activation(reading), bool(reading.get("use_bias"))
    size, reading.width, filters = (kernel := _kernel(reading, *["bias"] * has_bias)).shape
    bias = reading.take("bias", (filters,)) if has_bias else None
    on_theano = reading.layer.kind == "Conv1D" and reading.get("backend", None) == "theano"
    kernel = kernel[::-1] if on_theano else kernel  # Theano convolves, where the others correlate
    slide = _sliding(reading, Convolution(kernel.transpose(2, 0, 1), bias, _window(reading, size, on_theano)))
    return ending_mask(lambda x: applied(function, slide(x)))


def _pooling(reading: Reading) -> Apply:
    window = _window(reading, reading.single("pool_size"))
    return ending_mask(_sliding(reading, Pool("max" if "Max" in reading.layer.kind else "mean", window)))


def _global_pooling(reading: Reading) -> Apply:
    axis, channels = (2, 1) if is_channels_first(reading) else (1, 2)
    keepdims = reading.get("keepdims", False)

    def pooled(use: Use) -> Tensor:
        if "Max" in reading.layer.kind:
            return reduced("max", use.x, axis, keepdims)
        if not (mask := masks.certain(use.mask)):
            return reduced("mean", use.x, axis, keepdims)
        if mask.rank != 2 or not mask.is_boolean or mask.size(1) not in (None, use.x.size(axis)):
            raise ModelError("its mask is not a truth value for each step")
        shown = expanded(mask, channels)
        return join("divide", *(reduced("sum", x, axis, keepdims) for x in (logic.where(shown, use.x), shown)))

    return lambda use: [replace(pooled(use), mask=None)]


READERS: Readers = {
    **dict.fromkeys(("Conv1D", "DepthwiseConv1D", "SeparableConv1D"), _convolution),
    **dict.fromkeys(("MaxPooling1D", "AveragePooling1D"), _pooling),
    **dict.fromkeys(("GlobalMaxPooling1D", "GlobalAveragePooling1D"), _global_pooling),
}
