"""A mapping of named tensors, from any container: a bundle, or parts that dotted prefixes tell apart."""

import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from lstmext import limits
from lstmext.errors import ModelError, warn
from lstmext.formats import bundle, pytorch, selection
from lstmext.formats.named import guessing, merging, quantised, selecting
from lstmext.formats.named.parts import Part, group, is_lstm
from lstmext.formats.named.wiring import Wiring
from lstmext.ir.checks import prepare
from lstmext.ir.spec import Spec


class Guessed(selection.SelectNeeded):
    """Its suggestion runs, but may not be the model."""

    doubts: Sequence[str]


def read(mapping: Mapping[str, Any], select: str | None, keeps_order: bool = True) -> Spec:
    """`keeps_order` says whether the container has the keys in the order in which they were given."""
    if not isinstance(mapping, Mapping):
        raise ModelError(f"weights must be a mapping of names to arrays, as from state_dict(), not {type(mapping)}")
    limits.check("the number of tensors", len(mapping), limits.MOST_ENTRIES)
    if bundle.ENTRY in mapping:
        if select is not None:
            raise ModelError("a bundle is already one model, so it takes no select")
        return bundle.from_arrays(mapping)

    tensors = {str(key): value for key, value in mapping.items()}
    keeps_order = keeps_order and list(tensors) != sorted(tensors)
    parts: Mapping[str, Part] = group(merging.merge(quantised.unpack(tensors)))
    if select is None and (len(parts) != 1 or not is_lstm(*parts.values())):
        raise _unplaced(parts, keeps_order)
    names, parts = selecting.resolve(list(parts) if select is None else selection.split(select), parts)
    spec = selecting.read_chain(names, parts)
    if 1 < len(parts.keys() & names) < len(parts):
        selection.warn_of_skipped(Wiring(parts, keeps_order).skipped(names))
    if assumed := dict.fromkeys(filter(None, (pytorch.assumption(parts[name]) for name in names if name in parts))):
        warn(f"named weights record no settings, so PyTorch's defaults are assumed: {'; '.join(assumed)}")
    return spec


def _unplaced(parts: Mapping[str, Part], keeps_order: bool) -> ModelError:
    if not parts:
        return ModelError("there are no tensors")
    readings = selecting.likely_readings(parts)
    wiring = Wiring(selecting.with_readings(parts, readings), keeps_order)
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
        return selecting.read_chain(*selecting.resolve(selection.split(select), parts))

    def spelt(chain: Sequence[str]) -> str:
        return ",".join(f"{name}:{readings[name]}" if name in readings else name for name in chain)

    chains = {spelt(chain): chain for chain in guessing.chains(wiring)}
    if (suggestion := selection.first_working(read_selected, chains)) is None:
        try:
            prepare(read_selected(suggestion := spelt([lstm])))
        except ModelError as error:
            return ModelError(f"{error}{unsupported}. The file holds {selection.contents(contents)}")
    reason = f"named weights don't say how their parts connect{unsupported}"
    return _guessed(reason, contents, suggestion, guessing.doubts(chains.get(suggestion, [lstm]), wiring))


def _guessed(reason: str, contents: Mapping[str, str], suggestion: str, doubts: Sequence[str]) -> Guessed:
    error = Guessed(
        f"{reason}. The file holds {selection.contents(contents)}. The chain below runs, but is a guess: "
        f"{'; '.join(doubts)}. Name the parts in order, as in select={suggestion!r} or "
        f"--select {shlex.quote(suggestion)}"
    )
    error.reason, error.parts, error.suggestion, error.doubts = reason, contents, suggestion, doubts
    return error
