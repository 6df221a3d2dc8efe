"""Puts a program's header and source together."""

from __future__ import annotations

import textwrap
import zlib
from typing import NamedTuple

from lstmext import __version__, limits
from lstmext.backends.codegen.interface import Interface, using_all
from lstmext.backends.codegen.javascript import with_module
from lstmext.backends.codegen.literals import quoted
from lstmext.backends.codegen.operations import Functions, PassWriter
from lstmext.backends.codegen.placement import Placement, Rows
from lstmext.backends.codegen.rendering import helpers_for, indented, mentions, render, template
from lstmext.backends.codegen.weights import PANEL, TILE
from lstmext.backends.codegen.weights_file import WeightsFile
from lstmext.errors import InputError
from lstmext.ir.program import Pass, Program

FEW_WEIGHTS = 2048  # in a model this small, with narrow cells, the widest vectors only slow each division


class CodeOptions(NamedTuple):
    name: str
    max_steps: int
    weights_file: bool
    with_javascript: bool


class Provenance(NamedTuple):
    """What a header tells of the model besides its program."""

    file_name: str | None
    rate: float | None
    frame: int | None
    hop: int | None


class Footprint(NamedTuple):
    """These are in bytes."""

    weights: int
    session: int
    small_weights: int
    small_session: int
    is_loaded: bool  # The weights come from a file, and so are copied to RAM.
    most_steps: int | None  # This is given if it sets a session's size.

    def __str__(self) -> str:
        weights, session, small_weights, small_session = (f"{size / 1000:,.1f} KB" for size in self[:4])
        memory = "RAM once loaded," if self.is_loaded else "flash"
        lines = [
            f"On a microcontroller, the weights take {small_weights} of {memory} and a session {small_session} of RAM.",
            f"On a CPU with vectors, they take {weights} and {session}. The code and its stack are not counted.",
        ]
        if self.most_steps:
            lines.append(f"A session has room for {self.most_steps:,} steps, as --max-steps says.")
        return "\n".join(lines)


def write_program(program: Program, options: CodeOptions, origin: Provenance) -> tuple[dict[str, bytes], Footprint]:
    """Return the files of a program in float32, by their suffixes."""
    interface = Interface(program, options.name, options.max_steps)
    values, sections, places = _write_code(program, interface, options.name, options.weights_file)
    weights, session = places.weights, places.session
    sizes_in_bytes = weights.size(False), session.size(False), weights.size(True), session.size(True)
    is_capped = not interface.forward and values["most_steps"] == options.max_steps
    footprint = Footprint(*sizes_in_bytes, options.weights_file, options.max_steps if is_capped else None)
    values |= origin._asdict() | {"footprint": textwrap.indent(str(footprint), " * ")}
    values["source"] = quoted(origin.file_name) if origin.file_name else "weights in memory"
    values["rate"] = origin.rate and (int(origin.rate) if origin.rate % 1 == 0 else origin.rate)
    files = {}
    if options.weights_file:
        # The fingerprint hashes code with a fixed name, so that a weights file suits code of any name.
        facts, code, _ = _write_code(program, Interface(program, "model", options.max_steps), "model", True)
        sizes = [str(facts[fact]) for fact in ("port_sizes", "cells", "h_width", "c_width", "stored_rows", "panel")]
        file = WeightsFile(places.weights.floats(), [*sizes, *code.values(), template("loader.c")])
        values |= file.values()
        sections["loader"], files[".weights"] = render(template("loader.c"), values), file.contents
    sections["target"] = render(template("target.c"), values)
    values["header_hash"] = zlib.crc32(render(template("header.h"), values | {"header_hash": 0}).encode())
    texts = {".h": render(template("header.h"), values), ".c": render(template("source.c"), values | sections)}
    if options.with_javascript:
        texts = with_module(texts, program, interface, values)
    return {suffix: f"{text}\n".encode("ascii") for suffix, text in texts.items()} | files, footprint


def _write_code(
    program: Program, interface: Interface, name: str, weights_file: bool
) -> tuple[dict[str, object], dict[str, str], Placement]:
    """Return the templates' values, the sections of the source that depend on the model, and where all lies."""
    places = Placement(program, interface, weights_file)
    if places.spoils_x():
        places = Placement(program, interface, weights_file, holds_y=True)
    values = _facts(program) | interface.values() | {"name": name, "NAME": name.upper()}
    values |= {"piece": places.piece} | _weights_values(name, weights_file)

    functions = Functions(program, values)
    passes = dict(
        _write_pass(number, one, interface, places, functions) for number, one in enumerate(program.passes, 1)
    )
    session, weights = places.session, places.weights
    what = f"with max_steps={interface.max_steps}, a session's size in bytes"
    limits.check(what, session.size(False), limits.MOST_SESSION_BYTES, InputError)
    if program.initial_h is not None and program.initial_c is not None:
        for part, state in (("initial_h", program.initial_h), ("initial_c", program.initial_c)):
            values[part] = weights.add(part, state.swapaxes(0, 1))

    afresh = ["clear_memory(session);"] if session.memory and not interface.forward else []
    body = [*interface.checks(), *afresh, *passes, *_finish_outputs(program, interface, places)]
    values |= {
        "body": indented(using_all(list(interface.parameters), body)),
        "scratch": indented(session.scratch(name.upper()), 2),
        "memory": indented(session.memory, 2),
        "memory_fills": indented(session.fills),
    }
    sections = {"stages": "\n\n".join(functions.texts), "passes": "\n\n".join(passes.values())}
    sections["driver"] = render(template("driver.c"), values)
    sections |= {"helpers": helpers_for("\n".join(sections.values())), "weights": weights.definitions()}
    for fact, macro in (("has_infinities", "UNBOUNDED"), ("has_long_sums", "AS_WRITTEN")):
        values[fact] = any(macro in text for text in sections.values())
    return values, sections, places


def _weights_values(name: str, weights_file: bool) -> dict[str, object]:
    return {
        "weights_file": weights_file,
        "for_weights": f"const {name}_session *session, " * weights_file,
        "reset_parameters": f"{name}_session *session" + f", const {name}_weights *weights" * weights_file,
        "reset_arguments": "session" + ", weights" * weights_file,
    }


def _write_pass(
    number: int, one: Pass, interface: Interface, places: Placement, functions: Functions
) -> tuple[str, str]:
    """Return the C that calls a pass, and its function, which takes only those arguments that it uses."""
    writer = PassWriter(one, interface, places, functions)
    for op in one.ops:
        writer.add(op)
    if (held := places.held_y) and not held.stored and writer.timed:
        writer.copy(Rows("y", held.stride), held, held.stride)

    stages = [op.stage + 1 for op in one.ops]
    span = f"stage {stages[0]}" if len(set(stages)) == 1 else f"stages {min(stages)} to {max(stages)}"
    direction = "Once" if not writer.timed else "Backward" if one.backward else "Forward"
    total, name = interface.count(one.clock), f"pass_{number}"
    code = "\n".join([total, *writer.before, *writer.each, *writer.after])
    used = {argument: declared for argument, declared in interface.parameters.items() if mentions(code, argument)}
    values = {
        "description": f"{direction}, in {span}",
        "stage": name,
        "parameters": ", ".join(used.values()),
        "timed": writer.timed,
        "backward": one.backward,
        "total": total,
        "before": indented(writer.before),
        "each": indented(writer.each, 1 + writer.timed),
        "after": indented(writer.after),
    }
    return f"{name}({', '.join(used)});", render(template("pass.c"), values)


def _finish_outputs(program: Program, interface: Interface, places: Placement) -> list[str]:
    lines = []
    for number, (port, clock, filled) in enumerate(program.outputs):
        y, width = interface.of_output("y", number), port.width
        if (held := places.held_y) and held.stored:
            lines.append(f"copy_rows({y}, {width}, {held.array}, {width}, {interface.count(clock)}, {width});")
        if filled != clock and filled.input is not None:  # the vector comes from one step, which x may lack
            lines.append(f"if ({interface.count(filled)} == 0) fill({y}, {width}, 0);")
    return lines


def _facts(program: Program) -> dict[str, object]:
    stored_rows = 0 if program.initial_h is None else program.initial_h.shape[1]
    return {
        "version": __version__,
        "summary": "\n".join(f" * {number:3} {stage.description}" for number, stage in enumerate(program.stages, 1)),
        "panel": PANEL,
        "tile": TILE,
        "fills_wide_vectors": max(program.state_widths) > PANEL // 2 or program.parameter_count > FEW_WEIGHTS,
        "cells": program.cells,
        "h_width": program.state_widths[0],
        "c_width": program.state_widths[1],
        "forward": not program.looks_ahead,
        "looks_ahead": program.looks_ahead,
        "takes_lengths": program.takes_lengths,
        "stored_rows": stored_rows,
        "several_rows": stored_rows > 1,
    }
