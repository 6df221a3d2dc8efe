"""The operators that treat each element alone, on data and on constants. A truth value is 0 or 1."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from lstmext.arrays import Array
from lstmext.errors import ModelError
from lstmext.formats.trace import evaluation, pairs, symbolic
from lstmext.formats.trace.broadcasting import aligned, as_data
from lstmext.formats.trace.network import STEP_NUMBERS, TRUNC, places_in
from lstmext.formats.trace.numerics import unique
from lstmext.formats.trace.tensors import Operand, Tensor, constant, distinct, fold, is_constant, known
from lstmext.ir.stages import Activation, Join, Mask, Operation, Scale, Stage

LARGEST = float(np.finfo(np.float32).max)
HARD_SIGMOID = Activation("hard_sigmoid", 1 / 6, 0.5)


def activate(value: Operand, *activations: Activation) -> Tensor:
    """Apply these functions, one after another."""
    x = known(value)
    for activation in activations:
        x = _counted(x) if activation.function in ("sqrt", "log") else x
        if x.is_data:
            (ids,), spread = _distinct([x])
            x = replace(x, values=x.network.ids(x.network.add(activation, x.node(ids)))[spread])
        else:
            x = fold(partial(_of_constant, activation), x)
    return x


def _counted(x: Tensor) -> Tensor:
    """Make a number of steps data, where it goes into arithmetic that no formula follows, as in 1 / sqrt(T)."""
    if not x.is_data and x.from_sizes and x.values.size == 1 and x.values.dtype.kind == "f":
        with suppress(ModelError):
            return as_data(x, x.network)
    return x


def _of_constant(activation: Activation, values: Array) -> Array:
    return np.asarray(
        evaluation.evaluate(activation, [values.astype(float) if values.dtype.kind in "biu" else values]), values.dtype
    )


def combine(operation: Operation, a: Operand | float, b: Operand | float) -> Tensor:
    a, b = (constant(float(x)) if isinstance(x, float | int) else known(x) for x in (a, b))
    b = _counted(b) if operation == "divide" and not a.from_sizes else b
    if not (a.is_data or b.is_data):
        return _of_constants(operation, a, b)
    if operation == "subtract" and all(x.is_data and x.values.size == 1 and x.values.item() < 0 for x in (a, b)):
        return _distances(a, b)
    check_exact(operation, a, b)
    if operation == "multiply" and (_has_several_steps(a, b) or _has_several_steps(b, a)):
        return a if a.is_data else b
    is_integer, (a, b) = _is_integer(a) and _is_integer(b), aligned([a, b])
    x, other = (a, b) if a.is_data else (b, a)
    network = x.network
    if not other.is_data and other.values.size == 1 and (x.values < 0).all():  # x holds the steps' numbers.
        number = other.values.item()
        if (operation, number) == ("multiply", 1) or (operation == "add" and number in range(1 << 16)):
            return replace(x, values=x.values + int(number) * (operation == "add"))
    if not other.is_data and (x.values.size > 1 or other.values.size == 1):
        (ids, numbers), spread = _distinct([x, other])
        if stages := with_constant(operation, numbers[: 1 if other.values.size == 1 else None], x is a):
            place = x.node(ids)
            for stage in stages:
                place = network.add(stage, place)
            return replace(x, values=network.ids(place)[spread], is_integer=is_integer)
    columns, spread = _distinct([as_data(a, network), as_data(b, network)])
    place = network.add(Join(operation), *(x.node(ids[:1] if (ids == ids[0]).all() else ids) for ids in columns))
    return replace(x, values=network.ids(place)[spread], is_integer=is_integer)


def _distances(a: Tensor, b: Tensor) -> Tensor:
    """Subtract the steps' numbers along one axis from those along another, as a causal mask does."""
    zero = as_data(constant(0), a.network).values
    both = aligned([replace(x, values=np.broadcast_to(zero, x.values.shape)) for x in (a, b)])[0]
    if not pairs.is_paired(both) or a.reversed or b.reversed or b.time_axis is None:
        raise ModelError("it computes with the numbers of the steps")
    shift = a.values.item() - b.values.item()
    return pairs.by_distance(both, b.time_axis - b.ndim, lambda distance: distance + shift)


def _has_several_steps(truth: Tensor, numbers: Tensor) -> bool:
    """Spot TensorFlow's product of T > 1 and the steps' numbers. It changes nothing, since a lone step is number 0."""
    if truth.origins is None or truth.ndim or not numbers.is_data or numbers.values.tolist() != [STEP_NUMBERS]:
        return False
    steps = numbers.time and numbers.time.formula
    return steps is not None and truth.origins.item() == symbolic.RULES[np.greater](steps, 1)


def with_constant(operation: Operation, values: Array, data_first: bool) -> list[Stage]:
    """Return the stages for data and a number for each feature, or one for all. Return none if that takes a join."""
    numbers = values.astype(np.float64)
    bound = float(np.clip(numbers[0], -LARGEST, LARGEST)) if len(numbers) == 1 else None
    match operation:
        case "add":
            return [Scale(shift=numbers)]
        case "subtract":
            return [Scale(shift=-numbers), *[Scale(-np.ones(1))] * (not data_first)]
        case "multiply":
            return [Scale(numbers)]
        case "divide" if data_first and (abs(numbers) > 1e-30).all():
            return [Scale(1 / numbers)]
        case "maximum" if bound is not None:
            return [Activation("clamp", bound, LARGEST) if bound else Activation("relu")]
        case "minimum" if bound is not None:
            return [Activation("clamp", -LARGEST, bound)]
        case "prelu" if bound is not None and data_first:
            return [Activation("leaky_relu", bound)]
    return []


def check_exact(operation: Operation, *operands: Operand) -> None:
    """All data is computed in floats, so integers must neither round nor wrap."""
    for x in operands:
        if isinstance(x, Tensor) and _is_integer(x):
            name = "integers" if x.is_data else x.values.dtype.name
            if operation == "divide" or name not in ("integers", "bool", "int32", "int64"):
                raise ModelError(f"it computes in {name}, which rounds or wraps the data")


def _is_integer(x: Tensor) -> bool:
    return x.is_integer if x.is_data else x.values.dtype.kind in "biu"


def _distinct(parts: Sequence[Tensor]) -> tuple[list[Array], Array]:
    """Find the work that an elementwise operator really needs, which repeats and transposes don't add to.

    Return each operand's elements without repeats, in the order in which a node gives them, so that the new stage can
    read that node as it is. Also return, in the result's shape, where each element lies among the stage's features.
    """
    arrays, first = np.broadcast_arrays(*(x.values for x in parts)), parts[0].values.ravel()
    if not arrays[0].size:
        raise ModelError("it leaves no features")
    if first.size == arrays[0].size and parts[0].is_data and (first[1:] > first[:-1]).all():
        return [array.ravel() for array in arrays], np.arange(first.size).reshape(arrays[0].shape)
    lead = max((x.values for x in parts if x.is_data), key=lambda ids: len(unique(ids)))
    can_sort = lead.size == arrays[0].size and len(places_in(lead)) == 1
    order = np.argsort(lead, axis=None, kind="stable") if can_sort else np.arange(arrays[0].size)
    columns = [array.ravel()[order] for array in arrays]
    fresh = np.ones(len(order), bool)
    fresh[1:] = np.any([column[1:] != column[:-1] for column in columns], axis=0)
    spread = np.empty_like(order)
    spread[order] = np.cumsum(fresh) - 1
    return [column[fresh] for column in columns], spread.reshape(arrays[0].shape)


def _of_constants(operation: Operation, a: Tensor, b: Tensor) -> Tensor:
    if operation in ("prelu", "where"):
        return fold(lambda *arrays: evaluation.evaluate(Join(operation), arrays), a, b)
    if operation != "divide":
        return fold(getattr(np, operation), a, b)
    rounds = a.values.dtype.kind in "iu"
    return fold(
        _divide, a, b, rule=(lambda *terms: symbolic.truncate(symbolic.divide(*terms))) if rounds else symbolic.divide
    )


def _divide(a: Array, b: Array) -> Array:
    """Integers round towards zero, and stay exact past 2**53."""
    if a.dtype.kind not in "iu":
        return np.asarray(a / b)
    if not b.all():
        raise ModelError("it divides an integer by zero")
    return np.asarray((a - np.fmod(a, b)) // b)


def true_divide(a: Operand, b: Operand) -> Tensor:
    """Divide in floats, even if both are integers."""
    return combine("divide", *(cast(known(x), np.dtype(np.float64)) for x in (a, b)))


def power(a: Operand, b: Operand) -> Tensor:
    x, p = known(a), known(b)
    x = _counted(x)
    if not (x.is_data or p.is_data):
        if _is_integer(x) and _is_integer(p) and (distinct(p.values) < 0).any():
            raise ModelError("it raises an integer to a negative power")
        return fold(lambda x, p: np.power(x.astype(np.result_type(x, p)), p).astype(x.dtype), x, p)
    check_exact("divide", x)
    if not x.is_data and not x.from_sizes and (x.values > 0).all():
        return activate(combine("multiply", p, fold(np.log, x)), Activation("exp"))
    if p.is_data or p.from_sizes or p.values.size != 1 or not 0 < abs(number := float(p.values.item())) < math.inf:
        raise ModelError("its exponent must be one number other than 0, stored in the file")
    return _raised(x, number).with_rank(p.ndim)


def _raised(x: Tensor, exponent: float) -> Tensor:
    if exponent < 0:
        return combine("divide", 1, _raised(x, -exponent))
    if exponent % 1:
        if exponent == 0.5:
            return activate(x, Activation("sqrt"))
        return activate(combine("multiply", activate(x, Activation("log")), exponent), Activation("exp"))
    if exponent == 1:
        return x
    even = activate(_raised(x, exponent // 2), Activation("square"))
    return combine("multiply", even, x) if exponent % 2 else even


def hard_swish(x: Operand) -> Tensor:
    return combine("multiply", x, activate(x, HARD_SIGMOID))


def mish(x: Operand) -> Tensor:
    return combine("multiply", x, activate(x, Activation("softplus"), Activation("tanh")))


def swish(x: Operand, beta: float) -> Tensor:
    return combine("multiply", x, activate(combine("multiply", x, beta), Activation("sigmoid")))


def erfc(x: Operand) -> Tensor:
    return combine("subtract", 1, activate(x, Activation("erf")))


def sign(x: Operand) -> Tensor:
    """Return -1, 0 or 1, and NaN for NaN."""
    if is_constant(x):
        return fold(np.sign, x)
    above, below = (activate(x, Activation("clamp", *side), Activation("differs")) for side in ((0, 1), (-1, 0)))
    zero_or_nan = activate(x, Activation("clamp", 0, 0))  # "differs" loses a NaN, so this brings it back.
    return combine("add", combine("subtract", above, below), zero_or_nan)


def squared_difference(a: Operand, b: Operand) -> Tensor:
    return activate(combine("subtract", a, b), Activation("square"))


def cast(x: Tensor, dtype: np.dtype[np.generic]) -> Tensor:
    """A cast leaves data as it is: all floats are computed in the model's type, and tokens are integers already."""
    is_float = dtype.name in ("float16", "bfloat16", "float32", "float64")
    if not x.is_data:
        if not is_float and dtype.kind not in "biu":  # Each format has its own way to saturate a narrower type.
            raise ModelError(f"it converts to {dtype.name}")
        return fold(lambda values: values.astype(dtype), x, rule=symbolic.cast(dtype))
    if dtype.kind == "b":
        return not_equal(x, constant(0))
    is_wide = dtype.name in ("float32", "float64", "int32", "int64")
    may_be_large = is_tokens(x) or (x.is_integer and x.network.is_copied(x.values))
    if is_wide if may_be_large else is_float or (is_wide and x.is_integer):
        return replace(x, is_integer=not is_float)
    if (
        is_wide and not is_float and x.network.is_copied(x.values)
    ):  # Any arithmetic before this could round to another integer.
        return replace(activate(x, TRUNC), is_integer=True)
    hint = "" if is_float else ". Tokens and categories must go straight from an input to an embedding"
    raise ModelError(f"it rounds the data to {dtype.name}{hint}")


def is_tokens(x: Tensor) -> bool:
    return x.is_data and any(at >= 0 and x.network.builder.values[at].kind == "tokens" for at in places_in(x.values))


def logical_not(value: Operand) -> Tensor:
    return (
        fold(np.logical_not, value) if is_constant(value) else replace(combine("subtract", 1, value), is_integer=True)
    )


def equal(a: Operand, b: Operand) -> Tensor:
    return logical_not(not_equal(a, b))


def not_equal(a: Operand, b: Operand) -> Tensor:
    a, b = sorted(map(known, (a, b)), key=is_constant)
    if not a.is_data:
        return fold(np.not_equal, a, b)
    if b.is_data or b.values.size != 1 or b.from_sizes:
        return replace(activate(combine("subtract", a, b), Activation("differs")), is_integer=True)
    a, number = a.with_rank(b.ndim), float(b.values.item())
    if is_tokens(a):
        ids = a.network.mapped(a.values, lambda place: a.network.add(Mask(number), place))
        return replace(a, values=ids, is_integer=True)
    return replace(activate(a, Activation("differs", number)), is_integer=True)
