"""A convolution whose filters are a Fourier basis is taken as an FFT, and no other is."""

import numpy as np
import pytest

from lstmext.ir.fourier import fourier_of
from lstmext.ir.program import Product

from builders import (
    TOLERANCE,
    assert_close,
    assert_matches_reference,
    assert_same_bits,
    fourier_basis,
    in_each_precision,
    model_of,
    normal,
    program_of,
    random_call,
    spectrum_network,
)
from generated import Generated


def transforms(model):
    return [op.fourier for one in program_of(model).passes for op in one.ops if isinstance(op, Product)]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("size", "taps"), [(32, 32), (64, 50), (256, 256), (400, 400), (512, 400), (84, 84), (90, 90)])
@pytest.mark.parametrize("halves", [(1, -1), (1, 1), (1, 0), (0, -1)])
def test_it_matches_the_product(family, dtype, size, taps, halves):
    model = model_of(spectrum_network(fourier_basis(size, taps, *halves)), "simd", dtype)
    assert transforms(model)[0].size == size
    x, (h, c), lengths = random_call(model, 3 * size, 3, ragged=True)
    assert_matches_reference(model, x, (h, c), lengths)
    y, (h_end, c_end) = model(x, (h, c), lengths=lengths)
    alone = model(x[:, 1:2], (h[:, 1:2], c[:, 1:2]), lengths=lengths[1:2])
    assert_same_bits(alone, (y[:, 1:2], (h_end[:, 1:2], c_end[:, 1:2])))


@pytest.mark.parametrize("positions", [None, 100])
def test_on_each_back_end_over_time_and_inside_a_step(backend, positions):
    model = model_of(spectrum_network(fourier_basis(64), positions), backend)
    assert transforms(model)[0]
    assert_matches_reference(model, *random_call(model, 3 if positions else 200, 2))


@pytest.mark.parametrize(
    ("basis", "positions", "flags"),
    [
        ((256, 256, 1, -1), 300, "-march=native"),
        ((64, 51, 1, 1), None, "-march=native"),
        ((32, 32, 0, -1), None, "-DLSTMEXT_SMALL"),
        ((128, 100, 1, 0), 400, ""),
        ((84, 84, 1, -1), None, ""),
    ],
)
def test_in_generated_c(basis, positions, flags, tmp_path):
    model = model_of(spectrum_network(fourier_basis(*basis), positions), "simd")
    x = random_call(model, 3 if positions else 300, 2)[0]
    assert_close(Generated(model, tmp_path, f"cc -std=c99 -O2 {flags}")(x), model(x), TOLERANCE["float32"])
    assert ("transform_rows" in (tmp_path / "model.c").read_text()) == (basis[0] != 84)


def test_threads_share_it(many_threads):
    model, x = model_of(spectrum_network(fourier_basis(512)), "simd"), normal(200_000, 1)
    assert_same_bits(model(x, threads=3), model(x, threads=1))


@in_each_precision
def test_it_is_not_quantised(precision):
    assert transforms(model_of(spectrum_network(fourier_basis(128)), precision=precision))[0]


def test_anything_else_stays_a_product():
    basis = fourier_basis(64).astype(np.float32)
    assert fourier_of(basis)
    nudged = basis.copy()
    nudged[40, 7] += 1e-5 * np.abs(basis).max()
    others = [nudged, basis[::-1], basis[1:], basis.astype(np.float64), normal(66, 64), fourier_basis(44)]
    assert not any(map(fourier_of, others))
