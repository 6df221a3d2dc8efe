"""A TFLite file's subgraphs, as graphs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from functools import cache, partial
from typing import Any

import numpy as np
import tflite

from lstmext import limits
from lstmext.errors import ModelError, zipped
from lstmext.formats import operators
from lstmext.formats.graph.model import Graph, GraphNode, NodeKind, checked_call
from lstmext.formats.tflite.array_ops import ARRAY_OPS, CONSTANT_OPS
from lstmext.formats.tflite.control_flow import FILLING, LISTS, while_loop, without_variables
from lstmext.formats.tflite.math_ops import MATH_OPS, RECURRENT
from lstmext.formats.tflite.quantisation import as_real_numbers
from lstmext.formats.tflite.tensors import (
    bounds,
    check_integers,
    contents,
    label_of,
    names_in,
    shape_of,
    type_of,
    vector,
)
from lstmext.formats.trace.ops.deferred import OpResult
from lstmext.formats.trace.tensors import Operand

_OPERATOR_NAMES, _OPTION_NAMES = names_in(tflite.BuiltinOperator), names_in(tflite.BuiltinOptions)
_OPERATORS = RECURRENT | ARRAY_OPS | CONSTANT_OPS | MATH_OPS | LISTS | FILLING
_WITHOUT_OPTIONS = operators.named_in("tflite")
_PRODUCTS = ("FULLY_CONNECTED", "CONV_2D", "DEPTHWISE_CONV_2D", "BATCH_MATMUL")
_KINDS: dict[str, NodeKind] = {
    **dict.fromkeys(ARRAY_OPS, "move"),
    **dict.fromkeys(RECURRENT, "recurrent"),
    **dict.fromkeys(("GATHER", "GATHER_ND", "EMBEDDING_LOOKUP"), "lookup"),
    **dict.fromkeys(("CONCATENATION", "PACK"), "join"),
    **dict.fromkeys(("GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL"), "ordering"),
    **dict.fromkeys(LISTS, "move"),
    **dict.fromkeys(FILLING, "join"),
    "SHAPE": "shape",
}


class File:
    def __init__(self, data: bytes) -> None:
        if not tflite.Model.ModelBufferHasIdentifier(data, 0):
            raise ModelError("the file does not start as a TFLite model does")
        self._data, self._model = data, tflite.Model.GetRootAs(data, 0)
        self._graphs: dict[int, Graph] = {}
        self._variables: dict[GraphNode, str] = {}  # Each VAR_HANDLE stands for one.
        self._setup: int | None = None  # This subgraph gives the variables their first values.
        self._dequantised = False

    def main_graph(self) -> Graph:
        graph = self._graph(0)
        without_variables(graph, None if self._setup is None else self._graph(self._setup), self._variables)
        graph.dequantised, graph.numbers_ends = self._dequantised, True
        return graph

    def _graph(self, index: int) -> Graph:
        if index not in self._graphs:
            self._graphs[index] = graph = Graph()  # A loop that names its own graph finds this one.
            self._fill(graph, self._subgraph(index))
        return self._graphs[index]

    def _subgraph(self, index: int) -> Any:
        if not 0 <= index < self._model.SubgraphsLength():
            raise ModelError(f"the file is damaged: it has no subgraph {index}")
        return self._model.Subgraphs(index)

    def _fill(self, graph: Graph, table: Any) -> None:
        limits.check("the number of nodes", table.OperatorsLength(), limits.MOST_NODES)
        listing = [table.Tensors(index) for index in range(table.TensorsLength())]
        labels = list(map(label_of, listing))
        counts = Counter(labels)
        names = {at: label if label and counts[label] == 1 else f"{label}#{at}" for at, label in enumerate(labels)}
        tensors = {names[index]: tensor for index, tensor in enumerate(listing)}

        def named(owner: Any, field: str) -> list[str]:
            indices = vector(owner, field)
            is_optional = owner is not table and field == "Inputs"
            if any(index not in names and not (index == -1 and is_optional) for index in indices):
                raise ModelError(f"the file is damaged: it lacks one of the tensors {indices}")
            return [names.get(index, "") for index in indices]

        graph.outputs, graph.shapes = named(table, "Outputs"), {name: shape_of(one) for name, one in tensors.items()}
        for name in named(table, "Inputs"):
            dtype = np.dtype(np.float32) if bounds(tensors[name]) else type_of(tensors[name])
            graph.inputs[name] = graph.shapes[name]
            graph.integers |= {name} if dtype.kind in "iu" else set()
            graph.scalars |= {name: dtype} if graph.shapes[name] in ([], [1]) else {}
        for name, tensor in tensors.items():
            if (array := contents(self._data, self._model, tensor)) is not None:
                graph.constants[name] = array
        for operator in map(table.Operators, range(table.OperatorsLength())):
            graph.nodes.append(self._node(operator, named(operator, "Inputs"), named(operator, "Outputs"), tensors))
        _check_states(graph, tensors)
        as_real_numbers(graph, tensors)
        products = [node for node in graph.nodes if node.kind == "recurrent" or node.op in _PRODUCTS]
        self._dequantised |= any(bounds(tensors[name]) for one in products for name in one.inputs if name)

    def _node(self, operator: Any, inputs: list[str], outputs: list[str], tensors: Mapping[str, Any]) -> GraphNode:
        code = self._model.OperatorCodes(operator.OpcodeIndex())
        op = _OPERATOR_NAMES.get(code.BuiltinCode(), f"operator {code.BuiltinCode()}")
        if op == "CUSTOM":
            op = f"CUSTOM {bytes(code.CustomCode() or b'').decode(errors='replace')}"
        if op in ("EMBEDDING_LOOKUP", "SPLIT"):
            inputs = inputs[::-1]  # The tensor comes first, as in other moves.
        if op == "WHILE":
            return self._loop(_Options(operator), inputs, outputs)
        function = _OPERATORS.get(op) or _WITHOUT_OPTIONS.get(op)

        @cache  # A node is described again in each trace, and in each iteration of a loop.
        def checked_options() -> Any:
            if not outputs:
                raise ModelError("it has no output")
            result = tensors[outputs[0]]
            if op not in LISTS | FILLING:
                check_integers(op, op in ARRAY_OPS, [tensors[name] for name in inputs if name], result)
            return type_of(result) if op == "CAST" else _Options(operator)  # A cast may have no options.

        def describe(*operands: Operand | None) -> OpResult:
            if function is None:
                raise ModelError("this operator is not supported")
            options = checked_options()
            return checked_call(function, operands if op in _WITHOUT_OPTIONS else (options, *operands), {})

        name, kind = outputs[0] if outputs else op, _KINDS.get(op, "other")
        node = GraphNode(name, op, inputs, outputs, describe, kind, bool(function))
        if op == "VAR_HANDLE":
            self._variables[node] = bytes(_Options(operator).SharedName() or b"").decode(errors="replace")
        if op == "CALL_ONCE":
            self._setup = _Options(operator).InitSubgraphIndex()
        return node

    def _loop(self, options: Any, inputs: list[str], outputs: list[str]) -> GraphNode:
        condition, body = self._graph(options.CondSubgraphIndex()), self._graph(options.BodySubgraphIndex())
        kept = {name for name, old, new in zipped(inputs, body.inputs, body.outputs) if old == new}
        describe = partial(while_loop, condition, body)
        return GraphNode(
            "".join(outputs[:1]),
            "WHILE",
            inputs,
            outputs,
            describe,
            "loop",
            carried=list(set(inputs) - kept),
            body=body.nodes,
        )


class _Options:
    """An operator's options. It is false if the operator has none, and refuses a field that they lack."""

    def __init__(self, operator: Any) -> None:
        self._fields: Any = None
        kind = getattr(tflite, _OPTION_NAMES.get(operator.BuiltinOptionsType(), ""), None)
        if kind and (table := operator.BuiltinOptions()):
            self._fields = kind()
            self._fields.Init(table.Bytes, table.Pos)

    def __bool__(self) -> bool:
        return self._fields is not None

    def __getattr__(self, name: str) -> Any:
        if not hasattr(self._fields, name):
            raise ModelError(f"its options are damaged: they have no {name}")
        return getattr(self._fields, name)


def _check_states(graph: Graph, tensors: Mapping[str, Any]) -> None:
    """An LSTM leaves its final state in its variables, so another that read them would not start at zero."""
    readers = Counter(name for node in graph.nodes for name in node.inputs if name and tensors[name].IsVariable())
    if shared := [name for name, count in readers.items() if count > 1]:
        raise ModelError(
            f"the state {shared[0]!r} is used twice, as where one LSTM starts from another's state, but each must "
            "have an h and a c of its own; load the Keras model instead"
        )
