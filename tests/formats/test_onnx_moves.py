"""Random moves of features and of constants: we give what ONNX Runtime gives, and refuse what it refuses."""

import numpy as np
import pytest
from onnx_graphs import LSTM, X, graph, load, oracle

from lstmext import ModelError

from builders import normal

BOUNDS = (*range(-7, 8), 100, -100, 2**31 - 1, -(2**31), 2**63 - 1, -(2**63))
SHAPE = (2, 1, 3, 4)


def numbers(rng, choices, count):
    return rng.choice(np.array(choices, np.int64), count)


def random_slice(rng, axes):
    count = rng.integers(1, 3)
    starts, ends = numbers(rng, BOUNDS, (2, count))
    operands = {
        "p": starts,
        "q": ends,
        "a": numbers(rng, axes, count),
        "r": numbers(rng, (-3, -2, -1, -1, 1, 2), count),
    }
    return "m = Slice(v, p, q, a, r)", operands


def random_split(rng, axes):
    outputs = [("m", "u"), ("u", "m"), ("u", "w", "m")][rng.integers(3)]
    if rng.integers(2):
        return f"{', '.join(outputs)} = Split<axis={rng.choice(axes)}, num_outputs={len(outputs)}>(v)", {}
    return f"{', '.join(outputs)} = Split<axis={rng.choice(axes)}>(v, p)", {"p": numbers(rng, (0, 1, 2), len(outputs))}


def random_gather(rng, axes):
    return f"m = Gather<axis={rng.choice(axes)}>(v, p)", {"p": numbers(rng, range(-5, 5), rng.integers(0, 4))}


def random_concat(rng, axes):
    return f"u = Gather<axis={(axis := rng.choice(axes))}>(v, minus) m = Concat<axis={axis}>(u, v, u)", {}


def some(choices, least, most):
    return lambda rng: {"p": numbers(rng, choices, rng.integers(least, most + 1))}


def plain(text, operands):
    return lambda rng, _: (text.format(*rng.integers(-5, 6, 2)), operands(rng))


ALONG_AN_AXIS = {"Slice": random_slice, "Split": random_split, "Gather": random_gather, "Concat": random_concat}
OF_CONSTANTS = ALONG_AN_AXIS | {
    "Squeeze": plain("m = Squeeze(v, p)", some((1, -3, 0, 4), 0, 1)),
    "Unsqueeze": plain("m = Unsqueeze(v, p)", some(range(-7, 7), 1, 2)),
    "Flatten": plain("m = Flatten<axis={}>(v)", some((0,), 0, 0)),
    "Reshape": plain("m = Reshape(v, p)", some((-1, -1, 0, 0, 2, 12, -2), 1, 3)),
    "Transpose": lambda rng, _: (f"m = Transpose<perm={rng.permutation(4).tolist()}>(v)", {}),
    "Tile": plain("m = Tile(v, p)", some((1, 1, 2), 3, 4)),
    "Expand": plain("m = Expand(v, p)", some((1, 1, 3, 4), 0, 5)),
    "Shape": plain("u = Shape<start={}, end={}>(v) m = Gather(count, u)", some((0,), 0, 0)),
    "Div": plain(
        "u = Div(p, q) w = Mul(u, q) d = Sub(p, w) m = Cast<to=1>(d)",
        lambda rng: {"p": numbers(rng, (-11, -1, 7, 2**62 + 1, -(2**62) - 3), 3), "q": numbers(rng, (-3, 2, 5), 3)},
    ),
}


def agrees(tmp_path, model):
    """Whether ONNX Runtime ran it."""
    try:
        want = oracle(model)
    except Exception:
        with pytest.raises(ModelError):
            load(tmp_path, model)
        return False
    np.testing.assert_allclose(load(tmp_path, model)(X)[0], want, atol=1e-5, rtol=1e-5, strict=True)
    return True


@pytest.mark.parametrize("op", ALONG_AN_AXIS)
def test_moves_of_features(tmp_path, op):
    rng, ran = np.random.default_rng(0), 0
    for _ in range(60):
        move, operands = ALONG_AN_AXIS[op](rng, (2, -1))
        ran += agrees(tmp_path, graph(f"{LSTM} v = Identity(s) {move} y = Concat<axis=2>(s, m)", opset=18, **operands))
    assert ran >= 20


@pytest.mark.parametrize("repeats", [False, True])
@pytest.mark.parametrize("op", OF_CONSTANTS)
def test_moves_of_constants(tmp_path, op, repeats):
    """The moved constant's shape and values become a dense layer. One that repeats is held in another way."""
    rng, ran = np.random.default_rng(0), 0
    for _ in range(30):
        move, operands = OF_CONSTANTS[op](rng, range(-4, 4))
        body = (
            f"{LSTM} v = Expand(K, size) {move} flat = Reshape(m, minus) n = Shape(m) sizes = Gather(count, n) "
            "both = Concat<axis=0>(b, sizes, flat) column = Unsqueeze(b, one) D = Mul(column, both) y = MatMul(s, D)"
        )
        operands |= {
            "K": normal(*((3, 1) if repeats else SHAPE)),
            "size": np.array(SHAPE),
            "count": np.arange(99, dtype="f"),
        }
        ran += agrees(tmp_path, graph(body, opset=18, **operands))
    assert ran >= 5


def test_a_backward_slice_that_starts_before_the_first_feature_takes_it(tmp_path):
    model = graph(f"{LSTM} m = Slice(s, p, start, minus, minus) y = Concat<axis=2>(m, s)", p=[-9])
    assert agrees(tmp_path, model) and load(tmp_path, model).output_size == 5
