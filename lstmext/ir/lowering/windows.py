"""Convolution and pooling: put a window's steps side by side, and list where in them each of its taps lies."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lstmext.arrays import Array
from lstmext.ir.clocks import Clock
from lstmext.ir.lowering import emitting
from lstmext.ir.lowering.scheduling import Features, Schedule
from lstmext.ir.program import Anchor, Recall, Taps, Windows
from lstmext.ir.quantised import Quantised
from lstmext.ir.stages import Convolution, Pool, Window

FEWEST_OUTPUTS_OF_A_GROUP = 8  # A product with fewer would leave most of its lanes idle.


def convolve(schedule: Schedule, stage: Convolution, x: Features, clock: Clock) -> Features:
    outputs, channels = len(stage.weights) // stage.groups, stage.weights.shape[2]
    if stage.groups > 1 and outputs < FEWEST_OUTPUTS_OF_A_GROUP and not isinstance(stage.weights, Quantised):
        return _depthwise(schedule, stage, x, clock)
    steps, starts = _over_time(schedule, stage.window, x, clock, 0), _positions(stage.windows) * stage.channels
    steps, parts = schedule.in_one_piece(steps) if stage.groups > 1 else steps, []
    for group in range(stage.groups):
        own = slice(group * outputs, (group + 1) * outputs)
        windows = Windows(np.where(starts < 0, -1, starts + group * channels), channels)
        bias = None if stage.bias is None else stage.bias[own]
        parts.append(emitting.multiply(schedule, steps, stage.weights[own], bias, windows))
    y = emitting.concatenate(schedule, parts)
    return emitting.select(schedule, y, np.arange(y.width).reshape(stage.groups, -1, outputs).swapaxes(0, 1).ravel())


def _depthwise(schedule: Schedule, stage: Convolution, x: Features, clock: Clock) -> Features:
    """Give each output a copy of its group's channels. Each of those is then one more tap of a depthwise window."""
    outputs, _, channels = stage.weights.shape
    by_output = np.arange(x.width).reshape(-1, stage.groups, channels).repeat(outputs // stage.groups, axis=1)
    copies = emitting.select(schedule, x, by_output.swapaxes(1, 2).ravel())
    positions = _positions(stage.windows)[..., None]
    starts = np.where(positions < 0, -1, (positions * channels + np.arange(channels)) * outputs)
    bias = np.zeros(outputs, schedule.dtype) if stage.bias is None else stage.bias
    weights = np.vstack([bias, stage.weights.reshape(outputs, -1).T])
    steps = _over_time(schedule, stage.window, copies, clock, 0)
    return emitting.channelwise(schedule, steps, "sum", Windows(starts.reshape(len(starts), -1), outputs), weights)


def pool(schedule: Schedule, stage: Pool, x: Features, clock: Clock) -> Features:
    """Pool inside each step first, so that less is stored for the window over time."""
    if inside := stage.inside:
        channels, positions = x.width // stage.positions, _positions(inside)
        x = emitting.channelwise(schedule, x, stage.operation, Windows(np.maximum(positions * channels, -1), channels))
        if stage.operation == "mean":
            counts = _counts(inside, stage.counts_padding)
            counts = counts[:1] if (counts == counts[0]).all() else counts.repeat(channels)
            x = emitting.combine(schedule, "divide", x, schedule.constant(counts))
    return x if stage.window.positions else _pool_over_time(schedule, stage, x, clock)


def _pool_over_time(schedule: Schedule, stage: Pool, x: Features, clock: Clock) -> Features:
    window = stage.window

    def reduced(value: Features, over: Window) -> Features:
        steps = _over_time(schedule, over, value, clock, -math.inf if stage.operation == "max" else 0)
        return emitting.reduce(schedule, steps, "max" if stage.operation == "max" else "sum", over.size, value.width)

    result = reduced(x, window)
    if stage.operation == "max":
        return result
    if not window.may_pad or (stage.counts_padding and window.overhang <= 0):
        counts = schedule.constant([window.size])
    else:  # Pool a sequence of ones to get the counts. Padding that counts is made part of that sequence.
        counted = window.before + window.after if stage.counts_padding else 0
        ones = schedule.constant([1])._replace(clock=x.clock.then(counted))
        counts = reduced(ones, replace(window, before=0, after=window.overhang, padding="given") if counted else window)
    return emitting.combine(schedule, "divide", result, counts)


def _taps(window: Window) -> Array:
    """Return the places along its axis that a window reads, as (results, size). Over time, they are its own steps."""
    if not window.positions:
        return np.arange(window.size)[None]
    starts = np.arange(window.results) * window.stride - window.ends(window.positions)[0]
    return starts[:, None] + np.arange(window.size) * window.dilation


def _positions(windows: Sequence[Window]) -> Array:
    """Return the positions that the windows read together, as (results, taps). Padding is negative."""
    positions = np.zeros((1, 1), np.int64)
    for window in windows:
        outer, own, size = positions[:, None, :, None], _taps(window)[:, None], window.positions or window.size
        both = np.where((outer >= 0) & (own >= 0) & (own < size), outer * size + own, -1)
        positions = both.reshape(len(outer) * len(own), -1)
    return positions


def _counts(windows: Sequence[Window], counts_padding: bool) -> Array:
    """Return how many taps each result's mean counts."""
    counts = np.ones(1)
    for window in windows:
        size, taps = window.positions or 0, _taps(window)
        before, after = window.ends(size)
        before, after = (before, after - window.overhang) if counts_padding else (0, 0)
        counts = np.outer(counts, ((taps >= -before) & (taps < size + after)).sum(axis=1)).ravel()
    return counts


def _over_time(schedule: Schedule, window: Window, x: Features, clock: Clock, fill: float) -> Features:
    """Return a value whose every step holds the steps of one window, side by side."""
    if window.reach == "step":
        return x
    if window.reach == "past":
        where = schedule.place(x.clock, [x], backward=False)
        source = schedule.fetch(where, x)
        target, recalled = schedule.result(where, window.size * x.width)
        memory = schedule.remember((window.span - 1) * x.width, fill)
        schedule.emit(where, Recall(source, target, window.size, window.dilation, memory))
        return recalled
    anchor: Anchor = window.padding if window.padding == "same" or window.padding == "same_lower" else "start"
    return schedule.tap(x, clock, Taps(window.size, window.stride, window.dilation, -window.before, anchor, fill))
