"""Where a number came from, if the graph computed it from the steps or rows of its input.

A trace runs at one length, so the number's value there can't tell T - 1 from T // 2 * 2, or T % 2 from 1. Each such
number therefore carries its formula. Arithmetic that leaves the form of a `Formula` gives a `Lost`, which no stage may
use. A result is a plain number again only where its bounds prove that it is the same at every length.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import field
from fractions import Fraction
from typing import Any

import numpy as np

from lstmext.ir.clocks import Clock
from lstmext.records import record

ROWS = Clock(-1)  # It counts the rows, as the other clocks count steps.
TO_THE_END = 1_000_000_000  # Exporters write "no bound" as this or more, so no axis is so long.


@record(frozen=True)
class Formula:
    """A number that equals scale * n + shift, where n is what the clock counts."""

    clock: Clock
    scale: Fraction = Fraction(1)
    shift: Fraction = Fraction(0)
    low: float = field(default=-math.inf, compare=False)
    high: float = field(default=math.inf, compare=False)


@record(frozen=True, eq=False)
class Lost:
    """A number that changes with the input's shape, in a way that is not followed."""

    low: float = -math.inf
    high: float = math.inf


@record(frozen=True)
class Positive:
    """The truth of gap > 0. A loop's condition has this form, which tells how many iterations it has."""

    gap: Formula
    low: float = 0
    high: float = 1


Origin = Formula | Lost | Positive
Term = Origin | float
Rule = Callable[..., Term | None]  # It takes an operator's terms. A number or None means a plain result.


def of_axis(clock: Clock, low: int = 1, high: int = TO_THE_END - 1) -> Formula:
    """Return the formula for the size of an axis. Clocks that count alike give equal formulas."""
    whole, offset = divmod(clock.offset, clock.stride) if clock.most is None else (0, clock.offset)
    plain = Clock(clock.input, offset, clock.stride, most=clock.most)
    return Formula(plain, shift=Fraction(whole), low=low, high=min(high, clock.most or high))


def origin_of(rule: Rule | None, *terms: Term) -> Origin | None:
    """Return the origin of an operator's result, or None if that is the same for every input."""
    if not any(isinstance(term, Origin) for term in terms):
        return None
    result = rule(*terms) if rule else Lost()
    if isinstance(result, Formula):
        return result
    is_settled = all(low == high for low, high in map(_bounds, terms))  # A fixed number of rows is settled.
    return result if isinstance(result, Origin) and not is_settled else None


def _bounds(term: Term) -> tuple[float, float]:
    return (term.low, term.high) if isinstance(term, Origin) else (term, term)


def _number(term: Term) -> float | None:
    low, high = _bounds(term)
    return low if low == high and math.isfinite(low) else None


def add(a: Term, b: Term) -> Term:
    if not isinstance(a, Formula):
        a, b = b, a
    low, high = (mine + other for mine, other in zip(_bounds(a), _bounds(b), strict=True))
    if isinstance(a, Formula) and isinstance(b, Formula) and a.clock == b.clock:
        scale, shift = a.scale + b.scale, a.shift + b.shift
        return Formula(a.clock, scale, shift, low, high) if scale else float(shift)
    if isinstance(a, Formula) and not isinstance(b, Origin) and math.isfinite(b):
        return Formula(a.clock, a.scale, a.shift + Fraction(b), low, high)
    return Lost(low, high)


def _times(a: Term, factor: Fraction) -> Term:
    if not isinstance(a, Origin):
        return float(a * factor)
    if factor in (0, 1):
        return a if factor else 0
    low, high = sorted(float(bound * factor) for bound in _bounds(a))
    return (
        Formula(a.clock, a.scale * factor, a.shift * factor, low, high) if isinstance(a, Formula) else Lost(low, high)
    )


def negative(a: Term) -> Term:
    return _times(a, Fraction(-1))


def subtract(a: Term, b: Term) -> Term:
    return add(a, negative(b))


def multiply(a: Term, b: Term) -> Term:
    if not isinstance(a, Origin):
        a, b = b, a
    if not isinstance(b, Origin) and math.isfinite(b):
        return _times(a, Fraction(b))
    lows = _bounds(a)[0], _bounds(b)[0]
    return Lost(math.prod(lows)) if min(lows) >= 0 else Lost()


def divide(a: Term, b: Term) -> Term:
    divisor = _number(b)
    return _times(a, 1 / Fraction(divisor)) if divisor else Lost()


def floor(a: Term) -> Term:
    low, high = (float(np.floor(bound)) for bound in _bounds(a))
    if not isinstance(a, Formula):
        return Lost(low, high)
    if a.scale.denominator == 1:
        return Formula(a.clock, a.scale, Fraction(math.floor(a.shift)), low, high)
    if abs(a.scale.numerator) != 1 or a.clock.most is not None:
        return Lost(low, high)
    sign, parts, clock = a.scale.numerator, a.scale.denominator, a.clock
    shift = math.floor(a.shift * parts)
    offset = shift if sign > 0 else parts - 1 - shift  # Note that (k - n) // s is -((n - k + s - 1) // s).
    quotient = of_axis(Clock(clock.input, clock.offset + offset * clock.stride, clock.stride * parts))
    return Formula(quotient.clock, Fraction(sign), sign * quotient.shift, low, high)


def ceil(a: Term) -> Term:
    return negative(floor(negative(a)))


def truncate(a: Term) -> Term:
    low, high = _bounds(a)
    if isinstance(a, Positive) or (isinstance(a, Formula) and a.scale.denominator == a.shift.denominator == 1):
        return a
    return floor(a) if low >= 0 else ceil(a) if high <= 0 else Lost(low - 1, high + 1)


def _minimum(a: Term, b: Term) -> Term:
    """The minimum of two truths is their logical and."""
    if isinstance(a, Positive) and isinstance(b, Positive):
        difference = subtract(a.gap, b.gap)
        return Lost(0, 1) if isinstance(difference, Origin) else a if difference <= 0 else b
    low, high = _bounds(subtract(a, b))
    if a == b or high <= 0:
        return a
    return b if low >= 0 else Lost(*map(min, _bounds(a), _bounds(b)))


def _maximum(a: Term, b: Term) -> Term:
    low, high = _bounds(subtract(a, b))
    if a == b or low >= 0:
        return a
    return b if high <= 0 else Lost(*map(max, _bounds(a), _bounds(b)))


def _greater(a: Term, b: Term) -> Term | None:
    low, high = _bounds(gap := subtract(a, b))
    if low > 0 or high <= 0:
        return None
    return Positive(gap) if isinstance(gap, Formula) and truncate(gap) is gap else Lost(0, 1)


def _logical_not(a: Term | None) -> Term | None:
    if isinstance(a, Positive):
        return _greater(1, a.gap)
    return None if a is None else _differs(a, 0)


def _differs(a: Term, b: Term) -> Term | None:
    if isinstance(a, Positive) and b == 0:
        return a
    low, high = _bounds(subtract(a, b))
    return None if low > 0 or high < 0 or low == high else Lost(0, 1)


def _where(condition: Term, a: Term, b: Term) -> Term:
    if a == b or not isinstance(condition, Origin):
        return a if condition else b
    return Lost(min(_bounds(a)[0], _bounds(b)[0]), max(_bounds(a)[1], _bounds(b)[1]))


def cast(dtype: np.dtype[Any]) -> Rule | None:
    """A narrow type may round or wrap a size."""
    rules: dict[str, Rule] = {"bool": lambda a: _differs(a, 0), "int32": truncate, "int64": truncate}
    return (lambda a: a) if dtype.name in ("float32", "float64") else rules.get(dtype.name)


RULES: dict[object, Rule] = {
    np.add: add,
    np.ceil: ceil,
    np.floor: floor,
    np.floor_divide: lambda a, b: floor(divide(a, b)),
    np.greater: _greater,
    np.greater_equal: lambda a, b: _logical_not(_greater(b, a)),
    np.less: lambda a, b: _greater(b, a),
    np.less_equal: lambda a, b: _logical_not(_greater(a, b)),
    np.logical_not: _logical_not,
    np.maximum: _maximum,
    np.minimum: _minimum,
    np.multiply: multiply,
    np.negative: negative,
    np.not_equal: _differs,
    np.subtract: subtract,
    np.where: _where,
}
