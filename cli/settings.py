"""Records that each hold a group of a command's options. A field has the name that click gives to its option."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import click

from lstmext import LSTM, load
from lstmext.formats import Constants
from lstmext.io.kinds import source_of
from lstmext.ir.spec import Spec
from lstmext.options import Options
from lstmext.runtime.model import read_spec
from lstmext.runtime.precisions import Request

from .common import STANDARD_STREAM

OptionGroup = TypeVar("OptionGroup", bound=NamedTuple)


def take(record: type[OptionGroup], given: dict[str, Any]) -> OptionGroup:
    """Remove the record's options from `given`. Those that the command lacks keep their defaults."""
    return record(**{name: given.pop(name) for name in record._fields if name in given})  # type: ignore[call-overload, no-any-return]


class ModelFile(NamedTuple):
    path: Path
    select: str | None
    constants: Constants
    batch_first: bool | None = None
    backend: str = "auto"
    precision: Request | None = None
    dtype: str | None = None
    weights: Path | None = None

    def load(self) -> LSTM:
        return load(**self._asdict())

    def read_spec(self) -> Spec:
        return read_spec(self.path, self.select, self.constants, self.dtype, self.batch_first, self.weights)


class Scalers(NamedTuple):
    scale_x: Path | None
    scale_y: Path | None
    allow_pickle: bool

    @property
    def paths(self) -> list[Path]:
        return [path for path in (self.scale_x, self.scale_y) if path]

    def read(self) -> list[object]:
        from lstmext.io.scalers import read_scaler

        return [path and read_scaler(path, self.allow_pickle) for path in (self.scale_x, self.scale_y)]

    def apply(self, model: LSTM, options: Options, sources: Sequence[Path]) -> tuple[LSTM, Options]:
        if not self.paths:
            return model, options
        from lstmext.batch import data_files, planning

        table = planning.first_table(sources) if self.scale_y else None
        return data_files.with_scalers(model, self.read(), options, table)


class JobSettings(NamedTuple):
    jobs: int | None
    scheduler: str | None
    resume: bool


class Files(NamedTuple):
    """The files that a run reads and writes, besides the model and its scalers."""

    sources: tuple[Path, ...]
    lengths: Path | None
    state: Path | None
    output: Path | None = None
    picture: Path | None = None

    @property
    def source(self) -> Path:
        return self.sources[0]

    def are_data(self, options: Options) -> bool:
        """Return whether the input is a table or a sound, or an array that is treated as a table."""
        to_table = self.output is not None and source_of(self.output.name) == "table"
        if not (options.given or to_table or source_of(self.source.name) != "array"):
            return False
        for_arrays = {
            "--lengths": self.lengths,
            "--state": self.state,
            "an .npz output": self.output and self.output.suffix.lower() == ".npz",
            "-": self.source == STANDARD_STREAM,
        }
        if name := next(filter(for_arrays.get, for_arrays), None):
            raise click.UsageError(f"{name} goes with arrays alone, and not with tables, sounds, windows or forecasts")
        return True
