"""Lists of tensors, in which loops collect their steps. A list is a tensor with its items along a first axis."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from lstmext.errors import ModelError
from lstmext.formats.trace.ops import array
from lstmext.formats.trace.tensors import Operand, Tensor, constant, known


def reserved(count: int) -> Tensor:
    """Return a list of zeros whose items have no shape of their own yet."""
    return constant(np.broadcast_to(np.float32(0), (count, 1, 1)))


def with_item(items: Operand, index: int, value: Operand) -> Tensor:
    """Return the list with an item replaced, or added at its end."""
    old, new = known(items), known(value).unsqueeze([0])
    if not 0 <= index <= old.shape[0] or old.spans[0]:
        raise ModelError("its index lies outside the list")
    if old.shape[1:] != new.shape[1:]:
        if old.values[:1].size > 1:
            raise ModelError("the items of its list differ in shape")
        values = old.values.reshape(-1, *[1] * (new.ndim - 1))
        shape, spans = (new.values.shape, new.spans) if old.is_data else (new.shape, ((),) * new.ndim)
        old = replace(old, values=np.broadcast_to(values, (len(values), *shape[1:])), spans=spans)
    return array.concatenate(
        [array.slice_axis(old, 0, slice(index)), new, array.slice_axis(old, 0, slice(index + 1, None))], 0
    )


def with_rows_replaced(items: Operand, rows: Operand, starts: Operand) -> Tensor:
    (index, *others), new = starts.ints(), known(rows)
    if any(others) or new.shape != (1, *known(items).shape[1:]):
        raise ModelError("it is understood only where it replaces one whole row")
    return with_item(items, index, array.index_axis(new, 0, 0))
