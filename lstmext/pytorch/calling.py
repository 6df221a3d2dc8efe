"""Calls a user's module so that no call leaves a trace on it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import FunctionType
from typing import Any

import torch

from lstmext.errors import InputError


def tensors_in(value: Any) -> list[Any]:
    """Return the tensors in a nest of dicts, tuples and lists, in the order that the exporter sees them."""
    if isinstance(value, dict | tuple | list):
        return [
            tensor for part in (value.values() if isinstance(value, dict) else value) for tensor in tensors_in(part)
        ]
    return [value] if hasattr(value, "detach") else []


def is_script(module: Any) -> bool:
    return isinstance(module, torch.jit.ScriptModule)


def is_exported(module: Any) -> bool:
    return hasattr(module, "range_constraints")


def with_tensors(value: Any, tensors: Iterator[Any]) -> Any:
    """Return the same nest of arguments, with the next of `tensors` in the place of each of its own."""
    if isinstance(value, dict):
        return {name: with_tensors(part, tensors) for name, part in value.items()}
    if isinstance(value, tuple | list):
        return tuple([with_tensors(part, tensors) for part in value])
    return next(tensors) if tensors_in(value) else value


class Flattened(torch.nn.Module):  # type: ignore[misc]
    """A module for the tracer to call, which takes and gives plain tuples of tensors.

    Its state is copied first, and inside the trace. The tracer keeps constants by reference, so a state that was
    changed in place would be exported as it is after the call.
    """

    def __init__(
        self, module: Any, arguments: tuple[Any, ...], hook: Callable[[Any], AbstractContextManager[Any]]
    ) -> None:
        """`hook` takes the tensors, and gives a context for the call."""
        super().__init__()
        self.inner, self._arguments, self._hook, self.training = module, arguments, hook, False
        self._changed = set() if is_script(module) else _changed_in_place(module, arguments)

    def train(self, mode: bool = True) -> Flattened:
        """Leave the module's mode alone, since an exported one refuses to change it."""
        return self

    def forward(self, *tensors: Any) -> tuple[Any, ...]:
        copies: dict[int, Any] = {}

        def copied(value: Any) -> Any:
            if type(value) is tuple and any(id(one) in self._changed for one in tensors_in(value)):
                return tuple(map(copied, value))
            return copies.setdefault(id(value), value.clone()) if id(value) in self._changed else value

        with _restoring_containers(self.inner) as containers:
            for container in containers:
                for key, value in list(container.items() if isinstance(container, dict) else enumerate(container)):
                    container[key] = copied(value)
            with self._hook(tensors):
                return tuple(tensors_in(self.inner(*with_tensors(self._arguments, iter(tensors)))))


def _containers_in(module: Any) -> list[Any]:
    """Return the attributes of the module and of its parts, and every plain list and dict that those hold."""
    found: dict[int, Any] = {}
    waiting: list[Any] = [vars(part) for part in module.modules()]
    waiting += [part._buffers for part in module.modules() if isinstance(part._buffers, dict)]
    while waiting:
        if id(container := waiting.pop()) not in found:
            found[id(container)] = container
            values = container.values() if isinstance(container, dict) else container
            waiting += [value for value in values if type(value) in (list, tuple, dict)]
    return [container for container in found.values() if not isinstance(container, tuple)]


def _tensors_of(containers: list[Any]) -> list[Any]:
    values = (value for one in containers for value in (one.values() if isinstance(one, dict) else one))
    held = (tensors_in(value) for value in values if type(value) not in (list, dict))
    return list({id(tensor): tensor for tensors in held for tensor in tensors}.values())


def _changed_in_place(module: Any, arguments: tuple[Any, ...]) -> set[int]:
    """Return the ids of the module's own tensors that a call writes to."""
    with restoring(module) as kept:
        module(*arguments)
        return {id(tensor) for tensor, before in kept if not torch.equal(tensor, before)}


@contextmanager
def _restoring_containers(module: Any) -> Iterator[list[Any]]:
    containers = _containers_in(module)
    copies = [container.copy() for container in containers]
    try:
        yield containers
    finally:
        for container, before in zip(containers, copies, strict=True):
            container.clear()
            container.update(before) if isinstance(container, dict) else container.extend(before)


@contextmanager
def restoring(module: Any) -> Iterator[list[tuple[Any, Any]]]:
    """Undo what a `forward` does to the module, such as keeping its last state. Yield each tensor with its copy."""
    with _restoring_containers(module) as containers:
        kept = [(tensor, tensor.detach().clone()) for tensor in _tensors_of(containers)]
        try:
            yield kept
        finally:
            for tensor, before in kept:
                if not torch.equal(tensor, before):
                    tensor.data.copy_(before)


@contextmanager
def traced_len(module: Any) -> Iterator[None]:
    """Make len(x) mean x.size(0) in the files that define the module, because a trace can follow only the latter."""

    def length(value: Any) -> Any:
        return value.size(0) if isinstance(value, torch.Tensor) and torch.jit.is_tracing() else len(value)

    members = (one for part in module.modules() for one in (*vars(type(part)).values(), *vars(part).values()))
    scopes = {id(one.__globals__): one.__globals__ for one in members if isinstance(one, FunctionType)}.values()
    own = [scope for scope in scopes if "len" not in scope and not scope.get("__name__", "").startswith("torch.")]
    for scope in own:
        scope["len"] = length
    try:
        yield
    finally:
        for scope in own:
            del scope["len"]


def outputs_of(module: Any, arguments: tuple[Any, ...]) -> list[Any]:
    """Call the module and return copies of its outputs, since an output may be a buffer that is then restored."""
    with restoring(module):
        return [tensor.clone() for tensor in tensors_in(module(*arguments))]


def keeps_state(module: Any, arguments: tuple[Any, ...]) -> bool:
    with restoring(module):
        try:
            first, second = ([one.clone() for one in tensors_in(module(*arguments))] for _ in range(2))
            return not all(torch.allclose(a, b, equal_nan=True) for a, b in zip(first, second, strict=True))
        except Exception as cause:  # the user's module can fail in any way
            raise InputError(f"the module fails on the example ({type(cause).__name__}: {cause})") from cause
