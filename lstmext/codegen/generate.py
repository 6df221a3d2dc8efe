"""`generate_c`: checks its arguments, and writes the two files."""

from __future__ import annotations

import os
import re
from pathlib import Path

from lstmext import limits
from lstmext.checks import prepare
from lstmext.codegen.program import write_program
from lstmext.errors import InputError, warn
from lstmext.files import FilePath, replacing
from lstmext.model import LSTM
from lstmext.signature import whole_number
from lstmext.summary import parameter_count

_KEYWORDS = """auto break case char const continue default do double else enum extern float for goto if inline int long
    register restrict return short signed sizeof static struct switch typedef union unsigned void volatile while"""
_INCLUDED = ("math", "string", "stddef", "stdint", "features")


def generate_c(model: LSTM, out_dir: FilePath, *, name: str, max_steps: int = 1024) -> tuple[Path, Path]:
    """Write the model as standalone C in float32, and return the paths of `name`.h and `name`.c.

    A forward model takes any number of steps, and any other takes up to `max_steps`.
    """
    if not isinstance(model, LSTM):
        raise InputError(f"model must be an lstmext.LSTM, from lstmext.load, not a {type(model).__name__}")
    if not isinstance(out_dir, str | os.PathLike) or not os.fspath(out_dir) or os.path.isfile(out_dir):
        raise InputError(f"the code needs a folder, which {str(out_dir)!r} is not")
    check_name(name)
    max_steps, spec = whole_number("max_steps", max_steps, 1), model._spec
    limits.check(
        "the number of weights to write as C", sum(map(parameter_count, spec.stages)), limits.MOST_WEIGHTS_IN_C
    )
    if spec.dtype != "float32":
        spec = prepare(spec, "float32")
        warn("the model computes in float64, but generated code is float32; its weights were rounded")
    if spec.initial_h is not None and (rows := spec.initial_h.shape[1]) > 1:
        warn(f"the model stores a state for each of {rows} rows; {name}_reset takes the first, {name}_reset_to_row any")

    header, source = write_program(spec, name, max_steps, model._path and os.path.basename(model._path))
    os.makedirs(out_dir, exist_ok=True)
    paths = Path(out_dir, f"{name}.h"), Path(out_dir, f"{name}.c")
    # The two must match, so neither replaces an older file until both are written.
    with replacing(paths[0]) as header_file, replacing(paths[1]) as source_file:
        for file, text in ((header_file, header), (source_file, source)):
            file.write(text.encode("ascii"))
            file.flush()
    return paths


def check_name(name: object) -> None:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name) or name in _KEYWORDS.split():
        raise InputError(f"name must be a C identifier, such as 'amp_model', not {name!r}")
    if name.lower() in _INCLUDED:
        raise InputError(f"{name}.h would hide a header of the C library; choose another name")
