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


class DeviceProduct:
    def __init__(self, device: Device, packed: Array, outputs: int, groups: int = 1, hop: int = 0) -> None:
        self._weights, self._groups, self._hop = device.constant(packed), groups, hop
        self._tiling = lru_cache(16)(partial(_tiling, device, packed.dtype, outputs))

    def __call__(self, call: DeviceCall, steps: int, source: View, target: View) -> None:
        """Queue the product for every group. The views are of the first group alone."""
        variant, tiles = self._tiling(steps * call.batch * self._groups)
        sizes = steps, call.batch, self._groups, self._hop
        call.queue.launch(variant, "dense", tiles, sizes, source, target, self._weights)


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
