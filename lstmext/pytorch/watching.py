"""Finds what a `forward` takes out of its tensors and into Python, where an export can't follow it.

While PyTorch traces, a size is a tensor too, and arithmetic on it is recorded. `if`, `len`, `int` and the like turn a
tensor into a plain value, and the export keeps only what that value was for the example.
"""

from __future__ import annotations

import inspect
import traceback
import warnings
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from lstmext.pytorch.calling import restoring, tensors_in, with_tensors

_SIZES = ("size", "shape", "numel")
_TO_PYTHON = ("__bool__", "__float__", "__index__", "__int__", "__len__", "item", "numpy", "__array__", "tolist")
_TRUTHS = ("allclose", "equal", "is_nonzero")
_DISPATCHERS = (__name__, "torch.overrides", "torch._tensor")  # whose frames lie between a caller and the watcher


class Place(NamedTuple):
    """An instruction in the user's code."""

    code: CodeType
    offset: int
    line: int

    def __str__(self) -> str:
        return f"line {self.line} of {self.code.co_filename}"


class Escape(NamedTuple):
    """What the values that became plain at one place came from."""

    is_truth: bool
    from_data: bool
    sizes: frozenset[int]


class Watch(NamedTuple):
    escapes: dict[Place, Escape]
    operations: int


def watch(module: Any, arguments: tuple[Any, ...], data: Sequence[int], flipped: Place | None = None) -> Watch:
    """`data` are the places of x among the arguments' tensors. The first test at `flipped` goes the other way."""
    watcher = _Watcher(flipped)

    class Watched(torch.nn.Module):  # type: ignore[misc]
        def forward(self, *tensors: Any) -> Any:
            watcher.data = {id(tensors[at]): tensors[at] for at in data}
            with watcher:
                return tuple(tensors_in(self.inner(*with_tensors(arguments, iter(tensors)))))

    watched = Watched()
    watched.inner = module
    with restoring(module), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.jit._get_trace_graph(watched, tuple(tensors_in(arguments)), strict=False)
    return Watch(watcher.escapes, watcher.operations)


def is_guard(module: Any, arguments: tuple[Any, ...], place: Place) -> bool:
    """Whether the other branch of a truth only raises, as that of an assert does."""
    try:
        watch(module, arguments, (), flipped=place)
    except Exception as error:
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        return frame.f_code is place.code
    return False


class _Watcher(TorchFunctionMode):  # type: ignore[misc]
    """Tensors are known by their ids, and are kept so that no id comes twice."""

    def __init__(self, flipped: Place | None) -> None:
        super().__init__()
        self.data: dict[int, Any] = {}
        self.escapes: dict[Place, Escape] = {}
        self.operations, self._flipped = 0, flipped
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
            self._note(Escape(False, False, frozenset([int(result)])))
        elif name in (*_TO_PYTHON, *_TRUTHS):
            place = self._note(Escape(name == "__bool__" or name in _TRUTHS, from_data, sizes))
            if place and place == self._flipped and self._turned is None:
                self._turned = arguments[0]
            return not result if arguments[0] is self._turned and isinstance(result, bool) else result
        elif from_data:
            self.data |= {id(tensor): tensor for tensor in tensors_in(result)}
        elif sizes:
            self._sizes |= {id(tensor): (tensor, sizes) for tensor in tensors_in(result)}
        return result

    def _note(self, escape: Escape) -> Place | None:
        """PyTorch's own layers only check their arguments."""
        frame = inspect.currentframe()
        while frame and frame.f_globals.get("__name__") in _DISPATCHERS:
            frame = frame.f_back
        if frame is None or frame.f_globals.get("__name__", "").partition(".")[0] in ("torch", "lstmext"):
            return None
        place = Place(frame.f_code, frame.f_lasti, frame.f_lineno)
        earlier = self.escapes.get(place, escape)
        self.escapes[place] = Escape(
            escape.is_truth, escape.from_data or earlier.from_data, escape.sizes | earlier.sizes
        )
        return place
