"""Holds a model against the module that it was exported from. A port's name ends in its tensor's place."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from lstmext.arrays import Array, real_array
from lstmext.backends.signature import alone_or_all
from lstmext.errors import InputError, warn
from lstmext.runtime.model import LSTM

TOLERANCE = 1e-4  # of an output's largest value, or of 1; float32 rounding stays far below, and a wrong reading above
OTHER_VALUES = (-1.0, 0.125)  # times the example; a trace keeps only the branch that the example took


def tensors_in(value: Any) -> list[Any]:
    """In the exporter's order."""
    if isinstance(value, dict | tuple | list):
        return [
            tensor for part in (value.values() if isinstance(value, dict) else value) for tensor in tensors_in(part)
        ]
    return [value] if hasattr(value, "detach") else []


def disagreement(model: LSTM, module: Any, arguments: tuple[Any, ...]) -> str | None:
    error, layout = _least_error(model, module, arguments, 1.0)
    if not error <= TOLERANCE:
        problem = f"differs from it by {error:.2g}" if np.isfinite(error) else "does not fit its shapes"
        return (
            "on the example, it gives NaN" if np.isnan(error) else f"on the example, the model that was read {problem}"
        )
    for factor in OTHER_VALUES:
        with suppress(AssertionError, ValueError, RuntimeError):  # the module may refuse such values
            if _least_error(model, module, arguments, factor)[0] > TOLERANCE:
                return "what it computes depends on the example's values, as through an if, which an export can't keep"
    if layout:
        warn(f"the model takes and gives sequences as {layout}, unlike the module")
    return None


def _least_error(model: LSTM, module: Any, arguments: tuple[Any, ...], factor: float) -> tuple[float, str]:
    """Over the layouts. The tensors that are not the model's inputs are its lengths, or its state, tried at zero."""
    given, places = tensors_in(arguments), [_place(port.name) for port in model.inputs]
    tried = [one * factor * (at in places) if one.is_floating_point() else one for at, one in enumerate(given)]
    outputs = tensors_in(module(*_with_tensors(arguments, iter(tried))))
    wanted = [_array(outputs[_place(port.name)]) for port in model.outputs]
    if not all(np.isfinite(part).all() for part in wanted):
        return np.nan, ""
    lengths = [_array(one) for at, one in enumerate(given) if at not in places and not one.is_floating_point()]
    least = np.inf
    for layout, xs in _readings(model, [_array(tried[at]) for at in places]):
        with suppress(InputError):
            y, _ = model(alone_or_all(xs), lengths=alone_or_all(lengths) if lengths else None)
            if (least := min(least, max(map(_error, y if isinstance(y, tuple) else (y,), wanted)))) <= TOLERANCE:
                return least, layout
    return least, ""


def _with_tensors(value: Any, tensors: Iterator[Any]) -> Any:
    if isinstance(value, dict):
        return {name: _with_tensors(part, tensors) for name, part in value.items()}
    if isinstance(value, tuple | list):
        return tuple([_with_tensors(part, tensors) for part in value])
    return next(tensors) if tensors_in(value) else value


def _array(tensor: Any) -> Array:
    return real_array("a tensor of the module", tensor.cpu(), InputError)


def _place(name: str) -> int:
    return int(name[1:] or 0)


def _readings(model: LSTM, xs: Sequence[Array]) -> Iterator[tuple[str, list[Array]]]:
    """The example in each layout that a module may have, with ours if that is another."""
    timed = [port.kind == "sequence" for port in model.inputs]
    ours = "(batch, time, features)" if model.batch_first else "(time, batch, features)"
    yield "", list(xs)
    yield ours, [x.swapaxes(1, 2) if has and x.ndim == 3 else x for x, has in zip(xs, timed, strict=True)]
    yield ours, [x[None] if has else x for x, has in zip(xs, timed, strict=True)]  # one step for each call
    yield ours, [x[..., None] if has else x for x, has in zip(xs, timed, strict=True)]


def _error(y: Array, wanted: Array) -> float:
    """Ours has the features last, and drops a reshape at the end."""
    if y.size != wanted.size:
        return np.inf
    forms = [y, y.swapaxes(1, 2), y.swapaxes(0, 1)] if y.ndim == 3 else [y]
    largest = max(1, np.abs(wanted).max(initial=0))
    return float(
        min(np.nan_to_num(np.abs(form.ravel() - wanted.ravel()).max(), nan=np.inf) for form in forms) / largest
    )
