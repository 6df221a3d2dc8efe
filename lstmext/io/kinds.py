"""The kinds of input file, by their names."""

import os

from lstmext.errors import InputError
from lstmext.io import tables
from lstmext.options import InputKind

ARRAY_SUFFIXES = (".npy", ".npz")
WRITTEN_SOUNDS = (".wav", ".flac")
_OTHER_SOUNDS = """.mp3 .ogg .oga .opus .aif .aiff .aifc .au .snd .caf .w64 .rf64 .wave .bwf
.avr .htk .iff .svx .8svx .ircam .sf .mp2 .nist .sph .paf .pvf .sd2 .sds .voc .wve .xi"""
SOUND_SUFFIXES = (*WRITTEN_SOUNDS, *_OTHER_SOUNDS.split())
_UNREAD = {
    ".m4a .aac .mp4 .wma .webm .mkv .mov .amr": "a kind of sound that is not read; convert it to .wav or .flac",
    ".raw .pcm": "sound with no header to give its rate and type; convert it to .wav",
    ".xls .xlsb .xlsm .ods .numbers": "a kind of workbook that is not read; save it as .xlsx or .csv",
    ".json .jsonl .feather .arrow": "a kind of table that is not read; save it as .csv or .parquet",
    ".gz .bz2 .xz .7z": "a compressed file; unpack it first",
    ".onnx .keras .h5 .tflite .safetensors .pt .pth .nam .aidax": "a model, and no input. Inputs "
    "come after the model, and are tables, sounds or .npy files",
}


def source_of(path: str) -> InputKind:
    name = path.lower()
    return "table" if name.endswith(tables.SUFFIXES) else "sound" if name.endswith(SOUND_SUFFIXES) else "array"


def check_is_read(path: str | os.PathLike[str]) -> None:
    """Refuse the suffixes of formats that we know but do not read. A file with any other is tried as an array."""
    suffix = os.path.splitext(path)[1].lower()
    if kind := next((kind for suffixes, kind in _UNREAD.items() if suffix in suffixes.split()), None):
        raise InputError(f"a {suffix} file is {kind}")


def holds_numbers(path: str) -> bool:
    """Return whether a text's start is mostly digits, as a table's is and a README's is not."""
    try:
        with open(path, "rb") as file:
            start = file.read(1 << 14)
    except OSError:  # reading it will say why
        return True
    return 2 * sum(map(start.count, b"0123456789")) > sum(65 <= byte & ~32 <= 90 for byte in start)
