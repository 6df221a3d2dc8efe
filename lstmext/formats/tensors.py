"""The named tensors of one part of a file, with a record of which have been used."""

from collections.abc import Mapping
from typing import Any

from lstmext.arrays import Array
from lstmext.checks import Shape, weight
from lstmext.errors import ModelError, listed


class Tensors:
    def __init__(self, values: Mapping[str, Any], prefix: str = "") -> None:
        """`values` goes by short names; messages put `prefix` before them."""
        self.prefix, self.names = prefix, list(values)
        self._unused = dict(values)

    def peek(self, name: str, shape: Shape) -> Array:
        if name not in self._unused:
            raise ModelError(f"{self.prefix}{name} is missing; there are {listed(self.names)}")
        return weight(self.prefix + name, self._unused[name], shape)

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
