"""The examples and the README's code run, and do what they say."""

import re
import runpy
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import soundfile
from scipy.signal import lfilter

from builders import lstmext_command

ROOT = Path(__file__).parent.parent


def test_the_tracker_removes_noise(capsys):
    runpy.run_path(str(ROOT / "examples" / "track.py"))
    measured, tracked = map(float, re.findall(r"([\d.]+) rms", capsys.readouterr().out))
    assert tracked < 0.6 * measured


def test_the_batch_script_and_the_real_time_loop(capsys):
    y = runpy.run_path(str(ROOT / "examples" / "track.py"))["y"]
    runpy.run_path(str(ROOT / "examples" / "batch.py"))
    runpy.run_path(str(ROOT / "examples" / "realtime.py"))
    printed = capsys.readouterr().out
    assert f"41 flights; the top speed was {max((y[:, 2] ** 2 + y[:, 3] ** 2) ** 0.5):.4f}" in printed
    assert f"ended at x = {y[-1, 0]:.4f}, y = {y[-1, 1]:.4f}" in printed


def run_code_of(page):
    names = {}
    exec(re.search(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[1], names)
    return names


def test_readme_code(monkeypatch):
    monkeypatch.chdir(ROOT)
    names = run_code_of("README.md")
    assert names["y"].shape == (500, 4)
    assert abs(names["y_t"] - names["y"][-1]).max() < 1e-6


def test_the_gpu_page_code(monkeypatch, opencl):
    monkeypatch.chdir(ROOT)
    names = run_code_of("docs/gpu.md")
    assert abs(names["y"].get() - names["model"](names["x"])[0]).max() < 1e-6


def run_commands_of(page, word):
    """The lines of a page that start with lstm-run and hold this word."""
    lines = re.findall(r"^lstm-run (.*)", (ROOT / page).read_text().replace("\\\n", ""), re.MULTILINE)
    assert [lstmext_command(f"run {line}") for line in lines if word in line]


@pytest.fixture
def beside_examples(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)


def test_the_forecast_keeps_the_weekly_pattern(beside_examples, monkeypatch):
    run_commands_of("README.md", "visits.csv")
    ahead = pd.read_csv("next.csv", parse_dates=["Date"])
    assert list(ahead.Date) == list(pd.date_range("2025-12-31", periods=30))
    by_day = ahead.groupby(ahead.Date.dt.day_name()).y.mean()
    assert (by_day.idxmax(), by_day.idxmin()) == ("Saturday", "Sunday")

    names = run_code_of("docs/tables.md")
    monkeypatch.chdir("examples/forecast")
    run_commands_of("docs/tables.md", "visits.csv")
    np.testing.assert_allclose(names["ahead"][:, 0], ahead.y, rtol=1e-6)
    np.testing.assert_allclose(names["fitted"][:, 0], pd.read_csv("fitted.csv").y, rtol=1e-6)
    assert (names["fitted"][:-1, 0] - names["visits"][28:]).std() < 0.25 * names["visits"].std()


@pytest.mark.parametrize("page", ["README.md", "docs/sound.md"])
def test_the_amplifier_sounds_like_its_overdrive(beside_examples, page):
    run_commands_of(page, "guitar.wav")
    clean, loud = (soundfile.read(name)[0] for name in ("examples/amp/guitar.wav", "loud.wav"))
    wanted = lfilter([0.5], [1, -0.5], 0.7 * np.tanh(8 * clean))
    assert (loud - wanted).std() < 0.03 * wanted.std()


def test_the_pytorch_examples():
    pytest.importorskip("torch")
    names = runpy.run_path(str(ROOT / "examples" / "speed_up.py"))
    assert 0 < abs(names["after"] - names["before"]).max() < 1e-5  # the same bits would mean that nothing was swapped
    assert run_code_of("docs/pytorch.md")["y"].shape == (1, 200, 64)
