"""Each row of the table of shared operators, from each format that names it, against NumPy."""

import inspect

import numpy as np
import pytest
from scipy import special

import lstmext
from lstmext.formats.operators import OPERATORS

pytestmark = pytest.mark.filterwarnings("ignore:::keras", "ignore::DeprecationWarning")

# A row goes by its ONNX name, or else its TFLite name. Its first operand is an LSTM's output, times 8 or 0.
MEANINGS = {
    "Abs": np.abs,
    "Erf": special.erf,
    "Erfc": special.erfc,
    "Exp": np.exp,
    "SQUARE": np.square,
    "Neg": np.negative,
    "Sign": np.sign,
    "IsNaN": np.isnan,
    "HardSwish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    "Mish": lambda x: x * np.tanh(np.log1p(np.exp(x))),
    "SQUARED_DIFFERENCE": lambda a, b: (a - b) ** 2,
    "PRelu": lambda a, b: np.where(a < 0, a * b, a),
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
}
# For these, it is that output plus 2.
OF_POSITIVES = {
    "Log": np.log,
    "Sqrt": np.sqrt,
    "Reciprocal": np.reciprocal,
    "RSQRT": lambda x: x**-0.5,
    "Pow": np.power,
}
# For these, it is whether that output is positive, and any second operand is 1.
OF_TRUTHS = {
    "Equal": np.equal,
    "NOT_EQUAL": np.not_equal,
    "And": np.logical_and,
    "Or": np.logical_or,
    "Not": np.logical_not,
    "Where": np.where,
}
# For these, it is a constant, and the result is added to that output.
OF_CONSTANTS = {
    "Sin": np.sin,
    "Cos": np.cos,
    "Ceil": np.ceil,
    "Floor": np.floor,
    "FLOOR_DIV": np.floor_divide,
    "FLOOR_MOD": np.mod,
}
NUMBERS = np.float32([-2.5, -1, 0.75, 3.5])


def first_step(name, gain):
    """The operator and the number that make the first operand of the LSTM's output."""
    return ("add", 2) if name in OF_POSITIVES else ("greater", 0) if name in OF_TRUTHS else ("multiply", gain)


def from_onnx(tmp_path, operator, name, others, gain):
    from onnx_graphs import LSTM, X, graph, load

    op, number = first_step(name, gain)
    before = f"{LSTM} a = {op.title().removesuffix('tiply')}(s, number)"
    call = f"{operator.onnx}({', '.join(['numbers' if name in OF_CONSTANTS else 'a', *others])})"
    body = f"{before} z = {call} y = Add(s, z)" if name in OF_CONSTANTS else f"{before} y = {call}"
    model = graph(body, number=np.float32(number), numbers=NUMBERS, **others)
    return load(tmp_path, graph(f"{LSTM} y = Identity(s)"))(X)[0], load(tmp_path, model)(X)[0]


def from_tflite(tmp_path, operator, name, others, gain):
    from tflite_graphs import Builder, X, load

    (op, number), file = first_step(name, gain), Builder()
    a = file.add(op.upper().replace("MULTIPLY", "MUL"), [file.y, file.tensor(np.float32(number))])
    z = file.add(
        operator.tflite, [file.tensor(NUMBERS) if name in OF_CONSTANTS else a, *map(file.tensor, others.values())]
    )
    if name in OF_CONSTANTS:
        file.add("ADD", [file.y, z])
    return load(tmp_path, Builder().packed())(X)[0], load(tmp_path, file.packed())(X)[0]


def from_keras(tmp_path, operator, name, others, gain):
    from keras_models import X, connected, lstm, ops, saved

    if name in OF_CONSTANTS:
        pytest.skip("Keras works out an operation on constants before it saves the model")
    named = {own.replace("_", ""): getattr(ops, own) for own in dir(ops)}
    function = named[operator.keras.split()[0]]
    op, number = first_step(name, gain)

    def both(x):
        return [y := lstm()(x), function(getattr(ops, op)(y, number), *map(float, others.values()))]

    return lstmext.load(saved(connected([X.shape[1:]], both), tmp_path / "model.keras"))(X)[0]


READERS = {"onnx": from_onnx, "tflite": from_tflite, "keras": from_keras}
CASES = {
    f"{row.onnx or row.tflite} from {column}": (row, read)
    for row in OPERATORS
    for column, read in READERS.items()
    if getattr(row, column) and (row.tflite, column) != ("SQUARED_DIFFERENCE", "keras")  # Only TensorFlow has it.
}


@pytest.mark.parametrize("gain", [8, 0])
@pytest.mark.parametrize("case", CASES)
def test_it_means_what_numpy_does(tmp_path, case, gain):
    (operator, read), name = CASES[case], case.split()[0]
    meaning = (MEANINGS | OF_POSITIVES | OF_TRUTHS | OF_CONSTANTS)[name]
    count = len(inspect.signature(operator.function).parameters)
    others = dict([("second", np.float32(1 if name in OF_TRUTHS else 1.5)), ("third", np.float32(-3))][: count - 1])
    output, result = read(tmp_path, operator, name, others, gain)
    op, number = first_step(name, gain)
    if name in OF_CONSTANTS:
        wanted = output + meaning(NUMBERS, *others.values())
    else:
        wanted = meaning(getattr(np, op)(output, number), *others.values())
    np.testing.assert_allclose(result, wanted, atol=1e-5, rtol=1e-5)


def test_sign_of_zero_nan_and_constants(tmp_path):
    from onnx_graphs import LSTM, graph, load

    x = np.float32([0, -0.0, np.nan, np.inf, -np.inf, 1e-30, -1e-30, 0.5]).reshape(2, 1, 4)
    body = f"{LSTM} p = Sign(x) q = Sign(numbers) z = Mul(p, q) y = Concat<axis=2>(s, z)"
    y = load(tmp_path, graph(body, numbers=NUMBERS))(x)[0]
    np.testing.assert_array_equal(y[..., 4:], np.sign(x) * np.sign(NUMBERS))
