"""`lstm-run` on tables, one at a time and in folders."""

import io
import json
import pickle
import re
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest
from sklearn.preprocessing import MinMaxScaler

import lstmext
from lstmext.batch import labelling
from lstmext.formats.common.chain import chain_of
from lstmext.io import extras
from lstmext.ir import stages
from lstmext.runtime import windows

from builders import as_on_posix, headed_model, lstmext_command, model_of, normal, torch_layer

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
    monkeypatch.setattr(labelling, "VALUES_IN_A_FRAME", 3)
    out, ends = table_from(f"{RUN} {options}"), range(window, 26, hop)
    assert list(out) == ["Date", "y"] and list(out.Date) == list(PRICES.Date[window - 1 :: hop])
    same(values(out), [SCALED(CLOSE[end - window : end, None])[0] for end in ends])


def test_a_forecast_is_the_new_steps_alone_with_their_dates():
    assert lstmext_command(f"{RUN} --forecast 7 -o out.tsv --plot f.svg").output == ""
    out = pd.read_csv("out.tsv", sep="\t")
    assert list(out.Date) == list(pd.bdate_range("2024-02-05", periods=7).astype(str))
    same(values(out), SCALED.forecast(CLOSE, 7))
    assert all(words in Path("f.svg").read_text() for words in ("Close", "forecast", "Feb"))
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


def test_scaling_comes_before_rounding():
    PRICES.assign(Close=CLOSE + 1e8).to_csv("p.csv")
    Path("far.json").write_text(json.dumps({"offset": 1e8 + 100, "scale": 5}))
    line = "run m.npz p.csv --columns Close --scale-x far.json"
    np.testing.assert_allclose(values(table_from(line)), MODEL.predict((CLOSE - 100) / 5, window=6), atol=1e-5)
    ahead = table_from(f"{line} --scale-y far.json --forecast 3").y - 1e8
    np.testing.assert_allclose(ahead, SCALED.forecast(CLOSE, 3)[:, 0], atol=1e-4)
    assert "needs float64" in lstmext_command(f"{line} --precision int16", 1).stderr


def test_arrays_and_tables_cross_over():
    np.save("x.npy", CLOSE)
    PRICES.to_parquet("p.parquet")
    wanted = MODEL.predict(CLOSE, window=6)
    same(values(table_from("run m.npz x.npy --window 6")), wanted)
    lstmext_command("run m.npz p.parquet --columns Close -o y.npy")
    same(np.load("y.npy"), wanted)
    assert all(words in lstmext_command(RUN).stdout for words in ("25 rows of Close -> 20 results", "2024-02-02"))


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
        ("--columns Close --forecast 2 --hop 2", 1, "takes no --hop"),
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
    assert words in as_on_posix(lstmext_command(f"run m.npz p.csv -o out.csv {options}", status).stderr)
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
    frame.rename(columns={"Open": "First"}).to_csv("p.csv")
    assert "no column 'Open'" in lstmext_command("run scaled.npz p.csv", 1).stderr
    np.testing.assert_allclose(values(table_from("run scaled.npz p.csv --columns Close,First")), wanted, atol=1e-5)
    assert "columns Close, Open" in lstmext_command("inspect scaled.npz").stdout


def test_a_forecast_that_lacks_a_scaler_is_refused():
    line = "run m.npz p.csv --columns Close --forecast 1"
    assert "a scaler is missing" in lstmext_command(line, 1).stderr
    assert "only x has a scaler" in lstmext_command(f"{line} --scale-x s.json", 1).stderr


def test_a_bundle_keeps_the_options_and_one_that_is_given_wins():
    lstmext_command("convert m.npz kept.npz --columns Close --forecast 2 --window 5 --scale-x s.json --scale-y s.json")
    assert "options --columns Close --window 5 --forecast 2" in lstmext_command("inspect kept.npz").stdout
    same(table_from("run kept.npz p.csv"), table_from(f"{RUN} --forecast 2 --window 5"))
    same(table_from("run kept.npz p.csv --forecast 0 --window 4"), table_from(f"{RUN} --window 4"))
    assert "scale it twice" in lstmext_command("run kept.npz p.csv --scale-y s.json", 1).stderr
    np.save("x.npy", CLOSE[:, None])
    lstmext_command("run kept.npz x.npy -o y.npy")
    same(np.load("y.npy"), SCALED(CLOSE[:, None])[0])


def test_a_target_is_scored_alone_and_in_a_folder():
    line = f"{RUN} --target Close"
    result, wanted = lstmext_command(f"{line} -o out.csv --plot p.svg"), SCALED.predict(CLOSE, window=6)[:-1, 0]
    figures = f"over 19 rows: MAE {abs(wanted - CLOSE[6:]).mean():.5g}"
    assert figures in result.stderr and f"last value: MAE {abs(np.diff(CLOSE[5:])).mean():.5g}" in result.stderr
    assert all(words in Path("p.svg").read_text() for words in ("actual", "predicted"))
    assert f"p.csv: Close, {figures}" in lstmext_command(f"{line} -o out/").stderr
    assert Path("out/p.csv").read_text() == Path("out.csv").read_text()


def test_the_help_is_in_groups():
    assert re.search(r"Tables:.*--target.*Sound:.*--knobs", lstmext_command("run --help").stdout, re.DOTALL)


def test_compare_takes_a_table():
    assert "int16" in lstmext_command(f"{RUN.replace('run', 'compare')} --seconds 0").stdout


def test_a_long_run_shows_its_progress_on_a_terminal(monkeypatch):
    from lstmext.cli import common

    monkeypatch.setattr(common, "SECONDS_WITHOUT_A_BAR", -1)
    assert not lstmext_command(f"{RUN} -o out.csv").stderr
    monkeypatch.setattr("click.testing._NamedTextIOWrapper.isatty", lambda _: True, raising=False)
    assert "100%" in lstmext_command(f"{RUN} -o out.csv").stderr


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ("p.csv m.npz", "it is a table, and no model"),
        ("m.npz a.xls", "save it as .xlsx"),
        ("m.npz a.m4a", "kind of sound"),
        ("m.npz a.onnx", "a model, and no input"),
    ],
)
def test_an_error_names_the_kind_of_file(files, words):
    assert words in lstmext_command(f"run {files}", 1).stderr


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr(extras, "find_spec", lambda name: None)
    assert "tables extra: pip install pandas" in lstmext_command(RUN, 1).stderr


def test_a_folder_of_tables():
    Path("in").mkdir()
    PRICES.to_csv("in/a.csv", sep=";", decimal=",")
    PRICES[:9].to_parquet("in/b.parquet")
    PRICES[:3].to_csv("in/short.csv")
    np.save("in/x.npy", normal(4, 1))
    Path("in/README.txt").write_text("Prices from 2024, one file for each share")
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
