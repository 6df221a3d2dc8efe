"""What a graph computes from its length is followed or refused, and a number that may be the length pins it."""

import operator
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx_graphs import LSTM, graph, load, oracle

import lstmext
from lstmext import InputError, ModelError
from lstmext.formats.trace import symbolic

from builders import normal
from generated import Generated

T = "n = Shape(x) T = Gather(n, zero)"
NUMBERS = {name: np.array([value]) for name, value in {"two": 2, "three": 3, "sixteen": 16, "end": 2**63 - 1}.items()}
SCALED = "f = Cast<to=1>(k) y = Mul(s, f)"
LENGTHS = (1, 2, 5, 6, 16, 17, 20)


def branches(then, otherwise):
    return (
        f"If(c) <then_branch = a () => (float[] p) {{ {then} }}, else_branch = b () => (float[] q) {{ {otherwise} }}>"
    )


def sized(body, steps="T"):
    return graph(f"{T} {LSTM} {body}", f"float[{steps},B,4] x", **NUMBERS)


def assert_gives(model, file, steps):
    x = normal(steps, 3, 4)
    np.testing.assert_allclose(model(x)[0].ravel(), oracle(file, x=x).ravel(), atol=1e-5)


FOLLOWED = {
    "scaled and shifted": f"m = Mul(T, two) k = Sub(m, three) {SCALED}",
    "cancelled": f"m = Add(T, three) k = Sub(m, T) {SCALED}",
    "bounded by nothing": f"m = Max(T, one) k = Min(m, end) {SCALED}",
    "never negative": f"c = Equal(T, minus) k = Where(c, one, T) {SCALED}",
    "never empty": f"c = Greater(T, zero) y = {branches('p = Neg(s)', 'q = Identity(s)')}",
    "halved": "m = Add(T, one) k = Div(m, two) e = Slice(s, zero, end, zero, two) f = Cast<to=1>(k) y = Div(e, f)",
}
CONSTANTS = branches("p = Constant<value_float=1.0>()", "q = Constant<value_float=2.0>()")
# Each has the same value at any two odd lengths past 16.
LOST = {
    "remainder": f"k = Mod(T, two) {SCALED}",
    "rounded down": "m = Div(T, two) k = Mul(m, two) e = Slice(s, zero, k, zero) y = Gather(e, minus)",
    "a choice of constants": f"c = Greater(T, sixteen) k = Where(c, two, three) {SCALED}",
    "a truth as a number": f"k = Greater(T, sixteen) {SCALED}",
    "bounded": f"k = Min(T, sixteen) {SCALED}",
    "a difference": f"d = Sub(sixteen, T) c = Greater(d, zero) y = {branches('p = Neg(s)', 'q = Identity(s)')}",
    "branches that are constants": f"c = Greater(T, sixteen) f = {CONSTANTS} y = Mul(s, f)",
    "an index into a table": "k = Mod(T, two) f = Gather(b, k) y = Mul(s, f)",
    "padding": "k = Mod(T, two) p = Concat<axis=0>(k, zero, zero, zero, zero, zero) y = Pad(s, p)",
}


@pytest.mark.parametrize("kind", FOLLOWED)
def test_a_formula_of_the_length_is_followed(tmp_path, kind):
    model = load(tmp_path, file := sized(FOLLOWED[kind]))
    for steps in LENGTHS:
        assert_gives(model, file, steps)


@pytest.mark.parametrize("kind", LOST)
def test_what_cannot_be_followed_is_refused_if_the_length_is_free(tmp_path, kind):
    with pytest.raises(ModelError, match="can't be run"):
        load(tmp_path, sized(LOST[kind]))


@pytest.mark.parametrize("kind", LOST)
@pytest.mark.parametrize("steps", [6, 17])
def test_and_runs_at_a_fixed_length_alone(tmp_path, kind, steps):
    model = load(tmp_path, file := sized(LOST[kind], steps))
    assert_gives(model, file, steps)
    with pytest.raises(InputError, match=f"needs sequences of {steps} steps, but gets one of 9"):
        model(normal(9, 3, 4))


def test_a_table_of_positions_with_a_free_batch_runs_at_its_fixed_length(tmp_path):
    torch = pytest.importorskip("torch")

    class Net(torch.nn.LSTM):
        def forward(self, x):
            return super().forward(x + torch.from_numpy(normal(20, 4))[: x.size(1)])[0]

    net, x = Net(4, 3, batch_first=True), torch.from_numpy(normal(3, 6, 4))
    torch.onnx.export(net, (x[:1],), tmp_path / "m.onnx", dynamo=False, input_names=["x"], dynamic_axes={"x": [0]})
    np.testing.assert_allclose(lstmext.load(tmp_path / "m.onnx")(x)[0], net(x).detach(), atol=1e-6)


def test_the_last_steps_may_have_been_counted_from_the_length(tmp_path):
    body = "c = Slice(x, from, to, zero) full = LSTM<hidden_size=4>(c, W, R) y = Squeeze(full, one)"
    model = load(tmp_path, graph(body, "float[6,B,4] x", **{"from": [-6], "to": [2**63 - 1]}))
    with pytest.raises(InputError, match="needs sequences of 6 steps"):
        model(normal(9, 3, 4))


@pytest.mark.parametrize(("start", "stop"), [(-8, 2**63 - 1), (0, 8), (1, 8)])
def test_a_crop_that_keeps_the_examples_end_is_kept(tmp_path, start, stop):
    body = "c = Slice(x, from, to, zero) full = LSTM<hidden_size=4>(c, W, R) y = Squeeze(full, one)"
    fixed, free = (graph(body, f"float[{steps},B,4] x", **{"from": [start], "to": [stop]}) for steps in (6, "T"))
    for steps in (3, 6, 20):
        assert_gives(load(tmp_path, fixed), free, steps)


def test_a_start_before_the_first_step_is_refused_and_does_not_wrap(tmp_path):
    model = load(tmp_path, file := sized("k = Sub(T, sixteen) y = Slice(s, k, end, zero)"))
    assert_gives(model, file, 20)
    with pytest.raises(InputError, match="16 steps"):
        model(normal(10, 3, 4))


@pytest.mark.parametrize(
    "body",
    [
        "k = Add(two, three) y = Gather(s, k)",
        "k = Mul(two, three) e = Slice(s, zero, k, zero) y = Gather(e, minus)",
        "y = Slice(s, three, end, zero)",
        "t = Transpose<perm=[1,2,0]>(s) p = MaxPool<kernel_shape=[6]>(t) y = Gather<axis=2>(p, zero)",
    ],
)
def test_a_number_that_may_have_come_from_the_length_pins_it(tmp_path, backend, body):
    load(tmp_path, file := sized(body, 6)).save(tmp_path / "m.npz")
    model = lstmext.load(tmp_path / "m.npz", backend=backend)
    assert_gives(model, file, 6)
    for x, lengths in ((normal(7, 3, 4), None), (normal(6, 3, 4), [6, 5, 6])):
        with pytest.raises(InputError, match="needs sequences of 6 steps"):
            model(x, lengths=lengths)


def test_generated_c_keeps_to_a_pinned_length(tmp_path):
    model, x = load(tmp_path, sized(LOST["remainder"], 7)), normal(7, 3, 4)
    np.testing.assert_allclose(Generated(model, tmp_path)(x)[0], model(x)[0], atol=1e-6)
    assert "if (steps != 7) return" in lstmext.generate_c(model, tmp_path / "c", name="m")[1].read_text()


_OPERATIONS = {
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.floor_divide: operator.floordiv,
    np.maximum: max,
    np.minimum: min,
    np.greater: operator.gt,
    np.less_equal: operator.le,
    np.not_equal: operator.ne,
}
_EXPRESSIONS = st.recursive(
    st.just("T") | st.integers(-3, 4),
    lambda inner: st.tuples(st.sampled_from(list(_OPERATIONS)), inner, inner),
    max_leaves=6,
)


def value_of(expression, steps):
    if not isinstance(expression, tuple):
        return steps if expression == "T" else expression
    return int(_OPERATIONS[expression[0]](*(value_of(part, steps) for part in expression[1:])))


def term_of(expression):
    if not isinstance(expression, tuple):
        return symbolic.of_axis(symbolic.ROWS) if expression == "T" else expression
    origin = symbolic.origin_of(symbolic.RULES[expression[0]], *map(term_of, expression[1:]))
    return value_of(expression, 1009) if origin is None else origin


def at(formula, steps):
    return formula.scale * ((steps + formula.clock.offset) // formula.clock.stride) + formula.shift


@settings(max_examples=1500)
@given(_EXPRESSIONS)
def test_what_a_formula_claims_holds_at_every_length(expression):
    with suppress(ZeroDivisionError):
        term = term_of(expression)
        for steps in (*range(1, 14), 1000):
            value = value_of(expression, steps)
            if not isinstance(term, symbolic.Origin):
                assert value == term
                continue
            assert term.low <= value <= term.high
            assert not isinstance(term, symbolic.Formula) or value == at(term, steps)
            assert not isinstance(term, symbolic.Positive) or value == (at(term.gap, steps) > 0)
