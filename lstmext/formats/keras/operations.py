"""Operations outside layers, which all end a mask. Keras 3 and TensorFlow name most of them alike."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from lstmext.errors import ModelError, listed
from lstmext.formats import operators
from lstmext.formats.keras import activations, masks, tensorflow_ops
from lstmext.formats.keras.activations import applied
from lstmext.formats.keras.arguments import integer, integers, number, operand
from lstmext.formats.keras.calls import Context
from lstmext.formats.keras.files.config import Layer, SavedCall, decoded, leaves, release, substituted
from lstmext.formats.keras.layers.settings import unsupported
from lstmext.formats.keras.masks import Doubt, KerasTensor
from lstmext.formats.trace.network import places_in
from lstmext.formats.trace.ops import array, deferred, elementwise, logic, matmul, norm, reduction
from lstmext.formats.trace.ops.deferred import OpResult
from lstmext.formats.trace.ops.elementwise import activate, combine, true_divide
from lstmext.formats.trace.ops.stagewise import as_tensor
from lstmext.formats.trace.tensors import Tensor, constant, shape_of
from lstmext.ir.stages import Activation

# Each parameter of the functions below, with what reads its argument, and the other names that files give it.
_PARAMETERS: dict[str, tuple[Callable[[Any], Any], str]] = {
    **dict.fromkeys(("x", "condition", "ends", "strides"), (operand, "")),
    "begins": (operand, "begin"),
    "a": (operand, "x1"),
    "b": (operand, "y x2 other bias indices"),
    "xs": (lambda values: [operand(x) for x in (values if isinstance(values, list) else [values])], ""),
    "low": (operand, "clip_value_min x_min"),
    "high": (operand, "clip_value_max x_max"),
    "amounts": (operand, "pad_width paddings"),
    "counts": (operand, "multiples repeats"),
    "parts": (operand, "num_or_size_splits indices_or_sections"),
    "sizes": (lambda value: value, "newshape shape size"),
    "axis": (integers, "dim squeeze_dims perm axes axis1 source"),
    "target": (integer, "axis2 destination"),
    "keepdims": (bool, "keep_dims"),
    "slope": (number, "negative_slope alpha"),
    "most": (number, "max_value"),
    "order": (number, "ord"),
    "filling": (number, "constant_values fill_value"),
    **dict.fromkeys(("threshold", "beta", "epsilon"), (number, "")),
    "transpose_a": (bool, "adj_x"),
    "transpose_b": (bool, "adj_y"),
    "key": (lambda value: value, "slice_spec"),
    "dtype": (str, "DstT output_type"),
    "equation": (str, "subscripts"),
}
_ALIASES = {alias: name for name, (_, aliases) in _PARAMETERS.items() for alias in aliases.split()}

Axes = Sequence[int] | None


def _all_or(x: Tensor, axis: Axes) -> Sequence[int]:
    return range(x.ndim) if axis is None else axis


def _reducing(function: Callable[[Tensor, Sequence[int], bool], Tensor]) -> Callable[..., Tensor]:
    return lambda x, axis=None, keepdims=False: function(x, _all_or(x, axis), keepdims)


def _arg_extreme(largest: bool, x: Tensor, axis: Axes = None, keepdims: bool = False, dtype: str = "") -> Tensor:
    if axis is None:
        raise ModelError("it needs an axis")
    return reduction.arg_extreme(x, integer(axis), keepdims, largest)


def _norm(x: Tensor, order: float = 2, axis: Axes = None, keepdims: bool = False) -> Tensor:
    if axis is None or len(axis) != 1:
        raise unsupported("a norm of matrices")
    return reduction.vector_norm(order, x, axis, keepdims)


def _normalize(x: Tensor, axis: Axes = (-1,), order: float = 2, epsilon: float = 1e-7) -> Tensor:
    return as_tensor(norm.unit_norm(x, _all_or(x, axis), order, epsilon))


def _clip(x: Tensor, low: Tensor, high: Tensor) -> Tensor:
    if low.ndim or high.ndim:
        return combine("minimum", combine("maximum", x, low), high)
    return activate(x, Activation("clamp", number(low), number(high)))


def _cast(x: Tensor, dtype: str, *, context: Context) -> Tensor:
    if dtype not in ("bool", "int32", "int64", "float32", "float64"):
        raise unsupported(f"a cast to {dtype}")
    if dtype == "bool":
        return masks.truth(x)
    if x.is_data and dtype.startswith("int"):
        return x if masks.is_boolean(x) else context.as_tokens(x)
    return elementwise.cast(x, np.dtype(dtype))


def _full_like(x: Tensor, filling: float, dtype: str | None = None, *, context: Context) -> Tensor:
    context.measured.update(places_in(x.values) if x.is_data else ())
    return masks.filled(x, filling)


def _reshape(x: Tensor, sizes: Any, *, context: Context) -> Tensor:
    target = integers(sizes)
    return array.regroup(x, [x.size(0), *target[1:]] if target[:1] == [context.rows] else target)


def _broadcast_to(x: Tensor, sizes: Any, *, context: Context) -> Any:
    """A size of None, and the file's own batch size, stand for whatever x has there."""
    if isinstance(sizes, list):
        sizes = [1 if size is None or (not axis and size == context.rows) else size for axis, size in enumerate(sizes)]
    return array.expand(x, operand(sizes))


def _get_item(x: Tensor, key: Any) -> Tensor:
    def bound(value: Any) -> int | None:
        if isinstance(value, list) or (value is not None and operand(value).ndim):
            raise ModelError("an index that is a list or a tensor is not supported")
        return None if value is None else integer(value)

    def part(each: Any) -> array.Key:
        if isinstance(each, slice):
            return slice(bound(each.start), bound(each.stop), bound(each.step))
        return ... if each is ... else bound(each)

    return array.index(x, list(map(part, key if isinstance(key, list) else [key])))


def _swap_axes(x: Tensor, axis: Sequence[int], target: int) -> Tensor:
    order, first, second = list(range(x.ndim)), x.axis(integer(axis)), x.axis(target)
    order[first], order[second] = second, first
    return x.transpose(order)


def _split(x: Tensor, parts: Tensor, axis: Sequence[int] = (0,)) -> list[Tensor]:
    """Cut x into so many equal parts, or at these places."""
    if not parts.ndim:
        return array.split_evenly(x, integer(axis), integer(parts))
    return [array.slice_axis(x, integer(axis), slice(*ends)) for ends in pairwise([0, *parts.ints(), None])]


def _split_by_size(x: Tensor, parts: Tensor, axis: Sequence[int] = (0,)) -> list[Tensor]:
    if parts.ndim and x.is_time(integer(axis)) and parts.ints()[-1:] == [-1]:  # The last part may have any length.
        return _split(x, constant(np.cumsum(parts.ints()[:-1], dtype=int)), axis)
    return array.split(x, integer(axis), parts.ints()) if parts.ndim else _split(x, parts, axis)


def _pad(x: Tensor, amounts: Tensor, mode: Any = "constant", filling: float = 0.0) -> Tensor:
    name: Any = str(mode).lower()
    if name not in ("constant", "reflect", "symmetric"):
        raise unsupported(f"padding in the mode {mode}")
    return array.pad(x, amounts, name, constant(filling))


def _take(x: Tensor, b: Tensor, axis: Axes = None, *, context: Context) -> Tensor:
    if axis is None:
        raise ModelError("it needs an axis")
    return as_tensor(deferred.gather(x, context.as_tokens(b) if b.is_data else b, integer(axis)))


def _matmul(a: Tensor, b: Tensor, transpose_a: bool = False, transpose_b: bool = False) -> Tensor:
    a, b = (x.move_axis(-1, -2) if is_swapped else x for x, is_swapped in ((a, transpose_a), (b, transpose_b)))
    return as_tensor(matmul.matmul(a, b))


def _dot(a: Tensor, b: Tensor) -> Tensor:
    if b.ndim not in (1, 2) or not a.ndim:
        raise unsupported("dot with anything but a matrix or a vector")
    return _matmul(a, b)


# A key is the names of one operation, in lower case and without underscores.
_BY_NAMES: dict[str, Callable[..., OpResult]] = {
    **{name.replace("_", ""): partial(applied, function) for name, function in activations.FUNCTIONS.items()},
    **operators.named_in("keras"),
    "identity stopgradient copy": lambda x: x,
    "converttotensor": lambda x, dtype=None, *, context: _cast(x, dtype, context=context) if dtype else x,
    "log1p": lambda x: activate(combine("add", x, 1), Activation("log")),
    "relu": lambda x, slope=0.0, most=None, threshold=0.0: applied(activations.rectifier(slope, most, threshold), x),
    "leakyrelu": lambda x, slope=0.2: activate(x, Activation("leaky_relu", slope)),
    "elu": lambda x, slope=1.0: activate(x, Activation("elu", slope)),
    "celu": lambda x, slope=1.0: deferred.celu(x, slope),
    "gelu": lambda x, approximate=False: activate(x, Activation("gelu_tanh" if approximate else "gelu")),
    "silu swish": lambda x, beta=1.0: elementwise.swish(x, beta),
    "softmax": lambda x, axis=(-1,): activations.softmax(x, _all_or(x, axis)),
    "logsoftmax": lambda x, axis=(-1,): activations.softmax(x, _all_or(x, axis), logarithm=True),
    "normalize": _normalize,
    "l2normalize": lambda x, axis=None, epsilon=1e-12: _normalize(x, axis, 2, abs(epsilon) ** 0.5),
    "clip clipbyvalue": _clip,
    "add addv2 biasadd": partial(combine, "add"),
    "subtract sub": partial(combine, "subtract"),
    "multiply mul": partial(combine, "multiply"),
    "divide truedivide truediv realdiv": true_divide,
    "maximum": partial(combine, "maximum"),
    "minimum": partial(combine, "minimum"),
    "matmul batchmatmul batchmatmulv2": _matmul,
    "dot": _dot,
    "einsum": lambda *x, equation: matmul.einsum(equation, x),
    "sum reducesum": _reducing(partial(reduction.reduce, "sum")),
    "mean reducemean": _reducing(partial(reduction.reduce, "mean")),
    "max amax reducemax": _reducing(partial(reduction.reduce, "max")),
    "min amin reducemin": _reducing(partial(reduction.reduce, "min")),
    "logsumexp reducelogsumexp": _reducing(reduction.log_sum_exp),
    "any reduceany": _reducing(partial(masks.reduced, "max")),
    "all reduceall": _reducing(partial(masks.reduced, "min")),
    "argmax": partial(_arg_extreme, True),
    "argmin": partial(_arg_extreme, False),
    "norm": _norm,
    "logicalnot": lambda x: elementwise.logical_not(masks.truth(x)),
    "logicaland": masks.both,
    "logicalor": masks.either,
    "where select selectv2": lambda condition, x, b: logic.where(masks.truth(condition), x, b),
    "zeroslike": partial(_full_like, filling=0.0),
    "oneslike": partial(_full_like, filling=1.0),
    "fulllike": _full_like,
    "cast": _cast,
    "shape": lambda x: shape_of(x),
    "getitem": _get_item,
    "stridedslice": array.strided_slice,
    "slice": lambda x, begins, sizes: array.slice_by_size(x, begins, operand(sizes)),
    "take gather": _take,
    "expanddims": lambda x, axis: x.unsqueeze(axis),
    "squeeze": lambda x, axis=None: x.squeeze(axis),
    "reshape": _reshape,
    "transpose": lambda x, axis=None: x.transpose(axis or range(x.ndim)[::-1]),
    "swapaxes": _swap_axes,
    "moveaxis": lambda x, axis, target: x.move_axis(integer(axis), target),
    "flip reverse reversev2": lambda x, axis=None: array.flip(x, _all_or(x, axis)),
    "tile": lambda x, counts: array.tile(x, counts),
    "repeat": lambda x, counts, axis=None: array.repeat(x, integer(axis), integer(counts)),
    "broadcastto": _broadcast_to,
    "pad": _pad,
    "concatenate concat concatv2": lambda xs, axis=(0,): array.concatenate(xs, integer(axis)),
    "stack pack": lambda xs, axis=(0,): array.stack(xs, integer(axis)),
    "unstack unpack": lambda x, num=None, axis=(0,): array.unstack(x, integer(axis)),
    "split": _split,
    "splitbysize splitv": _split_by_size,
}
_OPERATIONS = {name: function for names, function in _BY_NAMES.items() for name in names.split()}


def is_operation(layer: Layer, version: str) -> bool:
    """Keras 3 has both layers and operations called Add, and a legacy .h5 has no modules to tell them apart."""
    if release(version) < (3,):
        return layer.kind in tensorflow_ops.KINDS
    return layer.kind.lower() in _OPERATIONS and "trainable" not in layer.config and not layer.weights


def function_of(layer: Layer) -> Callable[..., OpResult]:
    is_tensorflow = layer.kind in tensorflow_ops.KINDS
    name = tensorflow_ops.name_of(layer) if is_tensorflow else layer.kind.lower()
    if name not in _OPERATIONS:
        raise unsupported(f"the operation {tensorflow_ops.called(layer) if is_tensorflow else layer.kind}")
    return _OPERATIONS[name]


def apply(context: Context, layer: Layer, call: SavedCall) -> list[KerasTensor]:
    function, has_mask = function_of(layer), any(isinstance(x, KerasTensor) and x.mask for x in leaves(call))
    call = substituted(call, lambda x: x.tensor, KerasTensor)
    if layer.kind in tensorflow_ops.KINDS:
        call = tensorflow_ops.arguments(layer, call)
    else:  # The config holds further arguments, and may also hold the policy that the operation computes under.
        settings = {key: value for key, value in layer.config.items() if key != "dtype" or isinstance(value, str)}
        call = SavedCall(call.args, {key: decoded(value) for key, value in settings.items()} | call.options)
    bound = _bound(function, call, context)
    # A cast with nothing to do may give back the very tensor that it took, mask and all.
    mask = Doubt("a cast keeps it on some back ends") if function is _cast and has_mask else None
    return [KerasTensor(as_tensor(y), mask) for y in leaves(function(*bound.args, **bound.kwargs))]


def _bound(function: Callable[..., object], call: SavedCall, context: Context) -> inspect.BoundArguments:
    """Match a saved call's arguments to a function's parameters, and read each as that parameter needs."""
    signature = inspect.signature(function)
    options = {_ALIASES.get(key, key): value for key, value in call.options.items() if key != "name"}
    is_set = [key for key, value in options.items() if value is not None and value is not False]
    if unknown := [key for key in is_set if key not in signature.parameters]:
        raise ModelError(f"it is called with {listed(unknown)}, which is not supported")
    options["context"] = context
    try:
        bound = signature.bind(*call.args, **{key: options[key] for key in options if key in signature.parameters})
    except TypeError as error:
        raise ModelError(f"its arguments are not supported: {error}") from None
    for name, value in bound.arguments.items():
        read, default = _PARAMETERS.get(name, (None,))[0], signature.parameters[name].default
        if value is None and default is not inspect.Parameter.empty:
            bound.arguments[name] = None if name == "axis" else default  # No axis means every axis.
        elif read:
            bound.arguments[name] = tuple(map(read, value)) if type(value) is tuple else read(value)
    return bound
