"""What a model carries from one call to the next."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from lstmext.arrays import Array
from lstmext.model import _unpickle_state


class State(tuple[Array, Array]):
    """The pair (h, c), and all else that the next call needs to carry on exactly.

    A plain pair, such as `tuple(state)`, starts a new sequence from that h and c.
    """

    memory: Array | None = None  # (B, M), even for one sequence; it holds things such as a convolution's history
    has_ended: bool = False  # the results rested on the end of the sequence, so no call can carry on from it

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle_state, (tuple(self),), vars(self)


def state_of(parts: Sequence[Any], has_ended: bool = False) -> State:
    """Make a State from h, c and maybe the memory."""
    state = State(parts[:2])
    if len(parts) > 2:
        state.memory = parts[2]
    if has_ended:
        state.has_ended = True
    return state


def parts_of(state: State) -> tuple[Array, ...]:
    return tuple(state) if state.memory is None else (*state, state.memory)
