"""A damaged file gives a model or a ModelError, and never a crash, a hang or a huge allocation."""

import json
import math
from pathlib import Path

import mutations
import pytest
from hypothesis import settings

from lstmext import ModelError
from lstmext.errors import OUR_FAULT

from builders import normal, run_script

ROOT = Path(__file__).parents[2]
DATA = ROOT / "tests" / "data"


def cases(*patterns):
    paths = sorted(path for pattern in patterns for path in DATA.glob(f"cases/{pattern}"))
    return [(path, json.loads(path.with_name("case.json").read_text()).get("select")) for path in paths]


def plug_ins(folder):
    lstm = {"type": "lstm", "activation": "tanh", "weights": [normal(2, 12), normal(3, 12), normal(12)]}
    dense = {"type": "dense", "activation": "", "weights": [normal(3, 1), normal(1)]}
    state = {"rec.weight_ih_l0": normal(12, 1), "rec.weight_hh_l0": normal(12, 3), "lin.weight": normal(1, 3)}
    documents = {
        "rtneural.json": {"in_shape": [None, None, 2], "layers": [lstm, dense]},
        "simple.json": {"model_data": {"model": "SimpleRNN", "skip": 1, "unit_type": "LSTM"}, "state_dict": state},
    }
    for name, document in documents.items():
        (folder / name).write_text(json.dumps(document, default=lambda array: array.tolist()))
    return [(path, None) for path in (*folder.glob("*.json"), ROOT / "examples" / "amp" / "amp.nam")]


ORIGINALS = {
    "arm": lambda _: cases("arm*/model.npz"),
    "state dicts": lambda _: cases("torch*/model.npz", "*/model.safetensors"),
    "pickles": lambda _: pytest.importorskip("torch") and cases("*/model.pt"),
    "onnx": lambda _: cases("*/model.onnx"),
    "keras": lambda _: cases("*/model.keras", "*/model.h5"),
    "tflite": lambda _: cases("*/model.tflite"),
    "json": plug_ins,
    "bundles": lambda _: [
        (path, None) for path in sorted(DATA.glob("bundles/*.npz")) if not path.stem.endswith(("call", "state"))
    ],
}


@pytest.mark.parametrize("importer", ORIGINALS)
def test_damaged_copies(importer, tmp_path):
    originals = [(str(path), select) for path, select in ORIGINALS[importer](tmp_path)]
    copies = math.ceil(4 * settings().max_examples / len(originals))
    (folder := tmp_path / "copies").mkdir()
    script = f"load_copies({str(folder)!r}, {copies}, {originals!r})"
    refused = int(run_script(script, "from mutations import load_copies\n"))
    assert 0.1 < refused / (copies * len(originals)) < 1


@pytest.mark.parametrize(
    ("case", "broken"),
    [
        ("*/model.onnx", "lstmext.formats.trace.ops.recurrent.fits"),
        ("*/model.tflite", "lstmext.formats.trace.ops.recurrent.fits"),
        ("*/model.keras", "lstmext.formats.trace.time_axis.with_time"),
        ("torch*/model.npz", "lstmext.formats.state_dict.names.read_layers"),
    ],
)
@pytest.mark.parametrize("fault", [IndexError, ValueError, KeyError, ZeroDivisionError])
def test_a_fault_of_ours_is_not_taken_for_damage(case, broken, fault, monkeypatch, tmp_path):
    def fail(*_, **__):
        raise fault("planted")

    original, select = cases(case)[0]
    monkeypatch.setattr(broken, fail)
    monkeypatch.setattr(mutations, "of_structure", lambda name, data, rng: data)
    with pytest.raises(ModelError, match=f"{OUR_FAULT} .{fault.__name__}") as caught:
        mutations.is_refused(tmp_path / original.name, select, original.read_bytes(), seed=1)
    assert isinstance(caught.value.__cause__, fault) and "damaged" not in str(caught.value)
