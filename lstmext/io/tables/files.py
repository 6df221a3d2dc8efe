"""Reads a table's file of any kind, and writes results as CSV."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import IO, Any

import pandas as pd

from lstmext.arrays import Array
from lstmext.errors import InputError
from lstmext.io.extras import require
from lstmext.io.tables import TEXT_SUFFIXES, dates
from lstmext.io.tables.cells import Mark
from lstmext.io.tables.columns import Table
from lstmext.io.tables.frames import table_of
from lstmext.io.tables.text import read_text

_FORMULA = re.compile(r"\s*[-+=@]|\t")
_PLAIN_NUMBER = re.compile(r"[-+]?\d+(\.\d*)?([eE][-+]?\d+)?")


def read_table(path: str, width: int, columns: Any = None, decimal: Mark | None = None) -> Table:
    if path.lower().endswith(TEXT_SUFFIXES):
        table = read_text(path, width, columns, decimal)
        dates.check_order(table, path)
        return table
    require("reading .parquet files", "parquet", "pyarrow")
    with open(path, "rb") as file:  # given a name, pandas would take a URL too
        try:
            frame = pd.read_parquet(file)
        except MemoryError:
            raise
        except Exception as cause:  # Arrow, and pandas after it, fail in many ways on a damaged file
            raise InputError(f"the file is damaged, or is no .parquet table ({cause})") from cause
    return table_of(frame, width, columns, path)


class CsvWriter:
    """Rows of y, some at a time, each after its label if there is a column of those."""

    def __init__(self, file: IO[bytes], label: str | None, separator: str = ",") -> None:
        self.file, self.label, self.separator, self.has_begun = file, label, separator, False

    def write(self, y: Array, labels: Sequence[Any] | Array = ()) -> None:
        frame = pd.DataFrame(y, columns=["y"] if y.shape[1] == 1 else [f"y{place}" for place in range(y.shape[1])])
        if self.label is not None:
            name = "label" if self.label in frame.columns else _as_text(self.label)
            frame.insert(0, name, [_as_text(label) if isinstance(label, str) else label for label in labels])
        text = frame.to_csv(
            sep=self.separator, index=False, header=not self.has_begun, na_rep="nan", lineterminator="\n"
        )
        self.file.write(text.encode())
        self.has_begun = True


def _as_text(cell: str) -> str:
    """A spreadsheet would run a cell that begins like a formula, and would start a row at a bare carriage return."""
    cell = cell.replace("\r\n", "\n").replace("\r", "\n")
    return f"'{cell}" if _FORMULA.match(cell) and not _PLAIN_NUMBER.fullmatch(cell) else cell
