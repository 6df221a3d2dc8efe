"""TFLite graphs that no converter at hand writes, held against LiteRT."""

import tracemalloc

import numpy as np
import pytest
from tflite_graphs import Builder, X, load, schema

from lstmext import ModelError

from builders import normal
from peer_models import litert_runner

TOKENS = np.arange(10, dtype=np.int32).reshape(5, 2)
INTEGERS = np.random.default_rng(0).integers(-127, 128, (10, 4), np.int8)


def assert_matches_litert(tmp_path, contents, x=X):
    np.testing.assert_allclose(load(tmp_path, contents)(x)[0], litert_runner(contents)(x), atol=3e-6, strict=True)


def embedding(table, gathered, last="DEQUANTIZE"):
    file = Builder()
    file.graph.inputs = [file.tensor(TOKENS, stored=False)]
    operands = [file.tensor(INTEGERS, **table), *file.graph.inputs]
    rows = file.add("GATHER", operands, schema.GatherOptionsT(), X.astype(np.int8), before=True, **gathered)
    file.lstm.inputs[0] = file.add(last, [rows], before=True)
    return file


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("scaling", "last"), [({"scale": 0.01}, "DEQUANTIZE"), ({"scale": 0.01, "zero": 9}, "DEQUANTIZE"), ({}, "CAST")]
)
def test_an_int8_embedding(tmp_path, scaling, last):
    assert_matches_litert(tmp_path, embedding(scaling, scaling, last).packed(), TOKENS)


def dense(weights, options=None, **scaling):
    file = Builder()
    options = options or schema.FullyConnectedOptionsT(keepNumDims=True)
    file.add("FULLY_CONNECTED", [file.y, file.tensor(weights, **scaling), -1], options)
    return file


def unscaled_lstm():
    file = Builder()
    file.lstm.inputs[1] = file.tensor(INTEGERS[:4])
    return file


def shared_state():
    file = Builder()
    file.add("UNIDIRECTIONAL_SEQUENCE_LSTM", [file.y, *file.lstm.inputs[1:]], file.lstm.builtinOptions)
    return file


def moved(op, *operands, options=None):
    file = Builder()
    part = file.add(op, [file.y, *map(file.tensor, operands)], options)
    file.add("CONCATENATION", [file.y, part], schema.ConcatenationOptionsT(axis=2))
    return file


SCALED = {"scale": 0.01}
FUSED_TANH = schema.FullyConnectedOptionsT(schema.ActivationFunctionType.TANH, keepNumDims=True)


@pytest.mark.parametrize(
    ("file", "message"),
    [
        (unscaled_lstm(), "has no scales"),
        (dense(INTEGERS), "has no scales"),
        (dense(INTEGERS, scale=0.01, zero=3), "must be symmetric"),
        (embedding({}, {}), "has no scales"),
        (embedding({}, SCALED), "has no scales"),
        (embedding(SCALED, {"scale": 0.02}), "must share a single scale"),
        (embedding(SCALED, SCALED, "CAST"), "for plain integers"),
        (dense(normal(4, 4), FUSED_TANH), "fused activation tanh"),
        (shared_state(), "the state 'h' is used twice"),
        (moved("GATHER", [-1], options=schema.GatherOptionsT(axis=2)), "negative index"),
        (moved("SLICE", [0, 0, -3], [-1, -1, 2]), "outside the tensor"),
        (moved("SLICE", [0, 0, 2], [-1, -1, 3]), "outside the tensor"),
        (moved("REVERSE_V2", [2, -1]), "names an axis twice"),
    ],
)
def test_refused(tmp_path, file, message):
    with pytest.raises(ModelError, match=message):
        load(tmp_path, file.packed())


def quantised_head(op, dtype=np.int8, **scaling):
    """The LSTM's y as integers, through one operator, and back."""
    file, like = Builder(), X.astype(dtype)
    y = file.add("QUANTIZE", [file.y], like=like, scale=1 / np.iinfo(dtype).max, zero=0)
    if op == "REVERSE_V2":
        y = file.add(op, [y, file.tensor([2])], like=like, **scaling)
    else:
        operands = [y, file.tensor(INTEGERS[:4], scale=0.01), -1]
        y = file.add(op, operands, schema.FullyConnectedOptionsT(keepNumDims=True), like, **scaling)
    file.add("DEQUANTIZE", [y])
    return file.packed()


@pytest.mark.filterwarnings("ignore:.*dequantised")
@pytest.mark.parametrize(
    "contents",
    [
        quantised_head("FULLY_CONNECTED", scale=0.002, zero=-128),  # a ReLU, and a top that is reached
        quantised_head("FULLY_CONNECTED", np.int16, scale=5e-6),
        quantised_head("REVERSE_V2", scale=0.012, zero=9),
    ],
    ids=["int8", "int16", "another scale"],
)
def test_quantised_data_keeps_its_bounds_and_scales(tmp_path, contents):
    np.testing.assert_allclose(load(tmp_path, contents)(X)[0], litert_runner(contents)(X), atol=0.015, strict=True)


@pytest.mark.parametrize("op", ["REDUCE_ANY", "REDUCE_ALL"])
def test_a_mask_of_any_or_all(tmp_path, op):
    file = Builder()
    above = file.add("GREATER", [file.y, file.tensor(np.float32([0.1 if op == "REDUCE_ANY" else -0.1]))], like=X > 0)
    mask = file.add(op, [above, file.tensor([2])], schema.ReducerOptionsT(keepDims=True), X[..., :1] > 0)
    file.add("SELECT_V2", [mask, file.y, file.tensor(np.float32([7]))])
    assert 0 < (litert_runner(file.packed())(X) == 7).mean() < 1
    assert_matches_litert(tmp_path, file.packed())


def test_buffers_given_by_offset(tmp_path):
    file, start, tail = Builder(), 4096, b""
    for buffer in file.model.buffers[1:]:
        tail += (data := buffer.data.tobytes())
        buffer.data, buffer.offset, buffer.size = None, start + len(tail) - len(data), len(data)
    contents = file.packed().ljust(start, b"\0") + tail
    assert_matches_litert(tmp_path, contents)
    with pytest.raises(ModelError, match="cut short: it ends before the tensor"):
        load(tmp_path, contents[:-1])


def test_random_strided_slices(tmp_path):
    rng = np.random.default_rng(0)
    for _ in range(80):
        (begin, end), masks = rng.integers(-7, 8, 2).tolist(), (3 + 4 * (rng.random(2) < 0.25)).tolist()
        options = schema.StridedSliceOptionsT(beginMask=masks[0], endMask=masks[1])
        strides = [1, 1, int(rng.choice([-2, -1, 1, 3]))]
        file = moved("STRIDED_SLICE", [0, 0, begin], [0, 0, end], strides, options=options)
        assert_matches_litert(tmp_path, file.packed())


@pytest.mark.parametrize("begin", [-9, -4, -1, 2])
def test_a_strided_slice_that_drops_its_axis(tmp_path, begin):
    file, options = Builder(), schema.StridedSliceOptionsT(beginMask=3, endMask=3, shrinkAxisMask=4)
    part = file.add("STRIDED_SLICE", [file.y, *map(file.tensor, ([0, 0, begin], [0, 0, 0], [1, 1, 1]))], options)
    file.add("EXPAND_DIMS", [part, file.tensor([-1])])
    assert_matches_litert(tmp_path, file.packed())


def test_a_strided_slice_with_an_ellipsis_and_a_new_axis(tmp_path):
    file, options = Builder(), schema.StridedSliceOptionsT(ellipsisMask=1, newAxisMask=2, shrinkAxisMask=4)
    file.add("STRIDED_SLICE", [file.y, *map(file.tensor, ([0, 0, 2], [0, 0, 3], [1, 1, 1]))], options)
    assert_matches_litert(tmp_path, file.packed())


def as_image(file, shape):
    return file.add("RESHAPE", [file.add("TRANSPOSE", [file.y, file.tensor([1, 0, 2])]), file.tensor(shape)])


def finish(file, image):
    file.add("TRANSPOSE", [file.add("RESHAPE", [image, file.tensor([2, -1, 4])]), file.tensor([1, 0, 2])])
    return file.packed()


@pytest.mark.parametrize("op", ["CONV_2D", "DEPTHWISE_CONV_2D", "MAX_POOL_2D", "AVERAGE_POOL_2D"])
def test_random_windows(tmp_path, op):
    rng = np.random.default_rng(0)
    for _ in range(16):
        file, axis, size, stride = Builder(), rng.choice(["H", "W"]), int(rng.integers(1, 4)), int(rng.integers(1, 3))
        kind = {"CONV_2D": schema.Conv2DOptionsT, "DEPTHWISE_CONV_2D": schema.DepthwiseConv2DOptionsT}
        options = kind.get(op, schema.Pool2DOptionsT)(padding=int(rng.integers(2)), strideW=1, strideH=1)
        kernel, options.depthMultiplier = (size, 1) if axis == "H" else (1, size), 1
        options.fusedActivationFunction, (options.filterHeight, options.filterWidth) = int(rng.integers(2)), kernel
        setattr(options, f"stride{axis}", stride)
        setattr(options, f"dilation{axis}Factor", int(rng.integers(1, 3)) if stride == 1 else 1)
        weights = normal(4, *kernel, int(rng.choice([2, 4]))) if op == "CONV_2D" else normal(1, *kernel, 4)
        operands = [file.tensor(weights), file.tensor(normal(4))] if op in kind else []
        image = as_image(file, [2, 5, 1, 4] if axis == "H" else [2, 1, 5, 4])
        assert_matches_litert(tmp_path, finish(file, file.add(op, [image, *operands], options)))


def dilated(middle):
    file, options = Builder(), schema.Conv2DOptionsT(schema.Padding.VALID, 1, 1)
    blocks = file.tensor([1, 2])
    dealt = file.add("SPACE_TO_BATCH_ND", [as_image(file, [2, 1, 5, 4]), blocks, file.tensor([[0, 0], [4, 1]])])
    slid = file.add("CONV_2D", [dealt, file.tensor(normal(4, 1, 3, 4)), file.tensor(normal(4))], options)
    return finish(file, file.add("BATCH_TO_SPACE_ND", [middle(file, slid), blocks, file.tensor([[0, 0], [0, 1]])]))


def test_a_dilation_through_the_batch_is_one_causal_convolution(tmp_path):
    contents = dilated(lambda file, slid: slid)
    assert_matches_litert(tmp_path, contents)
    np.testing.assert_allclose(load(tmp_path, contents).stream(2).feed(X), litert_runner(contents)(X), atol=3e-6)
    with pytest.raises(ModelError, match=r"REVERSE_V2.*phases of time"):
        load(tmp_path, dilated(lambda file, slid: file.add("REVERSE_V2", [slid, file.tensor([2])])))


def test_a_plain_rnn(tmp_path):
    file, options = Builder(), schema.SequenceRNNOptionsT(True, schema.ActivationFunctionType.TANH)
    h = file.tensor(np.zeros((2, 4), np.float32), stored=False)
    file.graph.tensors[h].isVariable = True
    weights = map(file.tensor, (normal(4, 4), normal(4, 4, seed=2), normal(4)))
    file.add("UNIDIRECTIONAL_SEQUENCE_RNN", [file.y, *weights, h], options)
    assert_matches_litert(tmp_path, file.packed())


def test_a_shape_operand_that_is_no_vector_gives_way_to_the_options(tmp_path):
    file = moved("RESHAPE", [[2, 5, 4]], options=schema.ReshapeOptionsT(newShape=[5, 2, 4]))
    want = litert_runner(moved("RESHAPE", [5, 2, 4]).packed())(X)  # the XNNPACK delegate fails on the file itself
    np.testing.assert_allclose(load(tmp_path, file.packed())(X)[0], want, atol=3e-6)


@pytest.mark.filterwarnings("error")
def test_leaky_relu_in_a_select_has_tensorflows_slope(tmp_path):
    file = Builder()
    file.add("LEAKY_RELU", [file.y], schema.LeakyReluOptionsT(alpha=0.2))
    y, _ = load(tmp_path, file.packed(), select="y,leaky_relu")(X)
    np.testing.assert_allclose(y, litert_runner(file.packed())(X), atol=3e-6)


def test_a_filled_state_costs_no_memory_for_open_sizes(tmp_path):
    file = Builder()
    want = load(tmp_path, file.packed())(X)[0]
    (x,), sizes = file.graph.inputs, np.zeros(2, np.int32)
    file.graph.tensors[x].shapeSignature = [-1, -1, 4]
    file.lstm.builtinOptions.timeMajor = False
    shape = file.add("SHAPE", [x], like=sizes, before=True)
    shape = file.add("GATHER", [shape, file.tensor([0, 2])], like=sizes, before=True)
    zeros = file.add("FILL", [shape, file.tensor(np.float32(0))], before=True)
    file.lstm.inputs[18:20] = zeros, file.add("MUL", [zeros, zeros], before=True)
    tracemalloc.start()
    model = load(tmp_path, file.packed())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 << 20
    np.testing.assert_array_equal(model(X, batch_first=False)[0], want)
