"""The work of `from_torch`: it exports a module to ONNX, reads that, and checks the result against the module."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch

from lstmext.errors import ModelError, located, warn
from lstmext.ir.checks import prepare
from lstmext.ir.spec import Spec
from lstmext.pytorch.calling import is_script, keeps_state
from lstmext.pytorch.checking import BY_ROWS, TOLERANCE, Example
from lstmext.pytorch.exporting import spec_of
from lstmext.pytorch.lengths import with_length_rule
from lstmext.runtime.model import model_of

_WAY_OUT = "lstmext.accelerate(module) speeds up its recurrent layers alone"


def convert(module: Any, example: Any) -> Spec:
    if is_script(module):  # what a call does to TorchScript's attributes can't be undone, so a copy takes the calls
        module = copy.deepcopy(module)
    arguments = tuple(_as_tensor(one, module) for one in (example if isinstance(example, tuple) else (example,)))
    with _evaluating(module), located(type(module).__name__):
        has_state = keeps_state(module, arguments)
        if has_state and is_script(module):
            raise ModelError("TorchScript that keeps a state between calls can't be exported; pass the original module")
        try:
            spec = _checked_spec(module, arguments)
        except ModelError as error:
            raise ModelError(f"{error}; {_WAY_OUT}") from error
        if has_state:
            warn(
                "the module keeps a state between calls. Each call of the model starts from the one that it has now; "
                "to carry on, pass the state that the call before returned, or use model.stream()"
            )
    return spec


def _checked_spec(module: Any, arguments: tuple[Any, ...]) -> Spec:
    fixed = spec_of(module, arguments)
    example = Example(model := model_of(prepare(fixed), "auto"), module, arguments)
    if (error := example.error_with_more_rows(model)) > TOLERANCE:
        if not example.has_one_row:
            raise ModelError(BY_ROWS)
        # An axis of size 1 may have been time. If not, a module that is written for one row alone gives another shape.
        with suppress(*[ModelError] * bool(np.isinf(error))):
            return _checked_spec(module, example.with_more_rows())
    spec = with_length_rule(fixed, example)
    if not example.is_in_our_layout:
        layout = "(batch, time, features)" if spec.batch_first else "(time, batch, features)"
        warn(f"the model takes and gives sequences as {layout}, unlike the module")
    return spec


def _as_tensor(value: Any, module: Any) -> Any:
    if not isinstance(value, np.ndarray):
        return value
    tensor, like = torch.tensor(value), next(module.parameters(), torch.empty(0))
    return tensor.to(like) if tensor.is_floating_point() else tensor.to(like.device)


@contextmanager
def _evaluating(module: Any) -> Iterator[None]:
    modes = [(part, part.training) for part in module.modules()]
    try:
        module.eval()
        with torch.no_grad():
            yield
    finally:
        for part, training in modes:
            part.training = training
