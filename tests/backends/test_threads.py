"""How many threads are used, and where threads could go wrong."""

import os
import sys

import pytest

from lstmext import system
from lstmext.backends import cpu
from lstmext.backends.cpu import threads

from builders import on_posix, run_script


@pytest.mark.parametrize(("value", "count"), [("3", 3), ("5,2", 5), ("", None), ("0", None), ("many", None)])
def test_default_count(monkeypatch, value, count):
    monkeypatch.setenv("OMP_NUM_THREADS", value)
    assert threads.default_count() == (count or threads.available_cores())


def test_a_build_without_openmp_counts_the_real_cores(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(threads, "has_openmp", lambda: False)
    monkeypatch.setattr(threads, "core_count", lambda: 1)
    monkeypatch.setattr(system, "core_quotas", lambda *_: [])
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 2, 5}, raising=False)
    assert threads.default_count() == 3


@pytest.mark.parametrize(
    ("memberships", "files", "quotas"),
    [
        ("0::/", {"cpu.max": "max 100000\n"}, []),
        ("0::/pod/job", {"pod/cpu.max": "150000 100000\n", "pod/job/cpu.max": "max 100000\n"}, [2]),
        ("2:memory:/\n1:cpu,cpuacct:/job", {"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000"}, [1]),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, []),
    ],
)
def test_cgroup_quotas(tmp_path, memberships, files, quotas):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert system.cgroup_quotas(memberships, tmp_path) == quotas


@pytest.mark.skipif(sys.platform != "linux" or not cpu.has_openmp(), reason="counts OpenMP's threads in /proc")
@pytest.mark.parametrize(
    ("backend", "steps", "blas_threads", "started"),
    [("simd", 40, "1", 2), ("simd", 0, "1", 0), ("blas", 40, "1", 2), ("blas", 40, "2", 0)],
)
def test_threads_start_only_for_large_work_and_never_around_a_threaded_blas(backend, steps, blas_threads, started):
    if blas_threads != "1" and threads.available_cores() == 1:
        pytest.skip("BLAS starts no threads on one core")
    script = f"""
model = torch_model("{backend}", hidden=64)
call = random_call(model, {steps}, 50, ragged=True)
before = len(os.listdir("/proc/self/task"))
assert_matches_reference(model, *call)
print(len(os.listdir("/proc/self/task")) - before)
"""
    assert int(run_script(script, OPENBLAS_NUM_THREADS=blas_threads)) == started


@on_posix
def test_a_forked_child_runs_after_the_parent_used_threads():
    script = """
import signal
insist_on_threads()
model, x = torch_model("simd", hidden=64), normal(40, 50, 5)
want = model.submit(x).result()
model(x)
if os.fork() == 0:
    signal.alarm(20)
    assert_same_bits(model(x), want)
    assert_same_bits(model.submit(x).result(), want)
    os._exit(0)
print(os.wait()[1])
"""
    assert int(run_script(script)) == 0


@on_posix
def test_a_child_that_first_uses_us_after_torch_used_threads_in_its_parent():
    pytest.importorskip("torch", reason="needs PyTorch's threads; make frameworks installs it")
    script = """
import os, signal, torch
torch.ones(10**7).exp()
if os.fork() == 0:
    signal.alarm(20)
    from builders import *
    assert_matches_reference(torch_model("simd", hidden=64), normal(40, 50, 5))
    os._exit(0)
print(os.wait()[1])
"""
    assert int(run_script(script, preamble="")) == 0


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_sixteen_callers_share_one_budget():
    """A caller keeps the helpers that it once started, so this counts the most that each call was granted."""
    script = """
import threading
model, x, barrier = torch_model("simd", hidden=64), normal(3000, 48, 5), threading.Barrier(17)
def call():
    barrier.wait()
    model.final_state(x)
    barrier.wait()
    barrier.wait()
for _ in range(16):
    threading.Thread(target=call).start()
before = len(os.listdir("/proc/self/task"))
barrier.wait()
barrier.wait()
print(len(os.listdir("/proc/self/task")) - before)
barrier.wait()
"""
    assert int(run_script(script)) <= 4  # it would be 32 with a team for each
