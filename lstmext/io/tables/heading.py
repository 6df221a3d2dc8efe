"""Works out, from the first rows of a text table, its separator, its header, and what each column holds."""

from __future__ import annotations

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from lstmext.errors import InputError
from lstmext.io.tables.columns import Column, named_by
from lstmext.io.tables.fields import FieldKind, kind_of, role_of, usual_kind

VALUES = ("number", "date")
_NAMES_TIME = re.compile("date|time", re.IGNORECASE)
_UNIT_OF_TIME = re.compile("(date|time|period|year|quarter|month|week|day|hour)s?", re.IGNORECASE)


class Row(NamedTuple):
    number: int  # it counts from 1 and includes empty rows, as in a spreadsheet
    fields: list[str]
    offset: int = 0  # where its text starts


class Heading(NamedTuple):
    rows: int  # how many of the rows given come before the data
    columns: list[Column]
    has_names: bool


def separator_of(lines: Sequence[str], separators: str) -> str:
    """Choose the separator that leaves the least text that is no number, and then the fewest rows of odd width."""
    if stated := re.fullmatch(r'"?sep=(.)"?', lines[0].rstrip("\n"), re.IGNORECASE):
        return stated[1]

    def misfit(separator: str) -> tuple[int, int]:
        rows = [row for row in csv.reader(lines, delimiter=separator, skipinitialspace=True) if row]
        fields = (field.strip() for row in rows for field in row)
        text = sum(len(field) for field in fields if kind_of(field) != "number")
        return text, len(rows) - max(Counter(map(len, rows)).values(), default=0)

    best = min(separators, key=misfit)
    return best if any(best in line for line in lines) else "\t"  # in a lone column, a comma belongs to a number


def heading_of(rows: Sequence[Row]) -> Heading:
    """Find the header and the columns from a table's first rows, of which none may be empty."""
    width = max(len(row.fields) for row in rows)
    fields = [row.fields + [""] * (width - len(row.fields)) for row in rows]
    kinds = [[kind_of(field) for field in row] for row in fields]
    with_values = [row for row in kinds if any(kind in VALUES for kind in row)]
    if not with_values:
        raise InputError(
            "it holds no rows of numbers; columns must be parted by commas, semicolons or tabs, or in a .txt by spaces"
        )
    usual = [usual_kind(column) for column in zip(*with_values, strict=True)]
    header, start = _header_and_start(fields, kinds, usual)

    body = fields[start:]
    if not body:
        raise InputError("it has a header, but no rows of numbers")
    if not header and (_is_numbering(body, usual) or _are_names(body, usual, rows[start].number)):
        header, start, body = [start], start + 1, body[1:]
    names = [fields[at] for at in header]
    lacks_a_name = names and len(rows[header[-1]].fields) == width - 1 and any(row[-1] for row in body)
    if lacks_a_name and counts_rows([row[0] for row in body]):
        names = [["", *row[:-1]] for row in names]  # R gives the row numbers no field in the header
    columns = list(_columns(names, usual, body))
    return Heading(start, columns[: _width(rows[start:], columns, bool(names))], bool(names))


def _columns(names: list[list[str]], usual: list[FieldKind], body: list[list[str]]) -> Iterator[Column]:
    for place, (kind, words) in enumerate(zip(usual, _words_by_column(names, len(usual)), strict=True)):
        if kind == "date":  # above the dates, words such as Price and Ticker name the header's rows, and not the column
            words = [word for word in words if _NAMES_TIME.match(word)][:1] or words
        words = words if names else [_letters(place)]
        yield named_by(words, role_of(" ".join(words), kind, [row[place] for row in body]))


def _words_by_column(names: list[list[str]], width: int) -> list[list[str]]:
    """Return each column's words. A spreadsheet saves a name that spans several columns in only the first."""
    lowest = [name for name in names[-1] if name] if names else []
    for row in names[:-1] if len(set(lowest)) < len(lowest) else ():
        for place in range(1, width):
            row[place] = row[place] or (row[place - 1] if names[-1][place] else "")
    return [[row[place] for row in names if row[place]] for place in range(width)]


def _header_and_start(
    fields: list[list[str]], kinds: list[list[FieldKind]], usual: list[FieldKind]
) -> tuple[list[int], int]:
    """Find the header's rows and the first row of data. A damaged row of data stays, so that it is refused later."""
    valued = [place for place, kind in enumerate(usual) if kind in VALUES]
    is_text = _text_above_the_data(kinds, usual, valued)
    named = [at for at, text in enumerate(is_text) if text and _names_columns(fields[at], usual)]
    if not named:
        start = [*is_text, False].index(False)
        return ([start], start + 1) if _names_time(fields[start], kinds[start], usual) else ([], start)
    top = start = named[-1]
    while top - 1 in named:
        top -= 1
    while start < len(is_text) and is_text[start] and any(fields[start][place] for place in valued):
        start += 1
    # A row of units may have only dashes.
    while start < len(is_text) and not fields[start][0] and set(fields[start]) <= {"", "-"}:
        start += 1
    return [at for at in range(top, start) if set(fields[at]) - {"", "-"}], start


def _text_above_the_data(kinds: list[list[FieldKind]], usual: list[FieldKind], valued: list[int]) -> list[bool]:
    """For each row above the first typical row of data, return whether it holds words instead of values."""
    fits = [sum(row[place] == usual[place] for place in valued) for row in kinds]
    typical = sorted(fits)[len(fits) // 2] or max(fits)
    first_typical = next(at for at, fit in enumerate(fits) if fit >= typical)
    only_gaps = [{row[place] for place in valued} - {"blank"} == {"gap"} for row in kinds[:first_typical]]
    return [not fits[at] and "word" in kinds[at] and not only_gaps[at] for at in range(first_typical)]


def _names_columns(row: list[str], usual: list[FieldKind]) -> bool:
    is_title = len(usual) > 1 and not any(row[1:])
    above_numbers = [field for field, kind in zip(row, usual, strict=True) if kind == "number"]
    return not is_title and 2 * sum(map(bool, above_numbers)) >= len(above_numbers)


def _names_time(row: list[str], kinds: list[FieldKind], usual: list[FieldKind]) -> bool:
    """A header whose names are numbers, such as years, still shows itself by a word above the dates."""
    above_dates = {kind for kind, below in zip(kinds, usual, strict=True) if below == "date"}
    return bool(above_dates & {"word", "blank"} or (usual[0] == "word" and _UNIT_OF_TIME.fullmatch(row[0])))


def _is_numbering(body: list[list[str]], usual: list[FieldKind]) -> bool:
    """Return whether the first row is 0, 1, 2..., pandas' default names. A lone 0 may as well be a value."""
    first = (
        body[0][1:] if not body[0][0] else [field for field, kind in zip(body[0], usual, strict=True) if kind != "word"]
    )
    others_are_whole = all(field.isdecimal() or not field for row in body[1:] for field in row)
    if first != [str(place) for place in range(len(first))] or len(body) < 2:
        return False
    return not body[0][0] or (len(body[0]) > 1 and not others_are_whole)


def _are_names(body: list[list[str]], usual: list[FieldKind], number: int) -> bool:
    """Return whether the first row holds names such as years. They show as whole numbers above only fractions."""
    numeric = [place for place, kind in enumerate(usual) if kind == "number"]
    named = [place for place in numeric if kind_of(body[0][place]) == "number"]
    are_whole = [[row[place].lstrip("-").isdecimal() for place in named] for row in body]
    if not named or len(body) < 2 or not all(are_whole[0]) or any(map(any, are_whole[1:])):
        return False
    if any(kind_of(body[0][place]) == "word" for place in numeric):
        return True
    if len(body) > 3:
        raise InputError(
            f"row {number} has whole numbers above fractions, so it may be a header or a step. If it is a header, "
            "give its columns words as names, and if it is a step, put such a header above it"
        )
    return False


def _width(body: Sequence[Row], columns: list[Column], has_names: bool) -> int:
    """Return the number of columns. A row with a field beyond them has had its other fields moved."""
    if has_names:
        return max(place + 1 for place, column in enumerate(columns) if column.name or not place)
    return Counter(len(row.fields) for row in body).most_common(1)[0][0]


def counts_rows(fields: list[str]) -> bool:
    return len(fields) > 1 and any(fields == [str(first + at) for at in range(len(fields))] for first in (0, 1))


def _letters(place: int) -> str:
    """Name a column as a spreadsheet does: A to Z, and then AA."""
    return (_letters(place // 26 - 1) if place >= 26 else "") + chr(ord("A") + place % 26)
