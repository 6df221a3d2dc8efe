"""The one plain float64 reference that judges every back end. It runs a spec a row, a stage and a step at a time.

A sequence is (T, width) and a vector is (width,). It knows nothing of clocks, passes or lowering.
"""

import itertools
import math

import numpy as np
import scipy  # which loads scipy.special on first use, so scripts that need no reference start sooner

from lstmext.ir import stages


def log_softmax(x, axis=-1):
    shifted = x - x.max(axis=axis, keepdims=True, initial=-np.inf)
    return shifted - np.log(np.exp(shifted).sum(axis=axis, keepdims=True))


def elu(x, alpha):
    return np.where(x < 0, alpha * np.expm1(np.minimum(x, 0)), x)


FUNCTIONS = {
    "identity": lambda x, a, b: x,
    "sigmoid": lambda x, a, b: scipy.special.expit(x),
    "tanh": lambda x, a, b: np.tanh(x),
    "relu": lambda x, a, b: np.maximum(x, 0),
    "leaky_relu": lambda x, a, b: np.where(x < 0, a * x, x),
    "thresholded_relu": lambda x, a, b: np.where(x <= a, 0, x),
    "elu": lambda x, a, b: elu(x, a),
    "softsign": lambda x, a, b: x / (1 + np.abs(x)),
    "softplus": lambda x, a, b: np.logaddexp(0, x),
    "hard_sigmoid": lambda x, a, b: np.clip(a * x + b, 0, 1),
    "affine": lambda x, a, b: a * x + b,
    "scaled_tanh": lambda x, a, b: a * np.tanh(b * x),
    "clamp": lambda x, a, b: np.clip(x, a, b),
    "gelu": lambda x, a, b: x * scipy.special.ndtr(x),
    "gelu_tanh": lambda x, a, b: x * scipy.special.expit(2 * (2 / np.pi) ** 0.5 * (x + 0.044715 * x**3)),
    "silu": lambda x, a, b: x * scipy.special.expit(x),
    "selu": lambda x, a, b: 1.0507009873554805 * elu(x, 1.6732632423543772),
    "erf": lambda x, a, b: scipy.special.erf(x),
    "exp": lambda x, a, b: np.exp(x),
    "log": lambda x, a, b: np.log(x),
    "abs": lambda x, a, b: np.abs(x),
    "square": lambda x, a, b: x * x,
    "sqrt": lambda x, a, b: np.sqrt(x),
    "differs": lambda x, a, b: 1.0 * (x != a),
    "trunc": lambda x, a, b: np.trunc(x),
}
JOINS = {
    **{name: getattr(np, name) for name in ("add", "subtract", "multiply", "divide", "maximum", "minimum")},
    "prelu": lambda a, b: np.where(a < 0, a * b, a),
    "where": lambda a, b: np.where(b != 0, a, 0),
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


def given(array, absent):
    return absent if array is None else array


def lstm_step(cell, x, h, c):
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
        h = cell.projection @ h + given(cell.projection_bias, 0)
    return clip(h, cell.projection_clip), c


def step(cell, x, h, c):
    if cell.kind == "lstm":
        return lstm_step(cell, x, h, c)
    inputs, matrices = (
        np.split(cell.input_weights @ x + cell.bias, cell.gates),
        np.split(cell.recurrent_weights, cell.gates),
    )
    if cell.kind == "rnn":
        return activate(cell.candidate_activation, clip(inputs[0] + matrices[0] @ h, cell.gate_clip)), c
    update, reset = (activate(cell.gate_activation, clip(inputs[k] + matrices[k] @ h, cell.gate_clip)) for k in (0, 1))
    recurrent = (
        reset * (matrices[2] @ h + given(cell.reset_bias, 0)) if cell.kind == "gru" else matrices[2] @ (reset * h)
    )
    return update * h + (1 - update) * activate(
        cell.candidate_activation, clip(inputs[2] + recurrent, cell.gate_clip)
    ), c


def recur(layer, reads, states):
    """`states` yields each cell's rows of h and c, which are updated in place. Gives y, and the final h and c."""
    x, mask, starts = layer.operands(reads)
    starts = {part: np.split(vector, layer.widths(part)[:1]) for part, vector in starts.items()}
    outputs, finals = [], []
    for place, (cell, (h_row, c_row)) in enumerate(zip(layer.cells, states, strict=False)):
        h = starts["h"][place] if "h" in starts else h_row[: cell.output_size].copy()
        c = starts["c"][place] if "c" in starts else c_row[: cell.hidden_size] * (cell.kind == "lstm")
        y, shown = np.zeros((len(x), cell.output_size)), 0
        for t in reversed(range(len(x))) if cell.backward else range(len(x)):
            if mask is None or mask[t, 0] != 0:
                h, c = step(cell, x[t], h, c)
                shown = y[t] = h
            elif layer.masked == "repeat":
                y[t] = shown
        h_row[:], c_row[:] = np.pad(h, (0, len(h_row) - len(h))), np.pad(c, (0, len(c_row) - len(c)))
        outputs.append(y[::-1] if layer.reverse_output else y)
        finals.append((h, c))
    h, c = zip(*finals, strict=True)
    return MERGES[layer.merge](outputs), {"h": MERGES[layer.merge](h), "c": np.concatenate(c)}


def window_places(window, n):
    """For each result, the places that it reads. Those from -before to n + after are padding, and the rest overhang."""
    span, before, after = (window.size - 1) * window.dilation + 1, window.before, window.after
    count = (n + before + after - span) // window.stride + 1
    if window.padding.startswith("same"):
        count = math.ceil(n / window.stride)
        total = max((count - 1) * window.stride + span - n, 0)
        before = total // 2 if window.padding == "same" else total - total // 2
        after = total - before
    if window.padding == "ceil":
        count = math.ceil((n + before + after - span) / window.stride) + 1
        while (count - 1) * window.stride >= n + before:
            count -= 1
    starts = np.arange(max(count, 0) if n else 0) * window.stride - before
    return starts[:, None] + np.arange(window.size) * window.dilation, n + after


def slide(stage, x):
    """x has an axis for each window, and then the channels. So has the result."""
    (axes, ends), results = zip(*map(window_places, stage.windows, x.shape), strict=True), []
    for places in itertools.product(*axes):
        inside = [(own >= 0) & (own < n) for own, n in zip(places, x.shape, strict=False)]
        taken = x[np.ix_(*map(np.compress, inside, places))].reshape(-1, x.shape[-1])
        if isinstance(stage, stages.Convolution):
            kernel = stage.weights.reshape(stage.groups, -1, *map(len, places), stage.weights.shape[2])
            kernel = kernel[(slice(None), slice(None), *np.ix_(*inside))].reshape(
                *kernel.shape[:2], len(taken), kernel.shape[-1]
            )
            products = np.einsum("gokc,kgc->go", kernel, taken.reshape(len(taken), stage.groups, kernel.shape[-1]))
            results.append(products.ravel() + given(stage.bias, 0))
        elif stage.operation == "max":
            results.append(taken.max(axis=0, initial=-np.inf))
        else:
            padded = math.prod((own < end).sum() for own, end in zip(places, ends, strict=True))
            results.append(taken.sum(axis=0) / (padded if stage.counts_padding else len(taken)))
    outputs = len(stage.weights) if isinstance(stage, stages.Convolution) else x.shape[-1]
    return np.reshape(results, (*map(len, axes), outputs))


def attend(stage, queries, keys, values, mask=None):
    y = np.zeros((len(queries), values.shape[1]))
    for t, query in enumerate(queries):
        seen = np.flatnonzero(np.ones(len(keys)) if mask is None else mask[:, 0] != 0)
        seen = seen[seen <= t] if stage.causal else seen
        terms = query * keys[seen] if stage.additive is None else stage.additive * np.tanh(query + keys[seen])
        if len(seen):
            weights = np.exp(log_softmax(terms.reshape(len(seen), stage.heads, -1).sum(axis=2), axis=0))
            y[t] = np.einsum("kh,khd->hd", weights, values[seen].reshape(len(seen), stage.heads, -1)).ravel()
    return y


def each_step(stage, x):
    """x is one vector."""
    match stage:
        case stages.Dense():
            return x.reshape(stage.groups, -1) @ stage.weights.T + given(stage.bias, 0)
        case stages.LayerNorm():
            x = x.reshape(stage.groups, -1)
            x = (x - x.mean(axis=1, keepdims=True)) / np.sqrt(x.var(axis=1, keepdims=True) + stage.epsilon)
            return x * stage.weights + stage.bias
        case stages.L2Norm():
            x = x.reshape(stage.groups, -1)
            return x / np.maximum(np.linalg.norm(x, axis=1, keepdims=True), stage.least)
        case stages.Softmax():
            x = log_softmax(x.reshape(stage.groups, -1))
            return x if stage.logarithm else np.exp(x)
        case stages.Reduce():
            return getattr(np, stage.operation)(x.reshape(-1, stage.size, stage.inner), axis=1)
        case stages.Convolution() | stages.Pool():
            return slide(stage, x.reshape(*(window.positions for window in stage.windows), -1))
        case stages.ArgMax():
            x = x.reshape(stage.groups, -1)
            return np.where(np.isnan(x).any(axis=1), np.nan, x.argmax(axis=1))
    raise NotImplementedError(stage)


def apply(stage, reads, value, dtype):
    x, width, is_sequence = reads[0] if reads else None, value.width, value.kind == "sequence"
    match stage:
        case stages.Constant():
            return stage.values.astype(np.float64)
        case stages.Embedding():
            inside = (x > -1) & (x < len(stage.table))
            rows = np.where(inside[..., None], stage.table[np.where(inside, x, 0).astype(int)], np.nan)
            return rows.astype(np.float64).reshape((len(x), width) if is_sequence else width)
        case stages.Mask():
            return 1.0 * (x != stage.value if x.ndim == 1 else (x != dtype.type(stage.value)).any(axis=1))[:, None]
        case stages.Activation():
            return activate(stage, x)
        case stages.Scale():
            parts = ((stage.centre, 0), (stage.scale, 1), (stage.shift, 0))
            centre, scale, shift = (np.resize(given(*part), width) for part in parts)
            return (x - centre) * scale + shift
        case stages.Select():
            return x[..., stage.indices]
        case stages.Join():
            return JOINS[stage.operation](*reads)
        case stages.Concatenate():
            steps = np.broadcast_shapes(*(part.shape[:-1] for part in reads))
            return np.concatenate([np.broadcast_to(part, (*steps, part.shape[-1])) for part in reads], axis=-1)
        case stages.Convolution() | stages.Pool() if not stage.window.positions:
            y = slide(stage, x.reshape(len(x), *(one.positions for one in stage.inner), x.shape[1] // stage.positions))
            return y.reshape(len(y), width)
        case stages.Attention():
            return attend(stage, *reads)
        case stages.GroupNorm():
            if not len(x):
                return x
            groups = x.reshape(len(x), stage.groups, -1)
            mean, variance = groups.mean(axis=(0, 2), keepdims=True), groups.var(axis=(0, 2), keepdims=True)
            return ((groups - mean) / np.sqrt(variance + stage.epsilon)).reshape(x.shape)
        case stages.Crop():
            return x[stage.start : stage.stop]
        case stages.Pad():
            options = {"constant_values": stage.value} if stage.mode == "constant" else {}
            return np.pad(x, ((stage.before, stage.after), (0, 0)), stage.mode, **options) if len(x) else x
        case stages.Reverse():
            return x[::-1]
        case stages.TimeSoftmax():
            return np.exp(log_softmax(x, axis=0))
        case stages.Step():
            return x[stage.index] if -len(x) <= stage.index < len(x) else np.zeros(width)
        case stages.Total():
            return getattr(np, stage.operation)(x, axis=0) if len(x) else np.zeros(width)
        case stages.Flatten():
            return x.reshape(width)
        case stages.Unflatten():
            return x.reshape(stage.steps, width)
        case stages.Repeat():
            return np.tile(x, (stage.steps or len(reads[1]), 1))
    results = [each_step(stage, vector) for vector in x.reshape(-1, x.shape[-1])]
    return np.reshape(results, (*x.shape[:-1], width))


def run_row(spec, inputs, lengths, h, c):
    """Every node's value for one row. h and c, each (cells, width), are updated in place."""
    values, finals, states = [], {}, zip(h, c, strict=True)
    for place, (stage, sources) in enumerate(spec.nodes):
        reads = [values[source] for source in sources]
        if isinstance(stage, stages.Input):
            x, cut = inputs[place].astype(np.float64), lengths[place] is not None and not spec.takes_lengths
            if stage.kind == "tokens" and lengths[place] is not None:
                x[(np.arange(len(x)) >= lengths[place]) & ~np.isin(x, range(min(map(len, spec.tables[place]))))] = 0
            values.append(x[: lengths[place]] if cut else x)
        elif isinstance(stage, stages.LengthMask):
            length = given(lengths[spec.values[place].clock.input], math.inf)
            values.append(1.0 * (np.arange(len(reads[0])) < length)[:, None])
        elif isinstance(stage, stages.Recurrent):
            y, finals[place] = recur(stage, reads, states)
            values.append(y)
        elif isinstance(stage, stages.Final):
            values.append(finals[sources[0]][stage.part])
        else:
            values.append(apply(stage, reads, spec.values[place], np.dtype(spec.dtype)))
    return values


def lacks_its_step(spec, values, place):
    """Whether a vector comes from one step alone, which the row does not have. It is then zeros, after a head too."""

    def origins(place):
        stage, reads = spec.nodes[place]
        if isinstance(stage, stages.Step):
            return {
                (
                    stage.clock(spec.values[reads[0]].clock),
                    -len(values[reads[0]]) <= stage.index < len(values[reads[0]]),
                )
            }
        if isinstance(stage, stages.Input) or spec.values[place].kind != "vector":
            return {None}
        found = [origins(read) for read in reads if not isinstance(spec.nodes[read].stage, stages.Constant)]
        return set().union(*found) or {None}

    first, *others = origins(place)
    return first is not None and not others and not first[1]


def run(spec, x, state=None, lengths=None):
    """Time-major x to y, (h, c), in the forms that a model takes and gives."""
    inputs, timed = x if isinstance(x, tuple) else (x,), [one.kind != "vector" for one in spec.inputs]
    lengths = lengths if isinstance(lengths, tuple) else [lengths if has_steps else None for has_steps in timed]
    batch = inputs[0].shape[int(timed[0])]
    h, c = (np.zeros((len(spec.cells), batch, width)) for width in spec.state_widths)
    if state is not None or spec.initial_h is not None:
        h[...], c[...] = (spec.initial_h, spec.initial_c) if state is None else state

    with np.errstate(all="ignore"):
        blank = [
            np.zeros(part.shape[:1] + part.shape[2:] if t else part.shape[1:])
            for part, t in zip(inputs, timed, strict=True)
        ]
        whole = run_row(spec, blank, [None] * len(inputs), *(np.zeros((len(h), part.shape[2])) for part in (h, c)))
        ys = [np.zeros((*whole[place].shape[:-1], batch, whole[place].shape[-1])) for _, place in spec.outputs]
        for row in range(batch):
            own = [part[:, row] if has_steps else part[row] for part, has_steps in zip(inputs, timed, strict=True)]
            values = run_row(spec, own, [None if n is None else n[row] for n in lengths], h[:, row], c[:, row])
            for y, (_, place) in zip(ys, spec.outputs, strict=True):
                if y.ndim == 3:
                    y[: len(values[place]), row] = values[place]
                elif not lacks_its_step(spec, values, place):
                    y[row] = values[place]
    return ys[0] if len(ys) == 1 else tuple(ys), (h, c)
