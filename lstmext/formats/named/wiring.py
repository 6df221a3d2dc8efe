"""What the order and the widths of named weights tell of how their layers connect."""

import re
from collections.abc import Mapping, Sequence
from itertools import pairwise

from lstmext.formats.named.parts import NORMS, Layer, Part, describe, is_lstm
from lstmext.formats.tensors import holds_floats

_NUMBERED = re.compile(r"((?:.*?\.)??)\d+(?:\.|$)")  # as nn.Sequential names its layers


def _by_number(name: str) -> list[str]:
    return [piece.zfill(20) if piece.isdecimal() else piece for piece in re.split(r"(\d+)", name)]


class Wiring:
    """A state dict lists its modules as they were made, which is usually as they run, unless its keys were sorted."""

    def __init__(self, parts: Mapping[str, Part], keeps_order: bool) -> None:
        self.layers = {name: describe(part) for name, part in parts.items()}
        # An LSTM's own tensors are never in alphabetical order until something sorts them.
        self.ordered = keeps_order and any(list(part) != sorted(part) for part in parts.values() if is_lstm(part))
        names = [name for name, layer in self.layers.items() if layer.kind != "tensor" or _is_learned(name, parts)]
        self.names = names if self.ordered else sorted(names, key=_by_number)
        self._places = {name: place for place, name in enumerate(self.names)}

    def precedes(self, first: str, second: str) -> bool:
        """Whether the file shows that one comes before the other."""
        if not self.ordered:
            one, other = _NUMBERED.match(first), _NUMBERED.match(second)
            if not (one and other and one[1] == other[1] and one[0] != other[0]):
                return False
        return self._places[first] < self._places[second]

    def between(self, first: str, second: str) -> list[str]:
        """The layers that the file shows to lie between two."""
        return self.names[self._places[first] + 1 : self._places[second]] if self.precedes(first, second) else []

    def skipped(self, chain: Sequence[str]) -> dict[str, str]:
        """The layers that lie between those of a chain, with their descriptions."""
        between: list[str] = []
        for first, second in pairwise(name for name in chain if name in self._places):
            if self.precedes(first, second):
                names = self.between(first, second)
                between += [name for name in names if not self._only_embeds(name, self.layers[first])]
            elif not self.ordered:  # a norm is too likely to lie where it fits to pass over in silence
                between += self._norms(self.layers[second].inputs)
        return {name: self.layers[name].description for name in between if name not in chain}

    def _only_embeds(self, name: str, earlier: Layer) -> bool:
        """Whether it fits as an LSTM's embedding and not after it, and so was merely made late."""
        table = self.layers[name]
        fits = earlier.kind == "recurrent" and earlier.inputs == table.inputs != earlier.outputs
        return fits and table.kind == "matrix" and not table.biased

    def _norms(self, width: int) -> list[str]:
        return [
            name
            for name, layer in self.layers.items()
            if layer.kind in (*NORMS, "vector of weights") and layer.inputs == width
        ]


def _is_learned(name: str, parts: Mapping[str, Part]) -> bool:
    """Whether a tensor of no known kind belongs to a module, as a hand-written norm's gamma does."""
    return "." in name and all(map(holds_floats, parts[name].values()))
