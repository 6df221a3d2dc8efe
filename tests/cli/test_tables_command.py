"""`lstm-run` on tables, one at a time and in folders."""

import io
import json
import pickle
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest
from sklearn.preprocessing import MinMaxScaler

import lstmext
from lstmext.batch import tabular
from lstmext.formats.chain import chain_of
from lstmext.io import extras
from lstmext.ir import stages
from lstmext.runtime import windows

from builders import headed_model, lstmext_command, model_of, normal, torch_layer

PRICES = pd.DataFrame({"Date": pd.bdate_range("2024-01-01", periods=25).astype(str), "Open": 1.5})
PRICES["Close"] = CLOSE = 100 + 5 * normal(25).astype(float)
MODEL = headed_model(steps=6)
SCALED = MODEL.with_scaling((100, 5), (100, 5))
RUN = "run m.npz p.csv --columns close --scale-x s.json --scale-y s.json"
same = np.testing.assert_array_equal


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    MODEL.save("m.npz")
    PRICES.to_csv("p.csv", index=False)
    Path("s.json").write_text(json.dumps({"offset": [100], "scale": 5}), "utf-8-sig")


def table_from(line):
    return pd.read_csv(io.StringIO(lstmext_command(f"{line} -o -").stdout))


def values(table):
    return table.filter(regex="^y").to_numpy(np.float32)


@pytest.mark.parametrize(("options", "window", "hop"), [("", 6, 1), ("--window 4 --hop 3", 4, 3)])
def test_each_window_is_beside_the_last_row_that_it_saw(monkeypatch, options, window, hop):
    monkeypatch.setattr(windows, "VALUES_IN_A_PIECE", 300)
    monkeypatch.setattr(tabular, "VALUES_WRITTEN_AT_ONCE", 3)
    out, ends = table_from(f"{RUN} {options}"), range(window, 26, hop)
    assert list(out) == ["Date", "y"] and list(out.Date) == list(PRICES.Date[window - 1 :: hop])
    same(values(out), [SCALED(CLOSE[end - window : end, None])[0] for end in ends])


def test_a_forecast_is_the_new_steps_alone_with_their_dates():
    assert lstmext_command(f"{RUN} --forecast 7 -o out.tsv --plot f.svg").output == ""
    out = pd.read_csv("out.tsv", sep="\t")
    assert list(out.Date) == list(pd.bdate_range("2024-02-05", periods=7).astype(str))
    same(values(out), SCALED.forecast(CLOSE, 7))
    assert all(words in Path("f.svg").read_text() for words in ("Close, forecast", "Feb"))
    PRICES.drop(index=range(15, 23)).to_csv("p.csv")
    assert list(table_from(f"{RUN} --forecast 2")) == ["y"]


def test_a_sequence_of_results_and_its_last_step_for_each_window():
    (model := headed_model(2, 3, pooled=False, steps=6)).save("m.npz")
    x = PRICES[["Open", "Close"]].to_numpy()
    out = table_from("run m.npz p.csv --plot f.png")
    assert list(out) == ["Date", "y0", "y1", "y2"] and list(out.Date) == list(PRICES.Date)
    same(values(out), model(x)[0])
    same(values(table_from("run m.npz p.csv --window 5")), model.predict(x, window=5)[:, -1])


def test_results_of_a_strided_network_are_beside_their_rows():
    pooling = stages.Convolution(normal(5, 3, 1), None, stages.Window(3, stride=2))
    (model := model_of(chain_of([pooling, torch_layer()], True))).save("m.npz")
    out = table_from("run m.npz p.csv --columns Close")
    assert list(out.Date) == list(PRICES.Date[2::2])
    same(values(out), model.predict(CLOSE))


@pytest.mark.parametrize(
    ("moves", "rows"),
    [
        ([stages.Crop(2, -3)], range(2, 22)),
        ([stages.Crop(-4)], range(21, 25)),
        ([stages.Pad(1, 2)], [0, *range(25), 24, 24]),
        ([stages.Pool("max", stages.Window(3, padding="same"))], range(25)),
        ([stages.Pool("max", stages.Window(3, before=2, after=2)), stages.Crop(0, -2)], range(25)),
    ],
)
def test_results_keep_their_rows_when_steps_are_cut_or_added(moves, rows):
    model_of(chain_of([torch_layer(inputs=1), *moves], True)).save("m.npz")
    assert list(table_from("run m.npz p.csv --columns Close").Date) == list(PRICES.Date[list(rows)])


def test_a_large_offset_needs_float64():
    PRICES.assign(Close=CLOSE + 1e8).to_csv("p.csv")
    Path("far.json").write_text(json.dumps({"offset": 1e8 + 100, "scale": 5}))
    line = "run m.npz p.csv --columns Close --scale-x far.json"
    assert "--dtype float64" in lstmext_command(line).stderr and not lstmext_command(f"{line} --dtype float64").stderr
    wanted = MODEL.predict((CLOSE - 100) / 5, window=6)
    np.testing.assert_allclose(values(table_from(f"{line} --dtype float64")), wanted, atol=1e-5)


def test_arrays_and_tables_cross_over():
    np.save("x.npy", CLOSE)
    PRICES.to_parquet("p.parquet")
    wanted = MODEL.predict(CLOSE, window=6)
    same(values(table_from("run m.npz x.npy --window 6")), wanted)
    lstmext_command("run m.npz p.parquet --columns Close -o y.npy")
    same(np.load("y.npy"), wanted)
    assert "25 rows of Close -> y (20, 1)" in lstmext_command(RUN).stdout


def test_scalers_in_each_kind_of_file():
    scaler = MinMaxScaler().fit(CLOSE[:, None])
    joblib.dump(scaler, "s.joblib")
    Path("s.pkl").write_bytes(pickle.dumps(scaler))
    np.savez("s.npz", offset=CLOSE.min(), scale=np.ptp(CLOSE))
    wanted = MODEL.predict(scaler.transform(CLOSE[:, None]), window=6)
    for options in ("s.npz", "s.pkl --allow-pickle", "s.joblib --allow-pickle"):
        np.testing.assert_allclose(
            values(table_from(f"run m.npz p.csv --columns Close --scale-x {options}")), wanted, atol=1e-5
        )
    assert "--allow-pickle" in lstmext_command("run m.npz p.csv --scale-x s.pkl", 1).stderr
    lstmext_command("convert m.npz scaled.npz --scale-x s.json --scale-y s.json")
    same(table_from("run scaled.npz p.csv --columns Close"), table_from(RUN))


@pytest.mark.parametrize(
    ("options", "status", "words"),
    [
        ("", 1, "p.csv: the model takes 1 feature, but the table has 2 numeric columns: Open, Close"),
        ("--columns Close --window 26", 1, "25 steps, which is too few for a window of 26"),
        ("--columns Close --forecast 2 --hop 2", 1, "takes no hop"),
        ("--frame 3", 1, "--frame does not go with a table"),
        ("--scale-x p.csv", 1, "a scaler is a .json or .npz"),
        ("--scale-x m.npz", 1, "a scaler holds offset and scale"),
        ("--scale-x none.json", 1, "none.json: No such file"),
        ("--state m.npz", 2, "--state goes with arrays alone"),
        ("-o p.csv", 1, "would replace p.csv"),
        ("-o y.wav", 2, "must end in .csv, .tsv or .npy"),
    ],
)
def test_a_refusal_leaves_the_old_output(options, status, words):
    Path("out.csv").write_text("old")
    assert words in lstmext_command(f"run m.npz p.csv -o out.csv {options}", status).stderr
    assert Path("out.csv").read_text() == "old"


def test_a_scaler_that_knows_its_columns_orders_them():
    frame = PRICES.assign(Open=CLOSE[::-1] * 3).set_index("Date")
    frame.to_csv("p.csv")
    joblib.dump(scaler := MinMaxScaler().fit(frame[["Close", "Open"]]), "s.joblib")
    (model := headed_model(2, steps=6)).save("m.npz")
    wanted = model.predict(scaler.transform(frame[["Close", "Open"]]), window=6)
    lstmext_command("convert m.npz scaled.npz --scale-x s.joblib --allow-pickle")
    np.testing.assert_allclose(values(table_from("run scaled.npz p.csv")), wanted, atol=1e-5)
    np.testing.assert_allclose(model.with_scaling(scaler).predict(frame, window=6), wanted, atol=1e-5)
    assert "fitted to Close, Open" in lstmext_command("run scaled.npz p.csv --columns Open,Close").stderr


def test_notes():
    assert "is a scaler missing" in lstmext_command("run m.npz p.csv --columns Close --forecast 1").stderr
    assert (
        "usually needs both" in lstmext_command("run m.npz p.csv --columns Close --scale-x s.json --forecast 1").stderr
    )
    PRICES[::-1].to_csv("p.csv")
    assert "Note: p.csv: the dates run backwards" in lstmext_command(RUN).stderr


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr(extras, "find_spec", lambda name: None)
    assert "tables extra: pip install pandas" in lstmext_command(RUN, 1).stderr


def test_a_folder_of_tables():
    Path("in").mkdir()
    PRICES.to_csv("in/a.csv", sep=";", decimal=",")
    PRICES[:9].to_parquet("in/b.parquet")
    PRICES[:3].to_csv("in/short.csv")
    np.save("in/x.npy", normal(4, 1))
    result = lstmext_command(RUN.replace("p.csv", "in") + " -o out/ --jobs 2", 1)
    assert "2 written, 0 skipped, 1 failed" in result.stdout and "short.csv: there are 3 steps" in result.stderr
    same(pd.read_csv("out/a.csv"), table_from(RUN))
    same(pd.read_csv("out/b.csv"), table_from(RUN)[:4])

    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        report = lstmext.run_files(SCALED, "in", "ahead", executor=pool, columns="Close", forecast=3)
    assert sorted(path.name for path in report.written) == ["a.csv", "b.csv"]
    same(values(pd.read_csv("ahead/a.csv")), SCALED.forecast(CLOSE, 3))
    assert lstmext.run_files(MODEL, "in", "plain").written == [Path("plain/x.npy")]
    assert "would replace" in lstmext_command("run m.npz in --columns Close -o in", 1).stderr
