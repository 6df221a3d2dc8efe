"""From the shapes of a call's inputs to where its steps and rows lie, and to the shapes of its results."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from lstmext.arrays import Array
from lstmext.errors import InputError
from lstmext.ir.clocks import Clock
from lstmext.ir.program import Port, Program

ArrayShape = tuple[int, ...]


class Form(NamedTuple):
    """One array of a call. An axis that it lacks is None."""

    shape: ArrayShape
    time_axis: int | None
    batch_axis: int | None


class Layout(NamedTuple):
    batch: ArrayShape  # (B,), or () for a single sequence
    steps: tuple[int, ...]  # of each input; 1 for a vector
    x: tuple[Form, ...]
    y: tuple[Form, ...]
    h: ArrayShape
    c: ArrayShape

    @property
    def rows(self) -> int:
        return self.batch[0] if self.batch else 1

    def count(self, clock: Clock, lengths: Sequence[Array | None] = ()) -> Any:
        """Return a clock's steps, or an array of them by row if the clock follows an input that has `lengths`."""
        if clock.input is None:
            return clock.offset
        given = lengths[clock.input] if lengths and not clock.padded else None
        return clock.steps(self.steps[clock.input] if given is None else given)


def features_of(port: Port) -> ArrayShape:
    return () if port.kind == "tokens" else (port.width,)


def label(letter: str, number: int, count: int) -> str:
    """Return the name of one of `count` ports: x if it is alone, and otherwise x0, x1 and so on."""
    return letter if count == 1 else f"{letter}{number}"


def _form(port: Port, steps: int | None, batch: ArrayShape, batch_first: bool) -> Form:
    if port.kind == "vector" or steps is None:
        return Form((*batch, *features_of(port)), None, 0 if batch else None)
    if batch and batch_first:
        return Form((*batch, steps, *features_of(port)), 1, 0)
    return Form((steps, *batch, *features_of(port)), 0, 1 if batch else None)


def _layout(program: Program, batch: ArrayShape, steps: tuple[int, ...], batch_first: bool, timed: bool) -> Layout:
    h, c = ((program.cells, *batch, width) for width in program.state_widths)
    bare = Layout(batch, steps, (), (), h, c)
    x = (
        _form(one.port, n if timed else None, batch, batch_first) for one, n in zip(program.inputs, steps, strict=True)
    )
    y = (_form(one.port, bare.count(one.clock) if timed else None, batch, batch_first) for one in program.outputs)
    return bare._replace(x=tuple(x), y=tuple(y))


def of_call(program: Program, shapes: Sequence[ArrayShape], asked: bool | None) -> Layout:
    """Check the shapes of a call's inputs, and return its layout. `asked` is the call's own `batch_first`."""
    batch_first = bool(program.batch_first) if asked is None else asked
    batches, steps = [], []
    for number, (given, shape) in enumerate(zip(program.inputs, shapes, strict=True)):
        features, timed = features_of(given.port), given.port.kind != "vector"
        axes = shape[: len(shape) - len(features)]
        if len(axes) - timed not in (0, 1) or shape != axes + features:
            _refuse(program, number, shape, batch_first)
        if asked is None and timed and len(axes) == 2:
            _check_layout_is_known(program, number, shape)
        batches.append(axes if not timed else axes[:-1] if batch_first else axes[1:])
        steps.append((axes[-1] if batch_first else axes[0]) if timed else 1)
        if batches[-1] != batches[0]:
            first, other = (f"{rows[0]} rows" if rows else "no batch axis" for rows in (batches[0], batches[-1]))
            raise InputError(f"x0 of shape {shapes[0]} has {first}, but x{number} of shape {shape} has {other}")
        if 0 < steps[-1] < given.fewest_steps:
            name = label("x", number, len(shapes))
            raise InputError(f"{name} has {steps[-1]} steps, but this model needs at least {given.fewest_steps}")
    layout = _layout(program, batches[0], tuple(steps), batch_first, True)
    check_agreements(program, layout, ())
    return layout


def _check_layout_is_known(program: Program, number: int, shape: ArrayShape) -> None:
    """Refuse an input with a batch axis and a time axis, if the model can't tell which axis is which."""
    name = label("x", number, len(program.inputs))
    if program.batch_first is None:
        raise InputError(
            f"{name} has shape {shape}, and the model does not record its layout. Pass batch_first=True or "
            "--batch-first if the first axis is the batch, and batch_first=False or --time-major if it is time"
        )
    steps, width = shape[program.batch_first], shape[-1]
    if program.inputs[number].channels_first and len(shape) == 3 and steps == width > 1:
        raise InputError(
            f"{name} has shape {shape}, which fits both the file's (batch, channels, time) and the (batch, time, "
            f"channels) that the model takes. If it is the file's, use {name}.swapaxes(1, 2). Then say that the "
            "channels come last, with batch_first=True or --batch-first"
        )


def of_step(program: Program, shapes: Sequence[ArrayShape], rows: int) -> Layout:
    """Return the layout of one step of a stream, whose arrays have no time axis."""
    batch = () if rows == 1 and shapes[0] == features_of(program.inputs[0].port) else (rows,)
    layout = _layout(program, batch, (1,) * len(shapes), False, False)
    for number, (shape, form) in enumerate(zip(shapes, layout.x, strict=True)):
        if shape != form.shape:
            fits = f"{form.shape}" + (f" or {form.shape[1:]}" if rows == 1 and not number else "")
            counted = "one row" if rows == 1 else f"{rows} rows"
            hint = "; feed() takes several steps" * (len(shape) > len(form.shape) or (rows == 1 and len(shape) > 1))
            raise InputError(
                f"{label('x', number, len(shapes))}_t has shape {shape}, but a step of {counted} takes {fits}{hint}"
            )
    return layout


def check_chunk(layout: Layout, rows: int, are_chosen: bool) -> None:
    """Check that a chunk has a row for each of the stream's rows, or for each chosen one."""
    if layout.rows != rows:
        shapes = tuple(form.shape for form in layout.x)
        raise InputError(
            f"a chunk of shape {shapes if len(shapes) > 1 else shapes[0]} has {layout.rows} rows, "
            f"but {'rows names' if are_chosen else 'this stream has'} {rows}"
        )


def check_agreements(program: Program, layout: Layout, lengths: Sequence[Array | None]) -> None:
    for first, second, stage in program.agreements:
        a, b = np.broadcast_arrays(*(np.atleast_1d(layout.count(clock, lengths)) for clock in (first, second)))
        if (wrong := np.flatnonzero(a != b)).size:
            row, name = int(wrong[0]), "this model" if stage is None else f"stage {program.stages[stage].name}"
            problem = f"{name} needs sequences of {b[row]} steps, but gets one of {a[row]}"
            built = [one.port.steps for one in program.inputs if one.port.kind != "vector"] or [None]
            hint = f"; the file was built for {' and '.join(map(str, built))} steps of x" if all(built) else ""
            raise InputError(f"with these lengths, in row {row}, {problem}" if lengths else problem + hint)


def _refuse(program: Program, number: int, shape: ArrayShape, batch_first: bool) -> NoReturn:
    port, name = program.inputs[number].port, label("x", number, len(program.inputs))
    if port.kind == "vector":
        fits = f"(batch, {port.width}), or ({port.width},) for one sequence"
        raise InputError(f"{name} has shape {shape}, but it is one vector for each row: pass {fits}")
    last = "" if port.kind == "tokens" else f", {port.width}"
    fits = f"({'batch, time' if batch_first else 'time, batch'}{last}), or (time{last or ','}) for one sequence"
    if port.kind == "tokens":
        raise InputError(f"{name} has shape {shape}, but this model takes token numbers: pass {fits}")
    if recipe := program.inputs[number].from_the_files_shape:
        fits += f"; {recipe}"
    if len(shape) in (2, 3):
        raise InputError(
            f"{name} of shape {shape} has {shape[-1]} features, but this model takes {port.width}; pass {fits}"
        )
    raise InputError(f"{name} has shape {shape}; pass {fits}")
