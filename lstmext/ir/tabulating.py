"""Works out, for every token at once, all that lies between an embedding and the recurrence."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from lstmext.arrays import Array
from lstmext.ir.building import Builder
from lstmext.ir.projecting import add_input_products, projected, repays_projecting
from lstmext.ir.spec import Node, Output, Spec
from lstmext.ir.stages import IDENTITY, Activation, Dense, Embedding, Input, LayerNorm, Recurrent, Scale, Stage

Evaluate = Callable[[Spec, Array], Array]  # It runs a network without cells on some vectors.


def with_token_tables(spec: Spec, stages: Sequence[Stage], room: int, evaluate: Evaluate) -> list[Stage]:
    """Return each node's stage, with tables of input products in the place of embeddings.

    Together they take at most `room` bytes more than the embeddings and input weights that they stand for.
    """
    stages = list(stages)
    for place, embedding in enumerate(stages):
        if not isinstance(embedding, Embedding) or spec.values[spec.nodes[place].reads[0]].kind != "tokens":
            continue
        *between, end = _chain_from(spec, stages, place)
        if end == len(stages) or not isinstance(layer := stages[end], Recurrent) or not repays_projecting(layer):
            continue
        table, replaced = embedding.table, sum(cell.input_weights.size for cell in layer.cells)
        growth = (len(table) * projected(layer).input_size - table.size - replaced) * table.itemsize
        if growth > room or spec.nodes[end].reads[0] != [place, *between][-1]:
            continue
        builder = Builder()
        last = builder.append(Node(Input("x", "vector", table.shape[1])))
        for at in between:
            last, stages[at] = builder.append(Node(stages[at], (last,))), IDENTITY
        sums = Output("y", add_input_products(builder, layer, last))
        stages[place] = Embedding(evaluate(Spec(tuple(builder.nodes), (sums,), spec.dtype), table))
        stages[end], room = projected(layer), room - max(0, growth)
    return stages


def _chain_from(spec: Spec, stages: Sequence[Stage], place: int) -> list[int]:
    """Return the places of a node's one reader, and of that one's, while they treat each step alone."""
    chain: list[int] = []
    while not chain or (place < len(stages) and isinstance(stages[place], Activation | Dense | LayerNorm | Scale)):
        chain.append(place := spec.readers[place][0] if len(spec.readers[place]) == 1 else len(stages))
    return chain
