"""Rebuilds a Keras 3 model from Keras's own layers and operations alone.

A layer of the user's is called on symbolic tensors, so that what it does is recorded in its place. The built-in layers
are shared with the user's model, and keep their masks and loops, which an export would lose.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Sequence
from functools import reduce
from operator import itemgetter
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

from lstmext.errors import ModelError

_MOST_DEPTH = 32
Arrange = Callable[[Sequence[Any]], Any]  # It puts a flat list of inputs in the nest that the model takes.


class KerasInput(NamedTuple):
    name: str
    shape: tuple[int | None, ...]  # The first axis is the batch.
    dtype: str

    def with_steps(self, steps: int | None) -> KerasInput:
        return self._replace(shape=(self.shape[0], steps, *self.shape[2:]))


def is_keras_3(model: Any) -> bool:
    return any(kind.__name__ == "Operation" for kind in type(model).__mro__)


def layers_in(model: Any) -> list[Any]:
    """Return the model and every layer inside it. Keras 2 and 3 both have this method, and neither a public one."""
    return list(model._flatten_layers())


def has_own_code(model: Any) -> bool:
    def is_own(layer: Any) -> bool:
        kind = type(layer)
        return kind.__name__ == "Lambda" or not kind.__module__.startswith(("keras.", "tf_keras.", "tensorflow."))

    return any(map(is_own, layers_in(model)))


def inlined(model: Any, inputs: Sequence[KerasInput], arrange: Arrange) -> Any:
    import keras

    try:
        xs = [keras.Input(batch_shape=one.shape, dtype=one.dtype, name=one.name) for one in inputs]
        flat = keras.Model(*map(_alone_or_list, (xs, keras.tree.flatten(_call(model, arrange(xs))))))
        for _ in range(_MOST_DEPTH):  # A layer of the user's may call others.
            if not has_own_code(flat):
                break
            flat = keras.models.clone_model(flat, clone_function=lambda layer: layer, call_function=_call)
    except Exception as cause:  # The user's code can fail in any way, and does if it uses a back end's own functions.
        raise ModelError(f"its own code does not run on symbolic tensors ({summary(cause)})") from cause
    return flat


def summary(error: Exception) -> str:
    lines = [line.strip() for line in re.sub(r"\x1b\[\d+m", "", str(error)).splitlines() if line.strip()]
    told = next((line for line in lines if not line.startswith("Exception encountered")), "")
    return f"{type(error).__name__}: {told.partition('. ')[0][:200]}"


def _alone_or_list(tensors: list[Any]) -> Any:
    return tensors[0] if len(tensors) == 1 else tensors


def _call(layer: Any, *args: Any, **options: Any) -> Any:
    import keras

    if not isinstance(layer, keras.Layer):
        return layer(*args, **options)
    x = args[0] if args else None
    mask = keras.tree.map_structure(lambda one: getattr(one, "_keras_mask", None), x)
    has_mask, parameters = (
        any(one is not None for one in keras.tree.flatten(mask)),
        inspect.signature(layer.call).parameters,
    )
    if has_mask and "mask" in parameters and options.get("mask") is None and not isinstance(layer, keras.Model):
        options["mask"] = mask  # A file does not record a mask that has come through the user's code.
    if type(layer) is keras.Sequential:
        return reduce(lambda y, part: part(y), layer.layers, x)
    if not has_own_code(layer):
        return layer(*args, **options)
    if type(layer).__name__ == "Functional":
        return layer._run_through_graph(x, operation_fn=lambda operation: operation)
    if type(layer) is keras.layers.TimeDistributed:
        step = KerasInput("step", (None, *args[0].shape[2:]), args[0].dtype)
        return keras.layers.TimeDistributed(inlined(layer.layer, [step], itemgetter(0)))(*args, **options)
    if "training" in parameters and options.get("training") is None:
        options["training"] = False
    # An operation can save an array among its arguments, but not a variable.
    values = {name: _as_arrays(value) for name, value in vars(layer).items() if _holds_variables(name, value)}
    with mock.patch.dict(vars(layer), values):
        y = layer.call(*args, **options)
    if has_mask and layer.supports_masking:
        for one, its_mask in zip(*map(keras.tree.flatten, (y, layer.compute_mask(x, mask))), strict=False):
            if getattr(one, "_keras_mask", None) is None:
                one._keras_mask = its_mask
    return y


def _holds_variables(name: str, value: Any) -> bool:
    import keras

    parts = value if isinstance(value, list | tuple) else [value]
    return bool(parts) and "_variables" not in name and all(isinstance(part, keras.Variable) for part in parts)


def _as_arrays(value: Any) -> Any:
    return list(map(_as_arrays, value)) if isinstance(value, list | tuple) else np.asarray(value.numpy())
