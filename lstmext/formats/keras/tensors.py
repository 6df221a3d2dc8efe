"""Keras's tensors as views of a network's values, so that moving axes about costs no stage."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from lstmext import limits
from lstmext.arrays import Array
from lstmext.errors import ModelError
from lstmext.ir.building import Builder
from lstmext.ir.stages import Flatten, Input, Repeat, Select, Stage, Unflatten

Shape = tuple[int, ...]


@dataclass
class Roles:
    """What a file's inputs turn out to be, which only their uses show. Each is known by its place."""

    tokens: set[int] = field(default_factory=set)
    data: set[int] = field(default_factory=set)  # used as an initial state, but not only as that


class RolesChanged(Exception):
    """The network has to be read again."""


class Network(Builder):
    def __init__(self, roles: Roles) -> None:
        super().__init__()
        self.roles = roles
        self.states: set[int] = set()  # the inputs that `state` stands for
        self.followed: set[int] = set()  # the inputs along whose time axis a cell or a window runs
        self.crossed: set[int] = set()  # and those across whose time axis one does
        self.calls = 0  # of layers, so far
        self.rows: int | None = None  # the batch size, where the file fixes it
        self._places: dict[Hashable, int] = {}
        self._spread: dict[Hashable, tuple[Array, Array]] = {}

    def add(self, stage: Stage, *reads: int) -> int:
        """The same work is done once. Keras 3 may record a mask that a layer also makes."""
        key = (stage.indices.tobytes() if isinstance(stage, Select) else stage, reads)
        if key not in self._places:
            self._places[key] = super().add(stage, *reads)
        return self._places[key]

    def spread(self, array: Array, shape: Shape, target: Shape) -> Array:
        """An array of `shape`, broadcast and made flat. It is the same object for each use of a shared layer."""
        key = id(array), math.prod(target), target if array.size != math.prod(target) else ()
        if key not in self._spread:
            self._spread[key] = array, np.broadcast_to(array.reshape(shape), target).reshape(-1)
        return self._spread[key][1]

    def steps(self, node: int) -> int | None:
        """Of a sequence, where the inputs are as long as the file was built for."""
        clock = self.values[node].clock
        if clock.input is None:
            return clock.offset
        given = self.nodes[clock.input].stage
        assert isinstance(given, Input)
        return given.steps and int(clock.steps(given.steps))


@dataclass(frozen=True, eq=False)
class Tensor:
    """`index` has the tensor's axes, and says which of the node's features each element is.

    The batch and time axes have size 1 in it. A tensor of fixed shape may have no time axis, and is then a vector.
    Inside TimeDistributed it has none either, though its node is a sequence.
    """

    network: Network
    node: int
    index: Array
    batch: int = 0
    time: int | None = None
    mask: Tensor | str | None = None  # a string says why the mask is in doubt
    is_boolean: bool = False
    is_state: bool = False  # it is only what return_state gave

    @property
    def rank(self) -> int:
        return int(self.index.ndim)

    @property
    def steps(self) -> int | None:
        return self.network.steps(self.node)

    @property
    def is_tokens(self) -> bool:
        return self.network.values[self.node].kind == "tokens"

    @property
    def is_inside_a_step(self) -> bool:
        return self.time is None and self.network.values[self.node].kind == "sequence"

    def size(self, axis: int) -> int | None:
        return self.steps if axis == self.time else int(self.index.shape[axis])

    def axis(self, number: Any) -> int:
        """An axis for a layer to work along."""
        if not isinstance(number, int) or not -self.rank <= number < self.rank:
            raise ModelError(f"it works along the axis {number!r} of a tensor that has {self.rank}")
        if number % self.rank == self.batch:
            raise ModelError("it works across the rows of a batch, which is not supported")
        return number % self.rank

    def axes(self, numbers: Any) -> list[int]:
        """One, several, or with None all of them."""
        numbers = range(self.rank) if numbers is None else numbers if isinstance(numbers, list) else [numbers]
        return sorted({self.axis(number) for number in numbers})

    def viewed(self, index: Array) -> Tensor:
        return replace(self, index=index)

    def flat(self) -> int:
        """A node with just its features, in order."""
        check_size(self.index.shape)
        return self.node if self.is_tokens else self.network.add(Select(self.index.reshape(-1)), self.node)

    def holding(self, node: int, shape: Sequence[int]) -> Tensor:
        """A new tensor with the same batch and time axes."""
        return Tensor(self.network, node, numbered(shape), self.batch, self.time)

    def trimmed(self) -> Tensor:
        """Of a node that has no features but its own."""
        once = without_repeats(self.index)
        if once.size >= self.network.values[self.node].width:
            return self
        index = np.broadcast_to(numbered(once.shape), self.index.shape)
        return replace(self, node=self.viewed(once).flat(), index=index)

    def then(self, stage: Stage) -> Tensor:
        """Through a stage that treats every feature alike and alone."""
        x = self.trimmed()
        return Tensor(x.network, x.network.add(stage, x.node), x.index, x.batch, x.time)


def vector(network: Network, node: int) -> Tensor:
    return Tensor(network, node, numbered((1, network.values[node].width)))


def check_size(shape: Sequence[int]) -> None:
    limits.check("the size of a tensor", math.prod(shape), limits.MOST_FEATURES)
    if min(shape) < 1:
        raise ModelError("it leaves an empty tensor")


def numbered(shape: Sequence[int]) -> Array:
    check_size(shape)
    return np.arange(math.prod(shape)).reshape(shape)


def resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def without_repeats(index: Array, but: int | None = None) -> Array:
    """With size 1 along each axis that was only broadcast."""
    return index[tuple(slice(None if stride or axis == but else 1) for axis, stride in enumerate(index.strides))]


def as_vector(x: Tensor) -> Tensor:
    """With its steps as one more axis of features."""
    if x.time is None:
        return x
    if not (steps := x.steps):
        raise ModelError("it needs a fixed number of steps, and the file gives none")
    if x.is_tokens and steps == 1:
        return replace(x, time=None)
    axis, x = x.time, x.trimmed()
    node = x.network.add(Flatten(steps), x.node)
    check_size(resized(x.index.shape, axis, steps))
    starts = numbered(resized((1,) * x.rank, axis, steps)) * x.network.values[x.node].width
    return replace(x, node=node, index=x.index + starts, time=None)


def with_time(x: Tensor, axis: int) -> Tensor:
    """As a sequence along that axis."""
    if x.time == axis:
        return x
    if x.is_inside_a_step:
        raise ModelError("a sequence inside each step of another is not supported")
    x = as_vector(x)
    steps, once = x.index.shape[axis], without_repeats(x.index)
    if once.shape[axis] < steps:
        step = x.viewed(x.index[(slice(None),) * axis + (slice(1),)])
        node = x.network.add(Repeat(steps), step.flat())
    else:
        node = x.network.add(Unflatten(steps), x.viewed(np.moveaxis(x.index, axis, 0)).flat())
    return replace(x, node=node, index=numbered(resized(x.index.shape, axis, 1)), time=axis)


def run_along(x: Tensor, axis: int) -> Tensor:
    """`with_time` for a cell or a window, which is what shows an input's time axis."""
    if (source := x.network.values[x.node].clock.input) is not None and x.time is not None:
        (x.network.followed if x.time == axis else x.network.crossed).add(source)
    return with_time(x, x.axis(axis))


def as_tokens(x: Tensor) -> Tensor:
    if x.is_tokens:
        return x
    network = x.network
    sources = {place for place in network.ancestors([x.node]) if isinstance(network.nodes[place].stage, Input)}
    if len(sources) != 1 or sources <= network.roles.tokens:
        raise ModelError("tokens must go straight from an input to an embedding")
    network.roles.tokens |= sources
    raise RolesChanged
