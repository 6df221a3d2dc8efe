"""Opens a table's file of any kind."""

from __future__ import annotations

import datetime
from functools import partial
from typing import IO, Any

import pandas as pd

from lstmext import limits
from lstmext.errors import InputError, listed
from lstmext.io.extras import require
from lstmext.io.files import blaming_the_file, check_archive, check_start
from lstmext.io.tables import SPACED_SUFFIXES
from lstmext.io.tables.columns import Sheet
from lstmext.io.tables.fields import Mark
from lstmext.io.tables.frames import FrameSheet
from lstmext.io.tables.text import TextSheet

# A table is in Unicode, or in the encoding that Windows uses for its language.
_ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "gb18030", "big5hkscs", "cp932", "cp949", "cp874"]
_ENCODINGS += [f"cp125{digit}" for digit in range(7)]


def sheet_of(path: str, decimal: Mark | None = None) -> Sheet:
    with open(path, "rb") as file:  # given a name, pandas would take a URL too
        check_start(file.peek(64), InputError)
        if path.lower().endswith(".parquet"):
            return FrameSheet(_parquet(file))
        if path.lower().endswith(".xlsx"):
            return TextSheet(_workbook(file, decimal), path, decimal, ",")
        return TextSheet(_text(file), path, decimal, ",;\t|" + " " * path.lower().endswith(SPACED_SUFFIXES))


def _text(file: IO[bytes]) -> str:
    require("reading tables", "tables", "chardet")
    import chardet

    blocks, unbroken = [], 0
    for block in iter(partial(file.read, limits.MOST_LINE), b""):
        ends = [at for end in b"\n\r" if (at := block.find(end)) >= 0]
        if unbroken + min(ends, default=len(block)) > limits.MOST_LINE:
            raise InputError(f"it has a line of more than {limits.MOST_LINE:,} bytes, which is past the limit")
        unbroken = len(block) - 1 - max(map(block.rfind, b"\n\r")) if ends else unbroken + len(block)
        blocks.append(block)
    data = b"".join(blocks)
    words = data.translate(None, b"0123456789.,-\n")  # the numbers would drown the few letters that tell
    encoding = chardet.detect(words or b" ", include_encodings=_ENCODINGS, max_bytes=len(data))["encoding"]
    try:
        return data.decode(encoding or "utf-8")
    except UnicodeDecodeError as cause:
        raise InputError("it is not text in any common encoding, so it is no table; save it as UTF-8") from cause


def _parquet(file: IO[bytes]) -> Any:
    require("reading .parquet files", "tables", "pyarrow")
    with blaming_the_file(InputError, "the file is damaged, or is no .parquet table ({})"):
        return pd.read_parquet(file)


def _workbook(file: IO[bytes], decimal: Mark | None) -> str:
    """Return the one sheet that holds numbers as CSV text, so that its header is found as in any other table."""
    require("reading .xlsx files", "tables", "openpyxl")
    with blaming_the_file(InputError, "the file is damaged, or is no .xlsx workbook ({})"):
        check_archive(file, InputError)
        sheets = pd.read_excel(file, sheet_name=None, header=None, dtype=object, na_filter=False, engine="openpyxl")
    tables = [name for name, sheet in sheets.items() if sheet.head(200).map(_is_number).any(axis=1).sum() > 2]
    if len(tables) > 1:
        raise InputError(f"the workbook has numbers on the sheets {listed(tables)}; save the one to use by itself")
    sheet = sheets[next(iter(tables or sheets))]
    if decimal == ",":  # otherwise the point in a stored number would be read as marking thousands
        sheet = sheet.map(lambda field: str(field).replace(".", ",") if _is_number(field) else field)
    return str(sheet.apply(_without_midnights).to_csv(header=False, index=False))


def _is_number(field: object) -> bool:
    return isinstance(field, int | float)


def _without_midnights(column: Any) -> Any:
    """A workbook stores a date as its midnight, so drop the times if they are all midnight."""
    if any(isinstance(field, datetime.datetime) and field.time() != datetime.time() for field in column):
        return column
    return pd.Series(
        [field.date() if isinstance(field, datetime.datetime) else field for field in column], dtype=object
    )
