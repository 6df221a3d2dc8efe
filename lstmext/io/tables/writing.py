"""Writes results as CSV."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterable
from typing import IO, Any

from lstmext.io.extras import require

_FORMULA = re.compile(r"\s*[-+=@]|\t")
_PLAIN_NUMBER = re.compile(r"[-+]?\d+(\.\d*)?([eE][-+]?\d+)?")
_NEEDS_CARE = r'^[^0-9A-Za-z]|[,"\t\n\r]'


def write_csv(file: IO[bytes], name: str, frames: Iterable[Any]) -> None:
    """Write frames that are the parts of one table. The suffix of `name` chooses commas or tabs.

    Arrow writes numbers many times faster than pandas, but quotes either all text or none.
    """
    require("writing tables", "tables", "pyarrow")
    import pyarrow as pa
    import pyarrow.compute
    import pyarrow.csv

    separator = "\t" if name.lower().endswith(".tsv") else ","
    for number, frame in enumerate(frames):
        if not number:
            csv.writer(header := io.StringIO(), delimiter=separator, lineterminator="\n").writerow(map(_as_text, frame))
            file.write(header.getvalue().encode())
        columns, quoting = [], "none"
        for _, column in frame.items():
            if column.dtype.kind in "fiu":  # in a lone column, an empty field would be an empty line
                columns.append(pa.array(column.to_numpy(), from_pandas=frame.shape[1] > 1))
                continue
            texts = pa.array(column.astype(str).where(column.notna()), pa.large_string(), from_pandas=True)
            if pa.compute.any(pa.compute.match_substring_regex(texts, _NEEDS_CARE)).as_py():
                texts, quoting = pa.array(map(_as_text, texts.to_pylist()), pa.large_string()), "needed"
            columns.append(texts)
        options = pa.csv.WriteOptions(include_header=False, delimiter=separator, quoting_style=quoting)
        pa.csv.write_csv(pa.table(columns, list(frame)), text := pa.BufferOutputStream(), options)
        file.write(text.getvalue())


def _as_text(field: Any) -> Any:
    """A spreadsheet would run a field that begins like a formula, and would start a row at a bare carriage return."""
    if not isinstance(field, str):
        return field
    field = field.replace("\r\n", "\n").replace("\r", "\n")
    return f"'{field}" if _FORMULA.match(field) and not _PLAIN_NUMBER.fullmatch(field) else field
