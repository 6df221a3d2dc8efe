"""Scalers, each as an offset and a scale for every feature: scaled = (value - offset) / scale."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lstmext.arguments import naming
from lstmext.arrays import Array, real_array
from lstmext.errors import InputError, listed
from lstmext.io import json_text, npy

PICKLES = (".pkl", ".pickle", ".joblib", ".save", ".sav", ".gz", ".bin")
PROBES = np.array([-40, -1, 0.3, 0.5, 2, 40])[:, None]  # these scaled values reach far enough out to meet any clipping
_FAR = 2.0**20


class Scaler(NamedTuple):
    offset: Array  # float64, of one value or one for each feature
    scale: Array
    columns: tuple[str, ...] = ()  # the features' names, if it knows them
    order: Array | None = None  # the feature that each scaled value comes from, if it moves them

    @property
    def width(self) -> int:
        return max(len(self.offset), len(self.scale), len(self.columns))


def scaler_of(given: Any) -> Scaler:
    """Convert a fitted scikit-learn scaler, an (offset, scale) pair, or a mapping with those and maybe columns."""
    if isinstance(given, Scaler):
        return given
    if hasattr(given, "transform") and hasattr(given, "fit"):
        return _measured(given)
    columns = ()
    if isinstance(given, Mapping):
        given, columns = _pair_in(given), given.get("columns", ())
    if not isinstance(given, tuple | list) or len(given) != 2:
        raise InputError(f"a scaler is a fitted one of scikit-learn, or (offset, scale), not a {type(given).__name__}")
    offset, scale = map(_per_feature, ("offset", "scale"), given)
    if 1 not in (len(offset), len(scale)) and len(offset) != len(scale):
        raise InputError(f"the offset has {len(offset)} values, but the scale has {len(scale)}")
    if not scale.all():
        raise InputError(f"the scale of feature {np.argmin(scale != 0)} is zero; use 1 for a feature that is constant")
    names = tuple(map(str, np.ravel(np.array(columns, object)) if columns is not None else ()))
    if names and max(len(offset), len(scale)) not in (1, len(names)):
        raise InputError(f"it names {len(names)} columns, but has {max(len(offset), len(scale))} offsets and scales")
    return Scaler(offset, scale, names)


def _pair_in(fields: object) -> tuple[Any, Any]:
    if not isinstance(fields, Mapping) or not fields.keys() >= {"offset", "scale"}:
        found = listed(fields) if fields and isinstance(fields, Mapping) else "no names"
        raise InputError(
            f"it holds {found}, but a scaler holds offset and scale, meaning (value - offset) / scale. "
            "Those are a StandardScaler's mean_ and scale_, and a MinMaxScaler's -min_ / scale_ and 1 / scale_"
        )
    if not_ours := sorted(fields.keys() & {"min", "min_", "data_min", "data_min_"}):
        raise InputError(f"it also holds {not_ours[0]}, so its scale may be a MinMaxScaler's, which is 1 / ours")
    return fields["offset"], fields["scale"]


def _per_feature(name: str, value: Any) -> Array:
    array = real_array(f"the {name}", value, InputError).astype(np.float64)
    if not array.size or array.size != max(array.shape, default=1):
        raise InputError(f"the {name} has shape {array.shape}, but must be one number, or one for each feature")
    if not np.isfinite(array).all():
        raise InputError(f"the {name} holds {array[~np.isfinite(array)][0]}, but must be finite")
    return array.reshape(-1)


def _measured(scaler: Any) -> Scaler:
    """Find a scaler's offset and scale by running it, since its attributes differ by class, option and release."""
    name = type(scaler).__name__
    if not hasattr(scaler, "n_features_in_"):
        raise InputError(f"the {name} has not been fitted")
    refusal = f"the {name} does more than shift and scale each feature, as by clipping; apply it to the data yourself"
    count, names = scaler.n_features_in_, getattr(scaler, "feature_names_in_", None)

    def scaled(values: Array) -> Array:
        if names is not None and find_spec("pandas"):  # a ColumnTransformer finds its columns by name
            import pandas

            values = pandas.DataFrame(values, columns=names)
        return np.asarray(scaler.transform(values), np.float64)

    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        try:
            start, *moved = scaled(np.vstack([np.zeros(count), np.eye(count) * _FAR]))
            order, offset, scale = (np.array(moved) != start).argmax(0), np.zeros(count), np.full(count, _FAR)
            for _ in range(2):  # the second round measures near the offset, where rounding is least
                low, high = scaled(np.array([offset, offset + scale]))
                scale[order] /= high - low
                offset[order] -= low * scale[order]
            probes = PROBES * np.linspace(1, 2, count)  # they differ in each feature, so that any mixing shows
            agrees = np.allclose(scaled(offset + probes * scale), probes[:, order], rtol=1e-5, atol=1e-5)
        except (AttributeError, TypeError, ValueError) as cause:
            raise InputError(refusal) from cause
    kept = np.unique(order)
    if not agrees or len(kept) < len(order):
        raise InputError(refusal)
    columns = () if names is None else tuple(map(str, names[kept]))
    return Scaler(offset[kept], scale[kept], columns, None if (kept == order).all() else np.searchsorted(kept, order))


def read_scaler(path: Path, allow_pickle: bool) -> Scaler:
    with naming(path):
        if path.suffix.lower() not in (".json", ".npz"):
            return scaler_of(_unpickled(path, allow_pickle))
        _pair_in(fields := _fields(path))
        return scaler_of(fields)


def _fields(path: Path) -> object:
    if path.suffix.lower() == ".npz":
        with path.open("rb") as file:
            return npy.read_archive(file, InputError)
    try:
        return json_text.read(path, InputError)
    except InputError:
        raise
    except (ValueError, RecursionError) as cause:
        raise InputError(f"it is not JSON: {cause}") from cause


def _unpickled(path: Path, allow_pickle: bool) -> object:
    if not allow_pickle:
        advice = "; a pickle can run any code, so pass --allow-pickle if you trust it"
        raise InputError(
            "a scaler is a .json or .npz with offset and scale" + advice * (path.suffix.lower() in PICKLES)
        )
    if not find_spec("sklearn"):
        raise InputError("a pickled scaler needs the library that made it: pip install scikit-learn")
    import joblib  # scikit-learn installs it, and it reads plain pickles too

    with path.open("rb") as file:
        try:
            return joblib.load(file)
        except Exception as cause:  # a pickle can fail in any way
            raise InputError(f"it can't be unpickled ({type(cause).__name__}: {cause})") from cause
