"""Work that is skipped or shared leaves the bits that doing it gives."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import lstmext
from lstmext.formats.common.chain import chain_of
from lstmext.ir import projecting, stages
from lstmext.ir.program import Product, Recur
from lstmext.ir.stages import LAST, Convolution, Dense, Embedding, Repeat, Step, Window
from lstmext.runtime import compiling, windows
from lstmext.runtime.model import core_of

import reference
from builders import (
    TOLERANCE,
    assert_close,
    assert_matches_reference,
    assert_same_bits,
    each,
    model_of,
    normal,
    program_of,
    random_call,
    spec_of,
    torch_layer,
)
from generated import Generated
from networks import STEPS, Grower, random_network
from strategies import SLACK

in_any_precision = pytest.mark.parametrize("precision", [None, "int16", "int8"])


def ops_of(model, kind):
    return [op for one in program_of(model).passes for op in one.ops if isinstance(op, kind)]


@pytest.fixture
def at_any_size(monkeypatch):
    for module in (projecting, compiling):
        monkeypatch.setattr(module, "FEWEST_INPUTS", 0)
    monkeypatch.setattr(projecting, "FEWEST_WEIGHTS", 0)
    monkeypatch.setattr(windows, "FEWEST_REPEATED_STEPS", 0)


def layer_of(kind, inputs=70, hidden=53):
    if kind == "both ways":
        return torch_layer(inputs=inputs, hidden=hidden, bidirectional=True)
    if kind in ("gru", "gru_reset_before", "rnn"):
        return stages.Recurrent((Grower(0, False, False).cell(inputs, hidden, False, kind),))
    (cell,), rows = torch_layer(inputs=inputs, hidden=hidden).cells, slice(3 * hidden)
    coupled = {name: getattr(cell, name)[rows] for name in ("input_weights", "recurrent_weights", "bias")}
    changes = {"layer norm": {"norm_weights": normal(4 * hidden)}, "coupled": coupled | {"derived_gate": "input"}}
    return stages.Recurrent((replace(cell, **changes.get(kind, {})),))


KINDS = ["lstm", "both ways", "layer norm", "coupled", "gru", "gru_reset_before", "rnn"]
FRONTS = {
    "tokens": [Embedding(normal(9, 70)), stages.TANH],
    "a repeat": [torch_layer(hidden=70), LAST, Repeat(5)],
}


@pytest.mark.parametrize("front", FRONTS)
@pytest.mark.parametrize("kind", KINDS)
class TestInputProductsThatAreTakenOnce:
    @pytest.fixture
    def spec(self, front, kind):
        return chain_of([*FRONTS[front], layer_of(kind, hidden=66)], False)

    @in_any_precision
    def test_keep_their_bits(self, monkeypatch, family, spec, precision):
        model = model_of(spec, "simd", "float32", precision)
        monkeypatch.setattr(projecting, "FEWEST_INPUTS", 10**6)
        plain = model_of(spec, "simd", "float32", precision)
        assert [ops_of(one, Recur)[-1].projected for one in (model, plain)] == [True, False]
        for batch in (1, 7):
            x, state, lengths = random_call(model, 6, batch, ragged=batch > 1)
            assert_same_bits(model(x, state, lengths=lengths), plain(x, state, lengths=lengths))

    def test_on_each_back_end(self, backend, spec):
        model = model_of(spec, backend)
        assert_matches_reference(model, *random_call(model, 6, 3, ragged=True), slack=SLACK)

    def test_in_generated_c(self, tmp_path, spec):
        model = model_of(spec, "simd")
        x, state, _ = random_call(model, 6, 2)
        assert_close(Generated(model, tmp_path)(x, state), model(x, state), SLACK * TOLERANCE["float32"])
        assert "are given" in (tmp_path / "model.c").read_text()


def test_a_table_of_tokens_keeps_within_its_room(tmp_path):
    spec = spec_of(model_of(chain_of([Embedding(normal(1000, 70)), layer_of("lstm")], False)))
    growth = 4 * (1000 * 4 * 53 - 1000 * 70 - 4 * 53 * 70)
    widths = [compiling.program_of(spec, room).constants[0].width for room in (growth - 1, growth)]
    assert widths == [70, 4 * 53]
    assert "are given" not in lstmext.generate_c(model_of(spec), tmp_path, name="model")[1].read_text()


def test_a_dense_layer_of_a_repeat_is_taken_once():
    model = model_of(chain_of([torch_layer(), LAST, Repeat(5), Dense(normal(3, 7)), stages.TANH], False))
    assert [op.target.buffer.clock.offset for op in ops_of(model, Product)] == [1]
    assert_matches_reference(model, *random_call(model, 6, 3, ragged=True))


@pytest.mark.parametrize("seed", range(120))
def test_a_random_network_with_every_saving(at_any_size, seed):
    model = model_of(random_network(seed), "simd")
    x, state, lengths = random_call(model, STEPS, 5, ragged=seed % 2)
    assert_matches_reference(model, x, state, lengths, slack=SLACK)
    for start in (state, None):
        alone = core_of(model).run(x, start, lengths=lengths, wants_state=False)[0]
        zeros = tuple(map(np.zeros_like, state))
        np.testing.assert_equal(alone, model(x, start or zeros, lengths=lengths)[0])


@pytest.mark.parametrize(("step", "limits"), [(-1, [None, 1]), (-3, [None, 3]), (0, [1, None]), (2, [3, None])])
@pytest.mark.parametrize("lengths", [None, [9, 7, 8], [9, 0, 2]])
def test_y_alone_takes_only_the_steps_that_it_reads(step, limits, lengths):
    model = model_of(chain_of([torch_layer(bidirectional=True), Step(step), Dense(normal(2, 14))], False), "simd")
    assert [one.steps_for_y for one in program_of(model).passes[:2]] == limits
    y, final = model(x := normal(9, 3, 5), lengths=lengths)
    np.testing.assert_array_equal(model.predict(x, lengths=lengths), y)
    assert_close((y, final), reference.run(spec_of(model), x, None, lengths), TOLERANCE["float32"])


def cut(series, window, hop):
    return np.moveaxis(sliding_window_view(series, window, axis=0), -1, 1)[::hop]


WINDOWED = {
    "a layer": [layer_of("both ways"), LAST],
    "scaled": [stages.Scale(normal(70), normal(70) / 9), layer_of("gru"), layer_of("lstm", 53)],
    "convolutions": [
        *(Convolution(normal(70, 3, 70) / 15, normal(70), Window(3, dilation=2)), stages.TANH),
        *(stages.Pool("max", Window(2)), stages.Pool("max", Window(2, 2)), layer_of("lstm"), stages.FINAL),
    ],
    "a padded convolution": [
        *(Dense(normal(70, 70) / 8), Convolution(normal(70, 3, 70) / 15, None, Window(3, before=2)), layer_of("lstm"))
    ],
}


@in_any_precision
@pytest.mark.parametrize("hop", [1, 3])
@pytest.mark.parametrize("name", WINDOWED)
def test_windows_share_their_front(monkeypatch, name, hop, precision):
    monkeypatch.setattr(windows, "VALUES_IN_A_PIECE", 60_000)
    model, series = model_of(chain_of(WINDOWED[name], True), "simd", "float32", precision), normal(120, 70)
    y = model.predict(series, window=12, hop=hop)
    assert vars(core_of(model))["shared_front"]
    np.testing.assert_array_equal(y, model(cut(series, 12, hop))[0])


def test_windows_share_their_front_on_each_back_end(backend):
    model, series = model_of(chain_of(WINDOWED["convolutions"], True), backend), normal(60, 70)
    np.testing.assert_allclose(model.predict(series, window=12), model(cut(series, 12, 1))[0], atol=1e-5)


def test_windows_of_random_networks(at_any_size):
    shared = 0
    for seed in range(150):
        model = model_of(random_network(seed), "simd")
        if any(port.kind == "tokens" for port in model.inputs) or {port.kind for port in model.inputs} == {"vector"}:
            continue
        xs = [normal(*[30] * (port.kind != "vector"), port.width, seed=seed) for port in model.inputs]
        rows = [cut(x, STEPS, 1) if x.ndim > 1 else x[None].repeat(31 - STEPS, 0) for x in xs]
        given, whole = (parts if len(parts) > 1 else parts[0] for parts in (xs, rows))
        np.testing.assert_equal(each(model.predict(given, window=STEPS)), each(model(whole, batch_first=True)[0]))
        shared += bool(core_of(model).shared_front)
    assert shared > 50


def test_predict_checks_each_new_shape_and_type():
    model = model_of(replace(chain_of([torch_layer(inputs=1)], True), sample_rate=8000))
    for _ in range(2):
        assert model.predict(normal(2, 9, 1)).shape == model.predict(normal(2, 9)).shape == (2, 9, 7)
        with pytest.raises(lstmext.InputError, match="as floats"):
            model.predict(np.ones((2, 9, 1), np.int16))
