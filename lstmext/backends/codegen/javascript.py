"""The ES module that calls a model's C once it is WebAssembly, its types, and what the C exports for it."""

from __future__ import annotations

import json
import zlib
from collections.abc import Mapping

from lstmext.backends.codegen.interface import Interface, using_all
from lstmext.backends.codegen.rendering import indented, render, template
from lstmext.ir.program import Port, Program


def build_command(name: str) -> str:
    return f"clang --target=wasm32-wasi -O3 -msimd128 -nostartfiles -Wl,--no-entry,-s {name}.c -o {name}.wasm"


def with_module(
    texts: Mapping[str, str], program: Program, interface: Interface, facts: Mapping[str, object]
) -> dict[str, str]:
    """Return the texts by their suffixes, with those for JavaScript. `facts` are the values of the C's templates."""
    inputs, outputs = ([one.port for one in ports] for ports in (program.inputs, program.outputs))
    parameters = [
        f"{interface.of_input('x', at)}: {'Int32Array' if port.kind == 'tokens' else 'Float32Array'}"
        for at, port in enumerate(inputs)
    ]
    steps = [interface.of_input("steps", at) for at, port in enumerate(inputs) if port.kind != "vector"]
    counts = [
        f"if (output == {at}) return {interface.count(one.clock)};"
        for at, one in enumerate(program.outputs)
        if one.port.kind != "vector"
    ]
    first, frame, hop = inputs[0], facts["frame"], facts["hop"]
    values = {
        **facts,
        "frames_samples": len(inputs) == 1 and first.width == frame and isinstance(hop, int) and hop <= first.width,
        "js_tokens": json.dumps([one.tokens for one in program.inputs]),
        "command": build_command(str(facts["name"])),
        "inputs": _described(inputs),
        "outputs": _described(outputs),
        **{f"js_{name}": json.dumps(facts[name]) for name in ("rate", "frame", "hop")},
        "js_looks_ahead": json.dumps(f"this model {program.looks_ahead}, so it can't stream; use run"),
        "js_fingerprint": zlib.crc32("".join(texts.values()).encode()) >> 1,
        "typed_parameters": ", ".join(parameters),
        "typed_result": "Floats" if len(outputs) == 1 else f"[{', '.join(['Floats'] * len(outputs))}]",
        "count_parameters": ", ".join(f"size_t {name}" for name in ("output", *steps)),
        "count_body": indented(using_all(["output", *steps], [*counts, "return 1;"])),
    }
    exports = render(template("exports.c"), values)
    module = {suffix: render(template(f"module{suffix}"), values) for suffix in (".mjs", ".d.mts")}
    return {**texts, ".c": f"{texts['.c']}\n\n{exports}", **module}


def _described(ports: list[Port]) -> str:
    return json.dumps([{"name": port.name, "kind": port.kind, "width": port.width} for port in ports])
