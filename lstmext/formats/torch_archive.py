"""Tells PyTorch's kinds of zip file apart by their members, whatever they are named, and without PyTorch."""

import zipfile
from typing import IO

from lstmext.errors import ModelError

WAY_OUT = "save the weights alone, with torch.save(model.state_dict(), path)"


def is_checkpoint(file: IO[bytes]) -> bool:
    """Whether a zip file is from torch.save. One that holds a program is refused."""
    with zipfile.ZipFile(file) as archive:
        members = {name.partition("/")[2] for name in archive.namelist()}
    if "constants.pkl" in members:
        raise ModelError(f"the file is TorchScript, which is not supported: loading it could run code; {WAY_OUT}")
    if "archive_format" in members:
        raise ModelError(f"the file is a program from torch.export, which is not supported; {WAY_OUT}")
    return "data.pkl" in members
