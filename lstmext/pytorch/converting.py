"""`lstmext.from_torch`: exports a module to ONNX, reads that, and checks the result against the module."""

from __future__ import annotations

import tempfile
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from lstmext.errors import InputError, ModelError, located, warn
from lstmext.formats import named
from lstmext.formats.onnx.layer import NO_PROJECTION
from lstmext.io.extras import require
from lstmext.ir.checks import prepare
from lstmext.ir.spec import Spec
from lstmext.pytorch.accelerating import check_module
from lstmext.pytorch.calling import keeps_state, outputs_of, restoring, tensors_in
from lstmext.pytorch.checking import disagreement
from lstmext.runtime.model import LSTM, model_of
from lstmext.runtime.precisions import Request

_WAY_OUT = "lstmext.accelerate(module) speeds up its recurrent layers alone"


def from_torch(
    module: Any,
    example: Any,
    *,
    batch_first: bool | None = None,
    backend: str = "auto",
    precision: Request | None = None,
    dtype: DTypeLike | None = None,
) -> LSTM:
    """Make a model of a whole `nn.Module`, as it runs after `eval()`. Weights are copied.

    `example` is what its `forward` takes: a tensor, or a tuple of arguments. The model must give what the module
    gives on it, or ModelError is raised. The options are those of `load`.
    """
    check_module(module)
    arguments = tuple(_as_tensor(one, module) for one in (example if isinstance(example, tuple) else (example,)))
    with _evaluating(module), located(type(module).__name__):
        try:
            outputs = outputs_of(module, arguments)
        except Exception as cause:
            raise InputError(f"the module fails on the example ({type(cause).__name__}: {cause})") from cause
        spec = _spec_of(module, arguments, len(outputs))
        if problem := disagreement(model_of(prepare(spec), "auto"), module, arguments):
            raise ModelError(f"{problem}; {_WAY_OUT}")
        if keeps_state(module, arguments):
            warn("the module keeps a state between calls. Each call of the model starts from the one that it has now")
    return model_of(prepare(spec, dtype, batch_first), backend, precision)


def _as_tensor(value: Any, module: Any) -> Any:
    import torch

    if not isinstance(value, np.ndarray):
        return value
    tensor, like = torch.tensor(value), next(module.parameters(), torch.empty(0))
    return tensor.to(like) if tensor.is_floating_point() else tensor.to(like.device)


@contextmanager
def _evaluating(module: Any) -> Iterator[None]:
    import torch

    modes = [(part, part.training) for part in module.modules()]
    try:
        module.eval()
        with torch.no_grad():
            yield
    finally:
        for part, training in modes:
            part.training = training


def _spec_of(module: Any, arguments: tuple[Any, ...], outputs: int) -> Spec:
    """Its inputs are x0, x1... and its outputs y0, y1..., by their places among the module's tensors."""
    import torch

    if isinstance(module, torch.nn.LSTM) and module.proj_size:  # ONNX has no projection
        return replace(named.read(module.state_dict(), None), batch_first=module.batch_first)
    require("from_torch", "onnx", "onnx")
    from lstmext.formats.graph import reading
    from lstmext.formats.onnx.file import graph_of

    names = {"input_names": _names("x", len(tensors_in(arguments))), "output_names": _names("y", outputs)}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "module.onnx")
        with warnings.catch_warnings(), _explicit_packed_states(module), restoring(module):
            warnings.simplefilter("ignore", DeprecationWarning)
            warnings.filterwarnings("ignore", module="torch|lstmext")  # of batch sizes and such, which we lift
            try:
                # The exporter that traces takes a tenth of the time, keeps packed sequences, and needs onnx alone.
                torch.onnx.export(module, arguments, path, dynamo=False, **names)
            except Exception as cause:
                raise ModelError(f"{_export_problem(module, cause)}; {_WAY_OUT}") from cause
        try:
            return reading.read(replace(graph_of(path), keeps_outputs=True), None, {})
        except ModelError as error:
            raise ModelError(f"{getattr(error, 'reason', error)}; {_WAY_OUT}") from error


@contextmanager
def _explicit_packed_states(module: Any) -> Iterator[None]:
    """The exporter fails on a lone packed layer that makes its own zero state, if only its last state is used."""
    import torch

    def with_zeros(rnn: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        x, state, *_ = (*arguments, options.get("hx"), None)
        if rnn.num_layers > 1 or state is not None or not isinstance(x, torch.nn.utils.rnn.PackedSequence):
            return None
        shape = (1 + rnn.bidirectional, int(x.batch_sizes[0]), rnn.hidden_size)
        zeros = torch.zeros(shape, dtype=x.data.dtype, device=x.data.device)
        return (x, (zeros, zeros) if rnn.mode == "LSTM" else zeros), {}

    with ExitStack() as hooks:
        for part in module.modules():
            if isinstance(part, torch.nn.RNNBase):
                hooks.enter_context(part.register_forward_pre_hook(with_zeros, with_kwargs=True))
        yield


def _export_problem(module: Any, cause: Exception) -> str:
    if any(getattr(part, "proj_size", 0) for part in module.modules()):
        return NO_PROJECTION
    reason = str(cause).partition("\n")[0].partition("[Caused by")[0].strip()  # the rest is a listing of the graph
    return f"PyTorch can't export it ({reason})"


def _names(letter: str, count: int) -> list[str]:
    return [f"{letter}{place}" for place in range(count)]
