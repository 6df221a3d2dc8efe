"""A table in text. Its first and last lines show its layout, and pandas parses the columns that are needed."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Collection, Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd

from lstmext import limits
from lstmext.arrays import Array
from lstmext.errors import InputError, warn
from lstmext.io.tables import fields
from lstmext.io.tables.columns import Fields, with_role
from lstmext.io.tables.fields import Mark, shown
from lstmext.io.tables.heading import VALUES, Row, counts_rows, heading_of, separator_of

# The layout is worked out from the head, which is the table's first rows.
MOST_ROWS_IN_THE_HEAD, FEWEST_ROWS_IN_THE_HEAD, FIELDS_IN_THE_HEAD = 200, 12, 20_000
MOST_CLOSING_ROWS = 8
_SUMMARY = re.compile(r"(grand )?(totals?|sum|mean|average)\b.*", re.IGNORECASE)
_USUAL_GAPS = ["", "NA", "N/A", "NaN", "nan", "null"]  # pandas reads these itself; any other gap is slower
_OPEN_QUOTE = "it can't be read as a table ({}); look for a quote that is not closed"


class TextSheet:
    def __init__(self, text: str, path: str, decimal: Mark | None, separators: str) -> None:
        """`separators` holds the characters that may part the columns in this kind of file."""
        csv.field_size_limit(max(csv.field_size_limit(), limits.MOST_LINE))
        data = text.replace("\r\n", "\n").replace("\r", "\n").encode()
        lines = [line[:1000].decode(errors="ignore") for line in islice(filter(bytes.strip, io.BytesIO(data)), 60)]
        is_one_column = decimal == "," and all("," in fields.marks_of(line.strip()) for line in lines)
        self._separator = "\t" if is_one_column or not lines else separator_of(lines, separators)
        self._decimal = decimal

        head = self._head_of(data)
        header_rows, self.columns, self.has_names = heading_of(head)
        self._sample, self._first = head[header_rows:], head[header_rows].number
        self.starts_with_a_count = not self.has_names and counts_rows([row.fields[0] for row in self._sample])
        self._body = self._without_closing_rows(data[head[header_rows].offset :].rstrip(b"\n"), path)

    def _rows(self, data: bytes) -> Iterator[Row]:
        """Yield every row, including the empty ones."""
        file, offset = io.BytesIO(data), 0
        lines = (line.decode() for line in file)
        lines = (
            line.strip().removeprefix("# ") + "\n" if self._separator == " " or line.isspace() else line
            for line in lines
        )
        try:
            reader = csv.reader(lines, delimiter=self._separator, skipinitialspace=True, strict=True)
            for number, row in enumerate(reader, 1):
                yield Row(number, [field.strip() for field in row], offset)
                offset = file.tell()
        except csv.Error as cause:
            raise InputError(_OPEN_QUOTE.format(cause)) from cause

    def _head_of(self, data: bytes) -> list[Row]:
        head: list[Row] = []
        for row in filter(_is_a_step, self._rows(data)):
            head.append(row)
            is_enough = len(head) >= FEWEST_ROWS_IN_THE_HEAD and len(head) * len(row.fields) > FIELDS_IN_THE_HEAD
            if is_enough or len(head) == MOST_ROWS_IN_THE_HEAD:
                break
        if not head:
            raise InputError("all its cells are empty")
        return head

    def _without_closing_rows(self, body: bytes, path: str) -> bytes:
        """Drop the totals and notes that follow the last step, and warn of each."""
        end, closing = len(body), list[Row]()
        while len(self.columns) > 1 and len(closing) < MOST_CLOSING_ROWS and (start := body.rfind(b"\n", 0, end)) > 0:
            line = body[start + 1 : end]
            row = Row(0, []) if line.count(b'"') % 2 else next(self._rows(line), Row(0, []))
            if line.count(b'"') % 2 or (_is_a_step(row) and not self._closes(row)):
                self._check_last(row, self._first + body.count(b"\n", 0, end))
                break
            closing += [row._replace(number=self._first + body.count(b"\n", 0, end))] if _is_a_step(row) else []
            end = start
        for row in reversed(closing):
            warn(f"{path}: row {row.number}, {shown(row.fields[0])}, was left out as a total or a note")
        return body[:end]

    def _closes(self, row: Row) -> bool:
        # Under labels, a lone word is a step with gaps.
        first, has_label = row.fields[0], self.columns[0].role == "text"
        is_note = not has_label and not any(row.fields[1:]) and fields.kind_of(first) not in (*VALUES, "gap")
        # A row with a date is a step of a series that happens to be called Total.
        is_dated = any(fields.kind_of(field) == "date" for field in row.fields[1:])
        return not first[:1].isdigit() and not is_dated and bool(is_note or _SUMMARY.fullmatch(first))

    def _check_last(self, row: Row, number: int) -> None:
        """Refuse a last row that begins unlike the others, since a total may have any label, or none."""
        usual = {fields.kind_of(one.fields[0]) for one in self._sample if one.number < number}
        kind = fields.kind_of(row.fields[0]) if row.fields else None
        is_gap = usual == {"number"} and kind in ("blank", "gap")
        if len(usual) == 1 and kind and kind not in usual and not is_gap:
            raise InputError(
                f"row {number} begins with {shown(row.fields[0])}, unlike the others. Remove it if it is a total or a "
                "note, and otherwise make its first cell like theirs"
            )

    def fields(self, numbers: Collection[int], others: Collection[int]) -> Fields:
        marks = {place: self._known_mark(place) for place in numbers}
        mark: Mark = next(filter(None, marks.values()), ".")
        plain = [place for place in numbers if marks[place] == mark and place not in others]
        try:
            frame = self._parsed({*numbers, *others}, plain, mark)
        except InputError:
            raise
        except ValueError:  # some number has a spelling that pandas does not read
            frame, plain = self._parsed({*numbers, *others}, [], mark), []
        rows = frame.index.to_numpy() + self._first
        values = {
            place: frame[place].to_numpy() if place in plain else self._spelled(frame[place], place, rows)
            for place in numbers
        }
        return Fields(rows, values, {at: frame[at].str.strip() for at in others})

    def _parsed(self, places: set[int], plain: list[int], mark: Mark) -> Any:
        """Parse some columns, with an index that counts from the first step. All but the `plain` ones stay text."""
        width = len(self.columns)
        last = max(with_role(self.columns, "numbers", "dates"), default=0)
        # pandas neither fills nor counts the fields that it does not keep, so one more column catches a row's excess.
        header = self._separator.join(map(str, range(width + 1))).encode()
        kept = sorted({*places, last, width})
        try:
            frame = pd.read_csv(
                io.BytesIO(header + b"\n" + self._body),
                sep=r"\s+" if self._separator == " " else self._separator,
                usecols=kept,
                index_col=False,
                dtype={str(at): np.float64 if at in plain else str for at in kept},
                decimal=mark,
                na_values={str(at): _USUAL_GAPS if at in plain else [""] for at in kept},
                keep_default_na=False,
                skipinitialspace=True,
                skip_blank_lines=False,
            ).set_axis(kept, axis=1)
        except pd.errors.ParserError as cause:
            raise InputError(_OPEN_QUOTE.format(str(cause).strip().rpartition(": ")[2])) from cause
        is_regular = (
            len(frame) == self._body.count(b"\n") + 1 and frame[last].notna().all() and frame[width].isna().all()
        )
        return frame if is_regular else frame[self._steps_among(self._rows(self._body), last, len(frame))]

    def _steps_among(self, rows: Iterable[Row], last: int, count: int) -> Array:
        """Mark the rows that are not empty, and refuse one with too few or too many fields, which may have moved."""
        width, are_steps = len(self.columns), np.zeros(count, bool)
        for number, row, _ in filter(_is_a_step, rows):
            is_short = len(row) <= last and (len(row) > 1 or self.columns[0].role == "numbers")
            if is_short or any(row[width:]):
                advice = "a cell that holds the separator, as a decimal comma does, must be in quotes"
                if is_short:
                    advice = "give it an empty cell for each value that it lacks"
                raise InputError(
                    f"row {number + self._first - 1} has {len(row)} cells, but the table has {width} columns; {advice}"
                )
            are_steps[number - 1] = True
        return are_steps

    def _known_mark(self, place: int) -> Mark | None:
        """Return the decimal mark that a column's first fields show. Between commas, it defaults to the point."""
        sample = (field for row in self._sample for field in row.fields[place : place + 1])
        return self._decimal or next(iter(fields.telling_marks(sample)), "." if self._separator == "," else None)

    def _spelled(self, texts: Any, place: int, rows: Array) -> Array:
        name = self.columns[place].name
        distinct = [field.strip() for field in texts.dropna().unique()]
        mark = self._decimal or next(iter(fields.telling_marks(distinct)), None) or self._likely_mark(distinct, name)
        return fields.numbers_in(texts, mark, name, rows)

    def _likely_mark(self, column: list[str], name: str) -> Mark:
        """Choose the decimal mark of a column whose numbers, such as 1,234 and 1.234, could be read with either."""
        numeric = with_role(self.columns, "numbers")
        sample = (field for row in self._sample for place in numeric for field in row.fields[place : place + 1])
        if len(usual := set(fields.telling_marks(sample))) == 1:
            return usual.pop()
        with_comma, with_point = (
            next((field for field in column if mark in field and fields.marks_of(field)), "") for mark in ",."
        )
        # Among numbers such as 987, 1.234 may well mean 1234.
        like_counts = any(len(field) == 3 and field.isdecimal() for field in column)
        if with_comma and not with_point and self._separator == ";":
            return ","  # a file has semicolons because its commas are decimal marks
        if with_comma or (with_point and (self._separator == ";" or (like_counts and self._separator != ","))):
            raise InputError(
                f"in column {name}, {with_comma or with_point} is ambiguous: its mark may be for decimals or for "
                "thousands. Say which mark is the decimal one, with --decimal , or --decimal ."
            )
        return "."


def _is_a_step(row: Row) -> bool:
    """Return whether a row is not empty. A lone "" is how a gap is written in a table of one column."""
    return any(row.fields) or row.fields == [""]
