"""What the order and the widths of named weights tell of how their layers connect."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise

from lstmext.formats.parts import NORMS, Layer, Part, describe, is_lstm
from lstmext.formats.tensors import holds_floats

_NUMBERED = re.compile(r"((?:.*?\.)??)\d+(?:\.|$)")  # as nn.Sequential names its layers
MOST_LSTMS_TRIED = 16


def _by_number(name: str) -> list[str]:
    return [piece.zfill(20) if piece.isdecimal() else piece for piece in re.split(r"(\d+)", name)]


class Wiring:
    """A state dict lists its modules as they were made, which is usually as they run, unless its keys were sorted."""

    def __init__(self, parts: Mapping[str, Part], keeps_order: bool) -> None:
        self.layers = {name: describe(part) for name, part in parts.items()}
        # An LSTM's own tensors are never in alphabetical order until something sorts them.
        self._ordered = keeps_order and any(list(part) != sorted(part) for part in parts.values() if is_lstm(part))
        names = [name for name, layer in self.layers.items() if layer.kind != "tensor" or _is_learned(name, parts)]
        self._names = names if self._ordered else sorted(names, key=_by_number)
        self._places = {name: place for place, name in enumerate(self._names)}

    def _precedes(self, first: str, second: str) -> bool:
        """Whether the file shows that one comes before the other."""
        if not self._ordered:
            one, other = _NUMBERED.match(first), _NUMBERED.match(second)
            if not (one and other and one[1] == other[1] and one[0] != other[0]):
                return False
        return self._places[first] < self._places[second]

    def skipped(self, chain: Sequence[str]) -> dict[str, str]:
        """The layers that lie between those of a chain, with their descriptions."""
        between: list[str] = []
        for first, second in pairwise(name for name in chain if name in self._places):
            if self._precedes(first, second):
                names = self._names[self._places[first] + 1 : self._places[second]]
                between += [name for name in names if not self._only_embeds(name, self.layers[first])]
            elif not self._ordered:  # a norm is too likely to lie where it fits to pass over in silence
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

    def selects(self) -> Iterator[str]:
        """Selects that are worth trying, the fullest first."""
        lstms = [name for name in self._names if self.layers[name].kind == "recurrent"]
        if not self._ordered:  # start from one that no other can feed
            given = {layer.outputs for layer in self.layers.values() if layer.kind == "recurrent"}
            lstms.sort(key=lambda name: self.layers[name].inputs in given)
        for lstm in lstms[:MOST_LSTMS_TRIED]:
            stack = self._stack(lstm, lstms)
            embedding = self._embedding(stack)
            head = self._head([*embedding, *stack])
            chains = ([*embedding, *stack, *head], [*stack, *head], [*embedding, *stack], stack, [lstm])
            yield from dict.fromkeys(map(",".join, chains))

    def _stack(self, first: str, lstms: Sequence[str]) -> list[str]:
        """LSTMs that feed one another. One that takes the same input may be a rival, unless they are numbered."""
        stack = [first]
        for name in lstms[lstms.index(first) + 1 :]:
            layer = self.layers[name]
            numbered = re.sub(r"\d+", "", name) == re.sub(r"\d+", "", first)
            fits = layer.inputs == self.layers[stack[-1]].outputs
            if not fits or not (numbered or layer.inputs != self.layers[first].inputs):
                break
            if self.skipped([stack[-1], name]):
                break
            stack.append(name)
        return stack

    def _embedding(self, stack: Sequence[str]) -> list[str]:
        lstm = self.layers[stack[0]]

        def fits(name: str, layer: Layer) -> bool:
            if layer.kind != "matrix" or layer.biased or layer.inputs != lstm.inputs:
                return False
            could_be_dense = layer.outputs == lstm.inputs or (
                layer.inputs == self.layers[stack[-1]].outputs and not self._precedes(name, stack[0])
            )
            return not self._precedes(stack[0], name) and ("emb" in name.lower() or not could_be_dense)

        found = self._only([name for name, layer in self.layers.items() if fits(name, layer)], stack, stack[0])
        return [] if self.skipped([*found, stack[0]]) else found

    def _head(self, chain: Sequence[str]) -> list[str]:
        """One layer at most: the file does not record what activation leads to a second."""
        top, width = chain[-1], self.layers[chain[-1]].outputs
        matrices = [name for name, layer in self.layers.items() if (layer.kind, layer.inputs) == ("matrix", width)]
        later = [name for name in matrices if self._precedes(top, name)]
        others = [name for name in matrices if name not in chain and (self.layers[name].biased or not self._ordered)]
        found = self._only(later or others, chain, top)
        return [] if self.skipped([top, *found]) or self._norms(width) else found

    def _only(self, candidates: Sequence[str], chain: Sequence[str], neighbour: str) -> list[str]:
        """The one candidate in the smallest module around `neighbour` that has any, if nothing could come between."""
        modules = neighbour.split(".")[:-1]
        for depth in range(len(modules), -1, -1):
            scope = "".join(f"{module}." for module in modules[:depth])
            if found := [name for name in candidates if name.startswith(scope)]:
                placed = self._precedes(neighbour, found[0]) or self._precedes(found[0], neighbour)
                rest = (name for name in self._names if name.startswith(scope) and name not in chain)
                clear = all(self.layers[name].kind == "matrix" for name in rest)
                return found if len(found) == 1 and (placed or clear) else []
        return []


def _is_learned(name: str, parts: Mapping[str, Part]) -> bool:
    """Whether a tensor of no known kind belongs to a module, as a hand-written norm's gamma does."""
    return "." in name and all(map(holds_floats, parts[name].values()))
