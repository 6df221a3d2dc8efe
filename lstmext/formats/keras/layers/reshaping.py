"""The layers that only move elements about. Each ends a mask."""

from __future__ import annotations

from lstmext.errors import zipped
from lstmext.formats.keras.arguments import integers
from lstmext.formats.keras.calls import Forward
from lstmext.formats.keras.layers.settings import Readers, Settings, ending_mask
from lstmext.formats.trace.ops import array
from lstmext.formats.trace.tensors import Tensor


def _flatten(settings: Settings) -> Forward:
    channels = -1 if settings.is_channels_first else 1
    return ending_mask(lambda x: array.regroup(x.move_axis(1, channels) if x.ndim > 2 else x, [x.size(0), -1]))


def _reshape(settings: Settings) -> Forward:
    sizes = integers(settings.get("target_shape"))
    return ending_mask(lambda x: array.regroup(x, [x.size(0), *sizes]))


def _permute(settings: Settings) -> Forward:
    order = [0, *integers(settings.get("dims"))]
    return ending_mask(lambda x: x.transpose(order))


def _repeat_vector(settings: Settings) -> Forward:
    (count,) = settings.sizes("n", 1)
    return ending_mask(lambda x: array.repeat(x.unsqueeze([1]), 1, count))


def _up_sampling(settings: Settings) -> Forward:
    (count,) = settings.sizes("size", 1)
    return ending_mask(lambda x: array.repeat(x, 1, count))


def _padding(settings: Settings) -> Forward:
    """Cropping is padding by a negative amount."""
    sign, key = (-1, "cropping") if settings.layer.kind.startswith("Cropping") else (1, "padding")
    amounts = [sign * amount for amount in settings.sizes(key, 2 * settings.spatial_rank, least=0)]
    first = 2 if settings.is_channels_first else 1

    def pad(x: Tensor) -> Tensor:
        for axis, (before, after) in enumerate(zipped(amounts[::2], amounts[1::2]), first):
            x = array.pad_axis(x, axis, before, after)
        return x

    return ending_mask(pad)


READERS: Readers = {
    "Flatten": _flatten,
    "Reshape": _reshape,
    "Permute": _permute,
    "RepeatVector": _repeat_vector,
    "UpSampling1D": _up_sampling,
    **{f"{kind}{rank}D": _padding for kind in ("Cropping", "ZeroPadding") for rank in (1, 2, 3)},
}
