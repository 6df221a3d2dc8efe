"""What the order and the widths of named weights tell of how their layers connect."""

import re
from collections.abc import Mapping, Sequence
from itertools import pairwise

from lstmext.formats.common.named_tensors import Setting, holds_floats, shape_of
from lstmext.formats.common.selection import BUILT_IN, Word, built_in
from lstmext.formats.state_dict.parts import (
    NORMS,
    SEQUENTIALS,
    WEIGHTLESS,
    PartKind,
    PartTensors,
    describe,
    is_lstm,
    setting,
)
from lstmext.ir.stages import IDENTITY

_NUMBERED = re.compile(r"((?:.*?\.)??)\d+(?:\.|$)")  # An nn.Sequential names its layers so.


def _by_number(name: str) -> list[str]:
    return [piece.zfill(20) if piece.isdecimal() else piece for piece in re.split(r"(\d+)", name)]


def numbered_before(first: str, second: str) -> bool:
    """Return whether their numbers in one nn.Sequential put them in this order."""
    one, other = _NUMBERED.match(first), _NUMBERED.match(second)
    return bool(one and other and one[1] == other[1] and _by_number(one[0]) < _by_number(other[0]))


class Wiring:
    """A state dict lists its modules as they were made, which is usually as they run, unless its keys were sorted."""

    def __init__(self, parts: Mapping[str, PartTensors], keeps_order: bool) -> None:
        self._parts = parts
        self.layers = {name: describe(part) for name, part in parts.items()}
        # An LSTM's own tensors are never in alphabetical order until something sorts them.
        cells = [
            [key for key in part if not isinstance(part[key], Setting)] for part in parts.values() if is_lstm(part)
        ]
        self.ordered = keeps_order and any(keys != sorted(keys) for keys in cells)
        names = [name for name, layer in self.layers.items() if layer.kind != "tensor" or _is_learned(name, parts)]
        self.names = names if self.ordered else sorted(names, key=_by_number)
        # A tensor of the module itself that is as wide as a cell's output may be a learned state, or attention's.
        widths = {layer.outputs // n for layer in self.layers.values() if layer.kind == "recurrent" for n in (1, 2)}
        lone = (name for name, part in parts.items() if "" in part and "." not in name and holds_floats(part[""]))
        self.loose = [name for name in lone if name not in names and widths.intersection(shape_of(parts[name][""]))]
        self._places = {name: place for place, name in enumerate(self.names)}

    def precedes(self, first: str, second: str) -> bool:
        """Return whether the file shows that one comes before the other."""
        return self._places[first] < self._places[second] if self.ordered else numbered_before(first, second)

    def between(self, first: str, second: str) -> list[str]:
        """Return the layers that the file shows to lie between two."""
        return self.names[self._places[first] + 1 : self._places[second]] if self.precedes(first, second) else []

    def is_known(self, name: str) -> bool:
        """Return whether select can name this module, which has no weights."""
        return setting(self._parts[name], WEIGHTLESS).word is not None

    def is_table(self, name: str, chain: Sequence[str]) -> bool:
        return name == chain[0] and self.layers[name].kind == "matrix" and not self.layers[name].biased

    def sequential(self, name: str) -> list[str]:
        """Return all the layers of the nn.Sequential that a whole module shows this one to be in."""
        depth = setting(self._parts[name], SEQUENTIALS)
        prefix = "".join(f"{piece}." for piece in name.split(".")[:-depth]) if depth else None
        return [name] if prefix is None else [other for other in self.names if other.startswith(prefix)]

    def in_the_way(self, first: str, second: str) -> list[str]:
        """Return the layers that an nn.Sequential is sure to run after one of these and before the other."""
        before, after = self.sequential(first), self.sequential(second)
        if second in before:
            return self.between(first, second)
        return before[before.index(first) + 1 :] + after[: after.index(second)]

    def skipped(self, chain: Sequence[Word]) -> dict[str, str]:
        """Return the layers that may lie between those of a chain, with their descriptions."""
        skipped: list[str] = []
        for (start, first), (end, second) in pairwise(pair for pair in enumerate(chain) if pair[1] in self._places):
            words, certain = list(chain[start + 1 : end]), self.in_the_way(first, second)
            for name in (name for name in certain if name not in chain):
                if stand_in := next((word for word in words if self._stands_for(word, name)), None):
                    words.remove(stand_in)
                else:
                    skipped.append(name)
            likely = (name for name in self._likely_between(first, second, end == start + 1) if name not in certain)
            skipped += [name for name in likely if not any(self._stands_for(word, name) for word in chain)]
        return {name: self.layers[name].description for name in (*skipped, *self.loose) if name not in chain}

    def _likely_between(self, first: str, second: str, are_adjacent: bool) -> list[str]:
        names = [name for name in self.between(first, second) if not self._only_embeds(name, self.layers[first])]
        if not self.ordered and not self.precedes(first, second):
            names = self._norms(self.layers[second].inputs)  # A norm is likely to lie where it fits.
        are_dense = self.layers[first].biased and self.layers[second].kind == "matrix"
        # A module's own activation is likely to lie there too.
        if are_dense and are_adjacent and second not in self.sequential(first):
            names += [
                name
                for name in self.names
                if self.layers[name].kind == "weightless" and self.sequential(name) == [name]
            ]
        return names

    def _stands_for(self, word: Word, name: str) -> bool:
        """Return whether a word of select takes the place of a module without weights."""
        if word in self._parts or word not in BUILT_IN or not (module := setting(self._parts[name], WEIGHTLESS)):
            return False
        if module.word is None:
            return BUILT_IN[word] != IDENTITY
        return bool(built_in(word, ()) == built_in(module.word, ()))

    def _only_embeds(self, name: str, earlier: PartKind) -> bool:
        """Return whether it fits as an LSTM's embedding and not after it, and so was merely made late."""
        table = self.layers[name]
        fits = earlier.kind == "recurrent" and earlier.inputs == table.inputs != earlier.outputs
        return fits and table.kind == "matrix" and not table.biased

    def _norms(self, width: int) -> list[str]:
        return [
            name
            for name, layer in self.layers.items()
            if layer.kind in (*NORMS, "vector of weights") and layer.inputs == width
        ]


def _is_learned(name: str, parts: Mapping[str, PartTensors]) -> bool:
    """Return whether a tensor of no known kind belongs to a module, as a hand-written norm's gamma does."""
    return "." in name and all(holds_floats(value) for value in parts[name].values() if not isinstance(value, Setting))
