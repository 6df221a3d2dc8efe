import json
import pickle
import re
import tracemalloc
from dataclasses import fields
from pathlib import Path
from typing import get_args

import numpy as np
import pytest

import lstmext
from lstmext import LSTM, ModelError
from lstmext.backends.signature import alone_or_all
from lstmext.formats import bundle
from lstmext.formats.bundle import version3
from lstmext.formats.common.chain import chain_of
from lstmext.ir import stages
from lstmext.ir.quantised import LONGEST_VECTOR, MOST_INPUTS, Quantised
from lstmext.ir.spec import Spec
from lstmext.options import Options

from builders import (
    assert_close,
    assert_same_bits,
    in_each_precision,
    model_of,
    normal,
    spec_of,
    torch_layer,
    torch_model,
    torch_weights,
)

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


def test_the_saved_bundles_of_this_version_use_every_record():
    text = "".join(np.load(SAVED / f"v{bundle.VERSION}{end}.npz")["lstmext.json"].item() for end in ("", "_narrow"))
    assert set(re.findall(r'"type": "(\w+)"', text)) == set(version3.RECORDS)


def test_the_scalers_of_a_version_2_bundle_are_not_applied_twice():
    model, call = lstmext.load(SAVED / "v2_scaled.npz"), np.load(SAVED / "v2_scaled_call.npz")
    np.testing.assert_allclose(model(call["x"])[0], call["y"], rtol=1e-6)
    for scaler in ({"x": (0, 1)}, {"y": (0, 1)}):
        with pytest.raises(lstmext.InputError, match="scale it twice"):
            model.with_scaling(**scaler)


def test_every_field_of_every_stage_is_stored():
    assert set(version3.RECORDS["options"].fields.values()) == set(Options._fields)
    stored = {record.make: set(record.fields.values()) for record in version3.RECORDS.values()}
    for kind in (*get_args(stages.Stage), stages.Cell, stages.Window, Quantised, Spec):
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


def test_a_saved_narrow_bundle_still_runs(backend):
    """Its matrices are smaller than any that loading would narrow. The results are the reference's."""
    call = np.load(SAVED / "v2_narrow_call.npz")
    wanted = call["y"], (call["h"], call["c"])
    assert_close(lstmext.load(SAVED / "v2_narrow.npz", backend=backend, precision="full")(call["x"]), wanted, 3e-6)
    model = lstmext.load(SAVED / "v2_narrow.npz", backend=backend)
    assert model.precision == ("int8" if backend == "simd" else None)
    assert_close(model(call["x"]), wanted, 2 / 127 if model.precision else 3e-6)


@in_each_precision
def test_a_narrow_bundle_is_smaller_and_gives_the_same_bits(tmp_path, precision):
    sizes, x = {"inputs": 128, "hidden": 256, "projection": 128}, normal(4, 2, 128)
    torch_model(**sizes).save(tmp_path / "full.npz")
    (model := torch_model(precision=precision, **sizes)).save(tmp_path / "narrow.npz")
    share = (tmp_path / "narrow.npz").stat().st_size / (tmp_path / "full.npz").stat().st_size
    assert 0 < share - np.dtype(precision).itemsize / 4 < 0.02
    for options in ({}, {"precision": precision}):
        again = lstmext.load(tmp_path / "narrow.npz", **options)
        assert (again.precision, again.backend) == (precision, "simd")
        assert_same_bits(again(x), model(x))


@in_each_precision
def test_a_narrow_bundle_loads_without_a_float_copy(tmp_path, precision):
    torch_model(precision=precision, inputs=256, hidden=256, layers=2).save(tmp_path / "model.npz")
    lstmext.load(tmp_path / "model.npz")  # imports
    tracemalloc.start()
    try:
        lstmext.load(tmp_path / "model.npz")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    one_matrix_in_float32 = 4 * 1024 * 256
    assert peak < (tmp_path / "model.npz").stat().st_size + 0.75 * one_matrix_in_float32


def test_a_shared_narrow_matrix_is_stored_and_loaded_once(tmp_path):
    layer = torch_layer(inputs=128, hidden=128)
    model_of(chain_of([layer, layer]), precision="int8").save(tmp_path / "model.npz")
    assert len(np.load(tmp_path / "model.npz")) == 1 + 2 * 3 + 1
    first, second = spec_of(lstmext.load(tmp_path / "model.npz")).cells
    assert isinstance(first.input_weights, Quantised) and first.input_weights is second.input_weights


MATRIX = "nodes.1.stage.cells.0.input_weights."


def changing(field, change):
    return lambda document, arrays: arrays.update({MATRIX + field: change(arrays[MATRIX + field])})


def starting_with(field, *values):
    """The first row of the values is these, and then zeros."""

    def damage(document, arrays):
        first = np.atleast_2d(arrays[MATRIX + field])[0]
        first[:] = 0
        first[: len(values)] = values

    return damage


def with_inputs(count):
    def damage(document, arrays):
        node(document, 0)["stage"].update(width=count)
        values = np.zeros((len(arrays[MATRIX + "values"]), count), arrays[MATRIX + "values"].dtype)
        arrays.update({MATRIX + "values": values, MATRIX + "input_scales": np.ones(count, np.float32)})

    return damage


def narrow_peepholes(document, arrays):
    first_cell(document).update(peepholes=first_cell(document)["input_weights"])


@pytest.mark.parametrize(
    ("precision", "damage", "message"),
    [
        ("int8", starting_with("values", -128), "holds -128"),
        ("int16", starting_with("values", -32768), "holds -32768"),
        ("int16", starting_with("values", 16384), "holds 16384"),
        ("int16", starting_with("values", *[16383, -16383] * 4, 418), f"past the limit of {LONGEST_VECTOR:,}"),
        ("int16", starting_with("values", *[16383] * 64), "a row of length 131,064"),
        ("int16", with_inputs(MOST_INPUTS["int16"] + 1), "inputs of input_weights in int16 is 4,097"),
        ("int8", changing("values", lambda a: a.astype(np.uint8)), "holds uint8, but the model's precision is int8"),
        ("int16", changing("values", lambda a: a.astype(np.int8)), "holds int8, but"),
        ("int8", changing("values", lambda a: a.astype(np.float32)), "holds float32, but"),
        ("int8", changing("values", np.ravel), "input_weights has shape"),
        ("int8", changing("scales", lambda a: a[1:]), "the scales of input_weights has shape"),
        ("int8", changing("input_scales", lambda a: a[1:]), "the input_scales of input_weights has shape"),
        ("int8", changing("scales", lambda a: a.astype(np.float64)), "the scales of input_weights must be float32"),
        ("int8", starting_with("scales", -1e-9), "the scales of input_weights must be"),
        ("int8", starting_with("scales", np.inf), "holds inf"),
        ("int8", starting_with("input_scales", np.nan), "holds nan"),
        ("int8", starting_with("input_scales", 1.001), "input_scales of input_weights must be float32, from 0 to 1"),
        ("int8", starting_with("input_scales", -0.5), "input_scales of input_weights must be"),
        ("int8", lambda document, arrays: document["model"].update(precision=None), "precision is full"),
        ("int8", lambda document, arrays: document["model"].update(precision="int4"), "precision is 'int4'"),
        ("int8", narrow_peepholes, "peepholes must be an array"),
    ],
)
def test_damaged_narrow_bundle(tmp_path, precision, damage, message):
    torch_model(precision=precision, inputs=128, hidden=128).save(tmp_path / "model.npz")
    with pytest.raises(ModelError, match=message):
        load_damaged(tmp_path / "model.npz", tmp_path / "model.npz", damage)


def test_a_narrow_bundle_may_reach_the_limits_in_any_byte_order(tmp_path):
    def at_the_limit(document, arrays):
        starting_with("values", *[16383, -16383] * 4, 417)(document, arrays)
        changing("values", lambda a: np.asfortranarray(a.astype(">i2")))(document, arrays)

    torch_model(precision="int16", inputs=128, hidden=128).save(tmp_path / "model.npz")
    model = load_damaged(tmp_path / "model.npz", tmp_path / "model.npz", at_the_limit)
    values = spec_of(model).cells[0].input_weights.values
    assert values.dtype == np.int16 and values.flags.c_contiguous and list(values[0, 6:9]) == [16383, -16383, 417]


def places_in(part):
    for key, value in part.items() if isinstance(part, dict) else enumerate(part) if isinstance(part, list) else ():
        yield part, key
        yield from places_in(value)


@pytest.mark.parametrize("version", [*range(1, bundle.VERSION + 1), "2_narrow"])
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
