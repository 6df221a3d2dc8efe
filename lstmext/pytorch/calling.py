"""Calls a user's module so that no call leaves a trace on it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


def tensors_in(value: Any) -> list[Any]:
    """In the exporter's order."""
    if isinstance(value, dict | tuple | list):
        return [
            tensor for part in (value.values() if isinstance(value, dict) else value) for tensor in tensors_in(part)
        ]
    return [value] if hasattr(value, "detach") else []


@contextmanager
def restoring(module: Any) -> Iterator[None]:
    """Undoes what a `forward` does to attributes and buffers, such as keeping its last state in one."""
    import torch

    holders = [one for part in module.modules() for one in (vars(part), part._buffers) if isinstance(one, dict)]
    entries = [dict(holder) for holder in holders]
    tensors = {id(one): one for one in tensors_in(holders) if not isinstance(one, torch.nn.Parameter)}.values()
    contents = [tensor.clone() for tensor in tensors]
    try:
        yield
    finally:
        for holder, before in zip(holders, entries, strict=True):
            holder.clear()
            holder.update(before)
        for tensor, before in zip(tensors, contents, strict=True):
            if not torch.equal(tensor, before):
                tensor.copy_(before)


def outputs_of(module: Any, arguments: tuple[Any, ...]) -> list[Any]:
    """Copies, since an output may be a buffer."""
    with restoring(module):
        return [tensor.clone() for tensor in tensors_in(module(*arguments))]


def keeps_state(module: Any, arguments: tuple[Any, ...]) -> bool:
    import torch

    with restoring(module):
        first, second = ([one.clone() for one in tensors_in(module(*arguments))] for _ in range(2))
    return not all(map(torch.allclose, first, second))
