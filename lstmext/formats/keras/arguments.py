"""The arguments of Keras's operations and layers, as the tracer takes them. A file may hold any JSON for each."""

from __future__ import annotations

from typing import Any

from lstmext.arrays import real_array
from lstmext.errors import ModelError
from lstmext.formats.keras.files.config import leaves
from lstmext.formats.trace.ops import array
from lstmext.formats.trace.tensors import Tensor, constant
from lstmext.ir.fields import check_number


def operand(value: Any) -> Tensor:
    """Take a tensor, a constant, or a list that mixes them, such as a shape that is partly computed."""
    if isinstance(value, Tensor):
        return value
    if isinstance(value, list) and any(isinstance(leaf, Tensor) for leaf in leaves(value)):
        return array.stack(list(map(operand, value)), 0)
    return constant(real_array("a constant", value, ModelError))


def integers(value: Any) -> list[int]:
    """Take one integer, or a list of them."""
    return [] if isinstance(value, list) and not value else operand(value).ints()


def integer(value: Any) -> int:
    return operand(value).one_int()


def number(value: Any) -> float:
    check_number("a setting", found := operand(value).scalar("a setting"))
    return float(found)
