"""A layer's input product as a stage of its own, so that it can be taken once for inputs that come again.

A cell sums its bias, then its inputs and then h, so taking the first two beforehand changes no bit.
"""

from __future__ import annotations

from lstmext.ir.building import Builder
from lstmext.ir.spec import Node
from lstmext.ir.stages import Concatenate, Dense, Recurrent

# With less, fetching the sums costs as much as making them.
FEWEST_INPUTS, FEWEST_WEIGHTS = 16, 4096


class Projected(Recurrent):
    """A layer whose x is its `input_products`, side by side. No file or bundle holds one."""

    @property
    def input_size(self) -> int:
        return sum(len(cell.bias) for cell in self.cells)


def repays_projecting(layer: Recurrent) -> bool:
    is_large = layer.input_size >= FEWEST_INPUTS and layer.cells[0].input_weights.size >= FEWEST_WEIGHTS
    return is_large and not isinstance(layer, Projected)


def input_products(layer: Recurrent) -> list[Dense]:
    """Layer norm adds a cell's bias after the norm, so such a cell keeps it."""
    return [Dense(cell.input_weights, cell.bias if cell.norm_weights is None else None) for cell in layer.cells]


def add_input_products(builder: Builder, layer: Recurrent, x: int) -> int:
    parts = [builder.append(Node(product, (x,))) for product in input_products(layer)]
    return builder.append(Node(Concatenate(), tuple(parts)))


def projected(layer: Recurrent) -> Projected:
    return Projected(**vars(layer))
