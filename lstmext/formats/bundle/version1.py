"""Format version 1: one chain of stages, with a mask for the whole of it."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

from lstmext.errors import ModelError
from lstmext.formats.bundle.records import DAMAGED, Record, Take, are_all, checked_spec, decode
from lstmext.formats.common.chain import chain_of
from lstmext.ir import stages
from lstmext.ir.fields import check_choice, check_shape
from lstmext.ir.spec import Node, Output, Spec
from lstmext.ir.stages import Stage


class _Masking(NamedTuple):
    value: float
    output: Any = "repeat"  # Only the last layer's masked steps are ever read.


def _activation(function: str, alpha: float = 0.0, beta: float = 0.0) -> Stage:
    is_softmax = function in ("softmax", "log_softmax")
    return stages.Softmax(function == "log_softmax") if is_softmax else stages.Activation(function, alpha, beta)


def _pooling(keep: str) -> Stage:
    check_choice("the step to keep", keep, ("last", "final"))
    return stages.LAST if keep == "last" else stages.FINAL


def _network(chain: tuple[Stage, ...], masking: object = None, **settings: Any) -> Spec:
    if not are_all(chain, Stage):
        raise ModelError(f"{DAMAGED}: it does not describe a model")
    for stage in chain:  # The width of x is read from these before the spec is checked.
        if isinstance(stage, stages.Dense):
            check_shape("weights", stage.weights, ("outputs", "inputs"))
        if isinstance(stage, stages.Recurrent):
            stage.check()
    spec = replace(chain_of(chain), **settings)
    if masking is None:
        return spec
    if not isinstance(masking, _Masking):
        raise ModelError(f"a mask needs a finite value, not {masking!r}")
    check_choice("the output of a masked step", masking.output, ("repeat", "zero"))
    nodes = [spec.nodes[0], Node(stages.Mask(masking.value), (0,))]
    for place, (stage, _) in enumerate(spec.nodes[1:]):
        source = len(nodes) - 1 if place else 0
        if isinstance(stage, stages.Recurrent):
            nodes.append(
                Node(replace(stage, masked=masking.output if stage is spec.layers[-1] else "zero"), (source, 1))
            )
        else:
            nodes.append(Node(stage, (source,)))
    return replace(spec, nodes=tuple(nodes), outputs=(Output("y", len(nodes) - 1),))


RECORDS = {
    "spec": Record(_network, "stages=chain dtype batch_first initial_h initial_c masking"),
    "masking": Record(_Masking, "value output"),
    "embedding": Record(stages.Embedding, "table"),
    "dense": Record(stages.Dense, "weights bias"),
    "activation": Record(_activation, "function alpha beta"),
    "pooling": Record(_pooling, "keep"),
    "recurrent": Record(stages.Recurrent, "cells merge reverse_output"),
    "cell": Record(
        stages.Cell,
        """input_weights recurrent_weights bias backward derived_gate peepholes norm_weights projection projection_bias
        gate_clip cell_clip projection_clip gate_activation candidate_activation output_activation""",
    ),
}


def read(model: Any, take: Take) -> Spec:
    return checked_spec(decode(model, RECORDS, take))
