"""Generated C that loads its weights at run time."""

import re
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import lstmext
from lstmext import InputError
from lstmext.cli.main import main
from lstmext.formats.common.chain import chain_of
from lstmext.ir.stages import Activation, Dense, Embedding, Recurrent, Select

import reference
from builders import (
    as_on_posix,
    assert_close,
    assert_same_bits,
    model_of,
    normal,
    random_call,
    spec_of,
    torch_model,
    torch_weights,
)
from generated import SANITIZE, Generated, build

ROOT = Path(__file__).parents[2]
CELL = spec_of(torch_model()).layers[0].cells[0]

# Prints the status of loading each file, from a buffer of its exact size at an odd address.
STATUSES = r"""
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include "m.h"
static m_weights weights, before;
static char contents[2 * M_FILE_BYTES];
int main(int count, char **paths) {
    const char *names[] = {"loaded", "", "", "", "", "", "other", "order", "shape", "size", "damaged"};
    if (M_NOT_WEIGHTS != 6 || M_WRONG_BYTE_ORDER != 7 || M_WRONG_SHAPE != 8 || M_WRONG_SIZE != 9 || M_DAMAGED != 10)
        return 1;
    for (int at = 1; at < count; at++) {
        FILE *file = fopen(paths[at], "rb");
        const size_t size = fread(contents, 1, sizeof contents, file);
        fclose(file);
        char *bytes = (char *)malloc(size + 1);
        memcpy(bytes + 1, contents, size);
        memcpy(&before, &weights, sizeof weights);
        const int status = m_load(&weights, size ? bytes + 1 : NULL, size);
        free(bytes);
        if (status && memcmp(&before, &weights, sizeof weights)) return 2;
        puts(names[status]);
    }
    return 0;
}
"""


def chain(*parts, **changes):
    return model_of(replace(chain_of(parts), **changes), "simd")


def file_of(model, folder, **options):
    (path,) = lstmext.generate_c(model, folder, name="other", weights_only=True, **options)
    return path


def statuses(model, folder, files):
    _, source, _ = lstmext.generate_c(model, folder, name="m", weights_file=True)
    (folder / "main.c").write_text(STATUSES)
    build(f"cc -std=c99 {SANITIZE}", folder / "main.c", source, "-o", folder / "main", "-lm")
    for number, contents in enumerate(files):
        (folder / str(number)).write_bytes(contents)
    return subprocess.check_output([folder / "main", *map(str, range(len(files)))], cwd=folder, text=True).split()


def test_code_runs_another_model_of_its_shape_as_that_models_own_code_does(tmp_path):
    def made(seed, second):
        state = {name: normal(2, 1, 7, seed=seed + at) for at, name in enumerate(("initial_h", "initial_c"))}
        cells = [
            replace(CELL, input_weights=normal(28, 7, seed=at) / 3, peepholes=normal(21, seed=at))
            for at in (seed, second)
        ]
        layers = [Recurrent((cell,)) for cell in cells]
        return chain(Embedding(normal(11, 7, seed=seed)), *layers, Dense(normal(3, 7, seed=seed)), **state)

    first, other = made(1, 1), made(2, 3)  # only the first has two equal layers
    program, x = Generated(first, tmp_path / "first", weights_file=True), random_call(first, 9, 2)[0]
    assert_close(program(x), reference.run(spec_of(first), x), 1e-5)
    program.weights = [file_of(other, tmp_path, max_steps=50)]
    assert_close(program(x), reference.run(spec_of(other), x), 1e-5)
    assert_same_bits(program(x), Generated(other, tmp_path / "own")(x))


def with_signs_flipped(contents, *places):
    words = np.frombuffer(contents, "<u4").copy()
    words[list(places)] ^= 1 << 31
    return words.tobytes()


def test_a_bad_file_is_named_and_changes_nothing(tmp_path):
    model = torch_model()
    good = file_of(model, tmp_path).read_bytes()
    flipped = bytes([good[100] ^ 1])
    files = [
        (good, "loaded"),
        *((good[:size], "size") for size in (0, 3, 22, 40, 44, -4, -1)),
        (good + b"\0", "size"),
        (b"PK\3\4" + good[4:], "other"),
        (np.frombuffer(good, np.uint32).byteswap().tobytes(), "order"),
        (good[:100] + flipped + good[101:], "damaged"),
        (good[:44] + good[48:52] + good[44:48] + good[52:], "damaged"),
        *((with_signs_flipped(good, 20, 20 + gap), "damaged") for gap in (1, 2, 4, 64)),
    ]
    assert statuses(model, tmp_path, [contents for contents, _ in files]) == [status for _, status in files]


def test_whatever_is_built_into_the_code_must_match(tmp_path):
    def made(slope=0.1, chosen=(2, 0, 1), state=None, **changes):
        parts = Recurrent((replace(CELL, **{"cell_clip": 3.0} | changes),)), Activation("leaky_relu", slope)
        return chain(*parts, Select(np.array(chosen)), initial_h=state, initial_c=state)

    narrower = spec_of(torch_model(hidden=6)).layers[0].cells[0]  # padding gives its input weights the same size
    others = [
        made(slope=float(np.nextafter(np.float32(0.1), np.float32(1)))),
        made(chosen=(2, 1, 0)),
        made(state=normal(1, 1, 7)),
        made(cell_clip=2.0),
        made(backward=True),
        made(gate_activation=Activation("hard_sigmoid", 0.2, 0.5)),
        made(**{part: getattr(narrower, part) for part in ("input_weights", "recurrent_weights", "bias")}),
    ]
    files = [file_of(model, tmp_path).read_bytes() for model in (made(bias=0 * CELL.bias), *others)]
    assert statuses(made(), tmp_path, files) == ["loaded"] + ["shape"] * len(others)


def test_only_a_generated_weights_file_is_replaced(tmp_path):
    for _ in range(2):
        path = file_of(torch_model(), tmp_path)
    path.write_bytes(b"darknet")
    with pytest.raises(InputError, match="lstmext did not write it"):
        lstmext.generate_c(torch_model(), tmp_path, name="other", weights_file=True)
    assert [one.read_bytes() for one in tmp_path.iterdir()] == [b"darknet"]


# Both models run at once, and the second from a copy whose floats lie off their cache lines.
TWO_MODELS = r"""
#include <stdio.h>
#include <stdlib.h>
static struct { char shift[8]; amp_weights weights; } moved;
static amp_weights loaded[2];
static amp_session sessions[2];
int main(int count, char **paths) {
    static char bytes[AMP_FILE_BYTES];
    for (int at = 1; at < count; at++) {
        const size_t size = fread(bytes, 1, sizeof bytes, fopen(paths[at], "rb"));
        if (choose_model(&sessions[at - 1], &loaded[at - 1], bytes, size)) return 1;
    }
    moved.weights = loaded[1];
    loaded[1] = loaded[0];
    amp_reset(&sessions[1], &moved.weights);
    for (int step = 0; step < 6; step++) {
        float x = (float)(step / 2), y[AMP_OUTPUTS];
        amp_step(&sessions[step % 2], &x, y);
        printf("%.9g\n", (double)y[0]);
    }
    return 0;
}
"""


def test_the_manuals_commands_and_function(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names, page = ("clean", "crunch"), (ROOT / "docs" / "codegen.md").read_text("utf-8")
    for seed, name in enumerate(names):
        np.savez(name, **torch_weights(inputs=1, seed=seed))
    commands = re.findall(r"^lstmext (codegen .*--weights-\w+)", page, re.MULTILINE)
    printed = [as_on_posix(CliRunner().invoke(main, command.split()).stdout).split() for command in commands]
    assert printed == [["src/amp.h", "src/amp.c", "src/amp.weights"], ["models/crunch.weights"]]

    Path("src/main.c").write_text(re.search(r'```c\n(#include "amp.h".*?)```', page, re.DOTALL)[1] + TWO_MODELS)
    build("cc -std=c99 -O1", "src/main.c", "src/amp.c", "-o", "main", "-lm")
    got = np.loadtxt(subprocess.check_output(["./main", printed[0][2], printed[1][0]], text=True).splitlines())
    want = [lstmext.load(f"{name}.npz")(np.float32([[0], [1], [2]]))[0][:, 0] for name in names]
    np.testing.assert_allclose(got.reshape(3, 2).T, want, atol=1e-6)


def test_loaded_weights_are_said_to_take_ram(tmp_path):
    header, *_ = lstmext.generate_c(torch_model(), tmp_path, name="model", weights_file=True)
    assert "of RAM once loaded" in header.read_text() and "flash" not in header.read_text()
