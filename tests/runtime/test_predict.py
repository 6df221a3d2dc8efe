"""`predict` and `forecast`, judged by plain loops over the call."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from lstmext import InputError
from lstmext.formats.common.chain import chain_of
from lstmext.ir import stages
from lstmext.ir.spec import Node, Output
from lstmext.ir.stages import LAST
from lstmext.runtime import ragged, windows

from builders import (
    each,
    headed_model,
    mapped,
    masked_chain,
    model_of,
    normal,
    random_call,
    rows_of,
    spec_of,
    steps_of,
    torch_layer,
    torch_model,
)
from networks import STEPS
from strategies import networks

X = normal(30, 1)
FRAME = pd.DataFrame({"Date": pd.date_range("2024-01-01", periods=30), "Open": normal(30, seed=2), "Close": X[:, 0]})
same = np.testing.assert_array_equal


@pytest.mark.parametrize("pooled", [True, False])
@pytest.mark.parametrize("batch_first", [True, False])
def test_each_form_of_one_sequence_gives_the_same(pooled, batch_first):
    model = headed_model(pooled=pooled, batch_first=batch_first)
    dated = FRAME.set_index("Date")
    for x in (X, X[:, 0], X.tolist(), X[:, 0].tolist(), X.astype(float), dated["Close"], FRAME[["Date", "Close"]]):
        same(model.predict(x), model(X)[0], strict=True)
    for columns in ("Close", ["close"], FRAME.columns[2:]):
        same(model.predict(FRAME, columns=columns), model(X)[0], strict=True)
    rows = normal(4, 30)
    same(model.predict(rows), model(rows[..., None], batch_first=True)[0], strict=True)
    same(model.predict(rows[..., None]), model(rows[..., None])[0], strict=True)


def test_columns_come_in_the_order_named():
    model = headed_model(2)
    same(model.predict(FRAME, columns=["Close", "Open"]), model(FRAME[["Close", "Open"]].to_numpy())[0])
    same(model.predict(FRAME.reset_index()), model(FRAME[["Open", "Close"]].to_numpy())[0])


@pytest.mark.parametrize(
    ("x", "options", "words"),
    [
        (FRAME, {}, "takes 1 feature, but the table has 2 numeric columns: Open, Close"),
        (FRAME, {"columns": "Shut"}, "no column 'Shut'; the table has Date, Open, Close"),
        (FRAME, {"columns": "Date"}, "column Date holds datetime"),
        (
            FRAME.assign(Close=FRAME.Close.mask(FRAME.index == 7)),
            {"columns": "Close"},
            "row 7 of column Close has no value",
        ),
        (pd.Series([1, 2, "few"], name="v"), {}, "row 2 of column v holds 'few'"),
        (X, {"columns": [0]}, "one DataFrame"),
        (X, {"hop": 2}, "needs a window"),
        (X, {"window": 31}, "30 steps, which is too few for a window of 31"),
        (X, {"window": 0}, "window must be a whole number"),
        (X, {"window": 3, "lengths": [2]}, "lengths can't be given with a window"),
        (X[None], {"window": 3}, "with no batch axis"),
        ([X, normal(4, 2)], {}, "sequence 1 of the list: .*, 2"),
    ],
)
def test_refusals(x, options, words):
    with pytest.raises(InputError, match=words):
        headed_model().predict(x, **options)


def test_an_unknown_option_is_a_type_error():
    with pytest.raises(TypeError, match="unexpected keyword argument 'stride'"):
        headed_model().predict(X, window=3, stride=2)


def test_a_frame_that_is_out_of_order_or_repeats_is_refused():
    model, series = headed_model(), FRAME.set_index("Date").Close
    for call in (model.predict, lambda x: model.forecast(x, 2)):
        with pytest.raises(InputError, match=r"not in the order of their Date.*run_table"):
            call(series[::-1])
        with pytest.raises(InputError, match="repeats the Date"):
            call(pd.concat([series, series]).sort_index())


def test_a_frame_of_any_library_gives_its_columns_by_name():
    polars, arrow = pytest.importorskip("polars"), pytest.importorskip("pyarrow")
    model = headed_model(2).with_scaling({"offset": 0, "scale": 1, "columns": ["Close", "Open"]})
    wanted = model(FRAME[["Close", "Open"]].to_numpy())[0]
    for frame in (FRAME, polars.from_pandas(FRAME), arrow.Table.from_pandas(FRAME)):
        same(model.predict(frame), wanted)
    with pytest.raises(InputError, match=r"no column 'Open'.*--columns"):
        model.predict(FRAME.rename(columns={"Open": "First"}))


def test_a_gap_that_no_result_reads_is_no_error():
    model, gappy = headed_model(steps=4), FRAME.Close.mask(FRAME.index == 4)
    same(model.predict(gappy, window=4, hop=5), model.predict(X, window=4, hop=5))
    same(model.forecast(gappy, 2), model.forecast(X, 2))


def test_samples_must_be_floats_with_their_channels_first():
    model = headed_model(pooled=False).with_options(rate=8000)
    with pytest.raises(InputError, match="floats in"):
        model.predict(np.zeros(99, np.int16))
    with pytest.raises(InputError, match=r"Pass x\.T"):
        model.predict(np.zeros((99, 2)))


@given(networks(), st.integers(1, 12), st.sampled_from([1, 3000, 1 << 22]))
def test_each_window_gives_the_bits_that_it_gives_alone(monkeypatch, spec, hop, room):
    monkeypatch.setattr(windows, "VALUES_IN_A_PIECE", room)
    model = model_of(spec, "simd", "float32")
    ports = model.inputs
    assume(any(port.kind != "vector" for port in ports))
    x = steps_of(rows_of(random_call(model, STEPS, 1)[0], ports, 0), ports, slice(STEPS))
    long = mapped(lambda part, timed: np.concatenate([part, part[::-1], part]) if timed else part, x, ports)
    starts = range(0, 2 * STEPS + 1, hop)
    alone = [each(model(steps_of(long, ports, slice(start, start + STEPS)))[0]) for start in starts]
    for got, wanted in zip(each(model.predict(long, window=STEPS, hop=hop)), zip(*alone, strict=True), strict=True):
        same(got, np.stack(wanted), strict=True)


@given(networks(), st.lists(st.integers(0, 20), max_size=6), st.sampled_from([500, 1 << 22]))
def test_each_of_a_list_gives_the_bits_that_it_gives_alone(monkeypatch, spec, lengths, room):
    monkeypatch.setattr(ragged, "VALUES_IN_A_PIECE", room)
    model = model_of(replace(spec, length_rule="example"), "simd", "float32")
    assume(len(model.inputs) == 1 and model.inputs[0].kind != "vector")
    xs = [random_call(model, steps, 1, seed=steps)[0][:, 0] for steps in lengths]
    results = model.predict(xs)
    assert isinstance(results, list)
    for x, y in zip(xs, results, strict=True):
        for got, wanted in zip(each(y), each(model(x)[0]), strict=True):
            same(got, wanted, strict=True)


def test_a_list_may_hold_any_form_and_take_a_window():
    model = headed_model()
    first, second = model.predict([FRAME.Close, X[:9, 0].tolist()], window=8)
    same(first, model.predict(X, window=8))
    same(second, first[:2])


def test_windows_fill_a_given_array():
    out = np.full((28, 1), np.nan, np.float32)
    assert headed_model().predict(X, window=3, out=out) is out
    same(out, headed_model().predict(X, window=3))


def test_memory_does_not_grow_with_the_window():
    model, x = headed_model(hidden=2), normal(40_000).astype(float)
    tracemalloc.start()
    model.predict(x, window=500)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.size * 500 * 4 / 20


def fed_back(model, history, steps, window=None):
    series = list(history)
    for _ in range(steps):
        series.append(np.atleast_2d(model(np.array(series[-(window or 0) :]))[0])[-1])
    return np.array(series[len(history) :])


@pytest.mark.parametrize("pooled", [True, False])
def test_a_forecast_by_windows_or_with_its_state(backend, pooled):
    history = normal(12, 3)
    free, built = (model_of(spec_of(headed_model(3, 3, pooled, steps)), backend) for steps in (None, 4))
    close = np.testing.assert_allclose
    close(free.forecast(history, 6), fed_back(free, history, 6), atol=1e-5)
    close(free.forecast(history[:1], 6), fed_back(free, history[:1], 6), atol=1e-5)
    close(free.forecast(history, 6, window=2), fed_back(free, history, 6, 2), atol=1e-5)
    close(built.forecast(history, 6), fed_back(free, history, 6, 4), atol=1e-5)
    assert abs(built.forecast(history, 6) - free.forecast(history, 6)).max() > 1e-3
    assert built.forecast(history, 0).shape == free.forecast(history, 0).shape == (0, 3)


def test_a_horizon_is_fed_back_whole():
    spec = spec_of(headed_model(1, 4, steps=5))
    last, decoder = len(spec.nodes) - 1, (stages.Repeat(3), torch_layer(inputs=4, hidden=1))
    nodes = (*spec.nodes, *(Node(stage, (last + place,)) for place, stage in enumerate(decoder)))
    model = model_of(replace(spec, nodes=nodes, outputs=(Output("y", last + 2),)))
    first = model(X[-5:])[0]
    same(model.forecast(FRAME.Close, 5), np.concatenate([first, model(np.concatenate([X[-2:], first]))[0][:2]]))


def test_a_forecast_takes_columns():
    same(headed_model().forecast(FRAME, 2, columns="Close"), headed_model().forecast(FRAME.Close, 2))


def test_a_sound_whose_columns_are_channels_is_refused():
    with pytest.raises(InputError, match=r"shape \(100, 2\).*Pass x\.T"):
        model_of(replace(spec_of(headed_model()), sample_rate=8000.0)).predict(np.zeros((100, 2)))


def test_the_files_length_slides_along_a_frame_or_a_series():
    model, values = headed_model(steps=5), FRAME.Close.to_numpy()[:, None]
    wanted = np.stack([model(values[start : start + 5])[0] for start in range(26)])
    np.testing.assert_array_equal(model.predict(FRAME.Close), wanted)
    np.testing.assert_array_equal(model.predict(FRAME, columns="Close", hop=2), wanted[::2])
    np.testing.assert_array_equal(model.predict([FRAME.Close, FRAME.Close[:6]])[1], wanted[:2])


@pytest.mark.parametrize(
    ("x", "options"),
    [
        (normal(4), {}),
        (normal(9, 1), {}),
        (normal(3, 4), {}),
        (normal(5, 9, 1), {}),
        ([normal(5), normal(4)], {}),
        (normal(2, 5, 1), {"lengths": [5, 3]}),
    ],
)
def test_any_other_length_is_refused(x, options):
    with pytest.raises(InputError, match=r"built for 5\..*padding.*window=5"):
        headed_model(steps=5).predict(x, **options)


def test_other_models_and_the_plain_call_take_any_length():
    x, model = normal(2, 9, 1), headed_model(steps=5)
    example = model_of(replace(spec_of(model), length_rule="example"))
    np.testing.assert_array_equal(example.predict(x), model(x)[0])
    assert headed_model(steps=5, pooled=False).predict(x).shape == (2, 9, 1)
    masked = masked_chain("repeat", 0.0, LAST)
    masked = model_of(replace(masked, nodes=(Node(replace(masked.inputs[0], steps=5)), *masked.nodes[1:])))
    np.testing.assert_array_equal(masked.predict(normal(9, 5)), masked(normal(9, 5))[0])


def test_a_file_of_one_step_may_be_stateful():
    with pytest.raises(InputError, match=r"built for one step.*window=1"):
        headed_model(steps=1).forecast(X, 2)
    np.testing.assert_array_equal(headed_model(steps=1).forecast(X, 1, window=1)[0], headed_model()(X[-1:])[0])


@pytest.mark.parametrize(
    ("model", "arguments", "words"),
    [
        (headed_model(1, 2), (X, 3), "takes 1 features and gives 2"),
        (headed_model(steps=31), (X, 3), "history has 30 steps, but the first prediction needs 31"),
        (headed_model(), (X[:0], 3), "history has 0 steps"),
        (headed_model(), (X[None], 3), "must be one sequence"),
        (headed_model(), (X, -1), "steps must be a whole number"),
        (headed_model(), (X, 10**12), "past the limit"),
        (headed_model(bidirectional=True), (X, 3), "give the window"),
        (model_of(chain_of([stages.Embedding(normal(4, 5)), torch_layer()], True)), ([1], 3), "sequence of numbers"),
    ],
)
def test_forecasts_that_are_refused(model, arguments, words):
    with pytest.raises(InputError, match=words):
        model.forecast(*arguments)


def test_a_lone_input_may_be_given_by_name():
    model, x, lengths = torch_model(), normal(4, 2, 5), [4, 1]
    wanted, named = model(x, lengths=lengths)[0], {model.inputs[0].name: x}
    np.testing.assert_array_equal(model(named, lengths={"x": lengths})[0], wanted)
    np.testing.assert_array_equal(model.predict(named, lengths=lengths), wanted)
    np.testing.assert_array_equal(model.stream(2).step({"x": x[0]}), wanted[0])
    with pytest.raises(InputError, match="x names series, but this model's one input is x"):
        model.predict({"series": x})


def test_a_model_shows_its_stages():
    first, *stages = repr(headed_model(inputs=3, outputs=2)).splitlines()
    assert first.startswith("<lstmext.LSTM input_size=3 output_size=2")
    assert [line.split()[0] for line in stages] == ["lstm", "last", "dense"]
