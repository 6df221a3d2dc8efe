"""Output files: a .npy that is y, or an .npz with y (or y0, y1...) and maybe the final state."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import IO, Literal

from lstmext.arrays import Array
from lstmext.backends.layouts import label
from lstmext.batch import chunks
from lstmext.batch.chunks import StateParts
from lstmext.batch.inputs import CallInput
from lstmext.io import npy
from lstmext.runtime.core import Core, Pause

OutputContents = Literal["y", "outputs", "outputs and state"]  # "y" is a .npy, and the others are an .npz
Opener = Callable[[str], AbstractContextManager[IO[bytes]]]


def run_and_write(
    core: Core, call: CallInput, file: IO[bytes], contents: OutputContents, threads: int | None, pause: Pause
) -> None:
    if not chunks.is_worth_chunks(core, call):
        write(file, contents, *chunks.run_whole(core, call, threads))
        return
    with _members(file, contents) as member:
        with member("y") as y_file:
            final = chunks.write_in_chunks(core, call, y_file, threads, contents == "outputs and state", pause)
        _write_state(member, final)


def write(file: IO[bytes], contents: OutputContents, ys: tuple[Array, ...], final: StateParts) -> None:
    with _members(file, contents) as member:
        for number, y in enumerate(ys):
            with member(label("y", number, len(ys))) as y_file:
                npy.write(y_file, y)
        _write_state(member, final if contents == "outputs and state" else ())


def _write_state(member: Opener, final: StateParts) -> None:
    for name, part in zip(("h", "c", "memory"), final, strict=False):
        with member(name) as file:
            npy.write(file, part)


@contextmanager
def _members(file: IO[bytes], contents: OutputContents) -> Iterator[Opener]:
    if contents == "y":
        yield lambda _: nullcontext(file)
        return
    import zipfile  # it is slow to import

    with zipfile.ZipFile(file, "w") as archive:
        yield lambda name: archive.open(f"{name}.npy", "w", force_zip64=True)
