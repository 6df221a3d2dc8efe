"""Small saved models of every format, with the outputs that their own frameworks gave."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import lstmext
from lstmext import ModelError
from lstmext.cli.main import main

from generated import assert_case_through_generated_c, load_case

CASES = Path(__file__).parents[1] / "data" / "cases"
RUNNABLE = sorted(case.name for case in CASES.iterdir())


def open_case(name):
    (path,), meta = (CASES / name).glob("model.*"), json.loads((CASES / name / "case.json").read_text())
    if path.suffix == ".pt":
        pytest.importorskip("torch", reason="reading .pt needs PyTorch; make frameworks installs it")
    return path, meta


@pytest.mark.filterwarnings("ignore:.*int8")
@pytest.mark.parametrize("name", RUNNABLE)
def test_case_and_its_bundle(tmp_path, backend, name):
    path, meta = open_case(name)
    layout = None if path.suffix in (".onnx", ".keras", ".h5", ".tflite") else meta["batch_first"]
    model = lstmext.load(path, select=meta.get("select"), batch_first=layout, backend=backend)
    model.save(tmp_path / "bundle.npz")
    call = dict(np.load(path.with_name("input.npz")))
    for each in (model, lstmext.load(tmp_path / "bundle.npz", backend=backend)):
        y, (h, c) = each(call["x"], (call["h0"], call["c0"]) if "h0" in call else None, lengths=call.get("lengths"))
        for key, want in np.load(path.with_name("expected.npz")).items():
            np.testing.assert_allclose({"y": y, "h": h, "c": c}[key], want, atol=meta["atol"], rtol=0, strict=True)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", RUNNABLE)
def test_case_through_generated_c(tmp_path, name):
    path, meta = open_case(name)
    assert_case_through_generated_c(load_case(path, meta), path, meta, tmp_path)


def test_dequantising_is_announced_at_the_callers_line():
    with pytest.warns(UserWarning, match="int8 weights, which were dequantised") as caught:
        lstmext.load(open_case("tflite_converted_hybrid")[0])
    assert caught[0].filename == __file__


def test_select_names_tflite_tensors():
    path, _ = open_case("tflite_converted_stacked_head")
    x = np.load(path.with_name("input.npz"))["x"]
    parts = "tfl.unidirectional_sequence_lstm,tfl.unidirectional_sequence_lstm1,last,StatefulPartitionedCall:0"
    np.testing.assert_array_equal(lstmext.load(path, select=parts)(x)[0], lstmext.load(path)(x)[0])
    with pytest.raises(ModelError, match="that STRIDED_SLICE is not a stage"):
        lstmext.load(path, select="tfl.strided_slice")


def test_a_file_that_makes_hdf5_spin_is_refused(tmp_path):
    data = bytearray(open_case("keras2_hard_sigmoid")[0].read_bytes())
    first_object = data.index(b"GCOL") + 16  # in the heap of strings; a free block of size 0 is never passed
    data[first_object : first_object + 16] = bytes(16)
    (tmp_path / "model.h5").write_bytes(data)
    with pytest.raises(ModelError, match="damaged"):
        lstmext.load(tmp_path / "model.h5")


def test_inspect_suggests_a_select_that_works():
    path = str(open_case("torch_chain_last")[0])
    result = CliRunner().invoke(main, ["inspect", path])
    assert result.exit_code == 0 and "embed 11 x 5 rnn bidirectional LSTM 5 -> 18 fc 4 x 18" in " ".join(
        result.stdout.split()
    )
    suggestion = shlex.split(result.stdout.split("The likely chain:")[1].splitlines()[0].replace("POOLING", "all"))
    assert "lstm 18 -> 18: 9 units, bidirectional" in CliRunner().invoke(main, ["inspect", path, *suggestion]).stdout


def test_a_converted_model_needs_no_extra(tmp_path):
    path, _ = open_case("keras3_masking")
    assert CliRunner().invoke(main, ["convert", str(path), str(tmp_path / "bundle.npz")]).exit_code == 0

    def run_without_h5py(model):
        script = "import sys; sys.modules['h5py'] = None; from lstmext.cli.run import run; run()"
        arguments = [model, path.with_name("input.npz"), "-o", tmp_path / "y.npy"]
        return subprocess.run([sys.executable, "-I", "-c", script, *arguments], capture_output=True, text=True).stderr

    assert "keras extra: pip install h5py" in run_without_h5py(path)
    assert run_without_h5py(tmp_path / "bundle.npz") == ""
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), np.load(path.with_name("expected.npz"))["y"], atol=2e-5)


def test_an_unknown_kind_of_file(tmp_path):
    (tmp_path / "model.xml").write_text("<net/>")
    with pytest.raises(ModelError, match=r"not supported; its contents are those of none of \.npz, \.onnx"):
        lstmext.load(tmp_path / "model.xml")
