"""The model that users load and call. A format is imported where it is used, so that a short run loads only its own."""

from __future__ import annotations

import copyreg
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypedDict, overload

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from lstmext import formats
from lstmext.arrays import Array
from lstmext.backends import choose_backend
from lstmext.backends.cpu import Workspace
from lstmext.backends.layouts import ArrayShape
from lstmext.errors import InputError, located, printable
from lstmext.io.files import FilePath
from lstmext.io.sources import Given, Source, source_of_model
from lstmext.ir.checks import prepare
from lstmext.ir.program import Port
from lstmext.ir.spec import Spec
from lstmext.model import _unpickle, _unpickle_workspace
from lstmext.options import NO_OPTIONS, Options, options_of
from lstmext.runtime.core import Core
from lstmext.runtime.observers import Event, Handle
from lstmext.runtime.precisions import Request, choose_precision
from lstmext.runtime.stream import Stream, open_stream
from lstmext.state import State

if TYPE_CHECKING:
    from concurrent.futures import Future

    from typing_extensions import Unpack

Inputs = ArrayLike | Sequence[ArrayLike] | Mapping[str, ArrayLike]
Lengths = ArrayLike | Sequence[ArrayLike | None] | Mapping[str, ArrayLike | None] | None


class Frame(Protocol):
    """A table of pandas, Polars or Arrow."""

    @property
    def columns(self) -> object: ...


class PredictOptions(TypedDict, total=False):
    window: int | None
    hop: int | None
    columns: str | Sequence[Any] | None
    state: Sequence[ArrayLike] | None
    lengths: Lengths
    batch_first: bool | None
    out: Array | Sequence[Array] | None
    workspace: Workspace | None
    threads: int | None


copyreg.pickle(Workspace, lambda workspace: (_unpickle_workspace, ()))  # its own __reduce__ would name the back end


class LSTM:
    """A trained model: immutable, picklable, and safe to call from many threads.

    Make one with `lstmext.load`, `LSTM.from_arrays` or `LSTM.from_flat`.
    """

    __slots__ = ("__weakref__", "_core")
    _core: Core

    def __init__(self, *args: object, **options: object) -> None:
        raise TypeError("make an LSTM with lstmext.load, LSTM.from_arrays or LSTM.from_flat")

    @classmethod
    def from_arrays(
        cls,
        mapping: Mapping[str, Any],
        *,
        select: str | None = None,
        batch_first: bool | None = None,
        backend: str = "auto",
        precision: Request | None = None,
        dtype: DTypeLike | None = None,
    ) -> LSTM:
        """Build a model from named arrays or CPU tensors, such as a PyTorch state dict. Weights are copied."""
        from lstmext.formats import state_dict

        return model_of(prepare(state_dict.read(mapping, select), dtype, batch_first), backend, precision, kind=cls)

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
        precision: Request | None = None,
        dtype: DTypeLike | None = None,
    ) -> LSTM:
        """Build a model from Caffe2's flat list: `w_ih, w_hh[, b_ih, b_hh]` for each layer and direction."""
        from lstmext.formats.state_dict import caffe2

        spec = caffe2.read(params, num_layers, has_biases, bidirectional)
        return model_of(prepare(replace(spec, batch_first=False), dtype, batch_first), backend, precision, kind=cls)

    @property
    def inputs(self) -> tuple[Port, ...]:
        """Give each input's `name`, `kind`, `width`, and `steps`: the length that the file was built for, or None."""
        return tuple(one.port for one in self._core.program.inputs)

    @property
    def outputs(self) -> tuple[Port, ...]:
        """Describe each output, as `inputs` does each input."""
        return tuple(one.port for one in self._core.program.outputs)

    @property
    def input_size(self) -> int:
        """Count the features in a step of x, or of its first sequence. With an embedding, count a token's vector."""
        return self._core.program.input_size

    @property
    def output_size(self) -> int:
        """Give the size of the last axis of y, or of its first output."""
        return self._core.program.outputs[0].port.width

    @property
    def batch_first(self) -> bool:
        """Say whether x and y are (batch, time, ...) rather than (time, batch, ...)."""
        return self._core.signature.batch_first

    @property
    def dtype(self) -> np.dtype[Any]:
        """Give the type of the arithmetic and of the results."""
        return self._core.signature.dtype

    @property
    def sample_rate(self) -> float | None:
        """Give the rate, in Hz, that the model was made for, if its file records that or its format implies it."""
        return self._core.spec.rate

    @property
    def options(self) -> dict[str, Any]:
        """Give the options for tables and sounds that the model keeps; see `with_options`."""
        return self._core.spec.options.given

    @property
    def backend(self) -> str:
        """Name the back end that was chosen."""
        return self._core.backend

    @property
    def precision(self) -> Request | None:
        """Give the precision that was asked for, or else the bundle's, unless that was widened to float32."""
        return self._core.requested_precision or self._core.spec.precision

    def __call__(
        self,
        x: Inputs,
        state: Sequence[ArrayLike] | None = None,
        *,
        lengths: Lengths = None,
        batch_first: bool | None = None,
        out: Array | Sequence[Array] | None = None,
        workspace: Workspace | None = None,
        threads: int | None = None,
    ) -> tuple[Any, State]:
        """Run whole sequences and return `y, (h, c)`, shaped as by torch.nn.LSTM.

        x is (T, B, I), or (B, T, I) when batch-first, or (T, I) for one sequence. `state` is an earlier call's, to
        carry on from, or a plain (h, c) to start from. `lengths` gives each row's steps, and `out` receives y.
        Several inputs or outputs are tuples.
        """
        core = self._core
        run = core.run if core.observers else core.engine.run
        return run(x, state, lengths=lengths, batch_first=batch_first, out=out, workspace=workspace, threads=threads)

    def final_state(
        self,
        x: Inputs,
        state: Sequence[ArrayLike] | None = None,
        *,
        lengths: Lengths = None,
        batch_first: bool | None = None,
        workspace: Workspace | None = None,
        threads: int | None = None,
    ) -> State:
        """Return the state alone; y is never stored."""
        results: tuple[None, State] = self._core.run(
            x, state, lengths=lengths, batch_first=batch_first, workspace=workspace, threads=threads, wants_y=False
        )
        return results[1]

    @overload
    def predict(self, x: Array, **options: Unpack[PredictOptions]) -> Array: ...

    @overload
    def predict(self, x: list[Array], **options: Unpack[PredictOptions]) -> list[Array]: ...

    @overload
    def predict(self, x: Inputs | Frame, **options: Unpack[PredictOptions]) -> Array: ...

    def predict(
        self,
        x: Any,
        *,
        window: int | None = None,
        hop: int | None = None,
        columns: str | Sequence[Any] | None = None,
        state: Sequence[ArrayLike] | None = None,
        lengths: Lengths = None,
        batch_first: bool | None = None,
        out: Array | Sequence[Array] | None = None,
        workspace: Workspace | None = None,
        threads: int | None = None,
    ) -> Any:
        """Return y alone, which is a tuple if the model has several outputs. The last six options are the call's.

        x may also be a Series, a DataFrame, whose features `columns` names, or a list of sequences, which gives a
        list. For a model of one feature it may be 1-D, or (N, T). With `window`, each stretch of that many steps,
        `hop` apart, runs from the default state, and the first axis of y counts those. A model that was built for
        one length, gives one vector and has no mask keeps to that length, and slides it along a Series or a frame.
        """
        from lstmext.runtime.predicting import predict

        return predict(
            self._core,
            x,
            window,
            hop,
            columns,
            state=state,
            lengths=lengths,
            batch_first=batch_first,
            out=out,
            workspace=workspace,
            threads=threads,
        )

    def forecast(
        self, history: Any, steps: int, *, window: int | None = None, columns: str | Sequence[Any] | None = None
    ) -> Array:
        """Feed y back as x, and return the `steps` that follow the history, as (steps, width).

        With a `window`, which defaults to the length that the file was built for, each prediction comes from that
        many latest steps alone, as in training. Without one, as for a stateful Keras model, the state is carried.
        """
        from lstmext.runtime.forecasting import forecast_of

        return forecast_of(self._core, history, steps, window, columns)

    def with_scaling(self, x: Any = None, y: Any = None) -> LSTM:
        """Return a model that scales its input and unscales its output, so that both are in the data's own units.

        Each is a fitted scikit-learn scaler or `(offset, scale)`, meaning `(value - offset) / scale`. Several inputs
        or outputs take a tuple of those, with None for one that stays as it is. A y scaler that is as wide as x is cut
        to the targets that the model keeps. The model computes in float64 if an offset is too large for float32.
        """
        return scaled(self, x, y)

    def with_options(self, **options: Any) -> LSTM:
        """Return a model that keeps these options of `lstm-run` for its tables and sounds. None removes one.

        Bundles and pickles keep them too, and an option that is given for a run wins.
        """
        spec = self._core.spec
        kept = spec.options._replace(**{name: None for name in options if name in Options._fields})
        return _with_spec(self, replace(spec, options=options_of(options).over(kept)))

    def submit(
        self, x: Inputs | Future[tuple[Any, State]], state: Sequence[ArrayLike] | None = None, **options: Any
    ) -> Future[tuple[Any, State]]:
        """Make the call in the background. x may be another call's future, whose y is then used.

        Errors arrive through the future. Leave the arrays unchanged until it is done.
        """
        from lstmext.runtime import background  # concurrent.futures is slow to import

        return background.submit(partial(self, state=state, **options), x)

    def add_observer(self, fn: Callable[[Event], object]) -> Handle:
        """Call `fn(event)` after each call with each stage's `name`, `seconds` and `flops`. Return a handle."""
        if not callable(fn):
            raise InputError(f"an observer must be a function of one event, not {fn!r}")
        handle = Handle(self._core.observers)
        self._core.observers[handle] = fn
        return handle

    def output_shapes(
        self, x_shape: Sequence[Any], *, batch_first: bool | None = None
    ) -> tuple[Any, ArrayShape, ArrayShape]:
        """Return the shapes of y, h and c for an x of this shape, without running."""
        return self._core.signature.output_shapes(x_shape, batch_first)

    def stream(self, batch: int = 1, state: Sequence[ArrayLike] | None = None, *, threads: int | None = None) -> Stream:
        """Return a `Stream`, which takes a step or a chunk at a time and carries the state between them."""
        return open_stream(self._core, batch, state, threads)

    def save(self, path: FilePath) -> None:
        """Write a bundle: a plain .npz that `load` opens on any machine."""
        from lstmext.formats import bundle

        bundle.write(self._core.spec, Path(path))

    def __reduce__(self) -> tuple[Callable[..., LSTM], tuple[object, ...]]:
        return _unpickle, self._core.pickled()

    def __repr__(self) -> str:
        from lstmext.ir.summary import stage_lines

        names = ("input_size", "output_size", "batch_first", "dtype", "backend", *["precision"] * bool(self.precision))
        lines = [
            " ".join(f"{name}={getattr(self, name)}" for name in names),
            *stage_lines(self._core.spec, self._core.program),
        ]
        return "<lstmext.LSTM " + "\n  ".join(map(printable, lines)) + ">"


def model_of(
    spec: Spec, backend: str, precision: Request | None = None, path: str | None = None, kind: type[LSTM] = LSTM
) -> LSTM:
    """`spec` must have been through `checks.prepare`."""
    model = kind.__new__(kind)
    model._core = Core(spec, backend, path, precision)
    return model


def _with_spec(model: LSTM, spec: Spec) -> LSTM:
    core = model._core
    return model_of(spec, core.requested_backend, core.requested_precision, core.path, type(model))


def scaled(model: LSTM, x: Any, y: Any, options: Options = NO_OPTIONS) -> LSTM:
    """Do the work of `with_scaling`, for a run whose options may name the targets."""
    from lstmext.runtime.scaling import with_scaling

    core = model._core
    spec = with_scaling(core.spec, x, y, core.requested_precision not in (None, "full"), options)
    return model if spec is core.spec else _with_spec(model, spec)


def core_of(model: object) -> Core:
    if not isinstance(model, LSTM):
        raise InputError(f"model must be an lstmext.LSTM, from lstmext.load, not a {type(model).__name__}")
    return model._core


def load(
    path: Given,
    *,
    select: str | None = None,
    batch_first: bool | None = None,
    backend: str = "auto",
    precision: Request | None = None,
    dtype: DTypeLike | None = None,
    constants: formats.Constants | None = None,
    weights: Given | None = None,
) -> LSTM:
    """Load a model from any supported file, which may be given by its path, as bytes, or open.

    `select` names the parts of the file to chain, separated by commas. `batch_first=None` takes the layout that
    the file records; without one, each call on a batch must give it. `dtype` overrides the arithmetic, which is
    float64 for float64 weights and float32 for all others. `constants` fixes scalar inputs of an ONNX or TFLite file,
    by name. `precision` permits matrix products in "int16" or "int8"; by default a bundle keeps its own, which "full"
    overrides. `weights` is the file that goes with the JSON of a Keras model.
    """
    source = source_of_model(path)
    own_file = os.path.abspath(source) if isinstance(source, Path) else None

    def loaded(source: Source, constants: formats.Constants | None) -> LSTM:
        return model_of(read_spec(source, select, constants, dtype, batch_first, weights), backend, precision, own_file)

    core = (model := loaded(source, constants))._core
    if core.spec.options.frame and not constants and formats.format_of(source) is formats.ONNX:
        lasting = Path(own_file) if own_file else source  # Only Silero's file sets a frame.
        core.at_8_khz = cache(lambda: loaded(lasting, {"sr": 8000})._core)
    return model


def validate(
    path_or_mapping: Given | Mapping[str, Any],
    *,
    select: str | None = None,
    backend: str = "auto",
    precision: Request | None = None,
    constants: formats.Constants | None = None,
    weights: Given | None = None,
) -> None:
    """Raise what loading would raise, without packing anything."""
    if isinstance(path_or_mapping, Mapping):
        from lstmext.formats import state_dict

        spec = prepare(state_dict.read(path_or_mapping, select))
    else:
        spec = read_spec(source_of_model(path_or_mapping), select, constants, weights=weights)
    choose_precision(spec, backend, precision)
    choose_backend(backend)


def read_spec(
    source: Source,
    select: str | None,
    constants: formats.Constants | None,
    dtype: DTypeLike | None = None,
    batch_first: bool | None = None,
    weights: Given | None = None,
) -> Spec:
    with located(source):
        spec = formats.read(source, select, constants, None if weights is None else source_of_model(weights))
        return prepare(spec, dtype, batch_first)
