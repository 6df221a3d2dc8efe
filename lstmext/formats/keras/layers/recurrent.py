"""The recurrent layers, in one direction or both."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any, cast

from lstmext.errors import ModelError, listed
from lstmext.formats.keras import arithmetic, logic, masks
from lstmext.formats.keras.files import weight_owners
from lstmext.formats.keras.files.config import RECURRENT, layer_of, release
from lstmext.formats.keras.layers.cells import cells_of
from lstmext.formats.keras.layers.settings import Apply, Readers, Reading, Use, unsupported
from lstmext.formats.keras.shaping import expanded, sliced
from lstmext.formats.keras.tensors import Tensor, run_along, vector, with_time
from lstmext.ir.stages import FINAL, Cell, Final, Input, Join, Merge, Recurrent, Reverse, Step, Total

_MERGES: dict[str, Merge] = {"concat": "concat", "sum": "sum", "mul": "multiply", "ave": "average"}


@dataclass(frozen=True)
class _Loop:
    stacks: list[list[Cell]]  # one for each direction
    version: str
    returns_sequences: bool
    returns_state: bool
    zeroes_hidden: bool
    time_axis: int
    unrolled: list[bool]  # for each direction
    merge: Merge | None = "concat"

    def __call__(self, use: Use) -> list[Tensor]:
        x, *given = use.inputs
        if x.rank != 3:
            raise ModelError(f"it needs a sequence, but is given {'a vector' if x.rank < 3 else f'{x.rank} axes'}")
        x = run_along(x, self.time_axis)
        if x.batch != 1 - self.time_axis:
            raise ModelError("it takes the rows of a batch as its features")
        # Keras 3 fills in `mask` only for a call that has no other tensor.
        mask = masks.certain(use.given_mask if given and release(self.version) >= (3,) else use.mask)
        shown = mask and _along_steps(mask, x)
        if shown and self.zeroes_hidden and any(self.unrolled) and release(self.version) >= (3,):
            raise ModelError(
                "it is masked and has unroll=True, so what it gives at a hidden step depends on Keras's back end, "
                "which the file does not record. With unroll=False every back end gives zeros there"
            )
        wants_states = self.returns_state and use.wants_states
        ys, states = self._run(x, shown, self._checked(given, wants_states), wants_states)
        if shown and not self.returns_sequences:
            ys = [self._last_output(y, shown, bool(given)) for y in ys]
        passed = masks.after_a_loop(use.mask_passed(self.version), self.version) if self.returns_sequences else None
        return [replace(y, mask=passed) for y in _merged(ys, self.merge)] + states * wants_states

    def _checked(self, given: list[Tensor], wants_states: bool) -> Iterator[Tensor]:
        count = sum(len(_parts(cell)) for stack in self.stacks for cell in stack)
        if given and (len(given) != count or any(state.rank != 2 for state in given)):
            raise ModelError(f"its initial state must be {count} vectors")
        if (given or wants_states) and max(map(len, self.stacks)) > 1 and release(self.version) < (2, 3):
            raise ModelError("the order of stacked cells' states changed during Keras 2.2, so it is in doubt")
        return iter(given)

    def _run(
        self, x: Tensor, shown: Tensor | None, given: Iterator[Tensor], wants_states: bool
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The output of each direction, or of both merged, and the final states."""
        network, cells = x.network, [cell for stack in self.stacks for cell in stack]
        misplaced = [bool(shown) and self._misplaces_zeros(half) for half in range(len(self.stacks))]
        is_pair = len(cells) == len(self.stacks) == 2 and cells[0].family == cells[1].family and not any(misplaced)
        chains: list[list[tuple[Cell, ...]]] = (
            [[tuple(cells)]] if is_pair else [[(cell,) for cell in stack] for stack in self.stacks]
        )
        merge = self.merge if is_pair and self.merge and not wants_states else "concat"  # or its final h is merged too
        ys, states = [], []
        for half, chain in enumerate(chains):
            node = _unzeroed(x, shown)
            for group in chain:
                starts = _starts(group, given)
                # Keras flips the second direction's output whichever way it read, so a swapped pair comes out reversed.
                is_reversed = group is chain[-1] and self.returns_sequences and cells[0].backward
                stage = Recurrent(group, merge, is_reversed, starts=cast("Any", "".join(starts)))
                zeroes = self.zeroes_hidden and not misplaced[half]
                stage = replace(stage, masked="zero" if zeroes else "repeat") if shown else stage
                node = network.add(stage, node, *([shown.node] if shown else []), *starts.values())
                states += _final_states(x, node, stage) if wants_states else []
            if shown and misplaced[half]:
                node = network.add(Join("where"), node, network.add(Reverse(), shown.node) if half else shown.node)
            y = x.holding(node, (1, 1, stage.output_size))
            y = y if self.returns_sequences else vector(x.network, network.add(FINAL, node))
            ys += [y] if merge == self.merge else _cut(y, stage.widths("h"))
        return ys, states

    def _misplaces_zeros(self, half: int) -> bool:
        """TensorFlow zeroes an unrolled backward layer's outputs, as they were made, by the mask in forward order."""
        return self.unrolled[half] and self.stacks[half][0].backward and self.zeroes_hidden and self.returns_sequences

    def _last_output(self, final: Tensor, shown: Tensor, was_started: bool) -> Tensor:
        """It is the final h, except where Keras's output is zeros."""
        if not self.zeroes_hidden and not was_started:
            return final
        stage = Step(0 if self.stacks[0][0].backward else -1) if self.zeroes_hidden else Total("max")
        return logic.where(vector(shown.network, shown.network.add(stage, shown.node)), final)


def _parts(cell: Cell) -> str:
    return "hc" if cell.kind == "lstm" else "h"


def _cut(y: Tensor, widths: list[int]) -> list[Tensor]:
    return [sliced(y, -1, slice(start, stop)) for start, stop in pairwise(accumulate(widths, initial=0))]


def _along_steps(mask: Tensor, x: Tensor) -> Tensor:
    mask = logic.truth(expanded(mask, -1) if mask.rank == 2 else mask)
    if mask.rank != 3 or mask.size(2) != 1 or mask.batch != x.batch or x.time is None:
        raise ModelError("its mask must have one value for each step")
    mask = with_time(mask, x.time)
    if x.steps and mask.steps not in (None, x.steps):
        raise ModelError(f"its mask has {mask.steps} steps, but its input has {x.steps}")
    return mask.holding(mask.flat(), (1, 1, 1))


def _unzeroed(x: Tensor, shown: Tensor | None) -> int:
    """Masking need not zero the steps that a cell skips."""
    stage, reads = x.network.nodes[node := x.flat()]
    is_zeroing = shown and stage == Join("where") and reads[1] == shown.node
    return reads[0] if is_zeroing and x.network.values[reads[0]] == x.network.values[node] else node


def _starts(cells: tuple[Cell, ...], given: Iterator[Tensor]) -> dict[str, int]:
    """The nodes of the h and c that the network computes. Those that are only inputs are left to `state`."""
    by_part: dict[str, list[Tensor]] = {}
    for part, state in zip("".join(map(_parts, cells)), given, strict=False):
        by_part.setdefault(part, []).append(state)
    computed = {}
    for part, states in by_part.items():
        network, nodes = states[0].network, {state.node for state in states}
        are_inputs = all(isinstance(network.nodes[node].stage, Input) for node in nodes)
        if are_inputs and not nodes & network.roles.data:
            network.states |= nodes
        else:
            computed[part] = arithmetic.concatenated(states, 1).flat()
    return computed


def _final_states(x: Tensor, node: int, stage: Recurrent) -> list[Tensor]:
    parts = [Final("h"), Final("c")][: len(_parts(stage.cells[0]))]
    by_part = [_cut(vector(x.network, x.network.add(final, node)), stage.widths(final.part)) for final in parts]
    return [replace(state, is_state=True) for of_cell in zip(*by_part, strict=True) for state in of_cell]


def _merged(ys: list[Tensor], merge: Merge | None) -> list[Tensor]:
    if len(ys) == 1 or merge is None:
        return ys
    if merge == "concat":
        return [arithmetic.concatenated(ys, -1)]
    y = arithmetic.join("multiply" if merge == "multiply" else "add", *ys)
    return [arithmetic.join("multiply", y, 0.5) if merge == "average" else y]


def _one_way(reading: Reading) -> _Loop:
    backward = bool(reading.get("go_backwards", False))
    cells = [replace(cell, backward=backward) for cell in cells_of(reading)]
    reading.width = cells[0].input_size
    state, zeros, time_major = (
        bool(reading.get(key, 0)) for key in ("return_state", "zero_output_for_mask", "time_major")
    )
    sequences, unrolled = bool(reading.get("return_sequences")), bool(reading.get("unroll", False))
    return _Loop([cells], reading.version, sequences, state, zeros, int(not time_major), [unrolled])


def _bidirectional(reading: Reading) -> Apply:
    halves = [layer_of(reading.get("layer")), layer_of(reading.get("backward_layer", None) or reading.get("layer"))]
    if other := [half.kind for half in halves if half.kind not in RECURRENT[:-1]]:
        raise unsupported(f"Bidirectional({other[0]})")
    if (mode := reading.get("merge_mode")) is not None and mode not in _MERGES:
        raise unsupported(f"merge_mode={mode!r}", f"; these are: {listed(_MERGES)}")
    loops = []
    for half, weights in zip(halves, reading.layer.weights.halves(), strict=True):
        weight_owners.hand_down(half, weights, reading.version)
        loops.append(_one_way(inner := Reading(half, reading.version)))
        inner.finish()
    first, second = (loop.stacks[0] for loop in loops)
    reading.width = first[0].input_size
    return replace(
        loops[0],
        stacks=[first, [replace(cell, backward=not first[0].backward) for cell in second]],
        zeroes_hidden=loops[0].returns_sequences and release(reading.version) >= (2,),
        unrolled=[loop.unrolled[0] for loop in loops],
        merge=_MERGES.get(mode),
    )


READERS: Readers = {**dict.fromkeys(RECURRENT, _one_way), "Bidirectional": _bidirectional}
