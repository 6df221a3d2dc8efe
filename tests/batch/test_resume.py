"""A job makes again what anything else made, runs every kind of file, and replaces nothing of the user's."""

import json
import os
import subprocess
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pytest

from lstmext import run_files
from lstmext.batch import ledger

from builders import as_on_posix, headed_model, interruptible, link, lstmext_command, normal, outputs_in, wait_until

MODEL = headed_model(pooled=False)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")  # so that it is restored after a command has set it
    Path("in").mkdir()
    MODEL.save("m.npz")
    Path("s.json").write_text(json.dumps({"offset": 1, "scale": 2}))
    for name in "abc":
        np.save(f"in/{name}.npy", normal(9, 1, seed=ord(name)))


def counts(options=""):
    return lstmext_command(f"run m.npz in -o out --resume {options}").stdout.strip()


def with_the_same_time(path, change):
    status = os.stat(path)
    wait_until(lambda: Path("tick").touch() or os.stat("tick").st_ctime_ns > status.st_ctime_ns)
    change(path)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize(
    "option", ["--scale-x s.json", "--scale-y s.json", "--window 3", "--dtype float64", "--time-major"]
)
def test_another_option_makes_every_output_again(option):
    assert [counts(), counts(option), counts(option), counts()] == [
        f"{made} written, {3 - made} skipped, 0 failed" for made in (3, 3, 0, 3)
    ]


def test_a_model_and_a_scaler_count_by_their_contents():
    counts("--scale-x s.json")
    MODEL.save("m.npz")
    assert counts("--scale-x s.json --jobs 1").startswith("0 written")
    with_the_same_time(Path("s.json"), lambda path: path.write_text(json.dumps({"offset": 1, "scale": 3})))
    assert counts("--scale-x s.json").startswith("3 written")
    with_the_same_time("m.npz", headed_model(pooled=False, seed=5).save)
    assert counts("--scale-x s.json").startswith("3 written")


def test_only_a_changed_input_or_output_is_made_again():
    run_files(MODEL, "in", "out")
    with_the_same_time("in/a.npy", lambda path: np.save(path, normal(9, 1)))
    np.save("out/b.npy", np.zeros(3))
    with open(Path("out", ledger.NAME), "a") as file:
        file.write('\n["c.npy", "cut sho')
    report = run_files(MODEL, "in", "out", resume=True)
    assert (report.written, report.skipped) == ([Path("out/a.npy"), Path("out/b.npy")], [Path("in/c.npy")])
    np.testing.assert_array_equal(np.load("out/a.npy"), MODEL(normal(9, 1))[0])
    assert len(run_files(MODEL, "in", "out", resume=True).skipped) == 3


def test_the_ledger_does_not_grow_for_ever():
    run_files(MODEL, "in", "out")
    path = Path("out", ledger.NAME)
    path.write_text((text := path.read_text()) * 1000)
    assert len(run_files(MODEL, "in", "out", resume=True).skipped) == 3 and path.read_text() == text


def test_a_folder_runs_its_arrays_and_tables_and_counts_the_rest():
    Path("in/d.csv").write_text("Load\n1\n2\n")
    Path("in/e.pdf").touch()
    Path("in/more").mkdir()
    result = lstmext_command("run m.npz in -o out")
    assert outputs_in("out") == ["a.npy", "b.npy", "c.npy", "d.csv"]
    assert result.stdout.endswith("0 failed, 2 ignored\n") and "in/e.pdf, in/more" in as_on_posix(result.stderr)
    assert run_files(MODEL, "in", "out").ignored == [Path("in/e.pdf"), Path("in/more")]


def test_a_users_table_beside_the_inputs_is_not_replaced():
    pytest.importorskip("pandas").DataFrame({"Load": [1.0, 2.0]}).to_parquet("in/d.parquet")
    for _ in range(2):  # the job's own output may be
        lstmext_command("run m.npz in/d.parquet -o in/")
    Path("in/d.csv").write_text("mine")
    assert "would replace a file among the inputs" in lstmext_command("run m.npz in/d.parquet -o in/", 1).stderr
    assert Path("in/d.csv").read_text() == "mine"


def test_a_scaler_is_neither_run_nor_replaced():
    np.savez("in/scaler.npz", offset=1, scale=2)
    assert counts("--scale-x in/scaler.npz") == "3 written, 0 skipped, 0 failed"
    Path("out/a.npy").unlink()
    link("out/a.npy", "../s.json")
    assert "would replace s.json" in lstmext_command("run m.npz in -o out --scale-y s.json", 1).stderr


def test_a_workers_warning_reaches_the_user():
    Path("t.csv").write_text("Date,Load\n2024-01-01,1\n2024-01-02,2\nTotal,3\n")
    with ProcessPoolExecutor(1, get_context("spawn")) as pool, pytest.warns(UserWarning, match="left out as a total"):
        assert run_files(MODEL, "t.csv", "out", executor=pool).written


@pytest.mark.parametrize("window", [[], ["--window", "9"]])
def test_ctrl_c_stops_a_forecast(window):
    headed_model(pooled=False, hidden=700).save("slow.npz")
    command = interruptible("slow.npz", "in", "-o", "out", "--forecast", "16000000")
    with subprocess.Popen([*command, *window, "--jobs", "2"], stderr=subprocess.DEVNULL) as job:
        try:
            wait_until(lambda: Path("out").exists() and outputs_in("out"))
            Path("stop").touch()
            assert job.wait(30) == 1 and not outputs_in("out")
        finally:
            job.kill()
