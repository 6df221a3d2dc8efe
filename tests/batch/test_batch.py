"""`run_files`, and `lstm-run` on many inputs."""

import multiprocessing
import os
import shlex
import subprocess
import sys
import traceback
import tracemalloc
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

import lstmext
from lstmext import InputError, run_files
from lstmext.batch import chunks, outputs, tasks
from lstmext.cli.main import main
from lstmext.errors import OUR_FAULT
from lstmext.io import npy
from lstmext.runtime import ragged

from builders import (
    interruptible,
    limiting,
    link,
    model_of,
    named,
    normal,
    on_posix,
    outputs_in,
    random_call,
    torch_model,
    torch_weights,
    wait_until,
)
from strategies import chains, networks

MODEL = torch_model("simd")
LSTM_RUN = Path(sys.executable).with_name("lstm-run")


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch):
    """Forty sequences in the folder `in`, by name."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")  # so that it is restored after a command has set it
    Path("in").mkdir()
    np.savez("w.npz", **torch_weights())
    sequences = {f"{number}.é.npy": normal(number, 5, seed=number) for number in range(40)}
    for name, x in sequences.items():
        np.save(Path("in", name), x)
    return sequences


def assert_written(inputs, model=MODEL):
    assert sorted(outputs_in("out")) == sorted(inputs)
    for name, x in inputs.items():
        np.testing.assert_array_equal(np.load(Path("out", name)), model(x)[0], strict=True)


@pytest.mark.parametrize("jobs", [1, 3])
def test_short_files_run_together_and_give_their_own_results(inputs, jobs):
    model, calls = torch_model("simd", bidirectional=True), []
    handle = model.add_observer(calls.append)
    report = run_files(model, "in", "out", jobs=jobs)
    handle.remove()
    assert len(calls) < 20
    assert report.written == [Path("out", name) for name in sorted(inputs)] and not report.skipped and not report.failed
    assert_written(inputs, model)


@settings(max_examples=25)
@given(chains(), st.booleans())
def test_every_kind_of_input_and_model(spec, batch_first):
    model = model_of(replace(spec, batch_first=batch_first), "simd")
    (x, (h0, c0), _), lengths = random_call(model, 4, 3), [4, 0, 2]
    rows = x.swapaxes(0, 1) if batch_first else x
    calls = {"single": x[:, 0], "shorter": x[:2, 1].astype(">f8"), "row": rows[:1] if batch_first else rows[:, :1]}
    calls |= {"batch": np.asfortranarray(rows), "empty": x[:0, 0]}
    for name, value in calls.items():
        np.save(name, value)
    np.savez_compressed("all", x=rows, h0=h0, c0=c0, lengths=lengths)
    assert not run_files(model, ["all.npz", *(f"{name}.npy" for name in calls)], "out", jobs=1).failed
    for name, value in calls.items():
        np.testing.assert_array_equal(np.load(f"out/{name}.npy"), model(value)[0], strict=True)
    np.testing.assert_array_equal(np.load("out/all.npy"), model(rows, (h0, c0), lengths=lengths)[0], strict=True)


def test_bad_files_are_reported_and_the_rest_go_on(inputs):
    np.save("in/narrow.npy", normal(3, 4))
    np.save("in/objects.npy", np.array([{}]))
    Path("in/cut.npy").write_bytes(Path("in/9.é.npy").read_bytes()[:-1])
    Path("in/empty.npz").touch()
    Path("in/._hidden.npy").touch()
    Path("in/notes.txt").touch()
    result = CliRunner().invoke(main, ["run", "w.npz", "in", "absent.npy", "-o", "out", "--backend", "simd"])
    assert (result.exit_code, result.stdout) == (1, "40 written, 0 skipped, 5 failed, 1 ignored\n")
    reasons = {"narrow": "4 features", "objects": "pickled", "cut": "truncated", "empty": "empty", "absent": "No such"}
    for name, reason in reasons.items():
        assert any(f"{name}.np" in line and reason in line.split(": ", 2)[2] for line in result.stderr.splitlines()[:5])
    assert_written(inputs)


def test_a_bad_token_fails_its_own_file_alone():
    model = lstmext.LSTM.from_arrays(torch_weights() | {"table": normal(9, 5)}, select="table,.")
    names = [f"{token}.npy" for token in range(1, 10)]
    for token, name in enumerate(names, 1):
        np.save(name, [0, token])
    report = run_files(model, names, "out", jobs=1)
    assert list(report.failed) == [Path("9.npy")] and "token 9" in str(report.failed[Path("9.npy")])
    assert len(report.written) == len(outputs_in("out")) == 8


def test_resume_skips_what_is_finished_and_a_rerun_replaces_it(inputs):
    run_files(MODEL, "in", "out")
    Path("out/3.é.npy").rename("out/.3.é.npy.0123abcd.0.partial")  # as a kill leaves it
    Path("out/4.é.npy").chmod(0o600)
    kept = Path("out/4.é.npy").stat()
    report = run_files(MODEL, "in", "out", resume=True)
    assert (report.written, len(report.skipped)) == ([Path("out/3.é.npy")], 39)
    assert Path("out/4.é.npy").stat().st_ino == kept.st_ino
    run_files(MODEL, "in", "out")
    assert_written(inputs)
    assert Path("out/4.é.npy").stat().st_mode == kept.st_mode


def test_resume_trusts_neither_an_empty_output_nor_one_without_an_input():
    Path("out").mkdir()
    Path("out/1.é.npy").touch()
    Path("out/gone.npy").write_bytes(b"old")
    report = run_files(MODEL, ["in/1.é.npy", "in/1.é.npy", "gone.npy"], "out", resume=True)
    assert (report.written, report.skipped, list(report.failed)) == ([Path("out/1.é.npy")], [], [Path("gone.npy")])


def test_a_job_needs_no_standard_error(monkeypatch):
    monkeypatch.setattr(sys, "stderr", None)
    assert len(run_files(MODEL, "in", "out", progress=True).written) == 40


@pytest.mark.parametrize("jobs", [1, 2])
def test_a_file_that_fails_in_an_unforeseen_way_fails_alone(inputs, jobs):
    with Path("in/odd.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (0, 2**58, 5)})
    assert list(run_files(MODEL, "in", "out", jobs=jobs).failed) == [Path("in/odd.npy")]
    assert_written(inputs)


def buggy(*_, **__):
    raise KeyError("a slip")


def assert_is_our_fault(error):
    assert OUR_FAULT in str(error) and "KeyError: 'a slip'" in str(error)
    assert traceback.extract_tb(error.__cause__.__traceback__)[-1].name == "buggy"


@pytest.mark.parametrize("jobs", [1, 2])
def test_a_bug_in_a_file_that_runs_alone_is_ours_and_the_rest_go_on(monkeypatch, inputs, jobs):
    np.save("in/batch.npy", normal(3, 2, 5))
    monkeypatch.setattr(outputs, "run_and_write", buggy)
    ((path, error),) = run_files(MODEL, "in", "out", jobs=jobs).failed.items()
    assert path == Path("in/batch.npy")
    assert_is_our_fault(error)
    assert_written(inputs)


@pytest.mark.parametrize(("module", "name"), [(tasks, "read_call"), (ragged, "padded")])
def test_a_bug_in_a_shared_batch_is_not_hidden_by_running_its_files_alone(monkeypatch, module, name):
    monkeypatch.setattr(module, name, buggy)
    with pytest.raises(RuntimeError) as raised:
        run_files(MODEL, "in", "out", jobs=1)
    assert_is_our_fault(raised.value)
    assert_is_our_fault(run_files(MODEL, "in", "out", jobs=2).failed[Path("in/9.é.npy")])


def test_a_bug_in_reading_an_archive_is_not_called_damage(monkeypatch):
    np.savez("x.npz", x=normal(3, 5))
    monkeypatch.setattr(npy, "read_values", None)
    with pytest.raises(RuntimeError, match=OUR_FAULT):
        run_files(MODEL, "x.npz", "out")


def test_tasks_that_an_executor_cancels_are_failures():
    class Cancelling(ThreadPoolExecutor):
        def submit(self, *arguments):
            (future := Future()).cancel()
            return future

    assert len(run_files(MODEL, "in", "out", executor=Cancelling()).failed) == 40


def test_many_short_rows_take_little_memory():
    model = lstmext.LSTM.from_arrays(torch_weights(1, 32) | {"fc": normal(1, 32)}, select=".,last,fc", batch_first=True)
    np.save("rows.npy", normal(300_000, 4, 1))
    tracemalloc.start()
    run_files(model, "rows.npy", "out")
    peak, _ = tracemalloc.get_traced_memory()[1], tracemalloc.stop()
    assert peak < 5 * chunks.CHUNK_BYTES
    np.testing.assert_allclose(np.load("out/rows.npy")[-9:], model(np.load("rows.npy")[-9:])[0], atol=1e-6)


def test_what_would_lose_a_file_is_refused_before_any_work():
    np.savez("3.é.npz", x=normal(2, 5))
    Path("models").mkdir()
    MODEL.save("models/5.é.npy")
    for model, sources, folder, message in [
        (MODEL, "in", "w.npz", "need a folder"),
        (MODEL, ["in", "3.é.npz"], "out", r"in.3\.é\.npy and 3\.é\.npz would both be written"),
        (MODEL, "in", "in", "would replace in."),
        (lstmext.load("models/5.é.npy"), "in", "models", "would replace .*models.5"),
    ]:
        with pytest.raises(InputError, match=message):
            run_files(model, sources, folder)
    assert not Path("out").exists() and os.listdir("models") == ["5.é.npy"]


def test_what_would_lose_a_file_through_a_link_is_refused():
    Path("joined").mkdir()
    link("joined/1.é.npy", "2.é.npy")
    link("link", "in")
    for folder, message in [("joined", "would both be written"), ("link", "would replace in.")]:
        with pytest.raises(InputError, match=message):
            run_files(MODEL, "in", folder)


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("in", 2, "need a folder"),
        ("in -o ''", 2, "-o is empty"),
        ("in -o y.npy", 2, "need a folder"),
        ("in -o out --state s.npz", 2, "--state goes with one input"),
        ("in - -o out", 2, "- goes with one input"),
        (". -o out", 1, "holds no .npy"),
        ("in -o w.npz/out", 1, "Not a directory" if os.name == "posix" else "Path not found"),
        ("in/1.é.npy -o out/", 0, "1 written"),
        ("in -o out --scheduler nonsense://address", 1, "can't reach a Dask scheduler"),
    ],
)
def test_usage(line, status, message):
    result = CliRunner().invoke(main, ["run", "w.npz", *shlex.split(line)], catch_exceptions=False)
    assert result.exit_code == status and message in result.output


@on_posix
def test_a_progress_bar_shows_on_a_terminal_only():
    command = [LSTM_RUN, "w.npz", "in", "-o", "out", "--time-major"]
    assert subprocess.run(command, capture_output=True).stderr == b""
    ours, theirs = os.openpty()
    subprocess.run(command, stderr=theirs, check=True)
    os.set_blocking(ours, False)
    assert b"40/40" in os.read(ours, 1 << 16)
    os.close(ours)
    os.close(theirs)


@pytest.mark.parametrize("line", ["in -o out", "in/39.é.npy -o out/39.é.npy"])
@on_posix
def test_a_full_disk_leaves_the_old_file(line):
    Path("out").mkdir()
    Path("out/39.é.npy").write_bytes(b"old")
    done = subprocess.run(
        [LSTM_RUN, "w.npz", *line.split()],
        capture_output=True,
        text=True,
        preexec_fn=limiting("FSIZE", 1000),
    )
    assert done.returncode == 1 and "out/39.é.npy" in done.stderr and "File too large" in done.stderr
    assert Path("out/39.é.npy").read_bytes() == b"old" and not list(Path("out").glob(".*.partial"))


@pytest.mark.parametrize("stop", ["kill", "interrupt"])
def test_a_stopped_job_leaves_the_old_file(stop):
    np.savez("slow.npz", **torch_weights(hidden=700, projection=700))
    for name in "ab":
        np.lib.format.open_memmap(f"{name}.npy", "w+", np.float32, (10**6, 5))
    Path("out").mkdir()
    Path("out/a.npy").write_bytes(b"old")
    with subprocess.Popen(interruptible("slow.npz", "a.npy", "b.npy", "-o", "out", "--jobs", "2")) as job:
        wait_until(lambda: len(outputs_in("out")) == 3)
        job.kill() if stop == "kill" else Path("stop").touch()
        assert job.wait(60) != 0
    assert Path("out/a.npy").read_bytes() == b"old" and not Path("out/b.npy").exists()
    assert stop == "kill" or outputs_in("out") == ["a.npy"]


@given(chains(forward=True) | networks(forward=True, plain_ends=True), st.booleans(), st.sampled_from([2, 9, 25]))
def test_chunks_give_the_whole_calls_result(monkeypatch, spec, batch_first, room):
    model = model_of(replace(spec, batch_first=batch_first), "simd")
    monkeypatch.setattr(chunks, "steps_in_a_chunk", lambda model: room)
    x, (h, c), lengths = random_call(model, 11, 5, ragged=True)
    model.save("model.npz")
    for given_x, state, ends in [
        (x.swapaxes(0, 1) if batch_first else x, (h, c), lengths),
        (x[:, 0], (h[:, 0], c[:, 0]), lengths[0]),
    ]:
        np.save("x.npy", np.ascontiguousarray(given_x))
        np.save("lengths.npy", ends)
        np.savez("state.npz", h0=state[0], c0=state[1])
        line = "run model.npz x.npy -o r.npz --state state.npz --lengths lengths.npy --backend simd"
        assert CliRunner().invoke(main, line.split(), catch_exceptions=False).exit_code == 0
        y, final = model(given_x, state, lengths=ends)
        for name, want in zip("yhc", (y, *final), strict=True):
            np.testing.assert_array_equal(np.load("r.npz")[name], want, strict=True)


@given(networks() | networks(plain_ends=True))
def test_a_job_on_any_network_gives_what_each_file_gives_alone(spec):
    model = model_of(spec, "simd")
    calls = [random_call(model, steps, 1, seed=steps)[0] for steps in (9, 12, 15)]
    for number, x in enumerate(calls):
        np.savez(f"{number}.npz", **named("x", x))
    report = run_files(model, ["0.npz", "1.npz", "2.npz"], "out", jobs=1)
    for x, path in zip(calls, report.written, strict=True):
        found = np.load(path) if len(model.outputs) > 1 else {"y": np.load(path)}
        np.testing.assert_equal(dict(found), named("y", model(x)[0]))


@pytest.mark.parametrize("output", ["y.npy", "out/"])
@on_posix
def test_an_input_larger_than_memory(output):
    np.savez("wide.npz", **torch_weights(inputs=4096, hidden=1))
    np.lib.format.open_memmap("x.npy", "w+", np.float32, (1 << 16, 4096))  # a gibibyte, of holes
    subprocess.run(
        [LSTM_RUN, "wide.npz", "x.npy", "-o", output, "--threads", "1"],
        check=True,
        preexec_fn=limiting("AS", 700 << 20),
    )
    y = np.load("y.npy" if output == "y.npy" else "out/x.npy")
    assert y.shape == (1 << 16, 1)
    np.testing.assert_allclose(y[-1], lstmext.load("wide.npz")(np.zeros((200, 4096)))[0][-1], atol=1e-6)


def test_any_executor_will_do_and_a_process_loads_the_model_once(inputs):
    with ThreadPoolExecutor(2) as threads:
        assert len(run_files(MODEL, "in", "out", executor=threads).written) == 40
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), os.chdir, ("/",)) as process:
        assert len(run_files(MODEL, "in", "out", executor=process).written) == 40
        hits, loads = process.submit(eval, "__import__('lstmext').batch.tasks._loaded.cache_info()[:2]").result()
    assert hits > 0 and loads == 1
    assert_written(inputs)


def test_a_worker_process_keeps_the_precision(inputs):
    model = torch_model(precision="int8", hidden=128)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        written = run_files(model, "in", "out", executor=process).written
    assert len(written) == 40
    for path in written:
        assert np.load(path).tobytes() == model(np.load(Path("in", path.name)))[0].tobytes()


def test_a_broken_executor_fails_its_files():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), os._exit, (1,)) as process:
        report = run_files(MODEL, "in", "out", executor=process)
    assert len(report.failed) == 40 and not report.written and not outputs_in("out")


def test_a_dask_cluster_that_loses_a_worker(inputs):
    from distributed import Client, LocalCluster, get_task_stream

    weights = torch_weights(hidden=400)
    np.savez("slow.npz", **weights)
    for number, name in enumerate(inputs):
        np.save(Path("in", name), normal(1500, 5, seed=number))
    options = {"host": "127.0.0.1", "dashboard_address": None, "n_workers": 2, "threads_per_worker": 1}
    with LocalCluster(**options) as cluster, Client(cluster) as client:
        victim = next(iter(client.run(os.getpid).values()))
        command = [
            LSTM_RUN,
            "slow.npz",
            "in",
            "-o",
            "out",
            "--scheduler",
            cluster.scheduler_address,
            "--backend",
            "simd",
        ]
        with get_task_stream(client) as ran, subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as job:
            wait_until(lambda: any(Path("out").glob("[0-9]*.npy")))
            os.kill(victim, 9)
            assert len(list(Path("out").glob("[0-9]*.npy"))) < 40
            assert job.communicate(timeout=120)[0] == "40 written, 0 skipped, 0 failed\n"
        assert len(ran.data) > 1
    assert_written(
        {name: np.load(Path("in", name)) for name in inputs}, lstmext.LSTM.from_arrays(weights, backend="simd")
    )
