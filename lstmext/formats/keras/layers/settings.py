"""What the reader of each kind of layer is given, and what it gives."""

from __future__ import annotations

import re
import reprlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from lstmext.arrays import Array
from lstmext.errors import ModelError, listed
from lstmext.formats.keras.files.config import Layer, decoded
from lstmext.formats.keras.masks import Mask, passes_a_given_mask
from lstmext.formats.keras.tensors import Tensor
from lstmext.ir.fields import Shape, weight

_OWN_CLASS = "; it may be a class of your own with that name"
_ALWAYS_SAVED: Any = object()

# Settings that matter only in training or in building the model, or that the weights show.
_IGNORED = re.compile(
    r".*_(initializer|regularizer|constraint)|name|trainable|dtype|seed|(recurrent_)?dropout|unit_forget_bias"
    r"|implementation|use_cudnn|stateful|batch_input_shape|input_(shape|length|dim)|output_dim|units|autocast"
    r"|filters|kernel_size|depth_multiplier|(renorm_)?momentum|synchronized|fused"
)


class Unsupported(ModelError):
    """A kind of layer or a setting that we do not run."""

    what: str


def unsupported(what: str, remark: str = "") -> Unsupported:
    error = Unsupported(f"{what} is not supported{remark}")
    error.what = what
    return error


class Use(NamedTuple):
    """One call of a layer."""

    inputs: list[Tensor]  # with any initial states after the first
    given_mask: Tensor | None = None
    wants_states: bool = True

    @property
    def x(self) -> Tensor:
        if len(self.inputs) != 1:
            raise ModelError(f"it takes one input, but is given {len(self.inputs)}")
        return self.inputs[0]

    @property
    def mask(self) -> Mask:
        return self.given_mask or self.inputs[0].mask

    def mask_passed(self, version: str) -> Mask:
        return self.mask if passes_a_given_mask(version) else self.inputs[0].mask


Apply = Callable[[Use], list[Tensor]]


class Reading:
    """A layer's settings and arrays. It notes which are read, so that any other that is set can be refused."""

    def __init__(self, layer: Layer, version: str) -> None:
        self.layer, self.version = layer, version
        self.width: int | None = None  # of the features that it takes, where its weights show that
        self._unread = dict(layer.config)
        self._arrays: dict[str, Array] = {}

    def get(self, key: str, default: Any = _ALWAYS_SAVED) -> Any:
        if key not in self.layer.config and default is _ALWAYS_SAVED:
            raise unsupported(f"{self.layer.kind} without the setting {key}", _OWN_CLASS)
        self._unread.pop(key, None)
        return decoded(self.layer.config.get(key, default))

    def single(self, key: str, default: Any = _ALWAYS_SAVED) -> Any:
        """A setting that may be saved as a list of one."""
        value = self.get(key, default)
        return value[0] if isinstance(value, list) and len(value) == 1 else value

    def expect(self, *names: str) -> None:
        """All of its arrays, in the order in which the layer makes them."""
        self._arrays = self.layer.weights.named(*names) if names else {}

    def expect_with_lora(self, matrix: str, *others: str) -> None:
        """A legacy .h5 keeps LoRA's two factors apart. Other files have added them to the matrix."""
        rank, alpha = self.get("lora_rank", None), self.get("lora_alpha", None)
        factors = f"lora_{matrix}_a", f"lora_{matrix}_b"
        self._check_not_quantised()
        if not rank or factors[0] not in self.layer.weights.names:
            return self.expect(matrix, *others)
        self.expect(matrix, *others, *factors)
        base = self.take(matrix)
        a, b = self.take(factors[0], (*base.shape[:-1], rank)), self.take(factors[1], (rank, base.shape[-1]))
        self._arrays[matrix] = base + (alpha or rank) / rank * (a.astype(np.float64) @ b)
        return None

    def take(self, name: str, shape: Shape | None = None) -> Array:
        if self._arrays[name].dtype.kind in "iu":
            self._check_not_quantised()
        return weight(name, self._arrays[name], self._arrays[name].shape if shape is None else shape)

    def _check_not_quantised(self) -> None:
        if any(array.dtype.kind in "iu" for array in self.layer.weights.arrays.values()):
            raise unsupported("a quantised layer", "; load the model as it was before")

    def finish(self) -> None:
        kind = self.layer.kind
        if unknown := {key: value for key, value in self._unread.items() if value and not _IGNORED.fullmatch(key)}:
            raise unsupported(f"{kind} with {listed((f'{key}={reprlib.repr(unknown[key])}' for key in unknown), 3)}")
        has_weights = any(array.dtype.kind == "f" for array in self.layer.weights.arrays.values())
        if has_weights and not self._arrays and not self.layer.parts and kind != "Bidirectional":
            raise unsupported(f"{kind} with weights", _OWN_CLASS)

    def passing_mask(self, function: Callable[[Tensor], Tensor]) -> Apply:
        return lambda use: [replace(function(use.x), mask=use.mask_passed(self.version))]


def ending_mask(function: Callable[[Tensor], Tensor]) -> Apply:
    return lambda use: [replace(function(use.x), mask=None)]


Readers = dict[str, Callable[[Reading], Apply]]
