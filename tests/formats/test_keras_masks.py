"""Masks go where Keras sends them, and no further."""

import pytest
from keras_models import QUIET, L, assert_same, connected, from_release, keras, lstm, ops, saved, through

import lstmext
from lstmext import ModelError

from builders import spec_of

pytestmark = QUIET

STEPS, TOKENS, VECTOR = (6, 4), ("tokens", 6), (4,)


def masked(*layers, value=0.0):
    return [STEPS], lambda x: through(x, L.Masking(value), *layers)


def embedded(tokens):
    return L.Embedding(9, 4, mask_zero=True)(tokens)


def merged(merge):
    """Of two masks, of one mask twice, and of a mask and none."""

    def connect(tokens, x):
        a, b = embedded(tokens), L.Dense(4)(L.Masking()(x))
        return [lstm(2)(merge()(pair)) for pair in ([a, b], [a, L.Dense(4)(a)], [x, a], [b, x])]

    return lambda: ([TOKENS, STEPS], connect)


def shown(x):
    return ops.any(ops.not_equal(x, 0), axis=-1)


def attention(tokens):
    scores = L.Reshape((6,))(L.Dense(1)(y := lstm()(embedded(tokens))))
    weights = L.Softmax()(scores, mask=ops.not_equal(tokens, 0))
    return [weights, L.Dot(1)([weights, y])]


def decoder(tokens, vector, **options):
    states = [L.Dense(4)(vector), L.Dense(4)(vector)]
    return [layer(embedded(tokens), initial_state=states, **options) for layer in (lstm(), L.LSTM(4))]


def nested(tokens):
    front = keras.Sequential([keras.Input((6,)), L.Embedding(9, 4, mask_zero=True), L.Dense(4)])
    back = keras.Model(x := keras.Input(STEPS), L.GRU(3, return_sequences=True)(x))
    return back(front(tokens))


MASKED = {
    "two layers": lambda: masked(lstm(), L.Bidirectional(lstm()), L.GRU(3)),
    "backwards into another": lambda: masked(lstm(go_backwards=True), lstm()),
    "another value": lambda: masked(L.Dense(3), lstm(), value=1.0),
    "zeroes what it hides": lambda: masked(L.Conv1D(3, 2), lstm(), value=1.0),
    "through norms": lambda: masked(
        L.BatchNormalization(), L.LayerNormalization(), L.PReLU(), L.UnitNormalization(), lstm()
    ),
    "through scalings": lambda: masked(L.Rescaling(2.0, 1.0), L.Normalization(), lstm()),
    "through each step": lambda: masked(L.TimeDistributed(L.Dense(3)), lstm()),
    "ended by reshaping": lambda: masked(L.Dense(3), L.Reshape((6, 3)), lstm()),
    "zeros": lambda: masked(lstm(zero_output_for_mask=True), L.Dense(2)),
    "zeros at the end": lambda: masked(L.LSTM(3, zero_output_for_mask=True)),
    "zeros at the start": lambda: masked(L.GRU(3, zero_output_for_mask=True, go_backwards=True)),
    "a stack": lambda: masked(L.RNN([L.LSTMCell(3), L.GRUCell(2)], return_sequences=True)),
    "a mean": lambda: masked(L.Dense(3), L.GlobalAveragePooling1D(), L.RepeatVector(2), lstm()),
    "a maximum": lambda: masked(L.Bidirectional(lstm()), L.GlobalMaxPooling1D()),
    "made late": lambda: ([STEPS], lambda x: through(x, L.Dense(2, use_bias=False), L.Masking(), lstm())),
    "dropped by an embedding": lambda: ([TOKENS], lambda x: through(x, L.Masking(), L.Embedding(9, 4), lstm())),
    "ended by an operation": lambda: ([TOKENS], lambda tokens: lstm()(embedded(tokens) * 2)),
    "given, then passed on": lambda: ([STEPS], lambda x: lstm()(L.BatchNormalization()(lstm()(x, mask=shown(x))))),
    "given to a norm": lambda: ([STEPS], lambda x: lstm()(L.BatchNormalization()(x, mask=shown(x)))),
    "given over another": lambda: ([STEPS], lambda x: lstm()(L.Masking(1.0)(x), mask=shown(x))),
    "a comparison": lambda: ([STEPS], lambda x: lstm()(x, mask=ops.logical_not(x[..., 0] > 0.2))),
    "cast to integers": lambda: (
        [STEPS],
        lambda x: lstm()(x) * ops.cast(ops.cast(x > 0.2, "int32"), "float32"),
    ),
    "along features": lambda: ([(4, 4)], lambda x: lstm()(x, mask=ops.all(ops.not_equal(x, 1), axis=1))),
    "attention": lambda: ([TOKENS], attention),
    "a decoder": lambda: ([TOKENS, VECTOR], decoder),
    "a decoder that is given one": lambda: ([TOKENS, VECTOR], lambda i, v: decoder(i, v, mask=ops.not_equal(i, 0))),
    "times its mirror image": lambda: (
        [STEPS],
        lambda x: lstm()(L.Multiply()([L.Masking()(x), L.Masking()(ops.flip(x, 1))])),
    ),
    "nested": lambda: ([TOKENS], nested),
    "along time": lambda: ([TOKENS, STEPS], lambda i, x: lstm()(L.Concatenate(axis=1)([embedded(i), x]))),
    **{merge.__name__: merged(merge) for merge in (L.Add, L.Multiply, L.Maximum, L.Concatenate)},
}


@pytest.mark.parametrize("name", MASKED)
def test_matches_keras(tmp_path, name):
    network = connected(*MASKED[name]())
    assert_same(network, [saved(network, tmp_path / "model.keras")])


def test_a_mask_passes_a_recurrent_layer_until_3_16_and_is_in_doubt_after_it(tmp_path):
    low = lstm(name="low")
    low.supports_masking = True
    network = connected(*masked(low, lstm(name="high")))
    assert_same(network, [from_release("3.15.0", saved(network, tmp_path / "model.keras"))])
    with pytest.raises(ModelError, match=r"'high' \(LSTM\): its mask is in doubt.*3\.17\.0 saved this"):
        lstmext.load(from_release("3.17.0", tmp_path / "model.keras"))
    network = connected(*masked(lstm(), L.Dense(2)))
    assert_same(network, [from_release("3.17.0", saved(network, tmp_path / "model.keras"))])


def test_a_merge_ended_a_mask_until_3_4(tmp_path):
    merge = L.Add()
    merge.supports_masking = False
    network = connected([TOKENS], lambda tokens: lstm()(merge([embedded(tokens), embedded(tokens)])))
    assert_same(network, [from_release("3.3.3", saved(network, tmp_path / "model.keras"))])


def test_a_mask_that_keras_lays_across_the_scores_is_refused(tmp_path):
    network = connected([(4, 4)], lambda x: lstm()(L.Softmax()(L.Masking()(x))))
    with pytest.raises(ModelError, match="not a truth value for each score"):
        lstmext.load(saved(network, tmp_path / "model.keras"))


def test_a_mask_costs_one_stage(tmp_path):
    network = connected(*masked(L.LSTM(3), value=-1.0))
    nodes = spec_of(lstmext.load(saved(network, tmp_path / "model.keras"))).nodes
    assert [type(node.stage).__name__ for node in nodes] == ["Input", "Mask", "Recurrent", "Final"]
