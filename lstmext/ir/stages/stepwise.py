"""The stages that treat each step, or each vector, alone.

A step's features may be positions by channels, with the channels last. `groups` counts the positions.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import field
from typing import Literal, get_args

from lstmext.arrays import Array
from lstmext.errors import ModelError
from lstmext.ir.fields import (
    check_choice,
    check_count,
    check_matrix,
    check_number,
    check_optional,
    check_shape,
    is_number,
)
from lstmext.ir.stages.values import BaseStage, Value, group_size, in_groups, joined, numbers, one
from lstmext.records import record

# docs/cell.md defines each. The C engine numbers them in this order.
FUNCTIONS = (
    *("identity", "sigmoid", "tanh", "relu", "leaky_relu", "thresholded_relu", "elu", "softsign", "softplus"),
    *("hard_sigmoid", "affine", "scaled_tanh", "clamp", "gelu", "gelu_tanh", "silu", "selu", "erf"),
    *("exp", "log", "abs", "square", "sqrt", "differs", "trunc"),
)

# prelu is a * b where a < 0, else a. where is a where b != 0, else 0, whatever a is. Every other passes NaN on.
Operation = Literal["add", "subtract", "multiply", "divide", "maximum", "minimum", "prelu", "where"]
Reduction = Literal["sum", "mean", "max"]


@record(frozen=True)
class Activation(BaseStage):
    function: str
    alpha: float = 0.0
    beta: float = 0.0

    def check(self) -> None:
        check_choice("the activation", self.function, FUNCTIONS)
        for value in (self.alpha, self.beta):
            if not is_number(value):
                raise ModelError(f"{self.function} has the parameter {value!r}, but needs a finite number")

    def output(self, reads: Sequence[Value]) -> Value:
        self.check()
        return one(reads).of_width(reads[0].width)

    def describe(self, reads: Sequence[Value]) -> str:
        return self.function + (f"({self.alpha:g}, {self.beta:g})" if self.alpha or self.beta else "")


IDENTITY, SIGMOID, TANH = Activation("identity"), Activation("sigmoid"), Activation("tanh")


@record(frozen=True, eq=False)
class Dense(BaseStage):
    weights: Array  # (outputs, inputs); may be a Quantised
    bias: Array | None = None  # (outputs,)
    groups: int = 1

    @property
    def inputs(self) -> int:
        return int(self.weights.shape[1])

    def output(self, reads: Sequence[Value]) -> Value:
        check_matrix("weights", self.weights, ("outputs", "inputs"))
        check_optional("bias", self.bias, (len(self.weights),))
        check_count("the number of groups", self.groups)
        return one(reads, self.groups * self.inputs).of_width(self.groups * len(self.weights))

    def describe(self, reads: Sequence[Value]) -> str:
        return f"dense {self.inputs} -> {len(self.weights)}{in_groups(self.groups)}"


@record(frozen=True, eq=False)
class Scale(BaseStage):
    """Gives (x - centre) * scale + shift, as batch norm does. A part that is shorter than a step repeats along it."""

    scale: Array | None = None
    shift: Array | None = None
    centre: Array | None = None  # subtracting a large centre first is exact, where a shift would not be
    is_scaler: bool = field(default=False, kw_only=True)  # a user added it, at an end of the network

    def output(self, reads: Sequence[Value]) -> Value:
        value = one(reads)
        for name, part in (("the scale", self.scale), ("the shift", self.shift), ("the centre", self.centre)):
            check_optional(name, part, ("features",))
            if part is not None and value.width % len(part):
                raise ModelError(f"{name} has {len(part)} values, but there are {value.width} features")
        return value.of_width(value.width)

    def describe(self, reads: Sequence[Value]) -> str:
        return "scaler" if self.is_scaler else "scaling"


@record(frozen=True, eq=False)
class LayerNorm(BaseStage):
    """Gives (x - mean) / sqrt(variance + epsilon) * weights + bias, over each group's features."""

    weights: Array
    bias: Array
    epsilon: float
    groups: int = 1

    def output(self, reads: Sequence[Value]) -> Value:
        check_shape("weights", self.weights, ("features",))
        check_shape("bias", self.bias, self.weights.shape)
        check_number("epsilon", self.epsilon, 0)
        check_count("the number of groups", self.groups)
        return one(reads, self.groups * len(self.weights)).of_width(reads[0].width)

    def describe(self, reads: Sequence[Value]) -> str:
        return f"layer norm{in_groups(self.groups)}"


@record(frozen=True)
class L2Norm(BaseStage):
    """Divides each group's features by their Euclidean length, or by `least` if that is larger."""

    least: float
    groups: int = 1

    def output(self, reads: Sequence[Value]) -> Value:
        check_number("the least length", self.least, 0)
        group_size(one(reads), self.groups)
        return reads[0].of_width(reads[0].width)

    def describe(self, reads: Sequence[Value]) -> str:
        return f"l2 norm{in_groups(self.groups)}"


@record(frozen=True)
class Softmax(BaseStage):
    logarithm: bool = False
    groups: int = 1

    def output(self, reads: Sequence[Value]) -> Value:
        check_choice("logarithm", self.logarithm, (True, False))
        group_size(one(reads), self.groups)
        return reads[0].of_width(reads[0].width)

    def describe(self, reads: Sequence[Value]) -> str:
        return f"{'log_' * self.logarithm}softmax{in_groups(self.groups)}"


@record(frozen=True)
class Reduce(BaseStage):
    """Takes a step as (any number, size, inner), and reduces the middle axis."""

    operation: Reduction
    size: int
    inner: int = 1

    def output(self, reads: Sequence[Value]) -> Value:
        check_choice("the reduction", self.operation, get_args(Reduction))
        check_count("size", self.size)
        check_count("inner", self.inner)
        if one(reads).width % (self.size * self.inner):
            raise ModelError(f"it takes features by {self.size} x {self.inner}, but is given {reads[0].width}")
        return reads[0].of_width(reads[0].width // self.size)

    def describe(self, reads: Sequence[Value]) -> str:
        return f"{self.operation} of features {reads[0].width} -> {reads[0].width // self.size}"


@record(frozen=True)
class ArgMax(BaseStage):
    """Gives the index of the first largest feature in each group, as a float, or NaN if the group holds one."""

    groups: int = 1

    def output(self, reads: Sequence[Value]) -> Value:
        group_size(one(reads), self.groups)
        return reads[0].of_width(self.groups)

    def describe(self, reads: Sequence[Value]) -> str:
        return f"argmax of {reads[0].width // self.groups} features{in_groups(self.groups)}"


@record(frozen=True, eq=False)
class Select(BaseStage):
    """Selects features by index, in any order and maybe more than once."""

    indices: Array  # integers

    def permutes(self, width: int) -> bool:
        return len(self.indices) == width and set(self.indices.tolist()) == set(range(width))

    def output(self, reads: Sequence[Value]) -> Value:
        check_shape("indices", self.indices, ("features",))
        width = one(reads).width
        if self.indices.dtype.kind != "i" or self.indices.min() < 0 or self.indices.max() >= width:
            raise ModelError(f"its indices must be integers from 0 to {width - 1}")
        return reads[0].of_width(len(self.indices))

    def describe(self, reads: Sequence[Value]) -> str:
        return f"features {reads[0].width} -> {len(self.indices)}"


@record(frozen=True)
class Join(BaseStage):
    """Combines two values feature by feature. A value with one feature is broadcast over the other's."""

    operation: Operation

    def output(self, reads: Sequence[Value]) -> Value:
        check_choice("the operation", self.operation, get_args(Operation))
        narrow, wide = sorted(value.width for value in numbers(reads, 2))
        if narrow not in (1, wide):
            raise ModelError(f"it joins {reads[0].width} features with {reads[1].width}")
        return joined(reads, wide)

    def describe(self, reads: Sequence[Value]) -> str:
        return self.operation


@record(frozen=True)
class Concatenate(BaseStage):
    def output(self, reads: Sequence[Value]) -> Value:
        return joined(numbers(reads, max(1, len(reads))), sum(value.width for value in reads))

    def describe(self, reads: Sequence[Value]) -> str:
        return f"concatenate to {sum(value.width for value in reads)}"
