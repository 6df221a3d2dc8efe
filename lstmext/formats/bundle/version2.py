"""Format version 2: a network of nodes."""

from __future__ import annotations

from dataclasses import replace
from itertools import starmap
from typing import Any

import numpy as np

from lstmext.formats.bundle.records import Record, Take, checked_spec, decode
from lstmext.ir import stages
from lstmext.ir.quantised import Quantised
from lstmext.ir.spec import Node, Output, Spec

RECORDS = {
    "network": Record(
        Spec, "nodes outputs dtype batch_first initial_h initial_c sample_rate columns stateful dequantised precision"
    ),
    "narrow": Record(Quantised, "values scales input_scales"),
    "node": Record(Node, "stage reads"),
    "output": Record(Output, "name node"),
    "input": Record(stages.Input, "name kind width steps step_shape=inner"),
    "constant": Record(stages.Constant, "values"),
    "embedding": Record(stages.Embedding, "table"),
    "mask": Record(stages.Mask, "value"),
    "length_mask": Record(stages.LengthMask),
    "activation": Record(stages.Activation, "function alpha beta"),
    "dense": Record(stages.Dense, "weights bias groups"),
    "scaling": Record(stages.Scale, "centre scale shift"),
    "layer_norm": Record(stages.LayerNorm, "weights bias epsilon groups"),
    "l2_norm": Record(stages.L2Norm, "least groups"),
    "softmax": Record(stages.Softmax, "log=logarithm groups"),
    "reduce_features": Record(stages.Reduce, "operation size inner"),
    "select_features": Record(stages.Select, "indices"),
    "join": Record(stages.Join, "operation"),
    "concatenate": Record(stages.Concatenate),
    "window": Record(stages.Window, "size stride dilation before after padding positions"),
    "convolution": Record(stages.Convolution, "weights bias window"),
    "pooling": Record(stages.Pool, "operation window counts_padding"),
    "crop": Record(stages.Crop, "start stop"),
    "pad": Record(stages.Pad, "before after value"),
    "reverse": Record(stages.Reverse),
    "softmax_over_time": Record(stages.TimeSoftmax),
    "step": Record(stages.Step, "index"),
    "reduce_time": Record(stages.Total, "operation"),
    "flatten": Record(stages.Flatten, "steps"),
    "unflatten": Record(stages.Unflatten, "steps"),
    "repeat": Record(stages.Repeat, "steps"),
    "recurrent": Record(stages.Recurrent, "cells merge reverse_output hidden_output=masked starts_from=starts"),
    "final": Record(stages.Final, "state=part"),
    "cell": Record(
        stages.Cell,
        """kind input_weights recurrent_weights bias reset_bias backward derived_gate peepholes norm_weights projection
        projection_bias gate_clip cell_clip projection_clip gate_activation candidate_activation output_activation""",
    ),
}


def read(model: Any, take: Take) -> Spec:
    """This version does not mark a user's scalers, but they have a place and a form of their own."""
    spec = checked_spec(decode(model, RECORDS, take))
    inputs, ends = [(place,) for place in range(len(spec.inputs))], [output.node for output in spec.outputs]

    def marked(place: int, node: Node) -> Node:
        if not isinstance(stage := node.stage, stages.Scale) or stage.scale is None:
            return node
        of_x = node.reads in inputs and stage.centre is not None and stage.shift is None
        of_y = place in ends and stage.centre is None and stage.shift is not None and bool(np.all(stage.scale))
        return node._replace(stage=replace(stage, is_scaler=True)) if of_x or of_y else node

    return replace(spec, nodes=tuple(starmap(marked, enumerate(spec.nodes))))
