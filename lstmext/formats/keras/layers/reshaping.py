"""The layers that only move elements about. Each ends a mask."""

from __future__ import annotations

from lstmext.formats.keras import arithmetic, shaping
from lstmext.formats.keras.layers.settings import Apply, Readers, Reading, ending_mask


def is_channels_first(reading: Reading) -> bool:
    return bool(reading.get("data_format", None) == "channels_first")


def _flatten(reading: Reading) -> Apply:
    channels = -1 if is_channels_first(reading) else 1
    return ending_mask(lambda x: shaping.reshaped(shaping.moved(x, 1, channels) if x.rank > 2 else x, [-1]))


def _reshape(reading: Reading) -> Apply:
    sizes = reading.get("target_shape")
    return ending_mask(lambda x: shaping.reshaped(x, sizes))


def _permute(reading: Reading) -> Apply:
    order = [0, *reading.get("dims")]
    return ending_mask(lambda x: shaping.transposed(x, order))


def _repeat_vector(reading: Reading) -> Apply:
    count = reading.get("n")
    return ending_mask(lambda x: shaping.repeated(shaping.expanded(x, 1), 1, count))


def _up_sampling(reading: Reading) -> Apply:
    count = reading.single("size")
    return ending_mask(lambda x: shaping.repeated(x, x.axis(1), count))


def _ends(reading: Reading, key: str) -> list[int]:
    amount = reading.get(key)
    return amount if isinstance(amount, list) else [amount, amount]


def _cropping(reading: Reading) -> Apply:
    start, end = _ends(reading, "cropping")
    return ending_mask(lambda x: shaping.sliced(x, 1, slice(start, -end or None)))


def _zero_padding(reading: Reading) -> Apply:
    (before, after), axis = _ends(reading, "padding"), 2 if is_channels_first(reading) else 1
    return ending_mask(lambda x: arithmetic.padded(x, axis, before, after))


READERS: Readers = {
    "Flatten": _flatten,
    "Reshape": _reshape,
    "Permute": _permute,
    "RepeatVector": _repeat_vector,
    "UpSampling1D": _up_sampling,
    "Cropping1D": _cropping,
    "ZeroPadding1D": _zero_padding,
}
