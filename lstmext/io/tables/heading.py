"""Works out, from the first rows of a text table, its separator, its header, and what each column holds."""

from __future__ import annotations

import csv
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from lstmext.errors import InputError, warn
from lstmext.io.tables.cells import Kind, kind_of
from lstmext.io.tables.columns import Column, Role, role_of_numbers

SEPARATORS = ",;\t|"
VALUES = ("number", "date")
_NAMES_TIME = re.compile("date|time", re.IGNORECASE)
_UNIT_OF_TIME = re.compile("(date|time|period|year|quarter|month|week|day|hour)s?", re.IGNORECASE)


class Row(NamedTuple):
    number: int  # as a spreadsheet counts, from 1 and with the empty ones
    cells: list[str]


class Heading(NamedTuple):
    rows: int  # how many of the rows given come before the data
    columns: list[Column]
    has_names: bool


def separator_of(lines: Sequence[str]) -> str:
    """The one that leaves the least text unexplained, and then the fewest rows of an odd width."""
    if stated := re.fullmatch(r'"?sep=(.)"?', lines[0].rstrip("\n"), re.IGNORECASE):
        return stated[1]

    def misfit(separator: str) -> tuple[int, int]:
        rows = [row for row in csv.reader(lines, delimiter=separator, skipinitialspace=True) if row]
        cells = (cell.strip() for row in rows for cell in row)
        text = sum(len(cell) for cell in cells if kind_of(cell) != "number")
        return text, len(rows) - max(Counter(map(len, rows)).values(), default=0)

    best = min(SEPARATORS, key=misfit)
    return best if any(best in line for line in lines) else "\t"  # in a lone column, a later comma is a number's


def heading_of(rows: Sequence[Row], source: str) -> Heading:
    """`rows` are the first that are not empty."""
    width = max(len(row.cells) for row in rows)
    cells = [row.cells + [""] * (width - len(row.cells)) for row in rows]
    kinds = [[kind_of(cell) for cell in row] for row in cells]
    with_values = [row for row in kinds if any(kind in VALUES for kind in row)]
    if not with_values:
        raise InputError("it holds no rows of numbers; columns must be parted by commas, semicolons or tabs")
    usual = [_usual_kind(column) for column in zip(*with_values, strict=True)]
    header, start = _header_and_start(cells, kinds, usual)

    body = cells[start:]
    if not body:
        raise InputError("it has a header, but no rows of numbers")
    if not header and _is_numbering(body, usual):
        warn(f"{source}: row {rows[start].number} counts the columns from 0, so it was read as their names")
        header, start, body = [start], start + 1, body[1:]
    if not header and _may_be_names(body, usual):
        warn(
            f"{source}: row {rows[start].number} was read as a step. If it is a header, give its columns words as names"
        )
    if len(full := [at for at in header if all(cells[at][k] for k in range(width) if usual[k] == "number")]) > 1:
        warn(f"{source}: rows {rows[full[0]].number} to {rows[full[-1]].number} were all read as the header")
    header.sort(key=lambda at: _fitness_as_names(cells[at], at), reverse=True)
    names = [cells[at] for at in header]
    lacks_a_name = names and len(rows[header[0]].cells) == width - 1 and any(row[-1] for row in body)
    if lacks_a_name and counts_rows([row[0] for row in body]):
        names = [["", *row[:-1]] for row in names]  # R gives the row numbers no cell in the header

    columns = []
    for place, kind in enumerate(usual):
        own = tuple(row[place] for row in names if row[place]) or ("" if names else _letters(place),)
        own = tuple(sorted(own, key=lambda name: kind == "date" and not _NAMES_TIME.match(name)))
        columns.append(Column(own, _role(own[0], kind, [row[place] for row in body])))
    return Heading(start, columns[: _width(rows[start:], columns, bool(names))], bool(names))


def _usual_kind(column: Sequence[Kind]) -> Kind:
    counts = Counter(column)
    present: list[Kind] = [kind for kind in ("number", "date", "word") if counts[kind]]
    return max(present, key=lambda kind: counts[kind], default="gap" if counts["gap"] else "blank")


def _header_and_start(cells: list[list[str]], kinds: list[list[Kind]], usual: list[Kind]) -> tuple[list[int], int]:
    """The places of the header's rows, and of the first of data. A damaged row of data stays, to be refused."""
    valued = [place for place, kind in enumerate(usual) if kind in VALUES]
    numeric = [place for place in valued if usual[place] == "number"]
    fits = [sum(row[place] == usual[place] for place in valued) for row in kinds]
    typical = sorted(fits)[len(fits) // 2] or max(fits)
    first_whole = next(at for at, fit in enumerate(fits) if fit >= typical)

    def is_text(at: int) -> bool:
        is_a_step_of_gaps = {kinds[at][place] for place in valued} - {"blank"} == {"gap"}
        return not fits[at] and "word" in kinds[at] and not is_a_step_of_gaps

    def is_only_a_label(at: int) -> bool:
        return not any(cells[at][place] for place in valued)

    def names_columns(at: int) -> bool:
        is_title = len(usual) > 1 and not any(cells[at][1:])
        return is_text(at) and not is_title and 2 * sum(bool(cells[at][place]) for place in numeric) >= len(numeric)

    named = [at for at in range(first_whole) if names_columns(at)]
    start = named[-1] if named else 0
    while start < first_whole and is_text(start) and not (named and is_only_a_label(start)):
        start += 1
    if not named:  # names that are numbers, such as years, still show by a word above the dates
        above_dates = any(usual[place] == "date" and kinds[start][place] in ("word", "blank") for place in valued)
        above_labels = usual[0] == "word" and _UNIT_OF_TIME.fullmatch(cells[start][0])
        return ([start], start + 1) if above_dates or above_labels else ([], start)
    top = named[-1]
    while top - 1 in named:
        top -= 1
    return list(range(top, start)), start


def _is_numbering(body: list[list[str]], usual: list[Kind]) -> bool:
    """pandas calls columns 0, 1, 2 unless it is told otherwise. A lone 0 may as well be a value."""
    first = (
        body[0][1:] if not body[0][0] else [cell for cell, kind in zip(body[0], usual, strict=True) if kind != "word"]
    )
    others_are_whole = all(cell.isdecimal() or not cell for row in body[1:] for cell in row)
    if first != [str(place) for place in range(len(first))] or len(body) < 2:
        return False
    return not body[0][0] or (len(body[0]) > 1 and not others_are_whole)


def _may_be_names(body: list[list[str]], usual: list[Kind]) -> bool:
    """Names can be numbers, such as years or wavelengths. They show as whole ones above none that are."""
    numeric = [place for place, kind in enumerate(usual) if kind == "number"]
    first = [kind_of(body[0][place]) for place in numeric]
    if "word" in first:
        return "number" in first
    are_whole = [[row[place].lstrip("-").isdecimal() for place in numeric] for row in body]
    return len(body) > 3 and all(are_whole[0]) and not any(map(any, are_whole[1:]))


def _fitness_as_names(row: list[str], place: int) -> tuple[bool, int, int]:
    """Rather than units, groups or notes."""
    return any(map(_NAMES_TIME.match, row)) and any(row[1:]), len({*row} - {""}), -place


def _role(name: str, kind: Kind, cells: list[str]) -> Role:
    if kind == "number":
        return role_of_numbers(name, all(cell.isdecimal() for cell in cells))
    return "dates" if kind == "date" else "text" if kind == "word" else "empty"


def _width(body: Sequence[Row], columns: list[Column], has_names: bool) -> int:
    """Past this, a cell has no column. It would mean that the row's other cells have moved."""
    if has_names:
        return max(place + 1 for place, column in enumerate(columns) if column.name or not place)
    return Counter(len(row.cells) for row in body).most_common(1)[0][0]


def counts_rows(cells: list[str]) -> bool:
    return len(cells) > 1 and any(cells == [str(first + at) for at in range(len(cells))] for first in (0, 1))


def _letters(place: int) -> str:
    """As a spreadsheet names a column."""
    return (_letters(place // 26 - 1) if place >= 26 else "") + chr(ord("A") + place % 26)
