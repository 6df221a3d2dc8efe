"""The packed parameters of PyTorch's quantised layers, as plain weights under the names of the float layers."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lstmext import limits
from lstmext.arrays import Array
from lstmext.formats.common.named_tensors import Setting, Unread

PACKED = ("param", "_packed_params", "_packed_weight", "_packed_weight_ih", "_packed_weight_hh")
UNSETTLED = "layers_or_directions"  # This marks a recurrent module whose two cells may be either.

_KEY = re.compile(
    r"(?P<owner>(?:.*?\.)??)(?:_all_weight_values\.(?P<cell>\d+)\.param|_packed_weight(?P<side>_ih|_hh)"
    r"|_packed_params(?:\._packed_params|\.(?P<table>_packed_weight)|\.(?P<old>weight|bias|dtype))?)"
)
_DAMAGE = (TypeError, ValueError, LookupError, AttributeError, RuntimeError)
_UNREAD = Unread("its packed parameters are damaged, or in a form that is not supported")


class Dequantised(np.ndarray[Any, Any]):
    """An array that remembers where it came from."""


def is_packed(key: str) -> bool:
    return bool(_KEY.fullmatch(key))


def unpack(mapping: Mapping[str, Any]) -> dict[str, Any]:
    matches = {key: match for key in mapping if (match := _KEY.fullmatch(key))}
    cells: dict[str, dict[int, Any]] = {}
    for key, match in matches.items():
        if match["cell"]:
            cells.setdefault(match["owner"], {})[int(match["cell"])] = mapping[key]
    # A packed layer's own scale rounds its output, which is not done here.
    spent = {match["owner"] + name for match in matches.values() for name in ("scale", "zero_point", "bidirectional")}

    unpacked: dict[str, Any] = {}
    for key, value in mapping.items():
        if key not in matches:
            if key not in spent:
                unpacked.setdefault(key, _or_unread(value) if getattr(value, "is_quantized", False) else value)
        elif not (match := matches[key])["cell"]:
            unpacked |= {match["owner"] + name: one for name, one in _layer(match, value).items()}
        elif (owner := match["owner"]) in cells:
            module = _recurrent(cells.pop(owner), mapping.get(owner + "bidirectional"))
            unpacked |= {owner + name: one for name, one in module.items()}
    return unpacked


def _layer(key: re.Match[str], packed: Any) -> dict[str, Any]:
    if key["old"]:
        return {} if key["old"] == "dtype" else {key["old"]: _or_unread(packed)}
    try:
        if key["table"]:
            return {"weight": _floats(packed if hasattr(packed, "dequantize") else _state(packed)[1][0])}
        return _linear(packed, key["side"] or "")
    except _DAMAGE:
        return {"weight" + (key["side"] or ""): _UNREAD}


def _state(packed: Any) -> Any:
    return packed if isinstance(packed, tuple) else packed.__getstate__()[0]


def _linear(packed: Any, suffix: str) -> dict[str, Any]:
    weights, bias = _state(packed)[:2]
    return {f"weight{suffix}": _floats(weights)} | ({} if bias is None else {f"bias{suffix}": bias})


def _or_unread(tensor: Any) -> Any:
    try:
        return _floats(tensor)
    except _DAMAGE:
        return _UNREAD


def _floats(tensor: Any) -> Array:
    limits.check("a tensor's size in float32 bytes", 4 * tensor.numel(), limits.MOST_BYTES)
    if not (tensor.is_quantized or tensor.is_floating_point()):
        raise TypeError("integers without their scales")
    return np.asarray(tensor.detach().dequantize()).view(Dequantised)


def _recurrent(packed: Mapping[int, Any], bidirectional: Setting | None) -> dict[str, Any]:
    """The cells are only numbered, so unless the module is there to say, their widths tell layers from directions."""
    cells = []
    try:
        for number in range(len(packed)):
            _kind, _, _, _, (inputs, recurrent) = _state(packed[number])
            cells.append(_linear(inputs, "_ih") | _linear(recurrent, "_hh"))
        widths, hidden = [cell["weight_ih"].shape[1] for cell in cells], cells[0]["weight_hh"].shape[1]
    except _DAMAGE:
        return {"weight_hh_l0": _UNREAD}
    if isinstance(bidirectional, Setting):
        return _numbered(cells, bool(bidirectional.value))
    unsettled = {UNSETTLED: Setting(True)} if widths == [hidden, hidden] else {}
    return _numbered(cells, any(width != hidden for width in widths[1:])) | unsettled


def _numbered(cells: Sequence[Mapping[str, Any]], bidirectional: bool) -> dict[str, Any]:
    places = (divmod(number, 1 + bidirectional) for number in range(len(cells)))
    return {
        f"{name}_l{layer}{'_reverse' * backward}": value
        for (layer, backward), cell in zip(places, cells, strict=True)
        for name, value in cell.items()
    }


def settled(part: Mapping[str, Any], reading: str) -> dict[str, Any]:
    """Read a part that is UNSETTLED as two "layers" or as two "directions"."""
    second = "_l0_reverse" if reading == "directions" else "_l1"
    return {name.replace("_l1", second): value for name, value in part.items() if name != UNSETTLED}
