"""Chooses the reading of a graph that serves a call's shapes.

One reading usually serves every length and batch size. A size of 1 gets its own, since a graph may squeeze or broadcast
it. Where a graph can't be followed with its sizes open, the width of a step is fixed, and then all of the call's sizes.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from threading import Lock

from lstmext import formats
from lstmext.arrays import Array
from lstmext.backends.layouts import ArrayShape
from lstmext.errors import InputError, ModelError, located
from lstmext.formats.graph import declared, importer, silero
from lstmext.formats.graph.inputs import steering_scalars
from lstmext.formats.graph.model import Graph
from lstmext.formats.onnx import checked_on_failure
from lstmext.io.sources import Source
from lstmext.onnxruntime.binding import Binding, Plan, Types

MOST_PLANS = 16  # Each packs the weights for itself.
MOST_BINDINGS = 4096
_ANY_SIZE = 32  # This stands for the open sizes, to find whether a graph runs once they are known.

Sizes = Mapping[str, tuple[int | None, ...]]


@contextmanager
def reading(source: Source) -> Iterator[None]:
    """Give each failure the form that it has in `load`."""
    with located(source), formats.blaming(formats.ONNX), checked_on_failure(source):
        yield


class Planner:
    def __init__(self, graph: Graph, source: Source, types: Types, threads: int | None) -> None:
        self._graph, self._source, self._types, self._threads = graph, source, types, threads
        self._plans: dict[object, Plan | str] = {}  # A string says why there is none.
        self._lock = Lock()
        self.bindings: dict[object, Binding] = {}
        self._rate = silero.rate_of(graph, {})
        with reading(source):
            self.fixed = self._steering()  # The graph is read again for each value of these.

    def _steering(self) -> list[str]:
        """Return the scalars that must be constants, or refuse the file now, so that a program can still fall back."""
        graph = self._graph
        try:
            if not (fixed := steering_scalars(graph)):
                self._check_it_reads()
        except ModelError:
            if not (fixed := steering_scalars(graph, floats=True)):
                raise
        if fixed:  # No more can be known before a call gives these.
            declared.check_operators(graph)
        return fixed

    def _check_it_reads(self) -> None:
        graph = self._graph
        closed = {name: [size or _ANY_SIZE for size in shape] for name, shape in graph.inputs.items() if shape}
        if all(graph.inputs[name] == shape for name, shape in closed.items()):
            declared.read(graph.specialised({}, {}))
            return
        for sizes in ({}, closed):
            with suppress(ModelError):
                declared.read(graph.specialised(sizes, {}))
                return
        try:
            importer.read(graph, None, {})  # It can work out a size that only one value suits.
        except ModelError as error:
            raise ModelError(getattr(error, "reason", error)) from None

    def bind(self, key: object, feeds: Mapping[str, Array]) -> Binding:
        shapes = {name: array.shape for name, array in feeds.items()}
        values = {name: feeds[name].item() for name in self.fixed}
        with self._lock, reading(self._source):
            if len(self.bindings) >= MOST_BINDINGS:
                self.bindings.clear()
            binding = self.bindings[key] = self._binding(shapes, values)
        return binding

    def _binding(self, shapes: Mapping[str, ArrayShape], values: Mapping[str, float]) -> Binding:
        general = {name: self._left_open(name, shape) for name, shape in shapes.items()}
        framed = {name: (*sizes[:-1], shapes[name][-1]) if sizes[1:] else sizes for name, sizes in general.items()}
        for sizes in [framed] if self._rate else [general, framed]:  # Silero's samples are quicker as one frame.
            with suppress(ModelError, InputError):
                if (plan := self._plan(sizes, values)).takes(shapes):
                    return Binding(plan, shapes, self._types, self._threads)
        return Binding(self._plan(shapes, values), shapes, self._types, self._threads)

    def _left_open(self, name: str, shape: ArrayShape) -> tuple[int | None, ...]:
        sizes = self._graph.inputs[name] or [None] * len(shape)
        return tuple(1 if given == 1 else size for size, given in zip(sizes, shape, strict=False))

    def _plan(self, sizes: Sizes, values: Mapping[str, float]) -> Plan:
        key = (*sizes.values(), *values.values())
        if (plan := self._plans.pop(key, None)) is None:
            try:
                plan = Plan(declared.read(self._graph.specialised(sizes, values)))
            except ModelError as error:
                plan = str(error)
        self._plans[key] = plan  # The one that has gone unused the longest comes first.
        if len(self._plans) > MOST_PLANS:
            del self._plans[next(iter(self._plans))]
            self.bindings.clear()
        if isinstance(plan, str):
            raise ModelError(plan)
        return plan
