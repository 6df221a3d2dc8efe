"""Small ONNX graphs, written as text."""

import numpy as np
import onnx
from onnx import numpy_helper, parser

import lstmext

from builders import normal
from peer_models import onnxruntime_session

X = normal(5, 3, 4)
CONSTANTS = {"W": normal(1, 16, 4), "R": normal(1, 16, 4, seed=2), "M": normal(4, 4, seed=3), "b": normal(4, seed=4)}
CONSTANTS |= {"zero": np.array([0]), "one": np.array([1]), "minus": np.array([-1]), "many": np.array([5000])}
CONSTANTS |= {"rows": normal(3, 4), "short": np.array([2, 3, 1], np.int32)}
CONSTANTS |= {"far": normal(4) + np.float32(1e5), "start": np.array([-(2**62)])}
LSTM = "full, h = LSTM<hidden_size=4>(x, W, R) s = Squeeze(full, one)"


def graph(body, inputs="float[T,B,4] x", opset=17, **constants):
    model = parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}]> g ({inputs}) => (float[] y) {{ {body} }}')
    for name, value in (CONSTANTS | constants).items():
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
    return model


def load(tmp_path, model, **options):
    onnx.save(model, tmp_path / "m.onnx")
    return lstmext.load(tmp_path / "m.onnx", **options)


def oracle(model, **feeds):
    return onnxruntime_session(model.SerializeToString()).run(None, {"x": X} | feeds)[0]
