"""Weights that are stored in pieces which are not merged: with a scale, a LoRA pair or a parametrisation.

One piece looks like a whole weight and gives wrong numbers, so a part that has others beside it is refused.
"""

import re
from collections.abc import Mapping

from lstmext.errors import ModelError, listed
from lstmext.formats.state_dict.parts import ROOT, PartTensors, is_lstm_name, prefix_of

_LORA = re.compile(r"(?:^|[._])lora_(?:embedding_)?(?:a|b|up|down)(?![a-z])", re.IGNORECASE)
_ENDING = re.compile(r"(.+?)[._](?:scales?|scale_inv|zero_points?|absmax|SCB|mask|orig|[guv])")
_WRAPPED = re.compile(r"(?:^|\.)(?:base_layer|original_layer|linear)$")  # Adapters keep the layer that they wrap here.


def is_piece(key: str) -> bool:
    """Return whether a tensor, or a part, is by its name only a piece of a weight."""
    whole = match[1].rpartition(".")[2] if (match := _ENDING.fullmatch(key)) else ""
    of_a_weight = whole.endswith(("weight", "bias")) or is_lstm_name(whole)
    return of_a_weight or is_adapter(key) or "parametrizations" in key.split(".")


def is_adapter(key: str) -> bool:
    return bool(_LORA.search(key))


def check_whole(name: str, parts: Mapping[str, PartTensors]) -> None:
    if is_piece(name):
        problem = f"{name} is only a piece of a weight"
    elif others := _beside(name, parts):
        problem = f"{'the part ' * (name == ROOT)}{name} is not whole without {listed(others, 6)}"
    else:
        return
    raise ModelError(
        f"{problem}. Scales, LoRA pairs, biases under other names and parametrisations other than a plain "
        "weight_norm or pruning are not applied; save each layer as plain weights and biases"
    )


def _beside(name: str, parts: Mapping[str, PartTensors]) -> list[str]:
    """Return the other parts that belong to this one's weights."""
    part = parts[name]
    keys = {prefix_of(name, part) + short for short in part}
    stems = tuple(key + joint for key in keys for joint in "._" if "" not in part)
    own = "" if name == ROOT else name
    names = keys | {own, _WRAPPED.sub("", own)}

    def belongs(other: str) -> bool:
        if adapter := _LORA.search(other):
            owner = other[: adapter.start()]
            if owner in names:
                return True
            # An adapter that was saved apart has another prefix, and no layer of its own there.
            apart = owner not in parts and f"{owner}.base_layer" not in parts
            return apart and bool(owner) and owner.rpartition(".")[2] == own.rpartition(".")[2]
        if (ending := _ENDING.fullmatch(other)) and ending[1] in keys and "" in parts[other]:
            return is_piece(other) or not other.endswith(("_g", "_u", "_v"))
        return other.startswith((*stems, prefix_of(name, part) + "parametrizations."))

    found = [other for other in parts if other != name and belongs(other)]
    if "" in part:  # It is a lone matrix, such as fc.kernel or fc_weight.
        parent = name.rpartition(".")[0] or ROOT
        found += [prefix_of(parent, parts[parent]) + "bias"] if list(parts.get(parent, ())) == ["bias"] else []
        biases = (re.sub(r"(?:weights?|kernel)(?=[^.]*$)", "bias", name), f"{name}_bias")
        found += [bias for bias in biases if bias != name and "" in parts.get(bias, ())]
    return found
