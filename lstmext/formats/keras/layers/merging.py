"""The layers that join several tensors."""

from __future__ import annotations

from functools import partial, reduce

from lstmext.errors import ModelError
from lstmext.formats.keras import masks
from lstmext.formats.keras.arguments import integer
from lstmext.formats.keras.calls import Forward, LayerCall
from lstmext.formats.keras.files.config import release
from lstmext.formats.keras.layers.settings import Readers, Settings
from lstmext.formats.keras.masks import KerasTensor
from lstmext.formats.trace.ops import array, matmul, norm
from lstmext.formats.trace.ops.elementwise import combine
from lstmext.formats.trace.ops.logic import where
from lstmext.formats.trace.ops.stagewise import as_tensor
from lstmext.formats.trace.tensors import Tensor, constant
from lstmext.ir.stages import Operation

_OPERATIONS: dict[str, Operation] = {
    "Add": "add",
    "Average": "add",
    "Subtract": "subtract",
    "Multiply": "multiply",
    "Maximum": "maximum",
    "Minimum": "minimum",
}


def _merge(settings: Settings) -> Forward:
    kind, version = settings.layer.kind, settings.version
    operation = _OPERATIONS[kind]

    def forward(call: LayerCall) -> list[KerasTensor]:
        if len(call.inputs) < 2:
            raise ModelError("it joins several tensors, but is given one")
        xs = [_with_rank(x, max(x.tensor.ndim for x in call.inputs)) for x in call.inputs]
        if operation in ("add", "subtract") or not masks.skips_masked_operands(version):
            y = reduce(partial(combine, operation), [x.tensor for x in xs])
        else:
            y = _masked_product(xs) if operation == "multiply" else reduce(partial(_masked_extreme, operation), xs)[0]
        y = combine("divide", y, len(xs)) if kind == "Average" else y
        return [KerasTensor(y, masks.merged([x.mask for x in call.inputs], version))]

    return forward


def _with_rank(x: KerasTensor, rank: int) -> KerasTensor:
    """A merge puts new axes after the batch, where an operation puts them first."""
    return x if x.tensor.ndim == rank else KerasTensor(x.tensor.unsqueeze(range(1, 1 + rank - x.tensor.ndim)))


def _kept(x: KerasTensor) -> Tensor | None:
    mask = masks.certain(x.mask)
    return mask and mask.unsqueeze([-1])


def _masked_product(xs: list[KerasTensor]) -> Tensor:
    """A masked factor counts as 1, and the product is 0 where all are masked."""
    kept = [mask for x in xs if (mask := _kept(x))]
    is_one_mask = len(kept) == len(xs) and len({(mask.node(), mask.reversed) for mask in kept}) == 1
    factors = [where(mask, x.tensor, constant(1.0)) if (mask := _kept(x)) and not is_one_mask else x.tensor for x in xs]
    y = reduce(partial(combine, "multiply"), factors)
    return combine("where", y, reduce(masks.either, kept)) if len(kept) == len(xs) else y


def _masked_extreme(operation: Operation, a: KerasTensor, b: KerasTensor) -> KerasTensor:
    """A masked operand gives way to the other, and the second does so first."""
    first, second = _kept(a), _kept(b)
    other = where(second, b.tensor, a.tensor) if second else b.tensor
    y = combine(operation, where(first, a.tensor, other) if first else a.tensor, other)
    return KerasTensor(y, array.index_axis(masks.either(first, second), -1, 0) if first and second else None)


def _concatenate(settings: Settings) -> Forward:
    axis = integer(settings.get("axis"))

    def forward(call: LayerCall) -> list[KerasTensor]:
        y, given = array.concatenate([x.tensor for x in call.inputs], axis), [x.mask for x in call.inputs]
        if y.axis(axis) == y.ndim - 1 or not any(given) or masks.ends_at_a_merge(settings.version):
            return [KerasTensor(y, masks.merged(given, settings.version))]
        kept = [masks.certain(x.mask) or masks.filled(array.index_axis(x.tensor, -1, 0), 1.0) for x in call.inputs]
        return [KerasTensor(y, array.concatenate(kept, y.axis(axis)))]

    return forward


def _dot(settings: Settings) -> Forward:
    """Each row is multiplied by itself. The result has the other axes of the first input, and then the second's."""
    axes, is_cosine = settings.sizes("axes", 2, least=-32), settings.get("normalize")
    least_length = 1e-7 if release(settings.version) >= (3,) else 1e-6

    def forward(call: LayerCall) -> list[KerasTensor]:
        if len(call.inputs) != 2:
            raise ModelError(f"it joins two tensors, but is given {len(call.inputs)}")
        a, b = (x.tensor.move_axis(axis, -1) for x, axis in zip(call.inputs, axes, strict=True))
        if is_cosine:
            a, b = (as_tensor(norm.unit_norm(x, [-1], 2, least_length)) for x in (a, b))
        first, second = "abcdefghijklmnop"[: max(a.ndim - 2, 0)], "ABCDEFGHIJKLMNOP"[: max(b.ndim - 2, 0)]
        y = matmul.einsum(f"y{first}z,y{second}z->y{first}{second}", [a, b])
        return [KerasTensor(y.unsqueeze([1]) if y.ndim == 1 else y)]

    return forward


READERS: Readers = {**dict.fromkeys(_OPERATIONS, _merge), "Concatenate": _concatenate, "Dot": _dot}
