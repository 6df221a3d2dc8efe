"""From a spec to the programs that run it, with the savings that take memory or an engine to work out."""

from __future__ import annotations

from typing import NamedTuple

from lstmext.arrays import Array
from lstmext.backends import Engine, make_engine
from lstmext.ir.lowering import lower
from lstmext.ir.lowering.folding import with_scalings_folded
from lstmext.ir.overlapping import halves_of
from lstmext.ir.program import Program
from lstmext.ir.projecting import FEWEST_INPUTS
from lstmext.ir.spec import Spec
from lstmext.ir.tabulating import with_token_tables

ROOM_FOR_TOKENS = 64 << 20  # bytes


class SharedFront(NamedTuple):
    """The engines of a network's `Halves`."""

    front: Engine
    back: Engine
    flops: int  # of one step of the front


def program_of(spec: Spec, room_for_tokens: int = ROOM_FOR_TOKENS, token_tables: bool = True) -> Program:
    """`room_for_tokens` is how much larger the tables of tokens may make the model."""
    stages = with_scalings_folded(spec)
    return lower(spec, with_token_tables(spec, stages, room_for_tokens, _evaluate) if token_tables else stages)


def shared_front_of(spec: Spec, backend: str) -> SharedFront | None:
    """Return the engines, or None if fetching what the front gives would cost as much as computing it."""
    if not (halves := halves_of(spec, with_scalings_folded(spec))):
        return None
    front = _as_it_is(halves.front)
    flops = sum(front.flops(dict.fromkeys(front.clocks, 1)))
    if flops < 2 * FEWEST_INPUTS * sum(one.port.width for one in front.outputs):
        return None
    return SharedFront(make_engine(front, backend), make_engine(_as_it_is(halves.back), backend), flops)


def _as_it_is(spec: Spec) -> Program:
    """Fold nothing more, since that would change the rounding."""
    return lower(spec, [node.stage for node in spec.nodes])


def _evaluate(spec: Spec, x: Array) -> Array:
    """This uses our own kernels, so that a table has the bits that a call would compute."""
    y: Array = make_engine(_as_it_is(spec), "simd").run(x, threads=1, wants_state=False)[0]
    return y
