"""Turns what users hand over into NumPy arrays of real numbers."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def on_device(value: object) -> bool:
    """Return whether this is a PyOpenCL array."""
    return hasattr(value, "base_data")


def real_array(name: str, value: Any, error: type[ValueError]) -> Array:
    """View an array-like or a CPU tensor as an array, copying only a device's, and types that NumPy lacks."""
    if isinstance(value, np.ndarray) and hasattr(value, "mask") and np.any(value.mask):
        raise error(f"{name} has masked entries; fill them first, as with {name}.filled(0)")
    try:
        if hasattr(value, "detach"):  # a PyTorch tensor, maybe tracking gradients
            value = value.detach()
            if value.is_floating_point() and value.element_size() < 4:
                value = value.float()
        if on_device(value) and not (value.flags.forc and value.queue):
            lack = "be contiguous" if value.queue else "have a queue"
            raise ValueError(f"it has to come to the host to be checked or converted, and for that it must {lack}")
        array = value.get() if on_device(value) else np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as cause:
        raise error(f"{name} can't be read as an array: {cause}") from cause
    if array.dtype.kind in "fiub":
        return array
    if array.dtype.name == "bfloat16":
        return array.astype(np.float32)
    found = type(value).__name__ if array.ndim == 0 else f"an array of {array.dtype.name}"
    raise error(f"{name} must be an array of real numbers, but is {found}")
