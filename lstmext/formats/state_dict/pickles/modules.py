"""The state dict of a whole module, pickled or in TorchScript, from its stand-in."""

import re
from collections.abc import Mapping
from itertools import takewhile
from typing import Any

import torch

from lstmext import limits
from lstmext.formats.common.named_tensors import Setting, Unread
from lstmext.formats.common.selection import Word
from lstmext.formats.state_dict import parts, quantised
from lstmext.formats.state_dict.pickles.stand_ins import Object

_SEQUENTIAL = "torch.nn.modules.container.Sequential"
# These have the keys of a layer that can be run, and another meaning.
_LOOK_ALIKES = ("EmbeddingBag", "GroupNorm", "InstanceNorm1d", "InstanceNorm2d", "InstanceNorm3d")
_WITHOUT_EFFECT = re.compile(r"Dropout|Identity|Loss|Stub|Sequential|Module(List|Dict)|Parameter(List|Dict)|Packed")
_ACTIVATIONS = {
    **{name: name.lower() for name in ("ELU", "GELU", "ReLU", "ReLU6", "SELU", "SiLU", "Sigmoid", "Softsign", "Tanh")},
    **{"LeakyReLU": "leaky_relu", "LogSoftmax": "log_softmax", "Softmax": "softmax", "Softplus": "softplus"},
}
_OPTIONS = {"elu": "alpha", "gelu": "approximate", "leaky_relu": "negative_slope"}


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
        if not any(map(is_module, members.values())):
            members |= _place_and_function(module, owners, has_weights=bool(members))
        limits.check("the number of modules and tensors", count := count + len(members), 4 * limits.MOST_ENTRIES)
        tensors |= {prefix + name: value for name, value in members.items() if not is_module(value)}
        owners = (*owners, module)
        children = [(name, value) for name, value in members.items() if is_module(value) and value not in owners]
        pending += [(f"{prefix}{name}.", child, owners) for name, child in reversed(children)]
    return tensors


def _members(module: Object) -> dict[str, Any]:
    """Return a module's tensors, the settings that they need, and its submodules."""
    attributes = {str(name): value for name, value in module.attributes.items()}
    if "_parameters" in attributes:
        groups = (attributes.get(name) for name in ("_parameters", "_buffers", "_modules"))
        members = {str(name): value for group in groups if isinstance(group, Mapping) for name, value in group.items()}
    else:  # TorchScript keeps them among other attributes, such as the weight that a hook last computed.
        computed = {name.rpartition("_")[0] for name in attributes if name.endswith(("_v", "_orig"))}
        members = {
            name: value
            for name, value in attributes.items()
            if (isinstance(value, torch.Tensor) and name not in computed) or is_module(value)
        }
    members |= {name: value for name, value in attributes.items() if name in quantised.PACKED}
    kind = module.name.rpartition(".")[2]
    if kind in _LOOK_ALIKES:
        return dict.fromkeys(members, Unread(f"it belongs to a {kind}, which is not supported"))
    if "BatchNorm" in kind and _is_builtin(module) and members.get("running_mean") is None:
        return {"weight": Unread(f"its {kind} keeps no statistics, and so works across the rows of a batch")}
    members = {name: value for name, value in members.items() if value is not None}
    return members and members | {name: Setting(value) for name, value in _settings(module, members).items()}


def _is_builtin(module: Object) -> bool:
    return _plain_name(module).startswith(("torch.nn.", "torch.ao.nn."))


def _settings(module: Object, members: Mapping[str, Any]) -> dict[str, Any]:
    """A subclass of one of PyTorch's layers has the same attributes, so most go by those and not by its name."""
    attributes = module.attributes
    is_recurrent = "_all_weight_values" in members or any(map(parts.is_lstm_name, members))
    names = ["batch_first"] * is_recurrent + ["bidirectional"] * ("_all_weight_values" in members)
    names += ["eps", "max_norm", "norm_type"] * ("weight" in members or "running_mean" in members)
    settings = {name: attributes[name] for name in names if attributes.get(name) is not None}
    function = str(attributes.get("nonlinearity") or attributes.get("mode")).removeprefix("RNN_").lower()
    if is_recurrent and function in ("tanh", "relu"):
        settings["nonlinearity"] = function
    if "in_features" in attributes and list(members) == ["weight"]:
        settings[parts.IS_DENSE] = True
    return settings


def _place_and_function(module: Object, owners: tuple[Object, ...], has_weights: bool) -> dict[str, Setting]:
    """Return what a state dict would not show of a module that has no others inside it."""
    depth = len(list(takewhile(lambda owner: _plain_name(owner) == _SEQUENTIAL, reversed(owners))))
    place, kind = {parts.SEQUENTIALS: Setting(depth)} if depth else {}, module.name.rpartition(".")[2]
    if has_weights:
        return place
    if _WITHOUT_EFFECT.search(kind) or not (depth or _is_builtin(module)):
        return {}
    weightless = parts.Weightless(kind, _word_for(kind, module), module.attributes.get("dim") == 1)
    return place | {parts.WEIGHTLESS: Setting(weightless)}


def _plain_name(module: Object) -> str:
    """TorchScript adds a prefix, and numbers the classes that it has seen before."""
    return re.sub(r"^__torch__\.|___torch_mangle_\d+\.", "", module.name)


def _word_for(kind: str, module: Object) -> Word | None:
    """TorchScript keeps an activation's options in its code, so one that has any is not known there."""
    name, attributes = _ACTIVATIONS.get(kind) if _is_builtin(module) else None, module.attributes
    if name in _OPTIONS:
        option = _OPTIONS[name]
        if option not in attributes:
            return None
        return Word(name, {option: None if attributes[option] == "none" else attributes[option]})
    if name == "softplus" and attributes.get("beta") != 1:
        return None
    if name in ("softmax", "log_softmax") and attributes.get("dim") not in (-1, 1, 2):
        return None
    return None if name is None else Word(name)
