"""A file that takes lengths gives what ONNX Runtime gives, padded steps included."""

import pickle

import numpy as np
import pytest
from click.testing import CliRunner
from onnx_graphs import X, graph, load, oracle

import lstmext
from lstmext.cli.main import main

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


def test_generated_c_takes_the_lengths_too(tmp_path):
    assert_close(Generated(load(tmp_path, ragged()), tmp_path)(X, lengths=LENGTHS)[0], oracle(ragged(), n=LENGTHS))


def test_a_file_without_lengths_pads_with_zeros(tmp_path):
    y, _ = load(tmp_path, graph(f"full = LSTM(x, W, R) {HEAD}"))(X, lengths=LENGTHS)
    assert y[:2, 0].all() and not y[2:, 0].any()
