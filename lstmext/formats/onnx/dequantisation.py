"""Rewrites a quantised graph's nodes so that its weights are dequantised before they are used."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from lstmext.formats.onnx.protos import GraphProto, NodeProto, make_node, value_of

# The places of the operands that a scale and a zero point follow, of the bias, and of the result's scale.
_LINEAR: dict[str, tuple[tuple[int, ...], int | None, int]] = {
    **dict.fromkeys(("QLinearAdd", "QLinearMatMul", "QLinearMul"), ((0, 3), None, 6)),
    **dict.fromkeys(("QLinearAveragePool", "QLinearGlobalAveragePool"), ((0,), None, 3)),
    **dict.fromkeys(("QLinearLeakyRelu", "QLinearSigmoid", "QLinearSoftmax"), ((0,), None, 3)),
    "QGemm": ((0, 3), 6, 7),
    "QLinearConcat": ((), None, 0),
    "QLinearConv": ((0, 3), 8, 6),
}


def rewritten(graph: GraphProto) -> list[NodeProto]:
    nodes = [new for node in graph.node for new in _expanded(node)]
    makers = {name: node for node in nodes for name in node.output}
    readers = Counter([*(name for node in nodes for name in node.input), *(value.name for value in graph.output)])
    scales = {node.output[1] for node in graph.node if node.op_type == "DynamicQuantizeLinear"}
    stored = {tensor.name for tensor in graph.initializer}
    single = {tensor.name for tensor in graph.initializer if np.prod(tensor.dims) == 1}

    def maker(name: str, *ops: str) -> NodeProto | None:
        """Return the node that makes a tensor, if it is one of `ops` and only one node reads the tensor."""
        node = makers.get(name)
        return node if node and node.op_type in ops and readers[name] == 1 else None

    def moved_to_weights(node: NodeProto) -> Iterator[NodeProto]:
        lookup = maker(node.input[0], "Gather") if node.op_type == "DequantizeLinear" else None
        if lookup and lookup.input[0] in stored and single.issuperset(filter(None, node.input[1:])):
            table = f"{node.output[0]}/table"
            yield make_node(node.op_type, [lookup.input[0], *node.input[1:]], [table])
            yield _like(lookup, [table, lookup.input[1]], node.output[0])
            spent.add(lookup.output[0])
            return
        for name, factor in (node.input, node.input[::-1]) if node.op_type == "Mul" and len(node.input) == 2 else ():
            cast = maker(name, "Cast")
            product = cast and maker(cast.input[0], "MatMulInteger", "ConvInteger")
            if product and factor in makers and scales.intersection(makers[factor].input):
                yield _like(product, [*[*product.input, "", ""][:4], factor], node.output[0])
                spent.update((name, product.output[0]))
                return
        yield node

    spent: set[str] = set()
    nodes = [new for node in nodes for new in moved_to_weights(node)]
    return [node for node in nodes if not spent.intersection(node.output)]


def _like(node: NodeProto, inputs: list[str], output: str) -> NodeProto:
    new = make_node(node.op_type, inputs, [output], node.name)
    new.attribute.extend(node.attribute)
    return new


def _expanded(node: NodeProto) -> Iterator[NodeProto]:
    if node.op_type == "DynamicQuantizeLinear":  # Without rounding, a scale of 1 is as good as any.
        yield make_node("Identity", node.input, node.output[:1], node.name)
        for name, number in zip(node.output[1:], (1, 0), strict=False):
            yield make_node("Constant", [], [name], value_float=float(number))
    elif node.op_type in _LINEAR and not any(one.name == "channels_last" and one.i for one in node.attribute):
        yield from _between_conversions(node)
    elif node.op_type in ("QuantizeLinear", "DequantizeLinear") and node.domain == "com.microsoft":
        yield _like(node, list(node.input), node.output[0])
    else:
        yield node


def _between_conversions(node: NodeProto) -> Iterator[NodeProto]:
    """A QLinear operator is the float one, with DequantizeLinear before it and QuantizeLinear after."""
    op, given, result = node.op_type.removeprefix("QLinear").removeprefix("Q"), [*node.input, *[""] * 9], node.output[0]
    places, bias, scale = _LINEAR[node.op_type]
    attributes: dict[str, Any] = {one.name: value_of(one) for one in node.attribute}
    attributes.pop("channels_last", None)
    if attributes.pop("opset", 13) < 13:
        attributes["flattens"] = 1
    axis = 0 if op == "Conv" or attributes.get("transB") else -1
    operands = [(given[at : at + 3], axis) for at in places or range(2, len(node.input), 3)]
    if bias and given[bias]:
        yield make_node("Mul", [given[1], given[4]], [f"{result}/scale"])
        operands.append(([given[bias], f"{result}/scale"], -1))
        attributes |= {"beta": attributes["alpha"]} if "alpha" in attributes else {}
    names = [f"{result}/{place}" for place in range(len(operands))]
    for name, (inputs, along) in zip(names, operands, strict=True):
        yield make_node("DequantizeLinear", inputs, [name], axis=along)
    yield make_node(op, names, [f"{result}/real" if given[scale] else result], node.name, **attributes)
    if given[scale]:
        yield make_node("QuantizeLinear", [f"{result}/real", *given[scale : scale + 2]], [result])
