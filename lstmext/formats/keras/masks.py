"""Where a mask goes in each release of Keras. What a layer does with one is with that layer."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import reduce

from lstmext.errors import ModelError
from lstmext.formats.keras import logic
from lstmext.formats.keras.files.config import release
from lstmext.formats.keras.tensors import Tensor

Mask = Tensor | str | None  # a string says why it is in doubt, which matters only if a layer uses it


def certain(mask: Mask) -> Tensor | None:
    if isinstance(mask, str):
        raise ModelError(f"its mask is in doubt: {mask}")
    return mask


def after_a_loop(mask: Mask, version: str) -> Mask:
    """What a recurrent layer or TimeDistributed passes on. Keras 3.16.0 drops it, unlike every release before."""
    if mask is None or release(version) < (3, 16):
        return mask
    if re.fullmatch(r"3\.16\.0", version):
        return None
    return f"Keras 3.16.0 ends a mask at a recurrent layer and earlier releases do not, and {version} saved this"


def passes_a_given_mask(version: str) -> bool:
    """Whether a `mask=` argument goes on to later layers."""
    return not (3,) <= release(version) < (3, 11)


def skips_hidden_operands(version: str) -> bool:
    """Whether a merge shows a step that any operand shows. Keras 2 hides a step that any hides."""
    return release(version) >= (3, 4)


def ends_at_a_merge(version: str) -> bool:
    return (3,) <= release(version) < (3, 4)


def merged(masks: Sequence[Mask], version: str) -> Mask:
    present = [mask for mask in masks if isinstance(mask, Tensor)]
    if ends_at_a_merge(version) or (skips_hidden_operands(version) and None in masks):
        return None
    if doubt := next((mask for mask in masks if isinstance(mask, str)), None):
        return doubt
    if len({mask.rank for mask in present}) > 1:
        return "masks of different ranks are merged"
    return reduce(logic.either if skips_hidden_operands(version) else logic.both, present) if present else None
