"""Matrix products. With stored weights one is a dense layer, and between data it is a product and a sum."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from lstmext.errors import ModelError
from lstmext.formats.trace.ops import reduction
from lstmext.formats.trace.ops.deferred import OpResult, StageOp
from lstmext.formats.trace.ops.elementwise import check_exact, combine
from lstmext.formats.trace.ops.stagewise import apply_stages
from lstmext.formats.trace.sizes import NOT_FOLLOWED
from lstmext.formats.trace.tensors import Operand, Tensor, fold_stored, is_constant, is_uniform, known
from lstmext.ir.fields import weight
from lstmext.ir.stages import Dense


def matmul(a: Operand, b: Operand) -> OpResult:
    """Multiply as NumPy's matmul does."""
    if isinstance(b, Tensor) and is_constant(b) and b.ndim == 2 and not b.stretched:
        return StageOp(a, [Dense(weight("its matrix", b.stored("its matrix"), ("rows", "columns")).T)], [-1])
    rows, columns = "i" * (known(a).ndim > 1), "k" * (known(b).ndim > 1)
    return einsum(f"...{rows}j,...j{columns}->...{rows}{columns}", [a, b])


def einsum(equation: str, operands: Sequence[Operand]) -> Tensor:
    tensors = list(map(known, operands))
    if all(map(is_constant, tensors)):
        if any(x.stretched for x in tensors):
            raise ModelError(NOT_FOLLOWED)
        return fold_stored(lambda *arrays: np.einsum(equation, *arrays), tensors)
    terms, result = _letters(equation, [x.ndim for x in tensors])
    summed = sorted(set("".join(terms)) - set(result))
    letters = [*result, *summed]
    parts = sorted((_spread(x, term, letters) for x, term in zip(tensors, terms, strict=True)), key=is_constant)
    if len(parts) == 2 and len(summed) == 1 and (dense := _as_dense(*parts)):
        return dense
    product = parts[0]
    for part in parts[1:]:
        product = combine("multiply", product, part)
    return reduction.reduce("sum", product, range(len(result), len(letters)), keep=False) if summed else product


def _letters(equation: str, ranks: Sequence[int]) -> tuple[list[str], str]:
    """Return a letter for every axis of each operand, and of the result. Digits stand for an ellipsis."""
    left, arrow, result = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    extra = [rank - len(term) + 3 if "..." in term else 0 for term, rank in zip(terms, ranks, strict=True)]
    digits = "0123456789"[: max(extra)]
    if not arrow:
        result = "..." + "".join(sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1))
    terms = [term.replace("...", digits[len(digits) - count :]) for term, count in zip(terms, extra, strict=True)]
    if any(not len(set(term)) == len(term) == rank for term, rank in zip(terms, ranks, strict=True)):
        raise ModelError(f"its equation {equation!r} must name each axis of an operand once")
    return terms, result.replace("...", digits)


def _spread(x: Tensor, term: str, letters: Sequence[str]) -> Tensor:
    """Give an operand an axis for every letter."""
    x = x.transpose([term.index(letter) for letter in letters if letter in term])
    return x.unsqueeze([axis for axis, letter in enumerate(letters) if letter not in term])


def _as_dense(x: Tensor, matrix: Tensor) -> Tensor | None:
    """Multiply and sum along the last axis in a dense layer, if `matrix` is a constant that serves the whole of x."""
    if matrix.is_data or matrix.from_sizes or not matrix.values.size or matrix.shape[-1] != x.shape[-1]:
        return None
    own = [axis for axis in range(x.ndim - 1) if matrix.shape[axis] > 1 and x.shape[axis] == 1]
    shared = [axis for axis in range(x.ndim - 1) if axis not in own]
    if len(own) > 1 or not all(is_uniform(matrix.values, axis) for axis in shared):
        return None
    check_exact("divide", x)
    weights = matrix.values[tuple(0 if axis in shared else slice(None) for axis in range(x.ndim))]
    y = apply_stages(StageOp(x, [Dense(weight("its matrix", np.atleast_2d(weights), ("rows", "columns")))], [-1]))
    order = list(range(y.ndim))
    for axis in own:
        order[axis], order[-1] = order[-1], axis
    return y.transpose(order).squeeze([-1])
