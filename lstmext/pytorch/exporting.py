"""Exports a module to ONNX, and reads that as any other file is read."""

from __future__ import annotations

import tempfile
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from lstmext.errors import ModelError
from lstmext.io.extras import require
from lstmext.ir.spec import Spec
from lstmext.pytorch.calling import Flattened, is_script, outputs_of, restoring, tensors_in, traced_len
from lstmext.pytorch.rewriting import Rewriter


class NotExported(ModelError):
    """PyTorch's exporter failed."""


def spec_of(module: Any, arguments: tuple[Any, ...], free_axes: Mapping[int, int] = {}) -> Spec:
    """Export and read a module. Inputs are named x0, x1... and outputs y0, y1..., by their places among its tensors.

    `free_axes` has, for the tensors at some places, an axis whose size is left open.
    """
    require("from_torch", "onnx", "onnx")
    from lstmext.formats.graph import importer
    from lstmext.formats.onnx.file import graph_of, model_in

    ports = {
        "input_names": _names("x", len(tensors_in(arguments))),
        "output_names": _names("y", len(outputs_of(module, arguments))),
        "dynamic_axes": {f"x{at}": {axis: f"steps{at}"} for at, axis in free_axes.items()},
    }
    silenced = mock.patch.object(torch._C, "_jit_onnx_log")  # a failure prints the whole graph, whatever `verbose` is
    free_len = traced_len(module) if free_axes else nullcontext()
    unfused = mock.patch.object(torch.backends.mha, "get_fastpath_enabled", lambda: False)  # ONNX has no such attention
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "module.onnx")
        with warnings.catch_warnings(), _explicit_packed_states(module), restoring(module), silenced, free_len, unfused:
            warnings.simplefilter("ignore", DeprecationWarning)
            warnings.simplefilter("ignore", torch.jit.TracerWarning)  # `watching` finds those that matter
            warnings.filterwarnings("ignore", module="torch|lstmext")  # they warn of limits that we lift
            try:
                # The exporter that traces takes a tenth of the time, keeps packed sequences, and needs onnx alone.
                torch.onnx.export(*_traceable(module, arguments), path, dynamo=False, **ports)
            except Exception as cause:
                raise NotExported(_export_problem(cause)) from cause
        try:
            return importer.read(graph_of(model_in(path), path), None, {})
        except ModelError as error:
            raise ModelError(getattr(error, "reason", error)) from error


def _traceable(module: Any, arguments: tuple[Any, ...]) -> tuple[Any, tuple[Any, ...]]:
    if is_script(module):
        return module, arguments
    return Flattened(module, arguments, lambda _: Rewriter()), tuple(tensors_in(arguments))


@contextmanager
def _explicit_packed_states(module: Any) -> Iterator[None]:
    """Pass zeros to a lone packed layer, since the exporter fails on its own zero state if only h or c is used."""

    def with_zeros(rnn: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        x, state, *_ = (*arguments, options.get("hx"), None)
        is_packed = isinstance(x, torch.nn.utils.rnn.PackedSequence)
        if (rnn.num_layers > 1 and not rnn.proj_size) or state is not None or not is_packed:
            return None
        sizes = (rnn.num_layers * (1 + rnn.bidirectional), int(x.batch_sizes[0]))
        h, c = (
            torch.zeros((*sizes, width), dtype=x.data.dtype, device=x.data.device)
            for width in (rnn.proj_size or rnn.hidden_size, rnn.hidden_size)
        )
        return (x, (h, c) if rnn.mode == "LSTM" else h), {}

    with ExitStack() as hooks:
        for part in module.modules():
            if isinstance(part, torch.nn.RNNBase):
                hooks.enter_context(part.register_forward_pre_hook(with_zeros, with_kwargs=True))
        yield


def _export_problem(cause: Exception) -> str:
    reason = str(cause).partition("\n")[0].partition("[Caused by")[0].strip()  # the rest is a listing of the graph
    return f"PyTorch can't export it ({reason})"


def _names(letter: str, count: int) -> list[str]:
    return [f"{letter}{place}" for place in range(count)]
