"""The arguments of a call: ordinary arrays work, and bad ones are named."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import lstmext
from lstmext import InputError
from lstmext.runtime.model import core_of

from builders import assert_same_bits, normal, on_the_cpu, random_call, torch_model


@pytest.fixture
def model(backend):
    return torch_model(backend, layers=2, bidirectional=True, projection=3)


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def unaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


FORMS = {
    "float64": lambda a: a.astype(np.float64),
    "float16": lambda a: a.astype(np.float16),
    "integer": lambda a: a.astype(np.int16),
    "big-endian": lambda a: a.astype(">f4"),
    "fortran": np.asfortranarray,
    "every other feature": lambda a: np.repeat(a, 2, axis=-1)[..., ::2],
    "every other row": lambda a: np.repeat(a, 2, axis=1)[:, ::2],
    "negative strides": lambda a: a[::-1, ::-1].copy()[::-1, ::-1],
    "read-only": read_only,
    "unaligned": unaligned,
    "lists": lambda a: a.tolist(),
}


@pytest.mark.parametrize("form", FORMS)
def test_any_form_of_array_gives_the_same_result(model, form):
    x, h, c = (np.round(normal(*shape) * 2) + 0 for shape in ((6, 3, 5), (4, 3, 3), (4, 3, 7)))
    convert = FORMS[form]
    assert_same_bits(model(convert(x), [convert(h), convert(c)]), model(x, (h, c)))


def test_memory_mapped_and_broadcast_input(model, tmp_path):
    x = np.broadcast_to(normal(1, 1, 5), (6, 3, 5))
    np.save(tmp_path / "x.npy", x)
    assert_same_bits(model(np.load(tmp_path / "x.npy", mmap_mode="r")), model(x))


def test_a_single_feature_is_read_where_it_lies(backend):
    model, x = torch_model(backend, inputs=1, hidden=1), normal(6, 3)[..., None]
    assert np.shares_memory(core_of(model).signature.convert_input(0, x), x)
    assert_same_bits(model(x, out=np.empty((6, 3), np.float32)[..., None]), model(x.copy()))


def test_inputs_are_not_written(model):
    x, state, lengths = random_call(model, 6, 3, ragged=True)
    before = [array.tobytes() for array in (x, *state, lengths)]
    model(x, state, lengths=lengths)
    assert [array.tobytes() for array in (x, *state, lengths)] == before


@pytest.mark.parametrize("batch_first", [False, True])
def test_one_sequence_drops_the_batch_axis(model, batch_first):
    x, (h0, c0), _ = random_call(model, 6, 1)
    y, (h, c) = model(x, (h0, c0), lengths=[4])
    single = model(x[:, 0], (h0[:, 0], c0[:, 0]), lengths=4, batch_first=batch_first)
    assert_same_bits(single, (y[:, 0], (h[:, 0], c[:, 0])))


def test_no_steps_keeps_the_state(model):
    x, state, _ = random_call(model, 0, 3)
    assert_same_bits(model(x, state), (np.empty((0, 3, 6), np.float32), state))


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("shape", [(6, 3, 5), (6, 5), (0, 3, 5), (6, 0, 5), (0, 0, 5), (0, 5)])
def test_output_shapes_are_the_results_shapes(model, shape, batch_first):
    y, (h, c) = model(np.zeros(shape), batch_first=batch_first)
    assert model.output_shapes(shape, batch_first=batch_first) == (y.shape, h.shape, c.shape)


def test_empty_batch_takes_empty_lengths(model):
    assert model(np.zeros((6, 0, 5)), lengths=[])[0].shape == (6, 0, 6)


def test_final_state_is_the_calls(model):
    x, state, lengths = random_call(model, 6, 3, ragged=True)
    y, final = model(x, state, lengths=lengths)
    assert_same_bits((y, model.final_state(x, state, lengths=lengths)), (y, final))


@pytest.mark.parametrize("form", ["fortran", "every other feature", "every other row", "negative strides"])
def test_out_in_any_strides(model, form):
    x, out = normal(6, 3, 5), FORMS[form](np.full((6, 3, 6), np.nan, np.float32))
    assert model(x, out=out)[0] is out
    np.testing.assert_array_equal(out, model(x)[0])


def test_out_may_be_x(backend):
    model, x = torch_model(backend, inputs=6, hidden=3, bidirectional=True), normal(700, 2, 6)
    want = model(x)
    assert_same_bits(model(x, out=x), want)


X = np.zeros((6, 3, 5), np.float32)
H, C = np.zeros((4, 3, 3)), np.zeros((4, 3, 7))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": np.zeros((6, 3, 4))}, r"has 4 features, but this model takes 5; pass \(time, batch, 5\)"),
        ({"x": np.zeros(5), "batch_first": True}, r"shape \(5,\); pass \(batch, time, 5\)"),
        ({"x": np.zeros((1, 6, 3, 5))}, r"x has shape \(1, 6, 3, 5\)"),
        ({"x": 1.0}, r"x has shape \(\)"),
        ({"x": None}, "x must be an array of real numbers, but is NoneType"),
        ({"x": "input.npy"}, "x must be an array of real numbers, but is str"),
        ({"x": X.astype(complex)}, "complex128"),
        ({"x": [[1, 2], [3]]}, "x can't be read as an array"),
        ({"x": np.ma.masked_equal(X, 0)}, "x has masked entries"),
        ({"state": H}, r"state must be a pair \(h, c\), not ndarray"),
        ({"state": (H, C, C)}, "not 3 items"),
        ({"state": (C, C)}, r"state h has shape \(4, 3, 7\), but this call needs \(4, 3, 3\)"),
        ({"state": (H, C[:, :2])}, r"state c has shape \(4, 2, 7\)"),
        ({"state": (H, None)}, "state c must be an array"),
        ({"lengths": [1, 2]}, r"lengths has shape \(2,\).*\(3,\)"),
        ({"lengths": [1, 7, 2]}, r"lengths\[1\] is 7, but must lie in 0..6"),
        ({"lengths": [1, 2, -1]}, r"lengths\[2\] is -1"),
        ({"lengths": [1, 2.5, 1]}, "lengths must hold integers, but has 2.5"),
        ({"lengths": np.array([1, 2**63 + 1, 1], np.uint64)}, "lengths must hold integers"),
        ({"lengths": [True] * 3}, "not booleans"),
        ({"out": np.zeros((6, 3, 6))}, r"writable float32 array of shape \(6, 3, 6\), but is float64"),
        ({"out": X}, r"but is float32 of shape \(6, 3, 5\)"),
        ({"out": read_only(np.zeros((6, 3, 6), np.float32))}, "read-only"),
        ({"out": []}, "but is list"),
        ({"threads": 0}, "threads must be a whole number of at least 1, not 0"),
        ({"threads": 1.5}, "not 1.5"),
        ({"batch_first": "no"}, "batch_first must be True, False or None"),
        ({"workspace": bytearray(9)}, "workspace must be an lstmext.Workspace"),
    ],
)
def test_bad_argument(model, arguments, message):
    with pytest.raises(InputError, match=message):
        model(**{"x": X} | arguments)


@pytest.mark.parametrize("shape", [(6, 3, 4), (5,), (-1, 3, 5), (1.5, 5), 5])
def test_bad_shape_for_output_shapes(model, shape):
    with pytest.raises(InputError, match="x"):
        model.output_shapes(shape)


def test_attributes_are_read_only(model, backend):
    facts = {"input_size": 5, "output_size": 6, "batch_first": False, "dtype": np.float32, "backend": backend}
    for name, value in facts.items():
        assert getattr(model, name) == value
        with pytest.raises(AttributeError):
            setattr(model, name, value)


@pytest.mark.parametrize("clone", [lambda model: pickle.loads(pickle.dumps(model)), copy.deepcopy])
def test_pickling(model, clone):
    x = normal(6, 3, 5)
    assert repr(clone(model)) == repr(model)
    assert_same_bits(clone(model)(x), model(x))


def test_many_threads_share_one_model(backend):
    model = torch_model(backend, hidden=64, layers=2)
    inputs = [normal(50, 1 + seed % 9, 5, seed=seed) for seed in range(64)]
    with ThreadPoolExecutor(16) as pool:
        for got, x in zip(pool.map(model, inputs), inputs, strict=True):
            assert_same_bits(got, model(x))


@pytest.mark.parametrize("threads", [1, 2])
@on_the_cpu
def test_workspace_grows_to_fit_but_not_with_time(many_threads, backend, threads):
    model, workspace = torch_model(backend, layers=2), lstmext.Workspace()
    sizes = [workspace.nbytes]
    for steps in (1, 20_000, 100_000, 1):  # both long calls get all of their threads, and each thread has scratch
        x = normal(steps, 2, 5)
        assert_same_bits(model(x, workspace=workspace, threads=threads), model(x, threads=threads))
        sizes.append(workspace.nbytes)
    assert 0 == sizes[0] < sizes[1] < sizes[2] == sizes[3] == sizes[4]
