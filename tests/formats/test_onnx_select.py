"""What a select leaves out of a graph, and which one a refusal suggests."""

import re

import numpy as np
import pytest
from onnx_graphs import LSTM, X, graph, load, oracle

import lstmext
from lstmext import ModelError

HEAD = "p = MatMul(v, M) q = Add(p, b)"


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
        ("v = Identity(s)", "full,p", "skips q (Add),"),
        ("v = Identity(s)", "full,p,tanh", "skips q (Add),"),
    ],
)
def test_a_skipped_operator_is_named(tmp_path, middle, select, words):
    file = graph(f"{LSTM} {middle} {HEAD} y = Tanh(q)")
    with pytest.raises(ModelError, match=re.escape(words)):
        load(tmp_path, file, select=select)
    left_out = "".join(f",-{name}" for name in re.findall(r"(\w+) \(", words))
    assert load(tmp_path, file, select=select + left_out).output_size == 4


@pytest.mark.parametrize(
    ("middle", "select"),
    [
        ("u = Gather(s, minus) v = Dropout(u)", "full,last,p,q"),
        ("v = LeakyRelu(s)", "full,leaky_relu,p,q"),
        ("l, r = Split<axis=2>(s) v = Concat<axis=2>(l, r)", "full,p,q"),
        ("n = Shape(s) k = Mul(n, one) v = Reshape(s, k)", "full,p,q"),
        ("v = Cosh(s)", "full"),
    ],
)
def test_nothing_is_said_if_no_value_changes(tmp_path, middle, select):
    assert load(tmp_path, graph(f"{LSTM} {middle} {HEAD} y = Tanh(q)"), select=select).output_size == 4


def refusal(tmp_path, body):
    with pytest.raises(ModelError) as caught:
        load(tmp_path, graph(body))
    return str(caught.value)


def suggestion(tmp_path, body):
    return re.search(r"select='(.*?)'", refusal(tmp_path, body))[1]


AFTER_COS = "c = Cosh(x) full, h = LSTM(c, W, R) s = Squeeze(full, one)"


@pytest.mark.parametrize(
    ("body", "select"),
    [
        (f"{LSTM} v = Gather(s, minus) {HEAD} y = Cosh(q)", "full,last,p,q"),
        (f"{AFTER_COS} v = Gather(s, minus) {HEAD} y = Tanh(q)", "full,last,p,q,y"),
        (f"{AFTER_COS} v = Squeeze(h, zero) {HEAD} y = Identity(q)", "full,final,p,q"),
        (f"{AFTER_COS} u = LSTM(s, W, R) v = Squeeze(u, one) {HEAD} y = Identity(q)", "full,u,p,q"),
        (f"e = Mul(x, b) f = LSTM(e, W, R) v = Squeeze(f, one) {HEAD} y = Cosh(q)", "e,f,p,q"),
        (f"{LSTM} v = ReduceMean<axes=[0]>(s) {HEAD} y = Cosh(q)", "full,mean,p,q"),
        (f"{LSTM} v = Slice(s, one, many, zero) {HEAD} y = Cosh(q)", "full"),
        (f"{LSTM} v = Add(s, x) {HEAD} y = Cosh(q)", "full"),
        (f"{LSTM} t = Transpose<perm=[1,2,0]>(s) v = MaxPool<kernel_shape=[2]>(t) y = Cosh(v)", "full,v"),
        (f"{LSTM} v = Cosh(s) {HEAD} y = Identity(q)", "full"),
        (f"{LSTM} v = Slice(s, minus, start, minus, minus) {HEAD} y = Cosh(q)", "full"),
        (f"{LSTM} v = Identity(s) {HEAD} d = Div(q, b) e = Sinh(d) y = Mul(q, e)", "full,p,q"),
        (f"{LSTM} v = Identity(s) {HEAD} a = Softmax<axis=1>(q) y = Mul(a, s)", "full"),
        (f'{LSTM} r = LSTM<direction="reverse">(x, W, R) v = Add(full, r) {HEAD} y = Cosh(q)', "full"),
    ],
)
def test_the_suggestion_has_the_head_where_that_can_be_told(tmp_path, body, select):
    assert suggestion(tmp_path, body) == select
    assert load(tmp_path, graph(body), select=select).output_size == 4


def test_the_suggestion_computes_its_part_of_the_graph(tmp_path):
    front = f"{LSTM} v = Squeeze(h, zero) {HEAD}"
    model = load(tmp_path, graph(f"{front} y = Cosh(q)"), select=suggestion(tmp_path, f"{front} y = Cosh(q)"))
    np.testing.assert_allclose(model(X)[0], oracle(graph(f"{front} y = Identity(q)")), atol=2e-6, strict=True)


def test_a_refusal_counts_every_unsupported_operator_within_a_screen(tmp_path):
    ops = ["Cosh", "Tanh", "Sinh", "Tanh", "Cosh"] * 200
    chain = " ".join(f"t{place + 1} = {op}(t{place})" for place, op in enumerate(ops))
    message = refusal(tmp_path, f"{LSTM} unused = Tan(s) t0 = Atan(s) {chain} y = Identity(t{len(ops)})")
    assert "graph: Cosh (400), Sinh (200), Atan (1). " in message and len(message) < 24 * 80


def test_a_reversal_before_a_selected_layer_must_be_settled(tmp_path):
    body = "r = Slice(x, minus, start, zero, minus) full = LSTM<hidden_size=4>(r, W, R) y = Squeeze(full, one)"
    with pytest.raises(ModelError, match="full:reverse=True to do that too"):
        load(tmp_path, graph(body), select="full")
    for x, setting in ((X, True), (X[::-1], False)):
        model = load(tmp_path, graph(body), select=f"full:reverse={setting}")
        np.testing.assert_allclose(model(x)[0], oracle(graph(body)), atol=2e-6)


def test_a_selected_layer_whose_state_is_computed_needs_one(tmp_path, backend):
    body = 'm = ReduceMean<axes=[0]>(x) full = LSTM<hidden_size=4>(x, W, R, "", "", m, m) y = Squeeze(full, one)'
    load(tmp_path, graph(body), select="full").save(tmp_path / "m.npz")
    model = lstmext.load(tmp_path / "m.npz", backend=backend)
    for call in (lambda: model(X), model.stream):
        with pytest.raises(lstmext.InputError, match=r"computes the initial state.*state="):
            call()
    np.testing.assert_allclose(model(X, (X.mean(0)[None],) * 2)[0], oracle(graph(body)), atol=2e-6)
