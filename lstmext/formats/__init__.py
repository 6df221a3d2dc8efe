"""One module for each file format. Each returns a spec and knows no back end."""

import os
from collections.abc import Collection, Mapping
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec
from numbers import Real
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lstmext import limits
from lstmext.errors import InputError, ModelError, listed, our_fault
from lstmext.io.files import check_archive, check_start
from lstmext.io.kinds import source_of
from lstmext.ir.spec import Spec

Constants = Mapping[str, float]  # These are values for a file's scalar inputs.
RATE_INPUTS = ("sr", "sample_rate", "sampling_rate")  # Fixing one of these gives the rate of the model's sound.
_PARSERS = ("flatbuffers", "google", "json", "tarfile", "zipfile")  # The formats' own libraries read bytes with these.


class Format(NamedTuple):
    module: str  # It has read(path, select).
    suffixes: tuple[str, ...]
    extra: str = ""
    libraries: tuple[str, ...] = ()
    is_graph: bool = False  # Its `read` takes constants too.


NPZ = Format("state_dict.npz", (".npz",))
TORCH = Format("state_dict.pickles", (".pt", ".pth", ".ckpt", ".bin", ".pkl", ".tar"), "torch", ("torch",))
FORMATS = (
    NPZ,
    Format("onnx", (".onnx",), "onnx", ("onnx",), is_graph=True),
    Format("state_dict.safetensors", (".safetensors",), "safetensors", ("safetensors", "ml_dtypes")),
    TORCH,
    Format("keras", (".keras", ".h5", ".hdf5"), "keras", ("h5py",)),
    Format("tflite", (".tflite",), "tflite", ("tflite",), is_graph=True),
    Format("json", (".json", ".nam", ".aidax")),
)


def read(path: str | os.PathLike[str], select: str | None, constants: Constants | None = None) -> Spec:
    """The suffix decides the format. A bundle or a file from PyTorch may have any other name."""
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"path must name a file, not be a {type(path).__name__}; LSTM.from_arrays takes a mapping")
    file = Path(path)
    _check_file(file)
    chosen = next((entry for entry in FORMATS if file.suffix.lower() in entry.suffixes), None)
    if not chosen and (source := source_of(file.name)) != "array" and not is_zip(file):
        raise ModelError(f"it is a {source}, and no model. The model comes first, as in lstm-run MODEL INPUT")
    if not chosen:
        from lstmext.formats.state_dict.torch_archive import is_from_torch

        chosen = TORCH if is_from_torch(file) else NPZ
    if missing := [library for library in chosen.libraries if not find_spec(library)]:
        raise ModelError(
            f"reading {file.suffix} files needs lstmext's {chosen.extra} extra: pip install {' '.join(missing)}"
        )
    constants = {} if constants is None else constants
    if not isinstance(constants, Mapping) or not all(isinstance(one, Real | np.bool_) for one in constants.values()):
        raise InputError(f"constants must map names of inputs to numbers, as in {{'sr': 16000}}, not {constants!r}")
    if constants and not chosen.is_graph:
        raise InputError(f"only ONNX and TFLite files have inputs that can be set, so {listed(constants)} can't be")
    reader = import_module(f"{__name__}.{chosen.module}")
    try:
        if chosen.module == "keras" and is_zip(file):
            with file.open("rb") as archive:
                check_archive(archive, ModelError)
        spec: Spec = reader.read(file, select, *[constants] * chosen.is_graph)
    except (ModelError, InputError, MemoryError, Warning):
        raise
    except RecursionError:
        raise ModelError("the file is damaged, or is nested too deeply") from None
    except Exception as cause:
        if not _is_raised_by(cause, (*chosen.libraries, *_PARSERS)) and not isinstance(cause, OSError):
            raise ModelError(our_fault(cause)) from cause
        detail = f"{type(cause).__name__}: {cause}"
        raise ModelError(f"the file is damaged, or is no {file.suffix} model ({detail})") from cause
    rates = [float(value) for name, value in constants.items() if name in RATE_INPUTS and 1 <= value < np.inf]
    return replace(spec, sample_rate=rates[0]) if rates else spec


def _is_raised_by(error: Exception, packages: Collection[str]) -> bool:
    """A format's library may fail in any way on damaged bytes. Our own code must refuse them with a ModelError."""
    from traceback import walk_tb  # It is slow to import.

    modules = [frame.f_globals.get("__name__", "") for frame, _ in walk_tb(error.__traceback__)]
    innermost_first = (name.partition(".")[0] for name in reversed([*modules, type(error).__module__]))
    return next(name for name in innermost_first if name in ("lstmext", *packages)) in packages


def is_zip(path: Path) -> bool:
    """Go by the file's start. zipfile.is_zipfile looks for four bytes near the end, which any weight may have."""
    with path.open("rb") as file:
        return file.read(2) == b"PK"


def _check_file(path: Path) -> None:
    try:
        with path.open("rb") as file:
            check_start(file.read(64), ModelError)
        limits.check("the file's size in bytes", path.stat().st_size, limits.MOST_BYTES)
    except OSError as cause:
        raise ModelError(cause.strerror) from cause
