"""Fresh Keras 3 networks of every kind of layer and operation, and those that come near one."""

import json

import h5py
import numpy as np
import pytest
from keras_models import QUIET, L, assert_same, connected, inputs_for, keras, lstm, ops, saved, through

import lstmext
from lstmext import ModelError

from builders import spec_of

pytestmark = QUIET

# Steps and features are both 4, so that no mistaken axis is caught by its size.
SQUARE, LONG, TOKENS, VECTOR, FRAMES = (4, 4), (11, 4), ("tokens", 4), (4,), (3, 8, 2)
FUNCTIONS = (
    "gelu silu selu exponential mish hard_silu log_sigmoid tanh_shrink soft_shrink hard_shrink squareplus sparse_plus "
    "sparse_sigmoid hard_tanh celu log_softmax glu"
)


def chain(*layers):
    return lambda x: through(x, *layers)


def model(shape, connect):
    return keras.Model(x := keras.Input(shape), connect(x))


def attention_by_repeating(x):
    y = lstm()(x)
    weights = through(y, L.Dense(1, "tanh"), L.Flatten(), L.Activation("softmax"), L.RepeatVector(4), L.Permute((2, 1)))
    return ops.sum(L.Multiply()([y, weights]), axis=1)


def attention_by_a_dense_over_time(x):
    weights = through(x, L.Permute((2, 1)), L.Reshape((4, 4)), L.Dense(4, "softmax"), L.Permute((2, 1)))
    return L.LSTM(3)(L.Multiply()([x, weights]))


def attention_to_the_last_state(x):
    y, h, _ = lstm(return_state=True)(x)
    weights = L.Activation("softmax")(L.Dot((2, 1))([L.Dense(4)(y), h]))
    return L.Concatenate()([L.Dot(1)([y, weights]), h, L.Dot(1, normalize=True)([h, y[:, 0]])])


def decoder_of_both_directions(x, target):
    _, *states = L.Bidirectional(L.LSTM(2, return_state=True), "sum")(x)
    return lstm()(target, initial_state=[L.Concatenate()(states[::2]), L.Concatenate()(states[1::2])])


def started_in_both_directions(x, vector):
    states = [L.Dense(3)(vector) for _ in range(4)]
    return L.Bidirectional(lstm(3), "ave")(x, initial_state=states)


def started_stack(x, vector):
    stack = L.RNN([L.GRUCell(4), L.GRUCell(3)], return_sequences=True, return_state=True)
    y, low, _ = stack(x, initial_state=[L.Dense(4)(vector), L.Dense(3)(vector)])
    return [y, L.Dense(2)(low)]


def shared_across_models(x):
    dense, core = L.Dense(4), L.Bidirectional(lstm(2))
    first = keras.Sequential([keras.Input(SQUARE), dense, L.BatchNormalization(), core])
    second = model(SQUARE, lambda y: [core(y) * 2, dense(first(y))])
    a, b = second(first(x))
    return [second(a)[1], b]


def partly_frozen(x):
    layers = [L.Dense(4, trainable=False), L.BatchNormalization(), lstm(), L.Dense(4)]
    return keras.Sequential([keras.Input(SQUARE), *layers])(x)


def arithmetic(x):
    y = lstm()(x)
    y = (2 - y) / (3 + ops.square(y)) * np.float32([1, 2, 3, 4]) - 1 / (ops.exp(-y) + 1) ** 2
    return [ops.clip(y, -0.5, 0.9) / 4, ops.maximum(y, 0.1), ops.min(y, axis=1), y - ops.mean(y, axis=1, keepdims=True)]


def slices(x):
    y = lstm()(x)
    return [
        y[:, -1],
        y[:, 1:-2, ::2],
        ops.flip(y, 1)[..., 1],
        y[:, 2::3],
        y[:, -4:9],
        y[:, -1:],
        y[..., None, :2][:, 3],
    ]


def rearranged(x):
    a, b = ops.split(lstm()(x), 2, axis=-1)
    last = ops.tile(ops.expand_dims(b[:, -1], 1), [1, 4, 1])
    y = ops.concatenate([ops.transpose(a, (0, 2, 1)), ops.transpose(last, (0, 2, 1))], axis=1)
    return [ops.reshape(y, (-1, 2, 8)), ops.stack([a[:, 0], b[:, 1]], axis=1), ops.matmul(a, np.float32([[1], [2]]))]


def operations_of_the_graph_formats(x):
    y = lstm()(x)
    folded = ops.reshape(L.Dense(3)(ops.reshape(y, (-1, 4))), (-1, 11, 3))
    return [
        *(y**4, (y + 2) ** -1.5, 2.0**y, ops.erfc(y), ops.celu(y, 2.0), ops.where(y >= 0, y, 0.5), folded),
        *(ops.logsumexp(y, axis=1), ops.logsumexp(y, axis=2), ops.norm(y, 1, axis=2), ops.normalize(y, order=1)),
        *(ops.pad(y, [[0, 0], [2, 1], [0, 0]], mode) for mode in ("constant", "reflect", "symmetric")),
        ops.pad(y, [[0, 0], [0, 0], [1, 2]], constant_values=2.0),
        *(ops.take(y, [3, 0, 3], axis=axis) for axis in (1, 2)),
        *(ops.einsum("btf,btf->bf", y, x), ops.einsum("btf,fg->btg", y, np.float32([[1, 2], [3, 4], [5, 6], [7, 8]]))),
        *(ops.moveaxis(ops.moveaxis(y, 1, 2) * 2, 2, 1), ops.unstack(y, axis=2)[1], ops.log_softmax(y, axis=1)),
        *(ops.full_like(y, 2.0) * y, L.RMSNormalization()(y)),
        L.TimeDistributed(L.GroupNormalization(2, epsilon=0.1))(y),
    ]


NETWORKS = {
    "operations of the graph formats": lambda: ([LONG], operations_of_the_graph_formats),
    "two dimensions, of which one slides": lambda: (
        [LONG],
        chain(
            *(L.Reshape((11, 1, 4)), L.ZeroPadding2D(((2, 1), (0, 0))), L.Conv2D(6, (3, 1), (2, 1), "same", groups=2)),
            *(
                L.DepthwiseConv2D((2, 1)),
                L.SeparableConv2D(4, (1, 1)),
                L.MaxPooling2D((2, 1)),
                L.Reshape((3, 4)),
                lstm(),
            ),
            *(L.Reshape((3, 2, 2)), L.Cropping2D(((1, 0), (0, 0))), L.GlobalAveragePooling2D()),
        ),
    ),
    "norms": lambda: (
        [SQUARE],
        chain(
            L.Normalization(),
            L.Rescaling([1.0, 2, 3, 4], 0.5),
            L.BatchNormalization(scale=False),
            lstm(),
            L.LayerNormalization(center=False),
            L.UnitNormalization(),
            L.Normalization(axis=None, mean=2.0, variance=3.0, invert=True),
        ),
    ),
    "rectifiers": lambda: (
        [SQUARE],
        lambda x: [
            layer(y)
            for y in [3 * lstm()(x)]
            for layer in (
                L.PReLU(),
                L.PReLU(shared_axes=[1]),
                L.ReLU(0.6, 0.2, 0.1),
                L.ReLU(None, 0, 0.2),
                L.ReLU(0.4, 0.3),
            )
        ],
    ),
    "a layer as an activation": lambda: ([SQUARE], chain(lstm(activation=L.LeakyReLU(0.4)), L.Dense(3, L.ReLU(0.1)))),
    "activations": lambda: (
        [SQUARE],
        lambda x: [L.Activation(name)(y) for y in [5 * lstm()(x)] for name in FUNCTIONS.split()],
    ),
    "merges": lambda: (
        [SQUARE, VECTOR],
        lambda x, v: [
            *(
                merge()([y, x, v])
                for y in [lstm()(x)]
                for merge in (L.Add, L.Multiply, L.Average, L.Maximum, L.Minimum)
            ),
            L.Subtract()([v, L.Dense(1)(x)]),
        ],
    ),
    "joined along time": lambda: ([SQUARE, LONG], lambda a, b: lstm()(L.Concatenate(axis=1)([a, b]))),
    "a vector beside each step": lambda: (
        [SQUARE, VECTOR],
        lambda x, v: lstm()(L.Concatenate()([L.Dense(2)(L.RepeatVector(4)(v)), x])),
    ),
    "convolutions": lambda: (
        [(23, 4)],
        chain(
            L.ZeroPadding1D((2, 1)),
            L.Conv1D(6, 3, padding="causal", dilation_rate=2, groups=2, activation="tanh"),
            L.SeparableConv1D(4, 2, strides=2, padding="same", depth_multiplier=2),
            L.DepthwiseConv1D(3, depth_multiplier=2, use_bias=False),
            L.MaxPooling1D(3, 2, "same"),
            L.Cropping1D((1, 0)),
            lstm(),
            L.AveragePooling1D(2, 1),
            L.UpSampling1D(2),
        ),
    ),
    "channels first in between": lambda: (
        [LONG],
        chain(
            lstm(),
            L.Permute((2, 1)),
            L.Conv1D(3, 2, data_format="channels_first"),
            L.BatchNormalization(axis=1),
            L.MaxPooling1D(data_format="channels_first"),
            L.Flatten(data_format="channels_first"),
        ),
    ),
    "time both ways": lambda: (
        [(1, 9)],
        lambda x: L.Concatenate()(
            [L.LSTM(3)(x), through(x, L.Permute((2, 1)), L.Conv1D(2, 3), L.GlobalAveragePooling1D())]
        ),
    ),
    "inside a step": lambda: (
        [FRAMES],
        chain(
            *map(L.TimeDistributed, [L.ZeroPadding1D(1), L.Conv1D(3, 3, 2, "same"), L.BatchNormalization()]),
            *map(L.TimeDistributed, [L.MaxPooling1D(2, 1), L.Cropping1D((0, 1)), L.Dense(2, "softmax"), L.Flatten()]),
            L.LSTM(3),
        ),
    ),
    "a model at each step": lambda: (
        [FRAMES],
        chain(
            L.TimeDistributed(
                model((8, 2), chain(L.Conv1D(3, 2), L.LayerNormalization(axis=[1, 2]), L.GlobalMaxPooling1D()))
            ),
            lstm(),
        ),
    ),
    "global pooling": lambda: (
        [SQUARE],
        lambda x: [
            L.GlobalMaxPooling1D("channels_first")(y := lstm()(x)),
            y * L.GlobalAveragePooling1D(keepdims=True)(y),
        ],
    ),
    "attention by repeating": lambda: ([SQUARE], attention_by_repeating),
    "attention by a dense over time": lambda: ([SQUARE], attention_by_a_dense_over_time),
    "attention to the last state": lambda: ([SQUARE], attention_to_the_last_state),
    "one step": lambda: ([VECTOR], chain(L.Reshape((1, 4)), L.LSTM(3))),
    "one feature": lambda: ([VECTOR], chain(L.Reshape((-1, 1)), lstm(), L.Flatten(), L.Dense(6), L.Reshape((3, 2)))),
    "steps regrouped": lambda: ([(6, 2)], chain(L.Reshape((4, 3)), lstm(), L.Reshape((2, 8)), lstm())),
    "autoencoder": lambda: ([SQUARE], chain(L.GRU(3), L.RepeatVector(5), lstm(), L.TimeDistributed(L.Dense(2)))),
    "one id for each row": lambda: (
        [SQUARE, ("tokens", 1)],
        lambda x, i: L.Concatenate()([L.LSTM(3)(x), L.Flatten()(L.Embedding(9, 2)(i))]),
    ),
    "cells": lambda: (
        [SQUARE],
        chain(
            L.GRU(3, return_sequences=True, reset_after=False, go_backwards=True),
            L.Bidirectional(L.SimpleRNN(2, "relu", return_sequences=True), "mul"),
            L.RNN(
                [L.LSTMCell(3), L.GRUCell(3, use_bias=False), L.LSTMCell(2)], return_sequences=True, go_backwards=True
            ),
            L.Bidirectional(L.RNN([L.GRUCell(2), L.SimpleRNNCell(3)], return_sequences=True), "ave"),
            L.Bidirectional(L.LSTM(2), backward_layer=L.GRU(3, go_backwards=True)),
        ),
    ),
    "unmerged": lambda: ([SQUARE], lambda x: list(L.Bidirectional(lstm(), None)(x))[::-1]),
    "a decoder of both directions": lambda: ([SQUARE, LONG], decoder_of_both_directions),
    "started in both directions": lambda: ([SQUARE, VECTOR], started_in_both_directions),
    "a started stack": lambda: ([SQUARE, VECTOR], started_stack),
    "a state that is data too": lambda: ([SQUARE, VECTOR], lambda x, v: L.Add()([L.GRU(4)(x, initial_state=v), v])),
    "shared across models": lambda: ([SQUARE], shared_across_models),
    "partly frozen": lambda: ([SQUARE], partly_frozen),
    "arithmetic": lambda: ([SQUARE], arithmetic),
    "slices": lambda: ([LONG], slices),
    "rearranged": lambda: ([SQUARE], rearranged),
}

LEGACY_TOO = (
    "norms",
    "convolutions",
    "a model at each step",
    "cells",
    "shared across models",
    "partly frozen",
    "rearranged",
)


@pytest.mark.parametrize("name", NETWORKS)
def test_matches_keras(tmp_path, name):
    network = connected(*NETWORKS[name]())
    forms = ["model.keras", *["model.h5"] * (name in LEGACY_TOO)]
    assert_same(network, [saved(network, tmp_path / form) for form in forms])


def test_a_channels_first_input_is_taken_with_time_first(tmp_path):
    network = connected([(4, 9)], chain(L.Conv1D(3, 2, data_format="channels_first"), L.Permute((2, 1)), lstm()))
    (x,) = inputs_for(network)
    y = lstmext.load(saved(network, tmp_path / "model.keras"))(x.transpose(0, 2, 1))[0]
    np.testing.assert_allclose(y, network(x).detach(), atol=2e-6)


def test_attention_pooling_takes_any_length(tmp_path):
    loaded = lstmext.load(saved(network := connected([SQUARE], attention_by_repeating), tmp_path / "model.keras"))
    (x,) = inputs_for(network)
    y = loaded(np.concatenate([x, x], axis=1), lengths=[4] * len(x))[0]
    np.testing.assert_allclose(y, network(x).detach(), atol=2e-6)


AT_ANY_LENGTH = {
    "the first step": lambda y: y[:, 0],
    "a tail": lambda y: ops.sum(L.ZeroPadding1D((3, 0))(y)[:, 3:], axis=1),
    "a head": lambda y: ops.sum(y[:, :4], axis=1),
    "back from a step": lambda y: ops.mean(ops.flip(y[:, :4], 1)[:, :2], axis=1),
    "each step": L.TimeDistributed(keras.Sequential([keras.Input((4,)), L.Reshape((2, 2)), L.Dense(1), L.Flatten()])),
}


@pytest.mark.parametrize("steps", [1, 4, None])
@pytest.mark.parametrize("name", AT_ANY_LENGTH)
def test_a_slice_means_what_was_written_whatever_length_the_file_has(tmp_path, name, steps):
    core, head = lstm(), AT_ANY_LENGTH[name]
    network = connected([(steps, 4)], lambda x: head(core(x)))
    loaded = lstmext.load(saved(network, tmp_path / "model.keras"))
    x = np.random.default_rng(0).normal(size=(2, 7, 4)).astype(np.float32)
    np.testing.assert_allclose(loaded(x)[0], head(core(x)).detach(), atol=2e-6)


def test_an_even_split_of_the_steps_takes_no_other_length(tmp_path):
    network = connected([SQUARE], lambda x: ops.split(lstm()(x), 2, 1)[1])
    assert_same(network, [path := saved(network, tmp_path / "model.keras")])
    with pytest.raises(lstmext.InputError, match="4 steps"):
        lstmext.load(path)(np.zeros((1, 6, 4)))


def test_a_transposed_output_is_pointed_out(tmp_path):
    with pytest.warns(UserWarning, match="is transposed"):
        lstmext.load(saved(connected([SQUARE], chain(lstm(), L.Permute((2, 1)))), tmp_path / "model.keras"))


def test_tokens_may_give_only_their_number(tmp_path):
    def decoder(x, tokens):
        return lstm()(ops.zeros_like(L.Embedding(9, 4)(tokens)), initial_state=L.LSTM(4, return_state=True)(x)[1:])

    network = connected([SQUARE, TOKENS], decoder)
    assert_same(network, [saved(network, tmp_path / "model.keras")])


def test_a_file_of_one_step_that_pairs_its_steps_takes_no_more(tmp_path):
    network = connected([(1, 4)], lambda x: ops.matmul(y := lstm()(x), ops.swapaxes(y, 1, 2)))
    assert_same(network, [path := saved(network, tmp_path / "model.keras")])
    with pytest.raises(lstmext.InputError):
        lstmext.load(path)(np.zeros((1, 3, 4)))


@pytest.mark.parametrize("form", ["model.keras", "model.h5"])
def test_a_shared_layer_is_stored_once(tmp_path, form):
    def twice(x):
        layers = [L.Conv1D(4, 1), L.BatchNormalization(), L.GRU(4, return_sequences=True), L.PReLU(shared_axes=[1])]
        return through(keras.Sequential([keras.Input(SQUARE), *layers])(x), *layers)

    loaded = lstmext.load(saved(connected([SQUARE], twice), tmp_path / form))
    assert spec_of(loaded).parameter_count == 20 + 12 + 112 + 4


def edited(path, edit):
    with h5py.File(path, "r+") as file:
        edit(config := json.loads(file.attrs["model_config"]))
        file.attrs["model_config"] = json.dumps(config)
    return path


def test_renamed_layers_in_a_nested_model_go_by_their_order(tmp_path):
    def rename(config):
        for number, layer in enumerate(config["config"]["layers"][1]["config"]["layers"]):
            layer["config"]["name"] = f"renamed_{number}"

    inner = keras.Sequential([keras.Input(SQUARE), L.Dense(4), L.BatchNormalization(), lstm(), L.Dense(4)])
    network = connected([SQUARE], inner)
    assert_same(network, [edited(saved(network, tmp_path / "model.h5"), rename)])
    with pytest.raises(ModelError, match="should have kernel, bias, but has 0 arrays"):
        lstmext.load(edited(saved(connected([SQUARE], partly_frozen), tmp_path / "frozen.h5"), rename))


def test_nesting_that_doubles_the_calls_is_stopped(tmp_path):
    def nest(config):
        (outer,) = [layer for layer in config["config"]["layers"] if layer["class_name"] == "Functional"]
        for _ in range(25):
            inner, whole = json.loads(json.dumps([outer, config["config"]]))
            layers = [inner if layer["name"] == outer["name"] else layer for layer in whole["layers"]]
            outer["config"] = whole | {"layers": layers}
            config, outer = {"config": outer["config"]}, inner

    inner = model(SQUARE, L.Dropout(0.5))
    path = saved(connected([SQUARE], lambda x: inner(inner(x))), tmp_path / "model.h5")
    with pytest.raises(ModelError, match="the number of calls of layers is 20,001"):
        lstmext.load(edited(path, nest))


NEAR = {
    "batch norm over time": (L.BatchNormalization(axis=1), "BatchNormalization over time"),
    "layer norm over time": (L.LayerNormalization(axis=[1, 2]), "LayerNormalization over time"),
    "unit norm over time": (L.UnitNormalization(axis=1), "UnitNormalization over time"),
    "rms scaling": (L.LayerNormalization(rms_scaling=True), "rms_scaling=True"),
    "lambda": (L.Lambda(lambda y: y * 2), r"Lambda \(1\)"),
    "a transposed convolution": (L.Conv1DTranspose(2, 2), "Conv1DTranspose"),
    "a convolutional cell": (chain(L.Reshape((4, 4, 1)), L.ConvLSTM1D(1, 2)), "ConvLSTM1D"),
    "attention between rows": (lambda y: L.Attention()([y[:, 0], y[:, 0]]), "rows of a batch attend to each other"),
    "across the batch": (lambda y: y - ops.mean(y, axis=0), "across the batch axis"),
    "rows reshaped": (lambda y: ops.reshape(y, (-1, 4)), "mixes steps or rows with features"),
    "rows along time": (lambda y: y * y[:, 0], "steps or rows don't line up"),
    "a cell inside a step": (chain(L.Reshape((4, 2, 2)), L.TimeDistributed(L.LSTM(2))), r"TimeDistributed\(LSTM\)"),
    "an operation's option": (lambda y: ops.soft_shrink(y, 0.1), "called with threshold"),
    "unknown operation": (ops.cumsum, r"Cumsum \(1\)"),
    "rounding cast": (lambda y: ops.cast(ops.cast(y, "int32"), "float32"), "rounds the data"),
    "a cell's activation": (L.LSTM(2, "mish"), "'mish' in a cell"),
}


@pytest.mark.parametrize("name", NEAR)
def test_a_near_miss_is_refused_by_name(tmp_path, name):
    connect, message = NEAR[name]
    path = saved(connected([SQUARE], lambda x: connect(lstm(name="core")(x))), tmp_path / "model.keras")
    with pytest.raises(ModelError, match=f"{message}.*--select core"):
        lstmext.load(path)
