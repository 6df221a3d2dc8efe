"""Runs a graph on the file's own tensors. Those are moved into the engine's layout, and its results back out."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from operator import methodcaller
from typing import Any

import numpy as np

from lstmext.arrays import Array
from lstmext.backends import choose_backend, make_engine
from lstmext.backends.layouts import ArrayShape, Form
from lstmext.errors import InputError, ModelError
from lstmext.formats.graph.declared import Declared, OutputAxes
from lstmext.formats.trace.layouts import InputAxes
from lstmext.formats.trace.sizes import Axis
from lstmext.ir.checks import prepare
from lstmext.runtime.compiling import program_of

Move = Callable[[Array], Array]
Types = Mapping[str, np.dtype[Any]]


class Plan:
    """An engine for all the shapes that one reading of a graph serves."""

    def __init__(self, declared: Declared) -> None:
        self.declared = declared._replace(spec=prepare(declared.spec, needs_a_layer=False))
        self.engine = make_engine(program_of(self.declared.spec), choose_backend("auto"))

    def takes(self, shapes: Mapping[str, ArrayShape]) -> bool:
        """A reading may have settled sizes that the file leaves open."""
        return all(
            len(axes.shape) == len(shapes[name])
            and all(size in (None, given) for size, given in zip(axes.shape, shapes[name], strict=True))
            for name, axes in self.declared.inputs.items()
        )


class Binding:
    """Runs a plan on inputs of certain shapes. All that depends on the shapes is worked out once."""

    def __init__(self, plan: Plan, shapes: Mapping[str, ArrayShape], types: Types, threads: int | None) -> None:
        """`shapes` are those of all the inputs, in the order in which a call gives them. `types` are the outputs'."""
        spec, inputs, lengths, outputs = plan.declared
        places, rows = {name: place for place, name in enumerate(shapes)}, _rows(inputs, shapes)
        moves = [_inward(axes, shapes[name], rows, bool(spec.batch_first)) for name, axes in inputs.items()]
        layout = plan.engine.signature.layout(tuple(shape for _, shape in moves), spec.batch_first)
        self._inputs = [(places[name], move) for name, (move, _) in zip(inputs, moves, strict=True)]
        self._lengths = [places[lengths[name]] if name in lengths else None for name in inputs] if lengths else None
        self._outputs = [_outward(how, layout.y, types[name], np.dtype(spec.dtype)) for name, how in outputs.items()]
        self._run, self._batch_first, self._threads = plan.engine.run, spec.batch_first, threads

    def __call__(self, arrays: Sequence[Array]) -> list[Array]:
        xs = tuple([move(arrays[place]) for place, move in self._inputs])
        lengths: Any = self._lengths and tuple(None if at is None else arrays[at].reshape(-1) for at in self._lengths)
        x, lengths = (xs, lengths) if len(xs) > 1 else (xs[0], lengths and lengths[0])
        y, _ = self._run(x, lengths=lengths, batch_first=self._batch_first, threads=self._threads, wants_state=False)
        ys = y if type(y) is tuple else (y,)
        return [move(ys[number]) for number, move in self._outputs]


def _rows(inputs: Mapping[str, InputAxes], shapes: Mapping[str, ArrayShape]) -> int:
    counts = {name: shapes[name][axes.batch] for name, axes in inputs.items() if axes.batch is not None}
    if len(set(counts.values())) > 1:
        found = ", ".join(f"{name!r} has {count}" for name, count in counts.items())
        raise InputError(f"the inputs must have the same number of rows, but {found}")
    return next(iter(counts.values()), 1)


def _inward(axes: InputAxes, shape: ArrayShape, rows: int, batch_first: bool) -> tuple[Move, ArrayShape]:
    """Return the function that gives an input the engine's layout, and the shape that it then has."""
    batch, time = (len(shape) + new if at is None else at for new, at in enumerate((axes.batch, axes.time)))
    sizes = (*shape, 1, 1)  # These two stand for the axes that the file lacks.
    leading = [batch] if axes.is_vector and not axes.tokens else [batch, time] if batch_first else [time, batch]
    order = [*leading, *(axis for axis in range(len(sizes)) if axis not in leading)]
    features = () if axes.tokens else (math.prod(axes.features),)
    move = _move(sizes, order, (*(sizes[axis] for axis in leading), *features))
    wanted = (*(rows if axis == batch else sizes[axis] for axis in leading), *features)
    return move if sizes[batch] == rows else lambda x: np.broadcast_to(move(x), wanted), wanted


def _outward(
    how: OutputAxes | Array, forms: Sequence[Form], dtype: np.dtype[Any], computed: np.dtype[Any]
) -> tuple[int, Move]:
    """Return which of the engine's results an output comes from, and the function that makes it of that."""
    if not isinstance(how, OutputAxes):
        return 0, lambda _: np.array(how, dtype)
    form = forms[how.number]
    sizes, first = (*form.shape[:-1], *how.features), len(form.shape) - 1
    marked: Any = {Axis.BATCH: form.batch_axis, Axis.TIME: form.time_axis}
    groups = [[*map(marked.get, marks), first + axis] for axis, marks in enumerate(how.marks)]
    order = [axis for group in groups for axis in group]
    order += [axis for axis in range(first) if axis not in order]  # The file has dropped these, whose size is 1.
    move = _move(sizes, order, tuple(math.prod(sizes[axis] for axis in group) for group in groups))
    return how.number, move if dtype == computed else lambda y: _converted(move(y), dtype)


def _move(sizes: ArrayShape, order: Sequence[int], shape: ArrayShape) -> Move:
    moved = [axis for axis in order if sizes[axis] != 1]
    if moved == sorted(moved):
        return methodcaller("reshape", shape)
    return lambda array: np.ascontiguousarray(array.reshape(sizes).transpose(order)).reshape(shape)


def _converted(y: Array, dtype: np.dtype[Any]) -> Array:
    if dtype.kind in "iu" and not (np.abs(y) < 2 / np.finfo(y.dtype).eps).all():
        raise ModelError(f"an output holds integers that {y.dtype}, in which lstmext computes them, can't hold")
    return y.astype(dtype)
