"""Decides, before any work, which files a job reads and writes, and how they are grouped into tasks."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Iterator
from stat import S_ISREG

from lstmext.batch import data_files
from lstmext.batch.chunks import CHUNK_BYTES
from lstmext.batch.recipe import ARRAY_SUFFIXES, Recipe, source_of
from lstmext.batch.tasks import Item
from lstmext.errors import InputError
from lstmext.io.files import FilePath
from lstmext.runtime.core import Core

MOST_FILES_IN_A_TASK = 128
TASKS_PER_WORKER = 4  # so that the workers finish together

Found = tuple[str, os.stat_result | None]


def plan(inputs: FilePath | Iterable[FilePath], out_dir: str, core: Core, recipe: Recipe) -> list[Item]:
    model = _status(core.path) if core.path else None
    given = [inputs] if isinstance(inputs, str | os.PathLike) else list(inputs)
    sources = list(_expand(given, model, recipe))
    # A file that the job passes over, among those that it reads, is the user's too.
    among_inputs = os.path.isdir(out_dir) and any(
        os.path.isdir(one) and os.path.samefile(one, out_dir) for one in given
    )
    protected = {_identity(status): path for path, status in [*sources, (core.path, model)] if status}
    existing = {name.casefold() for name in os.listdir(out_dir)} if os.path.isdir(out_dir) else set()
    folder, real_folder = os.path.join(out_dir, ""), os.path.join(os.path.realpath(out_dir), "")
    array_suffix, has_options = ".npy" if len(core.program.outputs) == 1 else ".npz", bool(recipe.given)
    items: dict[str, Item] = {}
    for source, status in dict(sources).items():
        stem, suffix = os.path.splitext(os.path.basename(source))
        own_recipe = recipe if has_options or source_of(suffix) != "array" else None
        name = stem + (data_files.output_suffix(core.program, recipe, suffix) if own_recipe else array_suffix)
        output = folder + name
        written = _status(output) if name.casefold() in existing else None
        if written and (among_inputs or _identity(written) in protected):
            lost = protected.get(_identity(written), "a file among the inputs")
            raise InputError(f"the output {output} would replace {lost}; choose another folder")
        # Two outputs are one file if a link joins them, or if only case parts them and the system ignores it.
        is_link = name.casefold() in existing and os.path.islink(output)
        key = os.path.realpath(output) if is_link else real_folder + name
        key = key.casefold() if sys.platform == "darwin" else key
        if key in items:
            raise InputError(f"{items[key].source} and {source} would both be written to {output}; rename one")
        done = stale = False
        if status and written and S_ISREG(written.st_mode) and written.st_size:
            done, stale = True, written.st_mtime_ns < max(status.st_mtime_ns, (model or status).st_mtime_ns)
        size = status.st_size if status and S_ISREG(status.st_mode) else 0
        items[key] = Item(source, output, size, done, stale, _version(written), own_recipe)
    return list(items.values())


def was_written(item: Item) -> bool:
    """Whether the output has been replaced since the plan was made."""
    return _version(_status(item.output)) not in (None, item.earlier)


def cut_tasks(items: list[Item], workers: int) -> list[list[Item]]:
    """Largest first, so that files of like length share a batch and no large one is left for last."""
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


def _status(path: str) -> os.stat_result | None:
    try:
        return os.stat(path)
    except OSError:  # reading it will say why
        return None


def _identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino


def _version(status: os.stat_result | None) -> tuple[int, int] | None:
    return (status.st_ino, status.st_mtime_ns) if status else None


def _expand(inputs: Iterable[FilePath], model: os.stat_result | None, recipe: Recipe) -> Iterator[Found]:
    for given in inputs:
        if not isinstance(given, str | os.PathLike):
            raise InputError(f"inputs must be paths of files or folders, not {type(given).__name__}")
        path = os.fspath(given)
        yield from _inside(path, model, recipe) if os.path.isdir(path) else [(path, _status(path))]


def _inside(path: str, model: os.stat_result | None, recipe: Recipe) -> list[Found]:
    """A folder's arrays, or else its tables and sounds, less hidden files and the model itself.

    Options turn that order round, and leave only the files that they go with.
    """
    folder, names = os.path.join(path, ""), [name for name in sorted(os.listdir(path)) if name[0] != "."]
    arrays = [name for name in names if name.lower().endswith(ARRAY_SUFFIXES)] * recipe.suits("array")
    others = [name for name in names if source_of(name) != "array" and recipe.suits(source_of(name))]
    if not (arrays or others):
        suited = f" that {' and '.join(recipe.given)} can go with" * bool(recipe.given)
        raise InputError(f"the folder {path} holds no .npy or .npz files, tables or sounds{suited}")
    for kind in (others, arrays) if recipe.given else (arrays, others):
        found = [(folder + name, _status(folder + name)) for name in kind]
        if found := [one for one in found if not (one[1] and model and _identity(one[1]) == _identity(model))]:
            break
    return found
