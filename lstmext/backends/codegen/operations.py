"""Writes each primitive of a pass as a function, and the statements that call it."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import get_args

import numpy as np

from lstmext.backends.codegen.cells import cell_values
from lstmext.backends.codegen.interface import Interface
from lstmext.backends.codegen.literals import FROM_LIBM, applied, initialiser, literal
from lstmext.backends.codegen.placement import Placement, Rows
from lstmext.backends.codegen.rendering import indented, parts, render
from lstmext.backends.codegen.weights import PANEL, TILE, floats_of, is_dots, round_up
from lstmext.ir import program as ir
from lstmext.ir.clocks import ONCE
from lstmext.ir.fourier import Fourier
from lstmext.ir.stages import Operation, PadMode
from lstmext.ir.unreachable import assert_never

_OPERATIONS: dict[Operation, str] = {
    "add": "a + b",
    "subtract": "a - b",
    "multiply": "a * b",
    "divide": "a / b",
    "maximum": "larger(a, b)",
    "minimum": "-larger(-a, -b)",
    "prelu": "choose(a < 0, b * a, a)",
    "where": "choose(b != 0, a, splat(0))",
}


class Functions:
    """The C functions of all the passes. Each is named after its stage and its job, as in conv_2_product."""

    def __init__(self, program: ir.Program, names: Mapping[str, object]) -> None:
        self._stages, self._names = program.stages, names
        self.state_widths, self.for_weights = program.state_widths, names["for_weights"]
        self._uses: Counter[str] = Counter()
        self.texts: list[str] = []

    def name(self, op: ir.Primitive, job: str) -> str:
        word = re.findall("[a-z_]+", self._stages[op.stage].description)[0]
        name = f"{word}_{op.stage + 1}" + f"_{job}" * (job != word)
        self._uses[name] += 1
        return name if self._uses[name] == 1 else f"{name}_{self._uses[name]}"

    def add(self, template: str, op: ir.Primitive, values: Mapping[str, object]) -> None:
        description = f"Stage {op.stage + 1}, {self._stages[op.stage].description}"
        self.texts.append(render(template, {**self._names, "description": description, **values}))


class PassWriter:
    """Writes the statements of one pass. In C, it has `total` steps, and a piece has `count`, from `first` on."""

    def __init__(self, one: ir.Pass, interface: Interface, places: Placement, functions: Functions) -> None:
        self._pass, self._interface, self._places, self._functions = one, interface, places, functions
        self._weights, self._session = places.weights, places.session
        self.timed = one.clock != ONCE
        self._total, self._first, self._count = ("total", "first", "count") if self.timed else ("1", "0", "1")
        self._for_weights = ["session"] * self._weights.in_file  # a function finds loaded weights through the session
        self.before: list[str] = []
        self.each: list[str] = []  # these run for every piece
        self.after: list[str] = []

    def add(self, op: ir.Primitive) -> None:
        match op:
            case ir.Read():
                self._read(op)
            case ir.Write(step=int(step)):
                self._write_one(op, step)
            case ir.Write() | ir.Copy():
                self.copy(self._places[op.target], self._places[op.source], op.source.width)
            case ir.Gather():
                self._stepwise("gather", op, "gather", indices=indented([initialiser(op.indices)]))
            case ir.LookUp():
                sizes = {"count": op.source.width, "rows": op.rows, "size": op.table.width}
                sources = [*self._for_weights, self._at(op.source)]
                table = self._places[op.table].pointer()
                self._add("categories", op, self._functions.name(op, "look_up"), sources, table=table, **sizes)
            case ir.Channelwise():
                self._channelwise(op)
            case ir.Attend():
                self._attend(op)
            case ir.Product():
                self._product(op)
            case ir.Apply(activation=activation):
                whole_range = replace(activation, function="logistic") if activation.function == "sigmoid" else None
                value = applied(whole_range or activation, "x")
                self._stepwise(
                    "apply", op, activation.function, value=value, from_libm=FROM_LIBM.get(activation.function)
                )
            case ir.Combine():
                self._combine(op)
            case ir.ReduceGroups():
                kind = {"sums": op.operation == "sum", "argmax": op.operation == "argmax"}
                self._stepwise("reduce_groups", op, op.operation, size=op.size, **kind)
            case ir.Normalize():
                self._normalize(op)
            case ir.SoftmaxGroups():
                self._stepwise("softmax", op, "softmax", size=op.source.width // op.groups, logarithm=int(op.logarithm))
            case ir.Recall():
                self._recall(op)
            case ir.Accumulate():
                self._accumulate(op)
            case ir.Recur():
                self._recur(op)
            case _:
                assert_never(op)

    def copy(self, target: Rows, source: Rows, width: int) -> None:
        if target != source:
            rows = f"{self._piece(target)}, {target.stride}, {self._piece(source)}, {source.stride}"
            self.each.append(f"copy_rows({rows}, {self._count}, {width});")

    def _piece(self, rows: Rows) -> str:
        return rows.pointer(self._first if rows.stored else "0")

    def _at(self, part: ir.Part) -> str:
        return self._piece(self._places[part])

    def _define(self, template: str, op: ir.Primitive, name: str, **values: object) -> None:
        target = op.target or op.source
        sizes = {"in_stride": self._places[op.source].stride, "out_stride": self._places[target].stride}
        sizes["width"] = op.source.width if isinstance(op, ir.Read | ir.Recall) else target.width
        self._functions.add(template, op, {"stage": name, "backward": self._pass.backward, **sizes, **values})

    def _call(self, name: str, op: ir.Primitive, *sources: str) -> None:
        arguments = [*sources, self._count, *([self._at(op.target)] if op.target else [])]
        self.each.append(f"{name}({', '.join(arguments)});")

    def _add(self, kind: str, op: ir.Primitive, name: str, sources: list[str], **values: object) -> None:
        self._define(parts("operations.c")[kind], op, name, **values)
        self._call(name, op, *sources)

    def _stepwise(self, kind: str, op: ir.Primitive, job: str, **values: object) -> None:
        self._add(kind, op, self._functions.name(op, job), [self._at(op.source)], **values)

    def _read(self, op: ir.Read) -> None:
        source, is_plain = self._places[op.source], op.is_plain(self._pass.clock)
        if is_plain and op.tokens:
            sources = [*self._for_weights, self._at(op.tokens)]
            self._add("look_up", op, self._functions.name(op, "look_up"), sources, table=source.pointer())
        elif is_plain:
            self.copy(self._places[op.target], source, op.source.width)
        else:
            available = self._interface.count(op.clock)
            sources = [self._places[op.tokens or op.source].pointer(), available, self._start(op.taps, available)]
            values = op.taps._asdict() | {"fill": literal(op.taps.fill), "pitch": op.pitch, "hop": op.hop}
            values |= {mode: op.taps.mode == mode for mode in get_args(PadMode)}
            values["table"] = op.tokens and source.pointer()
            sources = self._for_weights * bool(op.tokens) + sources
            self._add("taps", op, self._functions.name(op, "taps"), [*sources, self._first], **values)

    def _start(self, taps: ir.Taps, available: str) -> str:
        span = (taps.size - 1) * taps.dilation + 1
        lacking = f"lacking({available}, {self._total}, {taps.stride}, {span})"
        anchors: dict[ir.Anchor, str] = {
            "start": "",
            "end": f"(ptrdiff_t)({available} - {self._total})",
            "last": f"(ptrdiff_t)({available}) - 1",
            "same": f"-(ptrdiff_t)({lacking} / 2)",
            "same_lower": f"-(ptrdiff_t)(({lacking} + 1) / 2)",
        }
        terms = filter(None, (anchors[taps.anchor], taps.offset))
        return " + ".join(map(str, terms)).replace("+ -", "- ") or "0"

    def _write_one(self, op: ir.Write, step: int) -> None:
        source, target, width = self._places[op.source], self._places[op.target].pointer(), op.source.width
        self.before.append(f"fill({target}, {width}, 0);")
        if not self.timed:
            self.each += [f"memcpy({target}, {source.pointer()}, {width} * sizeof(float));"] * (step in (0, -1))
            return
        # This is unsigned, so it wraps past `count` for a step that comes before the piece or does not exist.
        place = f"{step} - first" if step >= 0 else f"total - {-step} - first"
        found = source.pointer(f"({place.removesuffix(' - first') if source.stored else place})")
        self.each += [f"if ({place} < count)", f"    memcpy({target}, {found}, {width} * sizeof(float));"]

    def _product(self, op: ir.Product) -> None:
        name, (outputs, inputs) = self._functions.name(op, "product"), op.weights.shape
        columns = round_up(outputs, PANEL)
        transform = self._transform(name, op.fourier)
        values: dict[str, object] = {"inputs": inputs, "outputs": outputs, "columns": columns, "transform": transform}
        if is_dots(op):
            values["matrix"] = self._weights.add(f"{name}_matrix", floats_of(op.weights))
        elif not transform:
            values["matrix"] = self._weights.add_matrix(f"{name}_matrix", op.weights)
        values["bias"] = self._weights.add_bias(f"{name}_bias", op.bias, outputs)
        if not op.windows:
            sources = [*(["session"] if transform else self._for_weights), self._at(op.source)]
            self._add("dots" if is_dots(op) else "product", op, name, sources, **values)
        else:
            together, runs = min(op.count, 4 * TILE), op.windows.runs()
            self._session.reserve("windows", inputs, rows=together)
            self._session.reserve("sums", columns, rows=together)
            values |= {
                "windows": op.count,
                "together": together,
                "tile": min(together, TILE),
                "runs": indented([initialiser(runs)]),
            }
            self._add("products", op, name, ["session", self._at(op.source)], **values)

    def _transform(self, name: str, fourier: Fourier | None) -> str | None:
        """Return the first arguments of an FFT. A weights file may hold any filters, so it gets none."""
        if not fourier or fourier.size.bit_count() > 1 or self._weights.in_file:
            return None
        window = self._weights.add(f"{name}_window", (fourier.window / 2).astype(np.float32))
        roots = self._weights.add(f"{name}_roots", fourier.roots()[: fourier.size // 2 + 1].astype(np.float32))
        points = self._session.reserve("points", fourier.size, rows=PANEL)
        sizes = len(fourier.window), fourier.size, int(fourier.cosines), fourier.sines
        return ", ".join([window, roots, *map(str, sizes), points])

    def _channelwise(self, op: ir.Channelwise) -> None:
        name, (starts, channels) = self._functions.name(op, op.operation), op.windows
        weights = None if op.weights is None else self._weights.add(f"{name}_weights", op.weights)
        values: dict[str, object] = {"windows": len(starts), "taps": starts.shape[1], "channels": channels}
        first, include = ("0", "add_to") if op.operation == "sum" else ("-UNBOUNDED", "raise_to")
        values |= {"first": first, "include": include}
        sources = [*self._for_weights * bool(weights), self._at(op.source)]
        self._add("channelwise", op, name, sources, weights=weights, starts=indented([initialiser(starts)]), **values)

    def _attend(self, op: ir.Attend) -> None:
        name, stored = self._functions.name(op, "attention"), {"keys": op.keys, "values": op.values, "mask": op.mask}
        self._session.reserve("scores", self._interface.room(op.key_clock))
        values = {
            **{f"{key}_stride": part and self._places[part].stride for key, part in stored.items()},
            **{"heads": op.heads, "size": op.keys.width // op.heads, "value_size": op.values.width // op.heads},
            **{"masked": op.mask, "causal": op.causal},
            "additive": None if op.additive is None else self._weights.add(f"{name}_weights", op.additive),
        }
        self._define(parts("operations.c")["attention"], op, name, **values)
        pointers = [self._places[part].pointer() for part in (op.source, *stored.values(), op.target) if part]
        counts = map(self._interface.count, (op.clock, op.key_clock))
        self.each.append(f"{name}({', '.join(['session', *counts, *pointers])});")

    def _combine(self, op: ir.Combine) -> None:
        self._add(
            "combine",
            op,
            self._functions.name(op, op.operation),
            [self._at(op.source), self._at(op.other)],
            other_stride=self._places[op.other].stride,
            a=_operand("in", op.source),
            b=_operand("other", op.other),
            value=_OPERATIONS[op.operation],
        )

    def _normalize(self, op: ir.Normalize) -> None:
        name = self._functions.name(op, "norm")
        scales, bias = self._weights.add(f"{name}_scales", op.weights), self._weights.add(f"{name}_bias", op.bias)
        values = {"scales": scales, "bias": bias, "size": len(op.weights), "epsilon": literal(op.epsilon)}
        self._add("normalize", op, name, [*self._for_weights, self._at(op.source)], **values)

    def _recall(self, op: ir.Recall) -> None:
        name = self._functions.name(op, "history")
        self._session.remember(name, op.memory, op.history * op.source.width)
        self._session.add_counter(f"{name}_oldest")
        self._add("recall", op, name, ["session", self._at(op.source)], taps=op.taps, dilation=op.dilation)

    def _accumulate(self, op: ir.Accumulate) -> None:
        name, sums = self._functions.name(op, f"running_{op.operation}"), op.operation == "sum"
        total = self._session.remember(name, op.memory, op.source.width * (1 + sums))
        self._add("accumulate", op, name, ["session", self._at(op.source)], sums=sums, has_target=op.target)
        self._leave(op.final, total)

    def _recur(self, op: ir.Recur) -> None:
        name = self._functions.name(op, "backward" if op.cell.backward else "forward")
        steps = self._places.steps_at_once(self._pass.clock)
        values = cell_values(op, name, self._weights, self._session, steps)
        values |= {"index": op.index, "masked": op.mask, "mask_stride": op.mask and self._places[op.mask].stride}
        gates_have_weights = self._weights.in_file and any(
            map(values.get, ("peepholes", "norm_weights", "after_reset"))
        )
        values |= {
            "for_gate_weights": self._functions.for_weights if gates_have_weights else "",
            "gate_weights": "session, " * gates_have_weights,
            "narrower_h": op.cell.output_size < self._functions.state_widths[0],
            "narrower_c": op.cell.kind == "lstm" and op.cell.hidden_size < self._functions.state_widths[1],
        }
        for template in (op.cell.kind, "steps"):
            self._define(parts("cells.c")[template], op, name, **values)
        self._call(name, op, "session", *(self._at(part) for part in (op.source, op.mask) if part))

        h, c = f"session->h[{op.index}]", f"session->c[{op.index}]"
        if op.memory is not None:
            started = self._session.add_counter(f"{name}_started")
            for state, part in ((h, op.initial_h), (c, op.initial_c)):
                if part:
                    given = f"{self._places[part].pointer()}, {part.width} * sizeof(float)"
                    self.before.append(f"if (!{started}) memcpy({state}, {given});")
            self.before.append(f"{started} = 1;")
        if op.cell.kind != "lstm":
            self.after.append(f"memset({c}, 0, sizeof {c});")
        self._leave(op.final_h, h)
        self._leave(op.final_c, c)

    def _leave(self, final: ir.Part | None, state: str) -> None:
        if final:
            self.after.append(f"memcpy({self._places[final].pointer()}, {state}, {final.width} * sizeof(float));")


def _operand(name: str, part: ir.Part) -> str:
    """Return C that loads a vector of an operand. An operand of one column is broadcast."""
    row = f"step * {name}_stride"
    return f"load_at({name} + {row}, at, width)" if part.width > 1 else f"splat({name}[{row}])"
