"""Every back end against the float64 reference."""

import numpy as np
import pytest
from hypothesis import strategies as st

import reference
from builders import assert_close, assert_matches_reference, normal, random_call, spec_of, torch_model
from strategies import given_on_each_backend

# Either side of a vector (2 to 16 lanes), a panel, a piece of a step, a tile of rows, a block and a run.
HIDDEN = st.sampled_from([1, 2, 3, 4, 5, 7, 8, 9, 12, 15, 16, 17, 20, 23, 24, 25, 31, 32, 33, 47, 48, 49, 97])
BATCH = st.sampled_from([1, 2, 3, 4, 5, 6, 7, 8, 11, 12, 13, 23, 24, 25])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@given_on_each_backend(
    sizes=st.fixed_dictionaries(
        {
            "inputs": st.sampled_from([1, 2, 4, 5, 16, 17]),
            "hidden": HIDDEN,
            "layers": st.integers(1, 3),
            "bidirectional": st.booleans(),
            "bias": st.booleans(),
            "projection": st.sampled_from([0, 0, 0, 1, 8, 15, 17, 33]),
        }
    ),
    steps=st.integers(0, 5),
    batch=BATCH,
    ragged=st.booleans(),
    batch_first=st.booleans(),
)
def test_shapes_around_every_tile_edge(family, backend, dtype, sizes, steps, batch, ragged, batch_first):
    model = torch_model(backend, dtype, **sizes)
    assert_matches_reference(model, *random_call(model, steps, batch, ragged), batch_first)


@pytest.mark.parametrize("ragged", [False, True])
@pytest.mark.parametrize("bidirectional", [False, True])
@pytest.mark.parametrize(("steps", "batch"), [(1100, 1), (300, 3), (6, 65), (6, 67), (4, 133), (2, 515)])
def test_several_runs_and_blocks(backend, steps, batch, bidirectional, ragged):
    model = torch_model(backend, layers=2, bidirectional=bidirectional)
    assert_matches_reference(model, *random_call(model, steps, batch, ragged))


def test_error_over_a_long_sequence_is_under_one_millionth(family, backend):
    model, x = torch_model(backend, inputs=128, hidden=128), normal(1000, 2, 128)
    (y, (h, c)), (true_y, (true_h, true_c)) = model(x), reference.run(spec_of(model), x)
    assert max(np.abs(y - true_y).max(), np.abs(h - true_h).max(), np.abs(c - true_c).max()) <= 1e-6


@pytest.mark.parametrize("scale", [1e3, 1e30])
def test_saturated_gates(family, backend, scale):
    model, x = torch_model(backend, inputs=1, hidden=19), np.sign(normal(9, 3, 1)) * np.float32(scale)
    assert_matches_reference(model, x, slack=4)


def test_quiet_signals_keep_their_relative_precision(family, backend):
    model, x = torch_model(backend, bias=False), normal(5, 2, 5) * np.float32(1e-20)
    y, want = model(x)[0], reference.run(spec_of(model), x)[0]
    assert np.abs(y - want).max() < 1e-6 * np.abs(want).max()


@pytest.mark.parametrize("sizes", [{}, {"layers": 2, "bidirectional": True}, {"projection": 3}])
def test_nan_reaches_its_own_row_and_no_other(family, backend, sizes):
    model, x = torch_model(backend, hidden=21, **sizes), normal(4, 9, 5)
    clean_y, (clean_h, clean_c) = model(x)
    x[1, 4, 2] = np.nan
    y, (h, c) = model(x)
    assert np.isnan(y[1:, 4]).all() and np.isnan(h[:, 4]).all() and np.isnan(c[:, 4]).all()
    others = np.arange(9) != 4
    clean = clean_y[:, others], (clean_h[:, others], clean_c[:, others])
    assert_close((y[:, others], (h[:, others], c[:, others])), clean, 0)
