"""Hidden steps, in calls and in streams. test_keras.py compares them with Keras itself."""

import copy
import itertools
import sys

import numpy as np
import pytest

from lstmext import InputError
from lstmext.formats.common.chain import chain_of
from lstmext.ir.stages import Dense

from builders import assert_close, assert_same_bits, masked_chain, model_of, normal, spec_of, torch_model

HEAD = Dense(normal(2, 7), normal(2))
VISIBLE = np.array([[0, 0, 1, 0, 1, 1, 0], [1, 1, 1, 0, 0, 0, 1], [0] * 7], bool).T
X = np.where(VISIBLE[..., None], normal(7, 3, 5), np.float32(0.1))
PLAIN = chain_of([*spec_of(torch_model()).layers, HEAD])


def masked(output, backend="simd"):
    return model_of(masked_chain(output, 0.1, HEAD), backend)


@pytest.mark.parametrize("output", ["repeat", "zero"])
def test_a_hidden_step_keeps_the_state_and_padding_stays_zero(backend, output):
    lengths, stream = [7, 5, 2], model_of(PLAIN).stream()
    y, (h, c) = masked(output, backend)(X, lengths=lengths)
    for row, length in enumerate(lengths):
        stream.reset()
        want, shown = np.zeros((7, 2)), HEAD.bias
        for t in range(length):
            shown = stream.step(X[t, row]) if VISIBLE[t, row] else shown if output == "repeat" else HEAD.bias
            want[t] = shown
        assert_close((y[:, row], (h[:, [row]], c[:, [row]])), (want, stream.state), 1e-6)


@pytest.mark.parametrize("output", ["repeat", "zero"])
def test_a_stream_repeats_across_chunks_and_forgets_at_reset(output):
    model = masked(output)
    stream = model.stream(3)
    for _ in range(2):
        pieces = [stream.feed(X[:3]), copy.copy(stream).step(X[3])[None], stream.feed(X[3:])[1:]]
        assert_same_bits((np.concatenate(pieces), stream.state), model(X))
        stream.reset()


def assert_same_future(stream, twin):
    hidden = np.full((3, 5), np.float32(0.1))  # so that y is the held output
    assert_same_bits((stream.step(hidden), stream.state), (twin.step(hidden), twin.state))


def test_a_stream_whose_observer_raises_keeps_its_held_output(backend):
    model = masked("repeat", backend)
    stream = model.stream(3)
    stream.feed(X[:3])
    twin = copy.copy(stream)
    model.add_observer(lambda event: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        stream.feed(X[3:])
    assert_same_future(stream, twin)


@pytest.mark.parametrize(("method", "argument"), [("feed", X[3:]), ("step", X[4]), ("reset", [0, 1])])
def test_ctrl_c_at_any_call_leaves_a_stream_as_it_was(method, argument):
    def interrupt_call(number):
        calls = itertools.count()

        def trace(frame, event, _):
            if next(calls) == number:
                raise KeyboardInterrupt

        return trace

    stream, tracer = masked("repeat").stream(3), sys.gettrace()
    stream.feed(X[:3])
    twin = copy.copy(stream)
    for number in itertools.count():
        try:
            sys.settrace(interrupt_call(number))
            getattr(stream, method)(argument)
            break
        except KeyboardInterrupt:
            assert_same_future(stream, twin)
        finally:
            sys.settrace(tracer)
    assert number > (0 if method == "step" else 3)  # a step runs Python only for the first x of each shape


def test_every_form_of_call():
    model, out = masked("repeat"), np.full((3, 7, 2), np.nan, np.float32)
    y, (h, c) = model(X)
    assert model(X.swapaxes(0, 1), batch_first=True, out=out)[0] is out
    assert_same_bits((out.swapaxes(0, 1), model.final_state(X)), (y, (h, c)))
    assert_same_bits(model(X[:, 1].astype(np.float64)), (y[:, 1], (h[:, 1], c[:, 1])))
    assert model(X[:0])[0].shape == (0, 3, 2) and model(X[:, :0])[0].shape == (7, 0, 2)
    with pytest.raises(InputError, match="out must be"):
        model(X, out=out)
    with pytest.raises(InputError, match="x_t has shape"):
        model.stream(2).step(X[0])
