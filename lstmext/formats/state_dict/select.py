"""The chain that a `select` names among the parts."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import product

from lstmext.errors import ModelError, listed
from lstmext.formats.common import selection
from lstmext.formats.common.chain import chain_of
from lstmext.formats.common.selection import Word
from lstmext.formats.state_dict import quantised, unmerged
from lstmext.formats.state_dict.parts import (
    SEQUENTIALS,
    WEIGHTLESS,
    PartTensors,
    describe,
    read_stages,
    setting,
    with_settings,
)
from lstmext.ir.fields import check_choice
from lstmext.ir.spec import Spec
from lstmext.ir.stages import Stage

READINGS = ("layers", "directions")  # A quantised module's two cells are either, as in select="lstm:layers".
_POOLINGS = {"last", "final", "mean", "max", "flatten"}
_MOST_UNSETTLED = 4  # Every reading is tried for up to so many such modules.


def resolve(words: Sequence[Word], parts: Mapping[str, PartTensors]) -> tuple[list[Word], Mapping[str, PartTensors]]:
    """Return the parts' own names, and the parts with the readings that the words or the chain's widths settle."""
    names, readings = list[Word](), {}
    for word in words:
        prefix, _, reading = word.rpartition(":")
        if reading in READINGS and quantised.UNSETTLED in parts.get((found := _find(prefix, parts))[0], ()):
            readings[found[0]] = reading
        else:
            found = _find(word, parts)
        names += [Word(name, word.settings) for name in found]
    parts = with_readings(parts, readings)
    if not (unsettled := [name for name in dict.fromkeys(names) if quantised.UNSETTLED in parts.get(name, ())]):
        return names, parts
    choices = product(READINGS, repeat=len(unsettled)) if len(unsettled) <= _MOST_UNSETTLED else ()
    tried = [with_readings(parts, dict(zip(unsettled, choice, strict=True))) for choice in choices]
    fitting = [one for one in tried if selection.works(partial(read_chain, names, one))]
    if len(fitting) > 1 or not tried:
        name = unsettled[-1]
        raise ModelError(
            f"a quantised state dict does not record whether the two cells of {name} are layers or directions, and "
            f"its widths fit both; in select, write {name}:layers or {name}:directions"
        )
    return names, (fitting or tried)[0]


def with_readings(parts: Mapping[str, PartTensors], readings: Mapping[str, str]) -> Mapping[str, PartTensors]:
    return {**parts, **{name: quantised.settled(parts[name], reading) for name, reading in readings.items()}}


def likely_readings(parts: Mapping[str, PartTensors]) -> dict[str, str]:
    """Two directions are likely where another layer takes twice a cell's width."""
    unsettled = [name for name, part in parts.items() if quantised.UNSETTLED in part]
    layers = {name: describe(part) for name, part in parts.items()} if unsettled else {}
    taken = {layer.inputs for layer in layers.values()}
    return {name: READINGS[2 * layers[name].outputs in taken] for name in unsettled}


def _find(name: str, parts: Mapping[str, PartTensors]) -> list[str]:
    """Return the parts at or below a prefix, or else the name itself. Only those of an nn.Sequential may be several."""
    below = [part for part in parts if part == name or part.startswith(name + ".")]
    if below and all(
        0 < part.count(".") - name.count(".") <= (setting(parts[part], SEQUENTIALS) or 0) for part in below
    ):
        return below
    if len(below) > 1:
        for part in (name if name in parts else below[0], *filter(unmerged.is_piece, below)):
            unmerged.check_whole(part, parts)
        raise ModelError(
            f"select names {name!r}, which holds more than one layer, or tensors that are not understood: "
            f"{listed(below)}. Name one layer at a time"
        )
    return below or [name]


def read_chain(names: Sequence[Word], parts: Mapping[str, PartTensors]) -> Spec:
    stages: list[Stage] = []
    layouts = set()
    for place, name in enumerate(names):
        if name not in parts:
            stages.append(selection.built_in(name, parts))
            continue
        try:
            unmerged.check_whole(name, parts)
            part, module = with_settings(name, parts[name]), setting(parts[name], WEIGHTLESS)
            if module and module.needs_vector and not _POOLINGS.intersection(names[:place]):
                raise ModelError(f"{name} works along axis 1, which is time or the batch until the steps are pooled")
            stages += read_stages(name, part, first=not stages)
            check_choice(f"{name}'s batch_first", layout := setting(part, "batch_first"), (True, False, None))
            layouts |= {None if layout is None else bool(layout)} - {None}
        except ModelError as error:
            layers = (describe(parts[other]) for other in dict.fromkeys(names) if other in parts)
            if len(kinds := [layer.kind for layer in layers if layer.unsupported]) > 1:
                raise ModelError(f"{error}. In all, these parts can't be run: {selection.counted(kinds)}") from None
            raise
    tensors = (tensor for name in names for tensor in parts.get(name, {}).values())
    spec = chain_of(stages, layouts.pop() if len(layouts) == 1 else None)
    return replace(spec, dequantised=any(isinstance(one, quantised.Dequantised) for one in tensors))
