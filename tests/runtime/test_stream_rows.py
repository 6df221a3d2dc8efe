"""One stream that serves many sequences: rows that advance apart, branches and pickles."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import lstmext
from lstmext import InputError
from lstmext.ir.spec import Node, Output, Spec
from lstmext.ir.stages import Convolution, Input, Mask, Total, Window

from builders import each, lengths_of, model_of, normal, random_call, rows_of, steps_of, torch_layer, torch_model
from networks import random_network


def remembering(backend="auto"):
    """It carries a convolution's history, a mask's flag and a running mean."""
    window = Window(3, before=2)
    nodes = (
        Node(Input("x", "sequence", 5)),
        Node(Mask(0.0), (0,)),
        Node(Convolution(normal(5, 3, 5), None, window), (0,)),
        Node(replace(torch_layer(), masked="repeat"), (2, 1)),
        Node(Total("mean"), (3,)),
    )
    return model_of(Spec(nodes, (Output("y", 3), Output("mean", 4)), batch_first=False), backend)


def assert_alike(got, want, backend="simd"):
    """BLAS rounds a row by the size of its batch."""
    for mine, theirs in zip(each(got), each(want), strict=True):
        np.testing.assert_allclose(mine, theirs, *[1e-5 if backend == "blas" else 0] * 2, strict=True)


def check_rows_advance_apart(model, backend):
    stream, alone = model.stream(5), [model.stream() for _ in range(5)]
    for turn, rows in enumerate([[3, 0], [4, 3, 1], [0], [1, 3], [4, 3, 2, 1, 0]]):
        x, _, lengths = random_call(model, 3, len(rows), ragged=turn == 1, seed=turn)
        y = (
            stream.step(steps_of(x, model.inputs, 0), rows=rows)
            if turn == 3
            else stream.feed(x, rows=rows, lengths=lengths)
        )
        for place, row in enumerate(rows):
            own = rows_of(x, model.inputs, [place])
            if turn == 3:
                got, want = tuple(part[[place]] for part in each(y)), alone[row].step(steps_of(own, model.inputs, 0))
            else:
                got, want = (
                    rows_of(y, model.outputs, [place]),
                    alone[row].feed(own, lengths=lengths_of(lengths, [place])),
                )
            assert_alike(got, want, backend)
    assert_alike(stream.state, tuple(np.concatenate([one.state[n] for one in alone], axis=1) for n in (0, 1)), backend)


def test_rows_advance_as_separate_streams_would(backend):
    check_rows_advance_apart(remembering(backend), backend)


@pytest.mark.parametrize("seed", range(12))
def test_so_do_those_of_any_network(seed):
    check_rows_advance_apart(model_of(random_network(seed, forward=True), "simd"), "simd")


def test_so_do_observed_rows():
    model, events = remembering("simd"), []
    model.add_observer(events.append)
    check_rows_advance_apart(model, "simd")
    assert events


@pytest.mark.parametrize(
    ("rows", "meant"),
    [
        ((3, -4), [3, 0]),
        (2, [2]),
        (np.int16(2), [2]),
        (range(1, 3), [1, 2]),
        (np.array([-1, 1], np.int32), [3, 1]),
        (np.array([3, 1], np.uint8), [3, 1]),
        (np.array([3, 1], ">i8"), [3, 1]),
        (np.arange(4)[::-2], [3, 1]),
        ([False, True, False, True], [1, 3]),
        (np.array([True, False, False, True]), [0, 3]),
        (np.zeros(4, bool), []),
        ([], []),
    ],
)
def test_the_ways_to_name_rows(backend, rows, meant):
    model, x = remembering(backend), normal(2, len(meant), 5)
    stream, small = model.stream(4), model.stream(len(meant))
    assert_alike(stream.feed(x, rows=rows), small.feed(x))
    assert_alike(stream.step(x[0], rows=rows), small.step(x[0]))
    assert_alike(stream.take(rows).state, small.state)
    assert np.flatnonzero(stream.state[0].any(axis=(0, 2))).tolist() == sorted(meant)
    stream.reset(rows)
    assert not stream.state[0].any()


def test_one_chosen_row_needs_no_batch_axis(backend):
    model, x = remembering(backend), normal(3, 5)
    stream, alone = model.stream(4), model.stream()
    assert_alike(stream.feed(x, rows=2), alone.feed(x))
    assert_alike(stream.step(x[0], rows=[2]), alone.step(x[0]))


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([1, 1], "names row 1 twice"),
        (np.array([3, -1]), "names row 3 twice"),
        ([0, 4], r"rows holds 4, but this stream has rows 0\.\.3"),
        (np.array([0, -5]), "rows holds -5"),
        (np.array([0, 2**64 - 1], np.uint64), "rows holds 18446744073709551615"),
        ({0, 1}, "rows is a set, but must be a list of indices"),
        ([0, 2**70], "rows must be an array of real numbers"),
        ([0.0, 1.0], "must hold integers or booleans"),
        (np.array([True, True]), r"boolean mask of shape \(2,\), but this stream has 4 rows"),
        ([[0, 1]], "must be a flat list"),
        ([0, 1, 2], "but a step of 3 rows takes|has 2 rows, but rows names 3"),
    ],
)
def test_bad_rows_change_nothing(backend, rows, message):
    stream, x = remembering(backend).stream(4), normal(3, 2, 5)
    for call, given in ((stream.step, x[0]), (stream.feed, x)):
        with pytest.raises(InputError, match=message):
            call(given, rows=rows)
    assert not stream.state[0].any()
    stream.step(x[0], rows=[1, 3])


def reassigned(stream):
    stream.state = stream.state
    return stream


@pytest.mark.parametrize(
    ("branch", "rows"),
    [
        (lambda stream: stream.take([2, 0, 2, -1]), [2, 0, 2, 2]),
        (lambda stream: pickle.loads(pickle.dumps(stream)), [0, 1, 2]),
        (copy.deepcopy, [0, 1, 2]),
        (lambda stream: reassigned(copy.copy(stream)), [0, 1, 2]),
    ],
)
def test_a_branch_carries_everything_and_goes_its_own_way(backend, branch, rows):
    model, x = remembering(backend), normal(6, 3, 5)
    x[4, 0] = 0  # masked, so that y is the one held from before
    stream = model.stream(3)
    stream.feed(x[:4])
    other = branch(stream)
    assert type(other) is lstmext.Stream
    got = other.feed(x[4:, rows])
    assert_alike(got, rows_of(stream.feed(x[4:]), model.outputs, rows), backend)


def test_streams_that_are_pickled_together_hold_the_weights_once():
    model = remembering()
    assert len(pickle.dumps([model.stream() for _ in range(5)])) < 1.5 * len(pickle.dumps(model.stream()))


def test_threads_that_step_different_rows_take_turns(backend):
    model, x = torch_model(backend, hidden=64), normal(6, 40, 30, 5)
    stream = model.stream(6)

    def serve(row):
        stream.reset([row])
        ys = [stream.feed(chunk[:, None], rows=[row])[:, 0] for chunk in x[row]]
        return np.concatenate([*ys, stream.step(x[row, 0, :1], rows=[row])])

    with ThreadPoolExecutor(6) as pool:
        for row, y in enumerate(pool.map(serve, range(6))):
            np.testing.assert_allclose(y, model(np.concatenate([*x[row], x[row, 0, :1]]))[0], atol=1e-5)


def test_an_observer_that_uses_the_stream_gets_an_error_and_not_a_deadlock():
    model = torch_model()
    stream, handle = model.stream(), model.add_observer(lambda event: stream.reset())
    with pytest.raises(InputError, match="in the middle of a call"):
        stream.feed(normal(3, 5))
    handle.remove()
    assert stream.feed(normal(3, 5)).shape == (3, 7)
