"""Chooses which of a table's columns are the features, and which one labels the rows."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from lstmext.arrays import Array
from lstmext.errors import InputError, listed, warn

Role = Literal["numbers", "dates", "text", "index", "empty"]

_INDEX = re.compile(r"|index|unnamed: \d+(\.\d+)?", re.IGNORECASE)
_DATES = re.compile(r"date|date[ _]?time|time[ _]?stamp", re.IGNORECASE)
_COUNTS_TIME = re.compile(r"t|(time|step|year|month|week|day|hour|second)s?\b.*", re.IGNORECASE)


class Column(NamedTuple):
    names: tuple[Any, ...]  # one from each row of the header; the first is the one to show
    role: Role

    @property
    def name(self) -> str:
        return str(self.names[0])


class Table(NamedTuple):
    values: Array  # (rows, features), all finite
    names: list[str]  # of the features
    label: Column | None = None
    labels: Sequence[Any] = ()  # that column's cells


def role_of_numbers(name: str, are_whole: bool) -> Role:
    """Numbers that number the rows, or stand for dates, are no features unless they are asked for."""
    return "dates" if _DATES.fullmatch(name) else "index" if are_whole and _INDEX.fullmatch(name) else "numbers"


def features(columns: Sequence[Column], width: int, asked: Any) -> list[int]:
    """Their places. `asked` is None, a name, or some names."""
    if asked is None:
        places = [place for place, column in enumerate(columns) if column.role == "numbers"]
        if len(places) == width:
            return places
        found = f"{len(places)} numeric column{'s' * (len(places) > 1)}: {_names([columns[at] for at in places])}"
        found = found if places else f"no numeric column among {_names(columns)}"
        advice = "; name those to use, in order, with --columns or columns=" * (len(places) > width)
        raise InputError(f"the model takes {_features(width)}, but the table has {found}{advice}")
    names = [asked] if isinstance(asked, str) or not hasattr(asked, "__iter__") else list(asked)
    places = [_place_of(name, columns) for name in names]
    if len(places) != width:
        raise InputError(f"the model takes {_features(width)}, but the columns named are {listed(names) or 'none'}")
    return places


def in_order(table: Table, fitted: Sequence[str], were_named: bool) -> Table:
    """With its features as the scaler was `fitted` to them, unless the user has named them in another order."""
    found, wanted = [_folded(name) for name in table.names], [_folded(name) for name in fitted]
    if found == wanted or sorted(found) != sorted(set(wanted)):
        return table
    if were_named:
        warn(f"the columns are taken as {listed(table.names)}, but the scaler was fitted to {listed(fitted)}")
        return table
    order = [found.index(name) for name in wanted]
    return table._replace(values=table.values[:, order], names=[table.names[place] for place in order])


def label(columns: Sequence[Column], chosen: Sequence[int]) -> int | None:
    """The first column of dates, or else of text, or else of numbers that count time."""
    others = [(place, column) for place, column in enumerate(columns) if place not in chosen]
    places = [place for role in ("dates", "text") for place, column in others if column.role == role]
    places += [place for place, column in others if column.role == "numbers" and _COUNTS_TIME.fullmatch(column.name)]
    return next(iter(places), None)


def _place_of(name: Any, columns: Sequence[Column]) -> int:
    exact = [place for place, column in enumerate(columns) if name in column.names]
    loose = [place for place, column in enumerate(columns) if _folded(name) in map(_folded, column.names)]
    places = exact or loose
    if not places:
        raise InputError(f"there is no column {name!r}; the table has {_names(columns)}")
    if len(places) > 1:
        raise InputError(f"{len(places)} columns are called {name!r}, which is ambiguous; rename all but one")
    return places[0]


def _folded(name: Any) -> str:
    return " ".join(str(name).casefold().split())


def _names(columns: Sequence[Column]) -> str:
    return listed((column.name for column in columns if column.name), 40)


def _features(count: int) -> str:
    return f"{count} feature{'s' * (count > 1)}"
