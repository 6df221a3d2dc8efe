"""The model that users load and call."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from lstmext import formats
from lstmext.arrays import Array, State
from lstmext.backends import Engine, choose_backend, make_engine
from lstmext.backends.cpu import Workspace
from lstmext.backends.signature import Shape
from lstmext.errors import InputError, ModelError, located, warn
from lstmext.formats import bundle, caffe2, named
from lstmext.io.files import FilePath
from lstmext.ir.checks import prepare
from lstmext.ir.spec import Spec
from lstmext.runtime.observers import Event, Handle, Observers, observed
from lstmext.runtime.stream import Stream

if TYPE_CHECKING:
    from concurrent.futures import Future


class LSTM:
    """A trained model: immutable, picklable, and safe to call from many threads.

    Make one with `lstmext.load`, `LSTM.from_arrays` or `LSTM.from_flat`.
    """

    __slots__ = (
        "__weakref__", "_backend", "_engine", "_may_warn", "_observers", "_path", "_requested_backend", "_spec",
    )  # fmt: skip
    _backend: str
    _engine: Engine
    _may_warn: bool  # nobody has said what the layout is, and the user has not yet been told
    _observers: Observers
    _path: str | None  # of the file that it came from, which a batch job must not overwrite
    _requested_backend: str
    _spec: Spec

    def __init__(self, *args: object, **options: object) -> None:
        raise TypeError("make an LSTM with lstmext.load, LSTM.from_arrays or LSTM.from_flat")

    @classmethod
    def _from_prepared(cls, spec: Spec, backend: str, path: str | None = None) -> LSTM:
        model = cls.__new__(cls)
        model._spec, model._requested_backend, model._path, model._observers = spec, backend, path, {}
        model._may_warn = spec.batch_first is None
        model._backend = choose_backend(backend, spec.dtype)
        model._engine = make_engine(spec, model._backend)
        return model

    @classmethod
    def from_arrays(
        cls,
        mapping: Mapping[str, Any],
        *,
        select: str | None = None,
        batch_first: bool | None = None,
        backend: str = "auto",
        dtype: DTypeLike | None = None,
    ) -> LSTM:
        """Build a model from named arrays or CPU tensors, such as a PyTorch state dict. Weights are copied."""
        return cls._from_prepared(prepare(named.read(mapping, select), dtype, batch_first), backend)

    @classmethod
    def from_flat(
        cls,
        params: Sequence[Any],
        *,
        num_layers: int = 1,
        has_biases: bool = True,
        bidirectional: bool = False,
        batch_first: bool = False,
        backend: str = "auto",
        dtype: DTypeLike | None = None,
    ) -> LSTM:
        """Build a model from Caffe2's flat list: `w_ih, w_hh[, b_ih, b_hh]` for each layer and direction."""
        spec = caffe2.read(params, num_layers, has_biases, bidirectional)
        return cls._from_prepared(prepare(replace(spec, batch_first=False), dtype, batch_first), backend)

    @property
    def input_size(self) -> int:
        """The features in one step of x; with an embedding, the width of a token's vector."""
        return self._engine.signature.input_size

    @property
    def output_size(self) -> int:
        """The last axis of y."""
        return self._engine.signature.output_size

    @property
    def batch_first(self) -> bool:
        """Whether x and y are (batch, time, ...) rather than (time, batch, ...)."""
        return self._engine.signature.batch_first

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of the arithmetic and of the results."""
        return self._engine.signature.dtype

    @property
    def backend(self) -> str:
        """The back end that was chosen."""
        return self._backend

    def __call__(
        self,
        x: ArrayLike,
        state: Sequence[ArrayLike] | None = None,
        *,
        lengths: ArrayLike | None = None,
        batch_first: bool | None = None,
        out: Array | None = None,
        workspace: Workspace | None = None,
        threads: int | None = None,
    ) -> tuple[Array, State]:
        """Run whole sequences and return `y, (h, c)`, shaped as by torch.nn.LSTM.

        x is (T, B, I), or (B, T, I) when batch-first, or (T, I) for one sequence. `state` is the (h, c) to start
        from, `lengths` gives each row's steps, and `out` receives y.
        """
        if self._observers:
            return self._run(self._engine, x, state, lengths, batch_first, out, workspace, threads, True)
        result = self._engine.run(x, state, lengths, batch_first, out, workspace, threads, True)
        if self._may_warn and batch_first is None and result[1][0].ndim == 3:
            self._warn_of_layout()
        return result

    def final_state(
        self,
        x: ArrayLike,
        state: Sequence[ArrayLike] | None = None,
        *,
        lengths: ArrayLike | None = None,
        batch_first: bool | None = None,
        workspace: Workspace | None = None,
        threads: int | None = None,
    ) -> State:
        """Return `(h, c)` alone; y is never stored."""
        return self._run(self._engine, x, state, lengths, batch_first, None, workspace, threads, False)[1]

    def _run(self, engine: Engine, *arguments: Any) -> tuple[Array, State]:
        """`arguments` are those of `engine.run`, of which the fourth is batch_first."""
        if self._observers:
            result = observed(self._spec, self._observers, engine.run, *arguments)
        else:
            result = engine.run(*arguments)
        if self._may_warn and arguments[3] is None and result[1][0].ndim == 3:
            self._warn_of_layout()
        return result

    def _warn_of_layout(self) -> None:
        """x had a batch axis. Jobs and commands call models too, and speak for themselves."""
        if _called_by_user() and self._may_warn:
            self._may_warn = False
            warn(
                "the model records no layout, so x was read as time-major: (time, batch, ...). "
                "Pass batch_first=True or batch_first=False when loading it, to choose"
            )

    def submit(
        self, x: ArrayLike | Future[tuple[Array, State]], state: Sequence[ArrayLike] | None = None, **options: Any
    ) -> Future[tuple[Array, State]]:
        """Make the call in the background. x may be another call's future, whose y is then used.

        Errors arrive through the future. Leave the arrays unchanged until it is done.
        """
        from lstmext.runtime import background  # concurrent.futures is slow to import

        has_batch_axis = getattr(x, "ndim", None) == 2 + len(self._engine.signature.features)
        if self._may_warn and has_batch_axis and options.get("batch_first") is None:
            self._warn_of_layout()  # from here, the warning can name the caller's line
        return background.submit(partial(self, state=state, **options), x)

    def add_observer(self, fn: Callable[[Event], object]) -> Handle:
        """After each call, `fn(event)` gets each stage's `name`, `seconds` and `flops`. Returns a handle."""
        if not callable(fn):
            raise InputError(f"an observer must be a function of one event, not {fn!r}")
        handle = Handle(self._observers)
        self._observers[handle] = fn
        return handle

    def output_shapes(self, x_shape: Sequence[int], *, batch_first: bool | None = None) -> tuple[Shape, Shape, Shape]:
        """Return the shapes of y, h and c for an x of this shape, without running."""
        signature = self._engine.signature
        return signature.output_shapes(x_shape, signature.is_batch_first(batch_first))

    def stream(self, batch: int = 1, state: Sequence[ArrayLike] | None = None, *, threads: int | None = None) -> Stream:
        """Return a `Stream`, which takes a step or a chunk at a time and carries the state between them."""
        if not self._spec.forward:
            raise ModelError("this model reads time backwards, so it can't stream; call it on whole sequences")
        return Stream._open(self, self._engine, batch, state, threads)

    def save(self, path: FilePath) -> None:
        """Write a bundle: a plain .npz that `load` opens on any machine."""
        bundle.write(self._spec, Path(path))

    def __reduce__(self) -> tuple[Callable[..., LSTM], tuple[object, ...]]:
        return _unpickle, (bundle.to_arrays(self._spec), self._requested_backend)

    def __repr__(self) -> str:
        names = ("input_size", "output_size", "batch_first", "dtype", "backend")
        return f"<lstmext.LSTM {' '.join(f'{name}={getattr(self, name)}' for name in names)}>"


def _called_by_user() -> bool:
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__") in (__name__, Stream.__module__, "lstmext.runtime.background"):
        frame = frame.f_back
    return not (frame and frame.f_globals.get("__name__", "").startswith("lstmext."))


def check_model(model: object) -> None:
    if not isinstance(model, LSTM):
        raise InputError(f"model must be an lstmext.LSTM, from lstmext.load, not a {type(model).__name__}")


def _unpickle(arrays: dict[str, Array], backend: str) -> LSTM:
    return LSTM.from_arrays(arrays, backend=backend)


_unpickle.__module__ = "lstmext.model"


def load(
    path: FilePath,
    *,
    select: str | None = None,
    batch_first: bool | None = None,
    backend: str = "auto",
    dtype: DTypeLike | None = None,
) -> LSTM:
    """Load a model from any supported file.

    `select` names the parts of the file to chain, separated by commas. `batch_first=None` takes the layout that
    the file records, else time-major. `dtype` overrides the arithmetic, which is float64 for float64 weights and
    float32 for all others.
    """
    return LSTM._from_prepared(read_spec(path, select, dtype, batch_first), backend, os.path.abspath(path))


def validate(
    path_or_mapping: FilePath | Mapping[str, Any], *, select: str | None = None, backend: str = "auto"
) -> None:
    """Raise what loading would raise, without packing anything."""
    if isinstance(path_or_mapping, Mapping):
        spec = prepare(named.read(path_or_mapping, select))
    else:
        spec = read_spec(path_or_mapping, select)
    choose_backend(backend, spec.dtype)


def read_spec(
    path: FilePath, select: str | None, dtype: DTypeLike | None = None, batch_first: bool | None = None
) -> Spec:
    with located(path):
        return prepare(formats.read(path, select), dtype, batch_first)
