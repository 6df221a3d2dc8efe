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


def voice_detector():
    """A small file with the inputs of Silero VAD's, and a branch for each of its two rates. It always hears speech."""

    def branch(width):
        return f"""branch () => (float[] result) {{
            frame = Slice(input, zero, end{width}, one) result = MatMul(frame, wide{width}) }}"""

    body = f"""h = Gather(state, first) c = Gather(state, second) is_wide = Equal(sr, rate)
        taken = If<then_branch = {branch(576)}, else_branch = {branch(288)}>(is_wide)
        held = MatMul(h, R) gates = Add(taken, held) i, f, g, o = Split<axis=1>(gates)
        si = Sigmoid(i) sf = Sigmoid(f) tg = Tanh(g) so = Sigmoid(o) kept = Mul(sf, c) new = Mul(si, tg)
        c1 = Add(kept, new) tc = Tanh(c1) h1 = Mul(so, tc) out = Gemm(h1, head, bias) y = Sigmoid(out)
        h2 = Unsqueeze(h1, zero) c2 = Unsqueeze(c1, zero) stateN = Concat<axis=0>(h2, c2)"""
    weights = {
        "R": normal(128, 512) / 12,
        "head": normal(128, 1) / 30,
        "bias": np.float32([2]),
        "first": 0,
        "second": 1,
    }
    for width in (576, 288):
        weights |= {f"wide{width}": normal(width, 512) / 9, f"end{width}": [width]}
    model = graph(body, "float[B,N] input, float[2,B,128] state, int64 sr", rate=np.array(16000), **weights)
    model.graph.output.append(onnx.helper.make_tensor_value_info("stateN", onnx.TensorProto.FLOAT, [2, "B", 128]))
    return model


def load(tmp_path, model, **options):
    onnx.save(model, tmp_path / "m.onnx")
    return lstmext.load(tmp_path / "m.onnx", **options)


def oracle(model, **feeds):
    return onnxruntime_session(model.SerializeToString()).run(None, {"x": X} | feeds)[0]
