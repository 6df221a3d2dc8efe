"""Convolution and pooling: gather each window's steps or positions side by side, and then multiply or reduce them."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lstmext.arrays import Array
from lstmext.ir.clocks import Clock, fixed
from lstmext.ir.lowering import emitting
from lstmext.ir.lowering.scheduling import Features, Schedule
from lstmext.ir.program import Anchor, Recall, Taps
from lstmext.ir.stages import Convolution, Pool, Window


class _Windows(NamedTuple):
    """Window g starts at column g * hop of the features."""

    features: Features
    groups: int
    hop: int


def convolve(schedule: Schedule, stage: Convolution, x: Features, clock: Clock) -> Features:
    features, groups, hop = _windows(schedule, stage.window, x, clock, 0)
    return emitting.multiply(schedule, features, stage.weights, stage.bias, groups, hop)


def pool(schedule: Schedule, stage: Pool, x: Features, clock: Clock) -> Features:
    window = stage.window

    def reduced(value: Features, over: Window, fill: float) -> Features:
        features, groups, hop = _windows(schedule, over, value, clock, fill)
        channels = value.width // (over.positions or 1)
        return emitting.reduce_groups(schedule, features, stage.operation, over.size, channels, groups, hop)

    if stage.operation == "max":
        return reduced(x, window, -math.inf)
    sums = reduced(x, window, 0)
    if not window.may_pad or (stage.counts_padding and window.overhang <= 0):
        counts = schedule.constant([window.size])
    elif window.positions:
        counts = schedule.constant(_counts(stage, window.positions).repeat(x.width // window.positions))
    else:  # pool a sequence of ones to get the counts; padding that counts is made part of that sequence
        counted = window.before + window.after if stage.counts_padding else 0
        ones = schedule.constant([1])._replace(clock=x.clock.then(counted))
        counts = reduced(
            ones, replace(window, before=0, after=window.overhang, padding="given") if counted else window, 0
        )
    return emitting.combine(schedule, "divide", sums, counts)


def _counts(stage: Pool, positions: int) -> Array:
    window = stage.window
    taps = _taps(window, positions) - window.ends(positions)[0]
    low, high = (-window.before, positions + window.after) if stage.counts_padding else (0, positions)
    return np.asarray(((taps >= low) & (taps < high)).sum(axis=1))


def _taps(window: Window, positions: int) -> Array:
    """Return each window's positions, counted from the start of the padding, as (windows, size)."""
    places = np.arange(window.clock(fixed(positions)).offset)
    return places[:, None] * window.stride + np.arange(window.size) * window.dilation


def _windows(schedule: Schedule, window: Window, x: Features, clock: Clock, fill: float) -> _Windows:
    if window.positions:
        return _inside_a_step(schedule, window, window.positions, x, fill)
    if window.reach == "step":
        return _Windows(x, 1, 0)
    if window.reach == "past":
        where = schedule.place(x.clock, [x], backward=False)
        source = schedule.fetch(where, x)
        target, recalled = schedule.result(where, window.size * x.width)
        memory = schedule.remember((window.span - 1) * x.width, fill)
        schedule.emit(where, Recall(source, target, window.size, window.dilation, memory))
        return _Windows(recalled, 1, 0)
    anchor: Anchor = window.padding if window.padding == "same" or window.padding == "same_lower" else "start"
    taps = Taps(window.size, window.stride, window.dilation, -window.before, anchor, fill)
    return _Windows(schedule.tap(x, clock, taps), 1, 0)


def _inside_a_step(schedule: Schedule, window: Window, positions: int, x: Features, fill: float) -> _Windows:
    channels, taps = x.width // positions, _taps(window, positions)
    before, after = (max(0, end) * channels for end in window.ends(positions))
    first, last = ([schedule.constant(np.full(count, fill))] if count else [] for count in (before, after))
    padded = emitting.concatenate(schedule, [*first, x, *last])
    cropped = max(0, -window.ends(positions)[0]) * channels
    if window.dilation == 1 or window.size == 1:
        return _Windows(padded.columns(cropped, padded.width - cropped), len(taps), window.stride * channels)
    indices = cropped + taps[..., None] * channels + np.arange(channels)
    return _Windows(emitting.select(schedule, padded, indices.ravel()), len(taps), window.size * channels)
