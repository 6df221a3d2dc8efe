"""Reports each stage's time and work after a call."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from lstmext.arrays import Array, State
from lstmext.ir.spec import Spec
from lstmext.ir.summary import name_stage, stage_flops


@dataclass(frozen=True)
class Event:
    name: str
    seconds: float  # the mean over the call's threads
    flops: int  # of the stage's matrix products


Observers = dict["Handle", Callable[[Event], object]]


class Handle:
    def __init__(self, observers: Observers) -> None:
        self._observers = observers

    def remove(self) -> None:
        """Stop observing. Doing so again is harmless."""
        self._observers.pop(self, None)


def observed(
    spec: Spec, observers: Observers, run: Callable[..., tuple[Array, State]], *arguments: Any
) -> tuple[Array, State]:
    """run(*arguments), with an event for each stage that ran."""
    order = spec.running_order
    profile = np.zeros(len(order) + 1, np.int64)  # nanoseconds in that order, then the number of steps in all rows
    y, (h, c) = run(*arguments, profile)
    flops = stage_flops(spec, int(profile[-1]), h.shape[1] if h.ndim == 3 else 1)
    ran = len(order) if y is not None else spec.head_start
    for index, stage in enumerate(spec.stages[:ran]):
        event = Event(f"{index + 1} {name_stage(stage)}", float(profile[order.index(index)]) / 1e9, flops[index])
        for observer in tuple(observers.values()):
            observer(event)
    return y, (h, c)
