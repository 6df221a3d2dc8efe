"""Attention, AdditiveAttention and MultiHeadAttention, spelled out as Keras computes them."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from functools import partial, reduce

import numpy as np

from lstmext.errors import ModelError
from lstmext.formats.keras import masks
from lstmext.formats.keras.calls import Forward, LayerCall
from lstmext.formats.keras.files.config import release
from lstmext.formats.keras.layers.core import MASKED_SCORE
from lstmext.formats.keras.layers.settings import Readers, Settings, unsupported
from lstmext.formats.keras.masks import KerasTensor
from lstmext.formats.trace.ops import array, logic, matmul
from lstmext.formats.trace.ops.attention import lower_triangle
from lstmext.formats.trace.ops.elementwise import activate, combine
from lstmext.formats.trace.ops.reduction import reduce as reduce_axes
from lstmext.formats.trace.ops.stagewise import apply_stage
from lstmext.formats.trace.tensors import Tensor, constant
from lstmext.ir.fields import Shape
from lstmext.ir.stages import SIGMOID, TANH, Dense, Softmax

# A call may have these arguments besides its inputs. A mask comes as a list, which may hold None.
FLAGS = ("return_attention_scores", "use_causal_mask")
MASKS = {
    **dict.fromkeys(("Attention", "AdditiveAttention"), ("mask",)),
    "MultiHeadAttention": ("query_mask", "value_mask", "key_mask", "attention_mask"),
}


def _weights(scores: Tensor, shown: Sequence[Tensor | None], causal: bool, zeroes_hidden: bool) -> Tensor:
    """Take the softmax over the last axis. Each of the masks that are given must show a pair, for it to count."""
    present = [mask for mask in (*shown, lower_triangle(scores) if causal else None) if mask]
    if not present:
        return apply_stage(scores, Softmax(), [-1])
    mask = reduce(partial(combine, "minimum"), present)
    weights = apply_stage(logic.where(mask, scores, MASKED_SCORE), Softmax(), [-1])
    return combine("where", weights, mask) if zeroes_hidden else weights


def _operands(call: LayerCall) -> tuple[KerasTensor, KerasTensor, KerasTensor]:
    """Return the queries, the values and the keys."""
    if len(call.inputs) not in (2, 3):
        raise ModelError(f"it takes queries, values and maybe keys, but is given {len(call.inputs)} inputs")
    if any(x.tensor.ndim < 3 for x in call.inputs):
        raise ModelError("it is given a vector, so Keras has the rows of a batch attend to each other")
    return call.inputs[0], call.inputs[1], call.inputs[-1]


def _given(call: LayerCall, name: str) -> list[Tensor | None]:
    return [mask and masks.truth(mask.tensor) for mask in call.options.get(name) or [None]]


def _scoring(settings: Settings) -> Callable[[Tensor, Tensor], Tensor]:
    is_additive, has_scale = settings.layer.kind == "AdditiveAttention", bool(settings.get("use_scale"))
    if (mode := settings.get("score_mode", "dot")) not in ("dot", "concat"):
        raise unsupported(f"Attention with score_mode={mode!r}")
    is_concat = mode == "concat" and not is_additive
    settings.expect(*["scale"] * has_scale, *["concat_score_weight"] * is_concat)
    scale = constant(settings.take("scale", ("features",) if is_additive else ()) if has_scale else 1.0)
    factor = constant(settings.take("concat_score_weight", ())) if is_concat else scale

    def score(queries: Tensor, keys: Tensor) -> Tensor:
        if not (is_additive or is_concat):
            return combine("multiply", matmul.einsum("...qd,...kd->...qk", [queries, keys]), scale)
        sums = combine("add", queries.unsqueeze([-2]), keys.unsqueeze([-3]))
        terms = activate(combine("multiply", sums, scale) if is_concat else sums, TANH)
        return reduce_axes("sum", combine("multiply", terms, factor), [-1], keep=False)

    return score


def _attention(settings: Settings) -> Forward:
    score, version, is_causal = _scoring(settings), settings.version, bool(settings.get("causal", False))

    def forward(call: LayerCall) -> list[KerasTensor]:
        queries, values, keys = _operands(call)
        given = _given(call, "mask")
        query_mask, value_mask = given[:2] if len(given) > 1 else map(masks.certain, (queries.mask, values.mask))
        causal = is_causal or bool(call.options.get("use_causal_mask"))
        if causal and value_mask and re.fullmatch(r"3\.0\.[0-4]", version):
            raise ModelError(
                f"Keras {version} may ignore the values' mask beside a causal one, and later releases don't"
            )
        shown = [value_mask and value_mask.unsqueeze([-2])]
        weights = _weights(score(queries.tensor, keys.tensor), shown, causal, release(version) >= (3, 16))
        y = matmul.einsum("...qk,...kd->...qd", [weights, values.tensor])
        y = combine("where", y, query_mask.unsqueeze([-1])) if query_mask else y
        passed = query_mask if masks.passes_a_given_mask(version) else queries.mask
        passed = None if masks.ends_at_a_merge(version) else passed  # Those releases end it here too.
        return [KerasTensor(y, passed), *[KerasTensor(weights)] * bool(call.options.get("return_attention_scores"))]

    return forward


def _projection(settings: Settings, name: str, inputs: Shape, outputs: Shape) -> Callable[[Tensor], Tensor]:
    """Read one of MultiHeadAttention's dense layers, which takes and gives some last axes of these sizes."""
    part = settings.part(rf"_?{name}_dense|(attention_)?{name}")
    part.expect_with_lora("kernel", *["bias"] * bool(settings.get("use_bias")))
    kernel = part.take("kernel", (*inputs, *outputs))
    shape = kernel.shape[len(inputs) :]
    bias = part.take("bias", shape).ravel() if settings.get("use_bias") else None
    stage = Dense(kernel.reshape(-1, int(np.prod(shape))).T, bias)

    def project(x: Tensor) -> Tensor:
        outer = x.shape[: -len(inputs)]
        return array.reshape(apply_stage(array.reshape(x, [*outer, -1]), stage, [-1]), [*outer, *shape])

    return project


def _multi_head_attention(settings: Settings) -> Forward:
    (heads,), (size,), version = settings.sizes("num_heads", 1), settings.sizes("key_dim", 1), release(settings.version)
    (value_size,) = settings.sizes("value_dim", 1) if settings.get("value_dim") else [size]
    output_shape, has_dropout = settings.get("output_shape"), bool(settings.get("dropout"))
    if settings.get("attention_axes") not in (None, 1, [1], (1,)):
        raise unsupported("MultiHeadAttention along other axes than the second")
    for key in ("query_shape", "key_shape", "value_shape"):
        settings.get(key, None)
    sizes = {"query": size, "value": value_size, "key": size}
    sizes |= {"gate": value_size} if settings.get("use_gate", False) else {}
    project = {name: _projection(settings, name, ("features",), (heads, n)) for name, n in sizes.items()}
    finish = _projection(settings, "output", (heads, value_size), ("features",) * max(1, np.size(output_shape)))

    def forward(call: LayerCall) -> list[KerasTensor]:
        inputs = dict(zip(("query", "value", "key"), _operands(call), strict=True))
        if any(x.tensor.ndim > 3 for x in call.inputs):
            raise unsupported("MultiHeadAttention along several axes")
        masked = inputs if version >= (2, 10) else {}
        found = {name: _given(call, f"{name}_mask")[0] or masks.certain(x.mask) for name, x in masked.items()}
        if version >= (3, 8):  # These releases take the queries' own mask, whatever they are given.
            found["query"] = masks.certain(inputs["query"].mask)
        query_mask, of_keys = found.get("query"), [mask for name, mask in found.items() if mask and name != "query"]
        shown = [query_mask and query_mask.unsqueeze([1, 3])]
        shown += [reduce(masks.both, of_keys).unsqueeze([1, 2])] if of_keys else []
        shown += [mask.unsqueeze([1] * (mask.ndim == 3)) for mask in _given(call, "attention_mask") if mask]

        q, v, k = (project[name](x.tensor) for name, x in inputs.items())
        scores = matmul.einsum("bqhd,bkhd->bhqk", [combine("multiply", q, size**-0.5), k])
        gives_weights = bool(call.options.get("return_attention_scores"))
        # Without either of these, Keras takes a faster path, on which a query that sees nothing gets the values' mean.
        zeroes_hidden = version >= (3, 10) and (has_dropout or gives_weights)
        weights = _weights(scores, shown, bool(call.options.get("use_causal_mask")), zeroes_hidden)
        y = matmul.einsum("bhqk,bkhd->bqhd", [weights, v])
        if "gate" in project:
            y = combine("multiply", y, activate(project["gate"](inputs["query"].tensor), SIGMOID))
        return [KerasTensor(finish(y), query_mask), *[KerasTensor(weights)] * gives_weights]

    return forward


READERS: Readers = {
    "Attention": _attention,
    "AdditiveAttention": _attention,
    "MultiHeadAttention": _multi_head_attention,
}
