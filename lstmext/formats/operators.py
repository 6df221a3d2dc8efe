"""The operators that take tensors but no settings, and mean the same in each format that has them.

To add one, add a row. One that has settings, or that differs by format, belongs in each format's own table.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from lstmext.formats.trace.ops import elementwise, logic
from lstmext.formats.trace.ops.deferred import OpResult, StageOp, arithmetic, negated
from lstmext.formats.trace.tensors import Operand, constant, fold
from lstmext.ir.stages import Activation


class Operator(NamedTuple):
    """A function, and each format's names for it, parted by spaces."""

    function: Callable[..., OpResult]  # Keras can call it if its parameters are called x, or a and b.
    onnx: str = ""
    tflite: str = ""
    keras: str = ""  # These are in lower case and without "_", and stand for TensorFlow's functions too.


def _activation(function: str) -> Callable[[Operand], StageOp]:
    return lambda x: StageOp(x, [Activation(function)])


OPERATORS = [
    Operator(_activation("abs"), "Abs", "ABS", "abs absolute"),
    Operator(_activation("erf"), "Erf", "", "erf"),
    Operator(_activation("exp"), "Exp", "EXP", "exp"),
    Operator(_activation("log"), "Log", "LOG", "log"),
    Operator(_activation("sqrt"), "Sqrt", "SQRT", "sqrt"),
    Operator(_activation("square"), "", "SQUARE", "square"),
    Operator(negated, "Neg", "NEG", "negative neg"),
    Operator(elementwise.erfc, "Erfc", "", "erfc"),  # ONNX has no Erfc, but tf2onnx writes one.
    Operator(elementwise.hard_swish, "HardSwish", "HARD_SWISH", "hardsilu hardswish"),
    Operator(elementwise.mish, "Mish"),
    Operator(elementwise.sign, "Sign", "SIGN", "sign"),
    Operator(lambda x: elementwise.power(x, constant(-1)), "Reciprocal", "", "reciprocal"),
    Operator(lambda x: elementwise.power(x, constant(-0.5)), "", "RSQRT", "rsqrt"),
    Operator(elementwise.power, "Pow", "POW", "power pow"),
    Operator(elementwise.squared_difference, "", "SQUARED_DIFFERENCE", "squareddifference"),
    Operator(lambda a, b: arithmetic("prelu", a, b), "PRelu", "PRELU"),
    Operator(elementwise.equal, "Equal", "EQUAL", "equal eq"),
    Operator(elementwise.not_equal, "", "NOT_EQUAL", "notequal ne"),
    Operator(lambda a, b: logic.compare("greater", a, b), "Greater", "GREATER", "greater"),
    Operator(lambda a, b: logic.compare("greater_equal", a, b), "GreaterOrEqual", "GREATER_EQUAL", "greaterequal"),
    Operator(lambda a, b: logic.compare("less", a, b), "Less", "LESS", "less"),
    Operator(lambda a, b: logic.compare("less_equal", a, b), "LessOrEqual", "LESS_EQUAL", "lessequal"),
    # Keras takes any number for a truth value, and makes its masks of these, so it has versions of its own.
    Operator(lambda a, b: elementwise.combine("minimum", a, b), "And", "LOGICAL_AND"),
    Operator(lambda a, b: elementwise.combine("maximum", a, b), "Or", "LOGICAL_OR"),
    Operator(elementwise.logical_not, "Not", "LOGICAL_NOT"),
    Operator(logic.is_nan, "IsNaN", "", "isnan"),
    Operator(logic.where, "Where", "SELECT_V2"),
    # No stage computes these, so they work only on constants, such as sizes or a bank of filters.
    Operator(lambda x: fold(np.sin, x), "Sin", "SIN", "sin"),
    Operator(lambda x: fold(np.cos, x), "Cos", "COS", "cos"),
    Operator(lambda x: fold(np.ceil, x), "Ceil", "CEIL", "ceil"),
    Operator(lambda x: fold(np.floor, x), "Floor", "FLOOR", "floor"),
    Operator(lambda a, b: fold(np.floor_divide, a, b), "", "FLOOR_DIV", "floordivide floordiv"),
    Operator(lambda a, b: fold(np.mod, a, b), "", "FLOOR_MOD", "mod floormod"),
]


def named_in(column: str) -> dict[str, Callable[..., OpResult]]:
    return {name: operator.function for operator in OPERATORS for name in getattr(operator, column).split()}
