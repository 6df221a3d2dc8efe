"""Rewrites, while a module is traced, the calls that PyTorch's exporter can't express or gets wrong."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from lstmext.formats.onnx.recurrent_weights import PROJECTED_LSTM


class Rewriter(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self._sizes: dict[int, tuple[Any, Any]] = {}  # This has the data of each packing of ours, and its sizes.

    def __torch_function__(
        self, function: Callable[..., Any], types: object, arguments: Sequence[Any] = (), options: Any = None
    ) -> Any:
        name = getattr(function, "__name__", "").partition(".")[0]
        if name == "__setitem__" and _is_everything(arguments[1]) and isinstance(arguments[2], torch.Tensor):
            target, _, value = arguments  # The exporter would scatter it, element by element.
            return target.copy_(value[(0,) * (value.ndim - target.ndim)] if value.ndim > target.ndim else value)
        if name == "lstm" and not options:
            is_packed = isinstance(arguments[1], torch.Tensor)
            h, c = arguments[1 + is_packed]
            if int(h.shape[-1]) != int(c.shape[-1]):
                return (self._packed if is_packed else _padded)(*arguments)
        if name == "_pad_packed_sequence" and id(arguments[0]) in self._sizes:
            arguments = (*self._sizes[id(arguments[0])], *arguments[2:])
        return function(*arguments, **(options or {}))

    def _packed(self, data: Any, sizes: Any, state: Any, weights: Any, _bias: bool, layers: int, *settings: Any) -> Any:
        """The exporter drops a padding that directly follows a packing, and so both of these with the user's."""
        data, sizes = self._sizes.get(id(data), (data, sizes))
        x, lengths = torch._VF._pad_packed_sequence(data, sizes, False, 0.0, len(sizes))
        y, h, c = _layers(x, lengths, state, weights, layers, 1 + settings[-1])
        packed = torch._VF._pack_padded_sequence(y, lengths, False)
        self._sizes[id(packed[0])] = packed
        return packed[0], h, c


def _is_everything(index: object) -> bool:
    return all(
        part is ... or (isinstance(part, slice) and part == slice(None))
        for part in (index if isinstance(index, tuple) else [index])
    )


def _padded(
    x: Any,
    state: Any,
    weights: Any,
    _bias: bool,
    layers: int,
    _drop: float,
    _train: bool,
    both: bool,
    batch_first: bool,
) -> Any:
    y, h, c = _layers(x.transpose(0, 1) if batch_first else x, None, state, weights, layers, 1 + both)
    return y.transpose(0, 1) if batch_first else y, h, c


def _layers(x: Any, lengths: Any, state: Sequence[Any], weights: Sequence[Any], layers: int, directions: int) -> Any:
    each, finals = len(weights) // layers, []
    for layer in range(layers):
        h, c = (part[layer * directions : (layer + 1) * directions] for part in state)
        y, *final = _ProjectedLayer.apply(x, lengths, h, c, *weights[layer * each : (layer + 1) * each])
        x = y.transpose(1, 2).flatten(2)
        finals.append(final)
    return x, *map(torch.cat, zip(*finals, strict=True))


class _ProjectedLayer(torch.autograd.Function):  # type: ignore[misc]
    """One layer of an LSTM with proj_size. ONNX has no such operator, so this is exported as one of our own."""

    @staticmethod
    def forward(_context: Any, x: Any, lengths: Any, h: Any, c: Any, *weights: Any) -> Any:
        settings = (len(weights) == 5 * len(h), 1, 0.0, False, len(h) == 2)
        if lengths is None:
            y, h, c = torch.lstm(x, (h, c), weights, *settings, False)
        else:
            data, sizes = torch._VF._pack_padded_sequence(x, lengths, False)
            data, h, c = torch.lstm(data, sizes, (h, c), weights, *settings)
            y = torch._VF._pad_packed_sequence(data, sizes, False, 0.0, len(x))[0]
        return y.unflatten(2, (len(h), -1)).transpose(1, 2), h, c

    @staticmethod
    def symbolic(graph: Any, x: Any, lengths: Any, h: Any, c: Any, *weights: Any) -> Any:
        absent = graph.op("prim::Constant")
        absent.setType(torch._C.OptionalType.ofTensor())
        lengths = absent if lengths is None else lengths
        results = graph.op(PROJECTED_LSTM.replace(".", "::"), x, h, c, absent, lengths, *weights, outputs=3)
        for result, like, rank in zip(results, (x, h, c), (4, 3, 3), strict=True):
            result.setType(like.type().with_sizes([None] * rank))
        return results
