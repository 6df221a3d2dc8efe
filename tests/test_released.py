"""Programs that were written against a release keep working."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAMS = sorted((Path(__file__).parent / "released").glob("*.py"))


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda path: path.stem)
def test_a_program_of_an_earlier_release(program, tmp_path):
    ended = subprocess.run([sys.executable, program], cwd=tmp_path, capture_output=True, text=True, timeout=300)
    if not shutil.which("cc") and 'subprocess.run(["cc"' in ended.stderr:
        pytest.skip("its last parts need cc")
    assert ended.stdout == "all as released\n", ended.stderr
