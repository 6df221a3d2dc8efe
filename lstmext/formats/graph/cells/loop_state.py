"""Proves that what a loop carries is its cells' state, maybe under a mask, and puts recurrent layers in their place."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from lstmext.arrays import Array
from lstmext.errors import ModelError
from lstmext.formats.graph.cells.equations import CellEquations, cells_among, plain_rnn
from lstmext.formats.graph.cells.probing import EXTREME, Probe, checked
from lstmext.formats.graph.cells.replay import NO_CELL, Replay
from lstmext.formats.trace.broadcasting import with_rows
from lstmext.formats.trace.evaluation import is_flag
from lstmext.formats.trace.network import NODE_STRIDE, Iteration, Network, places_in
from lstmext.formats.trace.ops.recurrent import AddLayer, layer_over
from lstmext.formats.trace.sizes import Span
from lstmext.formats.trace.tensors import Opaque, Operand, Tensor, is_given, is_zero
from lstmext.ir import stages
from lstmext.ir.stages import LAST, Cell, Recurrent, Step

_NONE = -1  # This stands where there is no id.


class LoopState(NamedTuple):
    stand_in: Tensor
    next: Tensor
    initial: Operand


class _Proven(NamedTuple):
    found: CellEquations
    cell: Cell
    x: Array
    h: Array


class _PassThrough:
    """Finds which of the cells' results, or of the stand-ins, some features merely pass on. Random values show it."""

    def __init__(self, network: Network, cells: Sequence[CellEquations], stand_ins: Array, mask: int | None) -> None:
        results = [ids for found in cells for ids in (found.new_h, found.new_c) if ids is not None]
        self._ids = np.concatenate([stand_ins, *results])
        self._probes = [Probe(network, [self._ids], EXTREME) for _ in range(2)]
        for value, probe in enumerate(self._probes):
            if mask is not None:
                probe.hold(mask, value)

    def invert(self) -> None:
        """Take the mask to be 1 where a step is masked."""
        self._probes.reverse()

    def __call__(self, ids: Array, is_kept: bool = True) -> Array:
        probe = self._probes[is_kept]
        known = dict(zip(map(tuple, probe(self._ids).T.tolist()), self._ids.tolist(), strict=True))
        return np.array([known.get(tuple(column), _NONE) for column in probe(ids.ravel()).T.tolist()], np.int64)

    def is_zero_where_masked(self, ids: Array) -> bool:
        """Return whether these features are zeros at a masked step."""
        return not self._probes[False](ids.ravel()).any()


class RolledLoop:
    """A loop's body, in which each cell has been replaced by a recurrent layer."""

    def __init__(
        self,
        network: Network,
        carried: Sequence[LoopState],
        outputs: Sequence[Tensor],
        iteration: Iteration,
        time: Span,
        add: AddLayer,
    ) -> None:
        self._network, self._carried, self._turn, self._time, self._add = network, carried, iteration, time, add
        self._old = np.concatenate([np.zeros(0, np.int64), *(one.stand_in.values.ravel() for one in carried)])
        self._finals: dict[int, int] = {}  # This maps each state that the last iteration leaves to its layer's own.
        ends = [*(one.next for one in carried), *outputs]
        body = network.builder.ancestors((place for x in ends for place in places_in(x.values)), self._turn.read)
        states = set(places_in(self._old))
        cells = [found for found in cells_among(network, body) if states.intersection(places_in(found.operands))]
        cells = cells or list(self._plain_rnns(body, states))[-1:]
        self._mask = self._find_mask(cells)
        self._wiring = _PassThrough(network, cells, self._old, self._mask)
        if self._mask is not None and not any(np.isin(self._wiring(x.values), cells[0].new_h).any() for x in ends):
            self._wiring.invert()
            self._mask = network.add(stages.Scale(-np.ones(1), np.ones(1)), self._mask)
        self._nexts = {
            old: new
            for one in self._carried
            if one.stand_in.values.size == one.next.values.size
            for old, new in zip(one.stand_in.values.ravel().tolist(), one.next.values.ravel().tolist(), strict=True)
        }
        self._proven = list(map(self._prove, cells))
        self._repeats = self._mask is not None and not any(self._wiring.is_zero_where_masked(x.values) for x in ends)
        layers = {proven.found.place: partial(self._layer, proven) for proven in self._proven}
        self._replay = Replay(network, body, states, layers)

    def sequence(self, ids: Array) -> Array:
        """Return the ids that give these features at every step."""
        if self._mask is None:
            return self._replay(ids)
        unmasked = self._wiring(ids)
        if not np.isin(unmasked, self._proven[0].found.new_h).all() or not self._holds(ids, unmasked):
            raise ModelError("at a masked step, it gives neither zeros nor the output before")
        return self._replay(unmasked).reshape(ids.shape)

    def final(self, ids: Array) -> Array:
        """Return the ids that give these features after the last step."""
        if self._finals.keys() >= set(features := ids.ravel().tolist()):
            return np.array([self._finals[one] for one in features]).reshape(ids.shape)
        last = Step(0) if self._turn.backward else LAST
        return self._network.mapped(self.sequence(ids), lambda place: self._network.step(last, place))

    def _plain_rnns(self, body: Iterable[int], states: set[int]) -> Iterator[CellEquations]:
        for place in sorted(body):
            found = isinstance(self._network.stage(place), stages.Activation) and plain_rnn(self._network, place)
            if found and states.intersection(places_in(found.operands)):
                yield found

    def _find_mask(self, cells: Sequence[CellEquations]) -> int | None:
        """Return the sequence that decides, after a cell has run, whether its new state is kept."""
        results = {
            place for one in cells for ids in (one.new_h, one.new_c) if ids is not None for place in places_in(ids)
        }
        nexts = (place for one in self._carried for place in places_in(one.next.values))
        read = set(map(self._unscaled, self._turn.read))
        masks = self._network.builder.ancestors(nexts, read | results) & read
        if not cells or not masks:
            return None
        if len(masks) > 1 or len(cells) > 1 or len(self._network.ids(mask := masks.pop())) > 1:
            raise ModelError(NO_CELL)
        if not is_flag(self._network.builder, mask):
            raise ModelError("it blends the old state with the new, by something that is not a mask of 0 and 1")
        return mask

    def _unscaled(self, place: int) -> int:
        """Look past any scalings, since a negation in the body may have been merged with one before the loop."""
        while isinstance(self._network.stage(place), stages.Scale):
            (place,) = self._network.reads(place)
        return place

    def _next(self, ids: Array) -> Array:
        if not self._nexts.keys() >= set(ids.tolist()):
            raise ModelError(NO_CELL)
        return np.array([self._nexts[old] for old in ids.tolist()], np.int64)

    def _prove(self, found: CellEquations) -> _Proven:
        candidates = np.intersect1d(found.operands, self._old)
        becomes = self._wiring(self._next(candidates))
        h = candidates[np.argsort(becomes)][np.isin(np.sort(becomes), found.new_h)]
        if not (reading := checked(self._network, found, h)):
            raise ModelError(NO_CELL)
        for old, new in ((h, found.new_h), (found.c, found.new_c)):
            if old is not None and new is not None:
                is_kept = self._mask is None or np.array_equal(self._wiring(self._next(old), is_kept=False), old)
                if not is_kept or not np.array_equal(self._wiring(self._next(old)), new):
                    raise ModelError(NO_CELL)
        return _Proven(found, *reading, h)

    def _holds(self, ids: Array, unmasked: Array) -> bool:
        """Return whether a masked step gives what the layer does: zeros, or the last output, which starts as zeros."""
        if not self._repeats:
            return self._wiring.is_zero_where_masked(ids)
        held = self._wiring(ids, is_kept=False)
        if not np.isin(held, self._old).all() or not np.array_equal(self._wiring(self._next(held)), unmasked):
            return False
        initial, is_state = self._initial(held), np.isin(held, self._proven[0].h).any()
        stays = np.array_equal(self._wiring(self._next(held), is_kept=False), held)
        return stays and (is_zero(initial) or (is_given(initial) and not is_state))

    def _initial(self, ids: Array) -> Operand:
        """Return what these stand-ins hold before the first iteration, as (rows, features)."""
        (place, *others) = places_in(ids)
        initial = next(one.initial for one in self._carried if places_in(one.stand_in.values) == [place])
        if others:
            raise ModelError(NO_CELL)
        if isinstance(initial, Opaque):
            return initial
        x = with_rows(initial, -2, self._network) if initial.is_data else initial
        values = np.moveaxis(np.atleast_2d(x.values), -2, 0)
        rows = values if values.strides[0] else values[:1]  # A state for any number of rows is kept once.
        picked = np.broadcast_to(rows.reshape(len(rows), -1)[:, ids % NODE_STRIDE], (len(values), len(ids)))
        return Tensor(picked, (x.spans[-2] if x.ndim > 1 else (), ()), x.is_data, x.home)

    def _layer(self, proven: _Proven, replay: Replay) -> int:
        found = proven.found
        state = self._initial(proven.h), None if found.c is None else self._initial(found.c)
        layer = Recurrent((proven.cell,), masked=None if self._mask is None else "repeat" if self._repeats else "zero")
        operator = layer_over(self._network, layer, replay(proven.x), self._time, self._turn.backward, state)
        y, *finals = self._add(replace(operator, mask=self._mask))
        for old, final in zip((proven.h, found.c), finals, strict=True):
            if old is not None:
                self._finals |= zip(self._next(old).tolist(), final.values.ravel().tolist(), strict=True)
        return y.node()
