"""What `select` means in a Keras file, what it refuses, and which is suggested."""

import warnings

import numpy as np
import pytest
from keras_models import (
    QUIET,
    TOKENS,
    L,
    X,
    assert_matches,
    build,
    keras,
    lstm,
    ops,
    predict,
    randomised,
    saved,
    without_config,
)

import lstmext
from lstmext import ModelError

pytestmark = QUIET


def refusal(path):
    with pytest.raises(ModelError) as caught:
        lstmext.load(path)
    return caught.value


@pytest.mark.parametrize("form", ["model.keras", "model.weights.h5"])
@pytest.mark.parametrize("word", ["leaky_relu", "hard_sigmoid", "elu", "relu6", "gelu", "silu", "selu"])
def test_a_word_means_what_keras_means(tmp_path, word, form):
    model = build([lstm(name="core"), L.Activation(word)], False)
    assert_matches(saved(model, tmp_path / form), model, select=f"core,{word}")


@pytest.mark.parametrize("form", ["model.keras", "model.weights.h5"])
@pytest.mark.parametrize("word", ["mean", "max", "flatten"])
def test_a_word_over_time(tmp_path, word, form):
    layer = {"mean": L.GlobalAveragePooling1D, "max": L.GlobalMaxPooling1D, "flatten": L.Flatten}[word](name="over")
    model = build([lstm(name="core"), layer, L.Dense(2, name="head")], False)
    assert_matches(saved(model, tmp_path / form), model, select=f"core,{word},head")


@pytest.mark.parametrize("form", ["model.weights.h5", "model.h5"])
def test_weights_alone_may_be_other_cells_and_norms(tmp_path, form):
    layers = [
        L.BatchNormalization(name="a"),
        L.GRU(3, return_sequences=True, name="b"),  # whose kernel, 4 x 9, is followed by one of 3 x 12, as in an LSTM
        L.Bidirectional(L.GRU(4, return_sequences=True, reset_after=False), name="c"),
        L.LayerNormalization(name="layer_norm"),
        L.SimpleRNN(2, name="d"),
    ]
    path = saved(model := build(layers, False), tmp_path / form)
    assert_matches(without_config(path) if form == "model.h5" else path, model, select="a,b,c,layer_norm,d,final")


def test_any_layer_of_one_input_may_be_selected(tmp_path):
    stretch = [
        L.Conv1D(3, 2, name="a"),
        keras.Sequential([lstm()], name="b"),
        L.Flatten(name="c"),
        L.Dense(2, name="d"),
    ]
    path = saved(build([L.Softmax(axis=[1, 2]), *stretch], True), tmp_path / "model.keras")
    assert refusal(path).suggestion == "a,b,c,d"
    assert_matches(path, keras.Sequential(stretch), select="a,b,c,d")


def test_a_first_dense_without_bias_is_no_embedding(tmp_path):
    model = build([L.Dense(5, use_bias=False), lstm()], False)
    assert_matches(saved(model, tmp_path / "model.weights.h5"), model, select="dense,lstm")


def normalised():
    return [lstm(name="core"), L.Dropout(0.5), L.BatchNormalization(name="norm"), L.Dense(2, name="head")]


@pytest.mark.parametrize("functional", [False, True])
def test_a_skipped_layer_is_named(tmp_path, functional):
    with pytest.raises(ModelError, match=r"skips norm \(BatchNormalization\), which"):
        lstmext.load(saved(build(normalised(), functional), tmp_path / "model.keras"), select="core,final,head")


def test_a_skipped_layer_is_named_among_weights_alone(tmp_path):
    model = build(normalised(), False)
    with pytest.raises(ModelError, match=r"skips norm \(4, 4, 4, 4\), which may lie between"):
        lstmext.load(saved(model, tmp_path / "model.weights.h5"), select="core,head")
    with pytest.raises(ModelError, match=r"skips norm \(4, 4, 4, 4\), which"):
        lstmext.load(without_config(saved(model, tmp_path / "model.h5")), select="core,head")


def test_another_branch_is_not_skipped(tmp_path):
    x = keras.Input((6, 4))
    y = lstm(name="core")(x)
    model = keras.Model(x, [L.Lambda(ops.sin)(L.Dense(3)(y)), L.Dense(2, name="head")(L.Dropout(0.5)(y))])
    path = saved(model, tmp_path / "model.keras")
    with warnings.catch_warnings(action="error"):
        lstmext.load(path, select="core,head")
    assert refusal(path).suggestion == "core"


@pytest.mark.parametrize("functional", [False, True])
def test_the_suggestion_is_the_unbroken_stretch_around_the_lstm(tmp_path, functional):
    stretch = [L.Dense(3, name="in"), lstm(name="low"), L.Dropout(0.5), L.LSTM(3, name="high"), L.Dense(2, name="out")]
    model = build([L.Conv1DTranspose(4, 1), *stretch, L.Lambda(ops.sin), L.Dense(1)], functional)
    path = saved(model, tmp_path / "model.keras")
    assert refusal(path).suggestion == "in,low,high,out"
    assert_matches(path, keras.Sequential(stretch), select="in,low,high,out")


@pytest.mark.parametrize("form", ["model.weights.h5", "model.h5"])
def test_the_suggestion_for_weights_alone_has_the_head(tmp_path, form):
    model = build([L.Embedding(9, 5), L.Bidirectional(lstm(3)), lstm(7), L.Dense(3), L.Dense(2)], False)
    path = saved(model, tmp_path / form)
    path = without_config(path) if form == "model.h5" else path
    words = refusal(path).suggestion.split(",")
    assert [word for word in words if word.isupper()] == ["POOLING", "ACTIVATION", "ACTIVATION"]
    with pytest.raises(ModelError, match="POOLING stands for what the file does not record"):
        lstmext.load(path, select=",".join(words))
    filled = [{"POOLING": "all", "ACTIVATION": "identity"}.get(word, word) for word in words]
    assert_matches(path, model, TOKENS, select=",".join(filled))


def test_no_head_is_suggested_where_another_layer_may_come_first(tmp_path):
    error = refusal(saved(build(normalised(), False), tmp_path / "model.weights.h5"))
    assert error.suggestion == "lstm"
    error = refusal(saved(build([lstm(), L.Conv1D(4, 1), L.Dense(2)], False), tmp_path / "model.weights.h5"))
    assert error.suggestion == "lstm" and "not supported: conv1d (1)" in str(error)


def test_a_suggestion_is_not_ambiguous(tmp_path):
    model = build([lstm(name="lstm_1"), lstm(name="lstm")], False)
    path = saved(model, tmp_path / "model.weights.h5")
    error = refusal(path)
    assert not hasattr(error, "suggestion") and "ambiguous" in str(error)


@pytest.mark.parametrize("has_lstm", [False, True])
def test_a_refusal_counts_every_kind_within_a_screen(tmp_path, has_lstm):
    others = [*(L.Lambda(ops.sin) for _ in range(90)), L.Conv1DTranspose(4, 1)]
    others += [keras.Sequential([L.Conv1DTranspose(4, 1), L.Dense(2, "sparsemax")])]
    message = str(refusal(saved(build([lstm()] * has_lstm + others, False), tmp_path / "model.keras")))
    assert "Lambda (90), Conv1DTranspose (2), the activation 'sparsemax' (1)" in message
    assert len(message) < 24 * 100


@pytest.mark.parametrize("form", ["model.weights.h5", "model.h5"])
def test_settings_give_weights_alone_what_the_file_lacks(tmp_path, form):
    both = L.Bidirectional(L.LSTM(3, activation="relu", return_sequences=True), merge_mode="sum", name="both")
    top = L.GRU(4, recurrent_activation="hard_sigmoid", go_backwards=True, name="top")
    norm, head = L.LayerNormalization(epsilon=0.1, name="layer_norm"), L.Dense(2, "tanh", name="head")
    model = build([both, top, norm, head, L.LeakyReLU(0.4)], False)
    path = saved(model, tmp_path / form)
    path = without_config(path) if form == "model.h5" else path
    select = """both:activation=relu:merge_mode=sum, top:recurrent_activation=hard_sigmoid:go_backwards=True
        :return_sequences=False, layer_norm:epsilon=0.1, head:activation=tanh, leaky_relu:negative_slope=0.4"""
    assert_matches(path, model, select=select)
    with pytest.raises(ModelError, match="the setting eps, but its settings are epsilon"):
        lstmext.load(path, select=select.replace("epsilon", "eps"))


def test_a_selected_decoder_needs_its_state(tmp_path):
    x = keras.Input((6, 4))
    _, *state = L.LSTM(3, return_state=True)(x)
    model = randomised(keras.Model(x, lstm(3, name="decoder")(x, initial_state=state)))
    decoder = lstmext.load(saved(model, tmp_path / "model.keras"), select="decoder")
    with pytest.raises(lstmext.InputError, match=r"computes the initial state.*state="):
        decoder(X)
    given = [part[None] for part in predict(keras.Model(x, state), X)]
    np.testing.assert_allclose(decoder(X, given)[0], predict(model, X), atol=1e-6)


def test_a_masked_layer_that_is_unrolled_is_refused_where_back_ends_differ(tmp_path):
    model = build([L.Masking(), L.Bidirectional(lstm(unroll=True))], False)
    assert "depends on Keras's back end" in str(refusal(saved(model, tmp_path / "model.keras")))
    model = build([L.Masking(), lstm(unroll=True)], False)
    assert_matches(saved(model, tmp_path / "model.keras"), model)
