"""A matrix product for every step of every row, with its weights on a device."""

from __future__ import annotations

from functools import cache, lru_cache, partial
from typing import Any

import numpy as np

from lstmext.arrays import Array
from lstmext.backends.opencl.call import DeviceCall
from lstmext.backends.opencl.device import Device, View
from lstmext.backends.opencl.programs import Variant, specialise
from lstmext.backends.opencl.tuning import Limits, dense_tile
from lstmext.ir.program import Windows


class DeviceProduct:
    def __init__(self, device: Device, packed: Array, outputs: int, windows: Windows | None = None) -> None:
        self._weights, self._windows = device.constant(packed), windows
        self._starts = windows and device.constant(windows.starts)
        self._tiling = lru_cache(16)(partial(_tiling, device, packed.dtype, outputs))

    def __call__(self, call: DeviceCall, steps: int, source: View, target: View) -> None:
        """Queue the product for every window. `target` is the first window's alone."""
        count, taps = self._windows.starts.shape if self._windows else (1, 1)
        channels = int(self._windows.channels if self._windows else source.width)
        variant, tiles = self._tiling(steps * call.batch * count)
        sizes = steps, call.batch, count, taps
        call.queue.launch(variant, "dense", tiles, sizes, channels, source, target, self._weights, self._starts)


def _tiling(device: Device, dtype: np.dtype[Any], outputs: int, vectors: int) -> tuple[Variant, int]:
    tiles = 0

    def choose(limits: Limits) -> Variant:
        nonlocal tiles
        rows_each, tiles = dense_tile(limits, vectors, outputs)
        return _dense(dtype, limits.group, rows_each)

    return device.fit(choose), tiles


@cache
def _dense(dtype: np.dtype[Any], group: int, rows_each: int) -> Variant:
    return specialise("dense", dtype, group, ROWS_EACH=rows_each)
