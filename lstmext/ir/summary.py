"""Describes a spec in words."""

from dataclasses import fields

import numpy as np

from lstmext.arrays import Array
from lstmext.ir.spec import SIGMOID, TANH, Activation, Cell, Dense, Embedding, Masking, Pooling, Recurrent, Spec, Stage


def parameter_count(stage: Spec | Stage | Cell) -> int:
    if isinstance(stage, Spec):
        return sum(map(parameter_count, stage.stages))
    if isinstance(stage, Recurrent):
        return sum(map(parameter_count, stage.cells))
    values = (getattr(stage, field.name) for field in fields(stage))
    return sum(value.size for value in values if isinstance(value, np.ndarray))


def stage_flops(spec: Spec, steps: int, rows: int) -> list[int]:
    """Of each stage's matrix products, for `steps` in all rows together. A pooled model's head runs once a row."""
    flops = []
    for index, stage in enumerate(spec.stages):
        matrices: list[Array | None] = [stage.weights] if isinstance(stage, Dense) else []
        for cell in stage.cells if isinstance(stage, Recurrent) else ():
            matrices += [cell.input_weights, cell.recurrent_weights, cell.projection]
        runs = rows if spec.pooled and index >= spec.head_start else steps
        flops.append(2 * runs * sum(matrix.size for matrix in matrices if matrix is not None))
    return flops


def name_stage(stage: Stage) -> str:
    return describe_stage(stage).partition(":")[0]


def describe_spec(spec: Spec) -> str:
    layout = {True: "batch-first", False: "time-major", None: "not recorded; time-major unless --batch-first"}
    rows = [(describe_stage(stage), parameter_count(stage)) for stage in spec.stages]
    rows.append(("total", sum(count for _, count in rows)))
    width = max(len(text) for text, count in rows if count)
    lines = [
        f"input   {f'tokens 0..{spec.tokens - 1}' if spec.tokens else f'{spec.input_size} features'} for each step",
        f"output  {spec.output_size} features for each {'sequence' if spec.pooled else 'step'}",
        f"layout  {layout[spec.batch_first]}",
        f"dtype   {spec.dtype}",
        f"state   starts {'at zero' if spec.initial_h is None else 'as the file stores it'}",
        *([_describe_masking(spec.masking)] if spec.masking else []),
        f"stream  {'yes' if spec.forward else 'no: it reads time backwards'}",
        "",
        *(f"{text:{width}}  {count:>11,} parameters" if count else text for text, count in rows),
    ]
    return "\n".join(lines)


def _describe_masking(masking: Masking) -> str:
    if masking.value is None:
        return "padding gives what the head makes of zeros"
    return f"mask    hides steps that equal {masking.value:g}"


def describe_stage(stage: Stage) -> str:
    match stage:
        case Embedding(table=table):
            return f"embedding {len(table)} tokens -> {table.shape[1]}"
        case Dense(weights=weights):
            return f"dense {weights.shape[1]} -> {len(weights)}"
        case Activation():
            return _describe_activation(stage)
        case Pooling(keep=keep):
            return "last step" if keep == "last" else "final h"
    options = [" / ".join(dict.fromkeys(map(describe_cell, stage.cells)))]
    options += ["bidirectional"] if len(stage.cells) == 2 else ["backward"] * stage.cells[0].backward
    options += [f"merged by {stage.merge}"] * (stage.merge != "concat") + ["output reversed"] * stage.reverse_output
    return f"lstm {stage.cells[0].input_weights.shape[1]} -> {stage.output_size}: {', '.join(options)}"


def _describe_activation(activation: Activation) -> str:
    parameters = f"({activation.alpha:g}, {activation.beta:g})" if activation.alpha or activation.beta else ""
    return activation.function + parameters


def describe_cell(cell: Cell) -> str:
    activations = (cell.gate_activation, cell.candidate_activation, cell.output_activation)
    options = {
        f"{cell.hidden_size} cells": True,
        f"projected to {cell.output_size}": cell.projection is not None,
        "peepholes": cell.peepholes is not None,
        "layer norm": cell.norm_weights is not None,
        f"coupled {cell.derived_gate} gate": cell.derived_gate,
        f"gate clip {cell.gate_clip or 0:g}": cell.gate_clip,
        f"cell clip {cell.cell_clip or 0:g}": cell.cell_clip,
        f"projection clip {cell.projection_clip or 0:g}": cell.projection_clip,
        " ".join(map(_describe_activation, activations)): activations != (SIGMOID, TANH, TANH),
    }
    return ", ".join(text for text, present in options.items() if present)
