"""What a caller sees: the parameters and sizes, how many steps each clock has, and what makes a call fail."""

from __future__ import annotations

from collections.abc import Iterator

from lstmext.backends.codegen.literals import quoted
from lstmext.backends.codegen.rendering import indented, mentions
from lstmext.backends.layouts import label
from lstmext.errors import InputError
from lstmext.ir.clocks import ONCE, Clock
from lstmext.ir.program import Port, Program


class Interface:
    def __init__(self, program: Program, name: str, max_steps: int) -> None:
        self._program, self._name, self._prefix, self.max_steps = program, name, name.upper(), max_steps
        self._sequences = [number for number, one in enumerate(program.inputs) if one.port.kind != "vector"]
        self.forward = not program.looks_ahead
        self.parameters = self._parameters(("steps", "length") if program.takes_lengths else ("steps",))
        self._longest = {number: min([max_steps, *self._fixed_lengths(number)]) for number in self._sequences}
        self._check_max_steps()

    def of_input(self, word: str, number: int) -> str:
        return label(word, number, len(self._program.inputs))

    def of_output(self, word: str, number: int) -> str:
        return label(word, number, len(self._program.outputs))

    def count(self, clock: Clock) -> str:
        """Return a C expression for a clock's steps."""
        if clock.input is None:
            return str(clock.offset)
        given = self.of_input("length" if self._program.takes_lengths and not clock.padded else "steps", clock.input)
        steps = f"({given} {'-' if clock.offset < 0 else '+'} {abs(clock.offset)})" if clock.offset else given
        steps += f" / {clock.stride}" * (clock.stride > 1)
        if (clock.offset, clock.least) != (0, 1):
            steps = f"({given} < {clock.least} ? 0 : {steps})"
        return steps if clock.most is None else f"smaller({steps}, {clock.most})"

    def room(self, clock: Clock) -> int:
        """Return the most steps that a clock can have, in a model that looks ahead."""
        return int(clock.steps(self._longest.get(clock.input or 0, self.max_steps)))

    def _fixed_lengths(self, number: int) -> Iterator[int]:
        """Yield the most steps of an input that each stage of a fixed length can take."""
        for first, second, _ in self._program.agreements:
            for clock, fixed in ((first, second), (second, first)):
                counts_steps = clock.most is None and (clock.padded or not self._program.takes_lengths)
                if clock.input == number and fixed.input is None and counts_steps:
                    yield (fixed.offset + 1) * clock.stride - clock.offset - 1

    def checks(self) -> list[str]:
        """Return the statements that make a call fail. Tokens come last, since their check trusts the steps."""
        unequal = [(a, b) for a, b, _ in self._program.agreements if self.count(a) != self.count(b)]
        fixed = [(a, b) for a, b in unequal if None in (a.input, b.input)]  # These say more than a count's bounds do.
        failures = {f"{self.count(a)} != {self.count(b)}": "MISMATCHED_STEPS" for a, b in fixed}
        for number in self._sequences:
            steps, fewest = self.of_input("steps", number), self._program.inputs[number].fewest_steps
            if not self.forward:
                failures[f"{steps} > {self._prefix}_MAX_STEPS"] = "TOO_MANY_STEPS"
            if fewest > 1:
                failures[f"{steps} > 0 && {steps} < {fewest}"] = "TOO_FEW_STEPS"
            if self._program.takes_lengths:
                failures[f"{self.of_input('length', number)} > {steps}"] = "MISMATCHED_STEPS"
        failures |= {f"{self.count(a)} != {self.count(b)}": "MISMATCHED_STEPS" for a, b in unequal}
        for number in self._sequences:
            if self._program.inputs[number].tokens:
                x, steps, tokens = (self.of_input(word, number) for word in ("x", "steps", f"{self._prefix}_TOKENS"))
                failures[f"!are_tokens({x}, {steps}, {tokens})"] = "BAD_TOKEN"
        for number, one in enumerate(self._program.inputs):
            x, steps = self.of_input("x", number), self.count(Clock(number) if number in self._sequences else ONCE)
            for column, count in one.categories:
                failures[f"!are_categories({x} + {column}, {steps}, {one.port.width}, {count})"] = "BAD_TOKEN"
        return [f"if ({condition}) return {self._prefix}_{code};" for condition, code in failures.items()]

    def values(self) -> dict[str, object]:
        """Return the values that the templates of the header and the driver need."""
        run, step = self._parameters(("steps",)), self._parameters(())
        counters = self._counters()
        return {
            "port_sizes": "\n".join(self._sizes()),
            "padded_parameters": ", ".join(self.parameters.values()),
            "most_steps": max(self._longest.values(), default=self.max_steps),
            "run_arguments": ", ".join(run),
            "run_parameters": ", ".join(run.values()),
            "step_parameters": ", ".join(step.values()),
            "unpadded_arguments": ", ".join(self.parameters).replace("length", "steps"),
            "step_arguments": ", ".join(name if name in step else "1" for name in run),
            "counter_declarations": "\n".join(f"{head};" for head in counters),
            "counters": "\n\n".join(f"{head} {{\n{indented(body)}\n}}" for head, body in counters.items()),
        }

    def _parameters(self, counts: tuple[str, ...]) -> dict[str, str]:
        """Return each parameter's declaration by its name. Every sequence is followed by these counts."""
        types = {"session": f"{self._name}_session *"}
        for number, one in enumerate(self._program.inputs):
            types[self.of_input("x", number)] = "const int32_t *" if one.port.kind == "tokens" else "const float *"
            types |= {self.of_input(word, number): "size_t " for word in counts if number in self._sequences}
        types |= {self.of_output("y", number): "float *" for number in range(len(self._program.outputs))}
        return {name: kind + name for name, kind in types.items()}

    def _counters(self) -> dict[str, list[str]]:
        """Return functions, as heads and bodies, that count each output's steps where they are not simply x's."""
        given, counters = [self.of_input("steps", number) for number in self._sequences], {}
        parameters = ", ".join(f"size_t {steps}" for steps in given) or "void"
        for number, (port, clock, _) in enumerate(self._program.outputs):
            if port.kind != "vector" and [self.count(clock)] != given:
                head = f"size_t {self._name}_{self.of_output('y', number)}_steps({parameters})"
                counters[head] = using_all(given, [f"return {self.count(clock)};"])
        return counters

    def _sizes(self) -> list[str]:
        lines, inputs, outputs = [], self._program.inputs, self._program.outputs
        for number, one in enumerate(inputs):
            contents = _contents(one.port, self.of_input("x", number), len(inputs))
            lines.append(f"#define {self._prefix}_{self.of_input('INPUTS', number)} {one.port.width} /* {contents} */")
            lines += [f"#define {self._prefix}_{self.of_input('TOKENS', number)} {one.tokens}"] * bool(one.tokens)
        for number, (port, _, _) in enumerate(outputs):
            contents = _contents(port, self.of_output("y", number), len(outputs))
            lines.append(f"#define {self._prefix}_{self.of_output('OUTPUTS', number)} {port.width} /* {contents} */")
        return lines

    def _check_max_steps(self) -> None:
        short = any(one.fewest_steps > self.max_steps for one in self._program.inputs)
        for first, second, _ in self._program.agreements:
            fixed = [clock.offset for clock in (first, second) if clock.input is None]
            short |= min(self.room(first), self.room(second)) < max(fixed, default=0)
        if short:
            built = max(one.port.steps or 0 for one in self._program.inputs)
            hint = f"; the file was built for {built}" if built else ""
            raise InputError(f"this model needs more steps than max_steps={self.max_steps}{hint}")


def using_all(parameters: list[str], body: list[str]) -> list[str]:
    """Return the body after a cast to void of each parameter that it does not use, so that no compiler warns."""
    code = "\n".join(body)
    return [f"(void){name};" for name in parameters if not mentions(code, name)] + body


def _contents(port: Port, name: str, ports: int) -> str:
    name += f" ({quoted(port.name)})" * (ports > 1)
    if port.kind == "vector":
        return f"floats in {name}, which is one vector"
    built = f"; built for {port.steps} steps" if port.steps else ""
    return f"{'token' if port.kind == 'tokens' else 'floats'} in a step of {name}{built}"
