"""The one description of a model. Formats make it, `checks.prepare` vouches for it, back ends run it.

Bundles store these classes by field name, so renaming a field needs a new bundle version.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from lstmext.arrays import Array

ELEMENTWISE_FUNCTIONS = (
    *("identity", "sigmoid", "tanh", "relu", "leaky_relu", "thresholded_relu", "elu", "softsign", "softplus"),
    *("hard_sigmoid", "affine", "scaled_tanh", "clamp"),
)
FUNCTIONS = (*ELEMENTWISE_FUNCTIONS, "softmax", "log_softmax")

GATES = ("input", "forget", "candidate", "output")
NORM_EPSILON = 1e-8  # as in TFLite

Merge = Literal["concat", "sum", "multiply", "average"]


@dataclass(frozen=True)
class Activation:
    function: str
    alpha: float = 0.0
    beta: float = 0.0


SIGMOID, TANH = Activation("sigmoid"), Activation("tanh")


@dataclass(frozen=True, eq=False)
class Cell:
    """Gate blocks run input, forget, candidate, output, less `derived_gate`: G is 4 or 3."""

    input_weights: Array  # (G*H, I)
    recurrent_weights: Array  # (G*H, P)
    bias: Array  # (G*H,)
    backward: bool = False
    peepholes: Array | None = None  # ((G-1)*H,); the candidate has none
    norm_weights: Array | None = None  # (G*H,)
    projection: Array | None = None  # (P, H)
    projection_bias: Array | None = None  # (P,)
    derived_gate: Literal["input", "forget"] | None = None  # is one minus the other
    gate_clip: float | None = None
    cell_clip: float | None = None
    projection_clip: float | None = None
    gate_activation: Activation = SIGMOID
    candidate_activation: Activation = TANH
    output_activation: Activation = TANH

    @property
    def gates(self) -> int:
        return 3 if self.derived_gate else 4

    @property
    def hidden_size(self) -> int:
        return len(self.recurrent_weights) // self.gates

    @property
    def output_size(self) -> int:
        return int(self.recurrent_weights.shape[1])


@dataclass(frozen=True, eq=False)
class Recurrent:
    cells: tuple[Cell, ...]  # one, or two that read the same input
    merge: Merge = "concat"
    reverse_output: bool = False  # each row's outputs run from its last step to its first

    @property
    def output_size(self) -> int:
        return sum(cell.output_size for cell in self.cells) if self.merge == "concat" else self.cells[0].output_size


@dataclass(frozen=True, eq=False)
class Embedding:
    table: Array  # (tokens, width)


@dataclass(frozen=True, eq=False)
class Dense:
    weights: Array  # (outputs, inputs)
    bias: Array | None = None  # (outputs,)


@dataclass(frozen=True)
class Pooling:
    keep: Literal["last", "final"]  # each row's last output, or each cell's final h


Stage = Embedding | Dense | Activation | Recurrent | Pooling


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
