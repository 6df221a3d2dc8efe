"""Operations outside layers, which all end a mask. Keras 3 and TensorFlow name most of them alike."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from lstmext.errors import ModelError, listed
from lstmext.formats.keras import activations, arithmetic, logic, shaping, tensorflow_ops
from lstmext.formats.keras.activations import NEGATIVE, applied
from lstmext.formats.keras.arithmetic import Operand, join, reduced
from lstmext.formats.keras.files.config import Call, Layer, decoded, leaves, release
from lstmext.formats.keras.layers.settings import unsupported
from lstmext.formats.keras.tensors import Tensor, as_tokens
from lstmext.ir.stages import SIGMOID, Activation, Dense

_PARAMETERS = {
    **dict.fromkeys(("y", "x2", "other", "bias"), "b"),
    **dict.fromkeys(("dim", "squeeze_dims"), "axis"),
    **dict.fromkeys(("perm", "axes"), "order"),
    **dict.fromkeys(("clip_value_min", "x_min"), "least"),
    **dict.fromkeys(("clip_value_max", "x_max", "max_value"), "most"),
    **dict.fromkeys(("negative_slope", "alpha"), "slope"),
    **dict.fromkeys(("newshape", "shape"), "sizes"),
    **dict.fromkeys(("multiples", "repeats"), "counts"),
    **dict.fromkeys(("num_or_size_splits", "indices_or_sections"), "parts"),
    "keep_dims": "keepdims",
    "slice_spec": "key",
    "DstT": "dtype",
}


def _power(a: Tensor, b: Any) -> Tensor:
    functions = {1: "identity", 2: "square", 0.5: "sqrt"}
    if isinstance(b, Tensor) or np.ndim(b) or float(b) not in (*functions, 3):
        raise ModelError("only the powers 0.5, 1, 2 and 3 are supported")
    return join("multiply", a, _power(a, 2)) if b == 3 else a.then(Activation(functions[float(b)]))


def _clip(x: Tensor, least: Operand, most: Operand) -> Tensor:
    if isinstance(least, int | float) and isinstance(most, int | float):
        return x.then(Activation("clamp", float(least), float(most)))
    return join("minimum", join("maximum", x, least), most)


def _cast(x: Tensor, dtype: Any) -> Tensor:
    if dtype == "bool":
        return logic.truth(x)
    if dtype in ("int32", "int64"):
        return x if x.is_boolean else as_tokens(x)
    if dtype not in ("float32", "float64"):
        raise unsupported(f"a cast to {dtype}")
    return x


def _reshape(x: Tensor, sizes: list[int]) -> Tensor:
    if not isinstance(sizes, list) or not all(type(size) is int for size in sizes):
        raise ModelError("a shape that is a tensor is not supported")
    if sizes[0] not in (-1, x.network.rows):
        raise ModelError("it works across the rows of a batch, which is not supported")
    return shaping.reshaped(x, sizes[1:])


def _squeeze(x: Tensor, axis: Any = None) -> Tensor:
    ones = [each for each in range(x.rank) if each != x.batch and x.size(each) == 1]
    return shaping.squeezed(x, ones if axis is None else x.axes(axis))


def _swap(x: Tensor, axis1: int, axis2: int) -> Tensor:
    order = list(range(x.rank))
    order[axis1], order[axis2] = order[axis2], order[axis1]
    return shaping.transposed(x, order)


def _flip(x: Tensor, axis: Any = None) -> Tensor:
    for each in x.axes(axis):
        x = shaping.sliced(x, each, slice(None, None, -1))
    return x


def _tile(x: Tensor, counts: list[int]) -> Tensor:
    if not isinstance(counts, list) or len(counts) != x.rank or not all(type(count) is int for count in counts):
        raise ModelError("it needs a fixed count for each axis")
    for axis, count in enumerate(counts):
        x = x if count == 1 else shaping.repeated(x, x.axis(axis), count, whole=True)
    return x


def _repeat(x: Tensor, counts: int, axis: int | None = None) -> Tensor:
    if type(counts) is not int:
        raise ModelError("it needs one fixed count")
    return shaping.repeated(x, x.axis(axis), counts)


def _broadcast_to(x: Tensor, sizes: list[int | None]) -> Tensor:
    same = [size is None or axis == x.batch or size == x.size(axis) for axis, size in enumerate(sizes[: x.rank])]
    return _tile(x, [1 if axis >= x.rank or same[axis] else size or 1 for axis, size in enumerate(sizes)])


def _split(x: Tensor, parts: int | list[int], axis: int = 0) -> list[Tensor]:
    """Into so many equal parts, or at these places."""
    size = x.size(x.axis(axis))
    if isinstance(parts, int) and (not size or parts < 1 or size % parts):
        raise ModelError(f"it makes {parts} equal parts of {size or 'any number of steps'}")
    cuts = [(size or 0) // parts * number for number in range(1, parts)] if isinstance(parts, int) else parts
    return [shaping.sliced(x, axis, slice(start, stop)) for start, stop in pairwise([0, *cuts, None])]


def _split_by_size(x: Tensor, parts: int | list[int], axis: int = 0) -> list[Tensor]:
    if isinstance(parts, int):
        return _split(x, parts, axis)
    if -1 in parts[:-1]:
        raise ModelError("only the last of its sizes may be -1")
    return _split(x, list(accumulate(parts[:-1])), axis)


def _stack(xs: list[Tensor], axis: int = 0) -> Tensor:
    if not all(isinstance(x, Tensor) for x in xs):
        raise ModelError("stacking a constant is not supported")
    return arithmetic.concatenated([shaping.expanded(x, axis) for x in xs], axis)


def _matmul(a: Any, b: Any, transpose_a: bool = False, transpose_b: bool = False) -> Tensor:
    if isinstance(a, Tensor) and isinstance(b, Tensor) and a.rank == b.rank == 3:
        return arithmetic.dot(a, b, 2 - transpose_a, 1 + transpose_b)
    if isinstance(b, Tensor) or np.ndim(b) != 2 or transpose_a:
        raise ModelError("only a product with a constant matrix, or of two matrices for each row, is supported")
    matrix = arithmetic.array_of(b)
    return arithmetic.along(a, -1, partial(Dense, matrix if transpose_b else matrix.T, None))


def _normalize(x: Tensor, axis: Any = -1, order: int = 2, epsilon: float | None = None) -> Tensor:
    if order != 2:
        raise unsupported(f"a norm of order {order}")
    return arithmetic.unit_length(x, axis, (epsilon or 1e-7) ** 2)


def _minimum_along(x: Tensor, axis: Any = None, keepdims: bool = False) -> Tensor:
    return reduced("max", x.then(NEGATIVE), axis, keepdims).then(NEGATIVE)


def _plain(function: activations.Function) -> Callable[[Tensor], Tensor]:
    return lambda x: applied(function, x)


_BY_NAMES: dict[str, Callable[..., Tensor | list[Tensor]]] = {
    **{name.replace("_", ""): _plain(function) for name, function in activations.FUNCTIONS.items()},
    **{name: _plain(Activation(name)) for name in ("exp", "log", "square", "sqrt", "erf")},
    "abs absolute": _plain(Activation("abs")),
    "negative neg": _plain(NEGATIVE),
    "identity stopgradient": lambda x: x,
    "log1p": lambda x: join("add", x, 1.0).then(Activation("log")),
    "reciprocal": lambda x: join("divide", 1.0, x),
    "rsqrt": lambda x: join("divide", 1.0, x.then(Activation("sqrt"))),
    "relu": lambda x, slope=0.0, most=None, threshold=0.0: applied(activations.rectifier(slope, most, threshold), x),
    "leakyrelu": lambda x, slope=0.2: x.then(Activation("leaky_relu", float(slope))),
    "elu": lambda x, slope=1.0: x.then(Activation("elu", float(slope))),
    "gelu": lambda x, approximate=False: x.then(Activation("gelu_tanh" if approximate else "gelu")),
    "silu swish": lambda x, beta=1.0: (
        x.then(Activation("silu")) if beta == 1 else join("multiply", x, join("multiply", x, beta).then(SIGMOID))
    ),
    "softmax": lambda x, axis=-1: arithmetic.softmax(x, axis),
    "logsoftmax": lambda x, axis=-1: arithmetic.softmax(x, axis, logarithm=True),
    "normalize": _normalize,
    "l2normalize": lambda x, axis=None, epsilon=1e-12: arithmetic.unit_length(x, axis, epsilon),
    "clip clipbyvalue": _clip,
    "power pow": _power,
    "add addv2 biasadd": partial(join, "add"),
    "subtract sub": partial(join, "subtract"),
    "multiply mul": partial(join, "multiply"),
    "divide truedivide truediv realdiv": partial(join, "divide"),
    "maximum": partial(join, "maximum"),
    "minimum": partial(join, "minimum"),
    "squareddifference": lambda a, b: _power(join("subtract", a, b), 2),
    "matmul batchmatmul batchmatmulv2": _matmul,
    "sum reducesum": partial(reduced, "sum"),
    "mean reducemean": partial(reduced, "mean"),
    "max amax reducemax": partial(reduced, "max"),
    "min amin reducemin": _minimum_along,
    "notequal ne": logic.differs,
    "equal eq": lambda a, b: logic.negated(logic.differs(a, b)),
    "greater": logic.greater,
    "less": lambda a, b: logic.greater(b, a),
    "logicalnot": logic.negated,
    "logicaland": logic.both,
    "logicalor": logic.either,
    "any reduceany": logic.any_of,
    "all reduceall": logic.all_of,
    "zeroslike": lambda x, dtype=None: logic.filled(x, 0.0),
    "oneslike": lambda x, dtype=None: logic.filled(x, 1.0),
    "cast": _cast,
    "getitem stridedslice": shaping.indexed,
    "expanddims": shaping.expanded,
    "squeeze": _squeeze,
    "reshape": _reshape,
    "transpose": lambda x, order=None: shaping.transposed(x, order or range(x.rank)[::-1]),
    "swapaxes": _swap,
    "flip reverse reversev2": _flip,
    "tile": _tile,
    "repeat": _repeat,
    "broadcastto": _broadcast_to,
    "concatenate concat concatv2": lambda xs, axis=0: arithmetic.concatenated(xs, axis),
    "stack pack": _stack,
    "split": _split,
    "splitbysize splitv": _split_by_size,
}
_OPERATIONS = {name: function for names, function in _BY_NAMES.items() for name in names.split()}


def is_operation(layer: Layer, version: str) -> bool:
    """Keras 3 has both layers and operations called Add, and a legacy .h5 has no modules to tell them apart."""
    if release(version) < (3,):
        return layer.kind in tensorflow_ops.KINDS
    return layer.kind.lower() in _OPERATIONS and "trainable" not in layer.config and not layer.weights


def function_of(layer: Layer) -> Callable[..., Tensor | list[Tensor]]:
    is_tensorflow = layer.kind in tensorflow_ops.KINDS
    name = tensorflow_ops.name_of(layer) if is_tensorflow else layer.kind.lower()
    if name not in _OPERATIONS:
        raise unsupported(f"the operation {tensorflow_ops.called(layer) if is_tensorflow else layer.kind}")
    return _OPERATIONS[name]


def apply(layer: Layer, call: Call) -> list[Tensor]:
    function = function_of(layer)
    if layer.kind in tensorflow_ops.KINDS:
        args, options = tensorflow_ops.arguments(layer, call)
    else:  # whose config may also have the type that the operation computes in
        settings = {key: value for key, value in layer.config.items() if key != "dtype" or isinstance(value, str)}
        args, options = call.args, decoded(settings) | call.options
    signature = inspect.signature(function)
    options = {_PARAMETERS.get(key, key): value for key, value in options.items() if key != "name"}
    if unknown := [key for key, value in options.items() if key not in signature.parameters and not _is_unset(value)]:
        raise ModelError(f"it is called with {listed(unknown)}, which is not supported")
    try:
        bound = signature.bind(*args, **{key: options[key] for key in options if key in signature.parameters})
    except TypeError as error:
        raise ModelError(f"its arguments are not supported: {error}") from None
    results = leaves(function(*bound.args, **bound.kwargs))
    # An operation with nothing to do may give back the very tensor that it took, mask and all.
    may_keep = function is _cast and args[0].mask
    return [replace(y, mask="a cast keeps it on some back ends" if may_keep else None) for y in results]


def _is_unset(value: Any) -> bool:
    return value is None or value is False
