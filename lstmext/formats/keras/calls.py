"""One call of a layer, and what the calls of one trace find out about the model's inputs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from lstmext.errors import ModelError
from lstmext.formats.keras.masks import KerasMask, KerasTensor, passes_a_given_mask
from lstmext.formats.trace import time_axis
from lstmext.formats.trace.network import Network, places_in
from lstmext.formats.trace.numerics import unique
from lstmext.formats.trace.ops.elementwise import cast, is_tokens
from lstmext.formats.trace.tensors import Tensor
from lstmext.ir.stages import ArgMax, Input


class Retrace(Exception):
    """An input has turned out to be of another kind than was assumed, so the trace must start again."""


@dataclass
class Context:
    """A file does not say what each input is for, so this records how they are used. Each is known by its name."""

    network: Network
    rows: int | None  # The file may fix the batch size, though the trace leaves it open.
    tokens: set[str]  # An embedding reads these. They and `data` are kept when the trace starts again.
    data: set[str]  # These are initial states that are also used in another way.
    states: set[str] = field(default_factory=set)  # These are left to the `state` argument.
    followed: set[str] = field(default_factory=set)  # A cell or a window runs along the time axis of these.
    crossed: set[str] = field(default_factory=set)  # A cell or a window runs along another axis of these.
    measured: set[int] = field(default_factory=set)  # These nodes run, though maybe only their shape is used.
    transposed: list[str] = field(default_factory=list)  # These outputs have features before their steps.
    has_images: bool = False  # A window slides over a tensor with several axes of positions.
    calls: int = 0

    def inputs_among(self, places: set[int]) -> set[str]:
        return {stage.name for stage in map(self.network.stage, places) if isinstance(stage, Input)}

    def run_along(self, x: Tensor, axis: int) -> Tensor:
        """Make an axis the one for time, for a cell or a window. That is the evidence for an input's layout."""
        clocks = [self.network.builder.values[place].clock for place in places_in(x.values)] if x.time else []
        sources = self.inputs_among({clock.input for clock in clocks if clock.input is not None})
        (self.followed if x.is_time(axis) else self.crossed).update(sources)
        return time_axis.with_time(x, axis)

    def as_tokens(self, x: Tensor) -> Tensor:
        """Return x as an embedding's input. That is a whole input of tokens, or else some features of an input."""
        if is_tokens(x):
            return x
        source = x.network.stage(places_in(x.values)[0])
        is_whole = x.network.is_one_node(unique(x.values))
        if isinstance(source, Input) and is_whole and (source.kind == "vector" or source.width == 1):
            self.tokens.add(source.name)
            raise Retrace
        is_index = all(isinstance(x.network.stage(place), ArgMax) for place in places_in(x.values))
        return cast(replace(x, is_integer=is_index), np.dtype(np.int64))


class LayerCall(NamedTuple):
    context: Context
    inputs: list[KerasTensor]  # Any initial states follow the first.
    given_mask: Tensor | None = None  # This is the `mask=` argument.
    wants_states: bool = True
    options: Mapping[str, Any] = {}  # These are an attention layer's further arguments.

    @property
    def x(self) -> Tensor:
        if len(self.inputs) != 1:
            raise ModelError(f"it takes one input, but is given {len(self.inputs)}")
        return self.inputs[0].tensor

    @property
    def mask(self) -> KerasMask:
        return self.given_mask or self.inputs[0].mask

    def mask_passed(self, version: str) -> KerasMask:
        return self.mask if passes_a_given_mask(version) else self.inputs[0].mask


Forward = Callable[[LayerCall], list[KerasTensor]]
