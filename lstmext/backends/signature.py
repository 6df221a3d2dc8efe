"""What a model takes and gives: its shapes, the conversion of arguments, and the words for a bad one.

The engine accepts well-formed arrays by itself, and comes here for everything else.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from lstmext.arrays import Array, State, real_array
from lstmext.errors import InputError
from lstmext.ir.checks import check_flag
from lstmext.ir.spec import Spec

Shape = tuple[int, ...]
NOT_A_TOKEN = np.iinfo(np.int64).min


def whole_number(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not hasattr(type(value), "__index__") or np.ndim(value) or value < least:
        raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return operator.index(value)


def integers(name: str, value: Any) -> Array:
    """A private int64 copy, so that nothing can change the values once they are checked."""
    array = real_array(name, value, InputError)
    with np.errstate(invalid="ignore"):
        converted = array.astype(np.int64, order="C")
    if array.dtype.kind == "b":
        raise InputError(f"{name} must hold integers, not booleans")
    if array.dtype.kind != "i" and (wrong := array[converted != array]).size:
        raise InputError(f"{name} must hold integers, but has {wrong[0]}")
    return converted


def tokens(value: Any) -> Array:
    """A private int64 copy. What is not a whole number becomes NOT_A_TOKEN, which is an error unless it is padding."""
    array = real_array("x", value, InputError)
    with np.errstate(invalid="ignore"):
        converted = array.astype(np.int64, order="C")
    return converted if array.dtype.kind == "i" else np.where(converted == array, converted, NOT_A_TOKEN)


class Signature:
    def __init__(self, spec: Spec) -> None:
        self.dtype = np.dtype(spec.dtype)
        self.batch_first = bool(spec.batch_first)
        self.input_size, self.output_size = spec.input_size, spec.output_size
        self.tokens, self.pooled = spec.tokens, spec.pooled
        self.cells = len(spec.cells)
        self.h_width, self.c_width = spec.state_widths
        self.features: Shape = () if self.tokens else (self.input_size,)
        self.stored_state = None if spec.initial_h is None else (spec.initial_h, spec.initial_c)

    def is_batch_first(self, asked: bool | None) -> bool:
        return self.batch_first if asked is None else bool(check_flag("batch_first", asked))

    def output_shapes(self, x_shape: Sequence[int], batch_first: bool) -> tuple[Shape, Shape, Shape]:
        if not isinstance(x_shape, Sequence) and np.ndim(x_shape) != 1:
            raise InputError(f"x_shape must be a tuple of sizes, not {x_shape!r}")
        shape = tuple(whole_number("each size in x_shape", size, 0) for size in x_shape)
        axes = shape[: len(shape) - len(self.features)]
        if len(axes) not in (1, 2) or shape != axes + self.features:
            self.refuse_x(shape, batch_first)
        batch = axes[:-1] if batch_first else axes[1:]
        y = (*(batch if self.pooled else axes), self.output_size)
        return y, (self.cells, *batch, self.h_width), (self.cells, *batch, self.c_width)

    def convert_x(self, value: Any) -> Array:
        """x in the compute type with each vector contiguous, or as tokens. It is copied only if it must be."""
        if self.tokens:
            return tokens(value)
        x = real_array("x", value, InputError)
        if x.dtype == self.dtype and x.flags.aligned and (x.shape[-1:] in ((), (1,)) or x.strides[-1] == x.itemsize):
            return x
        return x.astype(self.dtype, order="C")

    def convert_state(self, state: Any, batch: Shape) -> State:
        """(h, c) as contiguous arrays; `batch` is (B,), or () for a single sequence."""
        if not isinstance(state, tuple | list) or len(state) != 2:
            found = f"{len(state)} items" if isinstance(state, tuple | list) else type(state).__name__
            raise InputError(f"state must be a pair (h, c), not {found}")
        parts = []
        for name, value, width in (("h", state[0], self.h_width), ("c", state[1], self.c_width)):
            part, shape = real_array(f"state {name}", value, InputError), (self.cells, *batch, width)
            if part.shape != shape:
                axes = f"(layers * directions, {'batch, ' * len(batch)}width)"
                raise InputError(f"state {name} has shape {part.shape}, but this call needs {shape}: {axes}")
            parts.append(np.require(part, self.dtype, ["C", "A", "E"]))
        return parts[0], parts[1]

    def default_state(self, batch: Shape) -> State:
        """A fresh copy of the state to start from: the file's, or zeros."""
        rows = batch[0] if batch else 1
        h, c = (np.zeros((self.cells, rows, width), self.dtype) for width in (self.h_width, self.c_width))
        if self.stored_state:
            stored_rows = self.stored_state[0].shape[1]
            if stored_rows not in (1, rows):
                raise InputError(
                    f"the model stores a different initial state for each of {stored_rows} rows, "
                    f"but this batch has {rows}; pass state="
                )
            h[...], c[...] = self.stored_state
        return (h, c) if batch else (h[:, 0], c[:, 0])

    def convert_lengths(self, value: Any, steps: int, batch: Shape, name: str = "lengths") -> Array:
        lengths = integers(name, value)
        if lengths.shape != batch and (batch or lengths.shape != (1,)):
            raise InputError(f"{name} has shape {lengths.shape}, but needs one entry for each row: {batch or (1,)}")
        lengths = lengths.reshape(-1)
        if (wrong := np.flatnonzero((lengths < 0) | (lengths > steps))).size:
            raise InputError(f"{name}[{wrong[0]}] is {lengths[wrong[0]]}, but must lie in 0..{steps}, the steps of x")
        return lengths

    def refuse_x(self, shape: Shape, batch_first: bool) -> NoReturn:
        last = "" if self.tokens else f", {self.input_size}"
        fits = f"({'batch, time' if batch_first else 'time, batch'}{last}), or (time{last or ','}) for one sequence"
        if self.tokens:
            raise InputError(f"x has shape {shape}, but this model takes token numbers: pass {fits}")
        if len(shape) in (2, 3):
            raise InputError(
                f"x of shape {shape} has {shape[-1]} features, but this model takes {self.input_size}; pass {fits}"
            )
        raise InputError(f"x has shape {shape}; pass {fits}")

    def refuse_step(self, shape: Shape, batch: int) -> NoReturn:
        fits = f"{(batch, *self.features)}" + (f" or {self.features}" if batch == 1 else "")
        raise InputError(f"x_t has shape {shape}, but a step of this stream takes {fits}; feed() takes several steps")

    def refuse_token(self, token: int) -> NoReturn:
        found = "a value that is not a whole number" if token == NOT_A_TOKEN else f"the token {token}"
        raise InputError(f"x holds {found}, but the embedding has tokens 0..{self.tokens - 1}")

    def check_out(self, out: object, shape: Shape) -> None:
        found = type(out).__name__
        if isinstance(out, np.ndarray):
            repeats = out.size and any(n > 1 and not stride for n, stride in zip(out.shape, out.strides, strict=True))
            flaw = "broadcast " if repeats else "" if out.flags.writeable else "read-only "
            if (flaw, out.dtype, out.shape) == ("", self.dtype, shape):
                return
            found = f"{flaw}{out.dtype} of shape {out.shape}"
        raise InputError(f"out must be a writable {self.dtype} array of shape {shape}, but is {found}")
