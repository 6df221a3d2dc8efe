"""A user's program, written from the docs of release da5d8a7. It must pass on every later release.

Edit it only to take an upgrade step that CHANGELOG.md gives. It needs lstmext and a C compiler, and writes into the
current folder.
"""

import asyncio
import copy
import io
import pickle
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np

import lstmext

SAVED = Path(__file__).parents[1] / "data" / "bundles"
STEPS, BATCH, INPUTS, CELLS, TOKENS = 6, 3, 4, 5, 9
rng = np.random.default_rng(0)


def uniform(*shape):
    return rng.uniform(-0.6, 0.6, shape).astype(np.float32)


def cell_weights(inputs):
    return [uniform(4 * CELLS, inputs), uniform(4 * CELLS, CELLS), uniform(4 * CELLS), uniform(4 * CELLS)]


NAMES = ("weight_ih_l0", "weight_hh_l0", "bias_ih_l0", "bias_hh_l0")
FORWARD, BACKWARD = cell_weights(INPUTS), cell_weights(INPUTS)
WEIGHTS = dict(zip(NAMES, FORWARD, strict=True))
PARTS = {f"rnn.{name}": value for name, value in WEIGHTS.items()}
PARTS |= {"embed.weight": uniform(TOKENS, INPUTS), "fc.weight": uniform(2, CELLS), "fc.bias": uniform(2)}
X, H0, C0 = uniform(STEPS, BATCH, INPUTS), uniform(1, BATCH, CELLS), uniform(1, BATCH, CELLS)
LENGTHS = np.array([2, 6, 0])


def sigmoid(value):
    return 1 / (1 + np.exp(-value))


def by_hand(x, weights=FORWARD, h=0.0, c=0.0):
    w_ih, w_hh, b_ih, b_hh = (np.float64(part) for part in weights)
    h, ys = np.broadcast_to(h, (*x.shape[1:-1], CELLS)), []
    for x_t in x:
        i, f, g, o = np.split(x_t @ w_ih.T + b_ih + h @ w_hh.T + b_hh, 4, axis=-1)
        c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
        h = sigmoid(o) * np.tanh(c)
        ys.append(h)
    return np.stack(ys), h[None], c[None]


Y, H, C = by_hand(X)
Y_FROM_STATE = by_hand(X, h=H0[0], c=C0[0])[0]
Y_RAGGED = Y * (np.arange(STEPS)[:, None] < LENGTHS)[..., None]


def same(got, want):
    assert np.shape(got) == np.shape(want), (np.shape(got), np.shape(want))
    np.testing.assert_allclose(got, want, atol=3e-6, rtol=3e-6)


def raises(kind, function, *arguments, **options):
    try:
        function(*arguments, **options)
    except ValueError as error:
        assert isinstance(error, kind), error
    else:
        raise AssertionError(f"no {kind.__name__}")


def making():
    np.savez("weights.npz", **WEIGHTS)
    for backend in ("auto", "simd", "blas"):
        for dtype in ("float32", np.float64):
            model = lstmext.load("weights.npz", select=None, batch_first=True, backend=backend, dtype=dtype)
            assert (model.input_size, model.output_size, model.batch_first, model.dtype) == (INPUTS, CELLS, True, dtype)
            assert model.backend in ({"simd", "blas"} if backend == "auto" else {backend})
            same(model(X.swapaxes(0, 1))[0], Y.swapaxes(0, 1))
    model = lstmext.LSTM.from_arrays(WEIGHTS, select=None, batch_first=None, backend="auto", dtype=None)
    assert model.batch_first is False
    model = lstmext.LSTM.from_arrays(WEIGHTS, batch_first=False)
    model.save(Path("bundle.npz"))
    for reopened in (lstmext.load(Path("bundle.npz")), pickle.loads(pickle.dumps(model))):
        assert isinstance(reopened, lstmext.LSTM)
        same(reopened(X)[0], Y)

    options = {"num_layers": 1, "batch_first": False, "backend": "auto", "dtype": None}
    both = lstmext.LSTM.from_flat(FORWARD + BACKWARD, has_biases=True, bidirectional=True, **options)
    same(both(X)[0], np.concatenate([Y, by_hand(X[::-1], BACKWARD)[0][::-1]], axis=-1))
    same(lstmext.LSTM.from_flat(FORWARD[:2], has_biases=False)(X)[0], by_hand(X, [*FORWARD[:2], 0, 0])[0])

    lstmext.validate("weights.npz", select=None, backend="auto")
    lstmext.validate(PARTS, select="rnn,fc")
    raises(lstmext.ModelError, lstmext.validate, PARTS)
    raises(lstmext.ModelError, lstmext.load, "missing.npz")
    raises(lstmext.InputError, model, X[..., :-1])
    raises(lstmext.ModelError, both.stream)


def selecting():
    tokens = rng.integers(TOKENS, size=(STEPS, BATCH))
    head = by_hand(PARTS["embed.weight"][tokens])[0][-1] @ PARTS["fc.weight"].T + PARTS["fc.bias"]
    softmax = np.exp(head) / np.exp(head).sum(-1, keepdims=True)
    activations = {
        "sigmoid": sigmoid(head),
        "tanh": np.tanh(head),
        "relu": head.clip(0),
        "relu6": head.clip(0, 6),
        "softsign": head / (1 + abs(head)),
        "softplus": np.log1p(np.exp(head)),
        "softmax": softmax,
        "log_softmax": np.log(softmax),
        "identity": head,
        "linear": head,
        "leaky_relu": np.maximum(head, head / 100),
        "elu": np.where(head > 0, head, np.expm1(head)),
    }
    for name, want in activations.items():
        for pooling in ("last", "final"):
            same(
                lstmext.LSTM.from_arrays(PARTS, select=f"embed,rnn,{pooling},fc,{name}", batch_first=False)(tokens)[0],
                want,
            )


def calling():
    model, out, workspace = (
        lstmext.LSTM.from_arrays(WEIGHTS, batch_first=False),
        np.empty_like(Y, np.float32),
        lstmext.Workspace(),
    )
    y, (h, c) = model(X, state=None, lengths=None, batch_first=False, out=out, workspace=workspace, threads=2)
    assert y is out
    assert workspace.nbytes > 0
    for got, want in ((y, Y), (h, H), (c, C), (model.final_state(X, state=None, threads=1), (H, C))):
        same(got, want)
    assert tuple(model.output_shapes(X.shape, batch_first=None)) == (Y.shape, H.shape, C.shape)
    same(model(X.tolist(), (H0, C0))[0], Y_FROM_STATE)
    same(model(X[:, 0].astype(">f8"))[0], Y[:, 0])
    same(model(X, lengths=LENGTHS)[0], Y_RAGGED)
    same(model(X[:0], (H0, C0))[1], (H0, C0))

    second = cell_weights(CELLS)
    future = lstmext.LSTM.from_flat(second).submit(model.submit(X, lengths=None))

    async def wait():
        return await asyncio.wrap_future(future)

    same(asyncio.run(wait())[0], by_hand(Y, second)[0])

    events = []
    handle = model.add_observer(events.append)
    model(X)
    handle.remove()
    model(X)
    (event,) = events
    assert isinstance(event.name, str)
    assert event.seconds >= 0
    assert event.flops == 2 * STEPS * BATCH * 4 * CELLS * (INPUTS + CELLS)


def streaming():
    model = lstmext.LSTM.from_arrays(WEIGHTS, batch_first=False)
    stream = model.stream(batch=BATCH, state=(H0, C0), threads=1)
    assert isinstance(stream, lstmext.Stream)
    same(stream.step(X[0], out=np.empty((BATCH, CELLS), np.float32)), Y_FROM_STATE[0])
    branch = copy.copy(stream)
    same(stream.feed(X[1:], lengths=None, out=None), Y_FROM_STATE[1:])
    same(branch.step(X[1]), Y_FROM_STATE[1])
    stream.reset(rows=[0])
    stream.reset([False, True, False])
    assert list(stream.state[0][0].any(axis=1)) == [False, False, True]
    stream.reset()
    same(stream.feed(X), Y)
    same(stream.state, (H, C))
    same(model.stream().step(X[0, 0]), Y[0, 0])


def the_onnx_operator():
    w, r, b_w, b_r = (np.concatenate([np.split(part, 4)[gate] for gate in (0, 3, 1, 2)])[None] for part in FORWARD)
    b, peepholes = np.concatenate([b_w, b_r], axis=1), np.zeros((1, 3 * CELLS), np.float32)
    y, h, c = lstmext.onnx_lstm(X, w, r, b, [STEPS] * BATCH, 0 * H0, 0 * C0, peepholes, direction="forward")
    same(y, Y[:, None])
    same((h, c), (H, C))


def write_inputs(folder):
    Path(folder).mkdir()
    np.save(f"{folder}/plain.npy", X)
    np.savez(f"{folder}/stateful.npz", x=X, h0=H0, c0=C0)
    np.savez(f"{folder}/ragged.npz", x=X, lengths=LENGTHS)


def check_outputs(folder):
    for name, want in {"plain": Y, "stateful": Y_FROM_STATE, "ragged": Y_RAGGED}.items():
        same(np.load(f"{folder}/{name}.npy"), want)


def batch_jobs():
    model = lstmext.LSTM.from_arrays(WEIGHTS, batch_first=False)
    write_inputs("job")
    np.save("job/bad.npy", X[..., :-1])
    with ThreadPoolExecutor(2) as threads, ProcessPoolExecutor(1, get_context("spawn")) as processes:
        for folder, executor in {"own": None, "threads": threads, "processes": processes}.items():
            report = lstmext.run_files(model, ["job/"], folder, jobs=2, executor=executor, resume=True, progress=True)
            assert sorted(Path(path).name for path in report.written) == ["plain.npy", "ragged.npy", "stateful.npy"]
            assert [Path(path).name for path, _ in report.failed.items()] == ["bad.npy"]
            check_outputs(folder)
    report = lstmext.run_files(model, ["job/plain.npy"], "own", resume=True)
    assert [Path(path).name for path in report.skipped] == ["plain.npy"]


def command(line, status=0, given=None):
    name, *arguments = line.split()
    ended = subprocess.run([Path(sys.executable).with_name(name), *arguments], input=given, capture_output=True)
    assert ended.returncode == status, (line, ended.stderr)
    return ended.stdout


def commands():
    np.savez("parts.npz", **PARTS)
    write_inputs("in")
    for name, value in {"head": X[:2], "tail": X[2:], "swapped": X.swapaxes(0, 1), "lengths": LENGTHS}.items():
        np.save(f"{name}.npy", value)
    assert b"--select" in command("lstmext inspect parts.npz")
    assert command("lstmext inspect parts.npz --select rnn,fc")
    command("lstmext convert parts.npz rnn.npz --select rnn --time-major")
    command("lstmext convert parts.npz rows.npz --select rnn --batch-first")
    assert lstmext.load("rows.npz").batch_first

    assert command("lstm-run rnn.npz in/plain.npy --profile")
    command("lstmext run parts.npz head.npy --select rnn --time-major --backend blas --threads 1 -o r.npz")
    assert sorted(np.load("r.npz")) == ["c", "h", "y"]
    same(np.load(io.BytesIO(command("lstm-run rnn.npz tail.npy --state r.npz -o -"))), Y[2:])
    command("lstm-run rnn.npz - --batch-first --lengths lengths.npy -o y.npy", given=Path("swapped.npy").read_bytes())
    same(np.load("y.npy"), Y_RAGGED.swapaxes(0, 1))
    command("lstm-run rnn.npz in/ -o out/ --jobs 2 --resume")
    check_outputs("out")
    command("lstm-run missing.npz head.npy", status=1)
    command("lstm-run rnn.npz head.npy --no-such-option", status=2)
    assert all(option in command("lstm-run --help") for option in (b"--plot", b"--scheduler"))

    assert command("lstmext bench parts.npz --steps 3 --batch 2 --select rnn --backend simd --threads 1 --seconds 0.01")
    assert command("lstmext info")
    assert command("lstmext --version")
    command("lstmext codegen parts.npz -o src --name by_command --select rnn --max-steps 8")
    assert Path("src/by_command.h").exists()


C_PROGRAM = r"""
#include <stdio.h>

#include "both.h"
#include "words.h"

static words_session words;
static both_session both;

int main(void) {
    const int32_t tokens[] = {1, 2, 3}, bad = WORDS_TOKENS;
    float y[3][WORDS_OUTPUTS], x[BOTH_MAX_STEPS + 1][BOTH_INPUTS] = {{0}}, both_y[BOTH_MAX_STEPS + 1][BOTH_OUTPUTS];
    words_reset(&words);
    if (words_run(&words, tokens, 2, y[0]) != 0 || words_step(&words, &tokens[2], y[2]) != 0) return 1;
    if (words_step(&words, &bad, y[0]) != WORDS_BAD_TOKEN) return 2;
    for (int step = 0; step < 3; step++)
        for (int at = 0; at < WORDS_OUTPUTS; at++) printf("%.9f ", (double)y[step][at]);
    for (int at = 0; at < WORDS_H_WIDTH; at++) printf("%.9f ", (double)words.h[WORDS_CELLS - 1][at]);
    for (int at = 0; at < WORDS_C_WIDTH; at++) printf("%.9f ", (double)words.c[WORDS_CELLS - 1][at]);
    both_reset(&both);
    if (BOTH_MAX_STEPS != 8 || both_run(&both, x[0], BOTH_MAX_STEPS, both_y[0]) != 0) return 3;
    return both_run(&both, x[0], BOTH_MAX_STEPS + 1, both_y[0]) == BOTH_TOO_MANY_STEPS ? 0 : 4;
}
"""


def generated_c():
    header, words = lstmext.generate_c(lstmext.LSTM.from_arrays(PARTS, select="embed,rnn"), "c", name="words")
    _, both = lstmext.generate_c(
        lstmext.LSTM.from_flat(FORWARD + BACKWARD, bidirectional=True), "c", name="both", max_steps=8
    )
    assert Path(header).name == "words.h"
    Path("c/main.c").write_text(C_PROGRAM)
    subprocess.run(["cc", "-std=c99", "c/main.c", words, both, "-o", "c/main", "-lm"], check=True)
    printed = subprocess.run(["c/main"], check=True, capture_output=True).stdout.split()
    same(np.array(printed, float), np.concatenate(by_hand(PARTS["embed.weight"][1:4])).ravel())


def saved_files():
    """The pickle holds the bundle's model, and a workspace."""
    (pickled, workspace), call = pickle.loads((SAVED / "v1.pickle").read_bytes()), np.load(SAVED / "v1_call.npz")
    for model in (lstmext.load(SAVED / "v1.npz"), pickled):
        y, (h, c) = model(call["x"], workspace=workspace)
        for got, name in ((y, "y"), (h, "h"), (c, "c")):
            same(got, call[name])


if __name__ == "__main__":
    for part in (making, selecting, calling, streaming, the_onnx_operator, batch_jobs, commands, generated_c):
        part()
    saved_files()
    print("all as released")
