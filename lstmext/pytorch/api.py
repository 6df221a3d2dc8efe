"""`accelerate` and `from_torch`. They check that PyTorch is installed before they import the rest of this folder."""

from __future__ import annotations

from typing import Any, TypeVar

from numpy.typing import DTypeLike

from lstmext.errors import InputError, listed, warn
from lstmext.io.extras import require
from lstmext.ir.checks import prepare
from lstmext.runtime.model import LSTM, model_of
from lstmext.runtime.precisions import Request, check_request

Module = TypeVar("Module")


def accelerate(module: Module, *, precision: Request | None = None) -> Module:
    """Make each `nn.LSTM` and `nn.GRU` in a PyTorch module run on lstmext, in place, and return the module.

    That takes effect on the CPU, after `eval()` and under `torch.no_grad()`. Otherwise the originals run.
    """
    check_request(precision)
    parts: dict[str, Any] = dict(_check_module(module).named_modules())
    from torch import nn

    from lstmext.pytorch.swapped import AcceleratedGRU, AcceleratedLSTM

    classes = {nn.LSTM: AcceleratedLSTM, nn.GRU: AcceleratedGRU}
    classes |= {ours: ours for ours in classes.values()}
    # Only the class changes, so parameters, hooks and every reference to the part stay as they are.
    for part in (swappable := [part for part in parts.values() if type(part) in classes]):
        part.__class__, part._lstmext_precision, part._lstmext_packed = classes[type(part)], precision, None
    if left := [name for name, part in parts.items() if isinstance(part, nn.LSTM | nn.GRU) and part not in swappable]:
        warn(f"{listed(name or 'the module' for name in left)} stays as it is, because a subclass may compute anything")
    elif not swappable:
        warn(f"the {type(module).__name__} holds no nn.LSTM or nn.GRU, so nothing was accelerated")
    return module


def from_torch(
    module: Any,
    example: Any,
    *,
    batch_first: bool | None = None,
    backend: str = "auto",
    precision: Request | None = None,
    dtype: DTypeLike | None = None,
) -> LSTM:
    """Make a model of a whole `nn.Module`, as it runs after `eval()`. It may be compiled or exported.

    `example` is what its `forward` takes: a tensor, or a tuple of arguments. The model must give what the module
    gives on it, or ModelError is raised. The options are those of `load`.
    """
    is_program = type(module).__name__ == "ExportedProgram"
    module = _check_module(module.module() if is_program else getattr(module, "_orig_mod", module))
    from lstmext.pytorch.converting import convert

    return model_of(prepare(convert(module, example), dtype, batch_first), backend, precision)


def _check_module(module: object) -> Any:
    require("a PyTorch module", "torch", "torch")
    from torch import nn

    if not isinstance(module, nn.Module):
        advice = "; LSTM.from_arrays takes a state dict" * isinstance(module, dict)
        raise InputError(f"module must be a torch.nn.Module, not a {type(module).__name__}{advice}")
    return module
