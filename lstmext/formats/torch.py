"""Files from torch.save: a state dict, or a checkpoint that holds one."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from lstmext import limits
from lstmext.errors import ModelError
from lstmext.formats import arm, named, parts, pickled_numpy, pieces, shards, torch_pickle
from lstmext.formats.torch_archive import WAY_OUT
from lstmext.ir.spec import Spec


class _Found(NamedTuple):
    prefix: str
    tensors: dict[str, Any]
    in_a_list: bool


def read(path: Path, select: str | None) -> Spec:
    return named.read(shards.read_all(path, _read_tensors), select)


def _read_tensors(path: Path) -> Mapping[str, Any]:
    saved = torch_pickle.load(path)
    found = _state_dicts(saved, {})
    if not found and isinstance(saved, Mapping):
        return {key: pickled_numpy.value_of(value) for key, value in saved.items()}
    if not found:
        kind = "NumPy array" if pickled_numpy.is_array(saved) else type(saved).__name__
        raise ModelError(f"the file holds a {kind}, not a state dict; {WAY_OUT}")
    if len(main := [one for one in found if not one.in_a_list] or found) == 1:
        # It needs no prefix, and lists of others with its keys are its own history.
        others = [one for one in found if one.tensors.keys() != main[0].tensors.keys()]
        found = [main[0]._replace(prefix=""), *others]
    limits.check("the number of tensors", sum(len(one.tensors) for one in found), limits.MOST_ENTRIES)
    return {one.prefix + key: value for one in found for key, value in one.tensors.items()}


def _state_dicts(saved: Any, seen: dict[int, list[_Found]]) -> list[_Found]:
    """The mappings that hold a module's parameters. The rest of a checkpoint is the trainer's record.

    A pickle can hold one container many times, or inside itself, so each is searched once.
    """
    if not isinstance(saved, Mapping | list | tuple):
        return []
    if id(saved) in seen:
        return seen[id(saved)]
    seen[id(saved)], found, is_list = [], [], not isinstance(saved, Mapping)
    if isinstance(saved, Mapping) and any(_is_parameter(str(key), value) for key, value in saved.items()):
        found.append(_Found("", _tensors_of(saved), False))
    for key, value in saved.items() if isinstance(saved, Mapping) else enumerate(saved):
        for one in _state_dicts(value, seen):
            found.append(_Found(f"{key}.{one.prefix}", one.tensors, one.in_a_list or is_list))
        limits.check("the number of state dicts", len(found), limits.MOST_ENTRIES)
    seen[id(saved)] = found
    return found


def _is_parameter(key: str, value: Any) -> bool:
    name = key.rpartition(".")[2]
    if isinstance(value, torch.Tensor):
        return name.startswith(("weight", "bias")) or parts.is_lstm_name(name) or pieces.is_adapter(key)
    return pickled_numpy.is_array(value) and parts.is_weight_name(name)


def _tensors_of(saved: Mapping[Any, Any]) -> dict[str, Any]:
    """Arrays of either kind, and whatever else a layer would be incomplete without, such as a scale or a clip."""
    values = {str(key): value for key, value in saved.items() if not isinstance(value, Mapping | None)}
    settings = arm.SETTINGS if any(key.rpartition(".")[2] in arm.TENSORS for key in values) else ()

    def matters(key: str, value: Any) -> bool:
        name = key.rpartition(".")[2]
        is_array = isinstance(value, torch.Tensor) or pickled_numpy.is_array(value)
        is_weight = parts.is_weight_name(name) and not isinstance(value, bool)  # not the option bias=True
        is_scale = name in ("scale", "zero_point") and key.removesuffix(name) + "weight" in values
        return is_array or is_weight or is_scale or name in settings or pieces.is_piece(key)

    return {key: pickled_numpy.value_of(value) for key, value in values.items() if matters(key, value)}
