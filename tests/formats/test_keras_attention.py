"""Keras's attention layers, with their masks, and the layers for images."""

import numpy as np
import pytest
from keras_models import QUIET, L, assert_same, connected, from_release, inputs_for, lstm, ops, predict, saved, through

import lstmext
from lstmext import ModelError
from lstmext.ir.stages import Attention

from builders import normal, spec_of

pytestmark = QUIET
STEPS, OTHER_STEPS, TOKENS, OTHER_TOKENS = (4, 4), (6, 4), ("tokens", 4), ("tokens", 6)


def embedded(tokens):
    return L.Embedding(9, 4, mask_zero=True)(tokens)


def heads(**options):
    return L.MultiHeadAttention(2, 3, **options)


def shown(x):
    return ops.greater(x[..., 0], 0)


LAYERS = {
    "dot": lambda: L.Attention(use_scale=True),
    "concat": lambda: L.Attention(use_scale=True, score_mode="concat"),
    "additive": L.AdditiveAttention,
    "heads": lambda: heads(value_dim=2, output_shape=4),
    "heads with dropout": lambda: heads(dropout=0.1, use_bias=False),
    "heads with a gate": lambda: heads(use_gate=True),
}
# Each gives the shapes of the inputs, and the queries, values and maybe keys that they become.
OPERANDS = {
    "self": ([STEPS], lambda x: [y := lstm()(x), y]),
    "cross": ([STEPS, OTHER_STEPS], lambda x, z: [x, lstm()(z), z]),
    "masked": ([TOKENS], lambda i: [y := embedded(i), y]),
    "masked apart": ([TOKENS, OTHER_TOKENS], lambda i, j: [embedded(i), embedded(j)]),
    "masked values": ([STEPS, OTHER_TOKENS], lambda x, j: [x, embedded(j)]),
    "masked queries": ([TOKENS, OTHER_STEPS], lambda i, z: [embedded(i), z]),
}


def attended(layer, operands, **options):
    return layer(*operands, **options) if isinstance(layer, L.MultiHeadAttention) else layer(operands, **options)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("operands", OPERANDS)
@pytest.mark.parametrize("layer", LAYERS)
def test_attention_matches_keras(tmp_path, layer, operands, causal):
    shapes, make = OPERANDS[operands]

    def connect(*xs):
        return [y := attended(LAYERS[layer](), make(*xs), use_causal_mask=causal), lstm()(y)]

    network = connected(shapes, connect)
    assert_same(network, [path := saved(network, tmp_path / "model.keras")])
    assert any(isinstance(stage, Attention) for stage, _ in spec_of(lstmext.load(path)).nodes)


NETWORKS = {
    "a legacy file": ([STEPS], lambda x: L.Attention(use_scale=True)([y := heads()(x, lstm()(x)), y])),
    "one step": ([(1, 4)], lambda x: heads()(y := lstm()(x), L.AdditiveAttention()([y, y]))),
    "one query": ([STEPS], lambda x: L.Attention()([L.Reshape((1, 4))(L.LSTM(4)(x)), x])),
    "a repeated query": ([STEPS], lambda x: heads()(L.RepeatVector(3)(L.LSTM(4)(x)), x)),
    "between features": ([STEPS], lambda x: lstm()(L.Permute((2, 1))(heads()(y := L.Permute((2, 1))(x), y)))),
    "given masks": ([STEPS, OTHER_STEPS], lambda x, z: L.Attention()([lstm()(x), z], mask=[shown(x), shown(z)])),
    "a given mask of pairs": ([STEPS], lambda x: heads()(lstm()(x), x, attention_mask=shown(x)[:, None, :])),
    "its weights": ([STEPS], lambda x: list(L.Attention()([lstm()(x), x], return_attention_scores=True))),
    "a residual under a mask": ([TOKENS], lambda i: lstm()(L.Add()([y := embedded(i), heads()(y, y)]))),
    "by dots": ([STEPS], lambda x: L.Dot((2, 1))([L.Softmax()(L.Dot(2)([y := lstm()(x), y])), x])),
    "dots alone": ([STEPS], lambda x: L.Dot(2)([y := lstm()(x), y])),
    "frames": (
        [(3, 7, 6, 2)],
        lambda x: through(
            x,
            *map(L.TimeDistributed, (L.ZeroPadding2D(1), L.SeparableConv2D(3, (3, 2), (2, 2), depth_multiplier=2))),
            *map(L.TimeDistributed, (L.BatchNormalization(), L.AveragePooling2D(2, padding="same"), L.Flatten())),
            lstm(),
        ),
    ),
    "a volume": (
        [(5, 4, 4, 1)],
        lambda x: through(x, L.Conv3D(2, 3, padding="same"), L.MaxPool3D((1, 2, 2)), L.Reshape((5, 8)), lstm()),
    ),
    "pixels as steps": ([(5, 6, 1)], lambda x: through(x, L.Conv2D(2, 3), L.Reshape((-1, 2)), lstm())),
    "groups": (
        [STEPS],
        lambda x: through(x, L.Conv1D(16, 2, groups=2), L.DepthwiseConv1D(2, depth_multiplier=9), lstm()),
    ),
    "group norm": ([STEPS], lambda x: through(x, L.GroupNormalization(2), lstm(), L.GroupNormalization(-1))),
    "arg-max": ([STEPS], lambda x: ops.cast(ops.argmax(lstm()(x), -1, keepdims=True), "float32")),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_a_network_matches_keras(tmp_path, name):
    network = connected(*NETWORKS[name])
    assert_same(network, [saved(network, tmp_path / ("model.h5" if "legacy" in name else "model.keras"))])


@pytest.mark.parametrize("width", [9, None])
def test_a_line_of_text_is_read_along_its_width(tmp_path, width):
    def connect(x):
        x = L.BatchNormalization(axis=1)(x)
        return through(x, L.Conv2D(2, 3), L.MaxPooling2D((2, 1)), L.Permute((2, 1, 3)), L.Reshape((-1, 4)), lstm())

    network, x = connected([(6, width, 2)], connect), normal(3, 6, 9, 2)
    y = lstmext.load(saved(network, tmp_path / "model.keras"))(x.swapaxes(1, 2).reshape(3, 9, 12))[0]
    np.testing.assert_allclose(y, predict(network, x), atol=1e-5)


@pytest.mark.parametrize("shape", [(5, 3), (3,)])
def test_a_column_of_categories(tmp_path, shape):
    def connect(x):
        features = L.Concatenate()([x[..., 1:], L.Embedding(4, 2)(x[..., 0])])
        return lstm()(features if len(shape) > 1 else L.RepeatVector(2)(features))

    network, x = connected([shape], connect), np.abs(normal(6, *shape)).clip(0, 3)
    np.testing.assert_allclose(
        lstmext.load(saved(network, tmp_path / "model.keras"))(x)[0], predict(network, x), atol=1e-5
    )


def test_before_keras_3_16_a_query_that_sees_nothing_gets_the_mean_of_the_values(tmp_path):
    network = connected([STEPS, OTHER_TOKENS], lambda x, j: L.Attention()([lstm()(x), embedded(j)]))
    xs, table = inputs_for(network), next(one for one in network.weights if one.name == "embeddings").numpy()
    y = lstmext.load(from_release("3.15.0", saved(network, tmp_path / "model.keras")))(tuple(xs))[0]
    np.testing.assert_allclose(y[:-1], predict(network, xs)[:-1], atol=1e-5)
    np.testing.assert_allclose(y[-1], np.tile(table[0], (4, 1)), atol=1e-6)


def test_a_mask_that_attention_may_have_removed_is_refused(tmp_path):
    network = connected([TOKENS], lambda i: L.Concatenate()([heads()(y := embedded(i), y), lstm()(y)]))
    with pytest.raises(ModelError, match="MultiHeadAttention removes it"):
        lstmext.load(saved(network, tmp_path / "model.keras"))


def test_weights_as_an_output_need_a_fixed_length(tmp_path):
    network = connected([(None, 4)], NETWORKS["its weights"][1])
    with pytest.raises(ModelError, match="pairs every step with every other, and gives a number for each pair"):
        lstmext.load(saved(network, tmp_path / "model.keras"))


def test_a_category_is_masked_before_it_is_rounded(tmp_path):
    network, x = connected([STEPS], lambda x: lstm()(embedded(x[..., 0]))), np.abs(normal(2, 4, 4))
    x[..., 0] = [1, 0.5, 0, 2]
    y = lstmext.load(saved(network, tmp_path / "model.keras"))(x)[0]
    np.testing.assert_allclose(y, predict(network, x), atol=1e-5)
