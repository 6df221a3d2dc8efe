"""Which axes of a model's inputs are time and batch.

No file says so outright. Only the layers show it, since a cell or a window has to run along time. A format therefore
lists the layouts that its inputs could have, the likeliest first, and the model is traced under each until one fits.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, Protocol, TypeVar

from lstmext.formats.trace.network import Network
from lstmext.formats.trace.tensors import Tensor
from lstmext.ir.stages import Input, Kind


class InputAxes(NamedTuple):
    """An assumption about which axes of an input are time and batch. Its other axes hold the features."""

    shape: tuple[int | None, ...]
    time: int | None
    batch: int | None
    tokens: bool = False
    is_vector: bool = False  # If it is no vector and has no time axis, the file takes one step.

    @property
    def features(self) -> list[int]:
        return [size or 0 for axis, size in enumerate(self.shape) if axis not in (self.time, self.batch)]

    @property
    def steps(self) -> int | None:
        return 1 if self.time is None else self.shape[self.time]

    @property
    def rows(self) -> int | None:
        return 1 if self.batch is None else self.shape[self.batch]

    @property
    def features_last(self) -> bool:
        marked = [axis for axis in (self.time, self.batch) if axis is not None]
        return max(marked, default=-1) < len(marked)

    @property
    def is_one_step(self) -> bool:
        """Return whether a batch of these has no axis for time, or one of them has a single step."""
        return not self.is_vector and (self.time is None or (self.batch is None and self.steps == 1))

    def fixed(self, steps: int | None, rows: int | None) -> InputAxes:
        """Return the same axes, with these sizes where the file leaves them open."""
        sizes = {self.time: steps, self.batch: rows}
        return self._replace(shape=tuple(size or sizes.get(axis) for axis, size in enumerate(self.shape)))

    def tensor(self, network: Network, name: str, is_integer: bool = False) -> Tensor:
        """Add the input to a network, and return it with the axes that it has in the file."""
        inner = tuple(self.features) if len(self.features) > 1 and self.features_last and not self.tokens else ()
        kind: Kind = "tokens" if self.tokens else "vector" if self.is_vector else "sequence"
        # An exported file that has no time axis takes one step at a time, and so any number of them.
        is_one_id = self.tokens and not network.dialect.is_exported
        steps = self.steps if self.time is not None or is_one_id else None
        late = self.time if self.time and not self.features_last else None
        channels_first = self.time is not None and not self.features_last
        given = Input(name, kind, math.prod(self.features), steps, inner, channels_first, late)
        place = network.add_input(given, self.steps)
        marks = {self.batch: network.batch} | ({} if self.is_vector else {self.time: network.span(place)})
        shape = [1 if axis in marks else size or 1 for axis, size in enumerate(self.shape)]
        spans = tuple((marks[axis],) if axis in marks else () for axis in range(len(shape)))
        return Tensor(network.ids(place).reshape(shape), spans, True, network, is_integer=is_integer)


InputLayout = Mapping[str, InputAxes]


class Attempt(Protocol):
    """A trace of a whole model under one layout."""

    @property
    def score(self) -> tuple[int, ...]:
        """The attempt with the highest is kept, and of equals the first."""

    @property
    def is_certain(self) -> bool:
        """Return whether no other layout could do better."""


AnyAttempt = TypeVar("AnyAttempt", bound=Attempt)


def search(attempt: Callable[[InputLayout], AnyAttempt], best: AnyAttempt, others: Iterable[InputLayout]) -> AnyAttempt:
    """Return the best of an attempt that has been made and those under some other layouts."""
    for layout in others:
        if best.is_certain:
            break
        best = max(best, attempt(layout), key=lambda one: one.score)
    return best
