import json
import pickle
import re
from dataclasses import fields
from pathlib import Path
from typing import get_args

import numpy as np
import pytest

import lstmext
from lstmext import LSTM, ModelError
from lstmext.backends.signature import alone_or_all
from lstmext.formats import bundle
from lstmext.formats.bundle import version2
from lstmext.formats.chain import chain_of
from lstmext.ir import stages
from lstmext.ir.spec import Spec

from builders import assert_close, assert_same_bits, model_of, normal, spec_of, torch_layer, torch_model, torch_weights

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


def arrays_in(call, letter="x"):
    return alone_or_all([call[name] for name in sorted(call) if name.startswith(letter)])


@pytest.mark.parametrize("version", range(1, bundle.VERSION + 1))
def test_a_bundle_of_every_version_still_runs(backend, version):
    """These files are never rewritten. Each uses every field of its version; the reference gave the results."""
    model, call = lstmext.load(SAVED / f"v{version}.npz", backend=backend), np.load(SAVED / f"v{version}_call.npz")
    assert_close(model(arrays_in(call)), (arrays_in(call, "y"), (call["h"], call["c"])), 3e-6)


def test_the_saved_bundle_of_this_version_uses_every_record():
    text = np.load(SAVED / f"v{bundle.VERSION}.npz")["lstmext.json"].item()
    assert set(re.findall(r'"type": "(\w+)"', text)) == set(version2.RECORDS)


def test_every_field_of_every_stage_is_stored():
    stored = {record.make: set(record.fields.values()) for record in version2.RECORDS.values()}
    for kind in (*get_args(stages.Stage), stages.Cell, stages.Window, Spec):
        assert stored[kind] == {field.name for field in fields(kind)}, kind


@pytest.mark.parametrize("name", ["masked_repeat", "masked_reversed", "masked_bidirectional"])
def test_a_version_1_mask_gives_what_its_release_gave(backend, name):
    model, call = lstmext.load(SAVED / f"v1_{name}.npz", backend=backend), np.load(SAVED / f"v1_{name}_call.npz")
    assert_close(model(call["x"], lengths=call["lengths"]), (call["y"], (call["h"], call["c"])), 3e-6)


def test_a_released_pickle_opens():
    """Of the model in v1.npz, and a workspace."""
    (model, workspace), call = pickle.loads((SAVED / "v1.pickle").read_bytes()), np.load(SAVED / "v1_call.npz")
    assert_close(model(call["x"], workspace=workspace), (call["y"], (call["h"], call["c"])), 3e-6)
    assert b"lstmext.model" in pickle.dumps(model)


def test_shared_weights_are_stored_once(tmp_path):
    layer = torch_layer(inputs=7)
    model_of(chain_of([layer, layer, layer])).save(tmp_path / "model.npz")
    assert len(np.load(tmp_path / "model.npz")) == 1 + 3
    assert spec_of(lstmext.load(tmp_path / "model.npz")).parameter_count == 28 * (7 + 7 + 1)


def node(document, place=1):
    return document["model"]["nodes"][place]


def first_cell(document):
    return node(document)["stage"]["cells"][0]


BIAS = "nodes.1.stage.cells.0.bias"


def load_damaged(source, target, damage):
    arrays = dict(np.load(source, allow_pickle=False))
    document = json.loads(arrays.pop("lstmext.json").item())
    damage(document, arrays)
    np.savez(target, **arrays, **{"lstmext.json": json.dumps(document)})
    return lstmext.load(target)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda document, arrays: document.update(version=99), "version 99.*upgrade lstmext"),
        (lambda document, arrays: document.update(model=[]), "damaged"),
        (lambda document, arrays: document["model"]["nodes"].append({**node(document), "stage": 1}), "not a stage"),
        (lambda document, arrays: document["model"].update(dtype="int8"), "element type is 'int8'"),
        (lambda document, arrays: document["model"].update(outputs=[]), "no outputs"),
        (lambda document, arrays: node(document).update(reads=[1]), "a stage that it reads is 1"),
        (lambda document, arrays: node(document).update(reads=[0, 0]), "takes 1 values, but is given 2"),
        (lambda document, arrays: first_cell(document).update(zoneout=0.1), "damaged.*zoneout"),
        (lambda document, arrays: first_cell(document).update(peepholes=1), "peepholes must be an array"),
        (lambda document, arrays: first_cell(document).update(cell_clip=-1), "cell_clip is -1"),
        (lambda document, arrays: first_cell(document).update(derived_gate="input"), "recurrent_weights has shape"),
        (lambda document, arrays: arrays.pop(BIAS), f"lacks its array {BIAS}"),
        (lambda document, arrays: arrays.update(extra=np.zeros(1)), "does not use: extra"),
        (lambda document, arrays: arrays.update({BIAS: np.zeros(3)}), r"bias has shape \(3,\)"),
    ],
)
def test_damaged_bundle(tmp_path, damage, message):
    torch_model().save(tmp_path / "model.npz")
    with pytest.raises(ModelError, match=message):
        load_damaged(tmp_path / "model.npz", tmp_path / "model.npz", damage)


def places_in(part):
    for key, value in part.items() if isinstance(part, dict) else enumerate(part) if isinstance(part, list) else ():
        yield part, key
        yield from places_in(value)


@pytest.mark.parametrize("version", range(1, bundle.VERSION + 1))
def test_any_one_wrong_field_gives_a_model_that_runs_or_an_error(tmp_path, version):
    rng = np.random.default_rng(0)
    values = [None, -1, 0, 1, 2, 3, 10**30, 0.5, 1.0, float("nan"), True, "max", [], [0], {}, {"array": "lstmext.json"}]

    def damage(document, arrays):
        places = list(places_in(document["model"]))
        part, key = places[rng.integers(len(places))]
        part[key] = values[rng.integers(len(values))]

    call, refused = np.load(SAVED / f"v{version}_call.npz"), 0
    for _ in range(250):
        try:
            load_damaged(SAVED / f"v{version}.npz", tmp_path / "model.npz", damage)(arrays_in(call))
        except (ModelError, lstmext.InputError):
            refused += 1
    assert 125 < refused < 250


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    def fill_the_disk(file, **arrays):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    (tmp_path / "model.npz").write_bytes(b"old")
    monkeypatch.setattr(np, "savez", fill_the_disk)
    with pytest.raises(OSError, match=r"No space left on device: .*model\.npz"):
        torch_model().save(tmp_path / "model.npz")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"model.npz": b"old"}
