"""Builds one-operator models for ONNX Runtime and LiteRT. The tests use them as oracles too."""

import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
ONNX_INPUTS = ("X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P")


def onnx_lstm_model(feeds: Mapping[str, Array], stored: Mapping[str, Array], **attributes: Any) -> bytes:
    from onnx import TensorProto, helper, numpy_helper

    inputs = [name if name in feeds or name in stored else "" for name in ONNX_INPUTS]
    node = helper.make_node("LSTM", inputs, ["Y", "Y_h", "Y_c"], **attributes)
    graph = helper.make_graph(
        [node],
        "lstm",
        [helper.make_tensor_value_info(k, helper.np_dtype_to_tensor_dtype(v.dtype), v.shape) for k, v in feeds.items()],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in node.output],
        [numpy_helper.from_array(value, name) for name, value in stored.items()],
    )
    return bytes(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 14)], ir_version=8).SerializeToString()
    )


def onnxruntime_session(model: bytes, threads: int = 1) -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def arm_weights(
    inputs: int, hidden: int, *, cifg: bool = False, peephole: bool = False, projection: int = 0, norm: bool = False
) -> dict[str, Any]:
    """Seeded weights under Arm's names."""
    shapes: dict[str, tuple[int, ...]] = {}
    for gate in ("input", "forget", "cell", "output")[cifg:]:
        shapes[f"input_to_{gate}_weights"] = (hidden, inputs)
        shapes[f"recurrent_to_{gate}_weights"] = (hidden, projection or hidden)
        shapes["cell_bias" if gate == "cell" else f"{gate}_gate_bias"] = (hidden,)
        shapes |= {f"cell_to_{gate}_weights": (hidden,)} if peephole and gate != "cell" else {}
        shapes |= {f"{gate}_layer_norm_weights": (hidden,)} if norm else {}
    shapes |= {"projection_weights": (projection, hidden), "projection_bias": (projection,)} if projection else {}
    rng = np.random.default_rng(0)
    return {name: (rng.uniform(-1, 1, shape) / shape[-1] ** 0.5).astype(np.float32) for name, shape in shapes.items()}


def tflite_lstm_model(weights: Mapping[str, Any], x_shape: tuple[int, ...], time_major: bool = True) -> bytes:
    """One UNIDIRECTIONAL_SEQUENCE_LSTM, from Arm's names and settings."""
    import flatbuffers
    from ai_edge_litert import schema_py_generated as schema

    model, graph = schema.ModelT(), schema.SubGraphT()
    model.version, model.buffers, model.subgraphs, graph.tensors = 3, [schema.BufferT()], [graph], []

    def tensor(name: str, shape: tuple[int, ...], variable: bool = False) -> int:
        entry = schema.TensorT()
        entry.name, entry.shape, entry.isVariable = name, list(shape), variable
        if name in weights:
            entry.buffer = len(model.buffers)
            model.buffers.append(schema.BufferT())
            model.buffers[-1].data = np.frombuffer(weights[name].tobytes(), np.uint8)
        graph.tensors.append(entry)
        return len(graph.tensors) - 1

    def operands(*names: str) -> list[int]:
        return [tensor(name, weights[name].shape) if name in weights else -1 for name in names]

    gates, batch = ("input", "forget", "cell", "output"), x_shape[time_major]
    hidden, outputs = weights["recurrent_to_cell_weights"].shape
    operator = schema.OperatorT()
    graph.inputs, graph.outputs = [tensor("x", x_shape)], [tensor("y", (*x_shape[:2], outputs))]
    operator.outputs, operator.inputs = (
        graph.outputs,
        [
            *graph.inputs,
            *operands(*(f"{source}_to_{gate}_weights" for source in ("input", "recurrent") for gate in gates)),
            *operands("cell_to_input_weights", "cell_to_forget_weights", "cell_to_output_weights"),
            *operands("input_gate_bias", "forget_gate_bias", "cell_bias", "output_gate_bias"),
            *operands("projection_weights", "projection_bias"),
            tensor("h", (batch, outputs), variable=True),
            tensor("c", (batch, hidden), variable=True),
            *operands(*(f"{gate}_layer_norm_weights" for gate in gates)),
        ],
    )
    options = operator.builtinOptions = schema.UnidirectionalSequenceLSTMOptionsT()
    operator.builtinOptionsType = schema.BuiltinOptions.UnidirectionalSequenceLSTMOptions
    options.fusedActivationFunction = getattr(schema.ActivationFunctionType, weights.get("activation", "tanh").upper())
    options.cellClip, options.projClip = weights.get("cell_clip", 0), weights.get("projection_clip", 0)
    options.timeMajor = time_major
    code = schema.OperatorCodeT()
    code.builtinCode = code.deprecatedBuiltinCode = schema.BuiltinOperator.UNIDIRECTIONAL_SEQUENCE_LSTM
    model.operatorCodes, graph.operators = [code], [operator]

    builder = flatbuffers.Builder(0)
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def litert_runner(model: bytes) -> Callable[[Array], Array]:
    """Runs on one thread, from a zero state."""
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(model_content=model, num_threads=1)
    interpreter.allocate_tensors()
    source, result = interpreter.get_input_details()[0]["index"], interpreter.get_output_details()[0]["index"]

    def run(x: Array) -> Array:
        interpreter.reset_all_variables()
        interpreter.set_tensor(source, x)
        interpreter.invoke()
        return np.asarray(interpreter.get_tensor(result))

    return run
