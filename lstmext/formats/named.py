"""A mapping of named tensors, from any container: a bundle, or parts that dotted prefixes tell apart."""

from collections.abc import Mapping
from typing import Any

from lstmext.errors import ModelError, listed
from lstmext.formats import bundle, pytorch, selection
from lstmext.formats.tensors import Tensors
from lstmext.spec import Dense, Embedding, Spec, Stage

ROOT = "."  # the name of the part whose keys have no prefix

Part = dict[str, Any]  # tensors by their last dotted name; a lone tensor's is ""


def read(mapping: Mapping[str, Any], select: str | None) -> Spec:
    if not isinstance(mapping, Mapping):
        raise ModelError(f"weights must be a mapping of names to arrays, as from state_dict(), not {type(mapping)}")
    if bundle.ENTRY in mapping:
        if select is not None:
            raise ModelError("a bundle is already one chain of stages, so it takes no select")
        return bundle.from_arrays(mapping)

    parts = _group(mapping)
    if select is None and (len(parts) != 1 or not _is_lstm(*parts.values())):
        raise ModelError(_explain(parts))
    stages: list[Stage] = []
    any_float64 = False
    for name in list(parts) if select is None else selection.split(select):
        if (found := _find(name, parts)) is None:
            stages.append(selection.built_in(name, parts))
            continue
        tensors = Tensors(parts[found], "" if found == ROOT else found + "." * ("" not in parts[found]))
        stages += _read_part(tensors, first=not stages)
        tensors.check_all_used()
        any_float64 |= tensors.any_float64
    return Spec(tuple(stages), "float64" if any_float64 else "float32")


def _is_lstm_name(name: str) -> bool:
    return bool(pytorch.NAME.fullmatch(name))


def _is_lstm(part: Part) -> bool:
    return any(map(_is_lstm_name, part))


def _group(mapping: Mapping[str, Any]) -> dict[str, Part]:
    parts: dict[str, Part] = {}
    for key, value in mapping.items():
        prefix, _, name = str(key).rpartition(".")
        if not (_is_lstm_name(name) or name in ("weight", "bias")):
            prefix, name = str(key), ""
        parts.setdefault(prefix or ROOT, {})[name] = value
    return parts


def _find(name: str, parts: dict[str, Part]) -> str | None:
    """The one part at or below a prefix. Choosing a prefix chooses everything below it."""
    below = [part for part in parts if part == name or part.startswith(name + ".")]
    if len(below) > 1:
        raise ModelError(
            f"select names {name!r}, which holds more than one layer, or tensors that are not understood: "
            f"{listed(_describe(part, parts[part]) for part in below)}. Name one layer at a time"
        )
    return below[0] if below else None


def _read_part(tensors: Tensors, first: bool) -> list[Stage]:
    if any(map(pytorch.NAME.fullmatch, tensors.names)):
        return list(pytorch.read_layers(tensors))
    matrix = tensors.take("" if "" in tensors.names else "weight", ("rows", "columns"))
    bias = tensors.take_optional("bias", (len(matrix),))
    return [Embedding(matrix) if first and bias is None else Dense(matrix, bias)]


def _shape(part: Part) -> tuple[int, ...]:
    return tuple(getattr(part.get("weight", next(iter(part.values()))), "shape", ()))


def _describe(name: str, part: Part) -> str:
    return f"{name} {'(LSTM)' if _is_lstm(part) else _shape(part)}"


def _explain(parts: dict[str, Part]) -> str:
    if not parts:
        return "there are no tensors"
    contents = listed((_describe(name, part) for name, part in parts.items()), 40)
    lstms = [name for name, part in parts.items() if _is_lstm(part)]
    if not lstms:
        return f"no tensor has an LSTM's name, such as weight_ih_l0; there are {contents}"
    return (
        f"the weights hold {contents}, but not how these connect. Name the parts to run, in order, as in "
        f"select={lstms[0]!r} (--select {lstms[0]})"
    )
