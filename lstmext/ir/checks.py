"""Vouches for a spec. The C engine trusts every size in one that `prepare` returns."""

from __future__ import annotations

import math
from dataclasses import fields, is_dataclass, replace
from typing import Any, get_args

import numpy as np
from numpy.typing import DTypeLike

from lstmext import limits
from lstmext.arrays import Array, real_array
from lstmext.errors import InputError, ModelError, listed, located
from lstmext.ir.spec import (
    ELEMENTWISE_FUNCTIONS,
    FUNCTIONS,
    Activation,
    Cell,
    Dense,
    Embedding,
    Masking,
    Merge,
    Pooling,
    Recurrent,
    Spec,
    Stage,
    width_given,
    width_taken,
)

Shape = tuple[int | str, ...]  # a string names an axis of any size but zero


def weight(name: str, value: Any, shape: Shape) -> Array:
    """Read one tensor of a model, refusing a wrong type, a wrong shape or a value that is not finite."""
    declared = getattr(value, "shape", ())  # a broadcast tensor can be far larger than its file
    limits.check(f"the size of {name} in float32 bytes", 4 * math.prod(declared), limits.MOST_BYTES)
    array = real_array(name, value, ModelError)
    check_shape(name, array, shape)
    if not np.isfinite(array).all():
        index = tuple(int(i) for i in np.argwhere(~np.isfinite(array))[0])
        raise ModelError(f"{name} holds {array[index]} at {list(index)}; weights must be finite")
    return array


def check_shape(name: str, array: Any, shape: Shape) -> None:
    if not isinstance(array, np.ndarray):
        raise ModelError(f"{name} must be an array, not {type(array).__name__}")
    sizes = zip(array.shape, shape, strict=False)
    if array.ndim != len(shape) or not all(n > 0 if isinstance(want, str) else n == want for n, want in sizes):
        raise ModelError(f"{name} has shape {array.shape}, but ({listed(shape)}{',' * (len(shape) == 1)}) is needed")


def check_flag(name: str, value: object) -> bool | None:
    if value is not None and not isinstance(value, bool | np.bool_):
        raise InputError(f"{name} must be True, False or None, not {value!r}")
    return None if value is None else bool(value)


def prepare(spec: Spec, dtype: DTypeLike | None = None, batch_first: bool | None = None) -> Spec:
    """Apply the user's overrides and return a checked spec that owns its weights, in the compute type."""
    _check_choice("the element type", spec.dtype, ("float32", "float64"))
    _check_choice("batch_first", spec.batch_first, (True, False, None))
    if dtype is not None:
        spec = replace(spec, dtype=_compute_type(dtype))
    if batch_first is not None:
        spec = replace(spec, batch_first=check_flag("batch_first", batch_first))
    _check_chain(spec.stages)
    _check_stored_state(spec)
    _check_masking(spec)
    with np.errstate(over="ignore"):
        owned: Spec = _own_weights(spec, "", spec.dtype)
    return owned


def _compute_type(dtype: DTypeLike) -> Any:
    try:
        name = np.dtype(dtype).name
    except (TypeError, ValueError, SyntaxError):
        name = repr(dtype)
    if name not in ("float32", "float64"):
        raise InputError(f"dtype must be 'float32' or 'float64', or NumPy's types for them, not {name}")
    return name


def _own_weights(part: Any, name: str, dtype: str) -> Any:
    if isinstance(part, np.ndarray):
        array = weight(f"{name} in {dtype}", real_array(name, part, ModelError).astype(dtype, order="C"), part.shape)
        array.flags.writeable = False
        return array
    if isinstance(part, tuple):
        return tuple(_own_weights(item, name, dtype) for item in part)
    if is_dataclass(part) and not isinstance(part, type):
        return replace(part, **{f.name: _own_weights(getattr(part, f.name), f.name, dtype) for f in fields(part)})
    return part


def _check_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    if isinstance(value, np.ndarray) or value not in choices:
        raise ModelError(f"{name} is {value!r}, but must be one of {listed(choices, 20)}")


def _is_number(value: object) -> bool:
    """Finite in either compute type."""
    return isinstance(value, int | float) and abs(value) <= float(np.finfo(np.float32).max)


def _check_chain(stages: tuple[Stage, ...]) -> None:
    if not any(isinstance(stage, Recurrent) for stage in stages):
        raise ModelError("the model has no LSTM layer")
    limits.check("the number of stages", len(stages), limits.MOST_STAGES)
    width = None
    for index, stage in enumerate(stages):
        with located(f"stage {index + 1} ({type(stage).__name__.lower()})"):
            _check_place(stage, stages[:index])
            _check_stage(stage)
            if width and width_taken(stage) not in (None, width):
                raise ModelError(f"it takes {width_taken(stage)} features, but the stage before it gives {width}")
            width = width_given(stage) or width
            limits.check("its width", max(width or 0, width_taken(stage) or 0), limits.MOST_FEATURES)


def _check_place(stage: Stage, before: tuple[Stage, ...]) -> None:
    if isinstance(stage, Embedding) and before:
        raise ModelError("an embedding must come first")
    if isinstance(stage, Recurrent | Pooling) and any(isinstance(earlier, Pooling) for earlier in before):
        raise ModelError("it needs a sequence, but an earlier 'last' or 'final' kept only one step")
    if isinstance(stage, Pooling) and stage.keep == "final" and not (before and isinstance(before[-1], Recurrent)):
        raise ModelError("'final' must directly follow an LSTM")


def _check_stage(stage: Stage) -> None:
    match stage:
        case Embedding():
            check_shape("the table", stage.table, ("tokens", "width"))
        case Dense():
            check_shape("weights", stage.weights, ("outputs", "inputs"))
            if stage.bias is not None:
                check_shape("bias", stage.bias, (len(stage.weights),))
        case Activation():
            _check_activation(stage, FUNCTIONS)
        case Pooling():
            _check_choice("the step to keep", stage.keep, ("last", "final"))
        case Recurrent():
            _check_layer(stage)
        case _:
            raise ModelError("it is not a stage")


def _check_activation(activation: Activation, functions: tuple[str, ...]) -> None:
    if not isinstance(activation, Activation):
        raise ModelError(f"{activation!r} is not an activation")
    _check_choice("the activation", activation.function, functions)
    for value in (activation.alpha, activation.beta):
        if not _is_number(value):
            raise ModelError(f"{activation.function} has the parameter {value!r}, but needs a finite number")


def _check_layer(layer: Recurrent) -> None:
    _check_choice("the merge mode", layer.merge, get_args(Merge))
    _check_choice("reverse_output", layer.reverse_output, (True, False))
    if len(layer.cells) not in (1, 2) or not all(isinstance(cell, Cell) for cell in layer.cells):
        raise ModelError("a layer needs one or two cells")
    for cell in layer.cells:
        _check_cell(cell)
    first, last = layer.cells[0], layer.cells[-1]
    check_shape("the second cell's input_weights", last.input_weights, ("rows", first.input_weights.shape[1]))
    if layer.merge != "concat" and first.output_size != last.output_size:
        raise ModelError(f"outputs of width {first.output_size} and {last.output_size} can't merge by {layer.merge}")


def _check_cell(cell: Cell) -> None:
    _check_choice("backward", cell.backward, (True, False))
    _check_choice("derived_gate", cell.derived_gate, (None, "input", "forget"))
    check_shape("recurrent_weights", cell.recurrent_weights, ("gates * cells", "outputs"))
    hidden, rows = cell.hidden_size, cell.hidden_size * cell.gates
    limits.check("the number of cells", hidden, limits.MOST_CELLS)
    output = hidden if cell.projection is None else cell.output_size
    check_shape("recurrent_weights", cell.recurrent_weights, (rows, output))
    check_shape("input_weights", cell.input_weights, (rows, "inputs"))
    check_shape("bias", cell.bias, (rows,))
    optional: dict[str, Shape] = {
        "peepholes": (rows - hidden,),
        "norm_weights": (rows,),
        "projection": (output, hidden),
        "projection_bias": (output,),
    }
    for name, shape in optional.items():
        if getattr(cell, name) is not None:
            check_shape(name, getattr(cell, name), shape)
    if cell.projection is None and (cell.projection_bias is not None or cell.projection_clip is not None):
        raise ModelError("a projection's bias or clip needs its weights")
    for name in ("gate_clip", "cell_clip", "projection_clip"):
        clip = getattr(cell, name)
        if clip is not None and not (_is_number(clip) and clip > 0):
            raise ModelError(f"{name} is {clip!r}, but must be a positive number")
    for activation in (cell.gate_activation, cell.candidate_activation, cell.output_activation):
        _check_activation(activation, ELEMENTWISE_FUNCTIONS)


def _check_stored_state(spec: Spec) -> None:
    if spec.initial_h is not None or spec.initial_c is not None:
        h_width, c_width = spec.state_widths
        check_shape("the stored h", spec.initial_h, (len(spec.cells), "batch", h_width))
        assert spec.initial_h is not None
        check_shape("the stored c", spec.initial_c, (*spec.initial_h.shape[:2], c_width))


def _check_masking(spec: Spec) -> None:
    if spec.masking is None:
        return
    if isinstance(spec.masking, Masking) and spec.masking.value is None and not spec.pooled:
        _check_choice("the output of a padded step", spec.masking.output, ("zero",))
        return
    if not isinstance(spec.masking, Masking) or not _is_number(spec.masking.value):
        raise ModelError(f"a mask needs a finite value, not {spec.masking!r}")
    _check_choice("the output of a hidden step", spec.masking.output, ("repeat", "zero"))
    if Pooling("last") in spec.stages:
        raise ModelError("with a mask, the last step may be hidden; use 'final' instead of 'last'")
    if any(layer.reverse_output for layer in spec.layers[:-1]):
        raise ModelError("a mask can't pass through a layer that leaves its output reversed, as go_backwards does")
