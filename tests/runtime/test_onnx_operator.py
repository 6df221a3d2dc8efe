"""`onnx_lstm`, and files of one LSTM node, against ONNX's own cases and ONNX Runtime."""

import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import helper

import lstmext
from lstmext import InputError, ModelError
from lstmext.formats.onnx.recurrent_weights import ACTIVATIONS

from builders import assert_matches_reference, normal
from peer_models import ONNX_INPUTS, onnx_lstm_model, onnxruntime_session
from strategies import given_on_each_backend


def test_the_cases_that_ship_with_onnx():
    from onnx.backend.test.case import node
    from onnx.backend.test.case.node import lstm  # noqa: F401  # importing it registers its cases

    cases = [case for case in node._NodeTestCases if case.name.startswith("test_lstm")]
    assert len(cases) >= 4
    for case in cases:
        (lstm_node,), ((inputs, outputs),) = case.model.graph.node, case.data_sets
        operands = dict(
            zip([key for key, name in zip(ONNX_INPUTS, lstm_node.input, strict=False) if name], inputs, strict=True)
        )
        results = lstmext.onnx_lstm(**operands, **{a.name: helper.get_attribute_value(a) for a in lstm_node.attribute})
        named = [result for result, name in zip(results, lstm_node.output, strict=False) if name]
        for got, want in zip(named, outputs, strict=True):
            np.testing.assert_allclose(got, want, rtol=case.rtol, atol=case.atol, strict=True, err_msg=case.name)


@st.composite
def calls(draw):
    steps, batch, hidden = (
        draw(st.integers(1, 4)),
        draw(st.sampled_from([1, 3, 7])),
        draw(st.sampled_from([1, 5, 8, 19])),
    )
    direction = draw(st.sampled_from(["forward", "reverse", "bidirectional"]))
    count, rng = 1 + (direction == "bidirectional"), np.random.default_rng(draw(st.integers(0, 999)))
    shapes = {"X": (steps, batch, 3), "W": (count, 4 * hidden, 3), "R": (count, 4 * hidden, hidden)}
    optional = {"B": (count, 8 * hidden), "P": (count, 3 * hidden)} | dict.fromkeys(
        ONNX_INPUTS[5:7], (count, batch, hidden)
    )
    shapes |= {name: shape for name, shape in optional.items() if draw(st.booleans())}
    operands = {
        name: (rng.uniform(-1, 1, shape) / shape[-1] ** 0.5).astype(np.float32) for name, shape in shapes.items()
    }
    if draw(st.booleans()):
        operands["sequence_lens"] = rng.integers(0, steps + 1, batch, dtype=np.int32)

    attributes = {"hidden_size": hidden, "direction": direction, "input_forget": draw(st.integers(0, 1))}
    attributes |= draw(st.sampled_from([{}, {"clip": 0.4}]))
    names = draw(st.lists(st.sampled_from(list(ACTIVATIONS)), min_size=3 * count, max_size=3 * count))
    if draw(st.integers(0, 3)):
        attributes["activations"] = names
        for position, parameter in enumerate(("activation_alpha", "activation_beta")):
            defaults = [ACTIVATIONS[name][1][position] for name in names if len(ACTIVATIONS[name][1]) > position]
            needed = max((index + 1 for index, default in enumerate(defaults) if default is None), default=0)
            if length := draw(st.integers(needed, len(defaults))):
                attributes[parameter] = rng.uniform(0.1, 0.9, length).astype(np.float32).tolist()
    return operands, attributes


@given(calls())
def test_random_options_match_onnxruntime(family, call):
    operands, attributes = call
    want = onnxruntime_session(onnx_lstm_model(operands, {}, **attributes)).run(None, operands)
    for got, expected in zip(lstmext.onnx_lstm(**operands, **attributes), want, strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-5, rtol=1e-5, strict=True)

    # ONNX Runtime refuses layout 1, which is the same with the batch axis first.
    swapped = {name: value.swapaxes(0, 1) for name, value in operands.items() if name in ("X", *ONNX_INPUTS[5:7])}
    results = lstmext.onnx_lstm(**operands | swapped, **attributes, layout=1)
    for got, expected in zip(results, want, strict=True):
        np.testing.assert_allclose(got, np.moveaxis(expected, -2, 0), atol=1e-5, rtol=1e-5, strict=True)


@given_on_each_backend(calls())
def test_a_file_with_a_stored_state_is_the_operator(tmp_path, backend, call):
    operands, attributes = call
    x, lengths = operands.pop("X"), operands.pop("sequence_lens", None)
    feeds = {"X": x} | ({} if lengths is None else {"sequence_lens": lengths})
    (tmp_path / "m.onnx").write_bytes(onnx_lstm_model(feeds, operands, **attributes))
    lstmext.load(tmp_path / "m.onnx").save(tmp_path / "m.npz")
    model = lstmext.load(tmp_path / "m.npz", backend=backend)
    y, want = model(x, lengths=lengths)[0], lstmext.onnx_lstm(**feeds, **operands, **attributes)[0]
    np.testing.assert_allclose(y, want.swapaxes(1, 2).reshape(y.shape), atol=1e-5, rtol=1e-5)
    assert_matches_reference(model, x, None, lengths, slack=3)


GOOD = {"X": normal(4, 3, 2), "W": normal(1, 20, 2), "R": normal(1, 20, 5)}


@pytest.mark.parametrize("alike", [False, True])
def test_a_stored_state_serves_other_batches_only_if_its_rows_are_alike(tmp_path, alike):
    h = np.repeat(normal(1, 1, 5), 3, axis=1) if alike else normal(1, 3, 5)
    (tmp_path / "m.onnx").write_bytes(
        onnx_lstm_model({"X": GOOD["X"]}, {"W": GOOD["W"], "R": GOOD["R"], "initial_h": h})
    )
    model = lstmext.load(tmp_path / "m.onnx")
    stream = model.stream(3)
    stream.feed(GOOD["X"])
    stream.reset()
    np.testing.assert_array_equal(stream.state[0], h)
    if alike:
        np.testing.assert_array_equal(model(GOOD["X"][:, 0])[0], model(GOOD["X"])[0][:, 0])
    else:
        with pytest.raises(InputError, match="each of 3 rows, but this batch has 1; pass state="):
            model(GOOD["X"][:, 0])


def test_no_steps_gives_a_zero_state():
    y, h, c = lstmext.onnx_lstm(**GOOD | {"X": np.zeros((0, 3, 2))}, initial_c=normal(1, 3, 5))
    assert y.shape == (0, 1, 3, 5) and not h.any() and not c.any()


def test_needs_no_onnx_package():
    call = "lstmext.onnx_lstm([[[1]]], [[[0]] * 4], [[[0]] * 4])"
    script = f"import sys; sys.modules['onnx'] = None; import lstmext; print({call}[2])"
    assert subprocess.run([sys.executable, "-I", "-c", script], capture_output=True, text=True).stdout == "[[[0.]]]\n"


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"direction": "backward"}, ModelError, "direction is 'backward'"),
        ({"direction": "bidirectional"}, ModelError, r"R has shape \(1, 20, 5\), but \(2, "),
        ({"hidden_size": 4}, ModelError, "with hidden_size 4"),
        ({"clip": 0}, ModelError, "clip is 0"),
        ({"clip": np.nan}, ModelError, "clip is nan"),
        ({"layout": 2}, ModelError, "layout is 2"),
        ({"linear_before_reset": 1}, ModelError, "linear_before_reset is not understood"),
        ({"activations": ["Tanh"]}, ModelError, "needs three for each direction"),
        ({"activations": ["Gelu"] * 3}, ModelError, "'Gelu' is not one of"),
        ({"activations": ["Affine"] * 3, "activation_alpha": [1] * 3}, ModelError, "needs a value in activation_beta"),
        ({"activations": ["ThresholdedRelu"] * 3}, ModelError, "needs a value in activation_alpha"),
        ({"B": normal(1, 20)}, ModelError, r"B has shape \(1, 20\), but \(1, 40\)"),
        ({"P": normal(15)}, ModelError, r"P has shape \(15,\)"),
        ({"X": normal(4, 2)}, InputError, r"X has shape \(4, 2\)"),
        (
            {"initial_h": normal(3, 1, 5)},
            InputError,
            r"initial_h has shape \(3, 1, 5\), but this call needs \(1, 3, 5\)",
        ),
        ({"sequence_lens": [1, 5, 1]}, InputError, r"sequence_lens\[1\] is 5"),
    ],
)
def test_bad_call(change, error, message):
    with pytest.raises(error, match=message):
        lstmext.onnx_lstm(**GOOD | change)
