"""Reading NumPy's files with clear errors, and writing any file whole or not at all."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np

from lstmext.arrays import Array


def check_readable(path: Path, error: type[ValueError]) -> None:
    """Raise `error` with the plain reasons that a path holds nothing to read."""
    try:
        with path.open("rb") as file:
            start = file.read(64)
    except OSError as cause:
        raise error(cause.strerror) from cause
    if not start:
        raise error("the file is empty")
    if start.startswith(b"version https://git-lfs"):
        raise error("the file is only a Git LFS pointer; fetch its contents with: git lfs pull")


def read_numpy(source: BinaryIO, error: type[ValueError]) -> Array | dict[str, Array]:
    """Read a whole .npy or .npz. Nothing is ever unpickled."""
    try:
        loaded = np.load(source, allow_pickle=False)
        return loaded if isinstance(loaded, np.ndarray) else dict(loaded)
    except MemoryError:
        raise
    except Exception as cause:  # zipfile, zlib and NumPy's header parser each have errors of their own
        if "allow_pickle" in str(cause):
            raise error(
                "the file is not a .npy or .npz, or it holds pickled objects, which are never loaded. "
                "Save plain arrays, with numpy.save(path, array) or numpy.savez(path, **arrays)"
            ) from cause
        raise error(f"the file is truncated or damaged ({cause})") from cause


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path` once it is complete."""
    if path.exists() and not path.is_file():  # a pipe or a device can't be replaced
        with path.open("wb") as file:
            yield file
        return
    target = path.resolve()
    partial = target.with_name(f".{os.urandom(8).hex()}.partial")
    try:
        with partial.open("xb") as file:
            if target.exists():
                partial.chmod(target.stat().st_mode)
            yield file
        partial.replace(target)
    except OSError as cause:
        raise OSError(cause.errno, cause.strerror or str(cause), str(path)) from cause
    finally:
        partial.unlink(missing_ok=True)
