"""Files from torch.save: a state dict, or a checkpoint that holds one."""

import pickle
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from lstmext.errors import ModelError
from lstmext.formats import named
from lstmext.spec import Spec

_WAY_OUT = "save the weights alone, with torch.save(model.state_dict(), path)"


def read(path: Path, select: str | None) -> Spec:
    try:
        saved = torch.load(path, weights_only=True, map_location="cpu")
    except (pickle.UnpicklingError, RuntimeError) as error:
        if "weights_only" not in str(error):
            raise
        # PyTorch's own message advises turning the protection off.
        found = re.search(r"GLOBAL (\S+)", str(error))
        contents = f"holds a {found[1]}" if found else "is damaged, or holds TorchScript or objects other than tensors"
        raise ModelError(f"the file {contents}, and loading that could run code; {_WAY_OUT}") from error
    if not isinstance(saved, Mapping):
        raise ModelError(f"the file holds a {type(saved).__name__}, not a state dict; {_WAY_OUT}")
    parts = dict(_state_dicts(saved, ""))
    if len(parts) <= 1:
        return named.read(next(iter(parts.values()), saved), select)
    return named.read(
        {f"{prefix}{key}": value for prefix, part in parts.items() for key, value in part.items()}, select
    )


def _state_dicts(saved: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Mapping[Any, Any]]]:
    """The mappings that hold a module's parameters. The rest of a checkpoint is the trainer's record."""
    if any(isinstance(value, torch.Tensor) and named.is_parameter(str(key)) for key, value in saved.items()):
        yield prefix, {key: value for key, value in saved.items() if isinstance(value, torch.Tensor)}
    for key, value in saved.items():
        if isinstance(value, Mapping):
            yield from _state_dicts(value, f"{prefix}{key}.")
