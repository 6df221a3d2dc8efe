"""The stages that a trace has found so far. Each feature that one gives has an id: its node and its column."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from lstmext.arrays import Array
from lstmext.errors import ModelError
from lstmext.formats.trace import symbolic
from lstmext.formats.trace.evaluation import Moves
from lstmext.formats.trace.fuse import idioms
from lstmext.formats.trace.numerics import unique
from lstmext.formats.trace.sizes import NOT_FOLLOWED, OPEN_BATCH, OPEN_STEPS, Axis, Size, Span
from lstmext.formats.trace.symbolic import Formula, Origin
from lstmext.ir import stages
from lstmext.ir.building import Builder
from lstmext.ir.spec import Node
from lstmext.ir.stages import Stage

NODE_STRIDE = 1 << 32  # An id is a node's place times this, plus a column.
STEP_NUMBERS = -NODE_STRIDE  # Plus n, this is the id of the sequence n, n + 1, n + 2..., which no stage gives.
TRUNC = stages.Activation("trunc")


def places_in(ids: Array) -> list[int]:
    places = ids // NODE_STRIDE
    is_one = places.size and not np.count_nonzero(places != places.flat[0])  # This usual case is far quicker.
    return [int(places.flat[0])] if is_one else unique(places).tolist()


@dataclass
class Iteration:
    """The iteration of a loop whose body is being traced, and what that has read so far."""

    index: int
    count: int
    counted: set[object]  # These constants follow from its counters.
    read: set[int] = field(default_factory=set)  # It takes a step of these sequences.
    time: Span | None = None
    backward: bool = False


class Dialect(NamedTuple):
    """How far the numbers in a file can be trusted to mean what the model's author wrote."""

    is_exported: bool = True  # An exporter ran the model on an example, and may have folded its sizes into the graph.
    numbers_ends: bool = False  # It also writes the end of a fixed axis as a number, where the model had no bound.
    holds_length: bool = False  # The trace takes the length that the file fixes for a plain number.
    flattens_pairs: bool = False  # Where steps are paired, those of one axis become features.
    is_literal: bool = False  # The file keeps its own number of rows, and its states are ordinary inputs and outputs.


class Network:
    def __init__(self, rows: int | None = 1, dialect: Dialect = Dialect()) -> None:  # noqa: B008
        self.builder, self.dialect = Builder(), dialect
        formula = symbolic.of_axis(symbolic.ROWS, rows, rows) if rows else symbolic.of_axis(symbolic.ROWS)
        self.batch = Span(Axis.BATCH, rows or OPEN_BATCH, None if rows and dialect.is_literal else formula, not rows)
        self.needs_own_length = dialect.holds_length  # The stages are right only at the file's own length.
        self.lengths: dict[int, str] = {}  # These nodes stand for the file's named inputs of lengths.
        self.unflattened = 0  # Features had to be taken for steps this often.
        self.picked = 0  # A single step was taken this often.
        self.implied: dict[Axis, int] = {}  # The file leaves these sizes of its input open, but runs only at them.
        self.pairs_steps = False  # Some tensor pairs every step with every other.
        self.pairs: dict[int, object] = {}  # These nodes are the leaves of such tensors; see `pairs`.
        self.zero_for_nan: set[int] = set()  # These nodes of attention give zeros where the file may give NaN.
        self.iteration: Iteration | None = None
        self._steps: dict[int, int | None] = {}  # The file may fix the length of each input that is a sequence.
        self._along: dict[Formula, int] = {}  # This has one sequence of each length.
        self._added: dict[Node, int] = {}
        self._constants: dict[object, Stage] = {}
        self._gathered: dict[bytes, int] = {}
        self._sources: dict[int, Array] = {}

    @property
    def takes_one_step(self) -> bool:
        """Return whether the file was exported for a single step, and so may have lost the axis for time."""
        return self.dialect.is_exported and set(self._steps.values()) == {1}

    @property
    def fixed_lengths(self) -> set[int]:
        """Return the lengths that the file fixes, for inputs that have several steps."""
        return {steps for steps in self._steps.values() if steps and steps > 1}

    def stage(self, place: int) -> Stage:
        return self.builder.nodes[place].stage

    def reads(self, place: int) -> tuple[int, ...]:
        return self.builder.nodes[place].reads

    def is_vector(self, place: int) -> bool:
        return self.builder.values[place].kind == "vector"

    def ids(self, place: int) -> Array:
        return np.arange(self.builder.values[place].width) + place * NODE_STRIDE

    def is_one_node(self, ids: Array) -> bool:
        """Return whether these are all of one node's features, in order."""
        return np.array_equal(ids, self.ids(int(ids[0] // NODE_STRIDE)))

    def is_copied(self, ids: Array) -> bool:
        """Return whether these features are just as the inputs give them, or cast to integers, with no rounding."""
        if not ids.size or ids.min() < 0 or self.pairs.keys() & (found := self.builder.ancestors(places_in(ids))):
            return False
        return all(isinstance(one, stages.Input | Moves) or one == TRUNC for one in map(self.stage, found))

    def add_input(self, stage: stages.Input, steps: int | None) -> int:
        place = self.builder.add(stage)
        if stage.kind != "vector":
            self._steps[place] = steps
        return place

    def add(self, stage: Stage, *reads: int) -> int:
        """Return the place of a node that gives the stage's result."""
        if isinstance(stage, stages.Scale | stages.Constant):  # A layer that is used twice keeps one copy of these.
            key = [part.tobytes() if isinstance(part, np.ndarray) else part for part in vars(stage).values()]
            stage = self._constants.setdefault((*key, *(part.dtype for part in stage.parameters)), stage)
        node = Node(stage, reads)
        if node not in self._added:
            if fused := idioms.fused(node, self.builder):
                place, chain = fused
                for simpler in chain:
                    place = self.add(simpler, place)
            else:
                place = self.builder.add(stage, *reads)
            self._added[node] = place
        return self._added[node]

    def step(self, step: stages.Step, place: int) -> int:
        return place if self.is_vector(place) else self.add(step, place)

    def sources(self, place: int) -> Array:
        """Return a node's features as the ids of the nodes that compute them, and not of any that move them."""
        if place not in self._sources:
            self._sources[place] = self._find_sources(place)
        return self._sources[place]

    def traced_back(self, ids: Array) -> Array:
        result = np.array(ids)
        for place in places_in(ids):
            own = ids // NODE_STRIDE == place
            result[own] = self.sources(place)[ids[own] % NODE_STRIDE]
        return result

    def _find_sources(self, place: int) -> Array:
        stage, reads = self.builder.nodes[place]
        match stage:
            case stages.Select():
                return np.asarray(self.sources(reads[0])[stage.indices])
            case stages.Concatenate():
                return np.concatenate(list(map(self.sources, reads)))
            case stages.Final(part="h") if (backward := self._backward_features(reads[0])) is not None:
                first, last = (self.sources(self.add(end, reads[0])) for end in (stages.Step(0), stages.LAST))
                return np.where(backward, first, last)
        return self.ids(place)

    def _backward_features(self, place: int) -> Array | None:
        """For a layer whose outputs are just its cells' h at each step, say which of them come from a backward cell."""
        layer = self.stage(place)
        if not isinstance(layer, stages.Recurrent) or layer.masked or layer.reverse_output or layer.merge != "concat":
            return None
        return np.repeat([cell.backward for cell in layer.cells], layer.widths("h"))

    def span(self, place: int) -> Span:
        """Return the time axis of a sequence."""
        clock = self.builder.values[place].clock
        if clock.input is None:
            return Span(Axis.TIME, clock.offset)
        steps = self._steps[clock.input]
        if (size := clock.steps(steps or OPEN_STEPS)) < 1:
            raise ModelError("it leaves no steps")
        if clock.most == 1 or (steps and self.dialect.holds_length):
            return Span(Axis.TIME, size)
        self._along.setdefault(formula := symbolic.of_axis(clock), place)
        return Span(Axis.TIME, size, formula, not steps and size != clock.most)

    def follows_a_fixed_length(self, place: int) -> bool:
        """Return whether a sequence's steps come from an input whose length the file fixes."""
        source = self.builder.values[place].clock.input
        return source is not None and bool(self._steps[source])

    def span_of(self, size: int) -> Span | None:
        """Return the axis from which the graph took a size, if it did."""
        formula = size.origin if isinstance(size, Size) else None
        if isinstance(formula, Formula) and formula in self._along:
            return self.span(self._along[formula])
        return self.batch if formula and formula == self.batch.formula else None

    def imply(self, span: Span, size: int) -> None:
        """Note that an open axis must have this size, and so what size that of the input has."""
        if span.label == Axis.BATCH:
            self.implied.setdefault(Axis.BATCH, size)
        elif span.formula in self._along:
            clock = self.builder.values[self._along[span.formula]].clock
            self.implied.setdefault(Axis.TIME, size * clock.stride - clock.offset)

    def in_words(self, message: str) -> str:
        """Put words in the place of the stand-ins for open sizes, which would mean nothing to the user."""
        spans = [*map(self.span, self._along.values()), self.batch]
        names = {span.size: "rows" if span is self.batch else "steps" for span in spans if span.open}

        def spelled(found: re.Match[str]) -> str:
            number, words = int(found[0].replace(",", "")), list[str]()
            for size, name in names.items():
                if number and not number % size:
                    number, words = number // size, [*words, name]
            return " x ".join([*words, *[str(number)] * (number > 1)]) if words else found[0]

        return re.sub(r"(?<![\w./'])\d+(,\d{3})*(?![\w'])", spelled, message)

    def count_of_steps(self, number: Origin) -> int:
        """Return a node for a number that the graph made by scaling and shifting a sequence's length."""
        for length, along in self._along.items():
            if isinstance(number, Formula) and number.clock == length.clock:
                ones = self.add(stages.Repeat(), self.add(stages.Constant(np.ones(1))), along)
                scale, shift = (
                    np.array([x], float) for x in (number.scale, number.shift - number.scale * length.shift)
                )
                scaling = stages.Scale(None if number.scale == 1 else scale, shift)
                return self.add(scaling, self.add(stages.Total("sum"), ones))
        raise ModelError(NOT_FOLLOWED)

    def sequence(self, place: int, time: Span | None) -> int:
        """Return a node as a sequence. A vector is repeated for every step."""
        if not self.is_vector(place):
            return place
        if time and time.formula:
            return self.add(stages.Repeat(), place, self._along[time.formula])
        return self.add(stages.Repeat(time.size if time else 1), place)

    def node(self, ids: Array, time: Span | None) -> int:
        """Return the node that gives these features of a tensor that has this time axis."""
        return self.gathered(self._with_final_states(self.settled(ids.ravel(), time)))

    def gathered(self, ids: Array) -> int:
        if not ids.size:
            raise ModelError("it leaves no features")
        if self.is_one_node(ids):
            return int(ids[0] // NODE_STRIDE)
        if (key := ids.tobytes()) not in self._gathered:
            places, columns = np.divmod(ids, NODE_STRIDE)
            starts = np.flatnonzero(np.diff(places)) + 1
            distinct = list(dict.fromkeys(places[[0, *starts]].tolist()))
            if len(starts) < 2 * len(distinct):
                runs = zip(places[[0, *starts]].tolist(), np.split(columns, starts), strict=True)
                parts = [self._columns(*run) for run in runs]
                place = self.add(stages.Concatenate(), *parts) if starts.size else parts[0]
            else:  # The nodes' features are interleaved.
                whole = np.concatenate([self.ids(place) for place in sorted(distinct)])
                place = self._columns(self.add(stages.Concatenate(), *sorted(distinct)), np.searchsorted(whole, ids))
            self._gathered[key] = place
        return self._gathered[key]

    def _columns(self, place: int, columns: Array) -> int:
        is_all = np.array_equal(columns, np.arange(self.builder.values[place].width))
        return place if is_all else self.add(stages.Select(columns), place)

    def mapped(self, ids: Array, change: Callable[[int], int]) -> Array:
        """Return the same columns of other nodes, which `change` gives for each old one."""
        if len(places := places_in(ids)) == 1:
            return np.asarray(ids + (change(places[0]) - places[0]) * NODE_STRIDE)
        old = np.array(places, np.int64)
        new = np.array([change(place) for place in old.tolist()], np.int64)
        return np.asarray(ids + (new - old)[np.searchsorted(old, ids // NODE_STRIDE)] * NODE_STRIDE)

    def settled(self, ids: Array, time: Span | None) -> Array:
        """A sequence of one step is a vector once the graph has dropped its time axis, or broadcast it."""
        if (ids < 0).any():
            raise ModelError(
                "it computes with the numbers of the steps, which can only choose steps or be compared with the lengths"
            )

        def settle(place: int) -> int:
            if self.is_vector(place) or self.span(place).size != 1:
                return place
            if time.size == 1 if time else self.takes_one_step and self._grows(place):
                return place
            stage, reads = self.builder.nodes[place]
            if isinstance(stage, stages.Pool) and not stage.inner and stage.window.size == self.span(reads[0]).size:
                window = stage.window  # Exporters write a global pooling as a window over every step.
                if not (window.positions or window.is_same or window.before or window.after):
                    return self.add(stages.Total(stage.operation), reads[0])
            return self.add(stages.Flatten(1), place)

        return self.mapped(ids, settle)

    def _grows(self, place: int) -> bool:
        clock = self.builder.values[place].clock
        return clock.input is not None and clock.most != 1

    def _with_final_states(self, ids: Array) -> Array:
        """A forward cell's last output is its final h, and so is a backward cell's first. Neither needs y stored."""
        is_alone = len(places_in(ids)) == 1

        def final(place: int) -> int:
            stage, reads = self.builder.nodes[place]
            if stage != stages.Step(0) and (is_alone or stage != stages.LAST):
                return place
            if (backward := self._backward_features(reads[0])) is None:
                return place
            used = backward[ids[ids // NODE_STRIDE == place] % NODE_STRIDE]
            return self.add(stages.FINAL, reads[0]) if (used == (stage != stages.LAST)).all() else place

        return self.mapped(ids, final)
