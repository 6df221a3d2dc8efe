"""Which of a chain's LSTMs see a mask, and what it hides."""

from __future__ import annotations

from typing import NamedTuple

from lstmext.errors import ModelError, located
from lstmext.formats.keras import layers, topology
from lstmext.formats.keras.containers import Layer, Saved, release
from lstmext.formats.keras.topology import Output
from lstmext.formats.linear import Masking

_NOT_EQUAL = ("NotEqual", "math.not_equal", "__operators__.ne")
_ANY = ("Any", "math.reduce_any")


class Mask(NamedTuple):
    masking: Masking | None
    doubt: str | None = None  # how Keras differs from that
    lost_in_3_16: bool = False  # the doubt is only that this release drops what earlier ones pass on


def ends_mask(layer: Layer, version: str) -> bool:
    """Every other layer that we run passes a mask on."""
    if release(version) < (3,):
        return layer.kind == "Identity"
    return release(version) >= (3, 16) and layer.kind in (*layers.RECURRENT, "TimeDistributed")


def is_mask_operation(layer: Layer) -> bool:
    return _operation(layer) in (*_NOT_EQUAL, *_ANY)


def mask_of(saved: Saved, names: list[str], on_sequences: list[str]) -> Mask:
    """A model has one mask, read from its input, and every LSTM sees it or none does."""
    chain = {name: layer for name in names if (layer := (saved.layers or {}).get(name))}
    made, seen, doubt, loss = _follow(saved, names, chain)
    values = {value for value in seen.values() if value is not None} | ({made} if made is not None else set())
    if not values:
        return Mask(None, doubt)
    if len(values) > 1:
        return Mask(None, "the layers are given different masks")
    missed = [name for name, value in seen.items() if value is None]
    lost_in_3_16 = bool(missed and not doubt and made is not None and release(saved.version) >= (3, 16))
    if lost_in_3_16:
        doubt = f"Keras 3.16 loses the mask between {loss!r} and {missed[0]!r}, and {saved.version} saved this"
    elif len(missed) == len(seen) and not made:  # Masking also zeroes what it hides, which changes any other value
        return Mask(None, doubt)
    elif missed:
        doubt = doubt or f"the mask does not reach {missed[0]!r}" + (f", since it ends at {loss!r}" if loss else "")

    masking = Masking(values.pop())
    for name, layer in chain.items():
        if name in on_sequences:
            with located(f"the layer {name!r} ({layer.kind})"):
                masking = layers.masking_after(layer, masking)
    return Mask(masking, doubt, lost_in_3_16)


def _follow(
    saved: Saved, names: list[str], chain: dict[str, Layer]
) -> tuple[float | None, dict[str, float | None], str | None, str | None]:
    """The value that Masking or mask_zero hides, that which each LSTM skips, a doubt, and where the mask first ends."""
    # A word of `select` that comes first changes what the layers read, just as a layer does.
    first = next((name for name in names if name not in chain or chain[name].kind not in layers.WITHOUT_EFFECT), "")
    made = passed = doubt = loss = None
    seen = {}
    for name, layer in chain.items():
        if made is not None and layer.kind == "Embedding":
            problem = "Keras drops a Masking layer's mask here; use mask_zero, or select without Masking"
            raise ModelError(f"the layer {name!r} (Embedding): {problem}")
        if (value := layers.mask_value(layer)) is not None:
            if name != first:
                problem = "a mask is supported only where it reads the model's input"
                raise ModelError(f"the layer {name!r} ({layer.kind}): {problem}")
            made = passed = value
        if given := topology.mask_given(layer):
            value = _value_hidden(saved, given[0], first) if first in chain else None
            if value is not None:
                passed = value
            elif made is not None or not _is_spelled_out(saved, given[0]):
                doubt = (
                    f"the layer {name!r} is given a mask that comes from neither Masking nor mask_zero, "
                    "and is not `x != value` of the input"
                )
        if layer.kind in layers.RECURRENT:
            seen[name] = passed
        # Keras 3 records a given mask again wherever it is passed on, which not every release does.
        if passed is not None and (
            ends_mask(layer, saved.version) or (made is None and release(saved.version) >= (3,))
        ):
            passed, loss = None, loss or name
    return made, seen, doubt, loss


def _operation(layer: Layer) -> str:
    return str(layer.config["function"] if layer.kind == "TFOpLambda" else layer.kind)


def _comparison(saved: Saved, mask: Output) -> tuple[Output, float, bool] | None:
    """The x and value of a mask that is `x != value`, and whether it takes `any` of that over the features."""
    known = saved.layers or {}
    maker = known[mask.layer]
    if over_features := _operation(maker) in _ANY:
        inputs, options = topology.arguments(maker)
        settings = maker.config | options
        if settings.get("axis") not in (-1, [-1], 2, [2]) or settings.get("keepdims"):
            return None
        maker = known[inputs[0].layer]
    if _operation(maker) not in _NOT_EQUAL:
        return None
    inputs, options = topology.arguments(maker)
    operands = maker.calls[0]["args"] if isinstance(maker.calls[0], dict) else [options.get("y", options.get("other"))]
    values = [operand for operand in operands if isinstance(operand, int | float)]
    return (inputs[0], float(values[0]), over_features) if len(inputs) == len(values) == 1 else None


def _value_hidden(saved: Saved, mask: Output, first: str) -> float | None:
    """None unless the mask compares what the layer `first` reads."""
    known = saved.layers or {}
    if (comparison := _comparison(saved, mask)) is None:
        return None
    source, value, over_features = comparison
    if over_features == (known[first].kind == "Embedding"):
        return None
    for _ in known:  # a damaged file may hold a loop
        inputs = topology.arguments(known[first])[0]
        if inputs[:1] == [source]:
            return value
        if not inputs or known[first := inputs[0].layer].kind not in layers.WITHOUT_EFFECT:
            break
    return None


def _is_spelled_out(saved: Saved, mask: Output) -> bool:
    """Whether it is Keras 3's record of the mask of a Masking or Embedding layer, which `select` may leave out."""
    comparison = _comparison(saved, mask)
    return comparison is not None and any(
        layers.mask_value(layer) == comparison[1] and topology.arguments(layer)[0] == [comparison[0]]
        for layer in (saved.layers or {}).values()
    )
