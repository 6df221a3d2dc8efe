"""ONNX Runtime as a second oracle, one that shares nothing with our reading of the weights."""

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper

import lstmext

from builders import assert_close, random_call, torch_weights

INPUTS = ("X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P")


def onnxruntime_lstm(feeds, **attributes):
    node = helper.make_node("LSTM", [name * (name in feeds) for name in INPUTS], ["Y", "Y_h", "Y_c"], **attributes)
    graph = helper.make_graph(
        [node],
        "lstm",
        [helper.make_tensor_value_info(k, helper.np_dtype_to_tensor_dtype(v.dtype), v.shape) for k, v in feeds.items()],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in node.output],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 14)], ir_version=8)
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)


@pytest.mark.parametrize("directions", [1, 2])
@pytest.mark.parametrize(("inputs", "hidden", "batch"), [(3, 8, 1), (20, 52, 7), (4, 126, 26)])
def test_pytorch_weights(backend, directions, inputs, hidden, batch):
    weights = torch_weights(inputs, hidden, bidirectional=directions == 2)
    model = lstmext.LSTM.from_arrays(weights, backend=backend)
    x, state, _ = random_call(model, 11, batch)
    lengths = np.random.default_rng(0).integers(1, 12, batch, dtype=np.int32)

    def reordered(name):
        gates = [np.split(weights[f"{name}_l0{suffix}"], 4) for suffix in ("", "_reverse")[:directions]]
        return np.stack([np.concatenate([i, o, f, g]) for i, f, g, o in gates])

    bias = np.concatenate([reordered("bias_ih"), reordered("bias_hh")], axis=1)
    feeds = dict(zip(INPUTS, (x, reordered("weight_ih"), reordered("weight_hh"), bias, lengths, *state), strict=False))
    y, h, c = onnxruntime_lstm(feeds, hidden_size=hidden, direction=("forward", "bidirectional")[directions - 1])
    assert_close(model(x, state, lengths=lengths), (y.swapaxes(1, 2).reshape(11, batch, -1), (h, c)), 3e-6)
