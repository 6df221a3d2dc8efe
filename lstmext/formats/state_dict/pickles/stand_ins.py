"""What takes the place of the classes and functions that a pickle names. They only keep what they are given."""

import pickle
from collections.abc import Callable
from typing import Any

# These make a tensor, or a list, of their first argument, and add nothing that a model's result depends on.
_WRAPPERS = {
    *(f"torch._utils._rebuild_parameter{ending}" for ending in ("", "_with_state")),
    *(f"torch._utils._rebuild_device_tensor_from_{source}" for source in ("numpy", "cpu_tensor")),
    *(f"torch.jit._pickle.build_{kind}list" for kind in ("int", "tensor", "double", "bool")),
    "torch.jit._pickle.restore_type_tag",
    "torch.nn.parameter.Parameter",
}
_PLAIN_TENSORS = ("torch.Tensor", "torch.nn.parameter.Parameter")


class Object:
    """A name, or what calling it with `arguments` would have made."""

    def __init__(self, name: str, arguments: tuple[Any, ...] = ()) -> None:
        self.name, self.arguments = str(name), arguments
        self.state: Any = None
        self.entries: dict[Any, Any] = {}  # A kind of dict has these.
        self.elements: list[Any] = []  # A kind of list or set has these.

    def __setstate__(self, change: tuple[Any, str]) -> None:
        values, kind = change
        if kind == "entries":
            self.entries.update(zip(values[::2], values[1::2], strict=True))
        elif kind == "elements":
            self.elements += values
        else:
            self.state = values

    def __getstate__(self) -> Any:
        """Return the state and then the class, as the packed parameters of a quantised layer do."""
        return self.state if self.name == "torch.ScriptObject" else (self.state, self.name)

    def __repr__(self) -> str:
        return f"<{self.name}>"

    @property
    def attributes(self) -> dict[Any, Any]:
        return self.state if isinstance(self.state, dict) else {}


def called(callee: Object, arguments: tuple[Any, ...], _keywords: object = None) -> Any:
    if not isinstance(callee, Object):
        raise pickle.UnpicklingError("it calls something that is no class or function")
    if callee.name in _WRAPPERS and arguments:
        return arguments[0]
    if callee.name == "torch._tensor._rebuild_from_type_v2":  # This makes a tensor that has attributes, or a subclass.
        rebuild, kind, parts, _ = arguments
        # All that can be called here is what the loader itself would call.
        return rebuild(*parts) if kind.name in _PLAIN_TENSORS and callable(rebuild) else Object(kind.name)
    return Object(callee.name, arguments)


def made(callee: Object, *arguments: Any) -> Any:
    return called(callee, arguments)


def first(kept: Any, _dropped: object) -> Any:
    return kept


def last(*values: Any) -> Any:
    return values[-1]


def container(_kind: str, cls: Object, _source_file: object, _source: object) -> Object:
    """The legacy format stores a module's class together with its source."""
    return cls


ALLOWED: list[Callable[..., Any]] = [Object, called, made, first, last, container]
