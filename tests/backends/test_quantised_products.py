"""The integer kernels, on one product at a time. test_builds.py has those that this CPU lacks."""

import numpy as np
import pytest

from lstmext.backends import cpu
from lstmext.ir.quantised import LARGEST, MOST_INPUTS, Quantised, quantised_matrix

from builders import in_each_precision, lone_product, normal

LARGEST_FLOAT = np.finfo(np.float32).max
ROWS = [1, 2, 3, 4, 5, 6, 7, 8, 9, 13, 67]


@pytest.fixture(autouse=True, params=[(one, name) for one in cpu.families() for name in cpu.integer_sets(one)], ids=str)
def integer_set(request, monkeypatch):
    monkeypatch.setenv("LSTMEXT_ISA", request.param[0])
    monkeypatch.setattr(cpu, "integer_set", lambda: request.param[1])


def product(weights, bias=None):
    """Its rows are steps."""
    model = lone_product(weights, bias)
    return lambda x: model(np.asarray(x, np.float32))[0]


def unscaled(values, precision):
    return Quantised(values.astype(precision), np.ones(len(values), np.float32), np.ones(values.shape[1], np.float32))


@pytest.mark.parametrize("spread", [8, 40, 1000], ids=["small", "some large pairs", "all at the ends"])
@pytest.mark.parametrize("inputs", [1, 2, 3, 4, 5, 31, 32, 33, 63, 66, 1024, 1027])
def test_int8_sums_are_exact(inputs, spread):
    """Each row has a 127, so its integers are its values."""
    weights = np.rint(spread * normal(131, inputs)).clip(-127, 127)
    multiply = product(unscaled(weights, "int8"))
    for rows in ROWS:
        x = np.rint(spread * normal(rows, inputs, seed=rows)).clip(-127, 127)
        x[:, -1] = 127
        np.testing.assert_array_equal(np.rint(multiply(x)), x.astype(np.int64) @ weights.astype(np.int64).T)


@pytest.mark.parametrize("inputs", [1, 2, 3, 4, 5, 31, 32, 33, 63, 66, 1027])
def test_int16_sums_are_exact(inputs):
    """Likewise. The last weight is zero, which keeps the sums small enough for a float32 to show each unit."""
    weights = np.rint(40 * normal(131, inputs))
    weights[:, -1] = inputs == 1
    multiply = product(unscaled(weights, "int16"))
    for rows in ROWS:
        x = np.rint(200 * normal(rows, inputs, seed=rows))
        x[:, -1] = LARGEST["int16"]
        np.testing.assert_array_equal(np.rint(multiply(x)), x.astype(np.int64) @ weights.astype(np.int64).T)


@pytest.mark.parametrize("rows", [1, 16])
@pytest.mark.parametrize(
    ("precision", "inputs"),
    [(precision, inputs) for precision, most in MOST_INPUTS.items() for inputs in (1, 4, 8, 9, 1024, most)],
)
def test_the_largest_sums_do_not_overflow(precision, inputs, rows):
    """They come from inputs that are a multiple of the weights."""
    ones, pairs, signs = np.ones(inputs), (-1.0) ** (np.arange(inputs) // 2), np.sign(normal(inputs))
    weights = np.array([ones, -ones, pairs, -pairs, signs, -signs], np.float32)
    x = np.resize(weights, (rows, inputs))
    y = product(quantised_matrix(weights, precision))(x)
    np.testing.assert_allclose(y, x.astype(np.float64) @ weights.T, atol=2e-3 * inputs)


@in_each_precision
@pytest.mark.parametrize("size", [1e-25, 1e-10, 1e10, LARGEST_FLOAT / 8])
def test_any_size_of_input_has_the_same_relative_error(precision, size):
    weights, x = normal(70, 50) / 400, normal(9, 50, seed=1)
    multiply = product(quantised_matrix(weights, precision))
    error = multiply(x * np.float32(size)).astype(np.float64) / size - x @ weights.T
    assert np.abs(error).max() < {"int8": 0.02, "int16": 3e-4}[precision] * np.abs(x @ weights.T).max()


@in_each_precision
def test_zeros_give_exactly_the_bias(precision):
    x, bias = normal(9, 50), normal(70)
    x[4] = 0
    np.testing.assert_array_equal(product(quantised_matrix(normal(70, 50), precision), bias)(x)[4], bias)


@pytest.mark.parametrize("inputs", [100, 257])
def test_a_row_with_a_peak_is_rounded_finely_in_any_batch(inputs):
    x, peaked = normal(67, inputs), np.random.default_rng(0).random(67) < 0.3
    x[peaked, 7] = 50
    multiply = product(unscaled(np.eye(inputs), "int8"))
    errors = np.abs((y := multiply(x)) - x).max(axis=1) / np.abs(x).max(axis=1)
    assert errors[peaked].max() < 0.51 / 127 / 126 < errors[~peaked].min()
    for rows in ROWS:
        np.testing.assert_array_equal(multiply(x[-rows:]), y[-rows:])


@in_each_precision
@pytest.mark.parametrize("huge", [1e3, 1e30, LARGEST_FLOAT])
def test_beside_a_huge_feature_the_others_have_its_step(precision, huge):
    x = normal(9, 50)
    x[4, 7] = huge
    y = product(Quantised(np.eye(50, dtype=precision), np.full(50, 0.5, np.float32), np.ones(50, np.float32)))(x)
    steps = np.abs(x).max(axis=1, keepdims=True).astype(np.float64) / min(LARGEST[precision], 46_000 / 50**0.5)
    assert (np.abs(2 * y.astype(np.float64) - x) <= 0.501 * steps).all()


@in_each_precision
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize(("rows", "row"), [(3, 1), (20, 0), (20, 11)])
def test_nan_and_infinity_make_their_own_row_nan(precision, value, rows, row):
    multiply, x = product(quantised_matrix(normal(70, 50), precision)), normal(rows, 50)
    clean = multiply(x)
    x[row, 49], clean[row] = value, np.nan
    np.testing.assert_array_equal(multiply(x), clean)
