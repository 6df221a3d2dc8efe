"""The one plain float64 LSTM that judges every back end. It runs a spec a row and a step at a time."""

import numpy as np

from lstmext.ir.spec import Activation, Dense, Embedding, Pooling


def log_softmax(x):
    shifted = x - x.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


FUNCTIONS = {
    "identity": lambda x, a, b: x,
    "sigmoid": lambda x, a, b: np.exp(-np.logaddexp(0, -x)),
    "tanh": lambda x, a, b: np.tanh(x),
    "relu": lambda x, a, b: np.maximum(x, 0),
    "leaky_relu": lambda x, a, b: np.where(x < 0, a * x, x),
    "thresholded_relu": lambda x, a, b: np.where(x <= a, 0, x),
    "elu": lambda x, a, b: np.where(x < 0, a * np.expm1(np.minimum(x, 0)), x),
    "softsign": lambda x, a, b: x / (1 + np.abs(x)),
    "softplus": lambda x, a, b: np.logaddexp(0, x),
    "hard_sigmoid": lambda x, a, b: np.clip(a * x + b, 0, 1),
    "affine": lambda x, a, b: a * x + b,
    "scaled_tanh": lambda x, a, b: a * np.tanh(b * x),
    "clamp": lambda x, a, b: np.clip(x, a, b),
    "softmax": lambda x, a, b: np.exp(log_softmax(x)),
    "log_softmax": lambda x, a, b: log_softmax(x),
}
MERGES = {
    "concat": lambda parts: np.concatenate(parts, axis=-1),
    "sum": sum,
    "multiply": lambda parts: np.prod(parts, axis=0),
    "average": lambda parts: np.mean(parts, axis=0),
}


def activate(activation, x):
    return FUNCTIONS[activation.function](x, activation.alpha, activation.beta)


def clip(x, limit):
    return x if limit is None else np.clip(x, -limit, limit)


def step(cell, x, h, c):
    names = [name for name in ("input", "forget", "candidate", "output") if name != cell.derived_gate]
    sums = cell.input_weights @ x + cell.recurrent_weights @ h

    def gate(name, seen):
        def block(vector, order=names):
            return vector.reshape(len(order), -1)[order.index(name)]

        z = block(sums)
        if cell.peepholes is not None and name != "candidate":
            z = z + seen * block(cell.peepholes, [other for other in names if other != "candidate"])
        if cell.norm_weights is not None:
            z = block(cell.norm_weights) * (z - z.mean()) / np.sqrt(z.var() + 1e-8)
        activation = cell.candidate_activation if name == "candidate" else cell.gate_activation
        return activate(activation, clip(z + block(cell.bias), cell.gate_clip))

    i = 1 - gate("forget", c) if cell.derived_gate == "input" else gate("input", c)
    f = 1 - i if cell.derived_gate == "forget" else gate("forget", c)
    c = clip(f * c + i * gate("candidate", c), cell.cell_clip)
    h = gate("output", c) * activate(cell.output_activation, c)
    if cell.projection is not None:
        h = cell.projection @ h + (0 if cell.projection_bias is None else cell.projection_bias)
    return clip(h, cell.projection_clip), c


def run_row(spec, x, h, c):
    """One unpadded sequence. h and c, each (cells, width), are updated in place."""
    index, final = 0, None
    for stage in spec.stages:
        if isinstance(stage, Embedding):
            x = stage.table[x.astype(int)].astype(np.float64)
        elif isinstance(stage, Dense):
            x = x @ stage.weights.T + (0 if stage.bias is None else stage.bias)
        elif isinstance(stage, Activation):
            x = activate(stage, x)
        elif isinstance(stage, Pooling):
            x = x[-1:] if stage.keep == "last" else final
        else:
            outputs, finals = [], []
            for cell in stage.cells:
                state = h[index, : cell.output_size].copy(), c[index, : cell.hidden_size].copy()
                y = np.zeros((len(x), cell.output_size))
                for t in reversed(range(len(x))) if cell.backward else range(len(x)):
                    state = step(cell, x[t], *state)
                    y[t] = state[0]
                for whole, part in zip((h, c), state, strict=True):
                    whole[index] = np.pad(part, (0, whole.shape[1] - len(part)))
                outputs.append(y[::-1] if stage.reverse_output else y)
                finals.append(state[0][None])
                index += 1
            x, final = MERGES[stage.merge](outputs), MERGES[stage.merge](finals)
    return x


def run(spec, x, state=None, lengths=None):
    """Time-major x to y, (h, c)."""
    steps, batch = x.shape[:2]
    h, c = (np.zeros((len(spec.cells), batch, width)) for width in spec.state_widths)
    if state is not None or spec.initial_h is not None:
        h[...], c[...] = (spec.initial_h, spec.initial_c) if state is None else state
    y = np.zeros((1 if spec.pooled else steps, batch, spec.output_size))
    for row, length in enumerate([steps] * batch if lengths is None else lengths):
        outputs = run_row(spec, x[:length, row].astype(np.float64), h[:, row], c[:, row])
        y[: len(outputs), row] = outputs
    return y[0] if spec.pooled else y, (h, c)
