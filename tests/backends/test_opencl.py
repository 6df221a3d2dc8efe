"""PyOpenCL's arrays, the choice of a device, and what can go wrong with one."""

import copy
import sys

import numpy as np
import pytest
from click.testing import CliRunner

import lstmext
from lstmext import InputError, ModelError
from lstmext.cli.main import main
from lstmext.formats.common.chain import chain_of
from lstmext.ir import stages
from lstmext.ir.building import Builder
from lstmext.ir.spec import Output
from lstmext.runtime.model import core_of

from builders import (
    assert_close,
    assert_same_bits,
    each,
    mapped,
    model_of,
    normal,
    random_call,
    run_script,
    spec_of,
    steps_of,
    torch_model,
    torch_weights,
)

cl = pytest.importorskip("pyopencl")
cl_array = pytest.importorskip("pyopencl.array")
discovery = pytest.importorskip("lstmext.backends.opencl.discovery")
pytestmark = pytest.mark.usefixtures("opencl")
(LAYER,) = spec_of(torch_model()).layers


def masked_spec(x, embedding=None):
    builder = Builder()
    x = builder.add(x)
    features = builder.add(embedding, x) if embedding else x
    y = builder.add(stages.Recurrent(LAYER.cells, masked="repeat"), features, builder.add(stages.Mask(3), x))
    return builder.spec([x], [Output("y", y)], False)


def spec_that_remembers():
    """Two inputs, two outputs, and every kind of memory."""
    builder = Builder()
    x, start = builder.add(stages.Input("x", "sequence", 6, inner=(2, 3))), builder.add(stages.Input("h", "vector", 7))
    past = builder.add(stages.Convolution(normal(5, 3, 6) / 4, None, stages.Window(3, before=2)), x)
    y = builder.add(
        stages.Recurrent(LAYER.cells, masked="repeat", starts="h"), past, builder.add(stages.Mask(0), x), start
    )
    return builder.spec([x, start], [Output("y", y), Output("mean", builder.add(stages.Total("mean"), y))], False)


@pytest.fixture(scope="module")
def queue():
    """In a context of the caller's own."""
    return cl.CommandQueue(cl.Context([discovery.chosen_device()]))


def fetched(result):
    y, (h, c) = result
    return tuple(part.get() for part in each(y)), (h.get(), c.get())


def test_device_arrays_chain_without_a_copy(queue, monkeypatch):
    first, second = torch_model("opencl"), torch_model("opencl", inputs=7)
    x, state, _ = random_call(first, 6, 3)
    want = second(*first(x, state))
    x, h, c = (cl_array.to_device(queue, array) for array in (x, *state))
    with monkeypatch.context() as patch:
        patch.delattr(cl, "enqueue_copy")
        result = second(*first(x, (h, c)))
    assert result[0].queue == queue
    assert_same_bits(fetched(result), want)


@pytest.mark.parametrize(
    "form",
    [
        lambda x: x[2:, 1:, 1:6],
        lambda x: x[::-1, ::2, :5],
        lambda x: x[:, 1, 2:7],
        lambda x: x.transpose((1, 0, 2))[:, :, :5],
        lambda x: x[:0, :, :5],
    ],
)
def test_views_are_read_where_they_lie(queue, form):
    model, x = torch_model("opencl"), normal(6, 3, 8)
    assert_same_bits(fetched(model(form(cl_array.to_device(queue, x)))), model(form(x)))


@pytest.mark.parametrize("form", [np.float64, np.asfortranarray])
def test_other_device_arrays_are_converted(queue, form):
    model = torch_model("opencl")
    x, (h, c), lengths = random_call(model, 6, 3, ragged=True)
    given = [cl_array.to_device(queue, form(array)) for array in (x, h, c, lengths)]
    assert_same_bits(fetched(model(given[0], given[1:3], lengths=given[3])), model(x, (h, c), lengths=lengths))


def test_the_results_are_of_the_kind_that_x_is(queue):
    model = torch_model("opencl")
    x, state, _ = random_call(model, 6, 3)
    there = [cl_array.to_device(queue, part) for part in state]
    assert_same_bits(model(x, there), model(x, state))
    assert_same_bits(fetched(model(cl_array.to_device(queue, x), state)), model(x, state))
    assert_close(torch_model("simd")(cl_array.to_device(queue, x), there), model(x, state), 1e-6)


@pytest.mark.parametrize(
    "spec",
    [
        chain_of([LAYER]),
        chain_of([stages.Embedding(normal(11, 5)), LAYER, stages.LAST]),
        masked_spec(stages.Input("x", "tokens", 1), stages.Embedding(normal(11, 5))),
        masked_spec(stages.Input("x", "sequence", 5)),
    ],
)
@pytest.mark.parametrize("batch", [1, 3])
def test_calls_and_streams_on_the_device(queue, spec, batch):
    model = model_of(spec, "opencl")
    x, state, _ = random_call(model, 6, batch)
    y, final = model(x, state)
    there, out = cl_array.to_device(queue, x), cl_array.zeros(queue, (2, *y.shape), np.float32)
    assert_same_bits(fetched(model(there, state, out=out[1])), (y, final))
    assert not out[0].get().any()
    assert_same_bits((y, [part.get() for part in model.final_state(there, state)]), (y, final))

    stream, last = model.stream(batch, state), y if y.ndim == 2 else y[5]
    stream.feed(there[:3, 0] if batch == 1 and x.ndim == 3 else there[:3])
    stream.step(there[3])
    stream = copy.copy(stream)
    stream.step(x[4])
    frame = cl_array.zeros(queue, last.shape, np.float32)
    assert stream.step(there[5], out=frame) is frame
    assert_close((frame.get(), stream.state), (last, final), 1e-6)
    stream.reset([0])
    assert not stream.state[0][:, 0].any() and stream.state[0][:, 1:].all()


def test_several_inputs_and_outputs_on_the_device(queue):
    model = model_of(spec_that_remembers(), "opencl")
    (x, start), state, lengths = random_call(model, 6, 3, ragged=True)
    want = model((x, start), state, lengths=lengths)
    out = tuple(cl_array.empty(queue, part.shape, np.float32) for part in want[0])
    inputs = {"x": cl_array.to_device(queue, x.reshape(6, 3, 2, 3)), "h": start}  # one device array decides the kind
    result = model(inputs, state, lengths=lengths, out=out)
    assert result[0][1] is out[1]
    assert_same_bits(fetched(result), want)
    with pytest.raises(InputError, match="must both be"):
        model(inputs, out=(out[0], want[0][1]))


def test_a_stream_keeps_its_mask_and_memory_on_the_device(queue, monkeypatch):
    model = model_of(spec_that_remembers(), "opencl")
    x, state, _ = random_call(model, 7, 3)
    (y, mean), final = model(x, state)
    there, stream = mapped(lambda part, _: cl_array.to_device(queue, part), x, model.inputs), model.stream(3, state)
    stream.feed(steps_of(there, model.inputs, slice(1)))
    with monkeypatch.context() as patch:
        patch.delattr(cl, "enqueue_copy")
        stream.feed(steps_of(there, model.inputs, slice(1, 5)))
        frame = stream.step(steps_of(there, model.inputs, 5))[0]
    np.testing.assert_array_equal(frame.get(), y[5])
    assert_same_bits((stream.step(steps_of(x, model.inputs, 6)), stream.state), ((y[6], mean), final))


def test_out_may_be_x(queue):
    model, x = torch_model("opencl", inputs=7), normal(6, 3, 7)
    there = cl_array.to_device(queue, x)
    assert_same_bits(fetched(model(there, out=there)), model(x))


def test_a_call_waits_for_an_array_that_another_queue_is_writing(queue):
    model, x, gate = torch_model("opencl"), normal(6, 3, 5), cl.UserEvent(queue.context)
    there, other = cl_array.zeros(queue, x.shape, np.float32), cl.CommandQueue(queue.context)
    want = fetched(model(cl_array.to_device(queue, x)))
    there.add_event(cl.enqueue_copy(other, there.data, x, wait_for=[gate, *there.events], is_blocking=False))
    result = model(there)
    gate.set_status(cl.command_execution_status.COMPLETE)
    assert_same_bits(fetched(result), want)


def test_a_deleted_result_is_not_reused_while_another_queue_has_yet_to_read_it(queue):
    model, other, gate = torch_model("opencl", inputs=7), cl.CommandQueue(queue.context), cl.UserEvent(queue.context)
    x, lengths = normal(6, 3, 7), [6, 2, 5]
    want = model(model(x)[0], lengths=lengths)
    y = model(cl_array.to_device(queue, x))[0]
    y.finish()
    cl.enqueue_barrier(other, [gate])
    try:
        result = model(y.with_queue(other), lengths=lengths)  # nor does sending the lengths wait for the gate
        del y
        model(cl_array.to_device(queue, -x))[0].finish()
    finally:
        gate.set_status(cl.command_execution_status.COMPLETE)
    assert_same_bits(fetched(result), want)


def test_a_shape_of_numpy_integers():
    queue, model = cl.CommandQueue(cl.Context([discovery.chosen_device()])), torch_model("opencl")
    for shape in (tuple(np.int32([4, 2, 5])), (3, 2, 5)):
        assert_same_bits(fetched(model(cl_array.zeros(queue, shape, np.float32))), model(np.zeros(shape)))


def test_spare_memory_is_given_back(monkeypatch):
    monkeypatch.setattr("lstmext.backends.opencl.queues.MOST_SPARE_BYTES", 10_000)
    model = torch_model("opencl")
    pool = core_of(model).engine._home.pool
    model(normal(500, 8, 5))
    assert pool.managed_bytes - pool.active_bytes <= 10_000


def test_a_device_that_will_not_open(monkeypatch):
    monkeypatch.setattr(discovery, "own_queue", lambda device: cl.Context([]))
    with pytest.raises(ModelError, match="OpenCL failed on"):
        torch_model("opencl")


def test_bad_device_arrays(queue):
    model, x = torch_model("opencl"), cl_array.zeros(queue, (6, 3, 10), np.float32)
    unordered = cl.CommandQueue(queue.context, properties=cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE)
    for arguments, message in [
        ({"x": x}, "has 10 features"),
        ({"x": x[:, :, ::2]}, "must be contiguous"),
        ({"x": x.with_queue(None)}, "no queue"),
        ({"x": x.with_queue(unordered)}, "out-of-order"),
        ({"out": np.zeros((6, 3, 7), np.float32)}, "must both be"),
        ({"x": normal(6, 3, 5), "out": x}, "must both be"),
        ({"out": x[:, :, :7]}, "but is strided float32"),
        ({"state": (x, x)}, r"state h has shape \(6, 3, 10\)"),
    ]:
        with pytest.raises(InputError, match=message):
            model(**{"x": x[:, :, :5]} | arguments)


def test_buffers_are_reused():
    model, x = torch_model("opencl"), normal(50, 4, 5)
    pool, sizes = core_of(model).engine._home.pool, []
    pool.free_held()
    for _ in range(3):
        model(x)
        sizes.append(pool.managed_bytes)
    assert sizes[0] == sizes[2] > x.nbytes


@pytest.mark.parametrize(
    ("fact", "value", "error", "message"),
    [
        ("has_float64", False, ModelError, "has no float64; load the model with dtype='float32'"),
        ("memory", 1000, MemoryError, "the weights would take 2,912 bytes, but .* allows 1,000"),
        ("largest_buffer", 100_000, MemoryError, "one of this call's arrays would take"),
    ],
)
def test_a_device_that_falls_short(monkeypatch, fact, value, error, message):
    monkeypatch.setattr(core_of(torch_model("opencl")).engine._home.device, fact, value)
    with pytest.raises(error, match=message):
        torch_model("opencl", "float64")(normal(1000, 9, 5))


def test_a_gpu_comes_first_unless_pyopencl_ctx_names_another(monkeypatch):
    real = next(iter(discovery.all_devices().items()))

    def fake(kind, shares_memory):
        return type("Device", (), {"type": kind, "host_unified_memory": shares_memory, "name": "fake"})()

    devices = [fake(cl.device_type.CPU, True), fake(cl.device_type.GPU, True), fake(cl.device_type.GPU, False)]
    monkeypatch.setattr(discovery, "all_devices", lambda: dict(enumerate(devices)))
    monkeypatch.delenv("PYOPENCL_CTX", raising=False)
    assert discovery.chosen_device() is devices[2]
    monkeypatch.setenv("PYOPENCL_CTX", real[0])
    assert discovery.chosen_device() == real[1]
    monkeypatch.setenv("PYOPENCL_CTX", "no such platform")
    with pytest.raises(ModelError, match="'no such platform', which names no device"):
        torch_model("opencl")


def test_no_driver_is_an_error_that_validate_does_not_meet(monkeypatch):
    monkeypatch.setattr(cl, "get_platforms", list)
    lstmext.validate(torch_weights(), backend="opencl")
    with pytest.raises(ModelError, match="no OpenCL device was found"):
        torch_model("opencl")
    assert "opencl   no OpenCL device was found" in CliRunner().invoke(main, ["info"]).stdout


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyopencl", None)
    with pytest.raises(ModelError, match="pip install pyopencl"):
        lstmext.validate(torch_weights(), backend="opencl")


def test_info_marks_the_chosen_device():
    (line,) = (line for line in CliRunner().invoke(main, ["info"]).stdout.splitlines() if line.endswith("(chosen)"))
    assert discovery.chosen_device().name.strip() in line


def test_a_forked_child_is_refused_rather_than_left_to_hang():
    script = """
import pickle, signal
model = torch_model("opencl")
model(normal(3, 5))
if os.fork() == 0:
    signal.alarm(20)
    copy = pickle.loads(pickle.dumps(model))
    for use in (lambda: model(normal(3, 5)), lambda: copy(normal(3, 5))):
        try:
            use()
        except lstmext.ModelError as error:
            print("spawn" in str(error), flush=True)
    os._exit(0)
os.wait()
"""
    assert run_script(script) == b"True\nTrue\n"


@pytest.mark.parametrize("hidden", [7, 300])
def test_ctrl_c_stops_an_endless_call(hidden):
    script = f"""
import signal
model, short = torch_model("opencl", hidden={hidden}), normal(9, 2, 5)
want = model(short)
signal.signal(signal.SIGALRM, signal.default_int_handler)
signal.setitimer(signal.ITIMER_REAL, 0.3)
try:
    model.final_state(np.broadcast_to(normal(5), (10**12, 2, 5)))
except KeyboardInterrupt:
    assert_same_bits(model(short), want)
    print("stopped")
"""
    assert run_script(script) == b"stopped\n"
