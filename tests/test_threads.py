"""How many threads are used, and where threads could go wrong."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from lstmext import cpu
from lstmext.cpu import threads


@pytest.mark.parametrize(("value", "count"), [("3", 3), ("5,2", 5), ("", None), ("0", None), ("many", None)])
def test_default_count(monkeypatch, value, count):
    monkeypatch.setenv("OMP_NUM_THREADS", value)
    assert threads.default_count() == (count or threads.available_cores())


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
    assert threads.cgroup_quotas(memberships, tmp_path) == quotas


def run_script(script, **environment):
    tests = str(Path(__file__).parent)
    command = [sys.executable, "-c", "import os\nfrom builders import *\n" + script]
    environment = os.environ | {"OMP_NUM_THREADS": "3", "PYTHONPATH": tests} | environment
    return subprocess.run(command, env=environment, cwd=tests, stdout=subprocess.PIPE, check=True, timeout=60).stdout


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


def test_a_forked_child_runs_after_the_parent_used_threads():
    script = """
import signal
model, x = torch_model("simd", hidden=64), normal(40, 50, 5)
want = model(x)
if os.fork() == 0:
    signal.alarm(20)
    assert_same_bits(model(x), want)
    os._exit(0)
print(os.wait()[1])
"""
    assert int(run_script(script)) == 0
