"""A file that takes lengths gives what ONNX Runtime gives, padded steps included."""

import pickle

import numpy as np
import pytest
from click.testing import CliRunner
from onnx_graphs import LSTM, X, graph, load, oracle

import lstmext
from lstmext.cli.main import main
from lstmext.runtime.model import core_of

from generated import Generated

LENGTHS = np.array([2, 5, 0], np.int32)
HEAD = "s = Squeeze(full, one) p = MatMul(s, M) q = Add(p, b) y = Softmax(q)"


def ragged(direction="forward"):
    lstm = f'full = LSTM<hidden_size=4, direction="{direction}">(x, W, R, "", n)'
    return graph(f"{lstm} {HEAD}", "float[T,B,4] x, int32[B] n")


def assert_close(got, want):
    np.testing.assert_allclose(got, want, atol=2e-6, strict=True)


@pytest.mark.parametrize("direction", ["forward", "reverse"])
def test_padded_steps_give_the_head_of_zeros(tmp_path, backend, direction):
    model, want = load(tmp_path, ragged(direction), backend=backend), oracle(ragged(direction), n=LENGTHS)
    model.save(tmp_path / "m.npz")
    selected = lstmext.load(tmp_path / "m.onnx", select="full,p,q,softmax", backend=backend)
    for each in (model, selected, lstmext.load(tmp_path / "m.npz", backend=backend), pickle.loads(pickle.dumps(model))):
        assert_close(each(X, lengths=LENGTHS)[0], want)
    out = np.full((3, 5, 4), np.nan, np.float32)
    model(X.swapaxes(0, 1), lengths=LENGTHS, batch_first=True, out=out)
    assert_close(out, want.swapaxes(0, 1))
    assert_close(model(X[:, 0], lengths=2)[0], want[:, 0])
    assert_close(model(X)[0], oracle(ragged(direction), n=np.full(3, 5, np.int32)))


def test_a_stream_pads_alike(tmp_path, backend):
    stream, want = load(tmp_path, ragged(), backend=backend).stream(3), oracle(ragged(), n=LENGTHS)
    assert_close(stream.feed(X[:3], lengths=np.minimum(LENGTHS, 3)), want[:3])
    assert_close(stream.step(X[3])[1], want[3, 1])


def test_the_command_line_pads_alike(tmp_path):
    load(tmp_path, ragged())
    np.savez(tmp_path / "in.npz", x=X, lengths=LENGTHS)
    model, source, target = (str(tmp_path / name) for name in ("m.onnx", "in.npz", "out.npz"))
    assert CliRunner().invoke(main, ["run", model, source, "-o", target]).exit_code == 0
    assert_close(np.load(target)["y"], oracle(ragged(), n=LENGTHS))
    assert "hides steps past the lengths" in CliRunner().invoke(main, ["inspect", model]).stdout


def test_generated_c_pads_alike_and_runs_without_lengths(tmp_path):
    generated = Generated(load(tmp_path, ragged()), tmp_path)
    assert_close(generated(X, lengths=LENGTHS)[0], oracle(ragged(), n=LENGTHS))
    assert_close(generated(X)[0], oracle(ragged(), n=np.full(3, 5, np.int32)))


@pytest.mark.parametrize(
    ("rest", "reads_padding"),
    [
        ("y = Identity(s)", False),
        ('f, g = LSTM<hidden_size=4>(s, W, R, "", n) v = Squeeze(g, zero) y = Gemm(v, M, b)', False),
        ("y = Gather(s, last)", True),
        ("y = ReduceMax<axes=[0], keepdims=0>(s)", True),
        ("f = LSTM<hidden_size=4>(s, W, R) y = Squeeze(f, one)", True),
    ],
)
def test_rows_stop_at_their_lengths_only_if_no_result_shows_it(tmp_path, rest, reads_padding):
    body = f'full = LSTM<hidden_size=4>(x, W, R, "", n) s = Squeeze(full, one) {rest}'
    file = graph(body, "float[T,B,4] x, int32[B] n", last=-1)
    model = load(tmp_path, file)
    assert core_of(model).spec.takes_lengths == reads_padding
    assert_close(model(X, lengths=LENGTHS)[0], oracle(file, n=LENGTHS))


def test_a_file_without_lengths_pads_with_zeros(tmp_path):
    y, _ = load(tmp_path, graph(f"full = LSTM(x, W, R) {HEAD}"))(X, lengths=LENGTHS)
    assert y[:2, 0].all() and not y[2:, 0].any()


def test_a_mask_for_one_row_of_a_free_length_is_a_sequence(tmp_path):
    body = f"{LSTM} column = Transpose(mask) m = Unsqueeze(column, minus) y = Mul(s, m)"
    model, mask = graph(body, "float[T,1,4] x, float[1,T] mask"), X[None, :, 1, 0].copy()
    want = oracle(model, x=X[:, :1].copy(), mask=mask)
    np.testing.assert_allclose(load(tmp_path, model)((X[:, :1], mask.T[..., None]))[0], want, atol=2e-6)
