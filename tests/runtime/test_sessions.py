"""ONNX Runtime's interface, with ONNX Runtime as the oracle."""

import io
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as theirs
import pytest
from check_sessions import compare
from onnx_graphs import LSTM, graph, voice_detector

from lstmext import InputError, ModelError, onnxruntime
from lstmext.onnxruntime import planning

from builders import normal, run_script

CASES = sorted(path.parent for path in (Path(__file__).parents[1] / "data" / "cases").glob("*/model.onnx"))
STATE = "float[T,B,4] x, float[1,B,4] h0, float[1,B,4] c0"
WITH_STATE = 'full, h, c = LSTM<hidden_size=4>(x, W, R, "", "", h0, c0) s = Squeeze(full, one)'


def file_of(body, inputs="float[T,B,4] x", **others):
    """The keywords are further outputs, with their types."""
    model = graph(body, inputs)
    model.graph.output.extend(
        onnx.helper.make_tensor_value_info(name, getattr(onnx.TensorProto, kind), None) for name, kind in others.items()
    )
    return model.SerializeToString()


def assert_agrees(file, *feeds):
    session, oracle = onnxruntime.InferenceSession(file), theirs.InferenceSession(file)
    for feed in feeds:
        kept = {name: np.copy(x) for name, x in feed.items()}
        for y, wanted in zip(session.run(None, feed), oracle.run(None, feed), strict=True):
            np.testing.assert_allclose(y, wanted, atol=2e-5, strict=True)
            assert y.flags.c_contiguous and y.flags.writeable
            assert not any(np.shares_memory(y, x) for x in feed.values())
        np.testing.assert_equal(feed, kept)
    return session


def stateful_feeds(steps, rows):
    return {"x": normal(steps, rows, 4), "h0": normal(1, rows, 4, seed=2), "c0": normal(1, rows, 4, seed=3)}


def silero_feeds(rows=1, rate=16000, seed=1):
    x = normal(rows, 576 if rate == 16000 else 288, seed=seed)
    return {"input": x, "state": normal(2, rows, 128, seed=seed + 1), "sr": np.array(rate)}


@pytest.mark.filterwarnings("ignore:.*(transposed|only states|dequantised)")
def test_the_saved_cases():
    assert sum(filter(None, (compare(case / "model.onnx", {"oracle": "", "atol": 2e-5}) for case in CASES))) > 5


@pytest.mark.parametrize(
    "end",
    [
        "y = Identity(full)",
        "y = Transpose<perm=[2,1,0]>(s)",
        "y = Squeeze(full)",
        "y = Concat<axis=0>(h, c)",
        "y = Flatten<axis=2>(s)",
        "y = ReduceMean<axes=[0]>(s)",
        "y = Add(h, h0)",
        "y = Identity(c0)",
        "y = Identity(b)",
        "n = Shape(h) p = Expand(b, n) y = MatMul(p, M)",
        "n = Shape(h) p = Expand(b, n) q = MatMul(p, M) t = ReduceSum(q, one) y = Add(s, t)",
        "shape = Shape(s) y = Cast<to=1>(shape)",
        "n = Shape<end=1>(s) half = Div(n, two) y = Slice(s, zero, half)",
        "y = Flatten<axis=0>(h)",
    ],
)
def test_outputs_have_the_files_own_shapes_at_every_size(end):
    body = f"{WITH_STATE} two = Add(one, one) {end}"
    sizes = [(5, 3), (2, 1), (8, 4), (5, 3)] + [(1, 1), (1, 2)] * ("half" not in end)
    sizes = [(steps, 1) for steps, _ in sizes] if "axis=0>(h)" in end else sizes
    assert_agrees(file_of(body, STATE, h="FLOAT", c="FLOAT"), *(stateful_feeds(*size) for size in sizes))


def test_one_reading_serves_every_length_and_batch_size():
    sizes = [(steps, rows) for steps in (2, 3, 30) for rows in (2, 7)]
    session = assert_agrees(file_of(f"{WITH_STATE} y = Tanh(s)", STATE), *(stateful_feeds(*size) for size in sizes))
    assert len(session._planner._plans) == 1


def test_readings_for_single_shapes_are_not_kept_without_end(monkeypatch):
    monkeypatch.setattr(planning, "MOST_PLANS", 3)
    file = file_of(f"{LSTM} shape = Shape(s) y = Cast<to=1>(shape)", h="FLOAT")
    session = assert_agrees(file, *({"x": normal(steps, 2, 4)} for steps in (2, 3, 4, 5, 6, 2)))
    assert len(session._planner._plans) == 3 and len(session._planner.bindings) <= 3


def test_lengths_with_a_state_and_an_empty_row():
    body = 'y, h, c = LSTM<hidden_size=4>(x, W, R, "", n, h0, c0)'
    file = file_of(body, f"{STATE}, int32[B] n", h="FLOAT", c="FLOAT", n="INT32")
    assert_agrees(file, *(stateful_feeds(5, len(n)) | {"n": np.int32(n)} for n in ([2, 0, 5], [3], [5, 5])))


def test_a_packed_state_and_a_rate():
    feeds = [silero_feeds(rows, rate) for rows in (1, 3, 2) for rate in (16000, 8000)]
    assert_agrees(voice_detector().SerializeToString(), *feeds)


def test_a_real_scalar_is_data_and_serves_every_row():
    file = file_of(f"{LSTM} y = Div(s, warmth)", "float[T,B,4] x, float warmth")
    feeds = ({"x": normal(5, 3, 4), "warmth": np.array(value, np.float32)} for value in (0.5, 2, 3))
    assert len(assert_agrees(file, *feeds)._planner._plans) == 1


@pytest.mark.parametrize(
    ("body", "kind", "values"),
    [("y = Gather(s, k)", "int64", [0, 3, -1]), ("size = Abs(s) y = Pow(size, k)", "float", [2, 0.5])],
)
def test_a_scalar_that_must_be_a_constant(body, kind, values):
    feeds = ({"x": normal(5, 3, 4), "k": np.array(value, kind.replace("float", "float32"))} for value in values)
    assert_agrees(file_of(f"{LSTM} {body}", f"float[T,B,4] x, {kind} k"), *feeds)


def test_tokens_in_and_classes_out():
    body = f"x = Gather(M, words) {LSTM} y = Softmax(s) best = ArgMax<axis=2, keepdims=0>(s) is = Greater(s, b)"
    assert_agrees(
        file_of(body, "int64[T,B] words", best="INT64", **{"is": "BOOL"}), {"words": np.arange(12).reshape(6, 2) % 4}
    )


@pytest.mark.parametrize("sizes", ["T,B", "1,B", "1,1"])
def test_one_token_and_a_state(sizes):
    rows = sizes[-1]
    inputs = f"int64[{sizes}] words, float[1,{rows},4] h0, float[1,{rows},4] c0"
    file = file_of(f"x = Gather(M, words) {WITH_STATE} y = MatMul(s, M)", inputs, h="FLOAT", c="FLOAT")
    for count in (1, 3) if rows == "B" else (1,):
        feeds = stateful_feeds(1, count) | {"words": np.arange(count)[None] + 1}
        del feeds["x"]
        assert_agrees(file, feeds)


def test_a_cache_that_is_joined_to_x_in_time():
    body = 'x = Concat<axis=0>(cache, new) full, h = LSTM<hidden_size=4>(x, W, R, "", "", h0) y = Squeeze(full, one)'
    file = file_of(body, "float[T,B,4] new, float[2,B,4] cache, float[1,B,4] h0", h="FLOAT")
    sizes = [(3, 2), (2, 2), (4, 1)]
    assert_agrees(
        file, *({"new": normal(t, b, 4), "cache": normal(2, b, 4, seed=4), "h0": normal(1, b, 4)} for t, b in sizes)
    )


def test_it_describes_the_file_as_onnx_runtime_does():
    model = voice_detector()
    model.producer_name, model.doc_string, model.graph.doc_string = "maker", "about", "more"
    onnx.helper.set_model_props(model, {"frame": "576"})
    sessions = [kind.InferenceSession(model.SerializeToString()) for kind in (onnxruntime, theirs)]
    ours, wanted = (
        [(one.name, one.type, one.shape) for one in (*s.get_inputs(), s.get_outputs()[1])] for s in sessions
    )
    assert ours == wanted
    metadata = sessions[0].get_modelmeta()
    assert metadata._asdict() == {name: getattr(sessions[1].get_modelmeta(), name) for name in metadata._fields}
    assert sessions[0].get_providers() == onnxruntime.get_available_providers() == ["CPUExecutionProvider"]


def test_our_settings_have_onnx_runtimes_names_and_defaults():
    ours, wanted = onnxruntime.SessionOptions(), theirs.SessionOptions()
    for name in set(ours.__slots__) - {"dequantise", "_entries"}:
        value = getattr(wanted, name)
        assert getattr(ours, name) == getattr(value, "value", value), name
    with pytest.raises(AttributeError):
        ours.intra_op_threads = 1


def test_outputs_by_name_and_feeds_in_other_forms():
    session, feeds = onnxruntime.InferenceSession(io.BytesIO(voice_detector().SerializeToString())), silero_feeds()
    y, state = session.run([], feeds)
    np.testing.assert_equal(session.run(["stateN", "y", "y"], feeds, onnxruntime.RunOptions()), [state, y, y])
    strided = np.repeat(feeds["input"], 2, axis=1)[:, ::2]
    for other in ({"sr": 16000}, {"sr": np.int64(16000)}, {"sr": np.array([16000])}, {"input": strided}):
        np.testing.assert_equal(session.run(None, feeds | other), [y, state])
    np.testing.assert_equal(session.run(None, {name: x.tolist() for name, x in feeds.items()}), [y, state])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"input": normal(1, 576).astype(float)}, "'input' holds float64, but the file takes float32"),
        ({"state": normal(1, 2, 128)}, r"'state' has shape \(1, 2, 128\), but the file takes \[2, 'B', 128\]"),
        ({"input": normal(576)}, "'input' has shape"),
        ({"input": "loud"}, "'input' is no array of float32"),
        ({"rate": 1}, "has input, state, sr, rate, but must be a dict of the file's inputs: input, state, sr"),
        ({"state": normal(2, 2, 128), "input": normal(3, 576)}, "rows|does not fit the batch axis"),
    ],
)
def test_a_wrong_feed_is_refused_even_after_a_right_one(change, message):
    session = onnxruntime.InferenceSession(voice_detector().SerializeToString())
    session.run(None, silero_feeds())
    with pytest.raises(ValueError, match=message):
        session.run(None, silero_feeds() | change)
    with pytest.raises(InputError, match="must be None or a list of y, stateN"):
        session.run(["state"], silero_feeds())


@pytest.mark.parametrize(
    ("file", "message"),
    [
        (file_of(f"{LSTM} y = Tan(s)"), "Tan"),
        (file_of(f"{LSTM} t = Tan(s) y = Gather(t, k)", "float[T,B,4] x, int64 k"), "Tan"),
        (file_of(f"{LSTM} y = ReduceMean<axes=[1]>(s)"), "across the batch"),
        (file_of("y = MatMul(x, M)"), "no LSTM"),
        (b"\x08 this is no model", "damaged"),
        (b"\0\0\0\0TFL3", "a session takes an ONNX file"),
    ],
    ids=range(6),
)
def test_a_file_that_cannot_run_is_refused_at_once(file, message):
    with pytest.raises(ModelError, match=message):
        onnxruntime.InferenceSession(file)


def test_a_file_that_rounds_its_data_runs_only_on_request():
    scales = "step = Constant<value_float=0.01>() q = QuantizeLinear(s, step) y = DequantizeLinear(q, step)"
    file, x = file_of(f"{LSTM} {scales}"), {"x": normal(5, 3, 4)}
    with pytest.raises(ModelError, match=r"rounds its data.*dequantise"):
        onnxruntime.InferenceSession(file)
    (y,) = onnxruntime.InferenceSession(file, onnxruntime.SessionOptions(dequantise=True)).run(None, x)
    np.testing.assert_allclose(y, theirs.InferenceSession(file).run(None, x)[0], atol=0.0051)


def test_another_provider_is_told_of():
    with pytest.warns(UserWarning, match="no CUDAExecutionProvider"):
        providers = [("CUDAExecutionProvider", {}), "CPUExecutionProvider"]
        onnxruntime.InferenceSession(file_of(f"{LSTM} y = Tanh(s)"), providers=providers)


def test_many_threads_get_what_one_does():
    file = voice_detector().SerializeToString()
    feeds = [silero_feeds(1 + seed % 3, (16000, 8000)[seed % 2], seed) for seed in range(60)]
    alone, shared = (onnxruntime.InferenceSession(file) for _ in range(2))
    with ThreadPoolExecutor(6) as pool:
        found = list(pool.map(lambda feed: shared.run(None, feed), feeds))
    np.testing.assert_equal(found[::-1], [alone.run(None, feed) for feed in feeds[::-1]])


def test_it_never_imports_onnx_runtime(tmp_path):
    (tmp_path / "m.onnx").write_bytes(file_of(f"{LSTM} y = Tanh(s)"))
    script = f"""
import sys
from lstmext import *
assert "onnxruntime" not in dir()
from lstmext import onnxruntime
session = onnxruntime.InferenceSession({str(tmp_path / "m.onnx")!r})
print(session.run(None, {{"x": [[[0] * 4]]}})[0].size, "onnxruntime" in sys.modules)
"""
    assert run_script(script, preamble="").split() == [b"4", b"False"]
