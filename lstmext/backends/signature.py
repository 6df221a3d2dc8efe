"""What a model takes and gives: the conversion of a call's arguments, and the words for a bad one.

An engine may accept well-formed arrays by itself, and comes here for everything else.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache, partial
from itertools import compress
from typing import Any, NoReturn

import numpy as np

from lstmext.arguments import check_flag, integers, whole_number
from lstmext.arrays import Array, on_device, real_array
from lstmext.backends import layouts
from lstmext.backends.layouts import ArrayShape, Layout, label
from lstmext.errors import InputError, listed
from lstmext.ir.program import Program
from lstmext.state import State

NOT_A_TOKEN = np.iinfo(np.int64).min


def tokens(name: str, value: Any) -> Array:
    """Return a private int64 copy. A non-integer becomes NOT_A_TOKEN, which is an error unless it lies in padding."""
    array = real_array(name, value, InputError)
    if array.dtype.kind == "i":
        return array.astype(np.int64, order="C")
    with np.errstate(invalid="ignore"):
        converted = array.astype(np.int64, order="C")
    return np.where(converted == array, converted, NOT_A_TOKEN)


def alone_or_all(parts: Sequence[Any]) -> Any:
    """Return inputs or outputs as users see them: one stays plain, and several are a tuple."""
    return parts[0] if len(parts) == 1 else tuple(parts)


def each_output(y: Any) -> tuple[Any, ...]:
    return y if isinstance(y, tuple) else (y,)


class Signature:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.dtype = np.dtype(program.dtype)
        self.batch_first = bool(program.batch_first)
        h, c = program.initial_h, program.initial_c
        self.stored_state = None if h is None or c is None else (h, c)
        self.has_own_start = self.stored_state is not None or program.needs_state
        # Backward cells start from a given state as they do in any framework, but no other stage that looks ahead can.
        self.ends_sequences = bool(program.looks_ahead) and (
            not program.only_cells_look_ahead or program.implied_memory is None
        )
        self._timed = [one.port.kind != "vector" for one in program.inputs]
        self.layout = lru_cache(256)(partial(layouts.of_call, program))  # takes the shapes of x, and batch_first
        self.step_layout = partial(layouts.of_step, program)  # takes the shapes of x, and the stream's rows

    def output_shapes(self, x_shape: Any, batch_first: bool | None) -> tuple[Any, ArrayShape, ArrayShape]:
        shapes = []
        for number, shape in enumerate(self.each_input(x_shape, "x_shape")):
            if not isinstance(shape, Sequence) and np.ndim(shape) != 1:
                raise InputError(f"x_shape must be a tuple of sizes, not {shape!r}")
            shapes.append(self.flat_shape(number, tuple(whole_number("each size in x_shape", n, 0) for n in shape)))
        layout = self.layout(tuple(shapes), check_flag("batch_first", batch_first))
        return alone_or_all([form.shape for form in layout.y]), layout.h, layout.c

    def each_input(self, value: Any, name: str = "x") -> Sequence[Any]:
        names = [one.port.name for one in self.program.inputs]
        if isinstance(value, Mapping) and sorted(map(str, value)) == sorted(names):
            return [value[key] for key in names]
        if len(names) == 1 and isinstance(value, Mapping):
            raise InputError(f"{name} names {listed(value) or 'nothing'}, but this model's one input is {names[0]}")
        if len(names) == 1:
            return (value,)
        if isinstance(value, tuple | list) and len(value) == len(names):
            return value
        found = f"has {len(value)}" if isinstance(value, tuple | list) else f"is one {type(value).__name__}"
        found = f"names {listed(value)}" if isinstance(value, Mapping) else found
        raise InputError(f"this model has {len(names)} inputs, but {name} {found}; pass a tuple of ({listed(names)})")

    def flat_shape(self, number: int, shape: ArrayShape, timed: bool = True) -> ArrayShape:
        """Return an input's shape, with the inner axes that its file gave it merged into one axis of features."""
        port, inner = self.program.inputs[number][:2]
        fits_already = shape[-1:] == (port.width,) and len(shape) <= 2 + (timed and port.kind != "vector")
        return (
            (*shape[: -len(inner)], port.width)
            if inner and shape[-len(inner) :] == inner and not fits_already
            else shape
        )

    def convert_x(self, value: Any, timed: bool = True) -> tuple[Array, ...]:
        """Return each input as tokens, or in the compute type with contiguous vectors. It copies only if it must."""
        return tuple(self.convert_input(number, part, timed) for number, part in enumerate(self.each_input(value)))

    def convert_input(self, number: int, value: Any, timed: bool = True) -> Array:
        name = label("x", number, len(self.program.inputs))
        if self.program.inputs[number].tokens:
            return tokens(name, value)
        x = real_array(name, value, InputError)
        x = x.reshape(self.flat_shape(number, x.shape, timed))
        if x.dtype == self.dtype and x.flags.aligned and (x.shape[-1:] in ((), (1,)) or x.strides[-1] == x.itemsize):
            return x
        return x.astype(self.dtype, order="C")

    def convert_state(self, state: Any, batch: ArrayShape) -> tuple[Array, Array]:
        """Return h and c as contiguous arrays. `batch` is (B,), or () for a single sequence."""
        if not isinstance(state, tuple | list) or len(state) != 2:
            found = f"{len(state)} items" if isinstance(state, tuple | list) else type(state).__name__
            raise InputError(f"state must be a pair (h, c), not {found}; the steps in each row go in lengths=")
        parts = []
        for name, value, width in zip("hc", state, self.program.state_widths, strict=True):
            part, shape = real_array(f"state {name}", value, InputError), (self.program.cells, *batch, width)
            if part.shape != shape:
                axes = f"(layers * directions, {'batch, ' * len(batch)}width)"
                raise InputError(f"state {name} has shape {part.shape}, but this call needs {shape}: {axes}")
            parts.append(np.require(part, self.dtype, ["C", "A", "E"]))
        return parts[0], parts[1]

    def memory_in(self, state: Any, rows: int) -> Any:
        """Return a state's checked memory, or None for a new sequence. Memory that is on a device stays there."""
        if not isinstance(state, State):
            return None
        way_out = "To start a new sequence from its h and c, pass tuple(state)"
        if state.has_ended and self.ends_sequences:
            raise InputError(
                f"this model {self.program.looks_ahead}, so one call can't carry on from another. {way_out}"
            )
        if state.memory is None or not self.program.carries_memory:
            return None
        memory = state.memory if on_device(state.memory) else real_array("the state's memory", state.memory, InputError)
        if memory.shape != (shape := (rows, self.program.memory.size)):
            raise InputError(f"the state's memory has shape {memory.shape}, but this call needs {shape}. {way_out}")
        return memory

    def convert_memory(self, memory: Any) -> Array:
        return np.require(real_array("the state's memory", memory, InputError), self.dtype, ["C", "A", "E"])

    def default_state(self, batch: ArrayShape) -> tuple[Array, Array]:
        """Return a fresh copy of the state to start from: the file's, or zeros."""
        if self.program.needs_state:
            raise InputError(
                "the file computes the initial state of a selected layer, in a part that is not selected; "
                "pass that state, as state= or as h0 and c0"
            )
        rows = batch[0] if batch else 1
        h, c = (np.zeros((self.program.cells, rows, width), self.dtype) for width in self.program.state_widths)
        if self.stored_state:
            stored_rows = self.stored_state[0].shape[1]
            if stored_rows not in (1, rows):
                raise InputError(
                    f"the model stores a different initial state for each of {stored_rows} rows, "
                    f"but this batch has {rows}; pass state="
                )
            h[...], c[...] = self.stored_state
        return (h, c) if batch else (h[:, 0], c[:, 0])

    def default_memory(self, rows: int) -> Array | None:
        """Return what the rows carry besides h and c before their first step, or None if there is nothing."""
        return self.program.memory[None].repeat(rows, axis=0) if self.program.memory.size else None

    def convert_lengths(self, value: Any, layout: Layout, name: str = "lengths") -> tuple[Array | None, ...]:
        """Return each input's lengths as (B,) int64, or None. One array may serve all sequences of equal steps."""
        timed = self._timed
        if isinstance(value, Mapping) or (len(timed) > 1 and _is_one_for_each(value, layout)):
            found = tuple(self._lengths_of_each(self.each_input(value, name), layout, name))
        else:
            counts = set(compress(layout.steps, timed))
            if len(counts) != 1:
                problem = f"its sequences have {listed(sorted(counts))} steps" if counts else "x holds no sequence"
                raise InputError(f"one array of {name} can't serve, as {problem}; pass a tuple with one for each input")
            shared = _lengths(name, value, counts.pop(), layout.batch)
            found = tuple([shared if has_steps else None for has_steps in timed])
        layouts.check_agreements(self.program, layout, found)
        return found

    def _lengths_of_each(self, parts: Sequence[Any], layout: Layout, name: str) -> Iterator[Array | None]:
        for number, part in enumerate(parts):
            if part is not None and not self._timed[number]:
                raise InputError(f"{name} must have None for an input that is a vector")
            yield None if part is None else _lengths(f"{name}{number}", part, layout.steps[number], layout.batch)

    def refuse_token(self, number: int, token: int) -> NoReturn:
        inputs = self.program.inputs
        found = "a value that is not a whole number" if token == NOT_A_TOKEN else f"the token {token}"
        name = label("x", number, len(inputs))
        raise InputError(f"{name} holds {found}, but the embedding has tokens 0..{inputs[number].tokens - 1}")

    def check_categories(self, x: Sequence[Array], layout: Layout, lengths: Sequence[Array | None] | None) -> None:
        """Refuse a feature that numbers no row of its embedding, unless it is padding."""
        for number, (inlet, form) in enumerate(zip(self.program.inputs, layout.x, strict=True)):
            axes = sum(axis is not None for axis in (form.time_axis, form.batch_axis))
            for column, count in inlet.categories:
                values = x[number][..., column] if inlet.port.width > 1 else x[number].reshape(form.shape[:axes])
                by_row = np.atleast_2d(values.T if form.batch_axis else values)
                wrong = ~((by_row > -1) & (by_row < count))
                if lengths and (ends := lengths[number]) is not None:
                    wrong &= np.arange(by_row.shape[1]) < ends[:, None]
                if wrong.any():
                    raise InputError(
                        f"feature {column} of {label('x', number, len(x))} holds {by_row[wrong][0]:g}, but is the "
                        f"number of a category, and its embedding has 0..{count - 1}"
                    )

    def each_out(self, out: Any, layout: Layout) -> Sequence[Any]:
        """Return the checked array for each output."""
        count = len(layout.y)
        if count > 1 and not (isinstance(out, tuple | list) and len(out) == count):
            raise InputError(f"this model has {count} outputs, so out must be a tuple of {count} arrays")
        parts = out if count > 1 else (out,)
        for part, form in zip(parts, layout.y, strict=True):
            self.check_out(part, form.shape)
        return parts

    def check_out(self, out: object, shape: ArrayShape) -> None:
        found = type(out).__name__
        if isinstance(out, np.ndarray):
            repeats = out.size and any(n > 1 and not stride for n, stride in zip(out.shape, out.strides, strict=True))
            flaw = "broadcast " if repeats else "" if out.flags.writeable else "read-only "
            if (flaw, out.dtype, out.shape) == ("", self.dtype, shape):
                return
            found = f"{flaw}{out.dtype} of shape {out.shape}"
        raise InputError(f"out must be a writable {self.dtype} array of shape {shape}, but is {found}")


def _is_one_for_each(lengths: Any, layout: Layout) -> bool:
    """Return whether `lengths` has an entry for each input, rather than one for each row."""
    if not isinstance(lengths, tuple | list):
        return False
    return any(part is None or np.ndim(part) for part in lengths) or (not layout.batch and len(lengths) > 1)


def _lengths(name: str, value: Any, steps: int, batch: ArrayShape) -> Array:
    lengths = integers(name, value)
    if lengths.shape != batch and (batch or lengths.shape != (1,)):
        raise InputError(f"{name} has shape {lengths.shape}, but needs one entry for each row: {batch or (1,)}")
    lengths = lengths.reshape(-1)
    if (wrong := (lengths.view(np.uint64) > steps).nonzero()[0]).size:  # a negative one is huge
        raise InputError(f"{name}[{wrong[0]}] is {lengths[wrong[0]]}, but must lie in 0..{steps}, the steps of x")
    return lengths
