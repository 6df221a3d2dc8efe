"""The layers that join several tensors."""

from __future__ import annotations

from dataclasses import replace
from functools import partial, reduce

from lstmext.errors import ModelError
from lstmext.formats.keras import arithmetic, logic, masks
from lstmext.formats.keras.arithmetic import join
from lstmext.formats.keras.files.config import release
from lstmext.formats.keras.layers.settings import Apply, Readers, Reading, Use
from lstmext.formats.keras.shaping import expanded, indexed
from lstmext.formats.keras.tensors import Tensor
from lstmext.ir.stages import Operation

_OPERATIONS: dict[str, Operation] = {
    "Add": "add",
    "Average": "add",
    "Subtract": "subtract",
    "Multiply": "multiply",
    "Maximum": "maximum",
    "Minimum": "minimum",
}


def _operands(use: Use) -> list[Tensor]:
    if len(use.inputs) < 2:
        raise ModelError("it joins several tensors, but is given one")
    return use.inputs


def _merge(reading: Reading) -> Apply:
    kind, version = reading.layer.kind, reading.version
    operation = _OPERATIONS[kind]

    def apply(use: Use) -> list[Tensor]:
        rank = max(x.rank for x in _operands(use))
        xs = [x if x.rank == rank else _raised(x, rank) for x in use.inputs]
        if masks.skips_hidden_operands(version) and operation in ("multiply", "maximum", "minimum"):
            y = _product_of_shown(xs) if operation == "multiply" else reduce(partial(_extreme_of_shown, operation), xs)
        else:
            y = reduce(partial(join, operation), xs)
        y = join("divide", y, len(xs)) if kind == "Average" else y
        return [replace(y, mask=masks.merged([x.mask for x in use.inputs], version))]

    return apply


def _raised(x: Tensor, rank: int) -> Tensor:
    """A merge puts new axes after the batch, unlike an operation."""
    return replace(indexed(x, [slice(None), *[None] * (rank - x.rank)]), mask=None)


def _shown(x: Tensor) -> Tensor | None:
    mask = masks.certain(x.mask)
    return mask and expanded(mask, -1)


def _product_of_shown(xs: list[Tensor]) -> Tensor:
    """A hidden factor counts as 1, and the product is 0 where all are hidden."""
    shown = [mask for x in xs if (mask := _shown(x))]
    is_one_mask = len(shown) == len(xs) and len({mask.node for mask in shown}) == 1
    factors = [logic.where(mask, x, 1.0) if (mask := _shown(x)) and not is_one_mask else x for x in xs]
    y = reduce(partial(join, "multiply"), factors)
    return logic.where(reduce(logic.either, shown), y) if len(shown) == len(xs) else y


def _extreme_of_shown(operation: Operation, a: Tensor, b: Tensor) -> Tensor:
    """A hidden operand gives way to the other, and the second does so first."""
    first, second = _shown(a), _shown(b)
    other = logic.where(second, b, a) if second else b
    y = join(operation, logic.where(first, a, other) if first else a, other)
    return replace(y, mask=indexed(logic.either(first, second), [..., 0]) if first and second else None)


def _concatenate(reading: Reading) -> Apply:
    axis = reading.get("axis")

    def apply(use: Use) -> list[Tensor]:
        y, given = arithmetic.concatenated(use.inputs, axis), [x.mask for x in use.inputs]
        if y.axis(axis) == y.rank - 1 or not any(given) or masks.ends_at_a_merge(reading.version):
            return [replace(y, mask=masks.merged(given, reading.version))]
        shown = [masks.certain(x.mask) or logic.filled(indexed(x, [..., 0]), 1.0) for x in use.inputs]
        return [replace(y, mask=arithmetic.concatenated(shown, y.axis(axis)))]

    return apply


def _dot(reading: Reading) -> Apply:
    axes, is_cosine = reading.get("axes"), reading.get("normalize")
    axes = axes if isinstance(axes, list) else [axes, axes]
    least_square = 1e-14 if release(reading.version) >= (3,) else 1e-12

    def apply(use: Use) -> list[Tensor]:
        pair = zip(_operands(use), axes, strict=True)
        a, b = (arithmetic.unit_length(x, axis, least_square) if is_cosine else x for x, axis in pair)
        return [replace(arithmetic.dot(a, b, *axes), mask=None)]

    return apply


READERS: Readers = {**dict.fromkeys(_OPERATIONS, _merge), "Concatenate": _concatenate, "Dot": _dot}
