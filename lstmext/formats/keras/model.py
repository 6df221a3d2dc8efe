"""A whole model."""

from __future__ import annotations

from lstmext.errors import ModelError
from lstmext.formats.keras import ports
from lstmext.formats.keras.files.config import Layer, Ref, input_shape, refs_in
from lstmext.formats.keras.ports import Port
from lstmext.formats.keras.tensors import Network, Tensor
from lstmext.formats.keras.walk import Tracer
from lstmext.ir.spec import Spec


def read_model(model: Layer, tracer: Tracer) -> Spec:
    inputs, outputs = _named(model.inputs), _named(model.outputs)

    def body(network: Network, xs: list[Tensor]) -> list[tuple[str, Tensor]]:
        ys = tracer.evaluate(network, model, dict(zip(inputs, xs, strict=True)), list(outputs))
        results = list(zip(outputs, ys, strict=True))
        if all(y.is_state and ref.position for ref, y in results):  # the first will be y: the last layer's h
            results.insert(0, min(reversed(results), key=lambda result: result[0].position))
        return [(outputs[ref], y) for ref, y in results]

    return ports.spec_of([_port(model, ref, name, tracer) for ref, name in inputs.items()], body)


def _named(ends: object) -> dict[Ref, str]:
    """In the file's order, each once, and with names that differ."""
    keyed = ends.items() if isinstance(ends, dict) else [(None, ends)]
    found: dict[Ref, str] = {}
    taken = set()
    for key, part in keyed:
        for ref in refs_in(part):
            name = key or ref.layer
            taken.add(found.setdefault(ref, f"{name}:{len(found)}" if name in taken else name))
    return found


def _port(model: Layer, ref: Ref, name: str, tracer: Tracer) -> Port:
    source = model.parts[ref.layer]
    shape = input_shape(source)
    if model.kind == "Sequential" and (not shape or (len(shape) == 3 and shape[1:] == [None, None])):
        shape = sequence_for([layer for layer in model.parts.values() if layer is not source], tracer)
    if not shape:
        raise ModelError(f"the input {name!r} has no shape")
    return Port(name, shape, source.config.get("dtype") == "bool")


def sequence_for(chain: list[Layer], tracer: Tracer) -> list[int | None]:
    """The shape of what the first weights in some layers take, at any number of steps."""
    first = next((part for layer in chain for part in layer.walk() if part.weights and not part.parts), None)
    if first and first.kind == "Embedding":
        return [None, None]
    return [None, None, next(filter(None, map(tracer.width, chain)), 1)]
