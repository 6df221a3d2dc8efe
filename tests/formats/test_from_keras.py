"""Live Keras models, with code of the user's own in them."""

import numpy as np
import pytest
from keras_models import QUIET, TOKENS, L, X, build, connected, keras, lstm, ops, predict, randomised

import lstmext
from lstmext import InputError, ModelError
from lstmext.keras import saving

from builders import normal

pytestmark = QUIET
LONGER = normal(2, 11, 4)


class Pool(L.Layer):
    def build(self, shape):
        self.score = self.add_weight(shape=(shape[-1], 1))

    def call(self, x):
        return ops.sum(x * ops.softmax(ops.tanh(ops.dot(x, self.score)), axis=1), axis=1)


class Block(L.Layer):
    def __init__(self):
        super().__init__()
        self.inner, self.drop, self.pool = lstm(), L.Dropout(0.5), Pool()

    def call(self, x, training=None):
        return self.pool(self.drop(self.inner(x), training=training))


class Doubled(L.Layer):
    def __init__(self):
        super().__init__()
        self.supports_masking = True

    def call(self, x):
        return 2 * x


class MaskedSum(L.Layer):
    def call(self, x, mask=None):
        return ops.sum(x * ops.expand_dims(ops.cast(mask, "float32"), -1), axis=1, keepdims=True)

    def compute_mask(self, x, mask=None):
        return None


class Subclass(keras.Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.inner, self.head = L.Bidirectional(L.LSTM(3)), L.Dense(2)

    def call(self, x):
        return 3 * self.head(self.inner(x))


def assert_gives(model, net, x):
    np.testing.assert_allclose(model(x)[0], predict(net, x), atol=1e-5, rtol=1e-5, strict=True)


def any_length_of(net):
    """The same layers, with no Input to fix their length."""
    return lambda x: keras.Sequential(net.layers[not isinstance(net, keras.Sequential) :])(x)


OWN_CODE = {
    "none": lambda: [L.LSTM(4), L.Dense(1)],
    "a Lambda": lambda: [L.LSTM(4), L.Lambda(lambda y: 100 * y)],
    "a slice": lambda: [lstm(), L.Lambda(lambda y: y[:, -1])],
    "weights": lambda: [lstm(), Pool(), L.Dense(2)],
    "layers": lambda: [Block()],
    "a model": lambda: [keras.Sequential([lstm(), Pool()]), L.Dense(2)],
    "each step": lambda: [lstm(), L.TimeDistributed(L.Lambda(lambda y: y * y))],
    "a mask that passes": lambda: [L.Masking(), Doubled(), L.LSTM(4)],
    "a mask that is read": lambda: [L.Embedding(9, 4, mask_zero=True), MaskedSum(), L.LSTM(3)],
}


@pytest.mark.parametrize("functional", [False, True])
@pytest.mark.parametrize("name", OWN_CODE)
def test_code_that_uses_keras_alone_needs_no_export_and_takes_any_length(name, functional, monkeypatch):
    monkeypatch.setattr(saving, "as_exported", None)
    net = build(OWN_CODE[name](), functional)
    model = lstmext.from_keras(net)
    is_text = model.inputs[0].kind == "tokens"
    assert model.inputs[0].steps == (None if is_text else 6)
    assert_gives(model, net, TOKENS if is_text else X)
    assert_gives(model, any_length_of(net), np.tile(TOKENS, 2) if is_text else LONGER)


def test_code_that_reads_the_length_keeps_to_it():
    net = build([lstm(), L.Lambda(lambda y: ops.sum(y, axis=1) / y.shape[1])], True)
    assert_gives(model := lstmext.from_keras(net), net, X)
    with pytest.raises(InputError, match="6 steps"):
        model(LONGER)


@pytest.mark.parametrize(
    "last", [lambda: L.Lambda(lambda y: y.exp(), output_shape=(4,)), lambda: L.Dense(2, lambda y: y * ops.tanh(y))]
)
def test_other_code_is_exported(last):
    net = build([L.LSTM(4), last()], False)
    assert_gives(lstmext.from_keras(net), net, X)


def test_a_subclass_needs_an_example():
    with pytest.raises(InputError, match="needs an example"):
        lstmext.from_keras(net := Subclass())
    assert_gives(lstmext.from_keras(net, X), net, LONGER)
    with pytest.raises(InputError, match="fails on the example"):
        lstmext.from_keras(net, normal(2, 6, 5))


def test_several_inputs_and_outputs():
    def connect(series, static):
        y = L.Concatenate()([Pool()(lstm()(series)), static])
        return [L.Dense(1)(y), L.Lambda(lambda y: y + 1)(y)]

    net, xs = connected([(6, 4), (2,)], connect), [X, normal(3, 2)]
    for found, wanted in zip(lstmext.from_keras(net)(xs)[0], predict(net, xs), strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-5)


def test_inputs_keep_their_keys_and_their_order():
    class Pair(Subclass):
        def call(self, x):
            return self.head(self.inner(x["query"])) - 2 * self.head(self.inner(x["doc"]))

    query, doc = keras.Input((6, 4)), keras.Input((6, 4))
    functional = keras.Model({"query": query, "doc": doc}, L.LSTM(3)(query) - 2 * L.LSTM(3)(doc))
    given = {"query": X, "doc": normal(3, 6, 4, seed=5)}
    assert_gives(lstmext.from_keras(functional), functional, given)
    assert_gives(model := lstmext.from_keras(net := Pair(), given), net, given)
    np.testing.assert_array_equal(model(tuple(given.values()))[0], model(given)[0])


def test_a_branch_on_the_data_is_refused():
    class Damper(L.Layer):
        def call(self, x):
            return x / 100 if float(x.abs().max()) > 50 else x

        def compute_output_shape(self, shape):
            return shape

    with pytest.raises(ModelError, match=r"reads a tensor in Python.*test_from_keras\.py"):
        lstmext.from_keras(net := build([Damper(), L.LSTM(4)], False))
    assert net.training


def test_a_stateful_model_keeps_its_state():
    layer = L.LSTM(4, stateful=True)
    net = randomised(keras.Sequential([keras.Input((1, 4), batch_size=1), layer, L.Lambda(lambda y: y + 1)]))
    wanted = [predict(net, step[None, None]) for step in LONGER[0]]
    before = [state.numpy().copy() for state in layer.states]
    stream = lstmext.from_keras(net).stream()
    np.testing.assert_equal([state.numpy() for state in layer.states], before)
    np.testing.assert_allclose([stream.step(step[None]) for step in LONGER[0]], wanted, atol=1e-5)


def test_a_reading_that_differs_is_refused(monkeypatch):
    net, other = (build([L.LSTM(4, activation=name)], False) for name in ("tanh", "relu"))
    wrong = saving.as_saved(keras.Sequential([keras.Input((6, 4), name="x"), *other.layers]))
    net = keras.Sequential([keras.Input((6, 4), name="x"), *net.layers])
    for way in ("as_saved", "as_exported"):
        monkeypatch.setattr(saving, way, lambda *_: wrong)
    with pytest.raises(ModelError, match="on random inputs, the model that was read differs from it"):
        lstmext.from_keras(net)


def test_refusals():
    with pytest.raises(ModelError, match="across the batch"):
        lstmext.from_keras(build([L.LSTM(4), L.Lambda(lambda y: y - ops.mean(y, axis=0))], False))
    with pytest.raises(ModelError, match="another result at each call"):
        lstmext.from_keras(connected([(6, 4)], lambda x: L.Dropout(0.5)(L.LSTM(9)(x), training=True)), X)
    with pytest.raises(InputError, match="must be a Keras model, not a str"):
        lstmext.from_keras("model.keras")


@pytest.mark.parametrize("kind", ["Lambda", "Pool", "Pool in an .h5", "Subclass"])
def test_the_advice_in_a_refusal_works_as_it_is_printed(kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    net = (
        Subclass()
        if kind == "Subclass"
        else build([lstm(), L.Lambda(lambda y: 2 * y) if kind == "Lambda" else Pool()], True)
    )
    predict(net, X)
    net.save(path := "m.h5" if "h5" in kind else "m.keras")
    with pytest.raises(ModelError) as refusal:
        lstmext.load(path)
    lines = [line.strip() for line in str(refusal.value).splitlines()[-2:]]
    exec("\n".join(lines), globals() | {"path": path, "example": X})
    assert_gives(lstmext.load("model.npz"), net, X)
