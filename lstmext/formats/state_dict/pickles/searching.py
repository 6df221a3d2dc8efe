"""Finds the state dicts in a checkpoint. The rest of it is the trainer's record."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from lstmext import limits
from lstmext.errors import ModelError
from lstmext.formats.common import arm
from lstmext.formats.common.named_tensors import Setting, Unread
from lstmext.formats.state_dict import parts, quantised, unmerged
from lstmext.formats.state_dict.pickles import modules, pickled_numpy
from lstmext.formats.state_dict.pickles.stand_ins import Object
from lstmext.formats.state_dict.torch_archive import WAY_OUT

# PyTorch before 0.4 wrote these.
_OLD_PARAMETERS = ("torch.nn.parameter.Parameter", "torch.autograd.variable.Variable")


class _Found(NamedTuple):
    prefix: str
    tensors: dict[str, Any]
    aside: bool  # It is in a list, or otherwise less likely than another to be the model.


def named_tensors(saved: Any) -> Mapping[str, Any]:
    found = _in_containers(saved, {})
    has_cells = any(_has_cells(one.tensors) for one in found)
    found = [*found, *(one._replace(aside=one.aside or has_cells) for one in _in_objects(saved))]
    if not found:
        return _without_state_dict(saved)
    if len(main := [one for one in found if not one.aside] or found) == 1:
        # It needs no prefix, and others with its keys are its own history.
        others = [one for one in found if _names(one) != _names(main[0])]
        found = [main[0]._replace(prefix=""), *others]
    limits.check("the number of tensors", sum(len(one.tensors) for one in found), limits.MOST_ENTRIES)
    return {one.prefix + key: value for one in found for key, value in one.tensors.items()}


def _names(found: _Found) -> set[str]:
    return {key for key, value in found.tensors.items() if not isinstance(value, Setting)}


def _has_cells(tensors: Mapping[str, Any]) -> bool:
    return any("weight_hh" in key or "_all_weight_values" in key or key.endswith(tuple(arm.TENSORS)) for key in tensors)


def _without_state_dict(saved: Any) -> Mapping[str, Any]:
    if isinstance(saved, Mapping):
        return {key: _value_of(value) for key, value in saved.items()}
    kind = saved.name if isinstance(saved, Object) else type(saved).__name__
    if kind.startswith("__torch__."):
        raise ModelError(f"the file is TorchScript with no named weights, as after torch.jit.freeze; {WAY_OUT}")
    kind = "NumPy array" if pickled_numpy.is_array(saved) else kind
    raise ModelError(f"the file holds a {kind}, not a state dict; {WAY_OUT}")


def _in_containers(saved: Any, seen: dict[int, list[_Found]]) -> list[_Found]:
    """A pickle can hold one container many times, or inside itself, so each is searched once."""
    if not isinstance(saved, Mapping | list | tuple):
        return []
    if id(saved) in seen:
        return seen[id(saved)]
    seen[id(saved)], found, is_list = [], [], not isinstance(saved, Mapping)
    if isinstance(saved, Mapping) and _is_state_dict(saved):
        found.append(_Found("", _tensors_of(saved), False))
    for key, value in _contents(saved):
        for one in _in_containers(value, seen):
            found.append(_Found(f"{key}.{one.prefix}", one.tensors, one.aside or is_list))
        limits.check("the number of state dicts", len(found), limits.MOST_ENTRIES)
    seen[id(saved)] = found
    return found


def _in_objects(saved: Any) -> Iterator[_Found]:
    """Yield modules, and state dicts that an object holds. Of a trainer's many paths to one, the shortest counts."""
    pending, seen = deque([("", saved, False, False)]), {id(saved)}
    while pending:
        prefix, value, in_a_list, in_an_object = pending.popleft()
        if modules.is_module(value):
            if _is_state_dict(tensors := modules.state_dict(value)):
                yield _Found(prefix, _tensors_of(tensors), in_a_list)
            continue
        in_an_object = in_an_object or isinstance(value, Object)
        contents = list(_contents(value))
        if in_an_object and _is_state_dict(tensors := {key: one for key, one in contents if isinstance(key, str)}):
            yield _Found(prefix, _tensors_of(tensors), in_a_list)
        for key, one in contents:
            if isinstance(one, Mapping | list | tuple | Object) and id(one) not in seen:
                seen.add(id(one))
                step = f"{key}." if isinstance(key, str | int) else ""
                pending.append((prefix + step, one, in_a_list or isinstance(value, list | tuple), in_an_object))


def _contents(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, Object):
        return [*value.attributes.items(), *value.entries.items(), (None, value.elements), (None, value.arguments)]
    return value.items() if isinstance(value, Mapping) else enumerate(value) if isinstance(value, list | tuple) else ()


def _is_state_dict(saved: Mapping[Any, Any]) -> bool:
    return any(_is_parameter(key, value) for key, value in saved.items() if isinstance(key, str))


def _is_parameter(key: str, value: Any) -> bool:
    name = key.rpartition(".")[2]
    if isinstance(_unwrapped(value), torch.Tensor):
        is_named = name.startswith(("weight", "bias")) or parts.is_lstm_name(name)
        return is_named or unmerged.is_adapter(key) or "parametrizations." in key or quantised.is_packed(key)
    return quantised.is_packed(key) or (pickled_numpy.is_array(value) and parts.is_weight_name(name))


def _tensors_of(saved: Mapping[Any, Any]) -> dict[str, Any]:
    """Keep the arrays, and whatever else a layer would be incomplete without, such as a scale or a clip."""
    values = {str(key): _unwrapped(value) for key, value in saved.items() if not isinstance(value, Mapping | None)}
    settings = arm.SETTINGS if any(key.rpartition(".")[2] in arm.TENSORS for key in values) else ()

    def matters(key: str, value: Any) -> bool:
        name = key.rpartition(".")[2]
        is_array = isinstance(value, torch.Tensor | Setting | Unread) or pickled_numpy.is_array(value)
        is_weight = parts.is_weight_name(name) and not isinstance(value, bool)  # bias=True is an option.
        is_scale = name in ("scale", "zero_point") and key.removesuffix(name) + "weight" in values
        return (
            is_array or is_weight or is_scale or name in settings or unmerged.is_piece(key) or quantised.is_packed(key)
        )

    kept = {key: value for key, value in values.items() if matters(key, value)}
    return {key: value if quantised.is_packed(key) else _value_of(value) for key, value in kept.items()}


def _unwrapped(value: Any) -> Any:
    is_old = isinstance(value, Object) and value.name in _OLD_PARAMETERS and isinstance(value.state, tuple)
    return value.state[0] if is_old and value.state else value


def _value_of(value: Any) -> Any:
    value = pickled_numpy.value_of(value)
    return Unread(f"it comes from {value.name}, and is no plain tensor") if isinstance(value, Object) else value
