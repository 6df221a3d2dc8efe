"""Writes results as CSV."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import IO, Any

_FORMULA = re.compile(r"\s*[-+=@]|\t")
_PLAIN_NUMBER = re.compile(r"[-+]?\d+(\.\d*)?([eE][-+]?\d+)?")
_MAY_HOLD_A_FORMULA = re.compile(r"\r|\0[\s+=@-]")


def write_csv(file: IO[bytes], name: str, frames: Iterable[Any]) -> None:
    """The frames are the parts of one table. `name` says by its suffix what parts the columns."""
    separator = "\t" if name.lower().endswith(".tsv") else ","
    for number, frame in enumerate(frames):
        texts = {name: column.map(_as_text) for name, column in frame.items() if _may_hold_a_formula(column)}
        header = not number and list(map(_as_text, frame.columns))
        text = frame.assign(**texts).to_csv(sep=separator, index=False, header=header, lineterminator="\n")
        file.write(text.encode())


def _may_hold_a_formula(column: Any) -> bool:
    """One search of all its text, since a search of each cell would take as long as writing it."""
    return column.dtype.kind == "O" and bool(_MAY_HOLD_A_FORMULA.search("\0" + "\0".join(map(str, column.tolist()))))


def _as_text(cell: Any) -> Any:
    """A spreadsheet would run a cell that begins like a formula, and would start a row at a bare carriage return."""
    if not isinstance(cell, str):
        return cell
    cell = cell.replace("\r\n", "\n").replace("\r", "\n")
    return f"'{cell}" if _FORMULA.match(cell) and not _PLAIN_NUMBER.fullmatch(cell) else cell
