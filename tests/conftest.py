import gc
import os
import signal

import pytest
from hypothesis import HealthCheck, settings

from lstmext.backends import cpu
from lstmext.backends.cpu import engine, threads

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background shell ignores it, and children inherit that

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=int(os.environ.get("LSTMEXT_TEST_EXAMPLES", "60")),
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture(params=cpu.families())
def family(request, monkeypatch):
    """Each kernel family that this CPU runs."""
    monkeypatch.setenv("LSTMEXT_ISA", request.param)
    return request.param


@pytest.fixture(scope="session")
def opencl():
    discovery = pytest.importorskip("lstmext.backends.opencl.discovery", reason="needs PyOpenCL")
    if not discovery.all_devices():
        pytest.skip("needs an OpenCL driver, such as Debian's pocl-opencl-icd")


@pytest.fixture(params=["simd", "blas", "opencl"])
def backend(request):
    if request.param == "opencl":
        request.getfixturevalue("opencl")
    return request.param


def pytest_collection_modifyitems(items):
    """OpenCL uses no kernel family, so one will do."""

    def repeats(item):
        params = item.callspec.params if hasattr(item, "callspec") else {}
        return params.get("backend") == "opencl" and params.get("family", "generic") != "generic"

    items[:] = [item for item in items if not repeats(item)]


def pytest_collection_finish():
    """Collections would walk all that the frameworks imported, and often."""
    gc.freeze()
    gc.set_threshold(100_000)


@pytest.fixture
def many_threads():
    """Lets a call have up to eight threads, however few cores there are."""
    engine.set_threads(1, 8, polite=False)
    yield
    engine.set_threads(threads.default_count(), threads.budget())
