"""Makes whole the weights that pruning and weight_norm store as two tensors."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from lstmext import limits
from lstmext.arrays import Array, real_array
from lstmext.errors import ModelError
from lstmext.formats.common.named_tensors import Unread, holds_floats, type_name
from lstmext.formats.state_dict.unmerged import is_piece

_PRUNED = re.compile(r"(?P<owner>)(?P<name>.+)_orig")
_HOOKED = re.compile(r"(?P<owner>)(?P<name>.+)_v")
_PARAMETRISED = re.compile(r"(?P<owner>(?:.*\.)?)parametrizations\.(?P<name>[^.]+)\.original1")


def merge(mapping: Mapping[str, Any]) -> Mapping[str, Any]:
    """Pruning comes first, since a norm's own tensors may be pruned."""
    mapping = _merge(mapping, _PRUNED, ("orig", "mask"), _pruned)
    mapping = _merge(mapping, _HOOKED, ("v", "g"), _normed)
    return _merge(mapping, _PARAMETRISED, ("1", "0"), _normed)


def _merge(
    mapping: Mapping[str, Any],
    pattern: re.Pattern[str],
    endings: tuple[str, str],
    join: Callable[[Array, Array], Array],
) -> Mapping[str, Any]:
    """A pair with a whole weight beside it is left to be refused, since either may be the one that is meant."""
    wholes, spent = {}, set()
    for key in mapping:
        if (match := pattern.fullmatch(key)) and (is_piece(key) or is_piece(match["name"])):
            whole, partner = match["owner"] + match["name"], key.removesuffix(endings[0]) + endings[1]
            if partner in mapping and whole not in mapping:
                wholes[key] = whole, _joined(key, partner, mapping, join)
                spent.add(partner)
    return dict(wholes.get(key, (key, value)) for key, value in mapping.items() if key not in spent)


def _joined(key: str, partner: str, mapping: Mapping[str, Any], join: Callable[[Array, Array], Array]) -> Any:
    """A fault matters only if the weight is selected."""
    try:
        main, other = (_array(name, mapping[name]) for name in (key, partner))
        with np.errstate(all="ignore"):  # What is not finite is refused later, with its place.
            return join(main.astype(np.float64), other).astype(np.result_type(main, np.float32))
    except ModelError as error:
        return Unread(f"it is made of {key} and {partner}, and {error}")


def _array(name: str, value: Any) -> Array:
    if isinstance(value, Unread):
        raise ModelError(value.reason)
    if not (holds_floats(value) or name.endswith("_mask")):
        raise ModelError(f"{name} is {type_name(value)}")
    limits.check("its size in float64 bytes", 8 * math.prod(getattr(value, "shape", ())), limits.MOST_BYTES)
    return real_array(name, value, ModelError)


def _pruned(weights: Array, mask: Array) -> Array:
    if mask.shape != weights.shape:
        raise ModelError(f"their shapes, {weights.shape} and {mask.shape}, differ")
    return np.asarray(weights * mask)


def _normed(direction: Array, size: Array) -> Array:
    """Return g * v / |v|. At most one axis of g is v's own, and a scalar g has none."""
    shape = size.shape or (1,) * direction.ndim
    kept = [axis for axis, length in enumerate(shape) if length != 1]
    if len(shape) != direction.ndim or len(kept) > 1 or any(shape[axis] != direction.shape[axis] for axis in kept):
        raise ModelError(f"their shapes, {direction.shape} and {size.shape}, are not those of weight_norm")
    axes = tuple(axis for axis in range(direction.ndim) if axis not in kept)
    return np.asarray(size * direction / np.sqrt(np.square(direction).sum(axes, keepdims=True)))
