"""Checks a model against the module that it was exported from. The input x2 stands for the module's third tensor."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from lstmext.arrays import Array, real_array
from lstmext.backends.signature import alone_or_all, each_output
from lstmext.errors import InputError, ModelError
from lstmext.pytorch.calling import outputs_of, tensors_in, with_tensors
from lstmext.runtime.agreement import CHANNELS_FIRST, ONE_STEP, TOLERANCE, readings, relative_error
from lstmext.runtime.model import LSTM, core_of

OTHER_VALUES = (-1.0, 0.125)  # the example is scaled by these, since a trace keeps only the branch that it took
BY_VALUES = "what it computes depends on the example's values, as through an if or item(), which an export can't keep"
BY_ROWS = "what it gives for a row depends on the other rows or their number, but lstmext runs each row alone"


class Example:
    """A module and the arguments that it was exported with, and how a model of it takes those."""

    def __init__(self, model: LSTM, module: Any, arguments: tuple[Any, ...]) -> None:
        """Raise ModelError unless the model gives what the module gives."""
        self.module, self.arguments = module, arguments
        self.places = [_place(port.name) for port in model.inputs]
        error, self._reading = _least_error(model, module, arguments, 1.0)
        if np.isnan(error):
            raise ModelError("on the example, it gives NaN")
        if error > TOLERANCE:
            problem = f"differs from it by {error:.2g}" if np.isfinite(error) else "does not fit its shapes"
            raise ModelError(f"on the example, the model that was read {problem}")
        self.time_axes, self._batch_axes = self._axes(model)
        if not all(self.agrees(model, arguments, factor) for factor in OTHER_VALUES):
            raise ModelError(BY_VALUES)

    @property
    def has_rows(self) -> bool:
        return bool(self._batch_axes)

    @property
    def has_one_row(self) -> bool:
        return all(tensors_in(self.arguments)[at].shape[axis] == 1 for at, axis in self._batch_axes.items())

    def error_with_more_rows(self, model: LSTM) -> float:
        """Return the model's error on a doubled batch, which is infinite if the module then gives another shape."""
        return self._error(model, self.with_more_rows()) if self.has_rows else 0.0

    @property
    def is_in_our_layout(self) -> bool:
        return not self._reading

    def agrees(self, model: LSTM, arguments: tuple[Any, ...], factor: float = 1.0) -> bool:
        return not self._error(model, arguments, factor) > TOLERANCE

    def _error(self, model: LSTM, arguments: tuple[Any, ...], factor: float = 1.0) -> float:
        """Return the model's error against the module, which is zero if either refuses such arguments."""
        with suppress(AssertionError, ValueError, RuntimeError, IndexError):
            return _least_error(model, self.module, arguments, factor, self._reading)[0]
        return 0.0

    def resized(self, steps: Callable[[int], int]) -> tuple[Any, ...]:
        """Return the arguments, with `steps(T)` steps in the place of each sequence's T."""
        given = tensors_in(self.arguments)
        for at, tensor in enumerate(given):
            if at in self.time_axes:
                count = tensor.shape[axis := self.time_axes[at]]
                given[at] = tensor[(slice(None),) * axis + ([step % count for step in range(steps(count))],)]
            elif at not in self.places and not tensor.is_floating_point():  # such a tensor holds lengths
                given[at] = tensor.new_tensor([steps(length) for length in tensor.flatten().tolist()]).view_as(tensor)
        return tuple(with_tensors(self.arguments, iter(given)))

    def with_more_rows(self) -> tuple[Any, ...]:
        """Return the arguments with twice the rows. The new rows differ, so that a mean over rows would too."""
        given = tensors_in(self.arguments)
        for at, one in enumerate(given):
            if one.ndim:
                other = one * -1.5 + 0.25 if one.is_floating_point() else one.flip(-1) if at in self.places else one
                axis = self._batch_axes.get(at, int(one.ndim == 3))
                given[at] = torch.stack([one, other], axis + 1).flatten(axis, axis + 1)
        return tuple(with_tensors(self.arguments, iter(given)))

    def _axes(self, model: LSTM) -> tuple[dict[int, int], dict[int, int]]:
        """Return the time axes and the batch axes of the tensors that have them, keyed by the tensors' places."""
        given, signature = tensors_in(self.arguments), core_of(model).signature
        xs = list(readings(model, [_array(given[at]) for at in self.places]))[self._reading]
        forms = signature.layout(tuple(x.shape for x in signature.convert_x(alone_or_all(xs))), model.batch_first).x
        times, batches = dict[int, int](), dict[int, int]()
        for at, inlet, form in zip(self.places, signature.program.inputs, forms, strict=True):
            is_read = inlet.port.kind == "sequence"
            if is_read and self._reading == ONE_STEP:
                batches |= {} if form.batch_axis is None else {at: 0}
                continue
            if form.time_axis is not None:
                is_moved = is_read and self._reading == CHANNELS_FIRST and given[at].ndim > 2
                times[at] = (inlet.time_axis or 2) if is_moved else form.time_axis
            if form.batch_axis is not None:
                batches[at] = form.batch_axis
        return times, batches


def _least_error(
    model: LSTM, module: Any, arguments: tuple[Any, ...], factor: float, known: int | None = None
) -> tuple[float, int]:
    """Return the least error over the readings, or the `known` one's, and that reading. A given state is zeroed."""
    given, places = tensors_in(arguments), [_place(port.name) for port in model.inputs]
    tried = [one * factor * (at in places) if one.is_floating_point() else one for at, one in enumerate(given)]
    outputs = outputs_of(module, with_tensors(arguments, iter(tried)))
    wanted = [_array(outputs[_place(port.name)]) for port in model.outputs]
    if not all(np.isfinite(part).all() for part in wanted):
        return np.nan, 0
    lengths = [_array(one) for at, one in enumerate(given) if at not in places and not one.is_floating_point()]

    def error_of(xs: Sequence[Array]) -> float:
        y, _ = model(
            alone_or_all(xs), lengths=alone_or_all(lengths) if lengths else None, batch_first=model.batch_first
        )
        return max(map(relative_error, each_output(y), wanted))

    forms = list(readings(model, [_array(tried[at]) for at in places]))
    if known is not None:
        return error_of(forms[known]), known
    least = np.inf
    for number, xs in enumerate(forms):
        with suppress(InputError):
            if (least := min(least, error_of(xs))) <= TOLERANCE:
                return least, number
    return least, 0


def _array(tensor: Any) -> Array:
    return real_array("a tensor of the module", tensor.cpu(), InputError)


def _place(name: str) -> int:
    return int(name[1:] or 0)
