"""Damaged copies of a model's file, and a process that loads them within limits of time and memory.

Random bytes mostly hit weights or a checksum, so most damage is done to the file's structure instead.
"""

import faulthandler
import io
import json
import random
import shutil
import sys
import warnings
import zipfile
from contextlib import suppress
from pathlib import Path
from unittest import mock

import numpy as np

import lstmext
from lstmext.backends.layouts import features_of
from lstmext.backends.signature import alone_or_all
from lstmext.errors import OUR_FAULT
from lstmext.formats.keras.files import hdf5

MOST_SECONDS, MOST_BYTES = 60, 2 << 30  # for each copy
INTEGERS = [0, 1, 2, 3, -1, -2, 7, 255, 65_536, 2**22, 2**31 - 1, -(2**31)]
VALUES = [*INTEGERS, 2**40, 2**70, 0.5, float("nan"), None, True, False, "", "x", [], {}, [None], [[2**31]]]


def of_bytes(data, rng):
    """Sizes, offsets and codes are small words, which weights seldom are."""
    data, choice = bytearray(data), rng.random()
    words = np.frombuffer(data, "<i4", len(data) // 4)
    small = np.flatnonzero((words != 0) & (abs(words) < 1 << 16))
    if choice < 0.1:
        return data[: rng.randrange(len(data))]
    if choice < 0.4 or not small.size:
        data[rng.randrange(min(len(data), rng.choice([128, 1 << 30])))] ^= 1 << rng.randrange(8)
    else:
        at = rng.choice(small)
        words[at] = rng.choice([rng.choice(INTEGERS), words[at] + rng.choice([-1, 1]), words[rng.choice(small)]])
    return data


def of_json(text, rng):
    def places(part):
        keys = part if isinstance(part, dict) else range(len(part)) if isinstance(part, list) else ()
        for key in list(keys)[: 2 if isinstance(part, list) and "." in str(part[:1])[:9] else None]:  # few weights
            yield part, key
            yield from places(part[key])

    (holder, key), (other, other_key) = rng.choices(list(places(document := json.loads(text))), k=2)
    if (choice := rng.random()) < 0.15:
        del holder[key]
    elif choice < 0.3:
        holder[key] = json.loads(json.dumps(other[other_key]))
    else:
        holder[key] = rng.choice(INTEGERS if type(holder[key]) is int and choice < 0.8 else VALUES)
    return json.dumps(document)


def of_array(array, rng):
    if array.dtype.kind == "U":
        return np.array(of_json(text, rng) if (text := array.item()).startswith("{") else rng.choice(VALUES[:-5]) or "")
    forms = [array.T, array.ravel(), array[None], array.ravel()[:0], np.zeros(()), np.full(array.shape, np.nan)]
    forms += [array[1:], array[..., 1:]] if array.ndim else []
    return rng.choice([*forms, np.full(array.shape, rng.choice(INTEGERS)), array.astype(rng.choice("?SDB"))])


def of_hdf5(data, rng):
    import h5py

    with h5py.File(file := io.BytesIO(data), "r+") as root:
        names = []
        root.visit(names.append)
        name, choice = rng.choice(names), rng.random()
        if "model_config" in root.attrs and choice < 0.7:
            root.attrs["model_config"] = of_json(root.attrs["model_config"], rng)
        elif isinstance(item := root.pop(name), h5py.Dataset) and rng.random() < 0.8:
            root[name] = of_array(np.asarray(item), rng)
    return file.getvalue()


def of_onnx(data, rng):
    import onnx

    def places(message):
        for field, value in message.ListFields():
            if field.message_type:
                for part in value if field.is_repeated else [value]:
                    yield from places(part)
            if not field.message_type or field.is_repeated:
                yield message, field

    found = list(places(model := onnx.load_from_string(data)))
    message, field = rng.choice(found)
    value = getattr(message, field.name)
    like = getattr(rng.choice([one for one, its in found if its is field]), field.name)
    like = rng.choice(like) if field.is_repeated else like
    if isinstance(like, bytes) and len(value) % 8 == 0 and not field.is_repeated and rng.random() < 0.7:
        like = np.int64(rng.choice(INTEGERS)).tobytes() + value[8:]  # such as a shape's first size
    new = rng.choice([like, *INTEGERS]) if isinstance(like, int | float) else like
    with suppress(ValueError):  # outside an enum
        if not field.is_repeated:
            setattr(message, field.name, new)
        elif field.message_type or rng.random() < 0.2:
            del value[rng.randrange(len(value))]
        else:
            value[rng.randrange(len(value))] = new
    return model.SerializeToString()


def of_archive(data, rng):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    telling = [name for name in members if name.endswith(("config.json", "lstmext.json.npy", ".pkl"))]
    name = rng.choice(telling if telling and rng.random() < 0.6 else list(members))
    members[name] = None if rng.random() < 0.05 else of_structure(name, members[name], rng)
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name in filter(members.get, members):
            archive.writestr(name, bytes(members[name]))
    return file.getvalue()


def of_structure(name, data, rng):
    match Path(name).suffix:
        case ".json" | ".nam":
            return of_json(data, rng).encode()
        case ".npy" if rng.random() < 0.9:
            np.save(file := io.BytesIO(), of_array(np.load(io.BytesIO(data)), rng))
            return file.getvalue()
        case ".safetensors":
            end = 8 + int.from_bytes(data[:8], "little")
            header = of_json(data[8:end], rng).encode()
            return len(header).to_bytes(8, "little") + header + data[end:]
        case ".h5":
            return of_hdf5(data, rng)
        case ".onnx":
            return of_onnx(data, rng)
    return of_archive(data, rng) if data[:2] == b"PK" else of_bytes(data, rng)


def run_briefly(model):
    shapes = [(1, min(port.steps or 4, 64), *features_of(port))[port.kind == "vector" :] for port in model.inputs]
    if max(map(np.prod, shapes)) < 1 << 20:
        with suppress(lstmext.InputError):
            model(alone_or_all([np.zeros(shape) for shape in shapes]), batch_first=True)


def read_here(path, most_bytes):
    with path.open("rb") as file:
        return hdf5.read(file, most_bytes)


def is_refused(path, select, data, seed):
    """One copy in ten has its bytes damaged. The HDF5 of the others is sound, and needs no process of its own."""
    rng, is_raw = random.Random(seed), seed % 10 == 0
    path.write_bytes(of_bytes(data, rng) if is_raw else of_structure(path.name, data, rng))
    try:
        with mock.patch.object(hdf5, "read_apart", hdf5.read_apart if is_raw else read_here):
            model = lstmext.load(path, select=select)
    except lstmext.ModelError as error:
        if OUR_FAULT in str(error):
            raise
        return True
    run_briefly(model)
    return False


def load_copies(folder, copies, originals):
    """Prints the number refused. The copy that ends the process stays in the folder, and is named last on stderr."""
    faulthandler.enable()
    warnings.simplefilter("ignore")
    refused = 0
    for original, select in originals:
        with mock.patch.object(hdf5, "read_apart", read_here):
            run_briefly(lstmext.load(original, select=select))  # imports come before the limit
        path, data = Path(shutil.copy(original, folder)), Path(original).read_bytes()
        if sys.platform == "linux":
            import resource

            mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (mapped + MOST_BYTES, resource.RLIM_INFINITY))
        for seed in range(len(data), len(data) + copies):
            print(f"copy {seed} of {original}", file=sys.stderr)
            faulthandler.dump_traceback_later(MOST_SECONDS, exit=True)
            refused += is_refused(path, select, data, seed)
    faulthandler.cancel_dump_traceback_later()
    print(refused)
