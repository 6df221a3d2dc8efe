"""Describes a spec in words."""

from lstmext.ir.lowering import lower
from lstmext.ir.program import Inlet, Port, Program
from lstmext.ir.quantised import Quantised
from lstmext.ir.quantising import has_quantised_matrices, matrices_of
from lstmext.ir.spec import Spec
from lstmext.ir.stages import Stage

_MOST_LINES = 30
_WIDEST = 90  # a longer line does not push the others' counts out


def describe_spec(spec: Spec) -> str:
    program = lower(spec)
    layout = {
        True: "batch-first",
        False: "time-major",
        None: "not recorded; a batch needs --batch-first or --time-major",
    }
    idle = "" if has_quantised_matrices(spec) else ", but no matrix has a size that gains by it"
    start = "at zero" if spec.initial_h is None else "as the file stores it"
    lines = [
        *_ports("input ", "x", [(one.port, _contents(one)) for one in program.inputs]),
        *_ports("output", "y", [(one.port, f"{one.port.width} features") for one in program.outputs]),
        f"layout  {layout[spec.batch_first]}",
        *(f"        {one.from_the_files_shape}" for one in program.inputs if one.time_axis),
        f"dtype   {spec.dtype}" + ", with the file's weights dequantised" * spec.dequantised,
        *([f"weights {spec.precision}{idle}"] if spec.precision else []),
        *([f"sound   {spec.rate:g} Hz" + _knobs(spec)] if spec.rate else []),
        *([f"columns {', '.join(spec.columns)}"] if spec.columns else []),
        *([f"options {spec.options}"] if spec.options.given else []),
        f"state   {'must be given' if spec.needs_state else f'starts {start}'}"
        + ", and was carried between calls in training" * spec.stateful,
        f"stream  {f'no: it {program.looks_ahead}' if program.looks_ahead else 'yes'}",
        "",
    ]
    rows = _stage_rows(spec, program)
    width = max(len(text) for text, count in rows if count and len(text) <= _WIDEST)
    types = [_types(stage, spec) for stage, _ in spec.nodes[len(spec.inputs) :]]
    for (text, count), used in zip(rows, [*types, ""], strict=True):
        lines.append(f"{text:{width}}  {count:>11,} parameters  {used}".rstrip() if count else text)
    return "\n".join(lines)


def stage_lines(spec: Spec, program: Program) -> list[str]:
    """Return a line for each stage, or for the first and last ones if there are many."""
    lines, half = [text for text, _ in _stage_rows(spec, program)[:-1]], _MOST_LINES // 2
    return (
        lines
        if len(lines) <= _MOST_LINES + 1
        else [*lines[:half], f"... and {len(lines) - _MOST_LINES} more", *lines[-half:]]
    )


def _knobs(spec: Spec) -> str:
    count = spec.inputs[0].width - 1
    return f", with {count} knob{'s' * (count > 1)}" if spec.is_plug_in and count else ""


def _types(stage: Stage, spec: Spec) -> str:
    """Return the types that a stage's products use, or nothing if the model has no precision."""
    uses: dict[str, dict[str, None]] = {}
    for name, matrix in matrices_of(stage) if spec.precision else ():
        kind = matrix.values.dtype.name if isinstance(matrix, Quantised) else spec.dtype
        uses.setdefault(kind, {})[name.removesuffix("_weights")] = None
    return ", ".join(kind + f" ({', '.join(names)})" * (len(uses) > 1) for kind, names in uses.items())


def _contents(inlet: Inlet) -> str:
    if inlet.tokens:
        return f"tokens 0..{inlet.tokens - 1}"
    return f"{inlet.port.width} features" + (f" ({' x '.join(map(str, inlet.inner))})" if inlet.inner else "")


def _ports(title: str, letter: str, ports: list[tuple[Port, str]]) -> list[str]:
    lines = []
    for number, (port, contents) in enumerate(ports):
        name = f"{letter}{number} ({port.name}): " if len(ports) > 1 else ""
        built = f"; built for {port.steps} step{'s' * (port.steps > 1)}" if port.steps else ""
        lines.append(f"{title}  {name}{contents} for each {'sequence' if port.kind == 'vector' else 'step'}{built}")
    return lines


def _stage_rows(spec: Spec, program: Program) -> list[tuple[str, int]]:
    """Return each stage's text and parameter count. Unless they form a chain, stages show their numbers and wiring."""
    places = range(len(spec.inputs), len(spec.nodes))
    is_chain = len(spec.outputs) == 1 and all(spec.nodes[place].reads == (place - 1,) for place in places)
    rows, indent = [], max(len(spec.labels[place]) for place in places)
    for place, note in zip(places, program.stages, strict=True):
        stage, reads = spec.nodes[place]
        wiring = [f"reads {', '.join(spec.labels[read] for read in reads)}"] if reads and reads != (place - 1,) else []
        wiring += [
            f"is y{n}" for n, output in enumerate(spec.outputs) if output.node == place and len(spec.outputs) > 1
        ]
        text = f"{spec.labels[place]:>{indent}} {note.description}" + f" [{'; '.join(wiring)}]" * bool(wiring)
        rows.append((note.description if is_chain else text, sum(array.size for array in stage.parameters)))
    return [*rows, ("total", spec.parameter_count)]
