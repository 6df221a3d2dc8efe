"""Follows the data through a graph, under one assumption about its inputs' axes, and finds the best assumption."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from enum import IntEnum

import numpy as np

from lstmext.errors import ModelError
from lstmext.formats.graph.cells import loop_counters, loops, unrolled
from lstmext.formats.graph.cells.decomposition import spelled_out
from lstmext.formats.graph.inputs import Roles, beside
from lstmext.formats.graph.model import Graph, GraphNode
from lstmext.formats.trace import pairs
from lstmext.formats.trace.layouts import InputAxes, InputLayout, search
from lstmext.formats.trace.network import Dialect, Network, places_in
from lstmext.formats.trace.ops import elementwise, recurrent
from lstmext.formats.trace.ops.deferred import LoopOp, OpResult, RecurrentOp, StageOp
from lstmext.formats.trace.ops.stagewise import apply_stages
from lstmext.formats.trace.sizes import Axis, Misplaced
from lstmext.formats.trace.tensors import (
    Opaque,
    Operand,
    Tensor,
    constant,
    from_file,
    is_constant,
    is_data,
    is_given,
    is_zero,
    truth,
)
from lstmext.ir.stages import Convolution, Final, LengthMask, Pool, Scale, Total


class Fit(IntEnum):
    """How well a layout suits the first recurrent operator that the data reaches."""

    WRONG = 0
    UNKNOWN = 1
    LOOSE = 2  # Its steps are made from a vector.
    EXACT = 3  # Its steps are those of an input.


class Trace:
    """Finds every tensor's value. What can't be understood becomes Opaque, and matters only if an output needs it."""

    def __init__(
        self,
        graph: Graph,
        layout: Mapping[str, InputAxes] = {},
        lengths: Mapping[str, str] = {},
        is_one_step: bool = False,
        dialect: Dialect = Dialect(),  # noqa: B008
    ) -> None:
        """The main input comes first in `layout`. `lengths` maps each input of lengths to its x."""
        self.layout, self.lengths, self.fit, self._is_one_step = layout, lengths, Fit.UNKNOWN, is_one_step
        rows = next((axes.rows for axes in layout.values()), 1)
        self.network = Network(rows, dialect._replace(numbers_ends=graph.numbers_ends))
        self.layers = recurrent.Layers(self.network)
        self._shows_time = False  # The axis that is taken for time is the first recurrent operator's time axis.
        self._is_doubtful = False  # An operator failed in a way that suggests a wrong layout.
        # An open last axis is taken to be as wide as the first cell's input, which a window along it would disprove.
        self._guesses_width = any(
            (graph.inputs[name] or [1])[-1] is None and len(axes.shape) - 1 not in (axes.time, axes.batch)
            for name, axes in list(layout.items())[:1]
        )
        self.states: set[int] = set()  # Unrolled cells turned out to start from these inputs.
        self._rolled: set[str] = set()  # These tensors now come from the layer of such a cell.
        self._gone: set[int] = set()  # These nodes gave them before.
        self.results: dict[GraphNode, OpResult] = {}
        self.values: dict[str, Operand] = {name: from_file(array) for name, array in graph.constants.items()}
        for name in graph.inputs:
            self.values[name] = Opaque(f"the input {name!r} is not an x, an initial state or the lengths", given=True)
        self.inputs: dict[str, int] = {}
        for name in filter(layout.__contains__, graph.inputs):
            self.values[name] = given = layout[name].tensor(self.network, name, name in graph.integers)
            (self.inputs[name],) = places_in(given.values)
            if name in graph.booleans:
                self.values[name] = elementwise.not_equal(given, constant(0))
        for name, x in lengths.items():
            if x in self.inputs and not layout[x].is_vector:
                self._lengths(name, self.inputs[x])
        with np.errstate(all="ignore"):
            self._run_all(graph.nodes, self.values)
            while self.network.picked > 1 and self._roll_up(graph):
                pass
        self.failures = sum(isinstance(self.value(name), Opaque) for node in graph.nodes for name in node.outputs[:1])
        outputs = list(map(self.value, graph.outputs))
        self.is_complete = all(y.given if isinstance(y, Opaque) else not pairs.is_paired(y) for y in outputs)
        main = next(iter(layout.values()), None)
        could_be_rows = main and main.is_one_step and not main.tokens and (main.time is None or not self._shows_time)
        if self.is_complete and could_be_rows and not self.carries_state(graph):
            self.fit = min(self.fit, Fit.UNKNOWN)  # Each row starts afresh, so the rows are vectors and not steps.

    @property
    def batch_first(self) -> bool:
        sequence = next((axes for axes in self.layout.values() if not axes.is_vector), None)
        return sequence is None or (sequence.batch == 0 and sequence.time is not None)

    @property
    def score(self) -> tuple[int, ...]:
        return (
            self.fit,
            self.is_complete,
            self.is_complete or not self._is_doubtful,
            -self.failures,
            -self.network.unflattened,
        )

    @property
    def is_certain(self) -> bool:
        return self.fit is Fit.EXACT and self.is_complete and not self.network.unflattened

    def value(self, name: str) -> Operand:
        return _value(self.values, name)

    def carries_state(self, graph: Graph) -> bool:
        """Say whether the file takes a state from the call before, even if it changes that before a cell reads it."""
        gives_state = any(isinstance(self.network.stage(place), Final) for place in self.makers(graph.outputs))
        return self.layers.takes_state or (self.layers.computes_state and gives_state)

    def makers(self, names: Iterable[str]) -> set[int]:
        """Return the nodes of the network that give these tensors."""
        tensors = (x for x in map(self.value, names) if isinstance(x, Tensor) and x.is_data)
        return {place for x in tensors for place in places_in(x.values) if place >= 0}

    def places(self, names: Iterable[str]) -> set[int]:
        """Return the nodes of the network that these tensors depend on."""
        return self.network.builder.ancestors(self.makers(names))

    def is_stage(self, node: GraphNode) -> bool:
        """Return whether `select` may name it."""
        match self.results.get(node):
            case StageOp(source=Opaque(), stages=[Scale() as scaling, *_]):  # It may only work out a size.
                return max(map(len, scaling.parameters)) > 1
            case StageOp(source=source) | RecurrentOp(source=source):
                return not is_constant(source)
        return False

    def _has_windows_inside(self, x: Tensor) -> bool:
        stages = map(self.network.stage, self.network.builder.ancestors(places_in(x.values)))
        return any(isinstance(stage, Convolution | Pool) and stage.inside for stage in stages)

    def _lengths(self, name: str, x: int) -> None:
        network = self.network
        place = network.builder.add(Total("sum"), network.add(LengthMask(), x))
        network.lengths[place] = name
        self.values[name] = Tensor(network.ids(place), ((network.batch,),), True, network, is_integer=True)

    def _run_all(self, nodes: Iterable[GraphNode], values: dict[str, Operand]) -> None:
        for node in nodes:
            if all(truth(_value(values, name)) is wanted for name, wanted in node.guards):
                results = self._run(node, [_value(values, name) if name else None for name in node.inputs])
            else:
                results = [Opaque("its branch is not taken", given=True)] * len(node.outputs)
            values.update(zip(node.outputs, results, strict=False))

    def _run_inside(self, graph: Graph, given: Mapping[str, Operand], wanted: Sequence[str]) -> list[Operand]:
        values: dict[str, Operand] = {name: from_file(array) for name, array in graph.constants.items()}
        values.update(given)
        self._run_all(graph.giving(wanted), values)
        return [_value(values, name) for name in wanted]

    def _roll_up(self, graph: Graph) -> bool:
        """Put layers in the place of unrolled cells, and trace what follows again. Return whether there were any."""
        names = (name for node in graph.giving(graph.outputs, self._rolled) for name in node.outputs)
        try:
            new = unrolled.rolled_up(self.network, self.places(names) - self._gone, self._add_unrolled)
        except ModelError:  # The steps stay as they are, which is right too.
            return False
        self._gone |= new.keys()
        replaced = {}
        for name, x in self.values.items() if new else ():
            if isinstance(x, Tensor) and x.is_data and len(places := places_in(x.values)) == 1 and places[0] in new:
                replaced[name] = replace(x, values=self.network.mapped(x.values, new.__getitem__))
        self.values.update(replaced)
        self._rolled |= (changed := set(replaced))
        for node in graph.giving(graph.outputs, self._rolled):
            if changed.intersection(node.inputs):
                self._run_all([node], self.values)
                changed.update(node.outputs)
        return bool(replaced)

    def _add_unrolled(self, operator: RecurrentOp) -> tuple[Tensor, Tensor, Tensor]:
        (state,) = operator.states
        places = {place for part in state if isinstance(part, Tensor) for place in places_in(part.values)}
        if places and places <= {*self.inputs.values()} and not self.network.dialect.is_literal:
            self.states |= places
            operator = replace(operator, states=[(Opaque("a state", given=True),) * 2])
        return self._recur(operator)

    def _run(self, node: GraphNode, operands: Sequence[Operand | None]) -> list[Operand]:
        opaque = sorted((value for value in operands if isinstance(value, Opaque)), key=lambda value: value.given)
        try:
            if opaque and node.kind in ("move", "lookup") and isinstance(operands[0], Opaque):
                return [operands[0]] * len(node.outputs)
            if opaque and node.kind == "join":
                if not all(is_given(value) or is_zero(value) for value in operands):
                    raise ModelError(f"it joins data or a constant with something else: {opaque[0].reason}")
                return [opaque[0]]
            result = self.results[node] = node.describe(*operands)
            results = self._apply(result)
            if self.network.iteration:
                loop_counters.check_in_body(self.network.iteration, node, operands, results)
        except ModelError as error:
            cause = self.network.in_words(str(error))
            is_first = not opaque or opaque[0].given
            self._is_doubtful |= is_first and (isinstance(error, Misplaced) or cause != str(error))
            failure = Opaque(f"{node.op} {node.name!r} can't be run: {cause}")
            self.results.setdefault(node, failure)
            results = [failure if is_first else opaque[0]] * len(node.outputs)
        return results

    def _apply(self, result: OpResult) -> list[Operand]:
        match result:
            case StageOp():
                return [apply_stages(result)]
            case RecurrentOp():
                is_in_a_step = self._is_one_step or self.network.iteration
                return list(result.shape_outputs(*(spelled_out if is_in_a_step else self._recur)(result)))
            case LoopOp() if self._is_one_step:
                return loops.once(result, self._run_inside)
            case LoopOp():
                return loops.iterate(self.network, result, self._run_inside, self._recur)
            case list():
                return list(result)
        return [result]

    def _recur(self, operator: RecurrentOp) -> tuple[Tensor, Tensor, Tensor]:
        is_first = self.fit is Fit.UNKNOWN
        if is_first and recurrent.has_states_over_time(operator):
            self.fit = Fit.WRONG
        fits = recurrent.fits(operator, self.network, hints=is_first)
        if is_first and is_data(operator.source):
            x = recurrent.time_major(operator)
            # An x that is not in the file's own shape must have its steps taken as such.
            moved = (axes for axes in self.layout.values() if not axes.features_last)
            is_moved = any(not (axes.is_vector and self.network.dialect.is_literal) for axes in moved)
            loose = Fit.WRONG if is_moved else Fit.LOOSE
            is_exact = fits and x.values.shape[0] == 1 and not self.network.is_vector(x.node())
            is_exact = is_exact and self.network.builder.values[x.node()].clock.input is not None
            if self._guesses_width and self._has_windows_inside(x):
                fits = is_exact = False
            self.fit = Fit.EXACT if is_exact else loose if fits else Fit.WRONG
            fits, self._shows_time = self.fit is not Fit.WRONG, x.is_time(0)
        if not fits:
            raise recurrent.misplaced(operator)
        return self.layers.add(operator)


def _value(values: Mapping[str, Operand], name: str) -> Operand:
    return values.get(name) or Opaque(f"nothing makes the tensor {name!r}")


def best_trace(graph: Graph, first: GraphNode | None = None, usual: Dialect = Dialect()) -> Trace:  # noqa: B008
    """Trace for any length if that can be done, and else for just the length that the file fixes."""
    first = first or graph.first_cell
    trace = _best_layout(graph, first, usual)
    dialects = [usual._replace(holds_length=True)] * any(node.kind == "shape" for node in graph.nodes)
    dialects += [usual._replace(holds_length=True, flattens_pairs=True)] * trace.network.pairs_steps
    for dialect in () if trace.is_complete else dialects:
        if (held := _best_layout(graph, first, dialect)).is_complete and held.fit >= trace.fit:
            return held
    return trace


def _best_layout(graph: Graph, first: GraphNode | None, dialect: Dialect) -> Trace:
    """Only a recurrent operator says which axis is which, so try layouts of the inputs until one suits the first.

    Each reading of the main input is tried with the others read alike, and then each other input's in turn.
    """
    roles, width = Roles(graph, first), 1
    if not roles.main:
        return Trace(graph)
    is_open = not (graph.inputs[roles.main] or [None])[-1]
    if first and is_open and isinstance(operator := Trace(graph).results.get(first), RecurrentOp):
        width = operator.layer.input_size
    others = {name: roles.possible_axes(name, width) for name in roles.data if name != roles.main}

    def alike(main: InputAxes) -> dict[str, InputAxes]:
        return {roles.main: main} | {name: x for name, choices in others.items() for x in beside(main, choices)[:1]}

    def attempt(layout: InputLayout) -> Trace:
        trace = Trace(graph, layout, roles.lengths, dialect=dialect)
        if trace.is_complete or not (sizes := trace.network.implied):
            return trace
        fixed = {name: axes.fixed(sizes.get(Axis.TIME), sizes.get(Axis.BATCH)) for name, axes in layout.items()}
        return max(Trace(graph, fixed, roles.lengths, dialect=dialect), trace, key=lambda one: one.score)

    if not (layouts := list(map(alike, roles.possible_axes(roles.main, width)))):
        return Trace(graph)
    best = search(attempt, attempt(layouts[0]), layouts[1:])
    for name in [name for name in others if name in best.layout]:
        further = beside(best.layout[roles.main], others[name])[1:]
        best = search(attempt, best, [{**best.layout, name: axes} for axes in further])
    return best
