"""The examples and the README's code run, and do what they say."""

import re
import runpy
from pathlib import Path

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
