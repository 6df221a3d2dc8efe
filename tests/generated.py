"""Compiles a model's generated C, and calls it as one calls the model."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import lstmext

WARNINGS = "-Wall -Wextra -pedantic -Wshadow -Wconversion -Wdouble-promotion -Werror"
SANITIZE = "-fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all"


def build(compiler, *arguments):
    """`compiler` is a command with its flags."""
    if not shutil.which(compiler.split()[0]):
        pytest.skip(f"needs {compiler.split()[0]}")
    subprocess.run([*compiler.split(), *WARNINGS.split(), *arguments], check=True)


class Generated:
    def __init__(self, model, folder, compiler="cc -std=c99 -O1", **options):
        self.model, self.program = model, folder / "program"
        _, source = lstmext.generate_c(model, folder, name="model", **options)
        macros = [f"-DINPUT={'int32_t' if model._spec.tokens else 'float'}", f"-DPOOLED={int(model._spec.pooled)}"]
        driver = Path(__file__).parent / "c" / "generated_driver.c"
        build(compiler, *macros, f"-I{folder}", source, driver, "-o", self.program, "-lm")

    def __call__(self, x, state=None, lengths=None, chunk=2**30):
        """Time-major x to y, (h, c), a row at a time and `chunk` steps to a call. Each row's code is in `statuses`."""
        spec = self.model._spec
        lengths = [len(x)] * x.shape[1] if lengths is None else lengths
        given = []
        for row, length in enumerate(lengths):
            given += [np.int32([length, state is not None, chunk]), *(np.float32(part[:, row]) for part in state or ())]
            given.append(x[:length, row].astype(np.int32 if spec.tokens else np.float32))
        printed = subprocess.check_output(self.program, input=b"".join(part.tobytes() for part in given))

        rest, self.statuses = np.frombuffer(printed, np.float32), []
        y, h, c = (np.zeros(shape, np.float32) for shape in self.model.output_shapes(x.shape, batch_first=False))
        for row, length in enumerate(lengths):
            self.statuses.append(rest[0])
            rest = rest[1:]
            for part in (y[row] if spec.pooled else y[:length, row], h[:, row], c[:, row]):
                part[...], rest = rest[: part.size].reshape(part.shape), rest[part.size :]
        assert rest.size == 0
        return y, (h, c)


def assert_case_through_generated_c(path, meta, folder):
    """A case is a model beside input.npz, expected.npz and its case.json, which is `meta`."""
    model, call = lstmext.load(path, select=meta.get("select")), dict(np.load(path.with_name("input.npz")))
    x, state = call["x"], (call["h0"], call["c0"]) if "h0" in call else None
    x = x.swapaxes(0, 1) if meta["batch_first"] else x
    y, (h, c) = Generated(model, folder, max_steps=max(1, len(x)))(x, state, call.get("lengths"))
    got = {"y": y.swapaxes(0, 1) if meta["batch_first"] and not model._spec.pooled else y, "h": h, "c": c}
    expected = np.load(path.with_name("expected.npz"))
    keys = got.keys() & expected.keys()
    assert keys
    for key in keys:
        np.testing.assert_allclose(got[key], expected[key], atol=meta["atol"], rtol=meta.get("rtol", 0), err_msg=key)
