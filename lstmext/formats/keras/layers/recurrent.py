"""The recurrent layers, in one direction or both."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, cast

from lstmext.errors import ModelError, listed
from lstmext.formats.keras import masks
from lstmext.formats.keras.calls import Context, Forward, LayerCall
from lstmext.formats.keras.files import weight_owners
from lstmext.formats.keras.files.config import RECURRENT, layer_of, release
from lstmext.formats.keras.layers.cells import cells_of
from lstmext.formats.keras.layers.settings import Readers, Settings, unsupported
from lstmext.formats.keras.masks import KerasTensor
from lstmext.formats.trace import time_axis
from lstmext.formats.trace.broadcasting import with_rows
from lstmext.formats.trace.network import Network
from lstmext.formats.trace.ops import array
from lstmext.formats.trace.ops.elementwise import combine
from lstmext.formats.trace.sizes import Axis
from lstmext.formats.trace.tensors import Tensor, output_of
from lstmext.ir.stages import FINAL, Cell, Final, Join, Merge, Recurrent, Reverse, Stage, Step, Total
from lstmext.records import record

_MERGES: dict[str, Merge] = {"concat": "concat", "sum": "sum", "mul": "multiply", "ave": "average"}


@record(frozen=True)
class _Loop:
    stacks: list[list[Cell]]  # Each direction has a stack, and an entry in `unrolled`.
    version: str
    returns_sequences: bool
    returns_state: bool
    zeroes_masked: bool
    time_axis: int
    unrolled: list[bool]
    merge: Merge | None = "concat"

    def __call__(self, call: LayerCall) -> list[KerasTensor]:
        x, *given = (one.tensor for one in call.inputs)
        if x.ndim != 3:
            raise ModelError(f"it needs a sequence, but is given {'a vector' if x.ndim < 3 else f'{x.ndim} axes'}")
        x = time_axis.forwards(call.context.run_along(x, self.time_axis))
        if x.labels(1 - self.time_axis) != [Axis.BATCH] or x.values.size != x.size(2):
            raise ModelError("it takes the rows of a batch as its features")
        # Keras 3 fills in `mask` only for a call that has no other tensor.
        mask = masks.certain(call.given_mask if given and release(self.version) >= (3,) else call.mask)
        kept = _mask_node(mask, x, self.time_axis) if mask else None
        if mask and self.zeroes_masked and any(self.unrolled) and release(self.version) >= (3,):
            raise ModelError(
                "it is masked and has unroll=True, so what it gives at a masked step depends on Keras's back end, "
                "which the file does not record. With unroll=False every back end gives zeros there"
            )
        wants_states = self.returns_state and call.wants_states
        ys, states = self._run(call.context, x, kept, self._checked(given, wants_states), wants_states)
        if kept is not None and not self.returns_sequences:
            ys = [self._last_output(y, kept, bool(given)) for y in ys]
        passed = masks.after_a_loop(call.mask_passed(self.version), self.version) if self.returns_sequences else None
        return [
            *(KerasTensor(y, passed) for y in _merged(ys, self.merge)),
            *(KerasTensor(y, None, True) for y in states),
        ]

    def _checked(self, given: list[Tensor], wants_states: bool) -> Iterator[Tensor]:
        count = sum(len(_parts(cell)) for stack in self.stacks for cell in stack)
        if given and (len(given) != count or any(state.ndim != 2 for state in given)):
            raise ModelError(f"its initial state must be {count} vectors")
        if (given or wants_states) and max(map(len, self.stacks)) > 1 and release(self.version) < (2, 3):
            raise ModelError("the order of stacked cells' states changed during Keras 2.2, so it is in doubt")
        return iter(given)

    def _run(
        self, context: Context, x: Tensor, mask: int | None, given: Iterator[Tensor], wants_states: bool
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Return the output of each direction, or of both merged, and the final states if they are wanted."""
        network, cells = x.network, [cell for stack in self.stacks for cell in stack]
        misplaced = [mask is not None and self._misplaces_zeros(half) for half in range(len(self.stacks))]
        is_pair = len(cells) == len(self.stacks) == 2 and cells[0].family == cells[1].family and not any(misplaced)
        chains: list[list[tuple[Cell, ...]]] = (
            [[tuple(cells)]] if is_pair else [[(cell,) for cell in stack] for stack in self.stacks]
        )
        # A stage that merged the two directions would merge their final h too.
        merge = self.merge if is_pair and self.merge and not wants_states else "concat"
        ys, states = [], []
        for half, chain in enumerate(chains):
            node = _unzeroed(x, mask)
            for group in chain:
                starts = _starts(context, group, given)
                # Keras flips the second direction's output whichever way it read, so a swapped pair comes out reversed.
                is_reversed = group is chain[-1] and self.returns_sequences and cells[0].backward
                stage = Recurrent(group, merge, is_reversed, starts=cast("Any", "".join(starts)))
                if mask is not None:
                    stage = replace(stage, masked="zero" if self.zeroes_masked and not misplaced[half] else "repeat")
                node = network.add(stage, node, *([] if mask is None else [mask]), *starts.values())
                states += _final_states(network, node, stage) if wants_states else []
            if mask is not None and misplaced[half]:
                node = network.add(Join("where"), node, network.add(Reverse(), mask) if half else mask)
            y = replace(x, values=network.ids(node)[None, None], is_integer=False)
            y = y if self.returns_sequences else _vector(network, FINAL, node)
            ys += [y] if merge == self.merge else array.split(y, -1, stage.widths("h"))
        return ys, states

    def _misplaces_zeros(self, half: int) -> bool:
        """TensorFlow zeroes an unrolled backward layer's outputs, as they were made, by the mask in forward order."""
        return self.unrolled[half] and self.stacks[half][0].backward and self.zeroes_masked and self.returns_sequences

    def _last_output(self, final: Tensor, mask: int, was_started: bool) -> Tensor:
        """Without return_sequences, the output is the final h, except where Keras gives zeros."""
        if not self.zeroes_masked and not was_started:
            return final
        stage = Step(0 if self.stacks[0][0].backward else -1) if self.zeroes_masked else Total("max")
        return combine("where", final, _vector(final.network, stage, mask))


def _parts(cell: Cell) -> str:
    return "hc" if cell.kind == "lstm" else "h"


def _vector(network: Network, stage: Stage, read: int) -> Tensor:
    return output_of(network, network.add(stage, read), network.batch)


def _mask_node(mask: Tensor, x: Tensor, axis: int) -> int:
    mask = masks.truth(mask.unsqueeze([-1]) if mask.ndim == 2 else mask)
    if mask.ndim != 3 or mask.size(2) != 1 or mask.labels(axis) == [Axis.BATCH]:
        raise ModelError("its mask must have one value for each step")
    mask = time_axis.forwards(time_axis.with_time(with_rows(mask, 1 - axis, x.network), axis))
    if mask.size(axis) != x.size(axis) and not (mask.spans[axis][0].open or x.spans[axis][0].open):
        raise ModelError(f"its mask has {mask.size(axis)} steps, but its input has {x.size(axis)}")
    return mask.sequence()


def _unzeroed(x: Tensor, mask: int | None) -> int:
    """Masking need not zero the steps that a cell skips."""
    builder, node = x.network.builder, x.sequence()
    stage, reads = builder.nodes[node]
    is_zeroing = stage == Join("where") and reads[1] == mask
    return reads[0] if is_zeroing and builder.values[reads[0]] == builder.values[node] else node


def _starts(context: Context, cells: tuple[Cell, ...], given: Iterator[Tensor]) -> dict[str, int]:
    """Return the nodes of the h and c that the network computes. Those that are only inputs are left to `state`."""
    by_part: dict[str, list[Tensor]] = {}
    for part, state in zip("".join(map(_parts, cells)), given, strict=False):
        by_part.setdefault(part, []).append(with_rows(time_axis.flattened(state), 0, context.network))
    computed = {}
    for part, states in by_part.items():
        places = {state.node() for state in states}
        inputs = context.inputs_among(places)
        if len(inputs) == len(places) and not inputs & context.data:
            context.states |= inputs
        else:
            computed[part] = array.concatenate(states, 1).node()
    return computed


def _final_states(network: Network, node: int, stage: Recurrent) -> list[Tensor]:
    parts = [Final("h"), Final("c")][: len(_parts(stage.cells[0]))]
    by_part = [array.split(_vector(network, final, node), 1, stage.widths(final.part)) for final in parts]
    return [state for of_cell in zip(*by_part, strict=True) for state in of_cell]


def _merged(ys: list[Tensor], merge: Merge | None) -> list[Tensor]:
    if len(ys) == 1 or merge is None:
        return ys
    if merge == "concat":
        return [array.concatenate(ys, -1)]
    y = combine("multiply" if merge == "multiply" else "add", *ys)
    return [combine("multiply", y, 0.5) if merge == "average" else y]


def _one_way(settings: Settings) -> _Loop:
    backward = bool(settings.get("go_backwards", False))
    cells = [replace(cell, backward=backward) for cell in cells_of(settings)]
    settings.width = cells[0].input_size
    state, zeros, time_major = (
        bool(settings.get(key, 0)) for key in ("return_state", "zero_output_for_mask", "time_major")
    )
    sequences, unrolled = bool(settings.get("return_sequences")), bool(settings.get("unroll", False))
    return _Loop([cells], settings.version, sequences, state, zeros, int(not time_major), [unrolled])


def _bidirectional(settings: Settings) -> Forward:
    halves = [layer_of(settings.get("layer")), layer_of(settings.get("backward_layer", None) or settings.get("layer"))]
    if other := [half.kind for half in halves if half.kind not in RECURRENT[:-1]]:
        raise unsupported(f"Bidirectional({other[0]})")
    if (mode := settings.get("merge_mode")) is not None and str(mode) not in _MERGES:
        raise unsupported(f"merge_mode={mode!r}", f"; these are: {listed(_MERGES)}")
    loops = []
    for half, weights in zip(halves, settings.layer.weights.halves(), strict=True):
        weight_owners.hand_down(half, weights, settings.version)
        loops.append(_one_way(inner := Settings(half, settings.version)))
        inner.finish()
    first, second = (loop.stacks[0] for loop in loops)
    settings.width = first[0].input_size
    return replace(
        loops[0],
        stacks=[first, [replace(cell, backward=not first[0].backward) for cell in second]],
        zeroes_masked=loops[0].returns_sequences and release(settings.version) >= (2,),
        unrolled=[loop.unrolled[0] for loop in loops],
        merge=_MERGES.get(mode),
    )


READERS: Readers = {**dict.fromkeys(RECURRENT, _one_way), "Bidirectional": _bidirectional}
