"""Files whose axes are easy to take for others: rows for steps, steps for channels, and a state for an input."""

import numpy as np
import pytest
from onnx import helper
from onnx_graphs import graph, load, oracle

import lstmext
from lstmext import InputError, ModelError

from builders import lstmext_command, normal

CELLS = "full, h, c = LSTM<hidden_size=4>(t, W, R) s = Squeeze(full, one)"
ROWS = normal(5, 4)


def assert_close(got, want):
    np.testing.assert_allclose(got.reshape(want.shape), want, atol=2e-6)


@pytest.mark.parametrize("rows", ["B", 5, 1])
@pytest.mark.parametrize("axis", ["zero", "one"])
def test_rows_without_a_state_each_start_from_zero(tmp_path, rows, axis):
    swap = "Identity" if axis == "zero" else "Transpose<perm=[1,0,2]>"
    file = graph(f"u = Unsqueeze(x, {axis}) t = {swap}(u) {CELLS} y = Squeeze(s, zero)", f"float[{rows},4] x")
    model, wanted = load(tmp_path, file), [oracle(file, x=np.tile(row, (5 if rows == 5 else 1, 1)))[0] for row in ROWS]
    assert model.inputs[0].kind == "vector"
    np.testing.assert_allclose(model(ROWS)[0], np.stack(wanted), atol=2e-6, strict=True)


def one_step(before, after="y = Squeeze(s, zero)"):
    cell = 'full, h, c = LSTM<hidden_size=4>(t, W, R, "", "", h1, c1) s = Squeeze(full, one)'
    body = f"t = Unsqueeze(x, zero) k = Unsqueeze(keep, zero) {before} {cell} {after}"
    file = graph(body, "float[B,4] x, float[1,B,4] h0, float[1,B,4] c0, float[B,1] keep")
    file.graph.output.extend(helper.make_tensor_value_info(name, 1, None) for name in "hc")
    return file


@pytest.mark.parametrize("before", ["h1 = Mul(h0, k) c1 = Mul(c0, k)", "h1 = Identity(h0) c1 = Mul(c0, k)"])
def test_a_flag_that_clears_the_state_is_refused(tmp_path, before):
    with pytest.raises(ModelError, match="changes the state between steps"):
        load(tmp_path, one_step(before))


def test_an_example_of_one_step_that_hides_its_time_axis_keeps_to_one(tmp_path):
    file = graph(f"t = Identity(x) {CELLS} y = Squeeze(s, zero)", "float[1,B,4] x")
    model = load(tmp_path, file)
    assert_close(model(ROWS[None])[0], oracle(file, x=ROWS[None]))
    with pytest.raises(InputError, match="needs sequences of 1 steps"):
        model(normal(3, 5, 4))


def test_a_square_x_for_a_channels_first_file_needs_a_layout(tmp_path, backend):
    file, x = graph(f"t = Transpose<perm=[2,0,1]>(x) {CELLS} y = Gather(s, minus)", "float[B,4,T] x"), normal(3, 4, 4)
    load(tmp_path, file).save(tmp_path / "m.npz")
    np.save(tmp_path / "x.npy", x)
    model, wanted = lstmext.load(tmp_path / "m.npz", backend=backend), oracle(file, x=x)
    with pytest.raises(InputError, match=r"x\.swapaxes\(1, 2\).*batch_first=True"):
        model(x)
    assert "--batch-first" in lstmext_command(f"run {tmp_path}/m.onnx {tmp_path}/x.npy", 1).stderr
    assert_close(model(x.swapaxes(1, 2), batch_first=True)[0], wanted)
    assert_close(load(tmp_path, file, batch_first=True)(x.swapaxes(1, 2))[0], wanted)
    assert_close(model(x[..., :3].swapaxes(1, 2))[0], oracle(file, x=x[..., :3].copy()))


@pytest.mark.parametrize("front", ["f = BatchNormalization(x, k, k, k, positive)", "f = Conv<pads=[1,1]>(x, filters)"])
def test_a_fixed_number_of_steps_may_be_channels(tmp_path, front):
    constants = {"k": normal(7), "positive": abs(normal(7)) + 1, "filters": normal(5, 7, 3) / 4}
    body, x = f"{front} t = Transpose<perm=[1,0,2]>(f) {CELLS} y = Gather(s, minus)", normal(3, 7, 4)
    model = load(tmp_path, file := graph(body, "float[B,7,4] x", **constants))
    assert_close(model(x)[0], oracle(file, x=x))
    with pytest.raises(InputError, match="7 steps"):
        model(normal(3, 8, 4))


@pytest.mark.parametrize(
    "test", ["Greater(x, zero)", "GreaterOrEqual(x, one)", "Greater(x, two)", "Less(x, two)", "LessOrEqual(two, x)"]
)
def test_a_mask_may_compare_the_tokens(tmp_path, test):
    mask = f"m = {test} f = Cast<to=1>(m) k = Unsqueeze(f, minus)"
    file = graph(f"{mask} t = Gather(table, x) {CELLS} y = Mul(s, k)", "int64[T,B] x", table=normal(6, 4), two=[2])
    tokens = np.arange(18).reshape(6, 3) * 5 % 6
    assert_close(load(tmp_path, file)(tokens)[0], oracle(file, x=tokens))
