"""Random networks of every stage, with random lengths. test_codegen.py runs them as generated C."""

import copy
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lstmext
from lstmext.ir import building, stages
from lstmext.ir.stages import Stage

import reference
from builders import (
    TOLERANCE,
    assert_close,
    assert_matches_reference,
    assert_same_bits,
    each,
    lengths_of,
    mapped,
    model_of,
    random_call,
    rows_of,
    spec_of,
    steps_of,
)
from networks import random_network
from strategies import SLACK, given_on_each_backend, networks


def test_the_networks_have_every_stage_and_kind_of_cell():
    specs = [random_network(seed) for seed in range(60)]
    assert {type(node.stage) for spec in specs for node in spec.nodes} == set(Stage.__args__)
    assert {cell.kind for spec in specs for cell in spec.cells} == set(stages.CellKind.__args__)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@given_on_each_backend(networks(), st.sampled_from([0, 1, 4, 9, 14]), st.sampled_from([1, 2, 7]), *[st.booleans()] * 2)
def test_matches_the_reference(family, backend, dtype, spec, steps, batch, ragged, batch_first):
    model = model_of(spec, backend, dtype)
    assert_matches_reference(model, *random_call(model, steps, batch, ragged), batch_first, slack=SLACK)


@given(networks())
def test_same_bits_from_a_bundle_or_pickle_for_one_row_and_without_y(tmp_path, spec):
    model = model_of(spec, "simd", "float32")
    x, (h0, c0), lengths = random_call(model, 11, 70, ragged=True)
    y, (h, c) = model(x, (h0, c0), lengths=lengths)
    assert_same_bits((y, model.final_state(x, (h0, c0), lengths=lengths)), (y, (h, c)))
    assert_same_bits(pickle.loads(pickle.dumps(model))(x, (h0, c0), lengths=lengths), (y, (h, c)))
    model.save(tmp_path / "model.npz")
    loaded = lstmext.load(tmp_path / "model.npz", backend="simd")
    row = loaded(rows_of(x, model.inputs, 2), (h0[:, 2], c0[:, 2]), lengths=lengths_of(lengths, slice(2, 3)))
    assert_same_bits(row, (rows_of(y, model.outputs, 2), (h[:, 2], c[:, 2])))
    assert (loaded.inputs, loaded.outputs) == (model.inputs, model.outputs)


@given(networks() | networks(forward=True), st.sampled_from([1, 3, 20]))
def test_threads_keep_the_bits(many_threads, spec, batch):
    model = model_of(spec, "simd", "float32")
    x, state, lengths = random_call(model, 6000 // batch, batch, ragged=batch > 1)
    assert_same_bits(model(x, state, lengths=lengths, threads=3), model(x, state, lengths=lengths, threads=1))


def same_steps(model, steps, batch):
    x, state, _ = random_call(model, steps, batch)
    return steps_of(x, model.inputs, slice(steps)), state


@given_on_each_backend(networks(forward=True))
def test_a_stream_gives_what_one_call_gives(backend, spec):
    model = model_of(spec, backend, "float32")
    x, state = same_steps(model, 16, 3)
    stream, tolerance = model.stream(3, state), 0 if backend == "simd" else SLACK * TOLERANCE["float32"]
    for start, end in ((0, 1), (1, 8), (8, 9), (9, 11), (11, 16)):
        y, final = model(steps_of(x, model.inputs, slice(end)), state)
        stream = copy.copy(stream)
        if end - start == 1:
            got, want = stream.step(steps_of(x, model.inputs, start)), steps_of(y, model.outputs, start)
        else:
            got, want = (
                stream.feed(steps_of(x, model.inputs, slice(start, end))),
                steps_of(y, model.outputs, slice(start, end)),
            )
        assert_close((got, stream.state), (want, final), tolerance)
    assert_close((y, final), reference.run(spec_of(model), x, state), SLACK * TOLERANCE["float32"])


@given(networks(forward=True))
def test_a_reset_row_starts_afresh_and_the_others_carry_on(spec):
    model = model_of(spec, "simd", "float32")
    x, _ = same_steps(model, 5, 2)
    stream, twin = model.stream(2), model.stream(2)
    stream.feed(x), twin.feed(x)
    stream.reset([1])
    y = stream.feed(x)
    for row, want in enumerate((twin.feed(x), model(x)[0])):
        np.testing.assert_equal(rows_of(y, model.outputs, row), rows_of(want, model.outputs, row))


@given(networks(forward=True))
def test_scratch_does_not_grow_with_time_if_nothing_looks_ahead(spec):
    model, workspace, sizes = model_of(spec, "simd", "float32"), lstmext.Workspace(), set()
    for steps in (600, 3000):
        model(same_steps(model, steps, 1)[0], workspace=workspace, threads=1)
        sizes.add(workspace.nbytes)
    assert len(sizes) == 1


@given(st.integers(0, 2**32))
def test_simplifying_keeps_the_results(monkeypatch, seed):
    with monkeypatch.context() as patch:
        patch.setattr(building, "simplified", lambda *_: None)
        spec = random_network(seed)
    builder, places = building.Builder(), []
    for stage, reads in spec.nodes:
        places.append(builder.add(stage, *(places[read] for read in reads)))
    outputs = [output._replace(node=places[output.node]) for output in spec.outputs]
    simpler = builder.spec(places[: len(spec.inputs)], outputs, False, also=places)
    call = random_call(model_of(spec, "simd", "float64"), 9, 3, ragged=True)
    assert_close(reference.run(simpler, *call), reference.run(spec, *call), 1e-12)


@given(networks())
def test_nan_stays_in_its_row(spec):
    model = model_of(spec, "simd", "float32")
    x, state, _ = random_call(model, 9, 3)
    clean = rows_of(model(x, state)[0], model.outputs, [0, 2])
    for part in each(rows_of(x, model.inputs, 1)):
        part[...] = np.nan if part.dtype.kind == "f" else 0
    np.testing.assert_equal(rows_of(model(x, state)[0], model.outputs, [0, 2]), clean)


@given(networks())
def test_an_observer_hears_of_every_stage(spec):
    model, events = model_of(spec, "simd"), []
    model.add_observer(events.append)
    x, state, lengths = random_call(model, 9, 3, ragged=True)
    y, _ = model(x, state, lengths=lengths)
    count = sum(not isinstance(node.stage, stages.Input | stages.AnyMask) for node in spec.nodes)
    assert [int(event.name.split()[0]) for event in events] == list(range(1, count + 1))
    shapes = model.output_shapes(mapped(lambda part, _: part.shape, x, model.inputs))[0]
    assert shapes == mapped(lambda part, _: part.shape, y, model.outputs)
