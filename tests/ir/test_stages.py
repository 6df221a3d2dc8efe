"""Random chains of every stage and cell option."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lstmext
from lstmext import InputError, ModelError

from builders import (
    assert_close,
    assert_matches_reference,
    assert_same_bits,
    model_of,
    normal,
    random_call,
    steps_of,
    time_major,
    torch_weights,
)
from strategies import SLACK, chains, given_on_each_backend


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@given_on_each_backend(chains(), st.integers(0, 4), st.sampled_from([1, 2, 3, 7]), st.booleans(), st.booleans())
def test_matches_the_reference(family, backend, dtype, spec, steps, batch, ragged, batch_first):
    model = model_of(spec, backend, dtype)
    assert_matches_reference(model, *random_call(model, steps, batch, ragged), batch_first, slack=SLACK)


@given(chains())
def test_same_bits_from_a_bundle_for_one_row_and_without_y(tmp_path, spec):
    model = model_of(spec, "simd")
    x, (h0, c0), lengths = random_call(model, 4, 7, ragged=True)
    y, (h, c) = model(x, (h0, c0), lengths=lengths)
    assert_same_bits((y, model.final_state(x, (h0, c0), lengths=lengths)), (y, (h, c)))
    model.save(tmp_path / "model.npz")
    row = lstmext.load(tmp_path / "model.npz", backend="simd")(x[:, 2], (h0[:, 2], c0[:, 2]), lengths=lengths[2])
    assert_same_bits(row, (y[..., 2, :], (h[:, 2], c[:, 2])))


@given_on_each_backend(chains(forward=True))
def test_streams(backend, spec):
    model = model_of(spec, backend)
    x, state, _ = random_call(model, 4, 3)
    y, final = model(x, state)
    stream = model.stream(3, state)
    stream.feed(x[:3])
    assert_close(
        (stream.step(x[3]), stream.state), (steps_of(y, model.outputs, 3), final), 0 if backend == "simd" else 3e-5
    )


@given(chains(forward=True), st.integers(1, 3))
def test_threads_keep_the_bits_of_any_chain(many_threads, spec, batch):
    model = model_of(spec, "simd")
    x, state, lengths = random_call(model, 3000, batch, ragged=batch > 1)
    assert_same_bits(model(x, state, lengths=lengths, threads=3), model(x, state, lengths=lengths, threads=1))


def classifier(**sizes):
    weights = {f"rnn.{name}": value for name, value in torch_weights(**sizes).items()}
    outputs = 7 * (1 + sizes.get("bidirectional", 0))
    return weights | {"embed.weight": normal(11, 5), "fc.weight": normal(4, outputs), "fc.bias": normal(4)}


@pytest.mark.parametrize("select", ["rnn,last,fc", "rnn,fc,last", "rnn,final,fc,softmax", "rnn,mean,fc", "rnn,max"])
def test_a_pooled_top_layer_stores_no_sequence(select):
    model, workspace = time_major(classifier(bidirectional=True), select=select), lstmext.Workspace()
    model(normal(1000, 1, 5), workspace=workspace, threads=1)
    before = workspace.nbytes
    model(normal(30000, 1, 5), workspace=workspace, threads=1)
    assert workspace.nbytes == before


def test_a_lone_matrix_is_an_embedding_only_in_first_place():
    weights = torch_weights() | {"table": normal(11, 5), "head": normal(2, 7)}
    y = time_major(weights, select="table, . ,head")([3.0, 1.0])[0]
    inner = time_major(torch_weights())(weights["table"][[3, 1]])[0]
    np.testing.assert_allclose(y, inner @ weights["head"].T, atol=1e-6)


@pytest.mark.parametrize(
    ("x", "message"),
    [([1, 11], "the token 11, but the embedding has tokens 0..10"), ([-1], "token -1"), ([0.5], "not a whole number")],
)
def test_bad_token(x, message):
    model = time_major(classifier(), select="embed,rnn")
    with pytest.raises(InputError, match=message):
        model(x)
    with pytest.raises(InputError, match=message):
        model.stream().step(x[-1])
    assert_same_bits(model([2, x[-1], np.nan], lengths=1), model([2, 0, 0], lengths=1))


@pytest.mark.parametrize(
    ("select", "message"),
    [
        ("fc", "no LSTM layer"),
        ("rnn,embed", "takes 5 features, but the stage before it gives 7"),
        ("rnn,relu,final", "'final' must directly follow an LSTM"),
        ("last,rnn", "needs a sequence"),
        ("rnn,last,last", "needs a sequence"),
        ("rnn,mish", "the other choices are all, last, final"),
    ],
)
def test_bad_chain(select, message):
    with pytest.raises(ModelError, match=f"(?i){message}"):
        time_major(classifier(), select=select)
