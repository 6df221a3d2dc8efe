"""A table's columns: what each holds, and which are the features."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol

from lstmext.arrays import Array
from lstmext.errors import InputError, listed

ColumnRole = Literal["numbers", "dates", "times of day", "text", "index", "empty"]

_INDEX = re.compile(r"|index|unnamed: \d+(\.\d+)?", re.IGNORECASE)
_DATES = re.compile(r"(.*[ _.])?(date|date[ _]?time|time[ _]?stamp)", re.IGNORECASE)
_COMPACT_DATE = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])(\d{4}|\d{6})?")


class Column(NamedTuple):
    name: str  # its words in every row of the header, or a spreadsheet's letters
    role: ColumnRole
    aliases: tuple[str, ...] = ()  # it can also be found by its word in any one row of the header


class Fields(NamedTuple):
    """The contents of some columns, keyed by their places. Empty rows are left out."""

    row_names: Any
    numbers: Mapping[int, Array]  # float64, with NaN for a gap
    others: Mapping[int, Any]  # each is a pandas Series, as the table has it


class Sheet(Protocol):
    """A file or a frame, of which only the columns that are needed are read."""

    columns: list[Column]
    has_names: bool
    starts_with_a_count: bool  # it has no header, and its first column counts the rows

    def fields(self, numbers: Collection[int], others: Collection[int]) -> Fields: ...


def named_by(words: Sequence[Any], role: ColumnRole) -> Column:
    """Name a column from its words in the rows of the header."""
    texts = [text for word in words if (text := str(word))]
    return Column(" ".join(texts), role, (*texts, " ".join(texts[::-1])) if len(texts) > 1 else ())


def role_of_numbers(name: str, sample: Sequence[str]) -> ColumnRole:
    """Numbers that number the rows, or stand for dates, are no features unless they are asked for."""
    if _DATES.fullmatch(name) or (sample and all(map(_COMPACT_DATE.fullmatch, sample))):
        return "dates"
    return "index" if _INDEX.fullmatch(name) and all(map(str.isdecimal, sample)) else "numbers"


class Finder:
    """A finder of columns by name. Letter case and spacing matter only where they tell two columns apart."""

    def __init__(self, sheet: Sheet) -> None:
        self._sheet = sheet
        self._places: list[dict[str, list[int]]] = [{}, {}, {}]  # these are keyed by name, folded name and alias
        for place, column in enumerate(sheet.columns):
            keys = [column.name], [folded(column.name)], set(map(folded, column.aliases))
            for places, names in zip(self._places, keys, strict=True):
                for name in names:
                    places.setdefault(name, []).append(place)

    def __call__(self, names: Sequence[Any] | None, advice: str = "") -> list[int]:
        return [self._place_of(str(name), advice) for name in names or ()]

    def _place_of(self, name: str, advice: str) -> int:
        exact, loose, by_alias = self._places
        places = exact.get(name) or loose.get(folded(name)) or by_alias.get(folded(name))
        if not places:
            letters = ". It has no header, so its columns go by a spreadsheet's letters" * (not self._sheet.has_names)
            raise InputError(
                f"there is no column {name!r}; the table has {names_of(self._sheet.columns)}{letters}{advice}"
            )
        if len(places) > 1:
            whole = list(dict.fromkeys(self._sheet.columns[place].name for place in places))
            way_out = f"name one of {listed(whole)}" if len(whole) > 1 else "rename all but one"
            raise InputError(f"{len(places)} columns are called {name!r}, which is ambiguous; {way_out}")
        return places[0]


def with_role(columns: Sequence[Column], *roles: ColumnRole) -> list[int]:
    return [place for place, column in enumerate(columns) if column.role in roles]


def numeric_features(
    columns: Sequence[Column], widths: Sequence[int], doubtful: Sequence[Collection[int]]
) -> list[int]:
    """Return the numeric columns, dropping one `doubtful` group after another until their number is in `widths`."""
    places = everything = with_role(columns, "numbers")
    for group in (*doubtful, None):
        if len(places) in widths:
            return places
        places = [place for place in places if place not in (group or ())]
    found = f"{_count(len(everything), 'numeric column')}: {names_of([columns[at] for at in everything])}"
    found = found if everything else f"no numeric column among {names_of(columns)}"
    advice = "; name those to use, in order, with --columns or columns=" * (len(everything) > widths[0])
    raise InputError(f"the model takes {_count(widths[0], 'feature')}, but the table has {found}{advice}")


def check_count(names: Sequence[Any], widths: Sequence[int]) -> None:
    if len(names) not in widths:
        stacked = ". If each is a series, stack them in one column, as pandas.melt does, and use --id" * (
            widths[0] == 1
        )
        raise InputError(
            f"the model takes {_count(widths[0], 'feature')}, but the columns named are {listed(names)}{stacked}"
        )


def folded(name: Any) -> str:
    return " ".join(str(name).casefold().split())


def names_of(columns: Sequence[Column]) -> str:
    return listed((column.name for column in columns if column.name), 40)


def _count(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count > 1)}"
