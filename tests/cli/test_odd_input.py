"""Input past a limit is refused before the work, and a name from a file stays text."""

import io
import json
import os
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
import soundfile

import lstmext
from lstmext import ModelError, limits

from builders import headed_model, lstmext_command, normal, on_posix, torch_weights, within_megabytes

ESCAPES = "\x1b]0;title\x07\x9b2J"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")  # so that it is restored after a command has set it
    headed_model(pooled=False).save("m.npz")
    Path("t.csv").write_text("Date,Load\n2024-01-01,1\n2024-01-02,2\n2024-01-03,3\n")
    lstmext_command("run m.npz t.csv")  # for its imports


def test_a_forecast_that_is_too_long():
    with within_megabytes(1):
        assert "past the limit" in lstmext_command("run m.npz t.csv --forecast 20000000 -o o.csv", 1).stderr
    with pytest.raises(lstmext.InputError, match="size in bytes"):
        headed_model(100, 100).forecast(normal(3, 100), 16_000_000)


@pytest.mark.parametrize(("rate", "words"), [(3_000_017, "the sound's rate is 3,000,017"), (1_000_003, "ratio")])
def test_a_sounds_own_rate(rate, words):
    soundfile.write("in.wav", normal(100) / 5, rate)
    assert words in lstmext_command("run m.npz in.wav --rate 48000 -o o.wav", 1).stderr


def test_an_endless_line():
    Path("long.csv").write_text("Load\n1\n")
    os.truncate("long.csv", 1 << 28)
    with within_megabytes(40):
        assert "a line of more than" in lstmext_command("run m.npz long.csv", 1).stderr


@pytest.mark.parametrize("line", ["inspect j.json", "run m.npz t.csv --scale-x j.json"])
@pytest.mark.parametrize("item", ["[],", "{},"])
def test_json_that_would_swell(line, item):
    Path("j.json").write_text(f'{{"layers": [{item * (limits.MOST_JSON_NESTS + 1)}0]}}')
    with within_megabytes(300):  # most of which is reserved for reading, and never touched
        assert "lists, objects and keys in the JSON" in lstmext_command(line, 1).stderr


def test_damaged_parquet():
    pd.DataFrame({"Load": [1.0, 2.0]}).to_parquet(file := io.BytesIO())
    pyarrow = pytest.importorskip("pyarrow.parquet")
    table = pyarrow.read_table(file)
    for damage in ({"columns": [{}]}, {"index_columns": [{"kind": 3}]}, {"column_indexes": 7, "columns": None}):
        metadata = json.loads(table.schema.metadata[b"pandas"]) | damage
        pyarrow.write_table(table.replace_schema_metadata({"pandas": json.dumps(metadata)}), "t.parquet")
        assert "the file is damaged" in lstmext_command("run m.npz t.parquet", 1).stderr


def assert_is_text(text):
    assert not set(text) & set("\x1b\x07\x9b") and r"\x1b]0;title\x07\x9b2J" in text


@on_posix
def test_no_escape_code_reaches_the_terminal():
    np.savez("w.npz", **{f"{ESCAPES}.{name}": value for name, value in torch_weights().items()}, other=normal(3, 3))
    Path("named.csv").write_text(f"Date,Load{ESCAPES}\n2024-01-01,1\n2024-01-02,2\n2024-01-03,3\n", "utf-8")
    Path("in").mkdir()
    Path(f"in/{ESCAPES}.npy").touch()
    lines = {"inspect w.npz": 0, "run w.npz t.csv": 1, "run m.npz named.csv": 0, "run m.npz in -o out": 1}
    lines |= {"run m.npz named.csv --columns Absent": 1, f"run m.npz t.csv -o {ESCAPES}.pdf": 2}
    for line, status in (lines | {f"run m.npz {ESCAPES}.csv": 1}).items():
        assert_is_text(lstmext_command(line, status).output)
    with pytest.raises(ModelError) as refusal:
        lstmext.load("w.npz")
    assert_is_text(str(refusal.value))


@on_posix
def test_a_plot_shows_any_name_as_text():
    name = os.fsdecode(b"caf\xe9") + ESCAPES + ".csv"
    Path(name).write_text(f"Date,Load{ESCAPES}\n2024-01-01,1\n2024-01-02,2\n2024-01-03,3\n")
    for picture in ("p.png", "p.svg"):
        lstmext_command(f"run m.npz {name} --forecast 2 --plot {picture}")
    assert ElementTree.parse("p.svg")
    assert_is_text(Path("p.svg").read_text())
