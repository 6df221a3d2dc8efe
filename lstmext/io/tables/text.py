"""Reads a .csv or .tsv as people save it. Only the columns that are needed are kept."""

from __future__ import annotations

import csv
import re
from array import array
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, islice
from typing import IO, Any

import numpy as np

from lstmext import limits
from lstmext.arrays import Array
from lstmext.errors import InputError, warn
from lstmext.io.files import check_start
from lstmext.io.tables import cells, columns
from lstmext.io.tables.cells import Mark
from lstmext.io.tables.columns import Table
from lstmext.io.tables.heading import VALUES, Heading, Row, counts_rows, heading_of, separator_of

ROWS_IN_THE_HEAD = 200  # from which the layout is worked out
MOST_CLOSING_ROWS = 8
_SUMMARY = re.compile(r"(grand )?(totals?|sum|mean|average)\b.*", re.IGNORECASE)


def read_text(path: str, width: int, asked: Any, decimal: Mark | None) -> Table:
    with open(path, encoding="utf-8-sig") as file:
        try:
            return _read(file, path, width, asked, decimal)
        except UnicodeDecodeError as cause:
            raise InputError(f"it is not UTF-8 text ({cause.reason}); save it as CSV UTF-8") from cause
        except csv.Error as cause:
            raise InputError(f"it can't be read as a table ({cause}); look for a quote that is not closed") from cause


def _read(file: IO[str], path: str, width: int, asked: Any, decimal: Mark | None) -> Table:
    lines = list(islice(filter(str.strip, _lines(file)), ROWS_IN_THE_HEAD))
    check_start("".join(lines[:1]).encode(), InputError)
    is_one_column = decimal == "," and all("," in cells.marks_of(line.strip()) for line in lines)
    separator = "\t" if is_one_column else separator_of(lines)
    file.seek(0)
    rows = _rows(file, separator)
    if not (head := list(islice(rows, ROWS_IN_THE_HEAD))):
        raise InputError("all its cells are empty")
    heading = heading_of(head, path)
    if heading.has_names:
        chosen = columns.features(heading.columns, width, asked)
    else:
        chosen = _unnamed_features(heading.columns, head[heading.rows :], width, asked, path)
    label = columns.label(heading.columns, chosen)

    body = _without_closing_rows(chain(head[heading.rows :], rows), heading, path)
    places = [*chosen, *([] if label is None else [label])]
    row_numbers, kept, doubts = _gathered(body, places, heading, head[heading.rows :])
    numeric = [place for place, column in enumerate(heading.columns) if column.role == "numbers"]
    sample = (cell for row in head[heading.rows :] for place in numeric for cell in row.cells[place : place + 1])
    usual = set(cells.telling_marks(sample))
    names = [heading.columns[place].name for place in chosen]
    values = np.empty((len(row_numbers), width))
    for feature, (name, column) in enumerate(zip(names, kept, strict=False)):
        mark = decimal or _mark_of(column, usual, separator, name, path)
        values[:, feature] = _checked_numbers(column, mark, name, row_numbers)
    if label is not None and heading.columns[label].role == "dates":
        _check_dates(kept[-1], heading.columns[label].name, row_numbers)
    for doubt in doubts:
        warn(f"{path}: {doubt}")
    if label is None:
        return Table(values, names)
    return Table(values, names, heading.columns[label] if heading.has_names else _unnamed(heading, label), kept[-1])


def _lines(file: IO[str]) -> Iterator[str]:
    for line in iter(partial(file.readline, limits.MOST_LINE + 1), ""):
        if len(line) > limits.MOST_LINE:
            raise InputError(f"it has a line of more than {limits.MOST_LINE:,} characters, which is past the limit")
        yield line


def _unnamed_features(found: list[columns.Column], body: list[Row], width: int, asked: Any, path: str) -> list[int]:
    """With no name to go by, only the model's width tells whether a column that counts the rows is an index."""
    if asked is None and counts_rows([row.cells[0] for row in body]):
        if (numeric := sum(column.role == "numbers" for column in found)) == width + 1:
            found = [found[0]._replace(role="index"), *found[1:]]
        elif numeric == width > 1:
            warn(f"{path}: column A only counts the rows, but was taken as a feature, as the model needs {width}")
    try:
        return columns.features(found, width, asked)
    except InputError as error:
        raise InputError(f"{error}. It has no header, so its columns go by a spreadsheet's letters") from error


def _unnamed(heading: Heading, place: int) -> columns.Column:
    return heading.columns[place]._replace(names=("",))


def _rows(file: IO[str], separator: str) -> Iterator[Row]:
    """Less the empty ones. A lone "" is not empty: it is how a gap is written in a table of one column."""
    reader = csv.reader(
        (line if line.strip() else "\n" for line in _lines(file)),
        delimiter=separator,
        skipinitialspace=True,
        strict=True,
    )
    for number, row in enumerate(reader, 1):
        stripped = [cell.strip() for cell in row]
        if any(stripped) or row == [""]:
            yield Row(number, stripped)


def _without_closing_rows(rows: Iterator[Row], heading: Heading, path: str) -> Iterator[Row]:
    """A total, or a note in the first cell, is no step. Such a row is left out only if no step follows it."""
    held: list[Row] = []
    is_wide = len(heading.columns) > 1
    for row in rows:
        first = row.cells[0]
        closes = not first[:1].isdigit() and is_wide and (_SUMMARY.fullmatch(first) or _is_note(row, heading))
        if closes and len(held) < MOST_CLOSING_ROWS:
            held.append(row)
            continue
        if held:
            yield from held
            held.clear()
        yield row
    for row in held:
        warn(f"{path}: row {row.number}, {_shown(row.cells[0])}, was left out as a total or a note")


def _is_note(row: Row, heading: Heading) -> bool:
    is_label = heading.columns[0].role == "text"  # then its number is missing
    return not is_label and not any(row.cells[1:]) and cells.kind_of(row.cells[0]) not in (*VALUES, "gap")


def _gathered(
    rows: Iterable[Row], places: Sequence[int], heading: Heading, first_rows: Sequence[Row]
) -> tuple[Sequence[int], list[list[str]], list[str]]:
    """The rows' numbers, the cells of some columns, and what may have been misread."""
    row_numbers, width = array("q"), len(heading.columns)
    valued = max(
        (place + 1 for place, column in enumerate(heading.columns) if column.role in ("numbers", "dates")), default=0
    )
    kept: list[tuple[int, list[str]]] = [(place, []) for place in places]
    doubts: list[str] = []
    number, row = first_rows[0]
    for number, row in rows:
        if len(row) != width:
            if any(row[width:]):
                raise InputError(
                    f"row {number} has {len(row)} cells, but the table has {width} columns; "
                    "a cell that holds the separator, as a decimal comma does, must be in quotes"
                )
            if len(row) < valued and not doubts:
                doubts.append(f"row {number} has only {len(row)} of {width} cells; the last were taken to be missing")
            row += [""] * (width - len(row))
        row_numbers.append(number)
        for place, column in kept:
            column.append(row[place])
    usual = {cells.kind_of(one.cells[0]) for one in first_rows if one.number < number}
    if len(usual) == 1 and cells.kind_of(row[0]) not in usual:
        doubts.append(f"row {number} begins with {_shown(row[0])}, unlike the others. Remove it, if it is no step")
    return row_numbers, [column for _, column in kept], doubts


def _mark_of(column: Sequence[str], usual: set[Mark], separator: str, name: str, path: str) -> Mark:
    """The column's own cells tell it, or else the other columns'. 1,234 and 1.234 do not."""
    if own := next(iter(cells.telling_marks(column)), None):
        return own
    if len(usual) == 1:
        return next(iter(usual))
    with_comma, with_point = (
        next((cell for cell in column if mark in cell and cells.marks_of(cell)), "") for mark in ",."
    )
    if with_comma and (with_point or separator != ";"):
        raise InputError(
            f"in column {name}, {with_comma} is ambiguous: its comma may mark decimals or thousands. "
            "Say which mark is the decimal one, with --decimal , or --decimal ."
        )
    # 1.234 among such as 987 looks like a count, whatever parts the columns.
    like_counts = with_point and separator != "," and any(len(cell) == 3 and cell.isdecimal() for cell in column)
    if (separator == ";" or like_counts) and (doubtful := with_comma or with_point):
        warn(f"{path}: in column {name}, {doubtful} was read as a decimal, not as thousands; --decimal settles that")
    return "," if with_comma else "."


def _checked_numbers(column: Sequence[str], mark: Mark, name: str, row_numbers: Sequence[int]) -> Array:
    values = cells.numbers(column, mark)
    if not (wrong := np.flatnonzero(~np.isfinite(values))).size:
        return values
    cell = column[wrong[0]]
    problem = f"holds {_shown(cell)}, which is not a number" if cell else "is empty"
    if cells.marks_of(cell) and mark not in cells.marks_of(cell):
        problem = f"holds {_shown(cell)}, but the column's decimal mark is '{mark}'"
    others = f", and {wrong.size - 1} more of its cells can't be read" * (wrong.size > 1)
    raise InputError(f"row {row_numbers[wrong[0]]} of column {name} {problem}{others}; fill it in, or remove the row")


def _check_dates(column: Sequence[str], name: str, row_numbers: Sequence[int]) -> None:
    """A row with no date is most likely a total, or a header that came again."""
    has_digit = re.compile(r"\d").search
    if (wrong := next((at for at, cell in enumerate(column) if not has_digit(cell)), None)) is not None:
        problem = f"holds {_shown(column[wrong])}, which is not a date" if column[wrong] else "has no date"
        raise InputError(f"row {row_numbers[wrong]} of column {name or 'A'} {problem}; fill it in, or remove the row")


def _shown(cell: str) -> str:
    return repr(cell if len(cell) <= 40 else cell[:40] + "...")
