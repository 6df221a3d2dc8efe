"""Calls in the background, and observers."""

import asyncio
import pickle
from concurrent.futures import CancelledError, Future

import pytest

import lstmext
from lstmext import InputError

from builders import assert_same_bits, normal, time_major, torch_model, torch_weights

X = normal(6, 3, 5)
SQUARE = torch_model(hidden=5)


def test_a_long_chain_waits_without_holding_a_thread():
    gate = Future()
    future, want = gate, (X, None)
    for _ in range(3000):
        future, want = SQUARE.submit(future, lengths=[6, 2, 0]), SQUARE(want[0], lengths=[6, 2, 0])
    assert_same_bits(SQUARE.submit(X).result(30), SQUARE(X))
    assert not future.done()
    gate.set_result((X, None))
    assert_same_bits(future.result(30), want)


def test_errors_and_cancellation_travel_down_a_chain():
    with pytest.raises(InputError, match="has 7 features"):
        SQUARE.submit(SQUARE.submit(torch_model().submit(X))).result(30)
    assert isinstance(SQUARE.submit(X, colour=1).exception(30), TypeError)
    gate = Future()
    last = SQUARE.submit(SQUARE.submit(gate))
    gate.cancel()
    with pytest.raises(CancelledError):
        last.result(30)


def test_asyncio():
    async def call():
        return await asyncio.wrap_future(SQUARE.submit(X))

    assert_same_bits(asyncio.run(call()), SQUARE(X))


def test_an_observer_gets_every_stage_until_it_is_removed(backend):
    weights = torch_weights(bidirectional=True) | {"table": normal(9, 5), "fc": normal(2, 14)}
    model, events = time_major(weights, select="table,.,fc,last,softmax", backend=backend), []
    tokens, lstm_flops = [[1, 2], [3, 4], [5, 6]], 2 * 2 * 28 * (5 + 7)
    plain, handle = model(tokens, lengths=[3, 1]), model.add_observer(events.append)
    assert_same_bits(model(tokens, lengths=[3, 1]), plain)
    assert [(event.name, event.flops) for event in events] == [
        ("1 embedding 9 tokens -> 5", 0),
        ("2 lstm 5 -> 14", 4 * lstm_flops),
        ("3 dense 14 -> 2", 2 * 2 * 14 * 2),
        ("4 last step", 0),
        ("5 softmax", 0),
    ]
    assert all(0 < event.seconds < 10 for event in events)
    model.final_state(tokens)
    assert [event.flops for event in events[5:]] == [0, 6 * lstm_flops]

    pickle.loads(pickle.dumps(model))(tokens)
    handle.remove()
    handle.remove()
    model(tokens)
    assert len(events) == 7


def test_without_an_observer_nothing_is_timed(monkeypatch):
    monkeypatch.delattr(lstmext.runtime.core, "observed")
    model = torch_model()
    model.add_observer(print).remove()
    assert_same_bits((model(X)[0], model.final_state(X)), model(X))
