"""Compiles a model's generated C, and calls it as one calls the model."""

import io
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import lstmext
from lstmext.backends.layouts import label
from lstmext.backends.signature import alone_or_all
from lstmext.runtime.model import core_of

WARNINGS = "-Wall -Wextra -pedantic -Wshadow -Wconversion -Wdouble-promotion -Werror"
SANITIZE = "-fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all"


def build(compiler, *arguments):
    """`compiler` is a command with its flags. Returns what it prints."""
    if not shutil.which(compiler.split()[0]):
        pytest.skip(f"needs {compiler.split()[0]}")
    return subprocess.check_output([*compiler.split(), *WARNINGS.split(), *arguments], text=True)


def calls_header(program, header):
    """The driver's macros, which use the interface as the manual gives it."""
    inputs, outputs = ([one.port for one in ports] for ports in (program.inputs, program.outputs))
    steps = ", ".join(f"steps[{at}]" for at, port in enumerate(inputs) if port.kind != "vector")

    def call(function, *counts):
        arguments = ["session"]
        for at, port in enumerate(inputs):
            arguments.append(f"({'int32_t' if port.kind == 'tokens' else 'float'} *)x[{at}]")
            arguments += [f"{count}[{at}]" for count in counts if port.kind != "vector"]
        return f"model_{function}({', '.join(arguments + [f'y[{at}]' for at in range(len(outputs))])})"

    def size(at):
        counter = f"model_{label('y', at, len(outputs))}_steps"
        count = 1 if outputs[at].kind == "vector" else f"{counter}({steps})" if counter in header else steps
        return f"{count} * MODEL_{label('OUTPUTS', at, len(outputs))}"

    macros = {
        "INPUT_COUNT": len(inputs),
        "OUTPUT_COUNT": len(outputs),
        "INPUT_WIDTHS": "{" + ", ".join(f"MODEL_{label('INPUTS', at, len(inputs))}" for at in range(len(inputs))) + "}",
        "OUTPUT_SIZES": "{" + ", ".join(map(size, range(len(outputs)))) + "}",
        "RUN": call("run", "steps"),
        "RUN_PADDED": call("run_padded", "steps", "lengths") if program.takes_lengths else -1,
        "STEP": "RUN" if program.looks_ahead else call("step"),
    }
    return "".join(f"#define {name} {value}\n" for name, value in macros.items())


# This is how the tests build for a Cortex-M4, whose emulator lets the program use our files.
CORTEX_M4 = "arm-none-eabi-gcc -std=c99 -Os -mcpu=cortex-m4 -mthumb -mfloat-abi=hard -mfpu=fpv4-sp-d16"
ON_THE_BOARD = f"{CORTEX_M4} --specs=rdimon.specs -Wl,--section-start=.vectors=0 {Path(__file__).parent}/c/board.c"
BOARD = ["qemu-system-arm", "-M", "mps2-an386", "-semihosting", "-display", "none", "-kernel"]
FOR_WINDOWS = "x86_64-w64-mingw32-gcc -std=c99 -O3 -march=haswell"
EMULATORS = {"arm": BOARD, "aarch64": ["qemu-aarch64"], "x86_64": ["wine"]}  # These go by the compiler's first word.


class Generated:
    def __init__(self, model, folder, compiler="cc -std=c99 -O1", **options):
        self.core, self.executable = core_of(model), folder / "program.exe"
        header, source, *self.weights = lstmext.generate_c(model, folder, name="model", **options)
        self.emulator = EMULATORS.get(compiler.partition("-")[0], [])
        if self.emulator and not shutil.which(self.emulator[0]):
            pytest.skip(f"needs {self.emulator[0]}")
        (folder / "calls.h").write_text(calls_header(self.core.program, header.read_text()))
        driver = Path(__file__).parent / "c" / "generated_driver.c"
        build(compiler, f"-I{folder}", source, driver, "-o", self.executable, "-lm")

    def run(self, rows, state=None, in_place=False):
        """Each row is a list of calls, and each call has (x, length) for each input, unchecked.

        Gives for each row a list of (status, flat outputs), and then h and c.
        """
        program, given = self.core.program, []
        for row, calls in enumerate(rows):
            given.append(np.int32([len(calls), state is not None, in_place]))
            given += [np.float32(part[:, row]) for part in state or ()]
            for call in calls:
                for (x, length), one in zip(call, program.inputs, strict=True):
                    given += [np.int32([len(x), length]), x.astype(np.int32 if one.tokens else np.float32)]
        printed = io.BytesIO(self._execute(b"".join(x.tobytes() for x in given)))

        def take(count, dtype=np.float32):
            return np.frombuffer(printed.read(4 * int(count)), dtype)

        results, (h, c) = [], (np.zeros((program.cells, len(rows), n), np.float32) for n in program.state_widths)
        for row, calls in enumerate(rows):
            results.append([(take(1, np.int32)[0], [take(*take(1, np.int32)) for _ in program.outputs]) for _ in calls])
            for part in (h[:, row], c[:, row]):
                part[...] = take(part.size).reshape(part.shape)
        assert not printed.read()
        return results, (h, c)

    def _execute(self, given):
        command, folder = [*self.emulator, self.executable, *self.weights], self.executable.parent
        if self.emulator != BOARD:
            return subprocess.check_output(command, input=given)
        (folder / "given").write_bytes(given)
        subprocess.run(command, cwd=folder, stdin=subprocess.DEVNULL, check=True, timeout=300)
        return (folder / "printed").read_bytes()

    def __call__(self, x, state=None, lengths=None, chunk=2**30, in_place=False):
        """Time-major x to y, (h, c), a row at a time and `chunk` steps to a call. Each row's code is in `statuses`."""
        signature = self.core.signature
        inputs = signature.convert_x(x)
        layout = signature.layout(tuple(part.shape for part in inputs), False)
        lengths = [None] * len(inputs) if lengths is None else signature.convert_lengths(lengths, layout)
        rows = [self._calls(inputs, lengths, row, chunk) for row in range(layout.rows)]
        results, state = self.run(rows, state, in_place)

        self.statuses = [max(status for status, _ in calls) for calls in results]
        ys = [np.zeros(form.shape, np.float32) for form in layout.y]
        for number, (y, outlet) in enumerate(zip(ys, self.core.program.outputs, strict=True)):
            for row, calls in enumerate(results):
                parts = [outputs[number] for _, outputs in calls]
                if outlet.port.kind != "vector":
                    steps = np.concatenate(parts).reshape(-1, outlet.port.width)
                    y[: len(steps), row] = steps
                else:
                    y[row] = parts[-1]
        return alone_or_all(ys), state

    def _calls(self, inputs, lengths, row, chunk):
        """Every sequence ends in the last call, so that its last step is that call's."""
        program, own = self.core.program, []
        for x, ends, one in zip(inputs, lengths, program.inputs, strict=True):
            x = x[row][None] if one.port.kind == "vector" else x[:, row].copy()
            length = len(x) if ends is None else ends[row]
            if one.tokens:
                x[length:][(x[length:] < 0) | (x[length:] >= one.tokens)] = 0
            own.append((x if program.takes_lengths else x[:length], length, one.port.kind != "vector"))
        shortest = min((len(x) for x, _, timed in own if timed), default=0)
        starts = range(0, max(1, shortest), chunk)
        return [
            [(x[a:b], np.clip(length - a, 0, len(x[a:b]))) if timed else (x, 1) for x, length, timed in own]
            for a, b in zip(starts, [*starts[1:], None], strict=True)
        ]


def load_case(path, meta):
    options = {name: meta[name] for name in ("select", "constants") if meta.get(name)}
    return lstmext.load(path, batch_first=meta["batch_first"], **options)


def assert_case_through_generated_c(model, path, meta, folder, **options):
    """A case is a model beside input.npz, expected.npz and its case.json, which is `meta`."""
    call = dict(np.load(path.with_name("input.npz")))

    def swapped(parts, ports):
        timed = [meta["batch_first"] and port.kind != "vector" for port in ports]
        return [part.swapaxes(0, 1) if swaps else part for part, swaps in zip(parts, timed, strict=True)]

    given = alone_or_all([call[label("x", at, len(model.inputs))] for at in range(len(model.inputs))])
    inputs = swapped(core_of(model).signature.convert_x(given), model.inputs)
    program = Generated(model, folder, max_steps=max(1, *map(len, inputs)), **options)
    y, (h, c) = program(alone_or_all(inputs), (call["h0"], call["c0"]) if "h0" in call else None, call.get("lengths"))
    assert not any(program.statuses), program.statuses

    outputs = swapped(y if isinstance(y, tuple) else [y], model.outputs)
    got = {label("y", at, len(outputs)): part for at, part in enumerate(outputs)} | {"h": h, "c": c}
    expected = np.load(path.with_name("expected.npz"))
    keys = [key for key in expected if key.rstrip("0123456789") in ("y", "h", "c")]
    assert keys
    for key in keys:
        assert got[key].shape == expected[key].shape, key
        np.testing.assert_allclose(got[key], expected[key], atol=meta["atol"], rtol=meta.get("rtol", 0), err_msg=key)
