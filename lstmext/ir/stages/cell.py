"""The one cell, of which each framework's LSTM, GRU and plain RNN is a setting. docs/cell.md has its equations."""

from __future__ import annotations

from typing import Literal, get_args

from lstmext import limits
from lstmext.arrays import Array
from lstmext.errors import ModelError, listed
from lstmext.ir.fields import check_choice, check_matrix, check_optional, check_shape, is_number
from lstmext.ir.stages.stepwise import SIGMOID, TANH, Activation
from lstmext.records import record

GATES = ("input", "forget", "candidate", "output")
NORM_EPSILON = 1e-8  # as in TFLite

# A "gru" applies its reset gate after the recurrent product.
CellKind = Literal["lstm", "gru", "gru_reset_before", "rnn"]

_LSTM_ONLY = ("peepholes", "norm_weights", "projection", "derived_gate", "cell_clip")


@record(frozen=True, eq=False)
class Cell:
    """One direction of a recurrent layer. Its weights are G blocks of H rows, one block for each gate.

    An LSTM's blocks are input, forget, candidate and output, less `derived_gate`. A GRU's are update, reset and
    candidate, and a plain RNN has only the candidate. Given a precision, each of the three matrices may be `Quantised`.
    """

    input_weights: Array  # (G*H, I)
    recurrent_weights: Array  # (G*H, P)
    bias: Array  # (G*H,)
    backward: bool = False
    peepholes: Array | None = None  # ((G-1)*H,); the candidate has none
    norm_weights: Array | None = None  # (G*H,)
    projection: Array | None = None  # (P, H)
    projection_bias: Array | None = None  # (P,)
    derived_gate: Literal["input", "forget"] | None = None  # this gate is one minus the other
    gate_clip: float | None = None
    cell_clip: float | None = None
    projection_clip: float | None = None
    gate_activation: Activation = SIGMOID
    candidate_activation: Activation = TANH
    output_activation: Activation = TANH
    kind: CellKind = "lstm"
    reset_bias: Array | None = None  # (H,) of a "gru": the candidate's recurrent bias, which the reset gate scales

    @property
    def gates(self) -> int:
        return 1 if self.kind == "rnn" else 4 if self.kind == "lstm" and not self.derived_gate else 3

    @property
    def input_size(self) -> int:
        return int(self.input_weights.shape[1])

    @property
    def hidden_size(self) -> int:
        return len(self.recurrent_weights) // self.gates

    @property
    def output_size(self) -> int:
        return int(self.recurrent_weights.shape[1])

    @property
    def family(self) -> str:
        return self.kind.partition("_")[0]

    def check(self) -> None:
        check_choice("the kind of cell", self.kind, get_args(CellKind))
        check_choice("backward", self.backward, (True, False))
        check_choice("derived_gate", self.derived_gate, (None, "input", "forget"))
        foreign = [*_LSTM_ONLY * (self.kind != "lstm"), *["reset_bias"] * (self.kind != "gru")]
        if present := [name for name in foreign if getattr(self, name) is not None]:
            raise ModelError(f"a cell of the kind {self.kind} has no {listed(present)}")
        self._check_shapes()
        for name in ("gate_clip", "cell_clip", "projection_clip"):
            clip = getattr(self, name)
            if clip is not None and not (is_number(clip) and clip > 0):
                raise ModelError(f"{name} is {clip!r}, but must be a positive number")
        for activation in (self.gate_activation, self.candidate_activation, self.output_activation):
            if not isinstance(activation, Activation):
                raise ModelError(f"the activation of a cell must act on each unit alone, which {activation} does not")
            activation.check()

    def _check_shapes(self) -> None:
        check_matrix("recurrent_weights", self.recurrent_weights, ("gates * units", "outputs"))
        hidden, rows = self.hidden_size, self.hidden_size * self.gates
        limits.check("the number of units", hidden, limits.MOST_UNITS)
        output = hidden if self.projection is None else self.output_size
        check_matrix("recurrent_weights", self.recurrent_weights, (rows, output))
        check_matrix("input_weights", self.input_weights, (rows, "inputs"))
        check_shape("bias", self.bias, (rows,))
        check_optional("peepholes", self.peepholes, (rows - hidden,))
        check_optional("norm_weights", self.norm_weights, (rows,))
        if self.projection is not None:
            check_matrix("projection", self.projection, (output, hidden))
        check_optional("projection_bias", self.projection_bias, (output,))
        check_optional("reset_bias", self.reset_bias, (hidden,))
        if self.projection is None and (self.projection_bias is not None or self.projection_clip is not None):
            raise ModelError("a projection's bias or clip needs its weights")

    def describe(self) -> str:
        first, end = {"lstm": (0, 3), "gru": (0, 2), "rnn": (1, 2)}[self.family]
        activations = [self.gate_activation, self.candidate_activation, self.output_activation][first:end]
        options = {
            f"{self.hidden_size} units": True,
            "reset before the product": self.kind == "gru_reset_before",
            f"projected to {self.output_size}": self.projection is not None,
            "peepholes": self.peepholes is not None,
            "layer norm": self.norm_weights is not None,
            f"coupled {self.derived_gate} gate": self.derived_gate,
            f"gate clip {self.gate_clip or 0:g}": self.gate_clip,
            f"cell clip {self.cell_clip or 0:g}": self.cell_clip,
            f"projection clip {self.projection_clip or 0:g}": self.projection_clip,
            " ".join(one.describe(()) for one in activations): activations != [SIGMOID, TANH, TANH][first:end],
        }
        return ", ".join(text for text, present in options.items() if present)
