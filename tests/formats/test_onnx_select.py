"""What a select leaves out of a graph, and which one a refusal suggests."""

import re
import warnings

import numpy as np
import pytest
from onnx_graphs import LSTM, X, graph, load, oracle

from lstmext import ModelError

HEAD = "p = MatMul(v, M) q = Add(p, b)"


def warnings_of(tmp_path, body, select):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        load(tmp_path, graph(body), select=select)
    return [str(warning.message) for warning in caught]


@pytest.mark.parametrize(
    ("middle", "select", "words"),
    [
        ("v = BatchNormalization(s, b, b, b, b)", "full,p,q", "skips v (BatchNormalization),"),
        ("u = Relu(s) v = Mul(u, b)", "full,p,q", "skips u (Relu), v (Mul),"),
        ("u = Relu(s) v = Relu(u)", "full,relu,p,q", "skips v (Relu),"),
        ("v = LeakyRelu<alpha=0.2>(s)", "full,leaky_relu,p,q", "skips v (LeakyRelu),"),
        ("v = Add(s, x)", "full,p,q", "skips v (Add),"),
        ("v = Slice(s, minus, start, minus, minus)", "full,p,q", "skips v (Slice),"),
        ("v = Slice(s, one, many, zero)", "full,p,q", "skips v (Slice),"),
        ("v = ReduceMax<axes=[0]>(s)", "full,mean,p,q", "skips v (ReduceMax),"),
        ("u = LSTM(s, W, R) v = Squeeze(u, one)", "full,p,q", "skips u (LSTM),"),
        ("v = Identity(s)", "full,p,y", "skips q (Add),"),
        ("v = Identity(s)", "full,p", "not its bias, which q (Add) adds"),
        ("v = Identity(s)", "full,p,tanh", "not its bias, which q (Add) adds"),
    ],
)
def test_a_skipped_operator_is_named(tmp_path, middle, select, words):
    (message,) = warnings_of(tmp_path, f"{LSTM} {middle} {HEAD} y = Tanh(q)", select)
    assert words in message


@pytest.mark.parametrize(
    ("middle", "select"),
    [
        ("u = Gather(s, minus) v = Dropout(u)", "full,last,p,q"),
        ("v = LeakyRelu(s)", "full,leaky_relu,p,q"),
        ("l, r = Split<axis=2>(s) v = Concat<axis=2>(l, r)", "full,p,q"),
        ("n = Shape(s) k = Mul(n, one) v = Reshape(s, k)", "full,p,q"),
        ("v = Cos(s)", "full"),
    ],
)
def test_nothing_is_said_if_no_value_changes(tmp_path, middle, select):
    assert not warnings_of(tmp_path, f"{LSTM} {middle} {HEAD} y = Tanh(q)", select)


def refusal(tmp_path, body):
    with pytest.raises(ModelError) as caught:
        load(tmp_path, graph(body))
    return str(caught.value)


def suggestion(tmp_path, body):
    return re.search(r"select='(.*?)'", refusal(tmp_path, body))[1]


AFTER_COS = "c = Cos(x) full, h = LSTM(c, W, R) s = Squeeze(full, one)"


@pytest.mark.parametrize(
    ("body", "select"),
    [
        (f"{LSTM} v = Gather(s, minus) {HEAD} y = Cos(q)", "full,last,p,q"),
        (f"{AFTER_COS} v = Gather(s, minus) {HEAD} y = Tanh(q)", "full,last,p,q,y"),
        (f"{AFTER_COS} v = Squeeze(h, zero) {HEAD} y = Identity(q)", "full,final,p,q"),
        (f"{AFTER_COS} u = LSTM(s, W, R) v = Squeeze(u, one) {HEAD} y = Identity(q)", "full,u,p,q"),
        (f"e = Mul(x, b) f = LSTM(e, W, R) v = Squeeze(f, one) {HEAD} y = Cos(q)", "e,f,p,q"),
        (f"{LSTM} v = ReduceMean<axes=[0]>(s) {HEAD} y = Cos(q)", "full,mean,p,q"),
        (f"{LSTM} v = Slice(s, one, many, zero) {HEAD} y = Cos(q)", "full"),
        (f"{LSTM} v = Add(s, x) {HEAD} y = Cos(q)", "full"),
        (f"{LSTM} t = Transpose<perm=[1,2,0]>(s) v = MaxPool<kernel_shape=[2]>(t) y = Cos(v)", "full,v"),
        (f"{LSTM} v = Cos(s) {HEAD} y = Identity(q)", "full"),
        (f"{LSTM} v = Slice(s, minus, start, minus, minus) {HEAD} y = Cos(q)", "full"),
        (f"{LSTM} v = Identity(s) {HEAD} d = Div(q, b) e = Sin(d) y = Mul(q, e)", "full,p,q"),
        (f"{LSTM} v = Identity(s) {HEAD} a = Softmax<axis=1>(q) y = Mul(a, s)", "full"),
        (f'{LSTM} r = LSTM<direction="reverse">(x, W, R) v = Add(full, r) {HEAD} y = Cos(q)', "full"),
    ],
)
def test_the_suggestion_has_the_head_where_that_can_be_told(tmp_path, body, select):
    assert suggestion(tmp_path, body) == select
    assert not warnings_of(tmp_path, body, select)


def test_the_suggestion_computes_its_part_of_the_graph(tmp_path):
    front = f"{LSTM} v = Squeeze(h, zero) {HEAD}"
    model = load(tmp_path, graph(f"{front} y = Cos(q)"), select=suggestion(tmp_path, f"{front} y = Cos(q)"))
    np.testing.assert_allclose(model(X)[0], oracle(graph(f"{front} y = Identity(q)")), atol=2e-6, strict=True)


def test_a_refusal_counts_every_unsupported_operator_within_a_screen(tmp_path):
    ops = ["Cos", "Tanh", "Sin", "Tanh", "Cos"] * 200
    chain = " ".join(f"t{place + 1} = {op}(t{place})" for place, op in enumerate(ops))
    message = refusal(tmp_path, f"{LSTM} unused = Tan(s) t0 = Atan(s) {chain} y = Identity(t{len(ops)})")
    assert "graph: Cos (400), Sin (200), Atan (1). " in message and len(message) < 24 * 80
