"""Tells the files of torch.save and torch.jit.save by their contents, whatever they are named, and without PyTorch."""

from lstmext.errors import ModelError

WAY_OUT = "save the weights alone, with torch.save(model.state_dict(), path)"
_EXPORTED = "call lstmext.from_torch(torch.export.load(path), example).save('model.npz')"
_MAGIC = 0x1950A86A20F9469CFC6C.to_bytes(10, "little")  # A file from before PyTorch 1.6 pickles this first.


def is_legacy(start: bytes) -> bool:
    return start.startswith(b"\x80") and _MAGIC in start[:32]


def is_checkpoint(names: list[str]) -> bool:
    """Return whether a zip file with these members holds a pickle of tensors. PyTorch's other kinds are refused."""
    members = {name.partition("/")[2] for name in names}
    if "archive_format" in members or "serialized_exported_program.json" in names:
        raise ModelError(f"the file is a program from torch.export, which only PyTorch can read; {_EXPORTED}")
    if {"model.json", "version"} <= members:
        raise ModelError(f"the file is TorchScript from before PyTorch 1.3, which is not supported; {WAY_OUT}")
    return "data.pkl" in members
