"""A program in the terms of src_c/include/lstmext.h: each of its structs as a dict, with the fields in order."""

from __future__ import annotations

import math
from typing import Any, NamedTuple, get_args

import numpy as np

from lstmext.arrays import Array
from lstmext.ir import program as ops
from lstmext.ir.clocks import Clock
from lstmext.ir.fourier import Fourier
from lstmext.ir.program import Anchor, Part, Primitive, Program, Role, Taps
from lstmext.ir.quantised import Quantised
from lstmext.ir.stages import FUNCTIONS, IDENTITY, Activation, Cell, CellKind, Operation, PadMode
from lstmext.ir.unreachable import assert_never

Struct = dict[str, Any]
MATRICES = ("weights", "recurrent_weights", "projection")
ARRAYS = (*MATRICES, "bias", "reset_bias", "peepholes", "norm_weights", "projection_bias", "indices")


class Sweep(NamedTuple):
    phase: int
    clock: int
    backward: bool
    steps_for_y: int  # -1 for all
    ops: list[tuple[Struct, dict[str, Array | Quantised | None]]]


class Description(NamedTuple):
    outline: Struct
    memory: Array
    clocks: list[Struct]
    constants: list[Array]  # each (rows, width)
    outputs: list[tuple[int, int, int]]
    passes: list[Sweep]


def describe(program: Program) -> Description:
    clocks = {clock: number for number, clock in enumerate(program.clocks)}
    passes = [
        Sweep(
            phase,
            clocks[one.clock],
            one.backward,
            -1 if (steps := one.steps_for_y) is None else steps,
            [_op(op, op in program.for_state, clocks) for op in one.ops],
        )
        for phase, together in enumerate(program.phases)
        for one in together
    ]
    buffers = {buffer for one in program.passes for op in one.ops for buffer in op.written}
    outline = {
        "clocks": len(clocks),
        "constants": len(program.constants),
        "outputs": len(program.outputs),
        "passes": len(passes),
        "ops": sum(len(one.ops) for one in passes),
        "stages": len(program.stages),
        **{f"{role}_slots": len({one.number for one in buffers if one.role == role}) for role in ("run", "between")},
        "memory": program.memory.size,
    }
    constants = [np.reshape(one.values, (-1, one.width)) for one in program.constants if one.values is not None]
    outputs = [(one.port.width, clocks[one.clock], clocks[one.filled]) for one in program.outputs]
    return Description(outline, program.memory, list(map(_clock, clocks)), constants, outputs, passes)


def _clock(clock: Clock) -> Struct:
    return vars(clock) | {
        "input": -1 if clock.input is None else clock.input,
        "most": np.iinfo(np.int64).max if clock.most is None else clock.most,
    }


def _part(part: Part | None = None) -> Struct:
    if part is None:
        return {"role": 0, "number": 0, "column": 0, "width": 0}
    role = get_args(Role).index(part.buffer.role)
    return {"role": role, "number": part.buffer.number, "column": part.column, "width": part.width}


def _activation(activation: Activation) -> Struct:
    return {"function": FUNCTIONS.index(activation.function), "alpha": activation.alpha, "beta": activation.beta}


def _operation(name: str) -> int:
    return get_args(Operation).index({"sum": "add", "max": "maximum", "argmax": "maximum"}.get(name, name))


def _taps(taps: Taps) -> Struct:
    return taps._asdict() | {"anchor": get_args(Anchor).index(taps.anchor), "mode": get_args(PadMode).index(taps.mode)}


def _cell(cell: Cell) -> Struct:
    return {
        "kind": get_args(CellKind).index(cell.kind),
        "coupling": (None, "input", "forget").index(cell.derived_gate),
        **{name: _activation(getattr(cell, f"{name}_activation")) for name in ("gate", "candidate", "output")},
        **{name: getattr(cell, name) or math.inf for name in ("gate_clip", "cell_clip", "projection_clip")},
    }


def _transform(fourier: Fourier, dtype: np.dtype[Any]) -> Struct:
    """The kernel wants the roots, and then half of the window."""
    return {
        "fourier": {"size": fourier.size, "cosines": fourier.cosines, "sines": fourier.sines},
        "weights": np.concatenate([fourier.roots().ravel(), fourier.window / 2]).astype(dtype),
    }


_UNUSED: Struct = {
    **dict.fromkeys(("primitive", "stage", "for_state"), 0),
    **dict.fromkeys(("source", "target", "other"), _part()),
    **dict.fromkeys(("groups", "size", "inner", "index_count", "operation"), 0),
    "activation": _activation(IDENTITY),
    **dict.fromkeys(("logarithm", "argmax", "epsilon"), 0),
    "taps": _taps(Taps()),
    **dict.fromkeys(("clock", "pitch", "hop", "one_step", "step"), 0),
    **dict.fromkeys(("keys", "values"), _part()),
    **dict.fromkeys(("key_clock", "causal", "memory"), 0),
    **{name: [_part(), _part()] for name in ("initial", "final")},
    "cell": _cell(Cell(np.empty(0), np.empty(0), np.empty(0))),
    "projected": 0,
    "fourier": {"size": 0, "cosines": 0, "sines": 0},
}


def _op(op: Primitive, for_state: bool, clocks: dict[Clock, int]) -> tuple[Struct, dict[str, Array | Quantised | None]]:
    common = {"primitive": get_args(Primitive).index(type(op)), "stage": op.stage, "for_state": for_state}
    own = _own_fields(op, clocks)
    arrays = {name: own.pop(name, None) for name in ARRAYS}
    common["index_count"] = 0 if arrays["indices"] is None else arrays["indices"].size
    spec = _UNUSED | common | {"source": _part(op.source), "target": _part(op.target)} | own
    return spec, {name: None if array is None else _contiguous(array) for name, array in arrays.items()}


def _contiguous(array: Array | Quantised) -> Array | Quantised:
    if isinstance(array, Quantised):
        return Quantised(*map(np.ascontiguousarray, (array.values, array.scales, array.input_scales)))
    return np.ascontiguousarray(array)


def _own_fields(op: Primitive, clocks: dict[Clock, int]) -> Struct:
    match op:
        case ops.Read():
            places = {"clock": clocks[op.clock], "pitch": op.pitch, "hop": op.hop}
            return {"other": _part(op.tokens), "taps": _taps(op.taps), **places}
        case ops.Write():
            return {"one_step": op.step is not None, "step": op.step or 0}
        case ops.Copy():
            return {}
        case ops.Gather():
            return {"indices": op.indices}
        case ops.LookUp():
            return {"other": _part(op.table), "size": op.rows}
        case ops.Product():
            sizes = {"groups": op.count, "size": op.weights.shape[1], "inner": len(op.weights)}
            weights = _transform(op.fourier, op.weights.dtype) if op.fourier else {"weights": op.weights}
            return {"bias": op.bias, "indices": op.windows and op.windows.runs(), **weights, **sizes}
        case ops.Channelwise(windows=(starts, channels)):
            sizes = {"groups": len(starts), "size": starts.shape[1], "inner": channels}
            return {"operation": _operation(op.operation), "weights": op.weights, "indices": starts, **sizes}
        case ops.Attend():
            parts = {"keys": _part(op.keys), "values": _part(op.values), "other": _part(op.mask)}
            sizes = {"groups": op.heads, "size": op.keys.width // op.heads, "inner": op.values.width // op.heads}
            timing = {"clock": clocks[op.clock], "key_clock": clocks[op.key_clock], "causal": op.causal}
            return {"weights": op.additive, **parts, **sizes, **timing}
        case ops.Apply():
            return {"activation": _activation(op.activation)}
        case ops.Combine():
            return {"other": _part(op.other), "operation": _operation(op.operation)}
        case ops.ReduceGroups():
            sizes = {"groups": op.target.width, "size": op.size}
            return {"operation": _operation(op.operation), "argmax": op.operation == "argmax", **sizes}
        case ops.Normalize():
            sizes = {"size": len(op.weights), "groups": op.source.width // len(op.weights)}
            return {"weights": op.weights, "bias": op.bias, "epsilon": op.epsilon, **sizes}
        case ops.SoftmaxGroups():
            return {"logarithm": op.logarithm, "size": op.source.width // op.groups, "groups": op.groups}
        case ops.Recall():
            return {"taps": _taps(Taps(op.taps, dilation=op.dilation)), "memory": op.memory}
        case ops.Accumulate():
            return {"operation": _operation(op.operation), "memory": op.memory, "final": [_part(op.final), _part()]}
        case ops.Recur():
            return {name: getattr(op.cell, name, None) for name in ARRAYS} | {
                "weights": None if op.projected else op.cell.input_weights,
                "projected": op.projected,
                "other": _part(op.mask),
                "size": op.cell.hidden_size,
                "inner": op.index,
                "memory": op.memory or 0,
                "initial": [_part(op.initial_h), _part(op.initial_c)],
                "final": [_part(op.final_h), _part(op.final_c)],
                "cell": _cell(op.cell),
            }
        case _:
            assert_never(op)
