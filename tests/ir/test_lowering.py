"""What lowering promises besides the right numbers."""

from dataclasses import replace

import numpy as np
import pytest

import lstmext
from lstmext import ModelError, limits
from lstmext.formats.common.chain import chain_of
from lstmext.ir import program as ops
from lstmext.ir import stages
from lstmext.ir.building import Builder
from lstmext.ir.checks import prepare
from lstmext.ir.clocks import ONCE
from lstmext.ir.lowering import lower
from lstmext.ir.spec import Node, Output
from lstmext.ir.stages import Convolution, Dense, Scale, Window

from builders import assert_matches_reference, masked_chain, model_of, normal, random_call, torch_layer

NORM = Scale(1 + normal(7, seed=2) / 4, normal(7, seed=3), normal(7, seed=4) / 4)
HEAD = Dense(normal(3, 7) / 3, normal(3))


def primitives(*chain):
    return [[type(op) for op in one.ops] for one in lower(prepare(chain_of(chain))).passes]


def built(*chain):
    builder = Builder()
    x = builder.add(stages.Input("x", "sequence", 5))
    return builder.spec([x], [Output("y", builder.chain(x, chain))], False)


def test_batch_norm_is_folded_into_a_product_on_either_side():
    chain = (torch_layer(), NORM, torch_layer(inputs=7), NORM, Dense(normal(7, 7) / 3), NORM, NORM)
    assert primitives(*chain) == [[ops.Read, ops.Recur, ops.Recur, ops.Product, ops.Write]]
    model = model_of(chain_of(chain))
    assert_matches_reference(model, *random_call(model, 4, 2), slack=10)


@pytest.mark.parametrize("scaling", [Scale(centre=np.full(5, 1e6)), Scale(shift=np.full(5, -1e6))])
def test_a_far_centre_is_subtracted_before_any_product(backend, scaling):
    model = model_of(chain_of([scaling, Scale(np.full(5, 0.5)), torch_layer()]), backend)
    assert_matches_reference(model, normal(6, 2, 5) + np.float32(1e6))


def test_scaling_keeps_an_infinity_to_its_own_feature(backend):
    spec = chain_of([Scale(normal(5), normal(5)), stages.TANH, torch_layer()])
    assert np.isfinite(model_of(spec, backend)(np.float32([[np.inf, 0, 1, 2, 3]]))[0]).all()


def test_a_head_runs_on_the_last_step_alone():
    program = lower(prepare(chain_of([torch_layer(), HEAD, stages.TANH, stages.LAST])))
    assert [one.clock for one in program.passes if any(isinstance(op, ops.Product) for op in one.ops)] == [ONCE]


def test_both_directions_share_a_phase_and_write_y_themselves():
    spec = chain_of([Dense(normal(5, 5)), torch_layer(bidirectional=True)])
    assert [[one.backward for one in phase] for phase in lower(prepare(spec)).phases] == [[False], [False, True]]


def test_a_deep_bidirectional_stack_stores_two_layers_at_most():
    program = lower(prepare(chain_of([torch_layer(inputs=14, bidirectional=True)] * 9)))
    written = [buffer for one in program.passes for op in one.ops for buffer in op.written]
    assert len({buffer.number for buffer in written if buffer.role == "between"}) == 2 * 2


@pytest.mark.parametrize("call", ["__call__", "final_state"])
def test_a_mask_takes_no_memory_that_grows_with_x(call):
    model, workspace, sizes = model_of(masked_chain("repeat", 0, HEAD), "simd"), lstmext.Workspace(), set()
    for steps in (1000, 50_000):
        getattr(model, call)(normal(steps, 2, 5), workspace=workspace, threads=1)
        sizes.add(workspace.nbytes)
    assert len(sizes) == 1


def test_the_mean_of_a_long_sequence_does_not_drift(backend):
    x = np.full((300_000, 5), 0.1, np.float32)
    spec = replace(chain_of([torch_layer()]), outputs=(Output("mean", 2),))
    spec = replace(spec, nodes=(*spec.nodes, Node(stages.Total("mean"), (0,))))
    np.testing.assert_allclose(model_of(spec, backend)(x)[0], x[0], rtol=3e-7)


@pytest.mark.parametrize(
    "idiom",
    [
        [stages.Pad(4, 0), Convolution(normal(5, 3, 5), None, Window(3, dilation=2))],
        [Convolution(normal(5, 3, 5), None, Window(3, before=2, after=2)), stages.Crop(0, -2)],
    ],
)
def test_the_usual_spellings_of_a_causal_convolution_stream(idiom):
    model, x = model_of(built(*idiom, torch_layer())), normal(9, 5)
    stream = model.stream()
    want = model_of(chain_of([*idiom, torch_layer()]))(x)[0]
    np.testing.assert_allclose([stream.step(step) for step in x], want, atol=1e-6)


def test_the_number_of_stages_has_a_limit():
    chain = [torch_layer(), *[stages.TANH] * (limits.MOST_STAGES - 1)]
    assert model_of(built(*chain))(normal(2, 5))[0].shape == (2, 7)
    with pytest.raises(ModelError, match="number of stages is 4,097, past the limit of 4,096"):
        prepare(built(*chain, stages.TANH))


def test_doubling_a_value_again_and_again_makes_few_operations():
    builder = Builder()
    x = builder.add(stages.Input("x", "sequence", 5))
    y = builder.add(torch_layer(), x)
    for _ in range(15):
        y = builder.add(stages.Concatenate(), y, y)
    assert sum(len(one.ops) for one in lower(prepare(builder.spec([x], [Output("y", y)], False))).passes) < 100


def test_a_weight_counts_towards_the_limit_each_time_that_it_is_used(monkeypatch):
    monkeypatch.setattr(limits, "MOST_BYTES", 20_000)
    shared = Dense(normal(7, 7))
    model_of(built(torch_layer(), *[shared] * 50))
    with pytest.raises(ModelError, match="weights and tables that its stages use"):
        model_of(built(torch_layer(), *[shared] * 200))


def test_scratch_for_a_very_wide_step_holds_few_steps():
    model = model_of(built(torch_layer(), Dense(normal(1 << 20, 7)), stages.Reduce("max", 1 << 20)))
    model(normal(140, 5), workspace=(workspace := lstmext.Workspace()), threads=1)
    assert workspace.nbytes < 100 << 20


@pytest.mark.parametrize(
    "stage",
    [
        stages.Pool("mean", Window(3, 2, 1, 1, -1), counts_padding=True),
        Convolution(normal(5, 3, 5), None, Window(3, 2, 1, 1, -1, "ceil")),
    ],
)
def test_only_a_plain_convolution_may_crop(stage):
    with pytest.raises(ModelError, match="the padding after is -1"):
        built(stage)


def test_lengths_count_the_steps_of_an_input_alone():
    with pytest.raises(ModelError, match="lengths can only count"):
        built(stages.Crop(2), stages.Pad(2, 0), stages.LengthMask())


def test_any_value_but_zero_lets_a_step_through(backend):
    builder = Builder()
    x, mask = (builder.add(stages.Input(name, "sequence", width)) for name, width in (("x", 5), ("mask", 1)))
    y = builder.add(replace(torch_layer(), masked="repeat"), x, mask)
    model = model_of(builder.spec([x, mask], [Output("y", y)], False), backend)
    assert_matches_reference(model, (normal(4, 1, 5), np.float32([0, -1, 0, -2]).reshape(4, 1, 1)))


@pytest.mark.parametrize("backend", ["simd", "blas"])
def test_a_mask_tells_a_denormal_from_zero(backend):
    x = np.float32([0, 1e-40, -0.0]).repeat(5).reshape(3, 5)
    assert model_of(masked_chain("zero", 0), backend)(x)[0].any(axis=1).tolist() == [False, True, False]
