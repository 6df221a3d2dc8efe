"""A size that the file leaves open costs no memory."""

import numpy as np
import pytest
from onnx_graphs import graph, load, oracle

from lstmext import ModelError

from builders import normal, within_megabytes

H = 24
X = normal(3, 5, 4)
OPERANDS = {
    "W": normal(1, 4 * H, 4) / 4,
    "R": normal(1, 4 * H, H) / 8,
    "width": [H],
}
OPERANDS |= {"learned": normal(1, 1, H), "nought": np.float32(0)}
SIZES = "n = Shape(x) B = Gather(n, zero) size = Concat<axis=0>(one, B, width) times = Concat<axis=0>(one, B, one)"
STATES = {
    "ConstantOfShape": "h = ConstantOfShape(size)",
    "Expand": "h = Expand(learned, size)",
    "Tile": "h = Tile(learned, times)",
    "Cast": "e = Expand(learned, size) d = Cast<to=11>(e) h = Cast<to=1>(d)",
    "Mul": "e = Expand(learned, size) m = Mul(e, e) h = Sub(learned, m)",
    "Where": "e = Expand(learned, size) l = Less(e, nought) h = Where(l, e, nought)",
    "Concat": "e = Expand(learned, size) p, q = Split<axis=2>(e) h = Concat<axis=2>(q, p)",
    "Gather": "e = Expand(learned, size) z = ConstantOfShape(size) j = Concat<axis=0>(z, e) h = Gather(j, one)",
    "Reshape": "e = Tile(learned, times) f = Flatten<axis=2>(e) h = Reshape(f, size)",
}


def batch_first(state):
    """The first guess at the layout takes this file's rows for steps, and gives them the larger stand-in."""
    body = f'{SIZES} {state} t = Transpose<perm=[1,0,2]>(x) f0 = LSTM<hidden_size={H}>(t, W, R, "", "", h, h)'
    return graph(f"{body} s = Squeeze(f0, one) y = Transpose<perm=[1,0,2]>(s)", "float[B,T,4] x", **OPERANDS)


@pytest.mark.parametrize("kind", STATES)
def test_a_state_for_every_row(tmp_path, kind):
    load(tmp_path, graph("y = LSTM(x, W, R)"))  # the imports
    with within_megabytes(2):
        model = load(tmp_path, batch_first(STATES[kind]))
    np.testing.assert_allclose(model(X)[0], oracle(batch_first(STATES[kind]), x=X), atol=3e-6)


@pytest.mark.parametrize(
    "making",
    [
        "k = Tile(b, T)",
        "z = ConstantOfShape(T) k = Concat<axis=0>(z, b)",
        "size = Concat<axis=0>(T, one) e = Expand(b, size) k = Reshape(e, minus)",
        "k = ConstantOfShape(T)",
    ],
)
def test_a_constant_that_must_grow_with_the_input_is_refused(tmp_path, making):
    model = graph(f"n = Shape(x) T = Gather(n, zero) {making} full = LSTM(x, W, R) y = Add(full, k)")
    load(tmp_path, graph("y = LSTM(x, W, R)"))
    with (
        within_megabytes(2),
        pytest.raises(ModelError, match=r"grows with the input|not fit the time axis|fixed number of steps"),
    ):
        load(tmp_path, model)
