"""One layer's arrays, and which is which."""

from __future__ import annotations

import re
from dataclasses import field

from lstmext.arrays import Array
from lstmext.errors import ModelError, listed
from lstmext.records import record

_NAME = re.compile(r"[A-Za-z_]*[A-Za-z]|")  # This matches "kernel" in kernel_1:0.
_NAMELESS = {"param", "Variable"}  # Old back ends gave these names. Their Keras froze only whole layers.


@record(frozen=True)
class LayerWeights:
    """A legacy .h5 names its arrays, and stores the trainable ones first. Later files number them as they were made."""

    arrays: dict[str, Array] = field(default_factory=dict)  # A path is like lstm/bias:0 or cell/vars/2.
    numbered: bool = False

    def __len__(self) -> int:
        return len(self.arrays)

    def __str__(self) -> str:
        return listed((" x ".join(map(str, array.shape)) for array in self.arrays.values()), 6)

    @property
    def names(self) -> list[str]:
        """Return what each array is called, or empty strings if the arrays are numbered."""
        return [_NAME.findall(path.rpartition("/")[2])[0] for path in self.arrays]

    @property
    def are_nameless(self) -> bool:
        return set(self.names) <= _NAMELESS

    def named(self, *names: str) -> dict[str, Array]:
        """Return all the arrays, which must be just these. Give them in the order in which the layer makes them."""
        if len(self) != len(names):
            raise ModelError(f"it should have {listed(names)}, but has {len(self)} arrays ({self})")
        if self.numbered:
            folder = next(iter(self.arrays)).rpartition("/")[0]
            paths = {name: f"{folder}/{number}" for number, name in enumerate(names)}
        else:
            paths = dict(zip(names if self.are_nameless else self.names, self.arrays, strict=True))
        if set(paths) != set(names) or set(paths.values()) != set(self.arrays):
            raise ModelError(f"it should have {listed(names)}, but has {listed(self.arrays)}")
        return {name: self.arrays[paths[name]] for name in names}

    def halves(self) -> tuple[LayerWeights, LayerWeights]:
        """Split a Bidirectional's arrays between its forward and its backward layer."""
        folders = {path: set(path.split("/")[:-1]) for path in self.arrays}
        shared = set.intersection(*folders.values()) if folders else set()
        if all(parts == shared for parts in folders.values()):  # Early Keras 2 has kernel:0, and then kernel_1:0.
            forward = {path for path in folders if not re.search(r"_\d+(:\d+)?$", path)}
        else:
            forward = {path for path in folders if any(part.startswith("forward_") for part in folders[path] - shared)}
        if not 0 < len(forward) < len(self) or set(self.names) & _NAMELESS:
            raise ModelError(f"the names of its weights do not tell forward from backward: {listed(self.arrays, 6)}")
        return self._only(forward), self._only(self.arrays.keys() - forward)

    def _only(self, paths: set[str]) -> LayerWeights:
        return LayerWeights({path: array for path, array in self.arrays.items() if path in paths}, self.numbered)
