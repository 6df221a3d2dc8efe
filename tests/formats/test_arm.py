"""Arm's cell from its tensor names, and `validate`."""

import itertools

import numpy as np
import pytest

import lstmext
from lstmext import ModelError

from builders import normal, time_major
from peer_models import arm_weights, litert_runner, tflite_lstm_model

X = normal(6, 3, 5)
EVERYTHING = arm_weights(5, 9, peephole=True, projection=4, norm=True)


@pytest.mark.parametrize("activation", ["tanh", "relu", "relu6", "relu_n1_to_1"])
@pytest.mark.parametrize(
    ("cifg", "peephole", "projection", "norm"), [*itertools.product([0, 1], [0, 1], [0, 11], [0, 1])]
)
def test_all_16_combinations_match_litert(tmp_path, backend, activation, cifg, peephole, projection, norm):
    pytest.importorskip("ai_edge_litert", reason="LiteRT is the oracle; make frameworks installs it")
    weights = arm_weights(5, 19, cifg=cifg, peephole=peephole, projection=projection, norm=norm)
    weights |= {"activation": activation, "cell_clip": 0.25, "projection_clip": 0.2}
    contents = tflite_lstm_model(weights, X.shape)
    want = litert_runner(contents)(X)
    np.savez(tmp_path / "arm.npz", **weights)
    (tmp_path / "arm.tflite").write_bytes(contents)
    for name in ("arm.npz", "arm.tflite"):
        model = lstmext.load(tmp_path / name, batch_first=False, backend=backend)
        np.testing.assert_allclose(model(X)[0], want, atol=3e-6)
        np.testing.assert_allclose(list(map(model.stream(3).step, X)), want, atol=3e-6)


def test_a_clip_of_zero_is_off_and_a_prefix_is_allowed():
    spelt_out = EVERYTHING | {"cell_clip": 0, "projection_clip": np.zeros(1), "activation": b"Tanh"}
    model = time_major({f"lstm.{name}": value for name, value in spelt_out.items()})
    np.testing.assert_array_equal(model(X)[0], time_major(EVERYTHING)(X)[0])


def test_validate_packs_nothing(monkeypatch, tmp_path):
    monkeypatch.delattr(lstmext.backends.cpu, "Engine")
    np.savez(tmp_path / "arm.npz", **EVERYTHING)
    assert lstmext.validate(EVERYTHING) is None and lstmext.validate(tmp_path / "arm.npz") is None
    with pytest.raises(lstmext.InputError, match="backend"):
        lstmext.validate(EVERYTHING, backend="neon")


NO_INPUT_GATE = dict.fromkeys(["input_to_input_weights", "recurrent_to_input_weights", "input_gate_bias"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cell_to_output_weights": None}, "peephole set is incomplete.*lacks cell_to_output_weights"),
        ({"cell_to_input_weights": None}, "lacks cell_to_input_weights"),
        ({"input_gate_bias": None}, "input gate is incomplete.*lacks input_gate_bias"),
        ({"cell_layer_norm_weights": None}, "layer norm is incomplete.*lacks cell_layer_norm_weights"),
        ({"projection_weights": None}, "lacks projection_weights"),
        ({"cell_bias": None}, "cell_bias is missing"),
        (NO_INPUT_GATE | {"cell_to_input_weights": None}, "input_layer_norm_weights can't be used"),
        ({"forget_gate_bias": np.zeros((9, 1))}, r"forget_gate_bias has shape \(9, 1\), but \(9,\)"),
        ({"input_to_forget_weights": np.zeros((1, 9, 5))}, r"input_to_forget_weights has shape \(1, 9, 5\)"),
        ({"recurrent_to_cell_weights": np.zeros((9, 9))}, r"recurrent_to_cell_weights .* but \(9, 4\)"),
        ({"cell_clip": -1.0}, "cell_clip is -1"),
        ({"projection_clip": -0.5}, "projection_clip is -0.5"),
        ({"cell_clip": [1, 2]}, r"cell_clip has shape \(2,\)"),
        ({"activation": "none"}, "'none' is refused"),
        ({"activation": 4}, "activation is '4', but must be one of tanh"),
        ({"cell_to_cell_weights": np.zeros(9)}, "cell_to_cell_weights"),
    ],
)
@pytest.mark.parametrize("reader", [lstmext.validate, lstmext.LSTM.from_arrays])
def test_refused_by_name(reader, change, message):
    with pytest.raises(ModelError, match=message):
        reader({name: value for name, value in (EVERYTHING | change).items() if value is not None})
