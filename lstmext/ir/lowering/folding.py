"""Folds scalings, batch norm among them, into the product before or after them."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from lstmext.arrays import Array
from lstmext.ir.quantised import Quantised
from lstmext.ir.spec import Spec
from lstmext.ir.stages import IDENTITY, Convolution, Dense, Recurrent, Scale, Select, Stage

# A shift folded forwards becomes terms that cancel in the sum, but whose rounding stays. This keeps that under 1e-6.
LARGEST_CANCELLING = 8.0


def with_scalings_folded(spec: Spec, forwards: bool = True) -> list[Stage]:
    """Return each node's stage, with the identity in the place of each scaling that was folded into a product.

    A `Quantised` matrix takes no scaling. Without `forwards`, nor does a product that follows the scaling.
    """
    stages = [node.stage for node in spec.nodes]
    scalings = [(place, stage) for place, stage in enumerate(stages) if isinstance(stage, Scale) and stage.parameters]
    with np.errstate(over="ignore", invalid="ignore"):
        homes: dict[int, int] = {}  # the product that each folded scaling became part of
        for place, scaling in scalings:
            (read,) = spec.nodes[place].reads
            home = homes.get(read, read)
            if len(spec.readers[read]) == 1 and (folded := _after(stages[home], scaling)):
                stages[home], stages[place], homes[place] = folded, IDENTITY, home
            elif folded := _after_a_slice(spec, stages, read, scaling):
                stages[spec.nodes[read].reads[0]], stages[place] = folded, IDENTITY

        homes = {}
        for place, scaling in reversed(scalings if forwards else []):
            reader, *others = spec.readers[place] or [len(stages)]
            if stages[place] is IDENTITY or others or reader == len(stages) or spec.nodes[reader].reads[0] != place:
                continue
            home = homes.get(reader, reader)
            if folded := _before(scaling, stages[home]):
                stages[home], stages[place], homes[place] = folded, IDENTITY, home
    return stages


def _parts(scaling: Scale, width: int) -> tuple[Array, Array, Array] | None:
    """Return the scale, shift and centre in float64, or None unless each repeats within `width` values."""
    given = ((scaling.scale, 1), (scaling.shift, 0), (scaling.centre, 0))
    if any(part is not None and width % len(part) for part, _ in given):
        return None
    scale, shift, centre = (np.resize(absent if part is None else part, width).astype(float) for part, absent in given)
    return scale, shift, centre


def _rounded(like: Array, weights: Array, bias: Array) -> tuple[Array, Array] | None:
    weights, bias = weights.astype(like.dtype, order="C"), bias.astype(like.dtype)
    return (weights, bias) if np.isfinite(weights).all() and np.isfinite(bias).all() else None


def _after(product: Stage, scaling: Scale) -> Stage | None:
    if not isinstance(product, Dense | Convolution) or isinstance(product.weights, Quantised):
        return None
    if not (parts := _parts(scaling, len(product.weights))):
        return None
    scale, shift, centre = parts
    bias = ((0 if product.bias is None else product.bias) - centre) * scale + shift
    arrays = _rounded(product.weights, (product.weights.T * scale).T, bias)
    return arrays and replace(product, weights=arrays[0], bias=arrays[1])


def _after_a_slice(spec: Spec, stages: list[Stage], place: int, scaling: Scale) -> Stage | None:
    """Fold the scaling of some of a dense layer's outputs, such as attention's queries, if nothing else reads those."""
    if not isinstance(own := stages[place], Select) or len(spec.readers[place]) > 1:
        return None
    (source,) = spec.nodes[place].reads
    slices = [stages[at] for at in spec.readers[source] if at < len(stages)]
    taken = [one.indices for one in slices if isinstance(one, Select)]
    if not isinstance(dense := stages[source], Dense) or dense.groups > 1 or len(taken) < len(spec.readers[source]):
        return None
    if np.bincount(np.concatenate(taken))[own.indices].max() > 1 or not (parts := _parts(scaling, len(own.indices))):
        return None
    whole = np.repeat([[1.0], [0.0], [0.0]], len(dense.weights), axis=1)
    whole[:, own.indices] = parts
    return _after(dense, Scale(*whole))


def _before(scaling: Scale, product: Stage) -> Stage | None:
    if isinstance(product, Recurrent):
        cells = []
        for cell in product.cells:
            # Layer norm adds the bias after normalising, so the bias can't take up a shift.
            if cell.norm_weights is not None or not (arrays := _scaled(scaling, cell.input_weights, cell.bias)):
                return None
            cells.append(replace(cell, input_weights=arrays[0], bias=arrays[1]))
        return replace(product, cells=tuple(cells))
    if isinstance(product, Dense) or (isinstance(product, Convolution) and product.groups == 1 and not product.may_pad):
        arrays = _scaled(scaling, product.weights, product.bias)
        return arrays and replace(product, weights=arrays[0], bias=arrays[1])
    return None


def _scaled(scaling: Scale, weights: Array, bias: Array | None) -> tuple[Array, Array] | None:
    if isinstance(weights, Quantised) or not (parts := _parts(scaling, weights.shape[-1])):
        return None
    scale, shift, centre = parts

    def times(matrix: Array, vector: Array) -> Array:
        return np.asarray((matrix * vector).reshape(len(matrix), -1).sum(axis=1))

    if times(np.abs(weights), np.abs(shift) + np.abs(centre * scale)).max() > LARGEST_CANCELLING:
        return None
    return _rounded(weights, weights * scale, times(weights, shift - centre * scale) + (0 if bias is None else bias))
