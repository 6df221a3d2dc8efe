"""Each way that the OpenCL back end can take, against the reference. The shared tests run it with its own choices."""

import subprocess
import sys
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import numpy as np
import pytest

from lstmext import ModelError
from lstmext.ir.spec import Activation, Cell, Dense, Embedding, Pooling, Recurrent, Spec

from builders import assert_matches_reference, model_of, normal, random_call, torch_model
from strategies import SLACK

tuning = pytest.importorskip("lstmext.backends.opencl.tuning")
pytestmark = pytest.mark.usefixtures("opencl")


def cell(inputs, hidden, outputs=None, peepholes=False, norm=False, seed=0, **options):
    rng, rows = np.random.default_rng(seed), hidden * (3 if options.get("derived_gate") else 4)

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
        **options,
    )


def both_ways(*sizes, merge="concat", reverse=False, **options):
    return Recurrent((cell(*sizes, **options), cell(*sizes, seed=1, backward=True, **options)), merge, reverse)


CLIPS = {"gate_clip": 1.0, "cell_clip": 0.6, "projection_clip": 0.2}
CHAINS = {
    "plain": (both_ways(5, 21),),
    "every option": (both_ways(3, 18, 7, merge="sum", peepholes=True, norm=True, derived_gate="input", **CLIPS),),
    "norm alone": (Recurrent((cell(3, 35, norm=True, backward=True),), reverse_output=True), Pooling("last")),
    "unlike cells": (
        Embedding(normal(11, 4)),
        Recurrent((cell(4, 6, 70, derived_gate="forget", backward=True), cell(4, 9, peepholes=True))),
        Pooling("final"),
        Dense(normal(37, 79) / 9),
        Activation("log_softmax"),
    ),
}


@pytest.fixture(params=["one launch", "stepped"])
def path(request, monkeypatch):
    monkeypatch.setattr(tuning, "takes_one_launch", lambda *_: request.param == "one launch")


def check(model, *shapes):
    for steps, batch in shapes:
        assert_matches_reference(model, *random_call(model, steps, batch, batch > 1), batch > 4, slack=SLACK)


@pytest.mark.parametrize("name", CHAINS)
def test_both_paths_in_one_run_and_in_several(monkeypatch, path, name):
    model = model_of(Spec(CHAINS[name]), "opencl")
    check(model, (3, 19), (0, 19))
    monkeypatch.setattr(tuning, "MOST_RUN_STEPS", 3)
    check(model, (7, 19))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_every_tile_of_a_large_cell(monkeypatch, dtype):
    model = model_of(Spec((Recurrent((cell(18, 261, 66, peepholes=True, norm=True),)),)), "opencl", dtype)
    for tile in tuning._TILES if dtype == "float32" else tuning._TILES[-2:]:
        monkeypatch.setattr(tuning, "step_tile", lambda *_, tile=tile: tile)
        check(model, (2, tile.rows + 1))


@pytest.mark.parametrize(("hidden", "batch", "directions"), [(200, 32, 2), (256, 64, 1), (512, 128, 1), (1024, 4, 1)])
def test_step_tiles_keep_a_large_gpu_busy(hidden, batch, directions):
    limits, large = tuning.Limits(256, 48 << 10, 132), torch_model(hidden=hidden)._spec.cells[0]
    assert directions * tuning.step_tile(limits, large, batch, directions).groups(batch, hidden) >= 100


@pytest.mark.parametrize("hidden", [127, 150])
def test_weights_beyond_the_registers_are_streamed(hidden):
    model = torch_model("opencl", hidden=hidden)
    split = tuning.split_depth(model._engine._home.device.limits, model._spec.cells[0])
    assert split.held < split.chunks_each
    check(model, (3, 2))


@pytest.mark.parametrize("group", [16, 64])
def test_a_device_with_small_work_groups(monkeypatch, group):
    device = torch_model("opencl")._engine._home.device
    monkeypatch.setattr(device, "limits", tuning.Limits(group, 16 << 10, 100))
    check(model_of(Spec((both_ways(5, 9, norm=True), Recurrent((cell(18, 70, 5, norm=True),)))), "opencl"), (2, 9))


@pytest.fixture
def limit_kernels(monkeypatch):
    """Makes the driver give some kernels a limit of their own, and refuse launches past it, as a GPU's would."""
    import pyopencl as cl

    device, limits, launched = torch_model("opencl")._engine._home.device, {}, set()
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
    stages = (*layers, Dense(normal(37, 5)), Activation("tanh"), Activation("softmax"))
    check(model_of(Spec(stages), "opencl"), (3, 9))
    assert launched >= limits.keys()


def test_a_kernel_that_allows_too_few_work_items_is_refused(limit_kernels):
    limit_kernels[0]["dense"] = 8
    with pytest.raises(ModelError, match="dense kernels in work-groups of at most 8"):
        torch_model("opencl")(normal(2, 5))


@pytest.mark.parametrize("keep", [None, "last", "final"])
def test_a_long_input_goes_to_the_device_in_pieces(monkeypatch, keep):
    spec = torch_model()._spec
    model = model_of(replace(spec, stages=(*spec.stages, *[Pooling(keep)] * bool(keep))), "opencl")
    monkeypatch.setattr(tuning, "RUN_BYTES", 3 * 5 * 7 * 4)
    check(model, (40, 1), (11, 4), (11, 5))


@pytest.mark.builds
def test_no_race_or_stray_access_under_oclgrind(tmp_path):
    """PoCL runs a work-group's items one after another, so a missing barrier would show only on a GPU."""
    log = tmp_path / "log"
    simulator = ["oclgrind", "--data-races", "--check-api", "--uniform-writes", "--log", log]
    selected = "both_paths or small_work_groups or streamed"
    tests = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", Path(__file__), "-k", selected]
    done = subprocess.run([*simulator, *tests], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert (done.returncode, "skipped" in done.stdout) == (0, False), done.stdout
    assert log.read_text()[:3000] == ""
