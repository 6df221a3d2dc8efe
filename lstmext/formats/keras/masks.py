"""Keras's masks: what they are made of, and where each release sends them. Each layer's reader says how it uses one."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import Literal, NamedTuple

import numpy as np

from lstmext.errors import ModelError
from lstmext.formats.keras.files.config import release
from lstmext.formats.trace.broadcasting import aligned, as_data
from lstmext.formats.trace.evaluation import is_flag
from lstmext.formats.trace.network import places_in
from lstmext.formats.trace.numerics import unique
from lstmext.formats.trace.ops import reduction
from lstmext.formats.trace.ops.elementwise import combine, not_equal
from lstmext.formats.trace.tensors import Tensor, constant
from lstmext.ir.stages import Activation, Constant, Mask


class Doubt(NamedTuple):
    """Stands for a mask that the file does not settle. It is an error only if a layer uses that mask."""

    reason: str


KerasMask = Tensor | Doubt | None


class KerasTensor(NamedTuple):
    """A traced tensor, with what Keras hands from layer to layer beside it."""

    tensor: Tensor
    mask: KerasMask = None
    is_state: bool = False  # It holds only what return_state gave.


def certain(mask: KerasMask) -> Tensor | None:
    if isinstance(mask, Doubt):
        raise ModelError(f"its mask is in doubt: {mask.reason}")
    return mask


def after_a_loop(mask: KerasMask, version: str) -> KerasMask:
    """Return the mask that a recurrent layer or TimeDistributed passes on. Keras 3.16.0 is the first to drop it."""
    if mask is None or release(version) < (3, 16):
        return mask
    if re.fullmatch(r"3\.16\.0", version):
        return None
    return Doubt(f"Keras 3.16.0 ends a mask at a recurrent layer and earlier releases do not, and {version} saved this")


def passes_a_given_mask(version: str) -> bool:
    """Return whether a `mask=` argument goes on to later layers."""
    return not (3,) <= release(version) < (3, 11)


def skips_masked_operands(version: str) -> bool:
    """Return whether a merge keeps a step that any operand keeps. Keras 2 masks a step that any operand masks."""
    return release(version) >= (3, 4)


def ends_at_a_merge(version: str) -> bool:
    return (3,) <= release(version) < (3, 4)


def merged(masks: Sequence[KerasMask], version: str) -> KerasMask:
    present = [mask for mask in masks if isinstance(mask, Tensor)]
    if ends_at_a_merge(version) or (skips_masked_operands(version) and None in masks):
        return None
    if doubt := next((mask for mask in masks if isinstance(mask, Doubt)), None):
        return doubt
    if len({mask.ndim for mask in present}) > 1:
        return Doubt("masks of different ranks are merged")
    return reduce(either if skips_masked_operands(version) else both, present) if present else None


def is_boolean(x: Tensor) -> bool:
    return x.is_data and all(is_flag(x.network.builder, place) for place in places_in(x.values))


def truth(x: Tensor) -> Tensor:
    return x if is_boolean(x) else not_equal(x, constant(0))


def filled(x: Tensor, value: float) -> Tensor:
    """Return data that has the shape of x, steps included, and one value throughout."""
    return as_data(replace(constant(np.broadcast_to(value, x.values.shape)), spans=x.spans), x.network)


def either(a: Tensor, b: Tensor) -> Tensor:
    return _combined("maximum", a, b)


def both(a: Tensor, b: Tensor) -> Tensor:
    return _combined("minimum", a, b)


def _combined(operation: Literal["maximum", "minimum"], a: Tensor, b: Tensor) -> Tensor:
    """Keras 3 broadcasts a mask by joining it with zeros or ones, which needs no stage."""
    a, b = aligned([truth(a), truth(b)])
    neutral = [float(operation == "minimum")]
    for x, other in ((a, b), (b, a)):
        fillings = [other.network.stage(place) for place in places_in(other.values)] if other.is_data else [None]
        if x.is_data and all(isinstance(one, Constant) and one.values.tolist() == neutral for one in fillings):
            return replace(x, values=np.broadcast_arrays(x.values, other.values)[0])
    return combine(operation, a, b)


def reduced(operation: Literal["max", "min"], x: Tensor, axes: Sequence[int], keep: bool = False) -> Tensor:
    """Return any (max) or all (min) along some axes. What Masking spells out in this way becomes a Mask stage."""
    x, axes = truth(x), list(map(x.axis, axes))
    if x.is_data and axes and math.prod(x.values.shape[axis] for axis in axes) == x.values.size:
        ids, network = unique(x.values), x.network  # A mask that was broadcast need be read only once.
        stage, reads = network.builder.nodes[x.node(ids)]
        is_of_steps = not (any(map(x.is_time, axes)) or network.is_vector(x.node(ids)))
        if operation == "max" and is_of_steps and isinstance(stage, Activation) and stage.function == "differs":
            ids = network.ids(network.add(Mask(stage.alpha), *reads))
        longest = max(axes, key=x.values.shape.__getitem__)
        x = replace(x, values=ids.reshape([-1 if axis == longest else 1 for axis in range(x.ndim)]))
    return reduction.reduce(operation, x, axes, keep)
