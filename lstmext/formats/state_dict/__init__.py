"""A mapping of named tensors, from any container: a bundle, or parts that dotted prefixes tell apart."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from lstmext import limits
from lstmext.arrays import real_array
from lstmext.errors import ModelError
from lstmext.formats import bundle
from lstmext.formats.common import selection
from lstmext.formats.common.named_tensors import Setting
from lstmext.formats.state_dict import quantised, reparametrised, suggestion
from lstmext.formats.state_dict.connections import Wiring
from lstmext.formats.state_dict.parts import PartTensors, group, is_lstm
from lstmext.formats.state_dict.select import likely_readings, read_chain, resolve, with_readings
from lstmext.ir.checks import prepare
from lstmext.ir.spec import Spec

_FROM_TORCH = "If you have the model's class, lstmext.from_torch(net, example) finds that out and checks it"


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
    stated = tensors.get("batch_first")  # A whole module's own is a Setting, which stays with its cells.
    batch_first = None if isinstance(stated, Setting | None) else _layout(tensors.pop("batch_first"))
    keeps_order = keeps_order and list(tensors) != sorted(tensors)
    parts: Mapping[str, PartTensors] = group(reparametrised.merge(quantised.unpack(tensors)))
    if select is None and (len(parts) != 1 or not is_lstm(*parts.values())):
        raise _unplaced(parts, keeps_order)
    words = [selection.Word(name) for name in parts] if select is None else selection.split(select)
    names, parts = resolve(words, parts)
    spec = read_chain(names, parts)
    if select and 1 < len(parts.keys() & names) < len(parts):
        selection.check_skipped(select, Wiring(parts, keeps_order).skipped(names))
    return replace(spec, batch_first=batch_first) if spec.batch_first is None else spec


def _layout(value: Any) -> bool:
    flag = real_array("batch_first", value, ModelError)
    if flag.size != 1 or flag.item() not in (0, 1):
        raise ModelError(f"batch_first must be True or False, not {flag.tolist()!r:.40}")
    return bool(flag.item())


def _unplaced(parts: Mapping[str, PartTensors], keeps_order: bool) -> ModelError:
    if not parts:
        return ModelError("there are no tensors")
    readings = likely_readings(parts)
    wiring = Wiring(with_readings(parts, readings), keeps_order)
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
        return read_chain(*resolve(selection.split(select), parts))

    def spelt(chain: Sequence[str]) -> str:
        return ",".join(f"{name}:{readings[name]}" if name in readings else name for name in chain)

    chains = {spelt(chain): chain for chain in suggestion.chains(wiring)}
    if (working := selection.first_working(read_selected, chains)) is None:
        try:
            prepare(read_selected(spelt([lstm])))
        except ModelError as error:
            return ModelError(f"{error}{unsupported}. The file holds {selection.contents(contents)}")
    chain = chains[working] if working else [lstm]
    words = suggestion.outline(chain, wiring)
    notes = suggestion.notes(words, "flatten" in chain, wiring)
    reason = f"named weights don't say how their parts connect{unsupported}"
    return selection.SelectNeeded(reason, contents, spelt(words), _FROM_TORCH, notes)
