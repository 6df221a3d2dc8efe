"""Decides, before any work, which files a job reads and writes, and how they are grouped into tasks."""

from __future__ import annotations

import os
from collections.abc import Container, Iterable, Iterator, Sequence
from pathlib import Path
from stat import S_ISDIR, S_ISREG

from lstmext import system
from lstmext.batch.chunks import CHUNK_BYTES
from lstmext.batch.ledger import Ledger, job_digest, origin_of
from lstmext.batch.sounds import gives_sound
from lstmext.batch.tasks import Item
from lstmext.errors import InputError
from lstmext.io.files import FilePath, Identity, identity
from lstmext.io.kinds import ARRAY_SUFFIXES, WRITTEN_SOUNDS, holds_numbers, source_of
from lstmext.io.tables import SPACED_SUFFIXES
from lstmext.options import Options
from lstmext.runtime.core import Core

MOST_FILES_IN_A_TASK = 128
TASKS_PER_WORKER = 4  # several small tasks let the workers finish together

ListedFile = tuple[str, os.stat_result | None]


def plan(
    inputs: FilePath | Iterable[FilePath],
    out_dir: str,
    core: Core,
    options: Options,
    ledger: Ledger,
    also_read: Sequence[FilePath],
) -> tuple[list[Item], list[str]]:
    """Return the files to run, and the other things that the folders hold."""
    read = {identity(path, status): path for path in (core.path, *also_read) if path and (status := _status(path))}
    sources, ignored = _expand(inputs, read, options, out_dir, ledger)
    protected = read | {identity(path, status): path for path, status in sources if status}
    # Beside the inputs, any file that no job made is the user's.
    among_inputs = any(_is_same(home, out_dir) for home in {os.path.dirname(path) or "." for path, _ in sources})
    job = job_digest(core, options)
    existing = {name.casefold() for name in os.listdir(out_dir)} if os.path.isdir(out_dir) else set()
    folder, real_folder = os.path.join(out_dir, ""), os.path.join(os.path.realpath(out_dir), "")
    has_options = bool(options.given)
    items: dict[str, Item] = {}
    for source, status in dict(sources).items():
        stem, suffix = os.path.splitext(os.path.basename(source))
        own_options = options if has_options or source_of(suffix) != "array" else None
        name = stem + _output_suffix(core, own_options, suffix)
        output = folder + name
        written = _status(output) if name.casefold() in existing else None
        made_from = ledger.origin(name, written)
        if written and ((among_inputs and not made_from) or identity(output, written) in protected):
            lost = protected.get(identity(output, written), "a file among the inputs")
            raise InputError(f"the output {output} would replace {lost}; choose another folder")
        key = _file_key(real_folder + name, name.casefold() in existing)
        if key in items:
            raise InputError(f"{items[key].source} and {source} would both be written to {output}; rename one")
        size, origin = 0, ""
        if status and S_ISREG(status.st_mode):
            size, origin = status.st_size, origin_of(job, source, status)
        items[key] = Item(
            source, output, size, origin, bool(origin) and made_from == origin, _version(written), own_options
        )
    return list(items.values()), ignored


def _output_suffix(core: Core, options: Options | None, suffix: str) -> str:
    if options is None:
        return ".npy" if len(core.program.outputs) == 1 else ".npz"
    if (source := source_of(suffix)) == "array":
        return ".npy"
    if source == "table" or not gives_sound(core.program, options.over(core.spec.options)):
        return ".csv"
    return suffix.lower() if suffix.lower() in WRITTEN_SOUNDS else ".wav"


def _file_key(path: str, may_exist: bool) -> str:
    """Two outputs are one file if a link joins them, or if only their case differs and the system ignores that."""
    path = os.path.realpath(path) if may_exist and os.path.islink(path) else path
    return path.casefold() if system.IGNORES_CASE else path


def was_written(item: Item) -> bool:
    """Return whether the output has been replaced since the plan was made."""
    return _version(_status(item.output)) not in (None, item.earlier)


def cut_tasks(items: list[Item], workers: int) -> list[list[Item]]:
    """Group the files, largest first, so that those of like length share a batch and no large one is left for last."""
    most_files = max(1, min(MOST_FILES_IN_A_TASK, len(items) // (workers * TASKS_PER_WORKER)))
    tasks: list[list[Item]] = []
    size = 0
    for item in sorted(items, key=lambda item: -item.size):
        if not tasks or len(tasks[-1]) == most_files or size + item.size > CHUNK_BYTES:
            tasks.append([])
            size = 0
        tasks[-1].append(item)
        size += item.size
    return tasks


def _status(path: FilePath) -> os.stat_result | None:
    try:
        return os.stat(path)
    except OSError:  # reading it will say why
        return None


def _version(status: os.stat_result | None) -> tuple[int, int] | None:
    return (status.st_ino, status.st_mtime_ns) if status else None


def _is_same(folder: str, other: str) -> bool:
    are_folders = os.path.isdir(folder) and os.path.isdir(other)
    return are_folders and identity(folder, os.stat(folder)) == identity(other, os.stat(other))


def first_table(inputs: Iterable[Path]) -> str | None:
    """Return the first table that is among the inputs, or inside one of their folders."""
    for path in map(str, inputs):
        names = [os.path.join(path, name) for name in _visible(path)] if os.path.isdir(path) else [path]
        if table := next(filter(_is_table, names), None):
            return table
    return None


def _visible(folder: str) -> list[str]:
    return sorted(name for name in os.listdir(folder) if name[0] != ".")


def _is_table(name: str) -> bool:
    """A .txt may be a README, so it counts as a table only if it starts with numbers."""
    return source_of(name) == "table" and (not name.lower().endswith(SPACED_SUFFIXES) or holds_numbers(name))


def _expand(
    inputs: FilePath | Iterable[FilePath],
    read: Container[Identity],
    options: Options,
    out_dir: str,
    ledger: Ledger,
) -> tuple[list[ListedFile], list[str]]:
    """Return the files to run, and the others that the folders hold."""
    sources, ignored = list[ListedFile](), list[str]()
    for given in [inputs] if isinstance(inputs, str | os.PathLike) else inputs:
        if not isinstance(given, str | os.PathLike):
            raise InputError(f"inputs must be paths of files or folders, not {type(given).__name__}")
        if not os.path.isdir(path := os.fspath(given)):
            sources.append((path, _status(path)))
            continue
        count = len(sources)
        for name, status in _inside(path, read, out_dir, ledger):
            is_known = name.lower().endswith(ARRAY_SUFFIXES) or source_of(name) == "sound" or _is_table(name)
            if is_known and options.suits(source_of(name)) and not (status and S_ISDIR(status.st_mode)):
                sources.append((name, status))
            else:
                ignored.append(name)
        if len(sources) == count:
            suited = f" that {' and '.join(options.given)} can go with" * bool(options.given)
            raise InputError(f"the folder {path} holds no .npy or .npz files, tables or sounds{suited}")
    return sources, ignored


def _inside(path: str, read: Container[Identity], out_dir: str, ledger: Ledger) -> Iterator[ListedFile]:
    """Yield a folder's entries, except hidden files, the model and its scalers, and the job's own outputs."""
    folder, is_out_dir, out_status = os.path.join(path, ""), _is_same(path, out_dir), _status(out_dir)
    results = out_status and identity(out_dir, out_status)
    for name in _visible(path):
        status = _status(folder + name)
        is_ours = status and ((entry := identity(folder + name, status)) in read or entry == results)
        if not (is_ours or (is_out_dir and ledger.origin(name, status))):
            yield folder + name, status
