"""With simd, a row's result does not depend on its batch, the chunking, the layout or the thread count."""

import numpy as np
import pytest

import lstmext
from lstmext.backends.cpu import engine
from lstmext.formats.common.chain import chain_of
from lstmext.ir.stages import Dense

from builders import (
    assert_matches_reference,
    assert_same_bits,
    model_of,
    normal,
    random_call,
    torch_layer,
    torch_model,
    wait_until,
)

FORWARD = [
    {"inputs": 1, "hidden": 20},
    {"inputs": 33, "hidden": 126, "layers": 2},
    {"inputs": 9, "hidden": 70, "projection": 19},
]
FORWARD += [sizes | {"precision": precision} for sizes in FORWARD[1:] for precision in ("int16", "int8")]
MODELS = [*FORWARD, {"inputs": 17, "hidden": 52, "layers": 2, "bidirectional": True}]


@pytest.mark.parametrize("sizes", MODELS)
@pytest.mark.parametrize("ragged", [False, True])
def test_batch(family, sizes, ragged):
    model = torch_model("simd", **sizes)
    x, (h0, c0), lengths = random_call(model, 12, 71, ragged)
    y, (h, c) = model(x, (h0, c0), lengths=lengths)
    for size in (1, 2, 3, 4, 5, 6, 7, 13, 30):
        rows = np.random.default_rng(size).permutation(71)[:size]
        part = model(x[:, rows], (h0[:, rows], c0[:, rows]), lengths=lengths[rows] if ragged else None)
        assert_same_bits(part, (y[:, rows], (h[:, rows], c[:, rows])))


@pytest.mark.parametrize("sizes", FORWARD)
@pytest.mark.parametrize("batch", [1, 5, 30])
def test_chunking(family, sizes, batch):
    model = torch_model("simd", **sizes)
    x, state, _ = random_call(model, 150, batch)
    stream = model.stream(batch, state)
    pieces = [stream.step(x[0])[None], *map(stream.feed, np.split(x[1:], [1, 1, 4, 140]))]
    assert_same_bits((np.concatenate(pieces), stream.state), model(x, state))


@pytest.mark.parametrize("hidden", [*range(1, 22), 24, 25, 26, 32, 33, 34, 36, 40, 41, 42, 48, 49, 52, 56, 64])
def test_a_tiny_cell_and_its_head_on_every_path(family, hidden):
    """Few rows go one by one, more go across the lanes, and a wide input takes the usual way."""
    for inputs, outputs in ((1, 1), (3, 4), (4 * hidden, 2)):
        layer = torch_layer(inputs=inputs, hidden=hidden)
        model = model_of(chain_of([layer, Dense(normal(outputs, hidden), normal(outputs))], False), "simd")
        x, (h0, c0), lengths = random_call(model, 7, 37, ragged=inputs == 3)
        assert_matches_reference(model, x, (h0, c0), lengths, slack=4)
        y, (h, c) = model(x, (h0, c0), lengths=lengths)
        for rows in (slice(1), slice(3), slice(15), slice(17)):
            part = model(x[:, rows], (h0[:, rows], c0[:, rows]), lengths=None if lengths is None else lengths[rows])
            assert_same_bits(part, (y[:, rows], (h[:, rows], c[:, rows])))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("hidden", [64, 65, 66, 68, 73, 80, 95, 96, 97, 161])
def test_a_lone_row_that_takes_its_steps_in_pairs(family, dtype, hidden):
    model = torch_model("simd", dtype, inputs=3, hidden=hidden, bidirectional=True)
    for steps in (3, 4, 5, 6, 600):
        x, (h0, c0), _ = random_call(model, steps, 2)
        y, (h, c) = model(x, (h0, c0))
        assert_same_bits(model(x[:, :1], (h0[:, :1], c0[:, :1])), (y[:, :1], (h[:, :1], c[:, :1])))
    assert_matches_reference(model, x[:40, :1], (h0[:, :1], c0[:, :1]))


@pytest.mark.parametrize("sizes", MODELS)
def test_layout(family, sizes):
    model = torch_model("simd", **sizes)
    x, state, lengths = random_call(model, 9, 7, ragged=True)
    y, final = model(x.swapaxes(0, 1).copy(), state, lengths=lengths, batch_first=True)
    assert_same_bits((y.swapaxes(0, 1), final), model(x, state, lengths=lengths))


@pytest.mark.parametrize("ragged", [False, True])
@pytest.mark.parametrize(
    ("split", "sizes", "steps", "batch"),
    [
        ("rows", {"hidden": 40, "layers": 2}, 40, 70),
        ("directions", {"hidden": 90, "layers": 2, "bidirectional": True}, 90, 2),
        ("layers", {"hidden": 61, "layers": 4}, 500, 1),
        ("layers", {"hidden": 61, "layers": 10, "projection": 40}, 200, 1),
        ("units", {"inputs": 50, "hidden": 601}, 20, 1),
        ("units", {"hidden": 790, "projection": 401}, 10, 1),
    ],
)
@pytest.mark.parametrize("precision", [None, "int16", "int8"])
def test_threads(many_threads, family, precision, split, sizes, steps, batch, ragged):
    """More threads than two may take another split, which has to give the same bits too."""
    model, workspace = torch_model("simd", precision=precision, **sizes), lstmext.Workspace()
    x, state, lengths = random_call(model, steps, batch, ragged)
    alone = model(x, state, lengths=lengths, threads=1)
    for threads in (8, 3, 2):
        assert_same_bits(model(x, state, lengths=lengths, threads=threads, workspace=workspace), alone)
    assert engine.latest_sharing(workspace)[:2] == ((split, 2) if engine.has_openmp() else ("rows", 1))
    if not precision:
        assert_matches_reference(model, x, state, lengths, threads=2)


def test_the_units_of_both_directions_and_several_rows(many_threads, family):
    model, workspace = torch_model("simd", hidden=590, projection=301, bidirectional=True), lstmext.Workspace()
    x, state, lengths = random_call(model, 20, 5, ragged=True)
    shared = model(x, state, lengths=lengths, threads=8, workspace=workspace)
    assert_same_bits(shared, model(x, state, lengths=lengths, threads=1))
    assert engine.latest_sharing(workspace)[0] == ("units" if engine.has_openmp() else "rows")


@pytest.mark.skipif(not engine.has_openmp(), reason="needs threads")
@pytest.mark.parametrize("sizes", [{}, {"projection": 150}, {"bidirectional": True}, {"precision": "int8"}])
def test_a_thread_with_short_rows_assists_one_with_long_rows(many_threads, family, sizes):
    model, workspace = torch_model("simd", hidden=303, **sizes), lstmext.Workspace()
    x, state, _ = random_call(model, 150, 24)
    lengths = [150, 90] + [2] * 22
    alone = model(x, state, lengths=lengths, threads=1)

    def is_assisted(threads):
        assert_same_bits(model(x, state, lengths=lengths, threads=threads, workspace=workspace), alone)
        return engine.latest_sharing(workspace)[2]

    for threads in (3, 8):
        is_assisted(threads)
    wait_until(lambda: is_assisted(2))  # on a busy machine, a thread may start too late to help
