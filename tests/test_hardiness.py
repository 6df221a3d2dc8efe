"""Interruption, memory, huge offsets, the floating-point mode, and the stated limits."""

import io
import platform
import struct
import sys
import zipfile

import h5py
import numpy as np
import onnx
import pytest

import lstmext
from lstmext import InputError, ModelError, limits

from builders import assert_same_bits, normal, on_posix, on_the_cpu, run_script, torch_model, torch_weights
from peer_models import onnx_lstm_model

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.mark.parametrize(
    ("sizes", "batch"),
    [("hidden=64", 1), ("hidden=64", 40), ("hidden=64, layers=2", 1), ("hidden=600", 1), ("bidirectional=True", 2)],
)
@on_the_cpu
def test_ctrl_c_stops_an_endless_call_and_leaves_the_model_usable(backend, sizes, batch):
    """The calls would take days, so ending at all shows it. benchmarks/costs.py times how soon."""
    script = f"""
model = torch_model("{backend}", {sizes})
endless, short = np.broadcast_to(normal(5), (10**12, {batch}, 5)), normal(9, {batch}, 5)
want = model(short)
interrupt_after(0.1)
try:
    model.final_state(endless)
except KeyboardInterrupt:
    assert_same_bits(model(short), want)
    print("stopped")
"""
    assert run_script(script, OPENBLAS_NUM_THREADS="1") == b"stopped\n"


def test_ctrl_c_is_heard_while_the_calling_thread_assists_another():
    """It has the forward cell, which ends at once. The backward one would take many minutes."""
    script = """
import dataclasses
from lstmext.formats.common.chain import chain_of
from lstmext.ir.stages import Recurrent
insist_on_threads()
small, large = (torch_layer(hidden=hidden).cells[0] for hidden in (1, 500))
model = model_of(chain_of([Recurrent((small, dataclasses.replace(large, backward=True)))], False), "simd")
interrupt_after(1.5)
try:
    model.final_state(np.broadcast_to(normal(5), (10**7, 1, 5)), threads=2)
except KeyboardInterrupt:
    print("stopped")
"""
    assert run_script(script) == b"stopped\n"


def test_an_interrupted_stream_keeps_its_state_and_is_free():
    script = """
stream = time_major(torch_weights(), select=".,last").stream()
stream.step(normal(5))
before = stream.state
interrupt_after(0.1)
try:
    stream.feed(np.broadcast_to(normal(5), (10**12, 5)))
except KeyboardInterrupt:
    print(np.array_equal(stream.state, before))
"""
    assert run_script(script) == b"True\n"


def test_an_interrupted_feed_gives_its_rows_their_state_back():
    """The first blocks of rows have finished by then."""
    script = """
stream = time_major(torch_weights(layers=2), select=".,mean", batch_first=False).stream(50_000, threads=1)
stream.step(normal(50_000, 5))
before = stream.take(range(50_000))
interrupt_after(0.1)
try:
    stream.feed(np.broadcast_to(normal(5), (5000, 40_000, 5)), rows=-1 - np.arange(40_000))
except KeyboardInterrupt:
    print(np.array_equal(stream.step(normal(50_000, 5)), before.step(normal(50_000, 5))))
"""
    assert run_script(script) == b"True\n"


@on_the_cpu
def test_ctrl_c_stops_a_very_large_step_which_has_not_advanced(backend):
    """The last row of `out` shows that the step was cut short."""
    script = f"""
weights = torch_weights(inputs=16384, hidden=128)
stream = time_major(weights, backend="{backend}").stream(50_000, threads=1)
out = np.full((50_000, 128), np.nan, np.float32)
x = np.broadcast_to(normal(16384), (50_000, 16384))
interrupt_after(0.2)
try:
    stream.step(x, out=out)
except KeyboardInterrupt:
    print(np.any(stream.state), np.isnan(out[-1]).all())
"""
    assert run_script(script, OPENBLAS_NUM_THREADS="1") == b"False True\n"


def test_a_failed_allocation_is_a_memory_error():
    model, workspace = torch_model(layers=2, bidirectional=True), lstmext.Workspace()
    for steps in (10**14, 10**17):  # the second overflows a size
        with pytest.raises(MemoryError, match="scratch memory"):
            model.final_state(np.broadcast_to(normal(5), (steps, 4, 5)), workspace=workspace)
    assert_same_bits(model(normal(3, 5), workspace=workspace), model(normal(3, 5)))


@linux_only
@pytest.mark.parametrize(("call", "most"), [("model(x)", 1.2 * 200_000 * 128 * 4), ("model.final_state(x)", 16 << 20)])
@on_the_cpu
def test_memory_stays_flat_on_a_long_sequence(backend, call, most):
    script = f"""
def kibibytes(field):
    return int(Path("/proc/self/status").read_text().split(field + ":")[1].split()[0])
model, x = torch_model("{backend}", inputs=128, hidden=128, layers=2), np.ones((200_000, 1, 128), np.float32)
before = kibibytes("VmRSS")
{call}
print(1024 * (kibibytes("VmHWM") - before))
"""
    assert int(run_script(script, OPENBLAS_NUM_THREADS="1")) < most


@on_posix
def test_offsets_past_32_bits(tmp_path, backend):
    holes = np.memmap(tmp_path / "holes", np.float32, "w+", shape=(2, 2, (1 << 31) + 64))
    model, x, out = torch_model(backend), holes[..., :5], holes[..., 8:15]
    x[...] = normal(2, 2, 5)
    far = np.memmap(tmp_path / "more holes", np.float32, "w+", shape=holes.shape)[..., :7]
    for target in (far, out):
        assert_same_bits(model(np.asarray(x), out=target), model(normal(2, 2, 5)))


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="uses x86's constant for rounding upwards")
@on_the_cpu
def test_the_callers_floating_point_mode_is_neither_used_nor_changed(backend):
    script = f"""
import ctypes, ctypes.util
libm, tiny = ctypes.CDLL(ctypes.util.find_library("m") or "ucrtbase"), np.float32(1e-37)
model, x = torch_model("{backend}", hidden=64), normal(40, 50, 5)
want = model(x)
libm.fesetround(0x800 if os.name == "posix" else 0x200)
assert_same_bits(model(x), want)
print(np.float32(1) + tiny > 1, tiny / np.float32(100) > 0)
"""
    assert run_script(script, OPENBLAS_NUM_THREADS="1") == b"True True\n"


@on_posix
def test_blas_threads_started_in_our_call_do_not_keep_our_mode():
    script = """
from scipy.linalg.blas import sgemm
model = torch_model("blas", inputs=256, hidden=256)
if os.fork() == 0:  # which stops BLAS's threads until its next call
    os._exit(0)
model(normal(4, 256, 256))
print(sgemm(1, np.full((256, 256), 1e-22, np.float32), np.full((256, 256), 1e-20, np.float32)).all())
"""
    assert run_script(script, OPENBLAS_NUM_THREADS="2") == b"True\n"


def lying_header(shape):
    file = io.BytesIO()
    np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
    return file.getvalue() + bytes(64)


@pytest.mark.parametrize("name", ["model.npz", "model.keras", "model.pt"])
def test_an_archive_is_refused_by_the_size_that_it_declares(tmp_path, name):
    if name == "model.pt":
        pytest.importorskip("torch", reason="reading .pt needs PyTorch; make frameworks installs it")
    with zipfile.ZipFile(tmp_path / name, "w") as archive:
        for member in "ab":
            archive.writestr(member, b"")
    data = bytearray((tmp_path / name).read_bytes())
    for entry in (data.index(b"PK\x01\x02"), data.rindex(b"PK\x01\x02")):
        struct.pack_into("<I", data, entry + 24, 3 << 30)
    (tmp_path / name).write_bytes(data)
    with pytest.raises(ModelError, match="unpacked size in bytes is 6,442,450,944, past the limit"):
        lstmext.load(tmp_path / name)


def test_an_array_is_refused_by_the_shape_that_it_declares(tmp_path):
    with zipfile.ZipFile(tmp_path / "model.npz", "w") as archive:
        archive.writestr("weight_ih_l0.npy", lying_header((10**7, 10**7)))
    with pytest.raises(ModelError, match=r"declares \(10000000, 10000000\)"):
        lstmext.load(tmp_path / "model.npz")
    (tmp_path / "x.npy").write_bytes(lying_header((10**14, 5)))
    (error,) = lstmext.run_files(torch_model(), tmp_path / "x.npy", tmp_path / "out").failed.values()
    assert isinstance(error, InputError) and "declares" in str(error)


def test_other_formats_are_refused_by_what_they_declare(tmp_path):
    with h5py.File(tmp_path / "model.h5", "w") as file:
        file.create_dataset("layers/lstm/cell/vars/0", (10**6, 10**6), "f4", chunks=True)
    model = onnx.load_from_string(onnx_lstm_model({"X": normal(1, 1, 1)}, {"W": normal(1, 4, 1), "R": normal(1, 4, 1)}))
    model.graph.initializer[0].dims[2] = 10**12
    onnx.save(model, tmp_path / "model.onnx")
    with (tmp_path / "model.tflite").open("wb") as file:
        file.seek(limits.MOST_BYTES)
        file.write(b"0")
    for name in ("model.h5", "model.onnx", "model.tflite"):
        with pytest.raises(ModelError, match="past the limit of 4,294,967,296"):
            lstmext.load(tmp_path / name)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (lambda: torch_weights(1, 1, limits.MOST_STAGES + 1), "number of stages is 4,097"),
        (lambda: torch_weights(1, limits.MOST_UNITS + 1, projection=1), "number of units is 65,537"),
        (lambda: torch_weights(limits.MOST_FEATURES + 1, 1), "width is 4,194,305"),
        (lambda: dict.fromkeys(map(str, range(limits.MOST_ENTRIES + 1))), "number of tensors is 20,001"),
        (lambda: {"weight_hh_l0": np.broadcast_to(np.float32(0), (4 * 10**6, 10**6))}, "size of weight_hh_l0"),
    ],
)
def test_sizes_past_the_limits(weights, message):
    with pytest.raises(ModelError, match=f"{message}.*past the limit"):
        lstmext.validate(weights())


@on_posix
def test_a_child_loads_a_model_though_a_thread_was_loading_one_at_the_fork():
    script = """
import signal, threading
from lstmext.batch import tasks
from lstmext.ir import spec

inside, go_on, original = threading.Event(), threading.Event(), spec.value_of

def waiting(*arguments):
    with tasks._loading:
        inside.set()
        go_on.wait()
    return original(*arguments)

spec.value_of = waiting
threading.Thread(target=torch_model).start()
inside.wait()
if not os.fork():
    signal.alarm(20)
    spec.value_of = original
    with tasks._loading:
        print(torch_model().output_size, flush=True)
    os._exit(0)
go_on.set()
os.wait()
"""
    assert run_script(script).strip() == b"7"
