"""Each way that the OpenCL back end can take, against the reference. The shared tests run it with its own choices."""

import subprocess
import sys
from functools import lru_cache
from pathlib import Path
from typing import get_args

import numpy as np
import pytest

from lstmext import ModelError
from lstmext.formats.common.chain import chain_of
from lstmext.ir import stages
from lstmext.ir.building import Builder
from lstmext.ir.spec import Output
from lstmext.ir.stages import FINAL, LAST, Activation, Cell, Dense, Embedding, Recurrent, Softmax
from lstmext.runtime.model import core_of

import reference
from builders import assert_matches_reference, assert_same_bits, model_of, normal, random_call, spec_of, torch_model
from networks import random_network
from strategies import SLACK

tuning = pytest.importorskip("lstmext.backends.opencl.tuning")
pytestmark = pytest.mark.usefixtures("opencl")


def cell(inputs, hidden, outputs=None, peepholes=False, norm=False, seed=0, **options):
    kind = options.get("kind", "lstm")
    gates = 1 if kind == "rnn" else 3 if kind != "lstm" or options.get("derived_gate") else 4
    rng, rows = np.random.default_rng(seed), hidden * gates

    def draw(*shape):
        return rng.uniform(-1, 1, shape) / shape[-1] ** 0.5

    return Cell(
        draw(rows, inputs),
        draw(rows, outputs or hidden),
        draw(rows),
        peepholes=rng.uniform(-1, 1, rows - hidden) if peepholes else None,
        norm_weights=rng.uniform(0.5, 1, rows) if norm else None,
        projection=draw(outputs, hidden) if outputs else None,
        projection_bias=draw(outputs) if outputs else None,
        reset_bias=draw(hidden) if kind == "gru" else None,
        **options,
    )


def both_ways(*sizes, merge="concat", reverse=False, **options):
    return Recurrent((cell(*sizes, **options), cell(*sizes, seed=1, backward=True, **options)), merge, reverse)


CLIPS = {"gate_clip": 1.0, "cell_clip": 0.6, "projection_clip": 0.2}
CHAINS = {
    "plain": (both_ways(5, 21),),
    "every option": (both_ways(3, 18, 7, merge="sum", peepholes=True, norm=True, derived_gate="input", **CLIPS),),
    "norm alone": (Recurrent((cell(3, 35, norm=True, backward=True),), reverse_output=True), LAST),
    "unlike cells": (
        Embedding(normal(11, 4)),
        Recurrent((cell(4, 6, 70, derived_gate="forget", backward=True), cell(4, 9, peepholes=True))),
        FINAL,
        Dense(normal(37, 79) / 9),
        Softmax(logarithm=True),
    ),
}


@pytest.fixture(params=["one launch", "stepped"])
def path(request, monkeypatch):
    monkeypatch.setattr(tuning, "takes_one_launch", lambda *_: request.param == "one launch")


def home_of(model):
    return core_of(model).engine._home


def check(model, *shapes):
    for steps, batch in shapes:
        assert_matches_reference(model, *random_call(model, steps, batch, batch > 1), batch > 4, slack=SLACK)


@pytest.mark.parametrize("name", CHAINS)
def test_both_paths_in_one_run_and_in_several(monkeypatch, path, name):
    monkeypatch.setattr(tuning, "MOST_RUN_STEPS", 3)
    check(model_of(chain_of(CHAINS[name]), "opencl"), (3, 19), (0, 19), (7, 19))


@pytest.mark.parametrize("kind", ["lstm", "gru", "gru_reset_before", "rnn"])
def test_both_paths_of_each_kind_with_a_mask_a_computed_start_and_final_states(monkeypatch, path, kind):
    builder, starts = Builder(), "hc" if kind == "lstm" else "h"
    x, vector = builder.add(stages.Input("x", "sequence", 3)), builder.add(stages.Input("start", "vector", 26))
    layer = Recurrent(both_ways(3, 13, kind=kind, gate_clip=1.0).cells, masked="repeat", starts=starts)
    y = builder.add(layer, x, builder.add(stages.Mask(0), x), *[vector] * len(starts))
    outputs = [Output("y", y), *(Output(part, builder.add(stages.Final(part), y)) for part in "hc")]
    monkeypatch.setattr(tuning, "MOST_RUN_STEPS", 3)
    check(model_of(builder.spec([x, vector], outputs, False), "opencl"), (0, 5), (5, 5))


def test_both_paths_take_an_infinite_input_to_a_gru(path):
    model, x = model_of(chain_of([Recurrent((cell(3, 13, kind="gru"),))]), "opencl"), normal(4, 5, 3)
    x[1, 2, 0] = np.inf
    assert_matches_reference(model, x, slack=SLACK)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_every_tile_of_a_large_cell(monkeypatch, dtype):
    spec = chain_of([Recurrent((cell(18, 261, 66, peepholes=True, norm=True),))])
    for tile in tuning._TILES if dtype == "float32" else tuning._TILES[-2:]:
        monkeypatch.setattr(tuning, "step_tile", lambda *_, tile=tile: tile)
        check(model_of(spec, "opencl", dtype), (2, tile.rows + 1))


@pytest.mark.parametrize(("hidden", "batch", "directions"), [(200, 32, 2), (256, 64, 1), (512, 128, 1), (1024, 4, 1)])
def test_step_tiles_keep_a_large_gpu_busy(hidden, batch, directions):
    limits, large = tuning.Limits(256, 48 << 10, 132), spec_of(torch_model(hidden=hidden)).cells[0]
    assert directions * tuning.step_tile(limits, large, batch, directions).groups(batch, hidden) >= 100


@pytest.mark.parametrize("hidden", [127, 150])
def test_weights_beyond_the_registers_are_streamed(hidden):
    model = torch_model("opencl", hidden=hidden)
    split = tuning.split_depth(home_of(model).device.limits, spec_of(model).cells[0])
    assert split.held < split.chunks_each
    check(model, (3, 2))


@pytest.mark.parametrize("group", [16, 64])
def test_a_device_with_small_work_groups(monkeypatch, group):
    device = home_of(torch_model("opencl")).device
    monkeypatch.setattr(device, "limits", tuning.Limits(group, 16 << 10, 100))
    check(model_of(chain_of([both_ways(5, 9, norm=True), Recurrent((cell(18, 70, 5, norm=True),))]), "opencl"), (2, 9))


@pytest.fixture
def limit_kernels(monkeypatch):
    """Makes the driver give some kernels a limit of their own, and refuse launches past it, as a GPU's would."""
    import pyopencl as cl

    device, limits, launched = home_of(torch_model("opencl")).device, {}, set()
    query, launch = cl.Kernel.get_work_group_info, cl.enqueue_nd_range_kernel

    def limited_launch(queue, kernel, size, group, *rest):
        assert group[0] <= limits.get(kernel.function_name, group[0]), kernel.function_name
        launched.add(kernel.function_name)
        return launch(queue, kernel, size, group, *rest)

    monkeypatch.setattr(cl.Kernel, "get_work_group_info", lambda k, *a: limits.get(k.function_name) or query(k, *a))
    monkeypatch.setattr(cl, "enqueue_nd_range_kernel", limited_launch)
    for cache in ("kernels", "_most"):
        monkeypatch.setattr(device, cache, lru_cache(getattr(device, cache).__wrapped__))
    return limits, launched


def test_kernels_with_limits_of_their_own_are_rebuilt_smaller(limit_kernels):
    limits, launched = limit_kernels
    limits |= {"whole_run": 48, "finish_row": 100, "dense": 64, "softmax": 16, "apply": 32, "zero_padding": 128}
    layers = both_ways(5, 21), Recurrent((cell(42, 70, 5, norm=True),))  # the second is now too wide for one launch
    chain = (*layers, Dense(normal(37, 5)), Activation("tanh"), Softmax())
    check(model_of(chain_of(chain), "opencl"), (3, 9))
    assert launched >= limits.keys()


def test_a_kernel_that_allows_too_few_work_items_is_refused(limit_kernels):
    limit_kernels[0]["dense"] = 8
    with pytest.raises(ModelError, match="dense kernels in work-groups of at most 8"):
        torch_model("opencl")(normal(2, 5))


def spec_of_every_primitive():
    builder = Builder()
    add, chain = builder.add, builder.chain
    tokens, x = add(stages.Input("tokens", "tokens", 1)), add(stages.Input("x", "sequence", 12))
    both = add(stages.Concatenate(), add(Embedding(normal(11, 6)), tokens), x)
    causal = stages.Convolution(normal(12, 3, 18) / 7, normal(12), stages.Window(3, 1, 2, before=4))
    y = chain(both, [causal, stages.LayerNorm(normal(4), normal(4), 0.05, 3), Dense(normal(35, 6) / 3, None, 2)])
    y = chain(y, [Softmax(groups=2), stages.Select(np.arange(70)[::-7].copy()), both_ways(10, 6)])
    pooled = add(stages.Pool("max", stages.Window(3, 2, padding="same")), y)
    weighted = add(stages.Join("multiply"), pooled, chain(pooled, [stages.Reduce("mean", 12, 1), stages.TimeSoftmax()]))
    ends = {
        "pooled": add(stages.Concatenate(), pooled, add(stages.Step(1), y), pooled),
        "steps": chain(weighted, [stages.Total("sum"), Activation("gelu"), stages.Unflatten(3)]),
        "last": add(LAST, y),
        "mean": add(stages.Total("mean"), y),
    }
    return builder.spec([tokens, x], [Output(*end) for end in ends.items()], False)


def test_every_primitive():
    check(model_of(spec_of_every_primitive(), "opencl"), (0, 2), (2, 1), (7, 5))


def test_a_single_step_that_is_an_output_too_serves_every_step():
    builder = Builder()
    x = builder.add(stages.Input("x", "sequence", 5))
    y = builder.add(Recurrent((cell(5, 7),)), x)
    vector = builder.chain(y, [FINAL, stages.TANH])
    outputs = [builder.add(stages.Repeat(1), vector), builder.add(stages.Join("add"), y, vector)]
    check(model_of(builder.spec([x], map(Output, "ab", outputs), False), "opencl"), (4, 3))


def test_every_function_and_join_keeps_nan():
    builder = Builder()
    a, b = (builder.add(stages.Input(name, "sequence", 5)) for name in "ab")
    results = [builder.add(Activation(function, 0.25, 0.75), a) for function in stages.FUNCTIONS]
    results += [builder.add(stages.Join(operation), a, b) for operation in get_args(stages.Operation)]
    results += [builder.add(stages.Reduce(operation, 5, 1), a) for operation in ("sum", "max")]
    layer = builder.add(Recurrent((cell(5, 7),)), b)
    spec = builder.spec([a, b], [Output(f"y{place}", place) for place in results], False, also=[layer])
    x = 3 * normal(2, 6, 2, 5)
    x[0, 0, 0], x[1, 1, 0, :2], x[0, 2, 0, 3] = (np.nan, 0, 0.25, 60, -60), (0, np.nan), np.nan
    got, want = model_of(spec, "opencl")(tuple(x))[0], reference.run(spec, tuple(x))[0]
    for mine, theirs in zip(got, want, strict=True):
        np.testing.assert_allclose(mine, theirs, rtol=3e-6, atol=3e-6)


@pytest.fixture
def launches(monkeypatch):
    """The names of the kernels that are queued."""
    import pyopencl as cl

    names, launch = [], cl.enqueue_nd_range_kernel
    monkeypatch.setattr(cl, "enqueue_nd_range_kernel", lambda *a: names.append(a[1].function_name) or launch(*a))
    return names


def test_a_stack_launches_no_copy_and_its_directions_run_together(launches):
    model = model_of(chain_of([Embedding(normal(11, 5)), both_ways(5, 21), both_ways(42, 21)]), "opencl")
    x, state, _ = random_call(model, 4, 3)
    model(x, state)
    model.final_state(x)
    assert launches == ["read_taps", *["dense", "dense", "whole_run"] * 2] * 2


def test_scratch_does_not_grow_with_depth():
    def peak(layers):
        model = torch_model("opencl", layers=layers, bidirectional=True)
        home_of(model).pool.free_held()
        model(normal(200, 3, 5))
        return home_of(model).pool.managed_bytes

    assert peak(12) < 1.1 * peak(3)


def check_pieces(monkeypatch, launches, model, *shapes):
    for steps, batch in shapes:
        x, state, lengths = random_call(model, steps, batch, batch > 1)
        launches.clear()
        want, in_one = model(x, state, lengths=lengths), len(launches)
        with monkeypatch.context() as patch:
            patch.setattr(tuning, "RUN_BYTES", 3 * batch * core_of(model).engine._widest * 4)
            assert_same_bits(model(x, state, lengths=lengths), want)
            assert len(launches) > 3 * in_one
            assert_same_bits(((), model.final_state(x, state, lengths=lengths)), ((), want[1]))
            assert_matches_reference(model, x, state, lengths, batch_first=True, slack=SLACK)


@pytest.mark.parametrize("seed", range(5))
def test_a_long_input_goes_to_the_device_in_pieces(monkeypatch, launches, seed):
    check_pieces(monkeypatch, launches, model_of(random_network(seed, forward=True), "opencl"), (14, 1), (11, 4))


def test_the_last_step_of_a_row_that_ended_in_an_earlier_piece(monkeypatch, launches):
    builder = Builder()
    inputs = [builder.add(stages.Input(name, "sequence", 5)) for name in "ab"]
    lasts = [builder.chain(x, [Recurrent((cell(5, 7),)), LAST]) for x in inputs]
    joined = builder.chain(builder.add(stages.Join("add"), *lasts), [stages.SIGMOID])
    outputs = [Output("joined", joined), Output("head", builder.add(stages.SIGMOID, lasts[0]))]
    check_pieces(monkeypatch, launches, model_of(builder.spec(inputs, outputs, False), "opencl"), (12, 19))


def test_the_profile_counts_what_the_cpu_counts():
    events = {}
    for backend in ("simd", "opencl"):
        model = model_of(spec_of_every_primitive(), backend)
        x, state, lengths = random_call(model, 7, 5, ragged=True)
        model.add_observer(events.setdefault(backend, []).append)
        model(x, state, lengths=lengths)
    assert [(one.name, one.flops) for one in events["opencl"]] == [(one.name, one.flops) for one in events["simd"]]
    assert all(one.seconds > 0 for one in events["opencl"] if one.flops)


@pytest.mark.builds
def test_no_race_or_stray_access_under_oclgrind(tmp_path):
    """PoCL runs a work-group's items one after another, so a missing barrier would show only on a GPU."""
    log = tmp_path / "log"
    simulator = ["oclgrind", "--data-races", "--check-api", "--uniform-writes", "--log", log]
    selected = "both_paths or small_work_groups or streamed or every_primitive or ended_in_an_earlier"
    tests = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", Path(__file__), "-k", selected]
    done = subprocess.run([*simulator, *tests], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert (done.returncode, "skipped" in done.stdout) == (0, False), done.stdout
    assert log.read_text()[:3000] == ""
