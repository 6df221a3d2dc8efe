"""A loop's counters: how many iterations it has, and whether a few of those speak for all."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence

import numpy as np

from lstmext.errors import ModelError
from lstmext.formats.graph.model import GraphNode
from lstmext.formats.trace import symbolic
from lstmext.formats.trace.network import Iteration
from lstmext.formats.trace.ops.deferred import LoopOp, RunGraph
from lstmext.formats.trace.sizes import OPEN_STEPS, size_of
from lstmext.formats.trace.symbolic import Positive
from lstmext.formats.trace.tensors import Opaque, Operand, Tensor, constant, is_constant, is_data, known, origins_of

NOT_STEP_BY_STEP = "it does not take every step of a sequence once, in order"
_ENDLESS = range(4 * OPEN_STEPS)
# By the start of their names, in either format. Those that turn may do so only at an end of the loop.
_STRAIGHT = ("add", "and", "logical", "mul", "neg", "not", "or", "select", "sub", "where")
_TURNING = ("equal", "greater", "less", "max", "min")


class Counters:
    """A counter is a carried integer, which must go up by one each time, or a carried truth, which must not change."""

    def __init__(self, loop: LoopOp) -> None:
        self._loop = loop
        scalars = {at: x for at, x in enumerate(loop.initial) if isinstance(x, Tensor) and is_constant(x)}
        self.places = {at for at, x in scalars.items() if x.values.size == 1 and x.values.dtype.kind in "biu"}
        self.places -= loop.unchanged

    def at(self, k: int) -> list[Operand]:
        """Return what the loop carries into iteration k, as far as that is known without the data."""
        values: list[Operand] = []
        for at, value in enumerate(self._loop.initial):
            if at in self.places and (start := known(value).values).dtype.kind != "b":
                values.append(constant(start + k))
            else:
                is_known = at in self.places | self._loop.unchanged
                values.append(value if is_known else Opaque("it stops by the values that it carries"))
        return values

    def count(self, run: RunGraph) -> int:
        """Return the number of iterations. It is a Size if it follows the length of an input."""

        def unmet(k: int) -> list[Tensor]:
            truths = [known(x).as_constant() for x in self._loop.goes_on(run, self.at, k)]
            return [x for x in truths if not x.values.all()]

        count = bisect_left(_ENDLESS, True, key=lambda k: bool(unmet(k)))
        if not 0 < count < len(_ENDLESS):
            raise ModelError(NOT_STEP_BY_STEP)
        reasons = {origin for x in unmet(count) for origin in origins_of(x).flat}
        if None in reasons:
            return count
        if len(reasons) > 1 or not isinstance(reason := reasons.pop(), Positive):
            raise ModelError(NOT_STEP_BY_STEP)
        return size_of(count, symbolic.origin_of(symbolic.add, reason.gap, count))

    def check(self, results: Sequence[Operand], k: int) -> None:
        expected = self.at(k + 1)
        if not all(np.array_equal(results[at].as_constant().values, known(expected[at]).values) for at in self.places):
            raise ModelError(NOT_STEP_BY_STEP)


def check_in_body(
    iteration: Iteration, node: GraphNode, operands: Sequence[Operand | None], results: Sequence[Operand]
) -> None:
    """A counter may only choose the step and the row, and a whole sequence may only be moved."""
    tensors = [x for x in operands if isinstance(x, Tensor)]
    counted = not iteration.counted.isdisjoint(tensors)
    computes = any(map(is_data, results)) and node.kind not in ("move", "join", "lookup")
    if computes and (counted or any(x.time for x in tensors)):
        raise ModelError("inside a loop, it computes with the number of the step, or with a whole sequence")
    if counted and any(map(is_constant, results)):
        iteration.counted.update(results)
        if not iteration.index and not _keeps_pace(iteration, node, tensors):
            raise ModelError("inside a loop, it singles out some of the steps")


def _keeps_pace(iteration: Iteration, node: GraphNode, operands: Sequence[Tensor]) -> bool:
    """Return whether a node that reads a counter is right for all iterations if it is right for the first ones."""
    if node.op.lower().startswith(_TURNING) and len(operands) == 2:
        distances = np.abs(operands[0].values.astype(float) - operands[1].values)
        return not ((distances > 0) & (distances < iteration.count - 1)).any()
    if node.kind in ("move", "lookup") and not iteration.counted.isdisjoint(operands[1:]):  # The counter is an index.
        return operands[0].is_data or bool((np.diff(operands[0].values.ravel()) == 1).all())
    return node.moves or node.op.lower().startswith(_STRAIGHT)
