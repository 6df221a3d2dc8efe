"""The examples and the README's code run, and do what they say."""

import re
import runpy
from pathlib import Path

ROOT = Path(__file__).parent.parent


def test_the_tracker_removes_noise(capsys):
    runpy.run_path(str(ROOT / "examples" / "track.py"))
    measured, tracked = map(float, re.findall(r"([\d.]+) rms", capsys.readouterr().out))
    assert tracked < 0.6 * measured


def test_readme_code(monkeypatch):
    monkeypatch.chdir(ROOT)
    names = {}
    exec(re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1], names)
    assert names["y"].shape == (500, 4)
    assert abs(names["y_t"] - names["y"][-1]).max() < 1e-6
