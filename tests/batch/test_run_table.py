"""`run_table`, judged by plain loops over the call."""

import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn import compose, pipeline, preprocessing

import lstmext
from lstmext import InputError
from lstmext.formats.common.chain import chain_of
from lstmext.ir import stages
from lstmext.ir.building import Builder
from lstmext.ir.spec import Output
from lstmext.runtime import ragged, windows

from builders import headed_model, model_of, normal, torch_layer

FEATURES = ["Load", "Temp", "Wind"]
TABLE = pd.DataFrame(normal(20, 3).astype(float), columns=FEATURES).assign(Date=pd.date_range("2024-01-01", periods=20))
X = TABLE[FEATURES].to_numpy()
SHOPS = {"b": TABLE[:9].assign(Area=0.5), "a": TABLE[3:].assign(Area=-1.0), "c": TABLE[12:].assign(Area=2.0)}
MIXED = pd.concat([rows.assign(Shop=name) for name, rows in SHOPS.items()]).sample(frac=1, random_state=0)


def close(got, wanted):
    np.testing.assert_allclose(np.asarray(got, float), wanted, atol=2e-5, rtol=1e-5)


def with_static(pooled, steps):
    builder = Builder()
    area, x = builder.add(stages.Input("area", "vector", 1)), builder.add(stages.Input("x", "sequence", 1, steps))
    y = builder.add(
        torch_layer(inputs=2, hidden=1), builder.add(stages.Concatenate(), x, builder.add(stages.Repeat(), area, x))
    )
    return model_of(builder.spec([area, x], [Output("y", builder.add(stages.LAST, y) if pooled else y)], True))


@pytest.mark.parametrize("lead", [None, 0, 3])
def test_a_prediction_stands_beside_what_it_predicts(lead):
    model, step = headed_model(3, steps=4), 1 if lead is None else lead
    out = lstmext.run_table(model, TABLE[::-1], target="Temp", lead=lead)
    assert list(out) == ["Date", "Temp", "Temp_actual"]
    assert list(out.Date) == list(pd.date_range("2024-01-04", periods=17) + pd.Timedelta(days=step))
    close(out.Temp, model.predict(X, window=4)[:, 0])
    close(out.Temp_actual, [*X[3 + step :, 1], *[np.nan] * step])
    scores, last = out.attrs["scores"]["Temp"], TABLE.Temp.diff(step or 1)[3 + step :]
    close(
        [scores["rmse"], scores["last_mae"]], [np.sqrt(((out.Temp - out.Temp_actual) ** 2).mean()), last.abs().mean()]
    )


def test_a_target_that_is_no_feature_needs_its_lead():
    with pytest.raises(InputError, match="--lead 0"):
        lstmext.run_table(headed_model(2, steps=4), TABLE, target="Load")


@pytest.mark.parametrize("names", [True, False])
def test_a_scaler_as_wide_as_x_is_cut_to_the_targets_of_a_horizon(names):
    model, scaler = headed_model(3, 4, steps=4), preprocessing.MinMaxScaler().fit(TABLE[FEATURES] if names else X)
    out = lstmext.run_table(model, TABLE, scale_x=scaler, scale_y=scaler, target="Wind,Load")
    y = model.predict(X * scaler.scale_ + scaler.min_, window=4)
    close(out[["Wind+1", "Load+1", "Wind+2", "Load+2"]], (y - scaler.min_[[2, 0] * 2]) / scaler.scale_[[2, 0] * 2])


@pytest.mark.parametrize(("horizon", "lead", "window"), [(1, 1, 4), (2, 1, 4), (1, 2, 4), (1, 1, None), (2, 2, None)])
def test_a_forecast_takes_its_other_features_from_the_last_rows(horizon, lead, window):
    model, x = headed_model(3, horizon, steps=window), X.copy()
    for row in range(15, 20, horizon):
        stop = row - lead + 1
        x[row : row + horizon, 0] = model(x[stop - window if window else 0 : stop])[0][: 20 - row]
    table = TABLE.assign(Load=TABLE.Load.mask(TABLE.index >= 15))
    out = lstmext.run_table(model, table, target="Load", forecast=5, lead=lead)
    assert list(out) == ["Date", "Load"] and list(out.Date) == list(TABLE.Date[15:])
    close(out.Load, x[15:, 0])
    with pytest.raises(InputError, match=r"needs Temp, Wind .* 0 rows.*make that 5"):
        lstmext.run_table(model, TABLE, target="Load", forecast=5, lead=lead)
    with pytest.raises(InputError, match="row 16 of column Wind has no value"):
        lstmext.run_table(model, table.assign(Wind=table.Wind.mask(table.index == 16)), target="Load", forecast=5)


@pytest.mark.parametrize("room", [20, 1 << 22])
@pytest.mark.parametrize(("pooled", "steps"), [(True, 4), (True, None), (False, None)])
@pytest.mark.parametrize("options", [{}, {"target": "Load"}, {"forecast": 3}, {"window": 3, "hop": 2}], ids=str)
def test_each_series_gives_what_it_gives_alone(monkeypatch, room, pooled, steps, options):
    for module in (windows, ragged):
        monkeypatch.setattr(module, "VALUES_IN_A_PIECE", room)
    if pooled and not steps and "target" in options:
        options = options | {"lead": 0}
    model, options = with_static(pooled, steps), options | {"columns": "Load", "static": "Area"}
    alone = [lstmext.run_table(model, SHOPS[name], **options).assign(Shop=name) for name in "abc"]
    out = lstmext.run_table(model, MIXED, id="Shop", **options)
    assert list(out)[:2] == ["Shop", "Date"]
    pd.testing.assert_frame_equal(out, pd.concat(alone, ignore_index=True)[list(out)], atol=1e-6, check_dtype=False)
    if not options.keys() & {"forecast", "window", "target"}:
        close(out.y.iloc[-1], model(([2.0], X[-(steps or 8) :, :1]))[0].ravel()[-1])


def test_a_forecast_of_many_series_is_one_batch_at_each_step():
    model, events = headed_model(steps=4), []
    model.add_observer(events.append)
    model(X[:4, :1])
    in_a_call = len(events)
    assert len(lstmext.run_table(model, MIXED, id="Shop", columns="Load", forecast=5)) == 15
    assert len(events) == 6 * in_a_call


def test_series_that_do_not_fit():
    model = headed_model(steps=9)
    with pytest.warns(UserWarning, match="shorter than a window of 9.*Shop c"):
        assert set(lstmext.run_table(model, MIXED, id="Shop", columns="Load").Shop) == {"a", "b"}
    with pytest.raises(InputError, match="Shop c has 8 steps"):
        lstmext.run_table(model, MIXED, id="Shop", columns="Load", forecast=1)
    with pytest.raises(InputError, match=r"Temp runs from .* in Shop a"):
        lstmext.run_table(with_static(True, 4), MIXED, id="Shop", columns="Load", static="Temp")
    with pytest.raises(InputError, match="--static"):
        lstmext.run_table(with_static(True, 4), MIXED, id="Shop", columns="Load")


def test_the_last_values_of_one_column_can_be_the_features():
    model, series = headed_model(4, steps=1), list(X[:, 0])
    close(
        lstmext.run_table(model, TABLE, columns="Load", window=4).y,
        [model([series[n : n + 4]])[0][0] for n in range(17)],
    )
    for _ in range(3):
        series.append(model([series[-4:]])[0][0])
    close(lstmext.run_table(model, TABLE, columns="Load", window=4, forecast=3).y, series[20:])
    close(model.forecast(X[:, 0], 3, window=4)[:, 0], series[20:])


@pytest.mark.parametrize("unscales", [False, True])
def test_a_score_is_in_scaled_units_and_a_transformer_may_move_its_columns(unscales):
    model = model_of(chain_of([torch_layer(inputs=3, hidden=3)], True))
    steps = pipeline.make_pipeline(preprocessing.StandardScaler(), preprocessing.MinMaxScaler((-1, 1)))
    scaler = compose.make_column_transformer((steps, ["Wind"]), (preprocessing.RobustScaler(), ["Load", "Temp"]))
    x = np.lib.stride_tricks.sliding_window_view(scaler.fit_transform(TABLE), 5, axis=0).swapaxes(1, 2)
    out = lstmext.run_table(model, TABLE, scale_x=scaler, scale_y=scaler if unscales else None, score=True, window=5)
    assert list(out) == ["Date", "score"] and list(out.Date) == list(TABLE.Date[4:])
    close(out.score, abs(model(x)[0] - x).mean((1, 2)))
    close(model.with_scaling(scaler)(X[:5])[0], model(x[0])[0])


def test_a_model_keeps_its_options(tmp_path):
    model = headed_model(steps=4).with_options(columns=["Temp"], target="Temp", window=6, rate=8000)
    model.save(tmp_path / "m.npz")
    wanted = lstmext.run_table(headed_model(steps=4), TABLE, columns="Temp", target="Temp", window=6)
    for again in (lstmext.load(tmp_path / "m.npz"), pickle.loads(pickle.dumps(model))):
        assert again.options == {"columns": ("Temp",), "window": 6, "target": ("Temp",), "rate": 8000}
        pd.testing.assert_frame_equal(lstmext.run_table(again, TABLE), wanted)
    close(model.predict(TABLE)[:, 0], wanted.Temp)
    assert list(model.with_options(window=None, rate=None, target=None).options) == ["columns"]
    with pytest.raises(TypeError, match="no option windows"):
        model.with_options(windows=3)


def test_a_target_needs_the_scaler_that_is_its_own():
    model, scaler = headed_model(3, steps=4), {"offset": [1, 2, 3], "scale": [4, 5, 6], "columns": FEATURES}
    with pytest.raises(InputError, match="unscales y as Load"):
        lstmext.run_table(model.with_options(target="Load").with_scaling(scaler, scaler), TABLE, target="Temp")
    with pytest.raises(InputError, match="is for Load, but the target is Temp"):
        lstmext.run_table(
            model, TABLE, scale_x=scaler, scale_y={"offset": 1, "scale": 4, "columns": "Load"}, target="Temp"
        )


def test_an_index_of_durations_gives_the_order():
    model, table = headed_model(steps=4), TABLE[["Load"]].set_axis(pd.to_timedelta(range(20), "s"))
    close(lstmext.run_table(model, table[::-1], target="Load").Load, model.predict(X[:, :1], window=4)[:, 0])


def test_many_series_without_dates_do_not_run_as_one():
    model, table = headed_model(steps=4), MIXED.sort_index()[["Shop", "Load"]]
    with pytest.raises(InputError, match="--id Shop"):
        lstmext.run_table(model, table)
    with pytest.raises(InputError, match="holds 3 series"):
        model.with_options(id="Place").predict(table.rename(columns={"Shop": "Place"}))
    assert list(lstmext.run_table(model, table, id="Shop", forecast=2).step) == [1, 2] * 3


@pytest.mark.parametrize("end", ["2024-03-31 00:00", "2024-10-27 00:00"])
@pytest.mark.parametrize("pace", ["h", "D", "100ms"])
def test_the_dates_of_a_forecast_keep_their_zone_and_their_pace(end, pace):
    times = pd.date_range(end=end, periods=20, freq=pace, tz="Europe/Berlin")
    out = lstmext.run_table(headed_model(steps=4), TABLE.assign(Date=times), columns="Load", forecast=5)
    assert list(out.Date) == list(pd.date_range(times[-1], periods=6, freq=pace)[1:])


def test_a_frame_of_any_library_and_a_path_give_the_same(tmp_path):
    polars, arrow = pytest.importorskip("polars"), pytest.importorskip("pyarrow")
    MIXED.to_csv(tmp_path / "t.csv", index=False)
    tables = (
        polars.from_pandas(MIXED),
        arrow.Table.from_pandas(MIXED),
        tmp_path / "t.csv",
        MIXED.set_index(["Shop", "Date"]),
    )
    wanted, *others = (
        lstmext.run_table(headed_model(3, steps=4), one, id="Shop", columns=FEATURES) for one in (MIXED, *tables)
    )
    for out in others:
        pd.testing.assert_frame_equal(out.astype(str), wanted.astype(str))
