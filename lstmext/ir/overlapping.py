"""Cuts a network in two, so that windows which overlap can share what each would compute for the same steps."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from lstmext import limits
from lstmext.ir.building import Builder
from lstmext.ir.projecting import add_input_products, projected, repays_projecting
from lstmext.ir.spec import Node, Output, Spec
from lstmext.ir.stages import Constant, Convolution, Input, Mask, Pool, Recurrent, Stage, Stepwise


class Halves(NamedTuple):
    front: Spec  # It takes the whole of each input that is a sequence.
    back: Spec  # It takes windows of the front's outputs, and then the inputs that are vectors.


def halves_of(spec: Spec, stages: Sequence[Stage]) -> Halves | None:
    """Return the halves of a network whose nodes have these stages, or None if it can't be cut."""
    if spec.takes_lengths or any(spec.tables) or any(spec.categories):
        return None
    builder, shared = Builder(), set[int]()
    for place, (stage, (_, reads)) in enumerate(zip(stages, spec.nodes, strict=True)):
        builder.append(Node(stage, reads))
        varying = {read for read in reads if not isinstance(stages[read], Constant)}
        if varying <= shared and spec.values[place].kind == "sequence" and _slides(stage):
            shared.add(place)
    inputs = range(len(spec.inputs))
    back, places = Builder(), dict[int, int]()  # These are the places in the back of the nodes in `builder`.
    handed_on: list[Output] = []

    def in_the_back(place: int) -> int:
        if place not in places:
            handed_on.append(Output(f"y{place}", place))
            places[place] = back.append(Node(Input(f"x{place}", "sequence", builder.values[place].width)))
        return places[place]

    later = {place: node for place, node in enumerate(builder.nodes) if place not in shared}
    for place, (stage, reads) in later.items():
        if isinstance(stage, Recurrent) and reads[0] in shared and repays_projecting(stage):
            stage, reads = projected(stage), (add_input_products(builder, stage, reads[0]), *reads[1:])
        places[place] = back.append(Node(stage, tuple(map(in_the_back, reads))))
    outputs = [Output(name, in_the_back(place)) for name, place in spec.outputs]
    given = [*(places[output.node] for output in handed_on), *(places[place] for place in inputs if place in later)]
    if not handed_on or len(given) > limits.MOST_PORTS:
        return None
    front = builder.spec([place for place in inputs if place in shared], handed_on, True)
    rest = back.spec(given, outputs, True, also=[places[at] for at in later if isinstance(stages[at], Recurrent)])
    return Halves(
        replace(front, dtype=spec.dtype), replace(spec, nodes=rest.nodes, outputs=rest.outputs, length_rule="built")
    )


def _slides(stage: Stage) -> bool:
    """Return whether the stage gives a window's steps just what it gives those steps of the whole series."""
    if isinstance(stage, Convolution | Pool):
        return bool(stage.window.positions) or (stage.window.stride, *stage.window.ends(1)) == (1, 0, 0)
    return isinstance(stage, Input | Mask | Stepwise)
