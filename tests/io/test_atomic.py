"""Writers that share a folder, or are killed."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from lstmext import run_files
from lstmext.io import atomic
from lstmext.io.files import replacing

from builders import normal, on_posix, outputs_in, run_script, torch_model

MODEL, X = torch_model("simd"), normal(4, 5)

KILLED_WRITERS = """
import os, sys
from lstmext.io.files import replacing
writers = [replacing(sys.argv[1]) for _ in range(3)]
files = [writer.__enter__() for writer in writers]
os.kill(os.getpid(), 9)
"""

KILLED_JOB = """
import os, types, lstmext
killer = types.SimpleNamespace(submit=lambda *_: os.kill(os.getpid(), 9))
lstmext.run_files(lstmext.load("model.npz"), "x.npy", "out", executor=killer)
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("out").mkdir()
    np.save("x.npy", X)


def kill(script, *arguments):
    assert subprocess.run([sys.executable, "-c", script, *arguments]).returncode in (-9, 9)
    assert outputs_in("out")


def test_a_job_leaves_a_live_write_of_the_same_output_alone():
    with replacing("out/x.npy") as file:
        assert run_files(MODEL, "x.npy", "out").written
        np.testing.assert_array_equal(np.load("out/x.npy"), MODEL(X)[0])
        file.write(b"last")
    assert outputs_in("out") == ["x.npy"] and Path("out/x.npy").read_bytes() == b"last"


def test_jobs_race_for_the_same_outputs():
    names = [f"{number}.npy" for number in range(30)]
    for number, name in enumerate(names):
        np.save(name, X if number % 2 else normal(4, 2, 5))  # a batch runs alone, through `replacing`
    with ThreadPoolExecutor(4) as pool:
        reports = list(pool.map(lambda _: run_files(MODEL, names, "out", jobs=1), range(40)))
    assert not any(report.failed for report in reports) and outputs_in("out") == sorted(names)
    for name in names:
        np.testing.assert_array_equal(np.load(f"out/{name}"), MODEL(np.load(name))[0])


def test_the_next_write_removes_what_killed_writers_left_without_listing_the_folder(monkeypatch):
    kill(KILLED_WRITERS, "out/model.npz")
    with monkeypatch.context() as patch:
        patch.delattr(os, "listdir")
        patch.delattr(os, "scandir")
        MODEL.save("out/model.npz")
    assert outputs_in("out") == ["model.npz"]


@pytest.mark.parametrize("script", [KILLED_WRITERS, KILLED_JOB], ids=["writers", "job"])
def test_a_job_removes_every_leftover_and_nothing_else(script):
    MODEL.save("model.npz")
    kill(script, "out/other.npy")
    Path("out/.download.partial").touch()
    run_files(MODEL, "x.npy", "out")
    assert outputs_in("out") == [".download.partial", "x.npy"]


@on_posix
def test_a_writer_whose_file_was_removed_does_not_publish_anothers():
    first, second = replacing("out/y"), replacing("out/y")
    first.__enter__()
    next(Path("out").iterdir()).unlink()
    with second as file:
        with pytest.raises(FileNotFoundError, match="out/y"):
            first.__exit__(None, None, None)
        file.write(b"whole")
    assert Path("out/y").read_bytes() == b"whole"


def run_with_flock(body, script):
    """Runs a script in this folder, with the C library's flock replaced."""
    if sys.platform != "linux":
        pytest.skip("needs LD_PRELOAD")
    headers = "".join(f"#include <{name}.h>\n" for name in ("errno", "stdlib", "sys/syscall", "unistd"))
    Path("flock.c").write_text(f"{headers}int flock(int file, int operation) {{ {body} }}")
    subprocess.run(["cc", "-shared", "-fPIC", "flock.c", "-o", "flock.so"], check=True)
    return run_script(f"os.chdir({os.getcwd()!r})\n{script}", LD_PRELOAD=os.path.abspath("flock.so"))


def test_a_file_swept_between_its_creation_and_its_lock_is_made_again():
    body = """static int calls;
    if (!calls++ && system("rm out/.*.partial")) abort();
    return syscall(SYS_flock, file, operation);"""
    run_with_flock(body, "torch_model().save('out/model.npz')")
    assert outputs_in("out") == ["model.npz"]


def test_without_locks_only_old_files_are_leftovers():
    kill(KILLED_WRITERS, "out/x.npy")
    old, *recent = outputs_in("out")
    os.utime(f"out/{old}", (0, time.time() - 25 * 3600))
    run_with_flock("errno = ENOLCK; return -1;", "lstmext.run_files(torch_model(), 'x.npy', 'out')")
    assert outputs_in("out") == [*recent, "x.npy"]


@pytest.mark.parametrize("has_unnamed_files", [True, False])
def test_a_small_file_is_made_or_replaced_and_nothing_else_is_left(tmp_path, monkeypatch, has_unnamed_files):
    if not has_unnamed_files:
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    (tmp_path / "small").mkdir()
    target = tmp_path / "small" / "y.npy"
    for contents in (b"first", b"second"):
        assert atomic.write_small(str(target), contents)
        assert target.read_bytes() == contents and list(target.parent.iterdir()) == [target]
    target.chmod(0o444)
    assert not atomic.write_small(str(target), b"third") and target.read_bytes() == b"second"
    assert not atomic.write_small(str(tmp_path / "absent" / "y.npy"), b"")
