"""Fresh Keras 3 models, run on PyTorch."""

import numpy as np
import pytest
from keras_models import (
    QUIET,
    TOKENS,
    L,
    X,
    assert_matches,
    build,
    from_release,
    keras,
    lstm,
    predict,
    randomised,
    saved,
)

import lstmext
from lstmext import ModelError

from builders import assert_close, lstmext_command, normal, spec_of

pytestmark = QUIET

UNDERSTOOD = {
    "head": lambda: [L.Dense(5, "elu"), lstm(), L.Dropout(0.5), L.LSTM(9), L.Dense(3, use_bias=False), L.Softmax()],
    "eleven layers": lambda: [lstm(name=f"layer{20 - n}") for n in range(11)],
    "activations": lambda: [
        lstm(activation="softsign", recurrent_activation="hard_sigmoid", use_bias=False),
        L.TimeDistributed(L.Dense(3, "leaky_relu")),
        L.LeakyReLU(0.4),
        L.ELU(0.5),
        L.Activation("softplus"),
        L.ReLU(0.7),
    ],
    "merges": lambda: [*(L.Bidirectional(lstm(), mode) for mode in ("sum", "ave")), L.Bidirectional(L.LSTM(3), "mul")],
    "unequal halves": lambda: [L.Bidirectional(lstm(), backward_layer=lstm(3, go_backwards=True, use_bias=False))],
    "swapped halves": lambda: [L.Bidirectional(lstm(go_backwards=True), backward_layer=lstm())],
    "backwards": lambda: [lstm(go_backwards=True), lstm(3), L.LSTM(2, go_backwards=True)],
    "mask": lambda: [L.Masking(), L.Dense(3), lstm(), L.Dense(2, "sigmoid")],
    "mask, both ways": lambda: [L.Masking(), L.Bidirectional(lstm()), L.TimeDistributed(L.Dense(2))],
    "mask, backwards": lambda: [L.Masking(), lstm(go_backwards=True)],
    "mask_zero": lambda: [L.Embedding(9, 4, mask_zero=True), L.Bidirectional(L.LSTM(3)), L.Dense(1, "sigmoid")],
}


@pytest.mark.parametrize(("functional", "suffix"), [(False, ".keras"), (True, ".keras"), (False, ".h5")])
@pytest.mark.parametrize("name", UNDERSTOOD)
def test_matches_keras(tmp_path, name, functional, suffix):
    model, x = build(UNDERSTOOD[name](), functional), TOKENS if name == "mask_zero" else X
    model.save(path := tmp_path / f"model{suffix}")
    np.testing.assert_allclose(lstmext.load(path)(x)[0], predict(model, x), atol=2e-6, strict=True)


def test_select_must_say_whether_a_lost_mask_reaches_a_layer(tmp_path):
    model = build([L.Masking(name="mask"), lstm(name="low"), L.Bidirectional(lstm(), name="high")], False)
    model.save(path := tmp_path / "model.keras")
    model.get_layer("low").supports_masking = True
    with pytest.raises(ModelError, match=r"loses the mask between 'low' and 'high'.*high:mask=False.*high:mask=True"):
        lstmext.load(path := from_release("3.16.0", path), select="mask,low,high")
    assert_matches(path, model, select="mask,low,high:mask=True")
    np.testing.assert_allclose(
        lstmext.load(path, select="mask,low,high:mask=False")(X)[0], lstmext.load(path)(X)[0], atol=1e-6
    )


def test_state_inputs_and_outputs(tmp_path):
    inputs = [keras.Input((None, 4)), keras.Input((3,)), keras.Input((3,))]
    y, h, c = lstm(3, return_state=True)(inputs[0], initial_state=inputs[1:])
    model = randomised(keras.Model(inputs, [L.Dense(2)(y), h, c]))
    model.save(tmp_path / "model.keras")
    h0, c0 = normal(2, 1, 3, 3)
    y, h, c = predict(model, [X, h0[0], c0[0]])
    assert_close(lstmext.load(tmp_path / "model.keras")(X, (h0, c0)), (y, (h[None], c[None])), 1e-6)


@pytest.mark.parametrize("head", [False, True])
def test_the_final_h_may_go_on(tmp_path, head):
    x = keras.Input((6, 4))
    h = lstm(return_state=True)(x)[1]
    model = randomised(keras.Model(x, L.Dense(2)(h) if head else h))
    model.save(tmp_path / "model.keras")
    np.testing.assert_allclose(lstmext.load(tmp_path / "model.keras")(X)[0], predict(model, X), atol=1e-6, strict=True)


def test_an_encoder_gives_its_last_h_and_every_state(tmp_path):
    x = keras.Input((6, 4))
    low, *below = lstm(return_state=True)(x)
    model = randomised(keras.Model(x, [*below, *L.LSTM(4, return_state=True)(low)[1:]]))
    h0, c0, h1, c1 = predict(model, X)
    got = lstmext.load(saved(model, tmp_path / "model.keras"))(X)
    assert_close(got, (h1, (np.stack([h0, h1]), np.stack([c0, c1]))), 1e-6)


def test_tokens_must_reach_an_embedding_unchanged(tmp_path):
    keras.Sequential([keras.Input((6,)), L.Masking(1), L.Embedding(9, 4), lstm()]).save(tmp_path / "model.keras")
    with pytest.raises(ModelError, match="must go straight"):
        lstmext.load(tmp_path / "model.keras")


def test_select_does_not_apply_a_layers_activation_twice(tmp_path):
    build([L.LSTM(3, name="core"), L.Dense(1, "sigmoid", name="out")], False).save(tmp_path / "model.keras")
    with pytest.raises(ModelError, match="'sigmoid', but the layer before it applies that itself"):
        lstmext.load(tmp_path / "model.keras", select="core,final,out,sigmoid")


def test_weights_alone_need_select(tmp_path):
    layers = [L.Embedding(9, 4, name="words"), L.Bidirectional(lstm(), name="both"), L.LSTM(3, name="top")]
    model, path = build([*layers, L.Dense(2, "softmax", name="out")], False), tmp_path / "model.weights.h5"
    model.save_weights(path)
    with pytest.raises(ModelError, match=r"does not record how its layers connect.*dense \(3 x 2, 2\)"):
        lstmext.load(path)
    for select in ("embedding,bidirectional,lstm,final,dense,softmax", "words,both,top,final,out,softmax"):
        np.testing.assert_allclose(lstmext.load(path, select=select)(TOKENS)[0], predict(model, TOKENS), atol=1e-6)


def test_weights_alone_do_not_lose_a_mask(tmp_path):
    (model := build([L.Masking(), L.LSTM(3)], False)).save_weights(path := tmp_path / "model.weights.h5")
    with pytest.raises(ModelError, match="select='masking,lstm'"):
        lstmext.load(path)
    with pytest.raises(ModelError, match="select skips masking"):
        lstmext.load(path, select="lstm,final")
    x = X * (np.arange(X.shape[1]) < 2)[:, None]
    np.testing.assert_allclose(lstmext.load(path, select="masking,lstm,final")(x)[0], predict(model, x), atol=1e-6)


def test_weights_alone_do_not_show_whether_their_keras_kept_a_mask(tmp_path):
    build([L.Embedding(9, 4, mask_zero=True), lstm(), L.LSTM(3)], False).save_weights(tmp_path / "model.weights.h5")
    with pytest.raises(ModelError, match="lstm_1:mask=False"):
        lstmext.load(tmp_path / "model.weights.h5", select="embedding:mask_zero=True,lstm,lstm_1,final")


def test_a_name_that_is_another_layers_group_is_ambiguous(tmp_path):
    build([lstm(name="lstm_1"), lstm(name="lstm_2")], False).save_weights(tmp_path / "model.weights.h5")
    with pytest.raises(ModelError, match="ambiguous"):
        lstmext.load(tmp_path / "model.weights.h5", select="lstm_1")


class Dense(L.Dense):
    def call(self, x):
        return 2 * super().call(x)


REFUSED = {
    "custom layer": (lambda x, y: Dense(4)(y), r"test_keras\.Dense is not supported"),
    "other layer": (lambda x, y: L.Conv1DTranspose(2, 1)(y), "Conv1DTranspose is not supported"),
    "activation": (lambda x, y: L.Dense(4, "sparsemax")(y), "'sparsemax' is not supported"),
    "setting": (lambda x, y: L.Softmax(axis=[1, 2])(y), "across steps and features at once"),
    "dropout at inference": (lambda x, y: L.Dropout(0.5)(y, training=True), "called with training"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_near_miss_is_refused_and_select_lifts_the_lstm_out(tmp_path, name):
    (connect, message), x = REFUSED[name], keras.Input((6, 4))
    y = lstm(name="core")(x)
    randomised(keras.Model(x, connect(x, y))).save(tmp_path / "model.keras")
    with pytest.raises(ModelError, match=f"{message}.*--select core"):
        lstmext.load(tmp_path / "model.keras")
    got = lstmext.load(tmp_path / "model.keras", select="core")(X)[0]
    np.testing.assert_allclose(got, predict(keras.Model(x, y), X), atol=1e-6)


@pytest.mark.parametrize("form", ["model.keras", "model.h5"])
@pytest.mark.parametrize("tokens", [False, True])
def test_an_explicit_mask(tmp_path, tokens, form):
    x = keras.Input((6,), dtype="int32") if tokens else keras.Input((6, 4))
    mask = keras.ops.not_equal(x, 2) if tokens else keras.ops.any(keras.ops.not_equal(x, 0), axis=-1)
    y = lstm(name="low")((L.Embedding(9, 4, name="in") if tokens else L.Dense(3, name="in"))(x), mask=mask)
    model = randomised(keras.Model(x, L.Bidirectional(lstm(), name="high")(y, mask=mask)))
    for select in (None, "in,low,high"):
        assert_matches(saved(model, tmp_path / form), model, TOKENS if tokens else X, select=select)
    with pytest.raises(ModelError, match="write low:mask=False"):
        lstmext.load(tmp_path / form, select="low")
    assert not spec_of(lstmext.load(tmp_path / form, select="low:mask=False")).layers[0].masked


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("argument", ["mask", "initial_state"])
def test_a_constant_argument_must_serve_every_row(tmp_path, argument, rows):
    x, constant = keras.Input((6, 4), rows), keras.ops.convert_to_tensor(np.float32([[1, 0] * 3] * rows))
    value = constant > 0 if argument == "mask" else [constant, 2 * constant]
    path = saved(model := randomised(keras.Model(x, lstm(6)(x, **{argument: value}))), tmp_path / "model.keras")
    if rows == 1:
        assert_matches(path, model, X[:1])
    else:
        with pytest.raises(ModelError, match="not the same for every step and row"):
            lstmext.load(path)


def test_every_stepwise_layer_passes_a_mask(tmp_path):
    noise = [L.Dropout(0.5), L.SpatialDropout1D(0.5), L.AlphaDropout(0.5), L.GaussianDropout(0.5), L.GaussianNoise(1)]
    functions = [L.Dense(4), L.LeakyReLU(), L.ELU(), L.Activation("softmax"), L.ReLU()]
    model = build([L.Masking(), L.Identity(), L.ActivityRegularization(0.1), *noise, *functions, lstm()], False)
    assert_matches(saved(model, tmp_path / "model.keras"), model)


@pytest.mark.parametrize("wrap", [lambda layer: layer, lambda layer: keras.Sequential([layer])])
def test_a_stateful_model_carries_its_state_through_a_table_and_a_forecast(wrap, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    layers = [keras.Input(batch_shape=(1, 3, 1)), wrap(L.LSTM(4, stateful=True)), L.Dense(1)]
    model, x = randomised(keras.Sequential(layers)), X.reshape(-1, 1)[:12] + 1
    lstmext.load(saved(model, tmp_path / "m.keras")).save("m.npz")
    wanted = np.concatenate([predict(model, stretch) for stretch in x.reshape(4, 1, 3, 1)])
    np.savetxt("x.csv", x, header="v", comments="")
    lstmext_command("run m.npz x.csv -o y.npy")
    np.testing.assert_allclose(np.load("y.npy")[2::3], wanted, atol=1e-6)
    with pytest.raises(lstmext.InputError, match="stretches of one series"):
        lstmext.load("m.npz").predict(x.reshape(4, 3, 1))
    np.testing.assert_allclose(lstmext.load("m.npz").forecast(x, 1), wanted[-1:], atol=1e-6)
