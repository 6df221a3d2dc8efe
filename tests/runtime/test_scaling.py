"""`with_scaling`, judged by scaling the data by hand."""

import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from sklearn import decomposition, pipeline
from sklearn import preprocessing as scalers

import lstmext
from lstmext import InputError
from lstmext.backends.signature import alone_or_all
from lstmext.formats.common.chain import chain_of
from lstmext.ir import stages

from builders import (
    QUANTISED_TOLERANCE,
    each,
    headed_model,
    in_each_precision,
    model_of,
    normal,
    random_call,
    torch_layer,
    torch_model,
)
from generated import Generated
from strategies import networks

RAW = normal(40, 3).astype(float) * [2, 3e6, 0.01] + [150, 9e6, -0.2]
MODEL = headed_model(3, 3, pooled=False)


@pytest.mark.parametrize(
    "scaler",
    [
        scalers.StandardScaler(),
        scalers.StandardScaler(with_mean=False),
        scalers.MinMaxScaler(),
        scalers.MinMaxScaler((-1, 1)),
        scalers.RobustScaler(),
        scalers.MaxAbsScaler(),
        pipeline.make_pipeline(scalers.StandardScaler(), scalers.MinMaxScaler()),
    ],
    ids=repr,
)
@pytest.mark.filterwarnings("error")
def test_scikit_learns_scalers(scaler):
    scaled = scaler.fit_transform(frame := pd.DataFrame(RAW, columns=[*"abc"]))
    y = MODEL.with_scaling(scaler, scaler).predict(frame).astype(float)
    np.testing.assert_allclose(
        scaler.transform(frame.assign(a=y[:, 0], b=y[:, 1], c=y[:, 2])), MODEL(scaled)[0], atol=1e-4
    )


@given(networks())
def test_any_input_and_output_of_a_network(spec):
    model = model_of(spec, "simd", "float64")
    x, state, lengths = random_call(model, 9, 3, ragged=True)
    # Halves and whole numbers come back exactly, so that a mask still finds its value.
    before = [None if port.kind == "tokens" else (np.arange(port.width) % 3, 0.5) for port in model.inputs]
    after = [(3.0, 2 + np.arange(port.width)) for port in model.outputs]
    raw = [
        part if one is None else part.astype(float) * one[1] + one[0] for part, one in zip(each(x), before, strict=True)
    ]
    scaled = model.with_scaling(alone_or_all(before), alone_or_all(after))
    assert (scaled.inputs, scaled.outputs) == (model.inputs, model.outputs)
    unscaled = model.with_scaling(y=alone_or_all(after))
    got, wanted = scaled(alone_or_all(raw), state, lengths=lengths)[0], unscaled(x, state, lengths=lengths)[0]
    for mine, theirs in zip(each(got), each(wanted), strict=True):
        np.testing.assert_allclose(mine, theirs, rtol=1e-9, atol=1e-9)
    x, state, _ = random_call(model, 9, 3)
    for mine, plain, (offset, scale) in zip(each(unscaled(x, state)[0]), each(model(x, state)[0]), after, strict=True):
        np.testing.assert_allclose(mine, plain * scale + offset, rtol=1e-9, atol=1e-9)


def test_bundles_and_pickles_keep_it_and_the_first_model_is_unchanged(tmp_path):
    before, pair = MODEL(RAW)[0], (RAW.mean(0), RAW.std(0))
    (scaled := MODEL.with_scaling(pair, pair)).save(tmp_path / "m.npz")
    for kept in (lstmext.load(tmp_path / "m.npz"), pickle.loads(pickle.dumps(scaled))):
        np.testing.assert_array_equal(kept(RAW)[0], scaled(RAW)[0])
    np.testing.assert_array_equal(MODEL(RAW)[0], before)


@in_each_precision
def test_a_large_feature_does_not_round_the_others_away(tmp_path, precision):
    scale, x = np.array([1e7] + [1] * 127), normal(20, 128)
    torch_model(inputs=128, hidden=128).with_scaling((0, scale)).save(tmp_path / "m.npz")
    later = torch_model(inputs=128, hidden=128, precision=precision).with_scaling((0, scale))
    for narrow in (lstmext.load(tmp_path / "m.npz", precision=precision), later):
        error = abs(narrow(x * scale)[0] - torch_model(inputs=128, hidden=128)(x)[0]).max()
        assert narrow.precision == precision and 0 < error < QUANTISED_TOLERANCE[precision]


@pytest.mark.parametrize(
    ("scaler", "words"),
    [
        (scalers.StandardScaler(), "has not been fitted"),
        (scalers.MinMaxScaler(clip=True).fit(RAW), "does more than shift and scale"),
        (scalers.PowerTransformer().fit(normal(40, 3)), "does more than"),
        (scalers.Normalizer().fit(RAW), "does more than"),
        (decomposition.PCA().fit(normal(40, 3)), "does more than"),
        (scalers.StandardScaler().fit(RAW[:, :2]), "is for 2 features, but x has 3"),
        ((0, [1, 0, 1]), "scale of feature 1 is zero"),
        (([0, 0], [1, 1, 1]), "offset has 2 values, but the scale has 3"),
        ((np.nan, 1), "offset holds nan"),
        ((np.ones((3, 3)), 1), "offset has shape"),
        ("scaler.json", "not a str"),
    ],
)
def test_refusals(scaler, words):
    with pytest.raises(InputError, match=words):
        MODEL.with_scaling(scaler)


def test_tokens_are_not_scaled():
    with pytest.raises(InputError, match="token numbers"):
        model_of(chain_of([stages.Embedding(normal(4, 5)), torch_layer()], True)).with_scaling((0, 1))


def test_generated_c_keeps_the_scaling(tmp_path):
    offset, scale = RAW.mean(0), RAW.std(0)
    y, _ = Generated(MODEL.with_scaling((offset, scale), (5, 3)), tmp_path)(RAW[:, None])
    np.testing.assert_allclose(y[:, 0], MODEL((RAW - offset) / scale)[0] * 3 + 5, atol=1e-4)
