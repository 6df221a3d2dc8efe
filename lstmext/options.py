"""How a table or a sound becomes a model's steps, and its results a file. A model may keep these with it."""

from __future__ import annotations

import csv
import math
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from numbers import Integral, Real
from typing import Any, Literal, NamedTuple

from lstmext import limits
from lstmext.arguments import check_flag, whole_number
from lstmext.errors import InputError, listed

InputKind = Literal["array", "table", "sound"]
Names = tuple[str | int, ...]

SPEECH = 0.5  # a segment starts at this probability, unless another is given
_FOR_ARRAYS = ("window", "hop", "forecast", "score")
_FOR: dict[InputKind, tuple[str, ...]] = {
    "array": _FOR_ARRAYS,
    "table": (*_FOR_ARRAYS, "columns", "decimal", "target", "lead", "id", "static", "fill", "keep_order"),
    "sound": ("frame", "hop", "rate", "mono", "segments", "knobs", "gain"),
}
_CLASHES = {
    ("forecast", "hop"): "a forecast starts from the last window alone",
    ("forecast", "score"): "a score is for the rows that are there",
    ("score", "target"): "a score compares y with all of x",
    ("frame", "knobs"): "a step is either a frame of samples, or one sample and the knobs",
}


class Options(NamedTuple):
    """The options of a run. None means that one was not given. Make these with `options_of`, which checks them."""

    columns: Names | None = None
    decimal: Literal[".", ","] | None = None
    window: int | None = None
    hop: int | None = None
    forecast: int | None = None  # 0 turns a stored one off
    target: Names | None = None
    lead: int | None = None
    id: Names | None = None
    static: Names | None = None
    fill: Literal["linear", "last"] | None = None
    score: bool | None = None
    keep_order: bool | None = None
    frame: int | None = None
    rate: int | None = None
    mono: bool | None = None
    segments: float | None = None  # 0 turns a stored one off
    knobs: tuple[float, ...] | None = None
    gain: float | None = None

    @property
    def given(self) -> dict[str, Any]:
        return {name: value for name, value in self._asdict().items() if value is not None}

    def suits(self, source: InputKind) -> bool:
        return self.given.keys() <= set(_FOR[source])

    def over(self, stored: Options, source: InputKind | None = None) -> Options:
        """Return these options, plus the stored ones that do not clash with them and that suit this kind of input."""
        if source and (others := [name for name in self.given if name not in _FOR[source]]):
            raise InputError(f"{flag(others[0])} does not go with {'an' if source == 'array' else 'a'} {source}")
        outdated = {other for pair in _CLASHES for mine, other in (pair, pair[::-1]) if getattr(self, mine)}
        kept = {name: value for name, value in stored.given.items() if source is None or name in _FOR[source]}
        return Options(**{name: value for name, value in kept.items() if name not in outdated} | self.given)

    def __str__(self) -> str:
        """Spell the options as they are given on the command line."""
        words = []
        for name, value in self.given.items():
            text = ",".join(map(str, value)) if isinstance(value, tuple) else value
            words.append(flag("no_" * (not value) + name) if isinstance(value, bool) else f"{flag(name)} {text}")
        return " ".join(words)


NO_OPTIONS = Options()


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def options_of(given: Mapping[str, Any]) -> Options:
    """Check and convert the options that a user passed, or that a bundle holds."""
    if unknown := sorted(given.keys() - set(Options._fields)):
        raise TypeError(f"there is no option {unknown[0]}; the options are {listed(Options._fields, 30)}")
    options = Options(**{name: _CHECKS[name](name, value) for name, value in given.items() if value is not None})
    limits.check("the number of steps to forecast", options.forecast or 0, limits.MOST_FORECAST, InputError)
    limits.check("the lead", options.lead or 0, limits.MOST_FORECAST, InputError)
    limits.check("the rate", options.rate or 0, limits.MOST_HERTZ, InputError)
    for (first, second), reason in _CLASHES.items():
        if getattr(options, first) and getattr(options, second):
            raise InputError(f"{reason}, so {flag(first)} takes no {flag(second)}")
    return options


def _items(value: Any) -> list[Any]:
    """Return a list, splitting text at its commas as the command line does."""
    if isinstance(value, str):
        return next(csv.reader([" ".join(value.splitlines())], skipinitialspace=True))
    return list(value) if isinstance(value, Iterable) else [value]


def _names(name: str, value: Any) -> Names:
    """A column of a header of several rows may come as a tuple of its words."""
    names = [" ".join(map(str, one)) if isinstance(one, tuple) else one for one in _items(value)]
    if not names:
        raise InputError(f"{name} must name at least one column")
    return tuple(int(one) if isinstance(one, Integral) else str(one) for one in names)


def _number(name: str, value: Any, least: float = -math.inf, most: float = math.inf) -> float:
    if not isinstance(value, Real) or not math.isfinite(value) or not least <= float(value) <= most:
        bounds = f" from {least:g} to {most:g}" * math.isfinite(least)
        raise InputError(f"{name} must be a number{bounds}, not {value!r}")
    return float(value)


def _knobs(name: str, value: Any) -> tuple[float, ...]:
    try:
        return tuple(_number(name, float(one)) for one in _items(value))
    except (TypeError, ValueError):
        raise InputError(f"{name} must be numbers, such as 0.2,0.9, not {value!r}") from None


def _choice(choices: tuple[str, ...], name: str, value: Any) -> Any:
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}")
    return value


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    **dict.fromkeys(("columns", "target", "id", "static"), _names),
    **dict.fromkeys(("window", "hop", "frame", "rate"), partial(whole_number, least=1)),
    **dict.fromkeys(("forecast", "lead"), partial(whole_number, least=0)),
    **dict.fromkeys(("score", "keep_order", "mono"), check_flag),
    "decimal": partial(_choice, (".", ",")),
    "fill": partial(_choice, ("linear", "last")),
    "segments": lambda name, value: _number(name, SPEECH if value is True else value, 0, 1),
    "knobs": _knobs,
    "gain": partial(_number, least=-200, most=200),
}
