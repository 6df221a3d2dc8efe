"""A returned state carries a sequence on exactly, and a plain pair starts a new one."""

import copy
import pickle
import tracemalloc

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import lstmext
from lstmext import InputError
from lstmext.formats.common.chain import chain_of
from lstmext.ir.stages import Convolution, Total, Window

from builders import assert_close, each, model_of, normal, random_call, steps_of, torch_layer, torch_model
from strategies import networks

X = normal(9, 3, 5)
CAUSAL, SAME = (Convolution(normal(5, 3, 5) / 4, normal(5), Window(3, before=n, after=2 - n)) for n in (2, 1))
AFTER = Convolution(normal(4, 2, 7) / 4, None, Window(2, before=1))
SPEC = chain_of([CAUSAL, torch_layer(), AFTER, Total("mean")], False)
WAYS = {
    "call": lambda model, x: model(x)[1],
    "final_state": lambda model, x: model.final_state(x),
    "submit": lambda model, x: model.submit(x).result()[1],
    "pickle": lambda model, x: pickle.loads(pickle.dumps(model(x)[1])),
    "copy": lambda model, x: copy.deepcopy(model(x)[1]),
    "stream": lambda model, x: ((stream := model.stream(3)).feed(x), stream.state)[1],
}


@pytest.mark.parametrize("way", WAYS)
def test_a_state_carries_the_memory(backend, way):
    model = model_of(SPEC, backend)
    state, wanted = WAYS[way](model, X[:4]), model(X)
    h, c = state
    assert isinstance(state, lstmext.State) and (h.shape, c.shape) == ((1, 3, 7),) * 2
    assigned = model.stream(3)
    assigned.state = state
    assert_close(model(X[4:], state), wanted, 1e-6)
    for y in (model.predict(X[4:], state=state), model.stream(3, state).feed(X[4:]), assigned.feed(X[4:])):
        np.testing.assert_allclose(y, wanted[0], atol=1e-6)


@given(networks(forward=True), st.integers(1, 8))
def test_any_network_that_streams_carries_on(spec, cut):
    model = model_of(spec, "simd", "float64")
    x = random_call(model, 9, 2)[0]
    assume(any(port.kind != "vector" for port in model.inputs))
    head, tail = (steps_of(x, model.inputs, part) for part in (slice(cut), slice(cut, None)))
    (ys, final), (wanted, wanted_final) = model(tail, model.final_state(head)), model(x)
    for port, y, whole in zip(model.outputs, each(ys), each(wanted), strict=True):
        np.testing.assert_allclose(y, whole if port.kind == "vector" else whole[cut:], atol=1e-12)
    np.testing.assert_allclose(final[0], wanted_final[0], atol=1e-12)


def test_a_plain_pair_starts_a_new_sequence(backend):
    model, stream = model_of(SPEC, backend), model_of(SPEC, backend).stream(3)
    stream.feed(X)
    stream.state = zeros = tuple(0 * part for part in stream.state)
    for y in (stream.feed(X), model(X, zeros)[0]):
        np.testing.assert_allclose(y, model(X)[0], atol=1e-6)


def test_a_model_that_looks_ahead_cannot_carry_on_but_may_start_another():
    model = model_of(chain_of([SAME, torch_layer()], False))
    _, state = model(X)
    with pytest.raises(InputError, match=r"can't carry on.*tuple\(state\)"):
        model(X, state)
    assert model(X, tuple(state))[0].shape == (9, 3, 7)
    assert_close(torch_model()(X, state), torch_model()(X, tuple(state)), 0)


def test_another_models_memory_is_refused():
    with pytest.raises(InputError, match=r"memory has shape .*tuple\(state\)"):
        model_of(chain_of([CAUSAL, torch_layer()], False))(X, model_of(SPEC)(X)[1])


def test_resetting_a_row_takes_the_memory_of_one():
    stream = model_of(SPEC).stream(100_000)
    tracemalloc.start()
    stream.reset([3])
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 20_000
