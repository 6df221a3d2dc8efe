"""The named tensors of one part of a file, with a record of which have been used."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from lstmext.arrays import Array
from lstmext.errors import ModelError, listed
from lstmext.ir.fields import Shape, weight

_FLOATS = ("float16", "bfloat16", "float32", "float64", "float128")
_CODES = ("int", "uint", "qint", "quint", "bits", "bool", "float")  # Any other float has 8 bits or fewer.


class Unread(NamedTuple):
    """Stands for a tensor that can't be read, which matters only if it is selected."""

    reason: str
    dtype: str = "unreadable"
    shape: tuple[int, ...] = ()


class Setting(NamedTuple):
    """An option of a layer, such as eps, which a whole module records and a state dict does not."""

    value: Any


def type_name(value: Any) -> str:
    """Name the type of an array or a tensor. Python's own numbers have no stored type, and count as float64."""
    for _axis in range(2):
        value = value[0] if type(value) in (list, tuple) and value else value
    dtype = getattr(value, "dtype", "bool" if isinstance(value, bool) else "float64")
    return str(getattr(dtype, "name", dtype)).removeprefix("torch.")


def shape_of(value: Any) -> tuple[int, ...]:
    """Nested lists, as JSON has, go by their first elements."""
    lengths: list[int] = []
    while type(value) in (list, tuple) and value and len(lengths) < 8:
        lengths.append(len(value))
        value = value[0]
    try:
        return (*lengths, *value.shape)
    except (AttributeError, RuntimeError):  # A nested tensor has no one shape.
        return tuple(lengths)


def holds_floats(value: Any) -> bool:
    return type_name(value) in _FLOATS


class Tensors:
    def __init__(self, values: Mapping[str, Any], prefix: str = "") -> None:
        """`values` goes by short names; messages put `prefix` before them."""
        self.prefix = prefix
        self._unused = {name: value for name, value in values.items() if not isinstance(value, Setting)}
        self.settings = {name: value.value for name, value in values.items() if isinstance(value, Setting)}
        self.names = list(self._unused)
        for name, value in values.items():
            if isinstance(value, Unread):
                raise ModelError(f"{prefix}{name} can't be read: {value.reason}")

    def peek(self, name: str, shape: Shape) -> Array:
        if name not in self._unused:
            raise ModelError(f"{self.prefix}{name} is missing; there are {listed(self.names)}")
        value = self._unused[name]
        if not holds_floats(value) and type_name(value).startswith(_CODES):
            raise ModelError(
                f"{self.prefix}{name} is {type_name(value)}, and quantised values are not weights without their "
                "scales; dequantise them, or if they need no scale, convert them to float32"
            )
        return weight(self.prefix + name, value, shape)

    def take_raw(self, name: str) -> Any:
        return self._unused.pop(name)

    def take(self, name: str, shape: Shape) -> Array:
        array = self.peek(name, shape)
        del self._unused[name]
        return array

    def take_optional(self, name: str, shape: Shape) -> Array | None:
        return self.take(name, shape) if name in self._unused else None

    def check_all_used(self) -> None:
        if self._unused:
            raise ModelError(f"these tensors are not understood: {listed(self.prefix + x for x in self._unused)}")
