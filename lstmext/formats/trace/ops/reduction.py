"""The operators that reduce some axes, of features or of time."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import numpy as np

from lstmext.arrays import Array
from lstmext.errors import ModelError
from lstmext.formats.trace import time_axis
from lstmext.formats.trace.ops import array, attention
from lstmext.formats.trace.ops.elementwise import activate, check_exact, combine
from lstmext.formats.trace.sizes import Axis, across, check_size
from lstmext.formats.trace.symbolic import Lost
from lstmext.formats.trace.tensors import Operand, Tensor, constant, fold_any, fold_stored, known
from lstmext.ir.stages import Activation, ArgMax, Operation, Reduce, Reduction, Total

Reducer = Reduction | Literal["min", "prod"]
REDUCERS: tuple[Reducer, ...] = ("sum", "mean", "max", "min", "prod")
_FOLDS: dict[Reducer, Operation] = {"sum": "add", "max": "maximum", "min": "minimum", "prod": "multiply"}


def time_among(x: Tensor, axes: Sequence[int]) -> int | None:
    """Return the time axis, if it is among these. Beside an axis of features, a mere hint of time does not count."""
    is_unit = all(x.shape[axis] == 1 for axis in axes)
    time = next((axis for axis in axes if x.is_time(axis) and (is_unit or x.labels(axis))), None)
    for axis in axes:
        if axis != time and (labels := x.labels(axis, hints=is_unit and time is None)):
            raise across(labels)
    return time


def in_groups(x: Tensor, axes: Sequence[int]) -> Array:
    """Return the ids, with a row for each group of features along these axes."""
    size = math.prod(x.values.shape[axis] for axis in axes)
    return np.moveaxis(x.values, axes, range(-len(axes), 0)).reshape(-1, size)


def reduce(operation: Reducer, value: Operand, axes: Sequence[int], keep: bool = True) -> Tensor:
    x = known(value)
    axes = sorted(set(map(x.axis, axes)))
    if any(not x.shape[axis] for axis in axes) and (x.is_data or operation in ("max", "min")):
        raise ModelError("it reduces an empty axis")
    if not x.is_data:
        check_size(x.shape, x.stretched)
        result = fold_any(lambda v: getattr(np, operation)(v, tuple(axes), keepdims=True).astype(v.dtype), [x])
        if x.stretched:
            result = replace(result, origins=np.full(result.shape, Lost()))
        elif x.from_sizes and x.ndim == 1 and operation in _FOLDS and len(axes) == 1:
            elements = (array.slice_axis(x, 0, slice(at, at + 1)) for at in range(x.shape[0]))
            result = functools.reduce(functools.partial(combine, _FOLDS[operation]), elements)
    elif operation == "prod":
        raise ModelError("this operator is understood only on constants")
    elif operation == "min":
        result = replace(
            combine("multiply", reduce("max", combine("multiply", x, -1), axes), -1), is_integer=x.is_integer
        )
    else:
        result = _of_data(operation, x, axes)
    return result if keep else result.squeeze(axes)


def _of_data(operation: Reduction, x: Tensor, axes: Sequence[int]) -> Tensor:
    if operation == "mean":
        check_exact("divide", x)
    if operation == "sum" and any(x.labels(axis) == [Axis.KEY] for axis in axes):
        x = attention.summed(x)
    time, groups = time_among(x, axes), in_groups(x, axes)
    if (size := groups.shape[1]) > 1:
        if (np.diff(groups.T.ravel()) > 0).all():  # The node has them in this order, so they need no shuffle.
            place = x.network.add(Reduce(operation, size, len(groups)), x.node(groups.T))
        else:
            place = x.network.add(Reduce(operation, size), x.node(groups))
        shape = [1 if axis in axes else n for axis, n in enumerate(x.values.shape)]
        x = replace(x, values=x.network.ids(place).reshape(shape))
    return x if time is None else time_axis.over_time(replace(x, reversed=False), time, Total(operation))


def arg_extreme(value: Operand, axis: int, keep: bool, largest: bool = True, last: bool = False) -> Tensor:
    """Return the index of the first, or the last, of the largest or smallest elements along an axis."""
    x = known(value)
    if not x.size(axis):
        raise ModelError("it reduces an empty axis")
    time_among(x, [axis])  # This refuses the batch axis, even of one row.
    x = time_axis.as_features(x, axis)
    x = x if largest else combine("multiply", x, -1)
    x, size = array.flip(x, [axis]) if last else x, x.size(axis)
    if x.is_data:
        groups = in_groups(x, [axis])
        ids = x.network.ids(x.network.add(ArgMax(len(groups)), x.node(groups)))
        indices = replace(x, values=ids.reshape(x.values.take([0], axis).shape))
    else:
        indices = fold_stored(lambda values: values.argmax(axis, keepdims=True), [x])
    indices = combine("subtract", constant(size - 1), indices) if last else indices
    return replace(indices if keep else indices.squeeze([axis]), is_integer=x.is_data)


def log_sum_exp(value: Operand, axes: Sequence[int], keep: bool = True) -> Tensor:
    most = reduce("max", value, axes)
    total = reduce("sum", activate(combine("subtract", value, most), Activation("exp")), axes)
    result = combine("add", activate(total, Activation("log")), most)
    return result if keep else result.squeeze(axes)


def vector_norm(order: float, value: Operand, axes: Sequence[int], keep: bool = True) -> Tensor:
    """Return the L1 or L2 norm."""
    if order not in (1, 2):
        raise ModelError(f"its order is {order:g}, but must be 1 or 2")
    check_exact("divide", value)
    total = reduce("sum", activate(value, Activation("square" if order == 2 else "abs")), axes, keep)
    return activate(total, Activation("sqrt")) if order == 2 else total
