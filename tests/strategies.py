"""Hypothesis strategies for chains with every option of the LSTM cell, and for networks of every stage."""

import inspect

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from lstmext.formats.common.chain import chain_of
from lstmext.ir.stages import FINAL, LAST, SIGMOID, TANH, Activation, Cell, Dense, Embedding, Recurrent, Softmax

from networks import random_network

# Up to three layers of unbounded activations and layer norms each magnify the rounding before them.
SLACK = 10

# Not thresholded_relu: at its jump, rounding decides the result. test_cells.py covers it at exact values.
ACTIVATIONS = st.sampled_from(
    [
        *map(Activation, ("identity", "sigmoid", "tanh", "relu", "softsign", "softplus", "silu", "gelu")),
        *(Activation("leaky_relu", 0.1), Activation("elu", 0.7), Activation("hard_sigmoid", 0.2, 0.5)),
        *(Activation("affine", 0.4, 0.1), Activation("scaled_tanh", 1.2, 0.6), Activation("clamp", -0.2, 0.6)),
    ]
)
BOUNDED = ("sigmoid", "tanh", "softsign", "hard_sigmoid", "scaled_tanh", "clamp")
WIDTHS = st.sampled_from([1, 3, 4, 7, 8, 9, 16, 17, 20, 33, 50])
CLIPS = st.sampled_from([None, None, 0.3, 1.0])


def given_on_each_backend(*strategies, **named):
    """`given`, with a tenth of the examples on OpenCL, where each one compiles for seconds."""

    def decorate(test):
        every, some = (given(*strategies, **named)(test) for _ in range(2))
        some = settings(max_examples=max(1, settings().max_examples // 10))(some)

        def run(**fixtures):
            (some if fixtures["backend"] == "opencl" else every)(**fixtures)

        run.__signature__ = inspect.signature(every)
        return run

    return decorate


@st.composite
def weights(draw, *shape, optional=False):
    if optional and draw(st.booleans()):
        return None
    return np.random.default_rng(draw(st.integers(0, 999))).uniform(-1, 1, shape) / shape[-1] ** 0.5


@st.composite
def cells(draw, inputs, backward, outputs=None):
    hidden = draw(WIDTHS)
    outputs = outputs or draw(st.just(hidden) | WIDTHS)
    derived = draw(st.sampled_from([None, "input", "forget"]))
    rows, projected = hidden * (3 if derived else 4), outputs != hidden or draw(st.booleans())
    gate, output = draw(st.just(SIGMOID) | ACTIVATIONS), draw(st.just(TANH) | ACTIVATIONS)
    peepholes = draw(weights(rows - hidden, optional=True))
    # An unbounded gate that sees c squares it at every step, until float32 overflows.
    could_explode = gate.function not in BOUNDED and (peepholes is not None or output.function not in BOUNDED)
    return Cell(
        input_weights=draw(weights(rows, inputs)),
        recurrent_weights=draw(weights(rows, outputs)),
        bias=draw(weights(rows)),
        backward=backward,
        peepholes=peepholes,
        norm_weights=draw(weights(rows, optional=True)),
        projection=draw(weights(outputs, hidden)) if projected else None,
        projection_bias=draw(weights(outputs, optional=True)) if projected else None,
        derived_gate=derived,
        gate_clip=draw(CLIPS) or (1.0 if could_explode else None),
        cell_clip=draw(CLIPS),
        projection_clip=draw(CLIPS) if projected else None,
        gate_activation=gate,
        candidate_activation=draw(st.just(TANH) | ACTIVATIONS),
        output_activation=output,
    )


@st.composite
def layers(draw, inputs, forward):
    directions = [False] if forward else draw(st.sampled_from([[False], [True], [False, True], [True, False]]))
    merge = draw(st.sampled_from(["concat", "sum", "multiply", "average"])) if len(directions) == 2 else "concat"
    outputs = None if merge == "concat" else draw(WIDTHS)
    chosen = tuple(draw(cells(inputs, backward, outputs)) for backward in directions)
    return Recurrent(chosen, merge, not forward and draw(st.booleans()))


@st.composite
def chains(draw, forward=False):
    width = draw(WIDTHS)
    stages = [Embedding(draw(weights(11, width)))] if draw(st.booleans()) else []

    def add_stepwise_stages():
        nonlocal width
        for dense in draw(st.lists(st.booleans(), max_size=2)):
            if dense:
                inputs, width = width, draw(WIDTHS)
                stages.append(Dense(draw(weights(width, inputs)), draw(weights(width, optional=True))))
            else:
                stages.append(draw(ACTIVATIONS | st.sampled_from([Softmax(), Softmax(logarithm=True)])))

    for _ in range(draw(st.integers(1, 3))):
        add_stepwise_stages()
        stages.append(draw(layers(width, forward)))
        width = stages[-1].output_size
    keep = draw(st.sampled_from([None, LAST, FINAL]))
    if keep == LAST:
        add_stepwise_stages()
    stages += [keep] if keep else []
    add_stepwise_stages()
    return chain_of(stages)


def networks(forward=False, plain_ends=False):
    return st.integers(0, 2**32).map(lambda seed: random_network(seed, forward, plain_ends))
