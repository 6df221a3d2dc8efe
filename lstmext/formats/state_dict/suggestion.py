"""The chain that named weights most likely make, from their order, widths and names. It is only ever offered."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise, takewhile

from lstmext.errors import listed
from lstmext.formats.common.selection import ACTIVATION, POOLING, open_order
from lstmext.formats.state_dict.connections import Wiring, numbered_before
from lstmext.formats.state_dict.parts import NORMS

MOST_LSTMS_TRIED = 16
MOST_LAYERS = 128  # A chain has at most so many on either side of the first cell.
_EMBEDDING = re.compile(r"emb|lookup|lut\b", re.IGNORECASE)
_ATTENTION = re.compile(
    r"att(?:n|en)|(?<![a-z])(?:att|mha|query|key|value|[qkv]_?(?:proj|linear|lin)|(?:w|fc|linear)_?[qkv])(?![a-z])",
    re.IGNORECASE,
)
_SCORER, _PROJECTION = re.compile(r"[uv]_?\w?", re.IGNORECASE), re.compile(r"[uvw]_?\w?", re.IGNORECASE)
_LOSS = re.compile(r"(?<![a-z])(?:crit(?:erion)?|loss)(?![a-z])", re.IGNORECASE)
_POOLINGS = {
    "all": "fc(y), on every step",
    "last": "y[:, -1], or y[-1] if time comes first",
    "final": "h_n[-1], or torch.cat([h_n[-2], h_n[-1]], 1) for two directions",
    "mean": "y.mean(1)",
    "max": "y.amax(1)",
    "flatten": "y.flatten(1)",
}


def chains(wiring: Wiring) -> Iterator[list[str]]:
    """Yield the chains worth trying, the fullest first. Each has only layers with weights, and maybe a flatten."""
    layers = wiring.layers
    lstms = [name for name in wiring.names if layers[name].kind == "recurrent"]
    if not wiring.ordered:  # Start from one that no other can feed.
        given = {layers[name].outputs for name in lstms}
        lstms.sort(key=lambda name: layers[name].inputs in given)
    for lstm in lstms[:MOST_LSTMS_TRIED]:
        walk = _Walk(wiring, lstm)
        back = max(walk.forward(flatten=False), walk.forward(flatten=True), key=len)
        front = walk.backward(back)
        cells = list(takewhile(lambda name: name in lstms, back))
        for chain in dict.fromkeys(map(tuple, ([*front, *back], back, [*front, *cells], cells, [lstm]))):
            yield list(chain)


def outline(chain: Sequence[str], wiring: Wiring) -> list[str]:
    """Add the modules that are known to lie between a chain's layers, and a placeholder for what is not known."""
    names = [name for name in chain if name != "flatten"]
    top = max(place for place, name in enumerate(names) if wiring.layers[name].kind == "recurrent")
    words = _weightless(wiring.sequential(names[0])[: wiring.sequential(names[0]).index(names[0])], wiring) + names[:1]
    after_dense = False
    for place, (first, second) in enumerate(pairwise(names)):
        layer = wiring.layers[first]
        after_dense = (layer.kind == "matrix" and bool(place or layer.biased)) or (after_dense and layer.kind in NORMS)
        known = _weightless(wiring.in_the_way(first, second), wiring)
        if place == top:
            known = [POOLING, *(word for word in known if word != ACTIVATION)]
        elif after_dense and not known and second not in wiring.sequential(first):
            known = [ACTIVATION]
        words += [*known, second]
    last = wiring.sequential(names[-1])
    return words + _weightless(last[last.index(names[-1]) + 1 :], wiring)


def _weightless(names: Sequence[str], wiring: Wiring) -> list[str]:
    """Return the first names that have no weights. One whose function is not known gives a placeholder."""
    found = takewhile(lambda name: wiring.layers[name].kind == "weightless", names)
    return [name if wiring.is_known(name) else ACTIVATION for name in found]


def notes(words: Sequence[str], flattens: bool, wiring: Wiring) -> list[str]:
    """Say how to complete an outline, in the terms of the model's own code."""
    lines = []
    if POOLING in words:
        lines.append(f"Replace {POOLING} by what forward takes from y, (h_n, c_n) = lstm(x):")
        lines += [f"  {word:8} {code}" for word, code in _POOLINGS.items() if (word == "flatten") == flattens]
    if flattens:
        lines.append("  Joined states or poolings have such a width too, and need from_torch.")
    if ACTIVATION in words:
        lines.append(f"Replace {ACTIVATION} by relu for F.relu(y), tanh for y.tanh() and so on, or identity for none.")
    lines.append("Add any other activation that forward applies, such as a last softmax.")
    layers = [name for name in words if name in wiring.layers and wiring.layers[name].inputs]
    # The numbers in an nn.Sequential settle the order inside it, and an embedding is always first.
    leaders = [second for first, second in pairwise(["", *layers]) if not numbered_before(first, second)]
    lines += open_order({name: wiring.layers[name].inputs for name in leaders if not wiring.is_table(name, layers)})
    unused = [name for name in (*wiring.names, *wiring.loose) if name not in words]
    weightless = [name for name in unused if wiring.layers[name].kind == "weightless"]
    if own := list(filter(wiring.is_known, weightless)):
        lines.append(f"The module also holds {listed(own, 4)}, which select can name.")
    if left_out := [name for name in unused if name not in own]:
        lines.append(
            f"It leaves out {listed(left_out, 4)}. Name a layer of the chain in its place; "
            "for attention, a skip or a learned state, only from_torch is right."
        )
    return lines


class _Walk:
    """Goes from a first cell to either end, taking the nearest layer that fits."""

    def __init__(self, wiring: Wiring, first: str) -> None:
        self._wiring, self._layers, self._first = wiring, wiring.layers, first
        self._unsupported = [name for name in wiring.names if wiring.layers[name].unsupported]
        # Additive attention is usually written with the letters of its formula: v . tanh(W y).
        self._has_scorer = any(
            _SCORER.fullmatch(name.rpartition(".")[2]) and layer.outputs == 1 for name, layer in self._layers.items()
        )
        rivals = tuple(self._module_of(name) for name in wiring.names if self._is_rival(name))
        self._usable = [name for name in wiring.names if self._is_usable(name) and not f"{name}.".startswith(rivals)]

    def _is_rival(self, name: str) -> bool:
        """Return whether a cell takes the same input as the first, and is not numbered as the next of a stack."""
        layer, first = self._layers[name], self._layers[self._first]
        stacked = re.sub(r"\d+", "", name) == re.sub(r"\d+", "", self._first) and layer.inputs == first.outputs
        return name != self._first and (layer.kind, layer.inputs) == ("recurrent", first.inputs) and not stacked

    def _module_of(self, name: str) -> str:
        """Return the largest module around a layer that does not hold the first cell."""
        return ".".join(name.split(".")[: self._kinship(name, self._first) + 1]) + "."

    @staticmethod
    def _kinship(name: str, other: str) -> int:
        """Count the outer modules that two layers share."""
        pairs = zip(name.split("."), other.split("."), strict=False)
        return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))

    def _is_usable(self, name: str) -> bool:
        layer = self._layers[name]
        if layer.kind == "matrix":
            return bool(_EMBEDDING.search(name)) if layer.lone else not self._is_branch(name)
        return layer.kind == "recurrent" or (layer.kind in NORMS and not self._is_branch(name))

    def _is_branch(self, name: str) -> bool:
        """Return whether it belongs to attention or to a loss. A module that holds the cells too may have any name."""
        own = name.split(".")[self._kinship(name, self._first) :]
        is_multihead = f"{name.rpartition('.')[0]}.in_proj_weight" in self._layers
        is_additive = self._has_scorer and bool(_PROJECTION.fullmatch(own[-1] if own else ""))
        return is_multihead or is_additive or any(_ATTENTION.search(piece) or _LOSS.search(piece) for piece in own)

    def _blocked(self, earlier: str, later: str) -> bool:
        """Return whether something that can't be run lies between two layers."""
        between = (self._layers[name] for name in self._wiring.between(earlier, later))
        return any(layer.unsupported for layer in between)

    def forward(self, flatten: bool) -> list[str]:
        chain = [self._first]
        while len(chain) < MOST_LAYERS:
            width = self._layers[chain[-1]].outputs
            free = [name for name in self._usable if name not in chain and self._may_follow(name, chain)]
            fitting = self._nearest([name for name in free if self._layers[name].inputs == width], chain[-1])
            if flatten and "flatten" not in chain and not self._has_head(chain):
                wider = [name for name in free if self._takes_steps(name, width)]
                nearest = self._nearest([*wider, *fitting], chain[-1])
                if nearest and (nearest[0] in wider or (wider and self._layers[nearest[0]].kind == "matrix")):
                    fitting = ["flatten", *self._nearest(wider, chain[-1])]
            if not fitting or self._blocked(chain[-1], fitting[-1]):
                break
            chain += fitting
        return chain

    def _has_head(self, chain: Sequence[str]) -> bool:
        return any(name == "flatten" or self._layers[name].kind == "matrix" for name in chain)

    def _takes_steps(self, name: str, width: int) -> bool:
        layer = self._layers[name]
        return layer.kind != "recurrent" and layer.inputs > width and layer.inputs % width == 0

    def _may_follow(self, name: str, chain: Sequence[str]) -> bool:
        layer, first = self._layers[name], self._layers[self._first]
        if layer.kind in NORMS and self._layers[chain[-1]].kind in NORMS:
            return False
        if layer.kind == "recurrent" and "flatten" in chain:
            return False
        if layer.kind == "matrix" and not layer.biased and _EMBEDDING.search(name):
            return False
        if not self._wiring.precedes(name, self._first):
            return True
        # A head may be made before the cells, and then all of it is, in order.
        head = [other for other in chain if other != "flatten" and self._layers[other].kind == "matrix"]
        in_order = all(self._wiring.precedes(other, name) for other in head)
        if layer.kind in NORMS:
            return in_order and layer.inputs != first.inputs
        could_lead = layer.inputs == first.inputs and (layer.outputs == first.inputs or not layer.biased)
        return layer.kind == "matrix" and in_order and not could_lead

    def _nearest(self, names: Sequence[str], top: str) -> list[str]:
        """Return the layer that is likeliest to come after `top`, if there is any."""

        def distance(name: str) -> tuple[int, ...]:
            layer, follows = self._layers[name], self._wiring.precedes(top, name)
            if self._wiring.ordered or follows:
                return (not follows,)
            keeps_width = layer.inputs == layer.outputs
            return 1, -self._kinship(name, top), layer.kind not in NORMS, layer.kind == "matrix", not keeps_width

        ranked = sorted(names, key=distance)
        width = self._layers[top].outputs
        if ranked and self._layers[ranked[0]].outputs != width:  # It is the last chance for one that keeps the width.
            keeping = [name for name in ranked if self._layers[name].inputs == self._layers[name].outputs == width]
            ranked = [name for name in keeping if not numbered_before(ranked[0], name)] or ranked
        return ranked[:1]

    def backward(self, back: Sequence[str]) -> list[str]:
        chain = [self._first]
        given = {self._layers[name].outputs for name in back if name != "flatten"}
        while len(chain) < MOST_LAYERS and not self._embeds(chain[0]):
            free = [name for name in self._usable if name not in chain and name not in back]
            fitting = [name for name in reversed(free) if self._may_lead(name, chain[0], given)]
            # An embedding ends the walk, so it comes after whatever else fits.
            fitting.sort(key=lambda name: (self._embeds(name), self._embeds(name) and not _EMBEDDING.search(name)))
            if not fitting or self._blocked(fitting[0], chain[0]):
                break
            chain.insert(0, fitting[0])
        return chain[:-1]

    def _embeds(self, name: str) -> bool:
        return self._layers[name].kind == "matrix" and not self._layers[name].biased

    def _may_lead(self, name: str, bottom: str, given: set[int]) -> bool:
        layer, width = self._layers[name], self._layers[bottom].inputs
        if self._embeds(name):
            could_be_dense = layer.outputs == width or self._wiring.precedes(self._first, name)
            return layer.inputs == width and (bool(_EMBEDDING.search(name)) or not could_be_dense)
        if layer.kind == "recurrent" or (layer.kind in NORMS and self._layers[bottom].kind in NORMS):
            return False
        if layer.kind in NORMS and any(self._wiring.precedes(other, name) for other in self._unsupported):
            return False  # It belongs to a front end that can't be run.
        # One that the cells could feed is likelier to be another head, even if it was made first.
        cells = self._layers[self._first].outputs
        could_be_head = layer.inputs != layer.outputs and layer.inputs % cells == 0 and layer.outputs < cells
        is_free = self._wiring.precedes(name, self._first) or layer.inputs not in given
        return layer.outputs == width and is_free and not could_be_head
