"""A spec from stages that each read the one before, as `select` and the simpler formats give them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from lstmext import limits
from lstmext.errors import ModelError
from lstmext.ir.building import with_type_and_state
from lstmext.ir.clocks import Clock
from lstmext.ir.spec import Node, Output, Spec
from lstmext.ir.stages import (
    IDENTITY,
    Convolution,
    Dense,
    Embedding,
    Flatten,
    Input,
    LayerNorm,
    Recurrent,
    Scale,
    Stage,
    Value,
)

FLATTEN = Flatten(0)  # This flattens as many steps as the next stage that has a width takes.


def chain_of(stages: Iterable[Stage], batch_first: bool | None = None) -> Spec:
    """x is whatever the first stage that has a width takes."""
    chain = [stage for stage in stages if stage != IDENTITY]
    limits.check("the number of stages", len(chain), limits.MOST_STAGES)
    takes_tokens = bool(chain) and isinstance(chain[0], Embedding)
    x = Input("x", "tokens", 1) if takes_tokens else Input("x", "sequence", first_width(chain) or 1)
    if FLATTEN in chain:
        place = chain.index(FLATTEN)
        flattened = _spec(x, chain[:place]).values[-1]
        chain[place] = Flatten(count := _steps_flattened(flattened, first_width(chain[place:])))
        x = replace(x, steps=count) if flattened.clock == Clock(0) else x
    return with_type_and_state(replace(_spec(x, chain), batch_first=batch_first), {})


def _spec(x: Input, chain: Sequence[Stage]) -> Spec:
    return Spec((Node(x), *(Node(stage, (place,)) for place, stage in enumerate(chain))), (Output("y", len(chain)),))


def _steps_flattened(value: Value, width: int | None) -> int:
    if width is None:
        raise ModelError("'flatten' needs a layer after it, whose width tells the number of steps")
    if width % value.width:
        raise ModelError(f"the layer after 'flatten' takes {width} features, but a step has {value.width}")
    return width // value.width


def first_width(stages: Sequence[Stage]) -> int | None:
    for stage in stages:
        match stage:
            case Recurrent():
                return stage.input_size
            case Dense():
                return stage.groups * stage.inputs
            case Convolution():
                return stage.channels * stage.positions
            case LayerNorm():
                return stage.groups * len(stage.weights)
            case Scale() if (width := max(map(len, stage.parameters), default=1)) > 1:
                return width
    return None
