"""Puts each primitive in the earliest pass that can hold it, and moves values between passes as they are needed."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from lstmext import limits
from lstmext.arrays import Array
from lstmext.ir.clocks import ONCE, Clock
from lstmext.ir.program import Buffer, Copy, Part, Pass, Primitive, Read, Recur, Taps, Windows, Write
from lstmext.ir.quantised import Quantised


@dataclass(eq=False)
class OpenPass:
    phase: int
    clock: Clock
    backward: bool
    ops: list[Primitive] = field(default_factory=list)
    fetched: dict[Features, Part] = field(default_factory=dict)

    @property
    def holds_a_cell(self) -> bool:
        return any(isinstance(op, Recur) for op in self.ops)


@dataclass(eq=False)
class FeatureOrigin:
    """Where some features come from: a pass, which stores them only if another pass asks, or a stored buffer."""

    home: OpenPass | None = None
    live: Part | None = None  # their run buffer in `home`
    stored: Part | None = None
    ready: int = 0  # the first phase that may read `stored`
    tokens: Part | None = None  # the input whose tokens choose rows of `stored`
    stage: int | None = None  # the stage that a profile charges for reading them


class Piece(NamedTuple):
    origin: FeatureOrigin
    column: int
    width: int


class Features(NamedTuple):
    """A value as pieces of others, so that slices, joins and repeats copy nothing until something computes on them."""

    clock: Clock
    pieces: tuple[Piece, ...]

    @property
    def width(self) -> int:
        return sum(piece.width for piece in self.pieces)

    @property
    def is_steady(self) -> bool:
        """Return whether it is made of vectors alone, and so is the same at every step."""
        parts = (origin.tokens or origin.live or origin.stored for origin, _, _ in self.pieces)
        return all(part and part.buffer.clock == ONCE for part in parts)

    def placed(self) -> Iterator[tuple[int, Piece]]:
        column = 0
        for piece in self.pieces:
            yield column, piece
            column += piece.width

    def columns(self, first: int, width: int) -> Features:
        pieces = []
        for start, piece in self.placed():
            low, high = max(first, start), min(first + width, start + piece.width)
            pieces += [Piece(piece.origin, piece.column + low - start, high - low)] * (low < high)
        return Features(self.clock, tuple(pieces))

    def split(self) -> list[Features]:
        return [Features(self.clock, (piece,)) for piece in self.pieces]


def side_by_side(clock: Clock, values: Iterable[Features]) -> Features:
    return Features(clock, tuple(piece for value in values for piece in value.pieces))


def in_store(clock: Clock, part: Part, ready: int = 0, **details: Any) -> Features:
    return Features(clock, (Piece(FeatureOrigin(stored=part, ready=ready, **details), 0, part.width),))


class Schedule:
    def __init__(self, dtype: np.dtype[Any]) -> None:
        self.dtype = dtype
        self.stage = 0  # the stage that is being lowered
        self.constants: list[Buffer] = []
        self._passes: dict[tuple[int, Clock, bool], OpenPass] = {}
        self._memory: list[tuple[int, float, float | None]] = []
        self._memory_size = self._held = 0

    def phases(self) -> tuple[tuple[Pass, ...], ...]:
        """Return the passes by phase. Those with cells come first, since they are worth running side by side."""
        phases: dict[int, list[Pass]] = {}
        for one in sorted(self._passes.values(), key=lambda one: (not one.holds_a_cell, one.backward)):
            if one.ops:
                phases.setdefault(one.phase, []).append(Pass(one.clock, one.backward, tuple(one.ops)))
        return tuple(tuple(phases[number]) for number in sorted(phases))

    def constant(self, values: ArrayLike) -> Features:
        array = np.ascontiguousarray(values, self.dtype)
        self._hold([array])
        self.constants.append(Buffer("constant", array.shape[-1], number=len(self.constants), values=array))
        return in_store(ONCE, self.constants[-1].whole)

    def _hold(self, arrays: Iterable[Array | Quantised]) -> None:
        """Count arrays against the limit, since a small file can ask for many tables, or many copies of a matrix."""
        self._held += sum(array.nbytes for array in arrays)
        limits.check("the size in bytes of the weights and tables that its stages use", self._held, limits.MOST_BYTES)

    def remember(self, count: int, initial: float = 0, implied: float | None = None) -> int:
        """Reserve part of each row's memory. `implied` is its value after some steps, if that is always the same."""
        self._memory.append((count, initial, implied))
        self._memory_size += count
        limits.check("the number of values that a row carries", self._memory_size, limits.MOST_MEMORY)
        return self._memory_size - count

    def memory(self) -> tuple[Array, Array | None]:
        counts, initial, implied = ([entry[at] for entry in self._memory] for at in range(3))
        repeats = np.array(counts, np.intp)
        known = None if None in implied else np.array(implied, self.dtype).repeat(repeats)
        return np.array(initial, self.dtype).repeat(repeats), known

    def place(
        self, clock: Clock, values: Iterable[Features] = (), backward: bool | None = None, earliest: int = 0
    ) -> OpenPass:
        """Return the first pass that can compute on these values. `backward` is None if either direction will do."""
        origins = [piece.origin for value in values for piece in value.pieces]
        # Vectors that come straight from the inputs go first, or a sequence would be stored to wait for them.
        phase = max(earliest, int(clock != ONCE), *(one.home.phase if one.home else one.ready for one in origins))
        homes = {one.home for one in origins if one.home and one.home.phase == phase}
        if homes:
            home = homes.pop()
            if not homes and home.clock == clock and backward in (None, home.backward):
                return home
            phase += 1
        return self._passes.setdefault((phase, clock, bool(backward)), OpenPass(phase, clock, bool(backward)))

    def emit(self, where: OpenPass, op: Primitive) -> None:
        owner = op.cell if isinstance(op, Recur) else op
        held = (value.starts if isinstance(value, Windows) else value for value in vars(owner).values())
        self._hold(value for value in held if isinstance(value, np.ndarray | Quantised))
        where.ops.append(replace(op, stage=self.stage))

    def result(self, where: OpenPass, width: int) -> tuple[Part, Features]:
        """Return a new run buffer, and the value that it will hold."""
        part = Buffer("run", width, where.clock).whole
        return part, Features(where.clock, (Piece(FeatureOrigin(where, part), 0, width),))

    def fetch(self, where: OpenPass, value: Features, may_be_constant: bool = False) -> Part:
        """Return the value in one part of a run buffer of this pass."""
        if len(value.pieces) == 1:
            origin, column, width = value.pieces[0]
            if origin.home is where and origin.live:
                return origin.live.columns(column, width)
            if may_be_constant and origin.stored and origin.stored.buffer.role == "constant" and not origin.tokens:
                return origin.stored.columns(column, width)
        if value not in where.fetched:
            target = where.fetched[value] = self.result(where, value.width)[0]
            for start, piece in value.placed():
                if piece.origin.home is where and piece.origin.live:
                    source = piece.origin.live.columns(piece.column, piece.width)
                    self.emit(where, Copy(source, target.columns(start, piece.width)))
                else:
                    self._read(where, piece, target.columns(start, piece.width), where.clock)
        return where.fetched[value]

    def in_one_piece(self, value: Features) -> Features:
        if len(value.pieces) == 1:
            return value
        where = self.place(value.clock, [value])
        return Features(value.clock, (Piece(FeatureOrigin(where, self.fetch(where, value)), 0, value.width),))

    def tap(self, value: Features, clock: Clock, taps: Taps) -> Features:
        """Return a value whose every step holds the steps of `value` that the taps choose, side by side."""
        where = self.place(clock, earliest=max(self._store(piece.origin).ready for piece in value.pieces))
        target, tapped = self.result(where, taps.size * value.width)
        for start, piece in value.placed():
            self._read(where, piece, target.columns(start, piece.width), value.clock, taps=taps, pitch=value.width)
        return tapped

    def cut_into_steps(self, vector: Features, clock: Clock, width: int) -> Features:
        part, ready = self.stored(vector)
        where = self.place(clock, earliest=ready)
        target, steps = self.result(where, width)
        self.emit(where, Read(part.columns(0, width), target, clock, hop=width))
        return steps

    def stored(self, value: Features) -> tuple[Part, int]:
        """Return the part of a stored buffer that holds all of a value, and the first phase that may read it."""
        origin, column, width = value.pieces[0]
        if len(value.pieces) > 1 or origin.tokens:
            buffer = Buffer("between", value.width, value.clock)
            return buffer.whole, self.write(value, buffer)
        part = self._store(origin).stored
        assert part
        return part.columns(column, width), origin.ready

    def write(self, value: Features, buffer: Buffer, step: int | None = None) -> int:
        """Write each piece in the pass that makes it, and return the first phase that may read the buffer."""
        ready = 0
        for (start, _), piece in zip(value.placed(), value.split(), strict=True):
            where = self.place(value.clock, [piece])
            self.emit(where, Write(self.fetch(where, piece), Part(buffer, start, piece.width), step))
            ready = max(ready, where.phase + 1)
        return ready

    def _store(self, origin: FeatureOrigin) -> FeatureOrigin:
        if not origin.stored:
            assert origin.home and origin.live
            origin.stored = Buffer("between", origin.live.width, origin.home.clock).whole
            origin.ready = origin.home.phase + 1
            origin.home.ops.append(Write(origin.live, origin.stored, stage=origin.home.ops[-1].stage))
        return origin

    def _read(self, where: OpenPass, piece: Piece, target: Part, clock: Clock, **options: Any) -> None:
        origin = self._store(piece.origin)
        assert origin.stored
        source, stage = origin.stored.columns(piece.column, piece.width), origin.stage
        where.ops.append(
            Read(source, target, clock, tokens=origin.tokens, stage=self.stage if stage is None else stage, **options)
        )
