"""The state dict of a whole module, pickled or in TorchScript, from its stand-in."""

from collections.abc import Mapping
from typing import Any

import torch

from lstmext import limits
from lstmext.formats.named import quantised
from lstmext.formats.tensors import Setting, Unread
from lstmext.formats.torch.stand_ins import Object

_NORMS = "torch.nn.modules.normalization.LayerNorm", "torch.nn.modules.batchnorm."
_LOOK_ALIKES = "GroupNorm", "InstanceNorm1d", "InstanceNorm2d"  # with the keys of one of those, and another meaning


def is_module(value: object) -> bool:
    if not isinstance(value, Object):
        return False
    return "_parameters" in value.attributes or (value.name.startswith("__torch__.") and bool(value.attributes))


def state_dict(root: Object) -> dict[str, Any]:
    """A module that is used twice appears under both names, as in PyTorch."""
    tensors: dict[str, Any] = {}
    pending: list[tuple[str, Object, tuple[Object, ...]]] = [("", root, ())]
    count = 0
    while pending:
        prefix, module, owners = pending.pop()
        members = _members(module)
        limits.check("the number of modules and tensors", count := count + len(members), 4 * limits.MOST_ENTRIES)
        tensors |= {prefix + name: value for name, value in members.items() if not is_module(value)}
        owners = (*owners, module)
        children = [(name, value) for name, value in members.items() if is_module(value) and value not in owners]
        pending += [(f"{prefix}{name}.", child, owners) for name, child in reversed(children)]
    return tensors


def _members(module: Object) -> dict[str, Any]:
    """Its tensors, the settings that they need, and its submodules."""
    attributes = {str(name): value for name, value in module.attributes.items()}
    if "_parameters" in attributes:
        groups = (attributes.get(name) for name in ("_parameters", "_buffers", "_modules"))
        members = {str(name): value for group in groups if isinstance(group, Mapping) for name, value in group.items()}
    else:  # TorchScript keeps them among other attributes, such as the weight that a hook last computed
        computed = {name.rpartition("_")[0] for name in attributes if name.endswith(("_v", "_orig"))}
        members = {
            name: value
            for name, value in attributes.items()
            if (isinstance(value, torch.Tensor) and name not in computed) or is_module(value)
        }
    members |= {name: value for name, value in attributes.items() if name in quantised.PACKED}
    if (kind := module.name.rpartition(".")[2]) in _LOOK_ALIKES:
        return dict.fromkeys(members, Unread(f"it belongs to a {kind}, which is not supported"))
    return {name: value for name, value in members.items() if value is not None} | _settings(module, members)


def _settings(module: Object, members: Mapping[str, Any]) -> dict[str, Setting]:
    attributes, settings = module.attributes, {}
    if module.name.startswith(_NORMS) and "eps" in attributes and any(one is not None for one in members.values()):
        settings["eps"] = Setting(attributes["eps"])
    if "_all_weight_values" in members and "bidirectional" in attributes:
        settings["bidirectional"] = Setting(attributes["bidirectional"])
    function = str(attributes.get("nonlinearity") or attributes.get("mode")).removeprefix("RNN_").lower()
    if function in ("tanh", "relu") and "hidden_size" in attributes and ".nn." in module.name:
        settings["nonlinearity"] = Setting(function)
    return settings
