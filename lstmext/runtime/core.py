"""What stands behind a model. The rest of the package uses this, so that `LSTM` shows users its own interface alone."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from lstmext.arguments import check_flag
from lstmext.arrays import Array
from lstmext.backends import choose_backend, make_engine
from lstmext.backends.layouts import Layout
from lstmext.backends.signature import alone_or_all, each_output
from lstmext.ir.quantising import has_quantised_matrices, with_precision
from lstmext.ir.spec import Spec
from lstmext.model import _unpickle_core as _unpickle  # released pickles look for it here, by this name
from lstmext.records import cached_property
from lstmext.runtime.compiling import SharedFront, program_of, shared_front_of
from lstmext.runtime.observers import Observers, observed
from lstmext.runtime.precisions import Request, choose_precision

Pause = Callable[[float], None]  # long work calls this with the share that is done, and it may raise to stop


class Core:
    def __init__(self, spec: Spec, backend: str, path: str | None = None, precision: Request | None = None) -> None:
        """`spec` must have been through `checks.prepare`."""
        self.requested_backend, self.requested_precision = backend, precision
        self.path = path  # a batch job must not overwrite the model's own file
        quantised = choose_precision(spec, backend, precision)
        self.backend = choose_backend(backend, bool(quantised))
        self.spec = with_precision(spec, quantised)
        self.program = program_of(self.spec)
        self.engine = make_engine(self.program, self.backend)
        self.signature = self.engine.signature
        self.observers: Observers = {}
        self.checked_arrays: set[tuple[object, ...]] = set()  # `predict` passes these shapes and types straight on
        self.at_8_khz: Callable[[], Core] | None = None  # this loads the file's branch for 8 kHz sound, if any

    @property
    def arithmetic(self) -> str:
        """Describe the back end and the number types, for the commands to print."""
        quantised = f", with {self.spec.precision} products" * has_quantised_matrices(self.spec)
        return f"{self.backend} in {self.spec.dtype}{quantised}"

    @cached_property
    def shared_front(self) -> SharedFront | None:
        """This is made when windows first overlap, since it packs the weights a second time."""
        return shared_front_of(self.spec, self.backend)

    def pickled(self) -> tuple[dict[str, Array], str, Request | None]:
        from lstmext.formats import bundle

        return bundle.to_arrays(self.spec), self.requested_backend, self.requested_precision

    def __reduce__(self) -> tuple[Callable[..., Core], tuple[object, ...]]:
        """A core is pickled as an object of its own, so that streams that share one store its weights once."""
        return _unpickle, self.pickled()

    def run(self, x: Any, state: Any = None, **options: Any) -> tuple[Any, Any]:
        """Call `Engine.run`, and report to any observers."""
        if self.observers:
            return observed(self.engine, self.observers, x, state, **options)
        return self.engine.run(x, state, **options)

    def outputs_of(self, xs: Sequence[Array], **options: Any) -> tuple[Array, ...]:
        """Run batch-first inputs, and return every output but no state."""
        return each_output(self.run(alone_or_all(xs), **options | {"batch_first": True, "wants_state": False})[0])

    def layout_of(self, xs: Sequence[Any], batch_first: bool | None = None) -> Layout:
        """Check the shapes of a call's inputs, and return those of its results. Only each `shape` is read."""
        shapes = tuple([self.signature.flat_shape(number, x.shape) for number, x in enumerate(xs)])
        return self.signature.layout(shapes, check_flag("batch_first", batch_first))
