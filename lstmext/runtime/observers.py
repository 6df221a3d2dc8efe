"""Reports each stage's time and work after a call."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from lstmext.backends import Engine


@dataclass(frozen=True)
class Event:
    name: str
    seconds: float  # the mean over the call's threads
    flops: int  # only the stage's matrix products count


Observers = dict["Handle", Callable[[Event], object]]


class Handle:
    def __init__(self, observers: Observers) -> None:
        self._observers = observers

    def remove(self) -> None:
        """Stop observing. Doing so again is harmless."""
        self._observers.pop(self, None)


def observed(engine: Engine, observers: Observers, x: Any, state: Any, **options: Any) -> tuple[Any, Any]:
    """Call `engine.run`, and then send each observer an event for every stage that ran, except masks."""
    program = engine.signature.program
    profile = np.zeros(len(program.stages) + len(program.clocks), np.int64)
    y, final = engine.run(x, state, profile=profile, **options)
    counts = profile.tolist()
    flops = program.flops(dict(zip(program.clocks, counts[len(program.stages) :], strict=True)))
    for stage, nanoseconds, work in zip(program.stages, counts, flops, strict=False):
        if (y is not None or stage.for_state) and not stage.is_mask:
            event = Event(stage.name, nanoseconds / 1e9, work)
            for observer in tuple(observers.values()):
                observer(event)
    return y, final
