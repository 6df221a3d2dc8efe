"""Seeded random networks that use every stage. Each is kept well-conditioned, so that a tolerance means something."""

import math
from contextlib import suppress
from typing import get_args

import numpy as np

from lstmext import ModelError
from lstmext.ir import stages
from lstmext.ir.building import Builder
from lstmext.ir.spec import Output
from lstmext.ir.stages import Activation

WIDTHS = [1, 2, 3, 4, 6, 8, 9, 12, 16, 17, 24, 33]
STEPS = 9  # that every network is built for
SMOOTH = ["sigmoid", "tanh", "relu", "softsign", "softplus", "gelu", "gelu_tanh", "silu", "selu", "erf", "abs"]


def divisors(number):
    return [n for n in range(1, number + 1) if number % n == 0]


class Grower:
    def __init__(self, seed, forward, plain_ends):
        self.rng, self.forward, self.builder = np.random.default_rng(seed), forward, Builder()
        self.add, self.values = self.builder.add, self.builder.values
        self.made, self.masks, self.layers = [], [], []
        self.plain_ends, self.takes_lengths = plain_ends, self.chance(0.1)

    def chance(self, share):
        return bool(self.rng.random() < share)

    def one_of(self, choices):
        if not choices:
            raise ModelError("there is nothing to choose from")
        return choices[self.rng.integers(len(choices))]

    def between(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def weights(self, *shape, optional=False):
        return None if optional and self.chance(0.3) else self.rng.uniform(-1, 1, shape) / np.prod(shape[1:]) ** 0.5

    def pick(self, kind=None, like=None):
        """Mostly a recent value, so that networks grow deep as well as wide."""
        fits = [place for place in self.made if kind in (None, self.values[place].kind)]
        if like is not None:
            fits = [place for place in fits if self.line_up(place, like)]
        return self.one_of(self.one_of([fits[-1:], fits[-1:], fits[-2:], fits]))

    def line_up(self, first, second):
        a, b = self.values[first], self.values[second]
        are_inputs = all(value.clock == type(a.clock)(value.clock.input) for value in (a, b))
        return "vector" in (a.kind, b.kind) or a.clock == b.clock or are_inputs

    def width(self, place):
        return self.values[place].width

    def divisor(self, place):
        return self.one_of(divisors(self.width(place)))

    def dense(self, x, outputs=None, groups=1):
        outputs = outputs or self.one_of(WIDTHS[: 8 if groups > 1 else None])
        weights = self.weights(outputs, self.width(x) // groups)
        return self.add(stages.Dense(weights, self.weights(outputs, optional=True), groups), x)

    def positive(self, x):
        return self.builder.chain(x, [stages.SIGMOID, Activation("affine", 1, 0.5)])

    def add_input(self, number):
        kind = self.one_of(["sequence"] * 3 + ["tokens"] + ["vector"] * (2 * bool(number) + (not self.forward)))
        x = self.add(stages.Input(f"in{number}", kind, 1 if kind == "tokens" else self.one_of(WIDTHS), STEPS))
        if kind != "vector" and (self.takes_lengths or self.chance(0.4)):
            self.masks.append(self.add(stages.LengthMask() if self.takes_lengths else stages.Mask(0), x))
        self.made.append(
            self.add(stages.Embedding(self.weights(11, self.one_of(WIDTHS))), x) if kind == "tokens" else x
        )
        return x

    def window(self, positions=None, pools=False):
        size, dilation = self.between(1, 4), self.one_of([1, 1, 2, 3])
        if (self.forward and not positions) or self.chance(0.2):
            return stages.Window(size, 1, dilation, (size - 1) * dilation, positions=positions)
        stride, padding = self.one_of([1, 1, 2, 3]), self.one_of(["given", "given", "same", "same_lower", "ceil"])
        dilation = 1 if pools else dilation  # a dilated window could hold padding alone
        low = 0 if pools or padding == "ceil" else -1
        ends = (0, 0) if "same" in padding else (self.between(low, size - 1), self.between(low, size - 1))
        return stages.Window(size, stride, dilation, *ends, padding, positions)

    def cell(self, inputs, hidden, backward, kind):
        rows = hidden * {"lstm": 4, "rnn": 1}.get(kind, 3)
        return stages.Cell(
            *(self.weights(rows, inputs), self.weights(rows, hidden), self.weights(rows), backward),
            kind=kind,
            reset_bias=self.weights(hidden, optional=True) if kind == "gru" else None,
            gate_clip=self.one_of([None, None, None, 0.6]),
            gate_activation=self.one_of([stages.SIGMOID] * 3 + [Activation("hard_sigmoid", 0.2, 0.5)]),
            candidate_activation=self.one_of([stages.TANH] * 3 + [Activation("softsign"), Activation("erf")]),
        )

    # Each of the following adds a few stages, and gives the last.

    def grow_recurrent(self):
        x, hidden = self.pick("sequence"), self.one_of(WIDTHS)
        kind = self.one_of(["lstm", "lstm", "lstm", "gru", "gru_reset_before", "rnn"])
        directions = [False] if self.forward else self.one_of([[False], [False], [True], [False, True]])
        cells = tuple(self.cell(self.width(x), hidden, backward, kind) for backward in directions)
        masks = [mask for mask in self.masks if self.line_up(mask, x)]
        reads = [x, self.one_of(masks)] if masks and self.chance(0.8) else [x]
        has_vectors = any(self.values[place].kind == "vector" for place in self.made)
        starts = self.one_of(["", "h", *["c", "hc"] * (kind == "lstm")]) if has_vectors else ""
        layer = stages.Recurrent(
            cells,
            self.one_of(["concat", "concat", "sum", "multiply", "average"]),
            reverse_output=not self.forward and self.chance(0.15),
            masked=self.one_of(["repeat", "zero"]) if len(reads) > 1 else None,
            starts=starts,
        )
        self.layers.append(
            self.add(layer, *reads, *(self.dense(self.pick("vector"), hidden * len(cells)) for _ in starts))
        )
        return self.layers[-1]

    def grow_final(self):
        layer = self.one_of(self.layers)
        return self.add(stages.Final(self.one_of("hhc")), layer)

    def grow_dense(self):
        x = self.pick()
        return self.dense(x, groups=self.divisor(x) if self.chance(0.3) else 1)

    def grow_function(self):
        x = self.pick()
        if self.chance(0.3):
            return self.add(Activation(self.one_of(["log", "sqrt", "exp", "square"])), self.positive(x))
        return self.add(Activation(self.one_of(SMOOTH)), x)

    def grow_scaling(self):
        x = self.pick()
        sizes = [1, self.width(x), self.width(x), self.divisor(x)]
        return self.add(stages.Scale(*(self.weights(self.one_of(sizes), optional=True) for _ in range(3))), x)

    def grow_norm(self):
        x = self.pick()
        groups = self.divisor(x)
        size = self.width(x) // groups
        norm = stages.LayerNorm(self.weights(size), self.weights(size), 0.05, groups)
        return self.add(self.one_of([norm, stages.L2Norm(0.3, groups), stages.Softmax(self.chance(0.5), groups)]), x)

    def grow_reduction(self):
        x = self.pick()
        size = self.divisor(x)
        inner = self.one_of([n for n in range(1, self.width(x) + 1) if self.width(x) // size % n == 0])
        return self.add(stages.TANH, self.add(stages.Reduce(self.one_of(["sum", "mean", "max"]), size, inner), x))

    def grow_selection(self):
        x = self.pick()
        start = self.between(0, self.width(x) - 1)
        run, any_order = np.arange(start, self.between(start + 1, self.width(x))), self.rng.permutation(self.width(x))
        return self.add(stages.Select(self.one_of([run, any_order, np.tile(run, 2), any_order[: len(run)]])), x)

    def grow_join(self):
        a = self.pick()
        b = self.pick(like=a) if self.chance(0.8) else self.add(stages.Constant(self.weights(self.width(a))))
        b = b if self.width(b) in (1, self.width(a)) else self.dense(b, self.one_of([1, self.width(a)]))
        operation = self.one_of(
            ["add", "add", "subtract", "multiply", "divide", "maximum", "minimum", "prelu", "where"]
        )
        if operation == "where":
            return self.add(
                stages.Join("where"), a, self.one_of([mask for mask in self.masks if self.line_up(mask, a)])
            )
        a, b = (b, a) if self.chance(0.3) else (a, b)
        return self.add(stages.Join(operation), a, self.positive(b) if operation == "divide" else b)

    def grow_concatenation(self):
        first = self.pick("sequence" if self.chance(0.7) else "vector")
        kind = "vector" if self.values[first].kind == "vector" else None
        parts = [first, *(self.pick(kind, first) for _ in range(self.between(1, 2)))]
        return self.add(stages.Concatenate(), *map(int, self.rng.permutation(parts)))

    def grow_window(self):
        x = self.pick("sequence" if self.chance(0.8) else None)
        positions = self.divisor(x) if self.chance(0.3) or self.values[x].kind == "vector" else None
        pools, channels, inner = self.chance(0.4), self.width(x) // (positions or 1), []
        while self.chance(0.35) and channels > 1:
            inner.append(self.window(self.one_of(divisors(channels)[1:]), pools))
            channels //= inner[-1].positions
        window = self.window(positions, pools)
        if pools:
            operation = self.one_of(["mean", "max"])
            return self.add(stages.Pool(operation, window, operation == "mean" and self.chance(0.5), tuple(inner)), x)
        groups = self.one_of(divisors(channels)) if self.chance(0.5) else 1
        outputs = groups * self.one_of([1, 1, 3, 8, 16] if positions or inner or groups > 1 else WIDTHS)
        weights = self.weights(outputs, math.prod(one.size for one in (window, *inner)), channels // groups)
        bias = self.weights(outputs, optional=True)
        return self.add(stages.Convolution(weights, bias, window, tuple(inner), groups), x)

    def grow_attention(self):
        queries, keys = self.pick("sequence"), self.pick("sequence")
        heads = self.one_of(divisors(self.width(queries)))
        values = self.dense(keys, heads * self.one_of([1, 3, 8, 11]))
        keys = keys if self.width(keys) == self.width(queries) else self.dense(keys, self.width(queries))
        masks = [mask for mask in self.masks if self.line_up(mask, keys)][: self.chance(0.7)]
        additive = self.weights(self.width(keys)) if self.chance(0.3) else None
        return self.add(stages.Attention(heads, self.chance(0.4), additive), queries, keys, values, *masks)

    def grow_group_norm(self):
        x = self.pick("sequence")
        return self.add(stages.GroupNorm(self.divisor(x), 0.05), x)

    def grow_categories(self):
        """Only an input's own numbers are exact, and so choose alike in every precision."""
        x = self.one_of([place for place in self.made if isinstance(self.builder.nodes[place].stage, stages.Input)])
        if self.chance(0.5):
            numbers = self.add(stages.ArgMax(self.divisor(x)), x)
        else:
            numbers = self.builder.chain(
                x, [stages.Select(np.arange(self.width(x))[-3:]), Activation("clamp", -0.5, 4)]
            )
        if self.chance(0.3):
            return self.builder.chain(numbers, [Activation("trunc"), stages.TANH])
        return self.add(stages.Embedding(self.weights(max(WIDTHS), self.one_of(WIDTHS[:6]))), numbers)

    def grow_move(self):
        crops = [(1, None), (0, -2), (2, -1), (-3, None), (-4, -1), (0, 4), (1, 3)]
        pad = stages.Pad(self.between(0, 2), self.between(0, 2), self.one_of([0, 0, 0.5]))
        mirrored = stages.Pad(self.between(0, 4), self.between(0, 4), mode=self.one_of(get_args(stages.PadMode)[1:]))
        moves = [stages.Crop(*self.one_of(crops)), pad, mirrored, stages.Reverse(), stages.TimeSoftmax()]
        return self.add(self.one_of(moves), self.pick("sequence"))

    def grow_summary(self):
        x = self.pick("sequence")
        totals = [stages.Total(operation) for operation in ("sum", "mean", "max")]
        steps = max(1, int(self.values[x].clock.steps(STEPS)))
        step = stages.Step(min(max(self.between(-3, 2), -steps), steps - 1))
        chosen = self.one_of([*totals, stages.LAST, stages.LAST, step, stages.Flatten(steps)])
        return self.builder.chain(x, [chosen, stages.TANH] if chosen == totals[0] else [chosen])

    def grow_sequence(self):
        x = self.pick("vector")
        if self.chance(0.4):
            return self.add(stages.Repeat(), x, self.pick("sequence"))
        return self.add(self.one_of([stages.Repeat(self.between(1, 5)), stages.Unflatten(self.divisor(x))]), x)

    def grow(self, grow):
        with suppress(ModelError):
            place = grow()
            value = self.values[place]
            usable = value.width <= 300 and 0 < value.clock.steps(STEPS) <= 40
            ahead = self.forward and self.builder.spec([], [Output("y", place)], False).looking_ahead
            self.made += [place] if usable and not ahead else []
        self.layers = [place for place in self.layers if place in self.made]

    def network(self):
        inputs = [self.add_input(number) for number in range(self.one_of([1] if self.plain_ends else [1, 1, 1, 2, 3]))]
        kinds = [getattr(self, name) for name in dir(self) if name.startswith("grow_")]
        for _ in range(self.between(4, 20)):
            self.grow(self.one_of([*kinds, *[self.grow_recurrent, self.grow_window] * 2]))
        while not self.layers:
            self.grow(self.one_of([self.grow_sequence, self.grow_recurrent]))
        read = {place for made in self.made for place in self.builder.ancestors(self.builder.nodes[made].reads)}
        ends = [place for place in self.made if place not in read][-self.one_of([1, 1, 2, 5]) :]
        ends += [self.one_of(self.made)] * self.chance(0.15)
        ends = ends[-1:] if self.plain_ends else ends
        embeddings = [
            place
            for place, node in enumerate(self.builder.nodes)
            if isinstance(node.stage, stages.Embedding) and self.values[node.reads[0]].kind == "tokens"
        ]
        outputs = [Output(f"out{number}", place) for number, place in enumerate(ends)]
        return self.builder.spec(inputs, outputs, False, also=[*self.layers[-2:], *embeddings])


def random_network(seed, forward=False, plain_ends=False):
    """If `forward`, it never looks ahead. With `plain_ends`, it has one input and one output."""
    return Grower(seed, forward, plain_ends).network()
