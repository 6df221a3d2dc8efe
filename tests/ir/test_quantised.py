"""Rounding one matrix."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lstmext.ir import quantised
from lstmext.ir.fields import quantised_weight
from lstmext.ir.quantised import LARGEST, LONGEST_VECTOR, MOST_INPUTS, quantised_matrix, repays

from builders import in_each_precision, normal

TINY = float(np.finfo(np.float32).smallest_subnormal)


@st.composite
def matrices(draw):
    """Rows and columns of very different sizes, some of them zero."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    shape = draw(st.integers(1, 20)), draw(st.sampled_from([1, 2, 3, 17, 200, MOST_INPUTS["int16"]]))
    values = draw(st.sampled_from([rng.standard_normal, rng.standard_cauchy, np.ones]))(shape).clip(-100, 100)
    spread, zeros = draw(st.sampled_from([0, 3])), draw(st.sampled_from([0, 0.3, 1]))
    rows, columns = (10 ** rng.uniform(-spread, spread, n) * (rng.random(n) >= zeros) for n in shape)
    return (values * rows[:, None] * columns * draw(st.sampled_from([1e-38, 1e-20, 1, 1e25]))).astype(np.float32)


@in_each_precision
@given(matrices())
def test_any_matrix_is_within_the_limits_and_half_a_step(precision, matrix):
    result = quantised_matrix(matrix, precision)
    quantised_weight("it", result, precision)
    values = result.values.astype(np.float64)
    assert np.abs(values).max() <= LARGEST[precision]
    assert precision == "int8" or np.linalg.norm(values, axis=1).max() <= LONGEST_VECTOR
    steps = np.outer(result.scales.astype(np.float64), result.input_scales)
    rounding_of_scales = 2e-7 * np.abs(matrix) + TINY * (np.abs(values) + 1)
    assert (np.abs(values * steps - matrix) <= steps / 2 + rounding_of_scales).all()
    assert not result.widened()[matrix == 0].any()


@in_each_precision
@given(matrices())
def test_every_row_uses_the_range(precision, matrix):
    values = quantised_matrix(matrix, precision).values[matrix.any(axis=1)].astype(np.float64)
    is_full = np.abs(values).max(axis=1) == LARGEST[precision]
    assert (is_full | (np.linalg.norm(values, axis=1) >= LONGEST_VECTOR - matrix.shape[1] ** 0.5)).all()


@pytest.mark.parametrize(("precision", "bound"), [("int8", 0.01), ("int16", 2e-4)])
def test_columns_of_very_different_sizes_keep_their_own_precision(precision, bound):
    matrix = normal(256, 64) * np.logspace(-6, 0, 64, dtype=np.float32)
    errors = np.linalg.norm(quantised_matrix(matrix, precision).widened() - matrix, axis=0)
    assert (errors < bound * np.linalg.norm(matrix, axis=0)).all()


@in_each_precision
def test_pieces_and_axes_change_nothing(monkeypatch, precision):
    weights = normal(50, 3, 7)
    whole = quantised_matrix(weights.reshape(50, 21), precision)
    monkeypatch.setattr(quantised, "_PIECE", 100)
    pieces = quantised_matrix(weights, precision)
    assert pieces.shape == pieces.widened().shape == weights.shape
    np.testing.assert_array_equal(pieces.widened().reshape(50, 21), whole.widened())


@in_each_precision
def test_what_float32_cannot_scale_stays_wide(precision):
    assert quantised_matrix(np.float32([[1, np.inf]]), precision) is None
    largest = quantised_matrix(np.float32([[3e38, -3e38]]), precision)
    np.testing.assert_allclose(largest.widened(), [[3e38, -3e38]], rtol=1e-6)


@in_each_precision
def test_only_matrices_of_a_fitting_size_repay(precision):
    assert repays(512, 128, precision, 128) and repays(512, MOST_INPUTS[precision], precision)
    assert not any(repays(*shape, precision) for shape in [(512, 1), (1, 512), (512, MOST_INPUTS[precision] + 1)])


def test_the_limits_keep_sums_within_int32():
    assert max(LONGEST_VECTOR**2, MOST_INPUTS["int8"] * 127**2) <= np.iinfo(np.int32).max
