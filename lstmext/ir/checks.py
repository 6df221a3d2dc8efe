"""Vouches for a spec. The C engine trusts every size in one that `prepare` returns."""

from __future__ import annotations

from dataclasses import fields, is_dataclass, replace
from typing import Any, get_args

import numpy as np
from numpy.typing import DTypeLike

from lstmext import limits
from lstmext.arguments import check_flag
from lstmext.arrays import real_array
from lstmext.errors import InputError, ModelError
from lstmext.ir.fields import check_choice, check_count, check_number, check_shape, quantised_weight, weight
from lstmext.ir.quantised import Precision, Quantised
from lstmext.ir.spec import LengthRule, Node, Spec
from lstmext.ir.stages import Input, Select
from lstmext.options import Options


def prepare(
    spec: Spec, dtype: DTypeLike | None = None, batch_first: bool | None = None, needs_a_layer: bool = True
) -> Spec:
    """Apply the user's overrides and return a checked spec that owns its weights, in the compute type."""
    if needs_a_layer and not spec.layers:
        raise ModelError("the model has no LSTM layer, nor a GRU or plain RNN")
    check_choice("the element type", spec.dtype, ("float32", "float64"))
    check_choice("batch_first", spec.batch_first, (True, False, None))
    if not isinstance(spec.columns, tuple) or not all(isinstance(name, str) for name in spec.columns):
        raise ModelError("the names of its columns are damaged")
    check_choice("stateful", spec.stateful, (True, False))
    check_choice("dequantised", spec.dequantised, (True, False))
    check_choice("the precision", spec.precision, (*get_args(Precision), None))
    check_choice("the rule for lengths", spec.length_rule, get_args(LengthRule))
    check_choice("needs_state", spec.needs_state, (True, False))
    check_choice("is_plug_in", spec.is_plug_in, (True, False))
    if not isinstance(spec.options, Options):
        raise ModelError("its options are damaged")
    if spec.sample_rate is not None:
        check_number("the sample rate", spec.sample_rate, 1)
    if dtype is not None:
        spec = replace(spec, dtype=_compute_type(dtype))
    if batch_first is not None:
        spec = _with_layout(spec, check_flag("batch_first", batch_first))
    _check_network(spec)
    _check_stored_state(spec)
    with np.errstate(over="ignore"):
        return _with_own_weights(spec)


def _with_layout(spec: Spec, batch_first: bool | None) -> Spec:
    """Set the layout. A user who gives one has also said that the features come last."""
    nodes = (
        Node(replace(stage, channels_first=False)) if isinstance(stage, Input) and not reads else Node(stage, reads)
        for stage, reads in spec.nodes
    )
    return replace(spec, nodes=tuple(nodes), batch_first=batch_first)


def _compute_type(dtype: DTypeLike) -> Any:
    try:
        name = np.dtype(dtype).name
    except (TypeError, ValueError, SyntaxError):
        name = repr(dtype)
    if name not in ("float32", "float64"):
        hint = f"; for products in integers, pass precision={name!r}" * (name in ("int8", "int16"))
        raise InputError(f"dtype must be 'float32' or 'float64', or NumPy's types for them, not {name}{hint}")
    return name


def _check_network(spec: Spec) -> None:
    limits.check("the number of stages", len(spec.nodes) - len(spec.inputs), limits.MOST_STAGES)
    for name, count in (("inputs", len(spec.inputs)), ("outputs", len(spec.outputs))):
        limits.check(f"the number of {name}", count, limits.MOST_PORTS)
        if not count:
            raise ModelError(f"the model has no {name}")
    if not all(isinstance(node.stage, Input) for node in spec.nodes[: len(spec.inputs)]):
        raise ModelError("the model's inputs must come before its stages")
    values = spec.values
    for name, place in spec.outputs:
        check_count(f"the stage that gives {name}", place, 0, len(values) - 1)
        if values[place].kind == "tokens" or not isinstance(name, str):
            raise ModelError(f"the output {name} must have a name and hold real numbers")
    for place, given in enumerate(spec.inputs):
        if given.kind == "tokens" and not spec.tables[place]:
            raise ModelError(f"the input {given.name} holds tokens, but no embedding reads it")


def _check_stored_state(spec: Spec) -> None:
    if spec.initial_h is not None or spec.initial_c is not None:
        h_width, c_width = spec.state_widths
        check_shape("the stored h", spec.initial_h, (len(spec.cells), "batch", h_width))
        assert spec.initial_h is not None
        check_shape("the stored c", spec.initial_c, (*spec.initial_h.shape[:2], c_width))


def _with_own_weights(spec: Spec) -> Spec:
    copies: dict[object, Any] = {}  # by identity, so that a shared layer stays shared

    def owned(part: Any, name: str) -> Any:
        if isinstance(part, Node):
            return Node(owned(part.stage, name), part.reads)
        if type(part) is tuple:
            return tuple(owned(item, name) for item in part)
        key = tuple(map(id, vars(part).values())) if isinstance(part, Quantised) else id(part)  # a bundle shares arrays
        if key not in copies:
            copies[key] = copied(part, name)
        return copies[key]

    def copied(part: Any, name: str) -> Any:
        if isinstance(part, Select):
            return Select(part.indices.astype(np.int64))
        if isinstance(part, Quantised):
            return quantised_weight(name, part, spec.precision)
        if isinstance(part, np.ndarray):
            array = real_array(name, part, ModelError).astype(spec.dtype, order="C")
            array.flags.writeable = False
            return weight(f"{name} in {spec.dtype}", array, part.shape)
        if is_dataclass(part) and not isinstance(part, type):
            return replace(part, **{field.name: owned(getattr(part, field.name), field.name) for field in fields(part)})
        return part

    result: Spec = owned(spec, "")
    return result
