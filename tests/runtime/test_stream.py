import gc
import tracemalloc

import numpy as np
import pytest

import lstmext
from lstmext import InputError, ModelError

from builders import assert_close, assert_same_bits, normal, random_call, torch_model, torch_weights


@pytest.fixture
def model(backend):
    return torch_model(backend, layers=2, projection=3)


def test_steps_start_from_zero_and_match_the_call(model):
    x, stream = normal(6, 5), model.stream()
    y = np.stack([stream.step(frame) for frame in x])
    assert_close((y[:, None], stream.state), model(x[:, None]), 1e-6)


def test_large_steps_match_the_call(backend):
    model, x = torch_model(backend, hidden=128), normal(3, 1000, 5)
    stream = model.stream(1000)
    assert_close((np.stack([stream.step(frame) for frame in x]), stream.state), model(x), 1e-6)


def test_one_row_takes_the_state_and_chunks_of_a_single_sequence(model):
    x = normal(9, 5)
    stream = model.stream(state=model.final_state(x[:4]))
    np.testing.assert_allclose(stream.feed(x[4:]), model(x)[0][4:], atol=1e-6)
    assert stream.step(x[:1]).shape == (1, 3)


def test_feed_follows_the_layout_and_lengths(backend):
    model = lstmext.LSTM.from_arrays(torch_weights(), batch_first=True, backend=backend)
    x, stream = normal(3, 6, 5), model.stream(3)
    first = stream.feed(x[:, :4], lengths=[4, 2, 0])
    second = stream.feed(x[:, 4:], lengths=[2, 0, 0])
    assert_close((np.concatenate([first, second], axis=1), stream.state), model(x, lengths=[6, 2, 0]), 1e-6)


def test_out_receives_y(model):
    x, out = normal(1, 2, 5), np.full((1, 2, 3), np.nan, np.float32)
    assert model.stream(2).feed(x, out=out) is out
    frame = np.full((2, 3), np.nan, np.float32)
    assert model.stream(2).step(x[0], out=frame) is frame
    np.testing.assert_array_equal(frame, out[0])


def test_state_is_copied_in_and_out(model):
    x, state, _ = random_call(model, 1, 2)
    given = state[0].copy()
    stream = model.stream(2, state)
    stream.state[0][:] = 9
    np.testing.assert_array_equal(stream.state[0], given)
    stream.step(x[0])
    np.testing.assert_array_equal(state[0], given)


@pytest.mark.parametrize(
    ("rows", "cleared"), [(None, [0, 1, 2]), (1, [1]), ([0, -1], [0, 2]), ([False, True, True], [1, 2]), ([], [])]
)
def test_reset_goes_to_zero_not_to_the_given_state(model, rows, cleared):
    _, state, _ = random_call(model, 1, 3)
    stream = model.stream(3, state)
    stream.reset(rows)
    for got, want in zip(stream.state, state, strict=True):
        want[:, cleared] = 0
        np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda model: model.stream(2).step(np.zeros(5)), r"x_t has shape \(5,\), but .* takes \(2, 5\)"),
        (lambda model: model.stream().step(np.zeros((4, 5))), r"takes \(1, 5\) or \(5,\)"),
        (lambda model: model.stream().step(np.zeros(4)), r"x_t has shape \(4,\)"),
        (lambda model: model.stream(2).feed(np.zeros((4, 3, 5))), "has 3 rows, but this stream has 2"),
        (lambda model: model.stream(2).feed(np.zeros((4, 5))), "has 1 rows, but this stream has 2"),
        (lambda model: model.stream(2).reset([2]), "rows holds 2"),
        (lambda model: model.stream(-1), "batch must be a whole number"),
        (lambda model: model.stream(2, model.stream(3).state), r"state h has shape \(2, 3, 3\)"),
    ],
)
def test_bad_argument(model, misuse, message):
    with pytest.raises(InputError, match=message):
        misuse(model)


def test_a_bidirectional_model_can_not_stream():
    with pytest.raises(ModelError, match="can't stream"):
        torch_model(bidirectional=True).stream()


def test_an_assigned_state_is_copied_and_carried_on_from(model):
    x, state, _ = random_call(model, 3, 2)
    stream, given = model.stream(2), tuple(part.copy() for part in state)
    stream.state = given
    given[0][:] = 9
    assert_same_bits((stream.feed(x), stream.state), model(x, state))
    with pytest.raises(InputError, match=r"state h has shape \(2, 3, 3\)"):
        stream.state = model.stream(3).state


def peak_bytes(call):
    """Even one small object shows, if it comes from the allocator. Other threads' show too, so this is a median."""

    def once():
        gc.collect()  # which empties the lists of tuples to reuse
        before = tracemalloc.get_traced_memory()[0]
        tracemalloc.reset_peak()
        call()
        return tracemalloc.get_traced_memory()[1] - before

    call()
    tracemalloc.start()
    try:
        return np.median([once() for _ in range(3)])
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("rows", [None, [299, -3], np.array([299, 7]), np.arange(300) % 150 == 0])
def test_with_out_nothing_is_allocated(rows):
    stream = lstmext.LSTM.from_arrays(torch_weights(), batch_first=False).stream(2 if rows is None else 300)
    x, out = normal(20_000, 2, 5), np.empty((20_000, 2, 7), np.float32)  # long enough to be interrupted
    short_x, short_out, x_t, y_t = x[:32], out[:32], x[0], out[0]
    feed, step = stream.feed, stream.step  # Python 3.10 makes an object each time it binds these

    def calls():
        feed(x, rows=rows, out=out)
        feed(short_x, rows=rows, out=short_out)
        step(x_t, rows=rows, out=y_t)

    assert peak_bytes(calls) == peak_bytes(lambda: None) < peak_bytes(lambda: stream.feed(x, rows=rows))


def test_a_chunk_may_be_overwritten_by_its_own_y():
    model, x = torch_model(inputs=7), normal(40, 7)
    want = model(x)[0]
    assert model.stream().feed(x, out=x) is x
    np.testing.assert_array_equal(x, want)
