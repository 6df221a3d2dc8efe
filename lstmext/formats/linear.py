"""A model as one chain of stages, for the importers that know nothing else yet, and its conversion to a network."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from lstmext import limits
from lstmext.arrays import Array
from lstmext.errors import ModelError
from lstmext.formats.chain import chain_of
from lstmext.ir import spec as networks
from lstmext.ir.stages import (
    Activation,
    Cell,
    Dense,
    Embedding,
    Final,
    LengthMask,
    Mask,
    Recurrent,
    Softmax,
    Stage,
    Step,
)

Pooling = Step | Final


@dataclass(frozen=True)
class Masking:
    """A step of x is hidden if its token, or every one of its features, equals `value`.

    With no value, the hidden steps are those past a row's length, which otherwise give zeros after the head too.
    """

    value: float | None
    output: Literal["repeat", "zero"] = "repeat"  # what the last layer gives for a hidden step


@dataclass(frozen=True, eq=False)
class Spec:
    stages: tuple[Stage, ...]
    dtype: Literal["float32", "float64"] = "float32"
    batch_first: bool | None = None  # None: the file does not say
    initial_h: Array | None = None  # (cells, 1 or B, widest P)
    initial_c: Array | None = None  # (cells, 1 or B, widest H)
    masking: Masking | None = None

    @property
    def layers(self) -> list[Recurrent]:
        return [stage for stage in self.stages if isinstance(stage, Recurrent)]

    @property
    def cells(self) -> list[Cell]:
        return [cell for layer in self.layers for cell in layer.cells]

    @property
    def tokens(self) -> int:
        """The size of the vocabulary; zero without an embedding."""
        return len(self.stages[0].table) if isinstance(self.stages[0], Embedding) else 0

    @property
    def pooled(self) -> bool:
        return any(isinstance(stage, Pooling) for stage in self.stages)

    @property
    def head_start(self) -> int:
        """The place after the last recurrent layer."""
        return 1 + max(index for index, stage in enumerate(self.stages) if isinstance(stage, Recurrent))

    @property
    def running_order(self) -> list[int]:
        """The head treats each step alone, so pooling goes first and leaves it only one."""
        head = range(self.head_start, len(self.stages))
        return [*range(head.start), *sorted(head, key=lambda index: not isinstance(self.stages[index], Pooling))]

    @property
    def forward(self) -> bool:
        """Whether each step's output depends on earlier steps alone."""
        return not any(cell.backward for cell in self.cells) and not any(x.reverse_output for x in self.layers)

    @property
    def input_size(self) -> int:
        """The width of the first vectors: of x, or of its embedding."""
        return next(width for stage in self.stages if (width := width_taken(stage)))

    @property
    def output_size(self) -> int:
        return next(width for stage in reversed(self.stages) if (width := width_given(stage)))

    @property
    def state_widths(self) -> tuple[int, int]:
        """The last axes of h and c."""
        return max(cell.output_size for cell in self.cells), max(cell.hidden_size for cell in self.cells)


def width_taken(stage: Stage) -> int | None:
    """The input width that a stage needs, or None if it takes any."""
    match stage:
        case Embedding(table=matrix) | Dense(weights=matrix) | Recurrent(cells=(Cell(input_weights=matrix), *_)):
            return int(matrix.shape[1])
    return None


def width_given(stage: Stage) -> int | None:
    """A stage's output width, or None if it keeps its input's."""
    match stage:
        case Embedding(table=table):
            return int(table.shape[1])
        case Dense(weights=weights):
            return len(weights)
        case Recurrent():
            return stage.output_size
    return None


StoredStates = Mapping[Cell, tuple[Array, Array]]  # h and c, each (1 or B, width)


@dataclass(frozen=True, eq=False)
class Rescale:
    """x * scale + shift, each a scalar or a vector. It becomes part of another stage."""

    scale: Array
    shift: Array


def extended(stages: tuple[Stage, ...], stage: Stage | Rescale) -> tuple[Stage, ...]:
    limits.check("the number of stages", len(stages) + 1, limits.MOST_STAGES)
    if not isinstance(stage, Rescale):
        return stages if stage == Activation("identity") else (*stages, stage)
    size = max(stage.scale.size, stage.shift.size)
    dense = stages[-1] if stages and isinstance(stages[-1], Dense) else None
    # Raw inputs may lie far from zero, where (x - mean) * scale is exact enough but x * scale + bias is not.
    if dense and dense.bias is not None and (stage.scale != 1).any() and not Spec(stages).layers:
        dense = None
    if size == 1 and not dense:
        return (*stages, Activation("affine", float(stage.scale.item()), float(stage.shift.item())))
    width = next((width for earlier in reversed(stages) if (width := width_given(earlier))), size)
    if size not in (1, width):
        raise ModelError(f"its constant has {size} values, but there are {width} features")
    limits.check("the size of its matrix in bytes", 0 if dense else 8 * width * width, limits.MOST_BYTES)
    before, dense = (stages[:-1], dense) if dense else (stages, Dense(np.eye(width, dtype=np.float32)))
    bias = np.zeros(width) if dense.bias is None else dense.bias.astype(np.float64)
    return (*before, Dense(dense.weights * stage.scale.reshape(-1, 1), bias * stage.scale + stage.shift))


def spec_of(stages: Iterable[Stage | Rescale], batch_first: bool | None, stored: StoredStates | None = None) -> Spec:
    """The LSTM's own weights decide the type, and a stored state of zeros counts as none."""
    chain: tuple[Stage, ...] = ()
    for stage in stages:
        chain = extended(chain, stage)
    spec = Spec(chain, batch_first=batch_first)
    if any(cell.input_weights.dtype.type is np.float64 for cell in spec.cells):
        spec = replace(spec, dtype="float64")

    states = {index: stored[cell] for index, cell in enumerate(spec.cells) if stored and cell in stored}
    if not any(part.any() for state in states.values() for part in state):
        return spec
    states = {index: (_without_repeats(h), _without_repeats(c)) for index, (h, c) in states.items()}
    rows = max(len(part) for state in states.values() for part in state)
    initial_h, initial_c = (np.zeros((len(spec.cells), rows, width)) for width in spec.state_widths)
    for index, (h, c) in states.items():
        initial_h[index, :, : h.shape[1]], initial_c[index, :, : c.shape[1]] = h, c
    return replace(spec, initial_h=initial_h, initial_c=initial_c)


def with_padding(spec: Spec) -> Spec:
    """For a file that takes lengths: its LSTM gives zeros past a row's end, and its head runs on them."""
    has_head = bool(spec.layers) and spec.head_start < len(spec.stages) and not spec.pooled
    return replace(spec, masking=Masking(None, "zero")) if has_head else spec


def _without_repeats(rows: Array) -> Array:
    """Rows that are all alike serve any batch size."""
    return rows[:1] if (rows == rows[:1]).all() else rows


def network_of(spec: Spec | networks.Spec) -> networks.Spec:
    if isinstance(spec, networks.Spec):
        return spec
    stages = [
        Softmax(x.function == "log_softmax") if isinstance(x, Activation) and "softmax" in x.function else x
        for x in spec.stages
    ]
    settings = {name: getattr(spec, name) for name in ("dtype", "batch_first", "initial_h", "initial_c")}
    network = replace(chain_of(stages), **settings)
    if not (masking := spec.masking):
        return network
    nodes = [network.nodes[0], networks.Node(LengthMask() if masking.value is None else Mask(masking.value), (0,))]
    for place, stage in enumerate(stages):
        source = len(nodes) - 1 if place else 0
        if isinstance(stage, Recurrent):
            masked = replace(stage, masked=masking.output if stage is spec.layers[-1] else "zero")
            nodes.append(networks.Node(masked, (source, 1)))
        else:
            nodes.append(networks.Node(stage, (source,)))
    return replace(network, nodes=tuple(nodes), outputs=(networks.Output("y", len(nodes) - 1),))
