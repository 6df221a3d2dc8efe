"""Since Keras 3.8, MultiHeadAttention takes the mask off the tensors that it is given, for every later reader too."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache

from lstmext.formats.keras.files.config import Layer, Ref
from lstmext.formats.keras.layers.core import WITHOUT_EFFECT
from lstmext.formats.keras.masks import Doubt, KerasMask

Call = tuple[str, int]  # This is a layer's name, and the number of one of its calls.
_UNORDERED = Doubt("MultiHeadAttention removes it from its input, and the file does not say whether that runs first")


def stripped_masks(model: Layer, calls: Mapping[Call, list[Ref]]) -> dict[tuple[Call, Ref], KerasMask]:
    """Return what becomes of a mask, for each call that may read a tensor after such a layer has."""

    def same_tensor(ref: Ref) -> Ref:
        for _ in calls:  # Dropout gives back the very tensor that it took.
            if model.parts[ref.layer].kind not in WITHOUT_EFFECT or not calls.get(ref[:2]):
                break
            ref = calls[ref[:2]][0]
        return ref

    @cache
    def before(call: Call) -> set[Call]:
        found, waiting = set[Call](), [call]
        while waiting:
            waiting += (new := {ref[:2] for ref in calls.get(waiting.pop(), ())} - found)
            found |= new
        return found

    changes: dict[tuple[Call, Ref], KerasMask] = {}
    for call, inputs in calls.items():
        if not any(part.kind == "MultiHeadAttention" for part in model.parts[call[0]].walk()):
            continue
        taken, is_nested = set(map(same_tensor, inputs)), bool(model.parts[call[0]].parts)
        for reader, ref in ((reader, ref) for reader, refs in calls.items() for ref in refs):
            if reader != call and same_tensor(ref) in taken and reader not in before(call):
                is_later = call in before(reader) and not is_nested
                if is_later:
                    changes[reader, ref] = None
                else:
                    changes.setdefault((reader, ref), _UNORDERED)
    return changes
