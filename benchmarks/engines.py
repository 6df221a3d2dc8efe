"""Sets up one problem on each engine, as its own documentation advises for speed, and returns the call."""

import logging
import sys
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from peer_models import Array, onnxruntime_session
from workloads import Problem, Workload

Call = Callable[[], Array]


def as_onnx(problem: Problem, any_length: bool = False) -> tuple[bytes, dict[str, Array]]:
    """The stack as an ONNX model with static shapes, unless x may have any length, and its feeds."""
    from onnx import TensorProto, helper, numpy_helper

    shape = problem.shape

    def reordered(name: str, layer: int) -> Array:
        gates = [np.split(problem.weights[name + suffix], 4) for suffix in shape.suffixes(layer)]
        return np.stack([np.concatenate([i, o, f, g]) for i, f, g, o in gates])

    feeds = {"x0": problem.x} | ({"lengths": problem.lengths} if shape.ragged else {})
    constants = {"flat": np.array([-1 if any_length else shape.steps, shape.batch, shape.directions * shape.hidden])}
    nodes, outputs = [], [f"x{shape.layers}"]
    for n in range(shape.layers):
        constants |= {f"w{n}": reordered("weight_ih", n), f"r{n}": reordered("weight_hh", n)}
        constants[f"b{n}"] = np.concatenate([reordered("bias_ih", n), reordered("bias_hh", n)], axis=1)
        rows = slice(n * shape.directions, (n + 1) * shape.directions)
        feeds |= {f"h{n}": problem.h0[rows], f"c{n}": problem.c0[rows]}
        outputs += [f"hn{n}", f"cn{n}"]
        inputs = [f"x{n}", f"w{n}", f"r{n}", f"b{n}", "lengths" * shape.ragged, f"h{n}", f"c{n}"]
        direction = ("forward", "bidirectional")[shape.directions - 1]
        nodes.append(
            helper.make_node("LSTM", inputs, [f"y{n}", *outputs[-2:]], hidden_size=shape.hidden, direction=direction)
        )
        if shape.directions == 2:
            nodes.append(helper.make_node("Transpose", [f"y{n}"], [f"t{n}"], perm=[0, 2, 1, 3]))
        nodes.append(helper.make_node("Reshape", [nodes[-1].output[0], "flat"], [f"x{n + 1}"]))
    graph = helper.make_graph(
        nodes,
        shape.name,
        [helper.make_tensor_value_info(k, helper.np_dtype_to_tensor_dtype(v.dtype), v.shape) for k, v in feeds.items()],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs],
        [numpy_helper.from_array(value, name) for name, value in constants.items()],
    )
    if any_length:
        graph.input[0].type.tensor_type.shape.dim[0].dim_param = "T"
    return helper.make_model(
        graph, opset_imports=[helper.make_opsetid("", 14)], ir_version=8
    ).SerializeToString(), feeds


def with_lstmext(problem: Problem, threads: int, backend: str = "simd", **options: Any) -> Call:
    import lstmext

    model = lstmext.LSTM.from_arrays(problem.weights, batch_first=False, backend=backend, **options)
    state, lengths = (problem.h0, problem.c0), problem.lengths if problem.shape.ragged else None
    return lambda: model(problem.x, state, lengths=lengths, threads=threads)[0]


def exact_result(shape: Workload) -> Array:
    return with_lstmext(Problem(shape), 1, dtype="float64")()


def quantised(model: bytes) -> bytes:
    """With 7-bit weights, since ONNX Runtime's sums saturate at the full range on a CPU without VNNI."""
    from onnxruntime.quantization import quantize_dynamic

    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "model.onnx")).write_bytes(model)
        quantize_dynamic(path, path, per_channel=True, reduce_range=True)
        return path.read_bytes()


def with_onnxruntime(problem: Problem, threads: int, int8: bool = False) -> Call:
    model, feeds = as_onnx(problem)
    session = onnxruntime_session(quantised(model) if int8 else model, threads)
    return lambda: session.run(None, feeds)[0]


def with_openvino(problem: Problem, threads: int) -> Call:
    return openvino_call(*as_onnx(problem), threads)


def openvino_call(model: bytes, feeds: dict[str, Array], threads: int) -> Call:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # keeps its usage reports off
    import openvino

    core = openvino.Core()
    config = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
    request = core.compile_model(core.read_model(model), "CPU", config).create_infer_request()
    return lambda: request.infer(feeds, share_inputs=True, share_outputs=True)[0]


def as_torch(problem: Problem) -> Any:
    import torch

    shape = problem.shape
    torch.set_grad_enabled(False)
    model = torch.nn.LSTM(shape.input, shape.hidden, shape.layers, bidirectional=shape.directions == 2).eval()
    model.load_state_dict({name: torch.from_numpy(value) for name, value in problem.weights.items()})
    return model


def with_torch(problem: Problem, threads: int, int8: bool = False) -> Call:
    import torch
    from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

    torch.set_num_threads(threads)
    model = as_torch(problem)
    if int8:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that this interface is deprecated
            model = torch.ao.quantization.quantize_dynamic(torch.nn.Sequential(model), dtype=torch.qint8)[0]
    x, h0, c0, lengths = map(torch.from_numpy, (problem.x, problem.h0, problem.c0, problem.lengths))
    if not problem.shape.ragged:
        return lambda: model(x, (h0, c0))[0].numpy()
    return lambda: pad_packed_sequence(model(pack_padded_sequence(x, lengths, enforce_sorted=False), (h0, c0))[0])[
        0
    ].numpy()


PEERS = ("ONNX Runtime", "PyTorch", "OpenVINO")
ENGINES: dict[str, Callable[[Problem, int], Call]] = {
    "simd": partial(with_lstmext, backend="simd"),
    "blas": partial(with_lstmext, backend="blas"),
    **dict(zip(PEERS, (with_onnxruntime, with_torch, with_openvino), strict=True)),
}
INT8_PEERS = ("ONNX Runtime int8", "PyTorch int8")
NARROW_ENGINES: dict[str, Callable[[Problem, int], Call]] = {
    **{precision: partial(with_lstmext, precision=precision) for precision in ("int16", "int8")},
    **dict(zip(INT8_PEERS, (partial(with_onnxruntime, int8=True), partial(with_torch, int8=True)), strict=True)),
}
