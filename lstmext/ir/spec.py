"""The one description of a model. Formats make it, `checks.prepare` vouches for it, and `lowering` reads it."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import count
from typing import Literal, NamedTuple

from lstmext import limits
from lstmext.arrays import Array
from lstmext.errors import ModelError, located
from lstmext.ir.clocks import Clock
from lstmext.ir.fields import check_count
from lstmext.ir.quantised import Precision
from lstmext.ir.stages import AnyMask, Cell, Embedding, Input, LengthMask, Recurrent, Select, Stage, Value
from lstmext.options import NO_OPTIONS, Options
from lstmext.records import cached_property, record

# An input's `steps` may be those that the file was built for, merely an example's, or the only ones that are right.
LengthRule = Literal["built", "example", "only"]


class Node(NamedTuple):
    stage: Stage
    reads: tuple[int, ...] = ()  # the places of earlier nodes


class Output(NamedTuple):
    name: str
    node: int


def value_of(node: Node, earlier: Sequence[Value]) -> Value:
    """Check a node and return its value. `earlier` holds the values of the nodes before it."""
    if not isinstance(node.stage, Stage) or not isinstance(node.reads, tuple):
        raise ModelError("it is not a stage")
    for place in node.reads:
        check_count("the place of a stage that it reads", place, 0, len(earlier) - 1)
    reads = [earlier[place] for place in node.reads]
    value = node.stage.output(reads)
    if isinstance(node.stage, Input) and value.kind != "vector":
        value = value._replace(clock=Clock(len(earlier)))
    limits.check("its width", value.width, limits.MOST_FEATURES)
    if value.clock.is_empty:
        raise ModelError("it leaves no steps")
    if len(counts := sorted({clock.offset for clock in node.stage.lined_up(reads) if clock.input is None})) > 1:
        raise ModelError(f"it needs sequences of one length, but has {counts[0]} steps and {counts[-1]}")
    return value


@record(frozen=True, eq=False)
class Spec:
    nodes: tuple[Node, ...]  # the inputs, and then each stage after those that it reads
    outputs: tuple[Output, ...]
    dtype: Literal["float32", "float64"] = "float32"
    batch_first: bool | None = None  # None: the file does not say
    initial_h: Array | None = None  # (cells, 1 or B, widest P)
    initial_c: Array | None = None  # (cells, 1 or B, widest H)
    sample_rate: float | None = None  # in Hz, of the sound that the file says it was made for
    columns: tuple[str, ...] = ()  # the names of a lone input's features, where its scaler knew them
    stateful: bool = False  # the file says that it was trained with its state carried between calls
    dequantised: bool = False  # the file's weights were integers
    precision: Precision | None = None  # the narrowest type that a `Quantised` may have, though there may be none
    length_rule: LengthRule = "built"
    needs_state: bool = False  # it is part of a file that computes its initial state, so there is no default
    is_plug_in: bool = False  # its first feature is a sample of sound, and any others are knobs
    options: Options = NO_OPTIONS  # for tables and sounds

    @property
    def rate(self) -> float | None:
        """Return the sample rate that the model's file records, or else the one that its format or its user gives."""
        return self.sample_rate or self.options.rate

    @cached_property
    def values(self) -> list[Value]:
        """Return each node's value, or raise ModelError for a node that does not fit what it reads."""
        values: list[Value] = []
        for place, node in enumerate(self.nodes):
            where = "an input" if place < len(self.inputs) else f"stage {self.labels[place]}"
            with located(f"{where} ({type(node.stage).__name__.lower()})"):
                values.append(value_of(node, values))
        return values

    @cached_property
    def inputs(self) -> list[Input]:
        return [node.stage for node in self.nodes if isinstance(node.stage, Input)]

    @cached_property
    def layers(self) -> list[Recurrent]:
        return [node.stage for node in self.nodes if isinstance(node.stage, Recurrent)]

    @cached_property
    def cells(self) -> list[Cell]:
        return [cell for layer in self.layers for cell in layer.cells]

    @cached_property
    def readers(self) -> list[list[int]]:
        """Return the places of each node's readers. An output counts as the place past the last."""
        readers: list[list[int]] = [[] for _ in self.nodes]
        for place, node in enumerate(self.nodes):
            for read in node.reads:
                readers[read].append(place)
        for output in self.outputs:
            readers[output.node].append(len(self.nodes))
        return readers

    @property
    def state_widths(self) -> tuple[int, int]:
        """Return the widths of h and c, which are those of the widest cells."""
        widths = [(0, 0), *((cell.output_size, cell.hidden_size) for cell in self.cells)]
        return max(h for h, _ in widths), max(c for _, c in widths)

    @property
    def takes_lengths(self) -> bool:
        """Return whether the file itself takes the lengths, and so says what padded steps give."""
        return any(isinstance(node.stage, LengthMask) for node in self.nodes)

    @property
    def parameter_count(self) -> int:
        """Count the weights. Those that several stages share count once."""
        return sum({id(array): array.size for node in self.nodes for array in node.stage.parameters}.values())

    @cached_property
    def looking_ahead(self) -> list[int]:
        """Return the places of the stages that need later steps than the one that they give."""
        places: list[int] = []
        sees_time: list[bool] = []
        for place, (node, value) in enumerate(zip(self.nodes, self.values, strict=True)):
            summaries = [read for read in node.reads if sees_time[read] and self.values[read].kind == "vector"]
            if node.stage.reach == "whole" or (summaries and value.kind == "sequence"):
                places.append(place)
            sees_time.append(value.kind != "vector" or any(sees_time[read] for read in node.reads))
        return places

    @cached_property
    def tables(self) -> list[list[Array]]:
        """Return, for each input, the tables of the embeddings that read its tokens."""
        tables: list[list[Array]] = [[] for _ in self.inputs]
        for stage, reads in self.nodes:
            if isinstance(stage, Embedding) and self.values[reads[0]].kind == "tokens":
                tables[reads[0]].append(stage.table)
        return tables

    @cached_property
    def categories(self) -> list[dict[int, int]]:
        """Return, for each input, the features that go straight to an embedding, and how many categories each has."""
        found: list[dict[int, int]] = [{} for _ in self.inputs]
        for stage, reads in self.nodes:
            if isinstance(stage, Embedding) and self.values[place := reads[0]].kind != "tokens":
                columns = list(range(self.values[place].width))
                if isinstance(choice := self.nodes[place].stage, Select):
                    columns, place = choice.indices.tolist(), self.nodes[place].reads[0]
                for column in columns if place < len(found) else ():
                    found[place][column] = min(len(stage.table), found[place].get(column, len(stage.table)))
        return found

    @cached_property
    def labels(self) -> list[str]:
        """Return the names that users see: inputs count from x0, masks from m1, and other stages from 1."""
        counters = {"x": count(), "m": count(1), "": count(1)}
        kinds = ("x" if isinstance(stage, Input) else "m" * isinstance(stage, AnyMask) for stage, _ in self.nodes)
        labels = [f"{kind}{next(counters[kind])}" for kind in kinds]
        return ["x", *labels[1:]] if len(self.inputs) == 1 else labels

    def describe(self, place: int) -> str:
        stage, reads = self.nodes[place]
        return stage.describe([self.values[read] for read in reads])

    def name(self, place: int) -> str:
        return f"{self.labels[place]} {self.describe(place).partition(':')[0]}"
