"""Several inputs and outputs, and sequences whose lengths a network constrains, in Python and on the command line."""

from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from lstmext import InputError, ModelError
from lstmext.cli.main import main
from lstmext.formats.common.chain import FLATTEN, chain_of
from lstmext.ir import stages
from lstmext.ir.building import Builder
from lstmext.ir.spec import Output
from lstmext.ir.stages import Convolution, Dense, Input, Window

from builders import assert_same_bits, masked_chain, model_of, normal, torch_layer

X0, X1, X2 = normal(6, 3, 5), normal(4, 3, 2, seed=2), normal(3, 4, seed=3)
VALID, CAUSAL = (Convolution(normal(5, 3, 5) / 4, normal(5), Window(3, before=before)) for before in (0, 2))


def towers():
    """A layer on each of two sequences, their final h joined with a vector, and the first layer's output too."""
    builder = Builder()
    ports = Input("prices", "sequence", 5, 6), Input("news", "sequence", 2, None, (2, 1)), Input("site", "vector", 4)
    prices, news, site = (builder.add(port) for port in ports)
    first, second = builder.add(torch_layer(), prices), builder.add(torch_layer(inputs=2), news)
    joined = builder.add(stages.Concatenate(), *(builder.add(stages.FINAL, layer) for layer in (first, second)), site)
    outputs = [Output("score", builder.add(Dense(normal(1, 18)), joined)), Output("track", first)]
    return model_of(builder.spec([prices, news, site], outputs, False), "simd")


def command(line):
    return CliRunner().invoke(main, line.split(), catch_exceptions=False)


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_model_says_what_it_takes_and_gives():
    model = towers()
    assert [(port.name, port.kind, port.width, port.steps) for port in model.inputs + model.outputs] == [
        *(("prices", "sequence", 5, 6), ("news", "sequence", 2, None), ("site", "vector", 4, None)),
        *(("score", "vector", 1, None), ("track", "sequence", 7, 6)),
    ]
    strided = Convolution(normal(5, 3, 5), None, Window(3, 2))
    builder = Builder()
    x = builder.add(Input("x", "sequence", 5, 10))
    spec = builder.spec([x], [Output("y", builder.chain(x, [strided, torch_layer()]))], None)
    assert model_of(spec).outputs[0].steps == 4


def test_every_form_of_several_inputs_and_outputs():
    model = towers()
    want = model((X0, X1, X2))
    assert [y.shape for y in want[0]] == [(3, 1), (6, 3, 7)]
    for x in ([X0, X1.tolist(), X2], {"site": X2, "news": X1, "prices": X0}, (X0, X1[..., None], X2)):
        assert_same_bits(model(x), want)
    out = np.empty((3, 1), np.float32), np.empty((7, 3, 6), np.float32).T
    assert all(y is place for y, place in zip(model((X0, X1, X2), out=out)[0], out, strict=True))
    assert_same_bits((out, want[1]), want)


def test_each_sequence_may_have_lengths_of_its_own():
    model = towers()
    (score, track), _ = model((X0, X1, X2), lengths=([6, 2, 4], [1, 4, 3], None))
    (alone, start), _ = model((X0[:2, 1], X1[:, 1], X2[1]))
    np.testing.assert_equal((score[1], track[:2, 1], track[2:, 1]), (alone, start, 0))
    by_name = {"site": None, "news": [1, 4, 3], "prices": [6, 2, 4]}
    np.testing.assert_equal(model((X0, X1, X2), lengths=by_name)[0], (score, track))
    np.testing.assert_equal(model((X0[:, 1], X1[:, 1], X2[1]), lengths=(2, 4, None))[0][0], alone)


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (X0, {}, r"3 inputs, but x is one ndarray; pass a tuple of \(prices, news, site\)"),
        ((X0, X1), {}, "3 inputs, but x has 2"),
        ({"prices": X0}, {}, "x names prices"),
        ((X1, X0, X2), {}, "x0 of shape .* has 2 features, but this model takes 5"),
        ((X0, X1[:, :2], X2), {}, "x0 .* has 3 rows, but x1 .* has 2 rows"),
        ((X0, X1, X2[0]), {}, "x2 .* has no batch axis"),
        ((X0, X1, X2[None]), {}, "x2 .* is one vector for each row"),
        ((X0, X1, X2), {"lengths": [1, 2, 3]}, "its sequences have 4, 6 steps; pass a tuple"),
        ((X0, X1, X2), {"lengths": (None, [1, 5, 1], None)}, r"lengths1\[1\] is 5"),
        ((X0, X1, X2), {"lengths": (None, None, [1, 1, 1])}, "None for an input that is a vector"),
        ((X0, X1, X2), {"out": np.empty((3, 1), np.float32)}, "out must be a tuple of 2"),
    ],
)
def test_bad_call(x, options, message):
    with pytest.raises(InputError, match=message):
        towers()(x, **options)


def test_a_sequence_must_be_long_enough_for_every_window(backend):
    model = model_of(chain_of([VALID, VALID, torch_layer()], False), backend)
    assert model(X0[:5])[0].shape == (1, 3, 7)
    with pytest.raises(InputError, match="x has 4 steps, but this model needs at least 5"):
        model(X0[:4])
    assert not model(X0, lengths=[6, 4, 5])[0][:, 1].any()
    with pytest.raises(ModelError, match=r"looks ahead in time at stage 1 \(convolution 5 -> 5: window 3\)"):
        model.stream()


def test_flattening_needs_just_so_many_steps(backend):
    model = model_of(chain_of([torch_layer(), FLATTEN, Dense(normal(2, 6 * 7))], False), backend)
    assert model.inputs[0].steps == 6 and model(X0)[0].shape == (3, 2)
    with pytest.raises(InputError, match=r"needs sequences of 6 steps, but gets one of 5; the file was built for 6"):
        model(X0[:5])
    with pytest.raises(InputError, match=r"in row 1, .* gets one of 2"):
        model(X0, lengths=[6, 2, 6])


def test_an_npz_may_use_the_names_of_the_inputs():
    (model := towers()).save("m.npz")
    np.savez("x.npz", site=X2, news=X1, prices=X0)
    assert command("run m.npz x.npz -o r.npz").exit_code == 0
    np.testing.assert_array_equal(np.load("r.npz")["y0"], model((X0, X1, X2))[0][0])


def test_the_commands_take_several_inputs_and_outputs():
    model = towers()
    model.save("m.npz")
    np.savez("x.npz", x0=X0, x1=X1, x2=X2, lengths1=[1, 4, 3])
    assert command("run m.npz x.npz -o r.npz --profile").exit_code == 0
    (y0, y1), (h, c) = model((X0, X1, X2), lengths=(None, [1, 4, 3], None))
    np.testing.assert_equal(dict(np.load("r.npz")), {"y0": y0, "y1": y1, "h": h, "c": c})
    assert "x0 (6, 3, 5), x1 (4, 3, 2), x2 (3, 4) -> y0 (3, 1), y1 (6, 3, 7)" in command("run m.npz x.npz").stdout
    shown = command("inspect m.npz").stdout
    assert "x2 (site): 4 features for each sequence" in shown and "concatenate to 18 [reads 3, 4, x2]" in shown
    assert "step:" in command("bench m.npz --seconds 0").stdout

    assert "2 outputs, which need an .npz" in command("run m.npz x.npz -o y.npy").stderr and not Path("y.npy").exists()
    np.save("one.npy", X0)
    assert "save an .npz of x0 (prices), x1 (news), x2 (site)" in command("run m.npz one.npy").stderr


def run_in_two_parts(spec, x, keys=None):
    model_of(spec).save("m.npz")
    np.save("first.npy", x[:3])
    np.save("second.npy", x[3:])
    command("run m.npz first.npy -o r.npz")
    np.savez("state.npz", **{new: np.load("r.npz")[old] for old, new in (keys or {}).items()})
    return command(f"run m.npz second.npy --state {'state' if keys else 'r'}.npz -o y.npy")


@pytest.mark.parametrize(
    ("spec", "keys"),
    [
        (masked_chain("repeat", 0, Dense(normal(2, 7), normal(2))), None),
        (masked_chain("repeat", 0, Dense(normal(2, 7), normal(2))), {"h": "h", "c": "c"}),
        (chain_of([CAUSAL, torch_layer()], False), None),
        (chain_of([torch_layer(), stages.Total("mean")], False), None),
    ],
)
def test_state_carries_on_exactly(spec, keys):
    x = X0 * np.float32([1, 1, 1, 0, 0, 1])[:, None, None]
    assert run_in_two_parts(spec, x, keys).exit_code == 0
    y = model_of(spec)(x)[0]
    np.testing.assert_array_equal(np.load("y.npy"), y[3:] if y.ndim == 3 else y)


def test_state_refuses_what_it_cannot_carry_on_but_may_start_a_sequence():
    causal, valid = (chain_of([convolution, torch_layer()], False) for convolution in (CAUSAL, VALID))
    assert "carries more than h and c" in run_in_two_parts(causal, X0, {"h": "h", "c": "c"}).stderr
    assert "one run can't carry on from another" in run_in_two_parts(valid, X0).stderr
    assert run_in_two_parts(valid, X0, {"h": "h0", "c": "c0"}).exit_code == 0
    both_ways = run_in_two_parts(chain_of([torch_layer(bidirectional=True)], False), X0)
    assert both_ways.exit_code == 1 and "name them h0 and c0" in both_ways.stderr
