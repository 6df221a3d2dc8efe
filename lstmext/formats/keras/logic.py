"""Comparisons and truth values, which are the numbers 0 and 1. Masks are made of these."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from lstmext.formats.keras.arithmetic import Operand, array_of, join, reduced
from lstmext.formats.keras.tensors import Tensor, resized
from lstmext.ir.stages import Activation, Constant, Mask, Recurrent, Repeat


def _boolean(x: Tensor) -> Tensor:
    return replace(x, mask=None, is_boolean=True)


def truth(x: Tensor) -> Tensor:
    return x if x.is_boolean else differs(x, 0.0)


def differs(a: Operand, b: Operand) -> Tensor:
    x, other = (a, b) if isinstance(a, Tensor) else (b, a)
    if isinstance(other, Tensor) or np.ndim(other):
        return differs(join("subtract", a, b), 0.0)
    assert isinstance(x, Tensor)
    value = float(array_of(other))
    return _boolean(x.then(Mask(value) if x.is_tokens else Activation("differs", value)))


def greater(a: Operand, b: Operand) -> Tensor:
    if isinstance(a, Tensor) and a.is_tokens and isinstance(b, int | float) and b == 0:
        return truth(a)
    return truth(join("subtract", a, b).then(Activation("relu")))


def negated(x: Tensor) -> Tensor:
    return _boolean(truth(x).then(Activation("affine", -1.0, 1.0)))


def either(a: Tensor, b: Tensor) -> Tensor:
    return _combined(truth(a), truth(b), True)


def both(a: Tensor, b: Tensor) -> Tensor:
    return _combined(truth(a), truth(b), False)


def _combined(a: Tensor, b: Tensor, one_suffices: bool) -> Tensor:
    y = _boolean(join("maximum" if one_suffices else "minimum", a, b))
    for x, other in ((a, b), (b, a)):  # Keras 3 joins a mask with itself, and with zeros to broadcast it
        is_alike = other.node == x.node or _filling(other) == float(not one_suffices)
        if is_alike and x.network.values[x.node].width == 1 and x.time == y.time:
            return replace(y, node=x.node, index=np.broadcast_to(0, y.index.shape))
    return y


def filled(x: Tensor, value: float) -> Tensor:
    """With the shape of x."""
    node = x.network.add(Constant(np.array([value])))
    node = node if x.time is None else x.network.add(Repeat(), node, x.node)
    return Tensor(x.network, node, np.broadcast_to(0, x.index.shape), x.batch, x.time, is_boolean=True)


def _filling(x: Tensor) -> float | None:
    stage, reads = x.network.nodes[x.node]
    stage = x.network.nodes[reads[0]].stage if isinstance(stage, Repeat) else stage
    return float(stage.values[0]) if isinstance(stage, Constant) and len(stage.values) == 1 else None


def any_of(x: Tensor, axis: Any = None, keepdims: bool = False) -> Tensor:
    x, axes = _each_once(truth(x), axis), x.axes(axis)
    (stage, reads), value = x.network.nodes[x.node], x.network.values[x.node]
    is_whole_step = x.time not in (None, *axes) and x.index.size == x.index.shape[axes[0]] == value.width
    if is_whole_step and isinstance(stage, Activation) and stage.function == "differs":
        x = x.holding(x.network.add(Mask(stage.alpha), *reads), (1,) * x.rank)
    return _boolean(reduced("max", x, axes, keepdims))


def all_of(x: Tensor, axis: Any = None, keepdims: bool = False) -> Tensor:
    x = _each_once(truth(x), axis)
    if all(x.size(each) == 1 for each in x.axes(axis)):
        return any_of(x, axis, keepdims)
    return negated(any_of(negated(x), axis, keepdims))


def _each_once(x: Tensor, axis: Any) -> Tensor:
    """Where the features lie along one axis that is to be reduced."""
    for each in x.axes(axis):
        if x.index.size == x.index.shape[each]:
            return x.viewed(np.flatnonzero(np.bincount(x.index.ravel())).reshape(resized(x.index.shape, each, -1)))
    return x


def _is_zeroed(x: Tensor, condition: Tensor) -> bool:
    """Whether it comes from a recurrent layer that gives zeros wherever the condition fails."""
    stage, reads = x.network.nodes[x.node]
    gives_zeros = isinstance(stage, Recurrent) and stage.masked == "zero" and not stage.reverse_output
    return gives_zeros and (reads[1], x.time, x.rank) == (condition.node, condition.time, condition.rank)


def where(condition: Tensor, a: Operand, b: Operand = 0.0) -> Tensor:
    chosen = a if isinstance(a, Tensor) and _is_zeroed(a, condition) else join("where", a, condition)
    if not isinstance(b, Tensor) and not np.ndim(b) and b == 0:
        return chosen
    return join("add", chosen, join("where", b, negated(condition)))
