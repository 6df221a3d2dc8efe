"""The work of `from_torch`: it exports a module to ONNX, reads that, and checks the result against the module."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from unittest import mock

import numpy as np
import torch

from lstmext.errors import ModelError, located, warn
from lstmext.ir.checks import prepare
from lstmext.ir.spec import Spec
from lstmext.pytorch.calling import is_exported, is_script, keeps_state
from lstmext.pytorch.checking import BY_ROWS, Example
from lstmext.pytorch.exporting import spec_of
from lstmext.pytorch.lengths import with_length_rule
from lstmext.runtime.agreement import TOLERANCE
from lstmext.runtime.model import model_of

_WAY_OUT = "lstmext.accelerate(module) speeds up its recurrent layers alone"


def convert(module: Any, example: Any) -> Spec:
    if is_script(module):  # what a call does to TorchScript's attributes can't be undone, so a copy takes the calls
        module = copy.deepcopy(module)
    arguments = tuple(_as_tensor(one, module) for one in (example if isinstance(example, tuple) else (example,)))
    with _evaluating(module), _uncompiled(module), located(type(module).__name__):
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
        if is_exported(module):  # It has no eval(), and stays in the mode that it was exported in.
            _check_was_evaluating(module)
        else:
            module.eval()
        with torch.no_grad():
            yield
    finally:
        for part, training in modes:
            part.training = training


def _check_was_evaluating(module: Any) -> None:
    if any("dropout" in str(node.target) and node.args[2:3] == (True,) and node.args[1] for node in module.graph.nodes):
        raise ModelError(
            "the program was exported for training, and drops values at random; call eval() before the export"
        )


@contextmanager
def _uncompiled(module: Any) -> Iterator[None]:
    """Put back whatever torch.compile has wrapped in the module, since a compiled function can't be traced."""
    with ExitStack() as stack:
        for part in list(module.modules()) if not is_script(module) else ():
            children = {name: one._orig_mod for name, one in part._modules.items() if hasattr(one, "_orig_mod")}
            stack.enter_context(mock.patch.dict(part._modules, children))
            if part._compiled_call_impl:
                stack.enter_context(mock.patch.object(part, "_compiled_call_impl", None))
            if inner := getattr(part.forward, "_torchdynamo_orig_callable", None):
                is_method = "forward" not in vars(part)
                stack.enter_context(mock.patch.object(part, "forward", inner.__get__(part) if is_method else inner))
        yield
