"""How a table or a sound becomes a model's steps: the options that go with such files."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple

from lstmext import limits
from lstmext.arguments import whole_number
from lstmext.errors import InputError
from lstmext.io import sound, tables
from lstmext.ir.program import Program

Source = Literal["array", "table", "sound"]

ARRAY_SUFFIXES = (".npy", ".npz")
_OPTIONS: dict[Source, tuple[str, ...]] = {
    "array": ("window", "hop", "forecast"),
    "table": ("columns", "decimal", "window", "hop", "forecast"),
    "sound": ("frame", "hop", "rate"),
}


class Recipe(NamedTuple):
    columns: str | Sequence[str] | None = None
    decimal: Literal[".", ","] | None = None
    window: int | None = None
    hop: int | None = None
    forecast: int | None = None
    frame: int | None = None
    rate: int | None = None

    @property
    def given(self) -> list[str]:
        return [name for name, value in zip(self._fields, self, strict=True) if value is not None]

    def suits(self, source: Source) -> bool:
        return set(self.given) <= set(_OPTIONS[source])

    def check(self) -> None:
        for name in {"window", "hop", "forecast", "frame", "rate"}.intersection(self.given):
            whole_number(name, getattr(self, name), 1)
        limits.check("the number of steps to forecast", self.forecast or 0, limits.MOST_FORECAST, InputError)
        limits.check("the rate", self.rate or 0, limits.MOST_HERTZ, InputError)
        if self.decimal not in (None, ".", ","):
            raise InputError(f"decimal must be '.' or ',', not {self.decimal!r}")
        if self.hop and self.forecast:
            raise InputError("a forecast starts from the last window alone, so it takes no hop")
        if not any(map(self.suits, _OPTIONS)):
            raise InputError(f"{' and '.join(self.given)} don't go together: some are for tables, and some for sound")

    def check_for(self, source: Source, program: Program) -> None:
        if others := [name for name in self.given if name not in _OPTIONS[source]]:
            raise InputError(f"--{others[0]} does not go with {'an' if source == 'array' else 'a'} {source}")
        if len(program.inputs) > 1 or program.inputs[0].port.kind == "vector":
            raise InputError("it is one sequence, but this model takes other inputs; save an .npz of x0, x1 and so on")


def source_of(path: str) -> Source:
    """By its name."""
    name = path.lower()
    return "table" if name.endswith(tables.SUFFIXES) else "sound" if name.endswith(sound.SUFFIXES) else "array"
