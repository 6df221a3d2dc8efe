"""A mapping of named tensors, from any container: a bundle, or parts that dotted prefixes tell apart."""

from collections.abc import Mapping, Sequence
from typing import Any

from lstmext import limits
from lstmext.errors import ModelError, listed, warn
from lstmext.formats import bundle, pieces, pytorch, selection
from lstmext.formats.chain import chain_of
from lstmext.formats.parts import Part, describe, group, is_lstm, read_stages
from lstmext.formats.wiring import Wiring
from lstmext.ir.checks import prepare
from lstmext.ir.spec import Spec
from lstmext.ir.stages import Stage


def read(mapping: Mapping[str, Any], select: str | None, keeps_order: bool = True) -> Spec:
    """`keeps_order` says whether the container has the keys in the order in which they were given."""
    if not isinstance(mapping, Mapping):
        raise ModelError(f"weights must be a mapping of names to arrays, as from state_dict(), not {type(mapping)}")
    limits.check("the number of tensors", len(mapping), limits.MOST_ENTRIES)
    if bundle.ENTRY in mapping:
        if select is not None:
            raise ModelError("a bundle is already one model, so it takes no select")
        return bundle.from_arrays(mapping)

    parts = group(mapping)
    if select is None and (len(parts) != 1 or not is_lstm(*parts.values())):
        raise _unplaced(parts, Wiring(parts, keeps_order))
    names = list(parts) if select is None else [_find(name, parts) for name in selection.split(select)]
    spec = _read_chain(names, parts)
    if 1 < len(parts.keys() & names) < len(parts):
        selection.warn_of_skipped(Wiring(parts, keeps_order).skipped(names))
    if assumed := dict.fromkeys(filter(None, (pytorch.assumption(node.stage) for node in spec.nodes))):
        warn(f"named weights record no settings, so PyTorch's defaults are assumed: {'; '.join(assumed)}")
    return spec


def _find(name: str, parts: Mapping[str, Part]) -> str:
    """The one part at or below a prefix, or else the name itself. Choosing a prefix chooses everything below it."""
    below = [part for part in parts if part == name or part.startswith(name + ".")]
    if len(below) > 1:
        pieces.check_whole(name if name in parts else below[0], parts)
        raise ModelError(
            f"select names {name!r}, which holds more than one layer, or tensors that are not understood: "
            f"{listed(below)}. Name one layer at a time"
        )
    return below[0] if below else name


def _read_chain(names: Sequence[str], parts: Mapping[str, Part]) -> Spec:
    stages: list[Stage] = []
    for name in names:
        if name not in parts:
            stages.append(selection.built_in(name, parts))
            continue
        try:
            pieces.check_whole(name, parts)
            stages += read_stages(name, parts[name], first=not stages)
        except ModelError as error:
            layers = (describe(parts[other]) for other in dict.fromkeys(names) if other in parts)
            if len(kinds := [layer.kind for layer in layers if layer.unsupported]) > 1:
                raise ModelError(f"{error}. In all, these parts can't be run: {selection.counted(kinds)}") from None
            raise
    return chain_of(stages)


def _unplaced(parts: Mapping[str, Part], wiring: Wiring) -> ModelError:
    if not parts:
        return ModelError("there are no tensors")
    contents = {name: layer.description for name, layer in wiring.layers.items()}
    kinds = [layer.kind for layer in wiring.layers.values() if layer.unsupported]
    unsupported = f", and these parts can't be run: {selection.counted(kinds)}" if kinds else ""
    lstm = next((name for name, part in parts.items() if is_lstm(part)), None)
    if lstm is None:
        return ModelError(
            f"no tensor has an LSTM's name, such as weight_ih_l0 or cell_bias{unsupported}; "
            f"there are {selection.contents(contents)}"
        )

    def read_selected(select: str) -> Spec:
        return _read_chain([_find(name, parts) for name in selection.split(select)], parts)

    if (suggestion := selection.first_working(read_selected, wiring.selects())) is None:
        try:
            prepare(read_selected(suggestion := lstm))
        except ModelError as error:
            return ModelError(f"{error}{unsupported}. The file holds {selection.contents(contents)}")
    return selection.needed(f"named weights don't say how their parts connect{unsupported}", contents, suggestion)
