"""TFLite files."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tflite

from lstmext.errors import ModelError, warn
from lstmext.formats import arm, selection
from lstmext.formats.graph import reading
from lstmext.formats.graph.model import Graph, Node, NodeKind
from lstmext.formats.graph.outcomes import Outcome
from lstmext.formats.graph.tensors import Value
from lstmext.formats.tflite.computing import COMPUTING, RECURRENT
from lstmext.formats.tflite.moving import MAKING, MOVING
from lstmext.formats.tflite.tensors import check_integers, contents, label_of, names_in, shape_of, type_of, vector
from lstmext.ir.spec import Spec
from lstmext.ir.stages import Activation

_OPERATOR_NAMES, _OPTION_NAMES = names_in(tflite.BuiltinOperator), names_in(tflite.BuiltinOptions)
_WORDS = selection.BUILT_IN | {"leaky_relu": Activation("leaky_relu", 0.2)}  # TensorFlow's slope
_OPERATORS = RECURRENT | MOVING | MAKING | COMPUTING
_PRODUCTS = ("FULLY_CONNECTED", "CONV_2D", "DEPTHWISE_CONV_2D", "BATCH_MATMUL")
_KINDS: dict[str, NodeKind] = {
    **dict.fromkeys(MOVING, "move"),
    **dict.fromkeys(RECURRENT, "recurrent"),
    **dict.fromkeys(("GATHER", "EMBEDDING_LOOKUP"), "lookup"),
    **dict.fromkeys(("CONCATENATION", "PACK"), "join"),
    **dict.fromkeys(("GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL"), "ordering"),
    "SHAPE": "shape",
}
_PLAIN = {
    *(MOVING.keys() - {"SPLIT", "SPLIT_V", "UNPACK"}),
    *RECURRENT,
    *map(str.upper, arm.ACTIVATIONS),
    *("ADD", "DIV", "ELU", "FILL", "FULLY_CONNECTED", "LEAKY_RELU", "LOGISTIC", "LOG_SOFTMAX", "MUL", "REDUCE_PROD"),
    *("SHAPE", "SOFTMAX", "SUB"),
}


def read(path: Path, select: str | None) -> Spec:
    data = path.read_bytes()
    if not tflite.Model.ModelBufferHasIdentifier(data, 0):
        raise ModelError("the file does not start as a TFLite model does")
    model = tflite.Model.GetRootAs(data, 0)
    main = model.Subgraphs(0)
    listing = [main.Tensors(index) for index in range(main.TensorsLength())]
    labels = list(map(label_of, listing))
    counts = Counter(labels)
    names = {index: label if label and counts[label] == 1 else f"{label}#{index}" for index, label in enumerate(labels)}
    tensors = {names[index]: tensor for index, tensor in enumerate(listing)}

    def named(table: Any, field: str) -> list[str]:
        return ["" if index == -1 else names[index] for index in vector(table, field)]

    graph = Graph(outputs=named(main, "Outputs"), shapes={name: shape_of(tensor) for name, tensor in tensors.items()})
    for name in named(main, "Inputs"):
        if type_of(tensors[name]).itemsize == 1 or type_of(tensors[name]) == np.int16:
            raise ModelError("the model computes in integers throughout; convert it again with float activations")
        graph.inputs[name] = graph.shapes[name]
        graph.integers |= {name} if type_of(tensors[name]).kind == "i" else set()
    for name, tensor in tensors.items():
        if (array := contents(data, model, tensor)) is not None:
            graph.constants[name] = array
    for operator in map(main.Operators, range(main.OperatorsLength())):
        graph.nodes.append(_node(model, operator, named(operator, "Inputs"), named(operator, "Outputs"), tensors))
    _check_states(graph, tensors)

    spec = reading.read(graph, select, _WORDS)
    products = [node for node in graph.nodes if node.kind == "recurrent" or node.op in _PRODUCTS]
    if any(type_of(tensors[name]) == np.int8 for node in products for name in node.inputs if name):
        warn(
            f"{path} has int8 weights, which were dequantised to run in float32. TFLite also rounds x and h at every "
            "step, so its results differ by about 0.01"
        )
    return spec


def _check_states(graph: Graph, tensors: Mapping[str, Any]) -> None:
    """An LSTM leaves its final state in its variables, so another that read them would not start at zero."""
    readers = Counter(
        name for node in graph.nodes if node.supported for name in node.inputs if name and tensors[name].IsVariable()
    )
    if shared := [name for name, count in readers.items() if count > 1]:
        raise ModelError(f"the state {shared[0]!r} is used twice, but each LSTM must have an h and a c of its own")


def _node(model: Any, operator: Any, inputs: list[str], outputs: list[str], tensors: Mapping[str, Any]) -> Node:
    code = model.OperatorCodes(operator.OpcodeIndex())
    op = _OPERATOR_NAMES.get(code.BuiltinCode(), f"operator {code.BuiltinCode()}")
    function = _OPERATORS.get(op)
    if op == "CUSTOM":
        op = f"CUSTOM {bytes(code.CustomCode() or b'').decode(errors='replace')}"
    if op in ("EMBEDDING_LOOKUP", "SPLIT"):
        inputs = inputs[::-1]  # the tensor first, as in other moves

    def describe(*operands: Value | None) -> Outcome:
        if function is None:
            raise ModelError("this operator is not supported")
        result = tensors[outputs[0]]
        check_integers(op, op in MOVING, [tensors[name] for name in inputs if name], result)
        options: Any = type_of(result) if op == "CAST" else None  # its options may be left out
        if op != "CAST" and (table := operator.BuiltinOptions()):
            options = getattr(tflite, _OPTION_NAMES[operator.BuiltinOptionsType()])()
            options.Init(table.Bytes, table.Pos)
        return function(options, *operands)

    name, kind = outputs[0] if outputs else op, _KINDS.get(op, "other")
    return Node(name, op, inputs, outputs, describe, kind, bool(function), op in _PLAIN)
