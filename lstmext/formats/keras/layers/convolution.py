"""Convolution and pooling, over time or inside a step. Each ends a mask, and only the global mean uses one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from lstmext.arrays import Array
from lstmext.errors import ModelError
from lstmext.formats.keras import masks
from lstmext.formats.keras.activations import applied
from lstmext.formats.keras.calls import Forward, LayerCall
from lstmext.formats.keras.files.config import release
from lstmext.formats.keras.layers.core import activation
from lstmext.formats.keras.layers.settings import Readers, Settings, unsupported
from lstmext.formats.keras.masks import KerasTensor
from lstmext.formats.trace.ops import conv
from lstmext.formats.trace.ops.deferred import StageOp
from lstmext.formats.trace.ops.elementwise import combine, true_divide
from lstmext.formats.trace.ops.reduction import reduce
from lstmext.formats.trace.ops.stagewise import apply_stages
from lstmext.formats.trace.tensors import Tensor
from lstmext.ir.stages import Dense, Stage, Window


def _padded(settings: Settings, window: Window, on_theano: bool) -> Window:
    match padding := settings.get("padding"):
        case "valid":
            return window
        case "same" if on_theano:  # Theano pads alike for any stride, and puts the odd step first.
            return replace(window, before=window.span // 2, after=(window.span - 1) // 2)
        case "full" if on_theano:
            return replace(window, before=window.span - 1, after=window.span - 1)
        case "same":
            return replace(window, padding="same")
        case "causal":
            return replace(window, before=window.span - 1)
    raise unsupported(f"{settings.layer.kind} with padding={padding!r}")


def _sliding(
    settings: Settings,
    sizes: Sequence[int],
    operator: Callable[[Tensor, int, conv.WindowsByAxis], StageOp],
    on_theano: bool = False,
) -> Callable[[LayerCall], Tensor]:
    """`operator` takes x, the axis of its channels, and the windows."""
    rank, is_channels_first = len(sizes), settings.is_channels_first
    strides = settings.sizes("strides", rank) if settings.get("strides") else sizes
    shapes = zip(sizes, strides, settings.sizes("dilation_rate", rank, default=1), strict=True)
    windows = [_padded(settings, Window(*shape), on_theano) for shape in shapes]
    shared: dict[tuple[int, ...], Sequence[Stage]] = {}  # The calls of a shared layer use one copy of its weights.

    def slide(call: LayerCall) -> Tensor:
        if (x := call.x).ndim < rank + 2:
            raise ModelError(f"it needs a sequence, but is given {'a vector' if x.ndim < 3 else f'{x.ndim} axes'}")
        channels = x.ndim - 1 - rank * is_channels_first
        first = x.ndim - rank - (not is_channels_first)
        op = operator(x, channels, dict(enumerate(windows, first)))
        along = [first] if rank == 1 else op.along
        if sum(x.size(axis) > 1 or axis in along for axis in range(first, first + rank)) > 1 and along:
            call.context.has_images = True  # Any of its axes could be time, so it is no evidence for one.
        elif along and (not x.time or x.time_axis in (*along, channels)):  # Otherwise it is inside a step.
            x = call.context.run_along(x, along[0])
        return apply_stages(replace(op, source=x, stages=shared.setdefault(tuple(op.along), op.stages)))

    return slide


def _keras_1_kernel(settings: Settings) -> Array:
    """Keras 1 stores the kernel of a 2-D convolution, whose axes changed places in 1.1."""
    size, filters = settings.get("kernel_size"), settings.get("filters")
    if (shape := settings.take("kernel").shape)[:2] == (size, 1) and shape[-1] == filters:
        return settings.take("kernel", (size, 1, "channels", filters))[:, 0]
    return settings.take("kernel", (filters, "channels", size, 1))[..., 0].T


def _kernel(settings: Settings, *others: str) -> tuple[Array, int]:
    """Return the kernel, which is (*sizes, a group's channels, filters), and the number of groups."""
    shape = (*["size"] * settings.spatial_rank, "channels", "filters")
    (groups,) = settings.sizes("groups", 1, default=1)
    if settings.layer.kind.startswith("Conv"):
        settings.expect_with_lora("kernel", *others)
        is_keras_1 = release(settings.version) < (2,) and settings.spatial_rank == 1
        return _keras_1_kernel(settings) if is_keras_1 else settings.take("kernel", shape), groups
    is_renamed = settings.layer.kind.startswith("Depthwise") and release(settings.version) >= (3,)
    settings.expect(name := "kernel" if is_renamed else "depthwise_kernel", *others)
    kernel = settings.take(name, shape)
    return kernel.reshape(*kernel.shape[:-2], 1, -1), kernel.shape[-2]


def _convolution(settings: Settings) -> Forward:
    function, has_bias = activation(settings), bool(settings.get("use_bias"))
    is_separable = settings.layer.kind.startswith("Separable")
    kernel, groups = _kernel(settings, *["pointwise_kernel"] * is_separable, *["bias"] * has_bias)
    *sizes, channels, filters = kernel.shape
    mixing = settings.take("pointwise_kernel", (*[1] * len(sizes), filters, "filters")) if is_separable else kernel
    settings.width, bias = channels * groups, settings.take("bias", mixing.shape[-1:]) if has_bias else None
    pointwise = [Dense(mixing.reshape(filters, -1).T, bias)] if is_separable else []
    on_theano = settings.layer.kind == "Conv1D" and settings.get("backend", None) == "theano"
    weights = np.moveaxis(kernel[::-1] if on_theano else kernel, -1, 0)  # Theano convolves, where others correlate.

    def operator(x: Tensor, channels: int, windows: conv.WindowsByAxis) -> StageOp:
        op = conv.convolution(x, weights, None if pointwise else bias, groups, channels, windows)
        return replace(op, stages=[*op.stages, *pointwise])

    slide = _sliding(settings, sizes, operator, on_theano)
    return lambda call: [KerasTensor(applied(function, slide(call)))]


def _pooling(settings: Settings) -> Forward:
    def operator(x: Tensor, channels: int, windows: conv.WindowsByAxis) -> StageOp:
        return conv.pooling(x, "max" if "Max" in settings.layer.kind else "mean", channels, windows, counts=False)

    slide = _sliding(settings, settings.sizes("pool_size", settings.spatial_rank), operator)
    return lambda call: [KerasTensor(slide(call))]


def _global_pooling(settings: Settings) -> Forward:
    first, channels = (2, 1) if settings.is_channels_first else (1, -1)
    axes, keepdims = range(first, first + settings.spatial_rank), bool(settings.get("keepdims", False))

    def pooled(call: LayerCall) -> Tensor:
        if "Max" in settings.layer.kind:
            return reduce("max", call.x, axes, keepdims)
        if len(axes) > 1 or not (mask := masks.certain(call.mask)):
            return reduce("mean", call.x, axes, keepdims)
        if mask.ndim != 2 or not masks.is_boolean(mask) or (mask.size(1) == 1 and call.x.size(first) > 1):
            raise ModelError("its mask is not a truth value for each step")
        kept = mask.unsqueeze([channels])
        return true_divide(*(reduce("sum", x, axes, keepdims) for x in (combine("where", call.x, kept), kept)))

    return lambda call: [KerasTensor(pooled(call))]


_READERS = {
    **dict.fromkeys(("Conv", "DepthwiseConv", "SeparableConv"), _convolution),
    **dict.fromkeys(("MaxPooling", "AveragePooling"), _pooling),
    **dict.fromkeys(("GlobalMaxPooling", "GlobalAveragePooling"), _global_pooling),
}
READERS: Readers = {f"{kind}{rank}D": reader for kind, reader in _READERS.items() for rank in (1, 2, 3)}
