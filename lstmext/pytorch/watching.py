"""Finds what a `forward` takes out of its tensors and into Python, where an export can't follow it.

While PyTorch traces, a size is a tensor too, and arithmetic on it is recorded. `if`, `range`, `int` and the like turn a
tensor into a plain value, and the export keeps only what that value was for the example.
"""

from __future__ import annotations

import inspect
import io
import traceback
import warnings
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from lstmext.errors import ModelError
from lstmext.pytorch.calling import Flattened, restoring, tensors_in, traced_len

_SIZES = ("size", "shape", "numel")
TRUTH, INDEX = "__bool__", "__index__"
_TO_PYTHON = (INDEX, "__float__", "__int__", "item", "numpy", "__array__", "tolist")
_TRUTHS = (TRUTH, "allclose", "equal", "is_nonzero")
_DISPATCHERS = (__name__, "torch.overrides", "torch._tensor")  # their frames lie between a caller and the watcher


class NotTraced(ModelError):
    """The user's module, or PyTorch's tracer, raised the error that is this one's cause."""


class Place(NamedTuple):
    """An instruction in the user's code."""

    code: CodeType
    offset: int
    line: int

    def __str__(self) -> str:
        return f"line {self.line} of {self.code.co_filename}"


class Alteration(NamedTuple):
    """A change to make at one place: its first truth is inverted, and other values become their type's extreme."""

    place: Place
    extreme: str


class Escape(NamedTuple):
    """The origin of the tensors that became plain Python values at one place."""

    way: str  # TRUTH, INDEX, or the name of the method
    from_data: bool
    sizes: frozenset[int]


class Watch(NamedTuple):
    escapes: dict[Place, Escape]
    operations: int = 0
    pool_sizes: frozenset[int] = frozenset()  # the sizes of tensors that a pool took for its window
    graph: str = ""
    outputs: Sequence[Any] = ()

    def gives_the_same(self, other: Watch) -> bool:
        return len(self.outputs) == len(other.outputs) and all(
            a.numel() == b.numel() and torch.allclose(a.flatten(), b.flatten(), atol=1e-6)
            for a, b in zip(self.outputs, other.outputs, strict=True)
        )


def watch(module: Any, arguments: tuple[Any, ...], data: Sequence[int], altered: Alteration | None = None) -> Watch:
    """Trace one call, and note what it takes into Python. `data` gives the places of x among the arguments' tensors."""
    watcher = _Watcher(altered)

    def watching(tensors: Sequence[Any]) -> _Watcher:
        watcher.data = {id(tensors[at]): tensors[at] for at in data}
        return watcher

    with restoring(module), traced_len(module), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            watched = Flattened(module, arguments, watching)
            graph, outputs = torch.jit._get_trace_graph(watched, tuple(tensors_in(arguments)), strict=False)
        except Exception as cause:
            raise NotTraced(f"PyTorch can't trace it ({type(cause).__name__}: {cause})") from cause
        outputs = [tensor.clone() for tensor in tensors_in(outputs)]
    text = torch._C._jit_pass_canonicalize(graph, False).str(False)
    return Watch(watcher.escapes, watcher.operations, watcher.pool_sizes, text, outputs)


def is_harmless(module: Any, arguments: tuple[Any, ...], seen: Watch, place: Place, same_graph: bool = True) -> bool:
    """Return whether another value at this place changes nothing, or only makes the user's code raise."""
    is_truth = seen.escapes[place].way == TRUTH
    for extreme in ("max",) if is_truth else ("max", "min"):
        try:
            with redirect_stdout(io.StringIO()):  # the other branch may well print an alarm
                other = watch(module, arguments, (), Alteration(place, extreme))
        except NotTraced as error:
            assert error.__cause__
            frames = [frame for frame, _ in traceback.walk_tb(error.__cause__.__traceback__)]
            if not (_is_users(frames[-1]) and any(frame.f_code is place.code for frame in frames)):
                return not same_graph
        else:
            if not seen.gives_the_same(other) or (same_graph and other.graph != seen.graph):
                return False
    return True


def _is_users(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").partition(".")[0] not in ("torch", "lstmext")


def _extreme_like(tensor: Any, extreme: str) -> Any:
    if tensor.dtype == torch.bool:
        return torch.full_like(tensor, extreme == "max")
    bounds = (torch.finfo if tensor.is_floating_point() else torch.iinfo)(tensor.dtype)
    return torch.full_like(tensor, getattr(bounds, extreme))


class _Watcher(TorchFunctionMode):  # type: ignore[misc]
    """A hook on every tensor operation. It knows tensors by their ids, and keeps them so that no id is reused."""

    def __init__(self, altered: Alteration | None) -> None:
        super().__init__()
        self.data: dict[int, Any] = {}
        self.escapes: dict[Place, Escape] = {}
        self.operations, self._altered = 0, altered
        self.pool_sizes = frozenset[int]()
        self._turned: Any = None  # the tensor whose truth is turned round
        self._sizes: dict[int, tuple[Any, frozenset[int]]] = {}

    def __torch_function__(
        self, function: Callable[..., Any], types: object, arguments: Sequence[Any] = (), options: Any = None
    ) -> Any:
        result = function(*arguments, **(options or {}))
        name = getattr(function, "__name__", "")
        name = getattr(function, "__self__").__name__ if name == "__get__" else name  # noqa: B009
        operands = [id(tensor) for tensor in tensors_in((arguments, options))]
        from_data = any(operand in self.data for operand in operands)
        sizes = frozenset[int]().union(*(self._sizes[operand][1] for operand in operands if operand in self._sizes))
        self.operations += len(tensors_in(result))
        if name in _SIZES:
            self._sizes |= {id(size): (size, frozenset([int(size)])) for size in tensors_in(result)}
        elif name == "__len__":
            self._note(Escape(name, False, frozenset([int(result)])))
        elif name in (*_TO_PYTHON, *_TRUTHS):
            place = self._note(Escape(TRUTH if name in _TRUTHS else name, from_data, sizes))
            is_altered = self._altered is not None and place == self._altered.place
            if name not in _TRUTHS:
                if self._altered and is_altered:
                    return function(_extreme_like(arguments[0], self._altered.extreme), *arguments[1:])
                return result
            if is_altered and self._turned is None:
                self._turned = arguments[0]
            return not result if arguments[0] is self._turned else result
        elif from_data:
            self.pool_sizes |= sizes if "pool" in name else set()
            self.data |= {id(tensor): tensor for tensor in tensors_in(result)}
        elif sizes:
            self._sizes |= {id(tensor): (tensor, sizes) for tensor in tensors_in(result)}
        return result

    def _note(self, escape: Escape) -> Place | None:
        """Record an escape and return its place. PyTorch's own layers are ignored, since they only check sizes."""
        frame = inspect.currentframe()
        while frame and frame.f_globals.get("__name__") in _DISPATCHERS:
            frame = frame.f_back
        if frame is None or not _is_users(frame):
            return None
        place = Place(frame.f_code, frame.f_lasti, frame.f_lineno)
        earlier = self.escapes.get(place, escape)
        self.escapes[place] = Escape(escape.way, escape.from_data or earlier.from_data, escape.sizes | earlier.sizes)
        return place
