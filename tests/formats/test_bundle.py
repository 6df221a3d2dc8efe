import json
from pathlib import Path

import numpy as np
import pytest

import lstmext
from lstmext import LSTM, ModelError
from lstmext.formats import bundle

from builders import assert_close, assert_same_bits, normal, torch_model, torch_weights

SAVED = Path(__file__).parents[1] / "data" / "bundles"


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", ["model.npz", "no suffix"])
def test_round_trip(tmp_path, dtype, name):
    weights = torch_weights(layers=2, bidirectional=True, projection=3)
    model, x = LSTM.from_arrays(weights, batch_first=True, dtype=dtype), normal(2, 4, 5)
    model.save(tmp_path / name)
    assert [path.name for path in tmp_path.iterdir()] == [name]
    assert_same_bits(lstmext.load(tmp_path / name)(x), model(x))
    assert not lstmext.load(tmp_path / name, batch_first=False).batch_first


@pytest.mark.parametrize("version", range(1, bundle.VERSION + 1))
def test_a_bundle_of_every_version_still_runs(backend, version):
    """These files are never rewritten. Each uses every field of its version; the reference gave the results."""
    model, call = lstmext.load(SAVED / f"v{version}.npz", backend=backend), np.load(SAVED / f"v{version}_call.npz")
    assert_close(model(call["x"]), (call["y"], (call["h"], call["c"])), 3e-6)


def first_cell(document):
    return document["model"]["stages"][0]["cells"][0]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda document, arrays: document.update(version=99), "version 99.*upgrade lstmext"),
        (lambda document, arrays: document.update(model=[]), "damaged"),
        (lambda document, arrays: document["model"]["stages"].append(1), "not a stage"),
        (lambda document, arrays: document["model"].update(dtype="int8"), "element type is 'int8'"),
        (lambda document, arrays: first_cell(document).update(zoneout=0.1), "damaged.*zoneout"),
        (lambda document, arrays: first_cell(document).update(peepholes=1), "peepholes must be an array"),
        (lambda document, arrays: first_cell(document).update(cell_clip=-1), "cell_clip is -1"),
        (lambda document, arrays: first_cell(document).update(derived_gate="input"), "recurrent_weights has shape"),
        (lambda document, arrays: arrays.pop("stages.0.cells.0.bias"), "lacks its array stages.0.cells.0.bias"),
        (lambda document, arrays: arrays.update(extra=np.zeros(1)), "does not use: extra"),
        (lambda document, arrays: arrays.update({"stages.0.cells.0.bias": np.zeros(3)}), r"bias has shape \(3,\)"),
    ],
)
def test_damaged_bundle(tmp_path, damage, message):
    torch_model().save(tmp_path / "model.npz")
    arrays = dict(np.load(tmp_path / "model.npz", allow_pickle=False))
    document = json.loads(arrays.pop("lstmext.json").item())
    damage(document, arrays)
    np.savez(tmp_path / "model.npz", **arrays, **{"lstmext.json": json.dumps(document)})
    with pytest.raises(ModelError, match=message):
        lstmext.load(tmp_path / "model.npz")


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    def fill_the_disk(file, **arrays):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    (tmp_path / "model.npz").write_bytes(b"old")
    monkeypatch.setattr(np, "savez", fill_the_disk)
    with pytest.raises(OSError, match=r"No space left on device: .*model\.npz"):
        torch_model().save(tmp_path / "model.npz")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"model.npz": b"old"}
