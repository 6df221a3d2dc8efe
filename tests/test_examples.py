"""The scripts in examples/ run, and do what they say."""

import re
import runpy
from pathlib import Path

import pytest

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


def test_the_pytorch_example():
    pytest.importorskip("torch")
    names = runpy.run_path(str(ROOT / "examples" / "speed_up.py"))
    assert 0 < abs(names["after"] - names["before"]).max() < 1e-5  # the same bits would mean that nothing was swapped
