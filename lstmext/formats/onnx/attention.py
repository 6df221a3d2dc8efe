"""ONNX's Attention operator, spelled out in the operators that older files have in its place."""

from __future__ import annotations

import math

from lstmext.errors import ModelError
from lstmext.formats.trace.ops import array, logic, matmul
from lstmext.formats.trace.ops.attention import lower_triangle
from lstmext.formats.trace.ops.elementwise import combine
from lstmext.formats.trace.ops.stagewise import apply_stage
from lstmext.formats.trace.tensors import Opaque, Operand, Tensor, constant, known
from lstmext.ir.stages import Softmax


def attention(
    q: Operand,
    k: Operand,
    v: Operand,
    mask: Operand | None = None,
    /,
    is_causal: int = 0,
    scale: float | None = None,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    softcap: float = 0,
    qk_matmul_output_mode: int = 0,
    softmax_precision: int = 1,
) -> list[Operand]:
    if softcap:
        raise ModelError("its softcap is not supported")
    queries, keys, values = _by_head(q, q_num_heads), _by_head(k, kv_num_heads), _by_head(v, kv_num_heads)
    keys, values = (array.repeat(x, 1, queries.size(1) // x.size(1)) for x in (keys, values))
    scores = matmul.einsum("bhqd,bhkd->bhqk", [queries, keys])
    scores = combine("multiply", scores, queries.size(3) ** -0.5 if scale is None else scale)
    if mask:
        mask = known(mask)
        is_truth = mask.is_integer if mask.is_data else mask.values.dtype.kind == "b"
        scores = logic.where(mask, scores, constant(-math.inf)) if is_truth else combine("add", scores, mask)
    if is_causal:
        scores = logic.where(lower_triangle(scores), scores, constant(-math.inf))
    y = matmul.einsum("bhqk,bhkd->bhqd", [apply_stage(scores, Softmax(), [3]), values])
    if known(q).ndim == 3:
        y = array.reshape(y.move_axis(1, 2), [y.size(0), y.size(2), -1])
    return [y, *[Opaque("only the first output of Attention is supported")] * 3]


def _by_head(value: Operand, heads: int) -> Tensor:
    x = known(value)
    if 0 in x.shape or x.ndim != (3 if heads and x.ndim != 4 else 4):
        raise ModelError(f"its operand has {x.ndim} axes, but needs 4, or 3 and a number of heads")
    return x if x.ndim == 4 else array.reshape(x, [*x.shape[:2], heads, -1]).move_axis(2, 1)
