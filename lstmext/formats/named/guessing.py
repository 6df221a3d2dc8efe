"""The chain that named weights most likely make, from their order, widths and names. It is only ever offered."""

import re
from collections.abc import Iterator, Sequence
from itertools import takewhile

from lstmext.errors import listed
from lstmext.formats.named.parts import NORMS
from lstmext.formats.named.wiring import Wiring

MOST_LSTMS_TRIED = 16
MOST_LAYERS = 128  # on either side of the first cell
_EMBEDDING = re.compile(r"emb|lookup|lut\b", re.IGNORECASE)
_BRANCH = re.compile(r"attn|attention|(?<![a-z])(?:att|crit(?:erion)?|loss)(?![a-z])", re.IGNORECASE)


def chains(wiring: Wiring) -> Iterator[list[str]]:
    """Selects that are worth trying, the fullest first."""
    layers = wiring.layers
    lstms = [name for name in wiring.names if layers[name].kind == "recurrent"]
    if not wiring.ordered:  # start from one that no other can feed
        given = {layers[name].outputs for name in lstms}
        lstms.sort(key=lambda name: layers[name].inputs in given)
    for lstm in lstms[:MOST_LSTMS_TRIED]:
        walk = _Walk(wiring, lstm)
        back = max(walk.forward(flatten=False), walk.forward(flatten=True), key=len)
        front = walk.backward(back)
        cells = list(takewhile(lambda name: name in lstms, back))
        for chain in dict.fromkeys(map(tuple, ([*front, *back], back, [*front, *cells], cells, [lstm]))):
            yield _with_activations(chain, wiring)


def doubts(chain: Sequence[str], wiring: Wiring) -> list[str]:
    """What the file does not tell of a chain."""
    unused = [name for name in wiring.names if name not in chain]
    return [
        "activations are not recorded, so "
        + ("each relu is assumed, and others" if "relu" in chain else "some")
        + " may be missing, such as a last softmax",
        "a skip or other wiring would be missing too; lstmext.from_torch keeps those",
        "flatten is only what the widths suggest, and they also fit joined states or poolings"
        if "flatten" in chain
        else "it gives every step, but the model may take last, final, mean or max after its cells",
        *([f"it leaves out {listed(unused, 2)}"] if unused else []),
    ]


def _with_activations(chain: Sequence[str], wiring: Wiring) -> list[str]:
    """Two dense layers with nothing between would be one, and relu is the commonest choice."""
    words: list[str] = []
    after_dense = False
    for place, name in enumerate(chain):
        layer = wiring.layers.get(name)
        is_dense = bool(layer and layer.kind == "matrix" and (place or layer.biased))
        words += ["relu", name] if is_dense and after_dense else [name]
        after_dense = is_dense or (after_dense and not (layer and layer.kind == "recurrent"))
    return words


class _Walk:
    """Goes from a first cell to either end, taking the nearest layer that fits."""

    def __init__(self, wiring: Wiring, first: str) -> None:
        self._wiring, self._layers, self._first = wiring, wiring.layers, first
        self._unsupported = [name for name in wiring.names if wiring.layers[name].unsupported]
        rivals = tuple(self._module_of(name) for name in wiring.names if self._is_rival(name))
        self._usable = [name for name in wiring.names if self._is_usable(name) and not f"{name}.".startswith(rivals)]

    def _is_rival(self, name: str) -> bool:
        """A cell that takes the same input as the first, unless they are numbered as a stack is."""
        layer, first = self._layers[name], self._layers[self._first]
        stacked = re.sub(r"\d+", "", name) == re.sub(r"\d+", "", self._first) and layer.inputs == first.outputs
        return name != self._first and (layer.kind, layer.inputs) == ("recurrent", first.inputs) and not stacked

    def _module_of(self, name: str) -> str:
        """The largest module around a layer that does not hold the first cell."""
        return ".".join(name.split(".")[: self._kinship(name, self._first) + 1]) + "."

    @staticmethod
    def _kinship(name: str, other: str) -> int:
        """How many of their outer modules they share."""
        pairs = zip(name.split("."), other.split("."), strict=False)
        return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))

    def _is_usable(self, name: str) -> bool:
        layer = self._layers[name]
        if layer.kind == "matrix":
            return bool(_EMBEDDING.search(name)) if layer.lone else not _BRANCH.search(name.rpartition(".")[2])
        return layer.kind in ("recurrent", *NORMS)

    def _blocked(self, earlier: str, later: str) -> bool:
        """Whether something that can't be run lies between two layers."""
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
        # A head may be made before the cells.
        return layer.biased and not self._has_head(chain) and not layer.inputs == layer.outputs == first.inputs

    def _nearest(self, names: Sequence[str], top: str) -> list[str]:
        """The likeliest to come after `top`, if there is any."""

        def distance(name: str) -> tuple[int, ...]:
            layer, follows = self._layers[name], self._wiring.precedes(top, name)
            if self._wiring.ordered or follows:
                return (not follows,)
            keeps_width = layer.inputs == layer.outputs
            return 1, -self._kinship(name, top), layer.kind not in NORMS, layer.kind == "matrix", not keeps_width

        ranked = sorted(names, key=distance)
        if ranked and self._layers[ranked[0]].outputs != self._layers[top].outputs:  # a norm's last chance
            norms = [name for name in ranked if self._layers[name].kind in NORMS]
            ranked = [name for name in norms if self._layers[name].inputs == self._layers[top].outputs] or ranked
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
            return False  # it belongs to a front end that can't be run
        # One that is not known to come earlier, and that the cells could feed, is likelier to be a second head.
        return layer.outputs == width and (self._wiring.precedes(name, self._first) or layer.inputs not in given)
