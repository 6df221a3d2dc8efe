"""What the text of a cell is: a number in one spelling or another, a date, a gap or a word."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Literal

import numpy as np

from lstmext.arrays import Array

Mark = Literal[".", ","]  # the decimal one
Kind = Literal["blank", "gap", "number", "date", "word"]

_SPACES = " '\u2019\u00a0\u202f\u2009"  # which group thousands beside either mark
_CURRENCIES = "$€£¥₹"
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE = re.compile(
    rf"\d{{1,4}}([-/.])\d\d?\1\d{{1,4}}([ T,].*)?|\d{{4}}[-/]\d\d?|\d\d?[-/]\d{{4}}|\d\d?:\d\d.*"
    rf"|([a-z]+, )?(\d+[-/ .]+)?{_MONTH}[-/ ,]+\d.*|\d+[-/ .]+{_MONTH}",
    re.IGNORECASE,
)
_GAP = re.compile(r"[-+]?(nan|inf(inity)?)|n/?a|<na>|nat|null|none|missing|#\S+|[-?.\u2013\u2014]+", re.IGNORECASE)


def _spelling(mark: str, group: str) -> re.Pattern[str]:
    # Two digits may follow a separator too, as in India's 1,23,456.
    whole = rf"\d+|[1-9]\d{{0,2}}(([{group}]\d\d)*|([{group}{_SPACES}]\d{{3}})*)[{group}{_SPACES}]\d{{3}}"
    money = rf"([{_CURRENCIES}]\s?)?"
    digits = rf"(({whole})([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?"
    return re.compile(rf"{money}[-+\u2212]?{money}{digits}(\s?[{_CURRENCIES}])?")


_SPELLINGS: dict[Mark, re.Pattern[str]] = {".": _spelling(".", ","), ",": _spelling(",", ".")}
_TO_PLAIN = {
    mark: str.maketrans({mark: ".", "\u2212": "-"} | dict.fromkeys(group + _SPACES + _CURRENCIES, ""))
    for mark, group in (".,", ",.")
}


def marks_of(cell: str) -> list[Mark]:
    """Those under which it is a number."""
    return [mark for mark, spelling in _SPELLINGS.items() if spelling.fullmatch(cell)]


def kind_of(cell: str) -> Kind:
    if not cell:
        return "blank"
    if marks_of(cell):
        return "number"
    return "date" if _DATE.fullmatch(cell) else "gap" if _GAP.fullmatch(cell) else "word"


def telling_marks(cells: Iterable[str]) -> Iterable[Mark]:
    """The mark of each cell that can be read in one way only."""
    return (marks[0] for cell in cells if ("," in cell or "." in cell) and len(marks := marks_of(cell)) == 1)


def numbers(cells: Sequence[str], mark: Mark) -> Array:
    """float64, and not finite wherever a cell is no number with this mark."""
    if mark == ".":
        with suppress(ValueError):
            return np.fromiter(map(float, cells), np.float64, len(cells))
    fits, to_plain = _SPELLINGS[mark].fullmatch, _TO_PLAIN[mark]
    return np.fromiter((float(cell.translate(to_plain)) if fits(cell) else math.nan for cell in cells), np.float64)
