"""Small TFLite graphs. Importing this skips a test module where LiteRT is missing."""

import numpy as np
import pytest

import lstmext

from builders import normal
from peer_models import arm_weights, tflite_lstm_model

flatbuffers = pytest.importorskip("flatbuffers")
schema = pytest.importorskip("ai_edge_litert.schema_py_generated", reason="needs LiteRT; make frameworks installs it")

X = normal(5, 2, 4)


class Builder:
    """An LSTM of four units, and operators to put before or after it."""

    def __init__(self):
        self.model = schema.ModelT.InitFromPackedBuf(tflite_lstm_model(arm_weights(4, 4), X.shape))
        self.graph = self.model.subgraphs[0]
        self.lstm = self.graph.operators[0]
        self.lstm.inputs, self.y = list(self.lstm.inputs), self.lstm.outputs[0]

    def tensor(self, values, stored=True, scale=None, zero=0):
        values, tensor = np.asarray(values, np.int32 if isinstance(values, list) else None), schema.TensorT()
        tensor.name, tensor.shape = f"t{len(self.graph.tensors)}", list(values.shape)
        tensor.type = getattr(schema.TensorType, values.dtype.name.upper())
        if stored:
            tensor.buffer = len(self.model.buffers)
            self.model.buffers.append(schema.BufferT(np.frombuffer(values.tobytes(), np.uint8)))
        if scale:
            tensor.quantization = schema.QuantizationParametersT(scale=[scale], zeroPoint=[zero])
        self.graph.tensors.append(tensor)
        return len(self.graph.tensors) - 1

    def add(self, op, inputs, options=None, like=X, before=False, **scaling):
        code, result = getattr(schema.BuiltinOperator, op), self.tensor(like, stored=False, **scaling)
        self.model.operatorCodes.append(schema.OperatorCodeT(deprecatedBuiltinCode=min(code, 127), builtinCode=code))
        operator = schema.OperatorT(len(self.model.operatorCodes) - 1, inputs, [result], builtinOptions=options)
        operator.builtinOptionsType = getattr(schema.BuiltinOptions, type(options).__name__[:-1], 0)
        self.graph.operators.insert(self.graph.operators.index(self.lstm) if before else 99, operator)
        if not before:
            self.graph.outputs = [result]
        return result

    def packed(self):
        builder = flatbuffers.Builder(0)
        builder.Finish(self.model.Pack(builder), b"TFL3")
        return bytes(builder.Output())


def load(tmp_path, contents, **options):
    (tmp_path / "m.tflite").write_bytes(contents)
    return lstmext.load(tmp_path / "m.tflite", **options)
