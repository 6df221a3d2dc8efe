"""A mapping of named tensors, from any container: a bundle, or parts that dotted prefixes tell apart."""

from collections.abc import Mapping
from typing import Any

from lstmext import limits
from lstmext.errors import ModelError, listed
from lstmext.formats import arm, bundle, pytorch, selection
from lstmext.formats.chain import spec_of
from lstmext.formats.tensors import Tensors
from lstmext.spec import Dense, Embedding, Recurrent, Spec, Stage

ROOT = "."  # the name of the part whose keys have no prefix

Part = dict[str, Any]  # tensors by their last dotted name; a lone tensor's is ""


def read(mapping: Mapping[str, Any], select: str | None) -> Spec:
    if not isinstance(mapping, Mapping):
        raise ModelError(f"weights must be a mapping of names to arrays, as from state_dict(), not {type(mapping)}")
    limits.check("the number of tensors", len(mapping), limits.MOST_ENTRIES)
    if bundle.ENTRY in mapping:
        if select is not None:
            raise ModelError("a bundle is already one chain of stages, so it takes no select")
        return bundle.from_arrays(mapping)

    parts = _group(mapping)
    if select is None and (len(parts) != 1 or not _is_lstm(*parts.values())):
        raise _unplaced(parts)
    stages: list[Stage] = []
    for name in list(parts) if select is None else selection.split(select):
        if (found := _find(name, parts)) is None:
            stages.append(selection.built_in(name, parts))
            continue
        tensors = Tensors(parts[found], "" if found == ROOT else found + "." * ("" not in parts[found]))
        stages += _read_part(tensors, first=not stages)
        tensors.check_all_used()
    return spec_of(stages, None)


def _is_lstm_name(name: str) -> bool:
    return name in arm.TENSORS or bool(pytorch.NAME.fullmatch(name))


def is_parameter(key: str) -> bool:
    name = key.rpartition(".")[2]
    return name.startswith(("weight", "bias")) or _is_lstm_name(name)


def _is_lstm(part: Part) -> bool:
    return any(map(_is_lstm_name, part))


def _group(mapping: Mapping[str, Any]) -> dict[str, Part]:
    parts: dict[str, Part] = {}
    for key, value in mapping.items():
        prefix, _, name = str(key).rpartition(".")
        if not (_is_lstm_name(name) or name in arm.SETTINGS or name in ("weight", "bias")):
            prefix, name = str(key), ""
        parts.setdefault(prefix or ROOT, {})[name] = value
    return parts


def _find(name: str, parts: dict[str, Part]) -> str | None:
    """The one part at or below a prefix. Choosing a prefix chooses everything below it."""
    below = [part for part in parts if part == name or part.startswith(name + ".")]
    if len(below) > 1:
        raise ModelError(
            f"select names {name!r}, which holds more than one layer, or tensors that are not understood: "
            f"{listed(below)}. Name one layer at a time"
        )
    return below[0] if below else None


def _read_part(tensors: Tensors, first: bool) -> list[Stage]:
    if any(map(pytorch.NAME.fullmatch, tensors.names)):
        return list(pytorch.read_layers(tensors))
    if arm.TENSORS.intersection(tensors.names):
        return [Recurrent((arm.read_cell(tensors),))]
    matrix = tensors.take("" if "" in tensors.names else "weight", ("rows", "columns"))
    bias = tensors.take_optional("bias", (len(matrix),))
    return [Embedding(matrix) if first and bias is None else Dense(matrix, bias)]


def _describe(part: Part) -> str:
    if not _is_lstm(part):
        return " x ".join(map(str, getattr(part.get("weight", next(iter(part.values()))), "shape", ()))) or "scalar"
    try:
        spec = Spec(tuple(_read_part(Tensors(part), first=False)))
    except ModelError:
        return "LSTM"
    return f"{'' if spec.forward else 'bidirectional '}LSTM {spec.input_size} -> {spec.output_size}"


def _unplaced(parts: dict[str, Part]) -> ModelError:
    kinds = {name: _describe(part) for name, part in parts.items()}
    if lstms := [name for name, part in parts.items() if _is_lstm(part)]:
        return selection.needed("named weights don't say how their parts connect", kinds, lstms[0])
    if not parts:
        return ModelError("there are no tensors")
    contents = listed((f"{name} ({kind})" for name, kind in kinds.items()), 30)
    return ModelError(f"no tensor has an LSTM's name, such as weight_ih_l0 or cell_bias; there are {contents}")
