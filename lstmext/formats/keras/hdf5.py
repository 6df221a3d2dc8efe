"""Reads all of an HDF5 file into plain values. Also runs as a script, so it imports nothing of ours."""

import io
import pickle
import signal
import subprocess
import sys
from pathlib import Path
from typing import IO, Any

Contents = tuple[dict[str, Any], dict[str, dict[str, Any]]]  # arrays and attributes, by path

_START = "import runpy, sys; sys.path[:] = sys.argv[2:]; runpy.run_path(sys.argv[1], run_name='__main__')"


def read(file: IO[bytes]) -> Contents:
    import h5py
    import numpy as np

    arrays, attributes = {}, {}

    def visit(name: str, item: Any) -> None:
        if name.startswith("optimizer"):
            return
        name = name.replace("\\", "/")  # as Keras 2 on Windows writes them
        attributes[name] = {key: np.asarray(value).tolist() for key, value in item.attrs.items()}
        if isinstance(item, h5py.Dataset):
            if item.external or item.is_virtual:
                raise ValueError(f"{name} is stored in another file")
            arrays[name] = np.asarray(item)

    with h5py.File(file, "r") as root:
        visit("", root)
        root.visititems(visit)
    return arrays, attributes


def read_apart(path: Path) -> Contents:
    """Read in a child process. HDF5 has no checksums here, and its library can crash or spin on a damaged file."""
    command = [sys.executable, "-I", "-c", _START, __file__, *filter(None, sys.path)]
    with path.open("rb") as file:
        child = subprocess.run(command, stdin=file, capture_output=True, check=False)
    if child.returncode:
        raise OSError((child.stderr.decode(errors="replace").splitlines() or ["HDF5 crashed or hung on it"])[-1])
    contents: Contents = pickle.loads(child.stdout)  # written just below, never taken from the file
    return contents


if __name__ == "__main__":
    import h5py  # noqa: F401  # before the clock starts

    data = sys.stdin.buffer.read()
    signal.setitimer(signal.ITIMER_PROF, 2 + len(data) / 5e6)  # seconds of CPU time, after which it kills us
    pickle.dump(read(io.BytesIO(data)), sys.stdout.buffer)
