"""One module for each file format. Each returns a spec and knows no back end."""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec
from numbers import Real
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lstmext import limits
from lstmext.errors import InputError, ModelError, listed, our_fault
from lstmext.io.files import check_start
from lstmext.io.kinds import source_of
from lstmext.io.sources import Source, size_in_bytes, start_of
from lstmext.ir.spec import Spec

Constants = Mapping[str, float]  # These are values for a file's scalar inputs.
RATE_INPUTS = ("sr", "sample_rate", "sampling_rate")  # Fixing one of these gives the rate of the model's sound.
START = 4096  # So many bytes show a file's format.
HDF5 = b"\x89HDF\r\n\x1a\n"
# Programs often pass the text of model.to_json() through json.dump, which makes one string of it.
KERAS_JSON = re.compile(
    rb'(?s)(\xef\xbb\xbf)?\s*"?\{(?=.*class_name)(\s|\\n)*\\?"(class_name|module|keras_|config|backend)'
)
PICKLE = rb"\x80[\x02-\x05]"
# joblib may compress a pickle with any of these modules.
COMPRESSIONS = {"zlib": rb"\x78[\x01\x5e\x9c\xda]", "gzip": rb"\x1f\x8b", "bz2": rb"BZh", "lzma": rb"\xfd7zXZ|\x5d\0\0"}
POLICY = "policy.pth"  # A zip from Stable-Baselines3 has this member.
_PARSERS = ("flatbuffers", "google", "json", "tarfile", "zipfile")  # The formats' own libraries read bytes with these.


class Format(NamedTuple):
    module: str  # It has read(source, select).
    suffixes: tuple[str, ...]
    extra: str = ""
    libraries: tuple[str, ...] = ()
    is_graph: bool = False  # Its `read` takes constants too.


NPZ = Format("state_dict.npz", (".npz",))
ONNX = Format("onnx", (".onnx",), "onnx", ("onnx",), is_graph=True)
SAFETENSORS = Format("state_dict.safetensors", (".safetensors",), "safetensors", ("safetensors", "ml_dtypes"))
TORCH = Format("state_dict.pickles", (".pt", ".pth", ".ckpt", ".bin", ".pkl", ".tar"), "torch", ("torch",))
KERAS = Format("keras", (".keras", ".h5", ".hdf5"), "keras", ("h5py",))
TFLITE = Format("tflite", (".tflite",), "tflite", ("tflite",), is_graph=True)
JSON = Format("json", (".json", ".nam", ".aidax"))
FORMATS = (NPZ, ONNX, SAFETENSORS, TORCH, KERAS, TFLITE, JSON)


def read(source: Source, select: str | None, constants: Constants | None = None, weights: Source | None = None) -> Spec:
    constants = {} if constants is None else constants
    if not isinstance(constants, Mapping) or not all(isinstance(one, Real | np.bool_) for one in constants.values()):
        raise InputError(f"constants must map names of inputs to numbers, as in {{'sr': 16000}}, not {constants!r}")
    source, chosen = _identified(source)
    if constants and not chosen.is_graph:
        raise InputError(f"only ONNX and TFLite files have inputs that can be set, so {listed(constants)} can't be")
    if weights is not None and (is_folder(source) or not KERAS_JSON.match(start_of(source, START))):
        raise InputError(f"weights are for the JSON of a Keras model's architecture, which {source} is not")
    _require(chosen)
    reader = import_module(f"{__name__}.{chosen.module}")
    options = {"constants": constants} if chosen.is_graph else {} if weights is None else {"weights": weights}
    with blaming(chosen):
        spec: Spec = reader.read(source, select, **options)
    rates = [float(value) for name, value in constants.items() if name in RATE_INPUTS and 1 <= value < np.inf]
    return replace(spec, sample_rate=rates[0]) if rates else spec


def format_of(source: Source) -> Format:
    return _identified(source)[1]


def check_is_onnx(source: Source) -> None:
    if _by_contents(source, checked_start(source)) or source.suffix.lower() == ".ort":
        raise ModelError("a session takes an ONNX file, which this is not; lstmext.load opens other formats")
    _require(ONNX)


def is_folder(source: Source) -> bool:
    return isinstance(source, Path) and source.is_dir()


def checked_start(source: Source) -> bytes:
    try:
        check_start(start := start_of(source, START), ModelError)
        limits.check("the file's size in bytes", size_in_bytes(source), limits.MOST_BYTES)
    except OSError as cause:
        raise ModelError(cause.strerror) from cause
    return start


def _identified(source: Source) -> tuple[Source, Format]:
    """Return the file that holds the model, which may lie inside this one, and its format.

    The contents decide if they can. Otherwise the suffix does, so that a damaged file is still named rightly.
    """
    if is_folder(source) or (isinstance(source, Path) and source.name == "saved_model.pb"):
        return source, KERAS
    start = checked_start(source)
    named = next((entry for entry in FORMATS if source.suffix.lower() in entry.suffixes), None)
    if found := _by_contents(source, start):
        return source, found
    is_zip = start.startswith(b"PK")
    if is_zip and POLICY in _members(source):
        with blaming(TORCH):
            return import_module(f"{__name__}.containers").policy_in(source), TORCH
    if not named and (kind := source_of(source.suffix)) != "array" and not is_zip:
        raise ModelError(f"it is a {kind}, and no model. The model comes first, as in lstm-run MODEL INPUT")
    if any(re.match(sign, start) for sign in (PICKLE, *COMPRESSIONS.values())):
        return import_module(f"{__name__}.containers").keras_archive_in(source), KERAS
    guess = ONNX if start.startswith(b"\x08") else JSON if re.match(rb"(\xef\xbb\xbf)?\s*\{", start) else NPZ
    return source, named or guess


def _by_contents(source: Source, start: bytes) -> Format | None:
    if start.startswith(HDF5) or KERAS_JSON.match(start):
        return KERAS
    if start[4:8] == b"TFL3":
        return TFLITE
    if start[4:10] == b'\0\0\0\0{"':
        return SAFETENSORS
    if not start.startswith((b"PK", b"\x80")):
        return None
    members = _members(source) if start.startswith(b"PK") else []
    if {"config.json", "metadata.json"} <= {*members}:
        return KERAS
    from lstmext.formats.state_dict import torch_archive  # Its package is slow to import.

    if torch_archive.is_legacy(start) or torch_archive.is_checkpoint(members):
        return TORCH
    return NPZ if members and all(name.endswith(".npy") for name in members) else None


def _members(source: Source) -> list[str]:
    """Return no names for a damaged zip file, whose reader will say what is wrong."""
    import zipfile  # It is slow to import.

    with suppress(zipfile.BadZipFile, NotImplementedError, ValueError, OSError), source.open("rb") as file:
        return zipfile.ZipFile(file).namelist()
    return []


def _require(chosen: Format) -> None:
    if missing := [library for library in chosen.libraries if not find_spec(library)]:
        raise ModelError(
            f"reading {chosen.suffixes[0]} files needs lstmext's {chosen.extra} extra: pip install {' '.join(missing)}"
        )


@contextmanager
def blaming(chosen: Format) -> Iterator[None]:
    """Report a library's failure as a damaged file, and any other that no check foresaw as a fault of ours."""
    try:
        yield
    except (ModelError, InputError, MemoryError, Warning):
        raise
    except RecursionError:
        raise ModelError("the file is damaged, or is nested too deeply") from None
    except Exception as cause:
        if not _is_raised_by(cause, (*chosen.libraries, *_PARSERS)) and not isinstance(cause, OSError):
            raise ModelError(our_fault(cause)) from cause
        detail = f"{type(cause).__name__}: {cause}"
        raise ModelError(f"the file is damaged, or is no {chosen.suffixes[0]} model ({detail})") from cause


def _is_raised_by(error: Exception, packages: Collection[str]) -> bool:
    """A format's library may fail in any way on damaged bytes. Our own code must refuse them with a ModelError."""
    from traceback import walk_tb  # It is slow to import.

    modules = [frame.f_globals.get("__name__", "") for frame, _ in walk_tb(error.__traceback__)]
    innermost_first = (name.partition(".")[0] for name in reversed([*modules, type(error).__module__]))
    return next(name for name in innermost_first if name in ("lstmext", *packages)) in packages
