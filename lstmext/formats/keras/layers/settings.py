"""A layer's settings and arrays, as its reader takes them."""

from __future__ import annotations

import re
import reprlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from lstmext.arrays import Array
from lstmext.errors import ModelError, listed, located
from lstmext.formats.keras.arguments import integers, number, operand
from lstmext.formats.keras.calls import Forward
from lstmext.formats.keras.files.config import Layer, decoded
from lstmext.formats.keras.masks import KerasTensor
from lstmext.formats.trace.tensors import Tensor, broadcast_shape
from lstmext.ir.fields import Shape, check_count, weight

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


class Settings:
    """A layer's settings and arrays. It notes which are read, so that any other that is set can be refused."""

    def __init__(self, layer: Layer, version: str) -> None:
        self.layer, self.version = layer, version
        self.width: int | None = None  # It takes this many features, where its weights show that.
        self._unread = dict(layer.config)
        self._arrays: dict[str, Array] = {}

    def get(self, key: str, default: Any = _ALWAYS_SAVED) -> Any:
        if key not in self.layer.config and default is _ALWAYS_SAVED:
            raise unsupported(f"{self.layer.kind} without the setting {key}", _OWN_CLASS)
        self._unread.pop(key, None)
        return decoded(self.layer.config.get(key, default))

    def number(self, key: str, default: Any = _ALWAYS_SAVED) -> float:
        value = self.get(key, default)
        with located(f"its {key}"):
            return number(value)

    def sizes(self, key: str, count: int, default: Any = _ALWAYS_SAVED, least: int = 1) -> list[int]:
        """Read so many integers. Keras lets one stand for all."""
        value = self.get(key, default)
        with located(f"its {key}"):
            sizes = integers(value)
        if len(sizes) not in (1, count):
            raise ModelError(f"its {key} has {len(sizes)} numbers, but needs {count}")
        for size in sizes:
            check_count(f"its {key}", size, least)
        return sizes * (count // len(sizes))

    def arrays(self, *keys: str) -> list[Array]:
        """Read settings that are numbers or arrays, and broadcast them together."""
        arrays = [weight(key, values := operand(self.get(key)).values, values.shape) for key in keys]
        shape = broadcast_shape(*(array.shape for array in arrays))
        return [np.broadcast_to(array.astype(np.float64), shape) for array in arrays]

    @property
    def spatial_rank(self) -> int:
        return {"2D": 2, "3D": 3}.get(self.layer.kind[-2:], 1)

    @property
    def is_channels_first(self) -> bool:
        return bool(self.get("data_format", None) == "channels_first")

    def expect(self, *names: str) -> None:
        """Say which arrays the layer must have, in the order in which it makes them."""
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
        self._arrays[matrix] = base + number(alpha or rank) / rank * (a.astype(np.float64) @ b)
        return None

    def part(self, folder: str) -> Settings:
        """Return the settings of a layer inside this one, whose arrays lie in a folder that matches this pattern."""
        weights = self.layer.weights
        pattern = re.compile(rf"(^|/)({folder})(/vars)?/[^/]+$")
        own = {path: array for path, array in weights.arrays.items() if pattern.search(path)}
        self._arrays |= own
        return Settings(Layer(self.layer.kind, {}, weights=replace(weights, arrays=own)), self.version)

    def take(self, name: str, shape: Shape | None = None) -> Array:
        if self._arrays[name].dtype.kind in "iu":
            self._check_not_quantised()
        return weight(name, self._arrays[name], (("size",) * self._arrays[name].ndim) if shape is None else shape)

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

    def passing_mask(self, function: Callable[[Tensor], Tensor]) -> Forward:
        return lambda call: [KerasTensor(function(call.x), call.mask_passed(self.version))]


def ending_mask(function: Callable[[Tensor], Tensor]) -> Forward:
    return lambda call: [KerasTensor(function(call.x))]


Readers = dict[str, Callable[[Settings], Forward]]
