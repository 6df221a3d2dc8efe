"""What the text of a table's field is: a number in one spelling or another, a date, a gap or a word."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import numpy as np

from lstmext.arrays import Array
from lstmext.errors import InputError
from lstmext.io.tables.columns import ColumnRole, role_of_numbers

Mark = Literal[".", ","]  # a decimal mark
FieldKind = Literal["blank", "gap", "number", "date", "word"]

_SPACES = " '\u2019\u00a0\u202f\u2009"  # these may group thousands, whichever the decimal mark is
_CURRENCIES = "$€£¥₹"
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE = re.compile(
    rf"\d{{1,4}}([-/.])\d\d?\1\d{{1,4}}([ T,].*)?|\d{{4}}[-/]\d\d?|\d\d?[-/]\d{{4}}|\d\d?:\d\d.*"
    rf"|\d{{4}}[- ]?(Q[1-4]|M\d\d|{_MONTH})|Q[1-4][- ]\d{{4}}|\d{{4}} ?[年년] ?\d\d? ?[月월].*"
    rf"|([a-z]+,? )?(\d+[-/ .]+)?{_MONTH}[-/ ,]+\d.*|\d+[-/ .]+{_MONTH}",
    re.IGNORECASE,
)
TIME_OF_DAY = re.compile(r"\d\d?:\d\d(:\d\d(\.\d+)?)?( ?[ap]m)?", re.IGNORECASE)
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


def marks_of(field: str) -> list[Mark]:
    """Return the decimal marks with which this field is a number."""
    return [mark for mark, spelling in _SPELLINGS.items() if spelling.fullmatch(_sign_first(field))]


def _sign_first(field: str) -> str:
    """Accounts write a negative number as (1.5) or 1.5-."""
    if field.startswith("(") and field.endswith(")"):
        return "-" + field[1:-1]
    return "-" + field[:-1] if field.endswith("-") else field


def kind_of(field: str) -> FieldKind:
    if not field:
        return "blank"
    if field.removeprefix("-").replace(".", "", 1).isdecimal() or marks_of(field):
        return "number"
    return "date" if _DATE.fullmatch(field) else "gap" if _GAP.fullmatch(field) else "word"


def telling_marks(fields: Iterable[str]) -> Iterable[Mark]:
    """Yield the decimal mark of each field that can be read in one way only."""
    return (marks[0] for field in fields if ("," in field or "." in field) and len(marks := marks_of(field)) == 1)


def number_in(field: str, mark: Mark) -> float | None:
    """Return the number, or NaN for a gap, or None for anything that is no number with this decimal mark."""
    if _SPELLINGS[mark].fullmatch(signed := _sign_first(field)):
        return float(signed.translate(_TO_PLAIN[mark]))
    return math.nan if not field or _GAP.fullmatch(field) else None


def role_of(name: str, kind: FieldKind, sample: Sequence[str]) -> ColumnRole:
    """Return the role of a column whose fields are mostly of this kind."""
    if kind == "date":
        return "times of day" if any(map(TIME_OF_DAY.fullmatch, sample)) else "dates"
    return role_of_numbers(name, sample) if kind == "number" else "text" if kind == "word" else "empty"


def usual_kind(kinds: Iterable[FieldKind]) -> FieldKind:
    counts = Counter(kinds)
    present: list[FieldKind] = [kind for kind in ("number", "date", "word") if counts[kind]]
    return max(present, key=lambda kind: counts[kind], default="gap" if counts["gap"] else "blank")


def numbers_in(texts: Any, mark: Mark, name: str, row_names: Any) -> Array:
    """Convert a pandas Series that holds spellings which pandas does not read, such as $1,200 or n/a."""
    codes, fields = texts.fillna("").astype(str).str.strip().factorize()
    values = [number_in(field, mark) for field in fields]
    if None in values:
        field = fields[wrong := values.index(None)]
        problem = f"but the column's decimal mark is '{mark}'" if marks_of(field) else "which is not a number"
        row = row_names[np.argmax(codes == wrong)]
        raise InputError(f"row {row} of column {name} holds {shown(field)}, {problem}; correct it, or remove the row")
    return np.asarray(np.array(values, np.float64)[codes])


def shown(field: object) -> str:
    return repr(text if len(text := str(field)) <= 40 else text[:40] + "...")
