"""How every benchmark takes a time."""

import multiprocessing
import statistics
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from typing import TypeVar

Result = TypeVar("Result")


def median_seconds(call: Callable[[], object], budget: float = 0.3) -> float:
    call()
    times: list[float] = []
    end = time.perf_counter() + budget
    while len(times) < 3 or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def in_turns(calls: Mapping[str, Callable[[], object]], rounds: int = 5, budget: float = 0.3) -> dict[str, float]:
    """Each call's best median. They take turns, so that a noisy moment can't favour one."""
    medians = [{name: median_seconds(call, budget) for name, call in calls.items()} for _ in range(rounds)]
    return {name: min(row[name] for row in medians) for name in calls}


def fresh_process() -> ProcessPoolExecutor:
    """So that one engine's idle threads and memory can't disturb another."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def in_fresh_process(function: Callable[..., Result], *arguments: object) -> Result:
    with fresh_process() as pool:
        return pool.submit(function, *arguments).result()
