"""Which sequences line up, how long an input must be, and which stages are needed for one step alone."""

from __future__ import annotations

from dataclasses import replace

from lstmext.errors import ModelError
from lstmext.ir.clocks import ONCE, Clock, fixed
from lstmext.ir.program import Agreement
from lstmext.ir.spec import Spec
from lstmext.ir.stages import Constant, Step, Value


class Timing:
    """Clocks that a call must make equal become one, so that their sequences can share a pass."""

    def __init__(self, spec: Spec) -> None:
        self._spec, self._padded = spec, spec.takes_lengths
        self._stand_ins: dict[Clock, Clock] = {}
        agreements: dict[tuple[Clock, Clock], int | None] = {}
        for place, given in enumerate(spec.inputs if spec.length_rule == "only" else ()):
            if given.steps and given.kind != "vector":
                agreements[self._as_run(Clock(place)), fixed(given.steps)] = None
        for place, (stage, reads) in enumerate(spec.nodes):
            clocks = list(dict.fromkeys(stage.lined_up([spec.values[read] for read in reads])))
            for other in clocks[1:]:
                agreements.setdefault((self._as_run(clocks[0]), self._as_run(other)), place - len(spec.inputs))
                self._unite(clocks[0], other)
        self.agreements = tuple(Agreement(*pair, stage) for pair, stage in agreements.items())
        self.filled = self._find_filled()

    def clock(self, clock: Clock) -> Clock:
        """Return the clock that stands in the program for one of the spec's clocks."""
        return self._as_run(self._leader(clock))

    def of(self, place: int) -> Clock:
        return self.clock(self._spec.values[place].clock)

    def fewest_steps(self, place: int) -> int:
        values, clocks = self._spec.values, []
        for (stage, reads), value in zip(self._spec.nodes, values, strict=True):
            clocks.append(stage.clock(values[reads[0]].clock) if isinstance(stage, Step) else value.clock)
        return max((clock.least for clock in clocks if clock.input == place), default=1)

    def _as_run(self, clock: Clock) -> Clock:
        return clock if clock.input is None else replace(clock, padded=self._padded)

    def _leader(self, clock: Clock) -> Clock:
        path = []
        while clock in self._stand_ins:
            path.append(clock)
            clock = self._stand_ins[clock]
        self._stand_ins.update(dict.fromkeys(path, clock))
        return clock

    def _unite(self, *clocks: Clock) -> None:
        """Make two clocks one, unless either is fixed, because ONCE must never come to mean anything else."""
        first, second = map(self._leader, clocks)
        if first != second and first.input is not None and second.input is not None:
            self._stand_ins[second] = first

    def _find_filled(self) -> list[Clock]:
        """Return each node's `Outlet.filled`: a vector computed from one step is zeros for a row without that step."""
        nodes, values = self._spec.nodes, self._spec.values
        filled: list[Clock] = []
        for stage, reads in nodes:
            found = {filled[read] for read in reads if not isinstance(nodes[read].stage, Constant)}
            if isinstance(stage, Step):
                found = {stage.clock(self.of(reads[0]))}
            filled.append(found.pop() if len(found) == 1 and values[len(filled)].kind == "vector" else ONCE)
        return filled


def single_steps(spec: Spec, filled: list[Clock]) -> dict[int, int]:
    """Find the stepwise stages that are read at one step only, and map each one's place to the place of that Step.

    Such a stage can run on that step alone. For a row that lacks the step it would turn zeros into something else, so
    this is allowed only where everything after the Step is cleared for such rows anyway.
    """
    steps: dict[int, int] = {}
    cleared = {len(spec.nodes)}
    for place in reversed(range(len(spec.nodes))):
        readers = spec.readers[place]
        if filled[place] != ONCE and cleared.issuperset(readers):
            cleared.add(place)
            steps |= {place: place} if isinstance(spec.nodes[place].stage, Step) else {}
        wanted = {spec.nodes[steps[reader]].stage if reader in steps else None for reader in readers}
        if len(wanted) == 1 and None not in wanted and _takes_vectors(spec, place):
            steps[place] = steps[readers[0]]
    return {place: step for place, step in steps.items() if place != step}


def _takes_vectors(spec: Spec, place: int) -> bool:
    stage, reads = spec.nodes[place]
    if stage.reach != "step" or spec.values[place].kind != "sequence":
        return False
    try:
        return stage.output([Value("vector", spec.values[read].width) for read in reads]).kind == "vector"
    except ModelError:
        return False
