"""Puts a model's header and source together."""

from __future__ import annotations

import os
from dataclasses import replace
from urllib.parse import quote

from lstmext import __version__, limits
from lstmext.backends.codegen.literals import literal
from lstmext.backends.codegen.rendering import helpers_for, render, template
from lstmext.backends.codegen.stages import PANEL, TILE, UNIT_GRAIN, Rows, StageWriter, columns_of, round_up
from lstmext.backends.masking import blank_output
from lstmext.errors import InputError
from lstmext.ir.spec import NORM_EPSILON, Pooling, Recurrent, Spec
from lstmext.ir.summary import describe_stage, parameter_count

CACHED_WEIGHTS = 1 << 14  # a model this small gains nothing from long blocks, and may be meant for little memory


def write_program(spec: Spec, name: str, max_steps: int, file_name: str | None) -> tuple[str, str]:
    """The header and the source, of a spec in float32."""
    mask = spec.masking.value if spec.masking else None
    if mask is None or (spec.tokens and (mask % 1 or abs(mask) >= 2**31)):
        spec = replace(spec, masking=None)  # the C takes no padding, and no token can equal such a mask
    block = TILE * (1 if parameter_count(spec) <= CACHED_WEIGHTS else 8)
    room = block if spec.forward else max_steps
    values = _facts(spec) | {"name": name, "NAME": name.upper(), "block": block, "room": room}
    # A file's name is the only text that a user supplies. Quoted, it can't end a comment or a line.
    values["source"] = f'"{quote(os.fsencode(file_name), safe=" ")}"' if file_name else "weights in memory"

    writer = StageWriter(values, Rows("x", "odd", spec.input_size, spec.input_size), room)
    values |= _write_stages(spec, writer)
    if spec.initial_h is not None and spec.initial_c is not None:
        writer.add_arrays("initial_", h=spec.initial_h.swapaxes(0, 1), c=spec.initial_c.swapaxes(0, 1))
    if spec.masking and not spec.pooled:
        writer.add_arrays("blank_", y=blank_output(spec))

    h_width, c_width = spec.state_widths
    scratch = writer.room | {"sums": min(block, room) * max(map(columns_of, spec.cells))}
    scratch |= {"padded_h": round_up(h_width, PANEL), "padded_c": round_up(c_width, UNIT_GRAIN)}
    unmasked = room * (1 if spec.tokens else spec.input_size) if spec.masking else 0
    size = 4 * (sum(scratch.values()) + unmasked + len(spec.cells) * (h_width + c_width))
    limits.check(f"with max_steps={max_steps}, a session's size in bytes", size, limits.MOST_SESSION_BYTES, InputError)
    values |= scratch | {"size": f"{-(-size // 1024):,} KiB"}

    stages, driver = "\n\n".join(writer.functions), render(template("driver.c"), values)
    values |= {"stages": stages, "driver": driver, "weights": "\n\n".join(writer.arrays)}
    values["helpers"] = helpers_for(stages + driver, values)
    return render(template("header.h"), values) + "\n", render(template("source.c"), values) + "\n"


def _write_stages(spec: Spec, writer: StageWriter) -> dict[str, object]:
    """Returns the values that tell the driver how to call them."""
    final, top = Pooling("final") in spec.stages, spec.layers[-1]
    for number, stage in enumerate(spec.stages[: spec.head_start], 1):
        writer.add(number, stage)
        if isinstance(stage, Recurrent) and not (final and number == spec.head_start):
            writer.add_merge(number, stage)
    values: dict[str, object] = {
        "body": writer.take_calls(),
        "body_output": writer.rows.buffer,
        "body_stride": writer.rows.stride,
    }

    writer.rows, writer.steps = writer.rows._replace(pointer="in"), 1 if spec.pooled else writer.steps
    if final:
        writer.take_final(top)
        writer.add_merge(spec.head_start, top)
    for number, stage in enumerate(spec.stages[spec.head_start :], spec.head_start + 1):
        writer.add(number, stage)
    return values | {"head": writer.take_calls(), "result": writer.rows.pointer, "result_stride": writer.rows.stride}


def _facts(spec: Spec) -> dict[str, object]:
    masking, stored_rows = spec.masking, 0 if spec.initial_h is None else spec.initial_h.shape[1]
    repeats, mask = masking and masking.output == "repeat", masking.value if masking else None
    return {
        "version": __version__,
        "summary": "\n".join(f" *   {describe_stage(stage)}" for stage in spec.stages),
        "panel": PANEL,
        "tile": TILE,
        "norm_epsilon": literal(NORM_EPSILON),
        "input_type": "int32_t" if spec.tokens else "float",
        "tokens": spec.tokens,
        "inputs": spec.input_size,
        "outputs": spec.output_size,
        "cells": len(spec.cells),
        "h_width": spec.state_widths[0],
        "c_width": spec.state_widths[1],
        "forward": spec.forward,
        "pooled": spec.pooled,
        "last": Pooling("last") in spec.stages,
        "final": Pooling("final") in spec.stages,
        "projected": any(cell.projection is not None for cell in spec.cells),
        "reverse_output": spec.layers[-1].reverse_output,
        "stored_rows": stored_rows,
        "several_rows": stored_rows > 1,
        "masked": masking,
        "mask": None if mask is None else str(int(mask)) if spec.tokens else literal(mask),
        "repeats": repeats,
        "holds_output": repeats and spec.forward and not spec.pooled,
    }
