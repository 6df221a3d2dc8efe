"""Attention from each step of one sequence to the steps of another, or of the same one."""

from __future__ import annotations

from collections.abc import Sequence

from lstmext.arrays import Array
from lstmext.errors import ModelError
from lstmext.ir.clocks import Clock
from lstmext.ir.fields import check_choice, check_optional
from lstmext.ir.stages.values import BaseStage, Reach, Value, group_size, numbers
from lstmext.records import record


@record(frozen=True, eq=False)
class Attention(BaseStage):
    """Gives each query the mean of the values, weighted by the softmax of its scores with their keys.

    It reads the queries, the keys and the values, each of which is the heads side by side. A fourth sequence, if any,
    is a mask that hides the keys where it is zero. A query that sees no key gets zeros.
    """

    heads: int = 1
    causal: bool = False  # Query t sees only the keys up to t.
    additive: Array | None = None  # With these weights a score is sum(additive * tanh(q + k)), and else sum(q * k).

    @property
    def reach(self) -> Reach:
        return "whole"

    def lined_up(self, reads: Sequence[Value]) -> list[Clock]:
        return [value.clock for value in reads[1:]]

    def output(self, reads: Sequence[Value]) -> Value:
        queries, keys, values, *mask = numbers(reads, 4 if len(reads) > 3 else 3)
        if any(value.kind != "sequence" for value in reads):
            raise ModelError("its queries, keys, values and mask must be sequences")
        if queries.width != keys.width:
            raise ModelError(f"its queries have {queries.width} features, but its keys have {keys.width}")
        if mask and mask[0].width != 1:
            raise ModelError(f"its mask has {mask[0].width} features, but needs one")
        for value in (keys, values):
            group_size(value, self.heads)
        check_choice("causal", self.causal, (True, False))
        check_optional("the weights of its scores", self.additive, (keys.width,))
        return queries.of_width(values.width)

    def describe(self, reads: Sequence[Value]) -> str:
        name = "attention" if self.additive is None else "additive attention"
        heads = f"{self.heads} head{'s' * (self.heads > 1)} of {reads[0].width // self.heads}"
        return f"{name}: {heads}{', causal' * self.causal}{', masked' * (len(reads) > 3)}"
