"""The thread code under ThreadSanitizer, with two callers at once.

Needs Debian's clang, libclang-rt-dev and libomp-dev, whose Archer tells the sanitizer where OpenMP synchronises.
"""

import pytest

from lstmext.backends.cpu import engine

from builders import torch_model, wait_until
from engine_builds import build, check, encoded

pytestmark = pytest.mark.builds
COMPILER = "clang -O1 -g -DLSTMEXT_COMPACT -fopenmp -fsanitize=thread"
KERNELS = ("generic", "generic")  # the sanitizer does not see accesses of more than 16 bytes


@pytest.fixture(scope="module")
def cases():
    shapes = [
        ({"hidden": 24, "layers": 2}, 20, 30),
        ({"hidden": 60, "bidirectional": True}, 40, 2),
        ({"hidden": 40, "layers": 4}, 100, 1),
        ({"hidden": 200, "projection": 150}, 12, 1),
        ({"hidden": 150}, 20, 25),
    ]
    precisions = (None, "int8")
    found = [(torch_model(precision=one, **sizes), *call) for one in precisions for sizes, *call in shapes]
    return [encoded(found, threads) for threads in (2, 3)]


@pytest.fixture
def built_with(tmp_path, cases, monkeypatch):
    """A function of the compiler, which gives one that runs the cases and returns how they were shared."""
    monkeypatch.setenv("TSAN_OPTIONS", "halt_on_error=1 ignore_noninstrumented_modules=1")

    def built(compiler):
        command = [build(compiler, [KERNELS], tmp_path), *KERNELS, "2"]
        return lambda: set().union(*(check(command, *one, tmp_path / "results") for one in cases))

    return built


def test_no_split_has_a_race(built_with):
    run = built_with(COMPILER)
    assert {split for split, threads, _ in run() if threads > 1} == set(engine.SPLITS)
    wait_until(lambda: any(assisted for *_, assisted in run()))  # a thread may start too late to help


def test_a_store_that_does_not_release_is_caught(built_with):
    with pytest.raises(AssertionError, match="data race"):
        built_with(f"{COMPILER} -D__ATOMIC_RELEASE=__ATOMIC_RELAXED -Wno-macro-redefined")()
