"""Frozen dataclasses that are quick to define.

`dataclass` compiles up to six methods for each class, and here they share all but `__init__`. With the standard one, a
short `lstm-run` took 1.13 times as long. `fields`, `replace` and `match` work as usual, and mypy sees the original.
"""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

__all__ = ["cached_property", "record"]


def _set_once(self: Any, name: str, value: object) -> None:
    if name in self.__dict__ or name not in self.__dataclass_fields__:
        _refuse(self, name)
    self.__dict__[name] = value


def _refuse(self: Any, name: str) -> None:
    raise dataclasses.FrozenInstanceError(f"cannot change {name!r} of a {type(self).__name__}")


def _repr(self: Any) -> str:
    shown = (f"{one.name}={getattr(self, one.name)!r}" for one in dataclasses.fields(self) if one.repr)
    return f"{type(self).__qualname__}({', '.join(shown)})"


def _record(*, frozen: bool, eq: bool = True, kw_only: bool = False) -> Callable[[Any], Any]:
    assert frozen

    def define(cls: Any) -> Any:
        cls.__doc__ = cls.__doc__ or cls.__name__  # or `dataclass` works one out
        cls = dataclasses.dataclass(cls, repr=False, eq=False, kw_only=kw_only)
        cls.__setattr__, cls.__delattr__, cls.__repr__ = _set_once, _refuse, vars(cls).get("__repr__", _repr)
        if eq:
            names = [one.name for one in dataclasses.fields(cls) if one.compare]

            def key(self: Any) -> tuple[object, ...]:
                return tuple([getattr(self, name) for name in names])

            cls.__eq__ = lambda self, other: key(self) == key(other) if type(other) is type(self) else NotImplemented
            cls.__hash__ = lambda self: hash(key(self))
        return cls

    return define


class _CachedProperty:
    """Before Python 3.12, the one in functools takes a lock, which a child inherits held if another thread has it."""

    def __init__(self, compute: Callable[[Any], object]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: object, owner: type | None = None) -> object:
        return self if instance is None else vars(instance).setdefault(self._compute.__name__, self._compute(instance))


if TYPE_CHECKING:
    from dataclasses import dataclass as record
    from functools import cached_property
else:
    record, cached_property = _record, _CachedProperty
