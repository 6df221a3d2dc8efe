"""Named weights, flat lists and .npz files."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest

import lstmext
from lstmext import LSTM, InputError, ModelError

from builders import assert_same_bits, normal, run_script, time_major, torch_weights

X = normal(4, 2, 5)


def prefixed(prefix, weights):
    return {prefix + name: value for name, value in weights.items()}


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("prefix", ["", "lstm.", "_orig_mod.encoder.rnn."])
def test_npz(tmp_path, save, prefix):
    weights = torch_weights(layers=11, bidirectional=True, projection=2)
    stored = {name: np.asfortranarray(value).astype(">f4") for name, value in sorted(weights.items())}
    save(tmp_path / "w.npz", **prefixed(prefix, stored))
    assert_same_bits(lstmext.load(tmp_path / "w.npz", batch_first=False)(X), time_major(weights)(X))


def test_lstm_cell_names():
    weights = torch_weights()
    cell = {"cell." + name.removesuffix("_l0"): value for name, value in weights.items()}
    assert_same_bits(time_major(cell)(X), time_major(weights)(X))


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("bidirectional", [False, True])
def test_flat_list(bias, bidirectional):
    weights = torch_weights(layers=2, bias=bias, bidirectional=bidirectional)
    model = LSTM.from_flat(list(weights.values()), num_layers=2, has_biases=bias, bidirectional=bidirectional)
    assert_same_bits(model(X), time_major(weights)(X))


def test_flat_list_of_the_wrong_length():
    with pytest.raises(ModelError, match=r"params has 4 arrays, but num_layers=2.* need 8"):
        LSTM.from_flat(list(torch_weights().values()), num_layers=2)


def test_weights_are_copied(tmp_path):
    weights = torch_weights()
    model = time_major(weights)
    before = model(X)
    for value in weights.values():
        value[...] = 0
    assert_same_bits(model(X), before)
    assert_same_bits(pickle.loads(pickle.dumps(model))(X), before)


@pytest.mark.parametrize(
    ("stored", "asked", "computed"),
    [
        ("f2", None, "f4"),
        ("f4", None, "f4"),
        ("f8", None, "f8"),
        (">f8", None, "f8"),
        ("f8", "f4", "f4"),
        ("f4", "f8", "f8"),
    ],
)
def test_compute_type(stored, asked, computed):
    model = time_major({name: value.astype(stored) for name, value in torch_weights().items()}, dtype=asked)
    assert model.dtype == model(X)[0].dtype == np.dtype(computed)


def test_widening_adds_the_two_biases_exactly():
    weights = torch_weights()
    wide = time_major({name: value.astype(np.float64) for name, value in weights.items()})
    assert_same_bits(time_major(weights, dtype=np.float64)(X), wide(X))


def test_auto_backend(family):
    assert time_major(torch_weights()).backend == ("blas" if family == "generic" else "simd")
    assert time_major(torch_weights(), dtype="float64").backend == ("blas" if family == "generic" else "simd")


def test_unknown_family(monkeypatch):
    monkeypatch.setenv("LSTMEXT_ISA", "mmx")
    with pytest.raises(InputError, match=r"LSTMEXT_ISA is 'mmx', but this CPU runs only .*generic"):
        time_major(torch_weights())


@pytest.mark.parametrize("option", [{"backend": "cuda"}, {"dtype": "int8"}, {"batch_first": 2}, {"select": "a,,b"}])
def test_bad_option(option):
    with pytest.raises(InputError, match=next(iter(option))):
        time_major(torch_weights(), **option)


def test_select_takes_whole_dotted_parts():
    first, second = torch_weights(seed=1), torch_weights(seed=2)
    both = prefixed("net.lstm.", first) | prefixed("net.lstm2.", second)
    assert_same_bits(time_major(both, select="net.lstm")(X), time_major(first)(X))
    with pytest.raises(ModelError, match=r"the file's parts are 'net\.lstm', 'net\.lstm2'"):
        time_major(both, select="net.ls")
    with pytest.raises(ModelError, match="more than one layer"):
        time_major(both, select="net")


def test_nothing_is_dropped_silently():
    weights = torch_weights() | {"mean": np.zeros(5)}
    with pytest.raises(ModelError, match=r"mean \(5\).*--select \."):
        time_major(weights)
    assert_same_bits(time_major(weights, select=".")(X), time_major(torch_weights())(X))
    with pytest.raises(ModelError, match=r"lstm\.mean"):
        time_major(prefixed("lstm.", weights), select="lstm")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight_hh_l1": None}, "weight_hh_l1 is missing"),
        ({"bias_hh_l0_reverse": None}, "bias_hh_l0_reverse is missing"),
        ({"weight_ih_l3": np.zeros((28, 14))}, "weight_hh_l2 is missing"),
        ({"weight_ih": np.zeros((28, 5))}, "not understood: weight_ih"),
        ({"weight_hr_l1": np.zeros((7, 7))}, "weight_hr_l0 is missing"),
        ({"weight_ih_l1": np.zeros((28, 7))}, r"weight_ih_l1 has shape \(28, 7\), but \(28, 14\) is needed"),
        ({"weight_ih_l0_reverse": np.zeros((28, 6))}, r"weight_ih_l0_reverse has shape \(28, 6\), but \(28, 5\)"),
        ({"weight_ih_l0": np.zeros((28, 0))}, r"weight_ih_l0 has shape \(28, 0\)"),
        ({"bias_ih_l0": np.zeros((1, 28))}, r"bias_ih_l0 has shape \(1, 28\), but \(28,\)"),
        ({"weight_hh_l0": np.zeros((14, 7))}, "a GRU 3 times"),
        ({"weight_hh_l0": np.zeros((7, 28))}, "may be transposed"),
        ({"bias_ih_l1": np.r_[np.zeros(27), np.nan]}, r"bias_ih_l1 holds nan at \[27\]"),
        ({"weight_hh_l0": np.full((28, 7), -np.inf)}, r"weight_hh_l0 holds -inf at \[0, 0\]"),
        ({"weight_hh_l0": np.full((28, 7), 1e300)}, "in float32 holds inf"),
        ({"bias_ih_l0": np.zeros(28, complex)}, "bias_ih_l0 must be an array of real numbers"),
    ],
)
def test_bad_tensor(change, message):
    weights = torch_weights(layers=2, bidirectional=True) | change
    with pytest.raises(ModelError, match=message):
        time_major({name: value for name, value in weights.items() if value is not None}, dtype="float32")


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda file: None, "the file is empty"),
        (lambda file: (np.savez(file, **torch_weights()), file.truncate(900)), "truncated or damaged"),
        (lambda file: pickle.dump(torch_weights(), file), "a plain pickle"),
        (lambda file: np.savez(file, torch_weights()), "pickled"),
        (lambda file: np.save(file, X), r"one array of shape \(4, 2, 5\)"),
        (lambda file: np.savez(file), "there are no tensors"),
        (lambda file: np.savez(file, X), r"no tensor has an LSTM's name.*arr_0 \(4 x 2 x 5\)"),
        (lambda file: file.write(b"version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
    ],
)
def test_bad_file(tmp_path, write, message):
    with (tmp_path / "w.npz").open("wb") as file:
        write(file)
    with pytest.raises(ModelError, match=rf"w\.npz: .*{message}"):
        lstmext.load(tmp_path / "w.npz")


def test_missing_file_and_folder(tmp_path):
    with pytest.raises(ModelError, match=r"absent\.npz: No such file"):
        lstmext.load(tmp_path / "absent.npz")
    with pytest.raises(ModelError, match="it is a folder, but not a Keras model's"):
        lstmext.load(tmp_path)


@pytest.mark.parametrize("case", ["torch*/model.npz", "*/model.keras", "*/model.onnx"])
def test_a_load_imports_no_framework(case):
    folder = Path(__file__).parents[1] / "data" / "cases"
    path = min(folder.glob(case))
    select = json.loads(path.with_name("case.json").read_text()).get("select")
    script = f"import sys, lstmext; lstmext.load({str(path)!r}, select={select!r}); print(*sys.modules)"
    assert not {"torch", "keras", "onnxruntime", "pandas"} & set(run_script(script).split())
