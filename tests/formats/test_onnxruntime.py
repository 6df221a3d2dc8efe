"""ONNX Runtime as a second oracle, one that shares nothing with our reading of the weights."""

import numpy as np
import pytest

from builders import assert_close, random_call, time_major, torch_weights
from peer_models import ONNX_INPUTS, onnx_lstm_model, onnxruntime_session


@pytest.mark.parametrize("directions", [1, 2])
@pytest.mark.parametrize(("inputs", "hidden", "batch"), [(3, 8, 1), (20, 52, 7), (4, 126, 26)])
def test_pytorch_weights(backend, directions, inputs, hidden, batch):
    weights = torch_weights(inputs, hidden, bidirectional=directions == 2)
    model = time_major(weights, backend=backend)
    x, state, _ = random_call(model, 11, batch)
    lengths = np.random.default_rng(0).integers(1, 12, batch, dtype=np.int32)

    def reordered(name):
        gates = [np.split(weights[f"{name}_l0{suffix}"], 4) for suffix in ("", "_reverse")[:directions]]
        return np.stack([np.concatenate([i, o, f, g]) for i, f, g, o in gates])

    bias = np.concatenate([reordered("bias_ih"), reordered("bias_hh")], axis=1)
    operands = x, reordered("weight_ih"), reordered("weight_hh"), bias, lengths, *state
    feeds, direction = dict(zip(ONNX_INPUTS, operands, strict=False)), ("forward", "bidirectional")[directions - 1]
    y, h, c = onnxruntime_session(onnx_lstm_model(feeds, {}, hidden_size=hidden, direction=direction)).run(None, feeds)
    assert_close(model(x, state, lengths=lengths), (y.swapaxes(1, 2).reshape(11, batch, -1), (h, c)), 3e-6)
