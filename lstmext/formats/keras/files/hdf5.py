"""Reads all of an HDF5 file into plain values. Also runs as a script, so it imports little of ours."""

import io
import pickle
import sys
from typing import IO, TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from lstmext.io.sources import Source

_START = "import runpy, sys; sys.path[:] = sys.argv[3:]; runpy.run_path(sys.argv[1], run_name='__main__')"


class Hdf5Contents(NamedTuple):
    arrays: dict[str, Any]  # Both go by path.
    attributes: dict[str, dict[str, Any]]


def is_wanted(path: str) -> bool:
    return path.partition("/")[0] not in ("optimizer", "optimizer_weights")


def read(file: IO[bytes], most_bytes: int) -> Hdf5Contents:
    import h5py
    import numpy as np

    datasets, attributes = {}, {}

    def visit(name: str, item: Any) -> None:
        name = name.replace("\\", "/")  # Keras 2 on Windows writes backslashes.
        if not is_wanted(name):
            return
        found = item.attrs  # Most have none, and counting them is much faster than listing them.
        attributes[name] = {key: np.asarray(value).tolist() for key, value in found.items()} if len(found) else {}
        if isinstance(item, h5py.Dataset):
            if item.external or item.is_virtual:
                raise OSError(f"{name} is stored in another file")
            datasets[name] = item

    def values(name: str, dataset: Any) -> Any:
        if dataset.size and not dataset.id.get_storage_size():  # HDF5 would make up zeros, however many.
            raise OSError(f"{name} is declared but was never written")
        array = np.asarray(dataset)
        if array.dtype == "V2":  # HDF5 keeps bfloat16, the upper half of a float32, as opaque bytes.
            return (array.view("<u2").astype(np.uint32) << 16).view(np.float32)
        return array

    with h5py.File(file, "r") as root:
        visit("", root)
        root.visititems(visit)
        if (declared := sum(dataset.nbytes for dataset in datasets.values())) > most_bytes:
            raise OSError(f"the size of its arrays in bytes is {declared:,}, past the limit of {most_bytes:,}")
        return Hdf5Contents({name: values(name, dataset) for name, dataset in datasets.items()}, attributes)


def read_apart(source: "Source", most_bytes: int) -> Hdf5Contents:
    """Read in a child process. HDF5 has no checksums here, and its library can crash or spin on a damaged file."""
    import subprocess  # It is slow to import, and a .keras file does without it.

    command = [sys.executable, "-I", "-c", _START, __file__, str(most_bytes), *filter(None, sys.path)]
    child = subprocess.run(command, input=source.read_bytes(), capture_output=True, check=False)
    if child.returncode:
        raise OSError((child.stderr.decode(errors="replace").splitlines() or ["HDF5 crashed or hung on it"])[-1])
    return Hdf5Contents(*pickle.loads(child.stdout))  # Our child wrote this pickle, and the file did not.


if __name__ == "__main__":
    import h5py  # noqa: F401  # It is imported before the clock starts.

    from lstmext import system

    data = sys.stdin.buffer.read()
    system.end_process_after(2 + len(data) / 5e6)
    pickle.dump(tuple(read(io.BytesIO(data), int(sys.argv[2]))), sys.stdout.buffer)
