"""The classes that `accelerate` gives to PyTorch's recurrent modules. Pickles of such modules name them."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np
import torch
from torch import fx, nn
from torch.autograd import forward_ad
from torch.nn.utils.rnn import PackedSequence

from lstmext.errors import InputError, ModelError
from lstmext.runtime import ragged
from lstmext.runtime.model import LSTM
from lstmext.runtime.precisions import Request

_PLAIN = (torch.Tensor, nn.Parameter)
_PADDED_VALUES = 1 << 21  # x and y of one padded batch from a PackedSequence hold this many together


class _Packed:
    """A model, and a copy of its weights to compare with. A write through `.data` or NumPy leaves no other trace."""

    def __init__(self, weights: dict[str, Any], precision: Request | None) -> None:
        self.places = [weight.data_ptr() for weight in weights.values()]
        self.views = [weight.detach().numpy() for weight in weights.values()]
        self.contents = [view.tobytes() for view in self.views]
        quantised = precision if self.views[0].dtype == np.float32 else None
        try:
            self.model: LSTM | None = LSTM.from_arrays(weights, batch_first=False, precision=quantised)
        except ModelError:  # the weights may hold a NaN, for example, which is PyTorch's to deal with
            self.model = None

    def is_of(self, weights: list[Any]) -> bool:
        # Of the ways to compare two buffers in Python, startswith is the one that is a plain memcmp.
        same_places = self.places == [weight.data_ptr() for weight in weights]
        return same_places and all(map(bytes.startswith, self.contents, self.views))


def _is_plain_inference() -> bool:
    """Return whether nothing, such as a tracer or autocast, needs to see PyTorch's own operators run."""
    return not (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or torch.is_autocast_enabled("cpu")
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    )


def _can_take(tensors: list[Any]) -> bool:
    dtype, records = getattr(tensors[0], "dtype", None), torch.is_grad_enabled()
    for tensor in tensors:
        if (
            type(tensor) not in _PLAIN
            or not tensor.is_cpu
            or tensor.dtype != dtype
            or (records and tensor.requires_grad)
        ):
            return False
    return dtype in (torch.float32, torch.float64) and tensors[0].numel() > 0


def _accelerated(module: Any, given: Any, hx: Any) -> tuple[Any, Any] | None:
    """Return what the original layer would, or None if the original has to run, if only to raise its own error."""
    if module.training or not _is_plain_inference():
        return None
    is_packed, is_lstm = isinstance(given, PackedSequence), module.mode == "LSTM"
    if is_lstm and not (hx is None or (isinstance(hx, tuple | list) and len(hx) == 2)):
        return None
    x, state = given.data if is_packed else given, [] if hx is None else list(hx) if is_lstm else [hx]
    weights = [getattr(module, name) for name in module._flat_weights_names]
    if not _can_take([x, *state, *weights]) or not all(weight.is_contiguous() for weight in weights):
        return None
    packed = module._lstmext_packed
    if packed is None or not packed.is_of(weights):
        named = dict(zip(module._flat_weights_names, weights, strict=True))
        packed = module.__dict__["_lstmext_packed"] = _Packed(named, module._lstmext_precision)
    if packed.model is None:
        return None

    arrays = [part.numpy(force=True) for part in state]
    start = [*arrays, np.zeros_like(arrays[0])][:2] if arrays else None  # a GRU has zeros in c
    try:
        if is_packed:
            y, (h, c) = _of_packed(packed.model, given, start)
        else:
            y, (h, c) = _of_tensor(packed.model, x, start, module.batch_first)
    except InputError:
        return None
    return y, (torch.from_numpy(h), torch.from_numpy(c)) if is_lstm else torch.from_numpy(h)


def _of_tensor(model: LSTM, x: Any, state: Any, batch_first: bool) -> tuple[Any, Any]:
    """y lies time-major in memory, as PyTorch's does, so that the same views can be taken of it."""
    array, swaps = x.numpy(force=True), batch_first and x.ndim == 3
    y, final = model(array.swapaxes(0, 1) if swaps else array, state, threads=torch.get_num_threads())
    return torch.from_numpy(y.swapaxes(0, 1) if swaps else y), final


def _of_packed(model: LSTM, given: Any, state: Any) -> tuple[Any, Any]:
    """Run a PackedSequence. Its data has the longest row first at each step, but the state keeps the caller's order."""
    data, sizes = given.data.numpy(force=True), given.batch_sizes.numpy()
    if data.ndim != 2 or len(data) != sizes.sum() or (np.diff(sizes) > 0).any():
        raise InputError("the packed data does not fit its batch sizes")
    rows = np.arange(sizes[0]) if given.sorted_indices is None else given.sorted_indices.numpy()
    starts, lengths = np.cumsum(sizes) - sizes, np.searchsorted(-sizes, -np.arange(sizes[0]))
    _, *shapes = model.output_shapes((0, len(rows), data.shape[1]))
    if state and [part.shape for part in state] != shapes:
        raise InputError("the state does not fit the packed data")
    y, final = np.empty((len(data), model.output_size), data.dtype), [np.empty(shape, data.dtype) for shape in shapes]
    for group in map(np.array, ragged.groups(lengths.tolist(), _PADDED_VALUES // (data.shape[1] + y.shape[1]))):
        places = starts[: lengths[group[0]], None] + group
        is_real = np.arange(len(places))[:, None] < lengths[group]
        start = state and [part[:, rows[group]] for part in state]
        x = data[np.where(is_real, places, 0)]
        padded, ended = model(x, start, lengths=lengths[group], threads=torch.get_num_threads())
        y[places[is_real]] = padded[is_real]
        final[0][:, rows[group]], final[1][:, rows[group]] = ended
    return given._replace(data=torch.from_numpy(y)), final


class _Swapped:
    _lstmext_packed: _Packed | None = None
    _lstmext_precision: Request | None = None

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        """torch.fx knows PyTorch's own layers by their module's name, so it must be told that this is one."""
        given = arguments[0] if arguments else options.get("input")
        if isinstance(given, fx.Proxy):
            return given.tracer.create_proxy("call_module", given.tracer.path_of_module(self), arguments, options)
        return super().__call__(*arguments, **options)  # type: ignore[misc]

    def forward(self, input: Any, hx: Any = None) -> Any:
        return _accelerated(self, input, hx) or super().forward(input, hx)  # type: ignore[misc]

    def __getstate__(self) -> dict[str, Any]:
        state: Any = super().__getstate__()
        return {name: value for name, value in state.items() if name != "_lstmext_packed"}

    def __prepare_scriptable__(self) -> Any:
        """TorchScript gets the original, with the same parameters."""
        original = copy.copy(self)
        original.__class__ = type(self).__bases__[-1]
        return original


class AcceleratedLSTM(_Swapped, nn.LSTM):  # type: ignore[misc]
    pass


class AcceleratedGRU(_Swapped, nn.GRU):  # type: ignore[misc]
    pass
