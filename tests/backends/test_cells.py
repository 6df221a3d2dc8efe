"""The activations by themselves, and what every setting of the cell must keep."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import lstmext
from lstmext.formats.common.chain import chain_of
from lstmext.ir.spec import Node, Output, Spec
from lstmext.ir.stages import FUNCTIONS, Activation, Cell, Input, Recurrent

import reference
from builders import assert_same_bits, model_of, normal, random_call, spec_of, time_major, torch_layer, torch_model
from peer_models import arm_weights


def function_of(activation, dtype):
    """A model whose y is activation(x): the gates are constant and the cell forgets at once."""
    weights, bias = np.array([[0.0], [0.0], [1.0], [0.0]]), np.array([1.0, 0.0, 0.0, 1.0])
    same = Activation("identity")
    cell = Cell(
        weights, np.zeros((4, 1)), bias, gate_activation=same, candidate_activation=activation, output_activation=same
    )
    model = model_of(chain_of([Recurrent((cell,))]), "simd", dtype)
    return lambda x: model(x[None, :, None])[0].ravel()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("function", FUNCTIONS[: FUNCTIONS.index("gelu")])
def test_activation_is_right_to_a_few_roundings(family, function, dtype):
    activation, magnitudes = Activation(function, 0.5, 2.0), np.r_[0, 0.5, np.geomspace(1e-12, 1e30, 4000)]
    x = np.r_[magnitudes, -magnitudes, np.linspace(-20, 20, 4001)].astype(dtype)
    want = reference.activate(activation, x.astype(np.float64))
    # Reducing the exponent rounds ln 2 and a product, each in proportion to x. Affine functions cancel near zero.
    rounding = np.finfo(dtype).eps * (4 + np.minimum(-np.minimum(x, 0), 60))
    floor = 2 * np.finfo(dtype).eps if function in ("affine", "hard_sigmoid") else 1e-26
    assert (np.abs(function_of(activation, dtype)(x) - want) <= rounding * np.abs(want) + floor).all()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("function", FUNCTIONS[FUNCTIONS.index("gelu") :])
def test_a_function_is_right_over_the_whole_range(family, backend, function, dtype):
    activation, limits = Activation(function, 0.5), np.finfo(dtype)
    magnitudes = np.r_[0, 0.5, 1, np.geomspace(limits.tiny * 1e3, limits.max / 2, 3000), np.linspace(0, 100, 4001)]
    x = np.r_[magnitudes, -magnitudes, np.inf, np.nan].astype(dtype)
    nodes = (Node(Input("x", "sequence", 1)), Node(activation, (0,)), Node(torch_layer(inputs=1), (0,)))
    got = model_of(Spec(nodes, (Output("y", 1),)), backend, dtype)(x[:, None])[0].ravel()
    with np.errstate(all="ignore"):
        want = reference.activate(activation, x.astype(np.float64))
        # An exponential magnifies the rounding of its argument. erf is exact only beside 1.
        argument = {"exp": x, "silu": x, "gelu": x * x, "gelu_tanh": x * x * x}.get(function, 0 * x)
        rounding = limits.eps * (8 + np.minimum(np.abs(np.nan_to_num(argument)), -2 * np.log(limits.tiny)))
        floor = 4 * limits.eps if function == "erf" else 1e3 * limits.tiny
        is_close = np.abs(got - want) <= rounding * np.abs(want) + floor
        assert (is_close | (got == want.astype(dtype)) | (np.isnan(got) & np.isnan(want))).all(), x[~is_close]


@pytest.mark.parametrize("function", [name for name in FUNCTIONS if name != "differs"])
def test_activations_and_clips_keep_nan(family, function):
    activation = Activation(function, 0.5, 2.0)
    (cell,) = spec_of(torch_model(projection=3)).cells
    clips = {"gate_clip": 1.0, "cell_clip": 1.0, "projection_clip": 1.0}
    cell = replace(
        cell, gate_activation=activation, candidate_activation=activation, output_activation=activation, **clips
    )
    y, (_, c) = model_of(chain_of([Recurrent((cell,))]), "simd")(np.full((1, 5), np.nan))
    assert np.isnan(y).all() and np.isnan(c).all()


@pytest.mark.parametrize("norm", [False, True])
@pytest.mark.parametrize("cifg", [False, True])
def test_splitting_units_keeps_the_bits(many_threads, family, cifg, norm):
    weights = arm_weights(20, 333, cifg=cifg, peephole=True, projection=250, norm=norm) | {"projection_clip": 0.1}
    model = time_major(weights, backend="simd")
    x, state, lengths = random_call(model, 40, 3, ragged=True)
    for threads in (2, 5):
        assert_same_bits(model(x, state, lengths=lengths, threads=threads), model(x, state, lengths=lengths, threads=1))


def test_one_workspace_serves_models_in_turn_and_then_stops_growing():
    arm = time_major(arm_weights(5, 33, cifg=True, peephole=True, projection=9, norm=True))
    models = [arm, torch_model("blas", "float64", hidden=50), torch_model(layers=2, bidirectional=True)]
    x, workspace, sizes = normal(20, 3, 5), lstmext.Workspace(), []
    for model in models * 2:
        model(x * np.nan, workspace=workspace)  # what it leaves behind must not matter
        assert_same_bits(model(x, workspace=workspace), model(x))
        sizes.append(workspace.nbytes)
    assert len(set(sizes[2:])) == 1


def test_a_workspace_in_two_threads_at_once_is_an_error_and_spoils_nothing():
    model, x, refused = torch_model(hidden=64), normal(4000, 1, 5), threading.Event()
    want, workspace = model(x)[0], lstmext.Workspace()

    def keep_calling(mine):
        for _ in range(2000):
            try:
                np.testing.assert_array_equal(model(x, workspace=workspace)[0], want)
            except lstmext.InputError as error:
                assert "this Workspace is in use" in str(error)
                refused.set()
            if refused.is_set():
                return

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(keep_calling, range(2)))
    assert refused.is_set()
