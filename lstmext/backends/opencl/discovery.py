"""Finds the OpenCL devices, and chooses one."""

import os
from contextlib import suppress
from functools import cache

import pyopencl as cl

from lstmext.errors import ModelError, listed

NO_DRIVER = (
    "no OpenCL device was found; install your GPU's OpenCL driver and check that it starts, or choose another back end"
)


def all_devices() -> dict[str, cl.Device]:
    """Return every device, keyed by the value of PYOPENCL_CTX that names it."""
    found: dict[str, cl.Device] = {}
    with suppress(cl.Error):  # the loader reports having no driver as an error
        for place, platform in enumerate(cl.get_platforms()):
            with suppress(cl.Error):  # and so may a driver whose device is absent
                found |= {f"{place}:{index}": device for index, device in enumerate(platform.get_devices())}
    return found


def chosen_device() -> cl.Device:
    """Return the device that PYOPENCL_CTX names. Otherwise prefer a GPU, and then a device with its own memory."""
    if not (devices := all_devices()):
        raise ModelError(NO_DRIVER)
    if not (wanted := os.environ.get("PYOPENCL_CTX")):
        return max(devices.values(), key=lambda device: (_kind(device) == "GPU", not device.host_unified_memory))
    try:
        return cl.choose_devices(interactive=False, answers=wanted.split(":"))[0]
    except (cl.Error, RuntimeError) as cause:
        choices = listed(f"{key} ({device.name.strip()})" for key, device in devices.items())
        raise ModelError(f"PYOPENCL_CTX is {wanted!r}, which names no device; there are {choices}") from cause


@cache
def own_queue(device: cl.Device) -> cl.CommandQueue:
    return cl.CommandQueue(cl.Context([device]))


def describe_devices() -> list[str]:
    try:
        chosen, notes = chosen_device(), []
    except ModelError as error:
        chosen, notes = None, [str(error)]
    return [f"{key} {_describe(one)}{' (chosen)' * (one == chosen)}" for key, one in all_devices().items()] + notes


def _kind(device: cl.Device) -> str:
    return "GPU" if device.type & cl.device_type.GPU else "CPU" if device.type & cl.device_type.CPU else "accelerator"


def _describe(device: cl.Device) -> str:
    types = "float32 and float64" if device.double_fp_config else "float32 only"
    return f"{device.name.strip()}: {_kind(device)}, {device.global_mem_size / 2**30:.1f} GiB, {types}"
