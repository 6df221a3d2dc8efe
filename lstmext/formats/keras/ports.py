"""Gives a traced network its inputs and outputs, and settles what the file leaves open about them."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import NamedTuple

from lstmext import limits
from lstmext.errors import ModelError, located
from lstmext.formats.keras.shaping import moved
from lstmext.formats.keras.tensors import Network, Roles, RolesChanged, Tensor, as_vector, numbered, with_time
from lstmext.ir.spec import Output, Spec
from lstmext.ir.stages import Input, Kind, Recurrent

Body = Callable[[Network, list[Tensor]], list[tuple[str, Tensor]]]  # from the inputs to the named outputs


class Port(NamedTuple):
    name: str
    shape: list[int | None]  # with the batch
    is_boolean: bool = False


def spec_of(ports: list[Port], body: Body) -> Spec:
    """Time is an input's second axis, unless its cells and windows all run along its last or its first."""
    limits.check("the number of inputs", len(ports), 4 * limits.MOST_PORTS)  # some may be states
    attempt = _Attempt(ports, body, {})
    if attempt.spec and not attempt.network.crossed:
        return attempt.spec
    sequences = [place for place, port in enumerate(ports) if len(port.shape) == 3]
    turned = [place for place in sequences if place in attempt.network.crossed] or sequences
    for times in (dict.fromkeys(turned, 2), dict.fromkeys(sequences, 0)) if sequences else ():
        other = _Attempt(ports, body, times)
        if other.spec and times.keys() <= other.network.followed - other.network.crossed:
            return other.spec
    if not attempt.spec:
        raise attempt.error
    return attempt.spec


class _Attempt:
    def __init__(self, ports: list[Port], body: Body, times: Mapping[int, int]) -> None:
        self.spec: Spec | None = None
        roles = Roles()
        try:
            while not self.spec:  # each round gives an input a role for good
                self.network = Network(roles)
                with suppress(RolesChanged):
                    inputs = [_input(self.network, port, times.get(place, 1)) for place, port in enumerate(ports)]
                    self.spec = _finished(self.network, inputs, body(self.network, inputs))
        except ModelError as error:
            self.error = error


def _input(network: Network, port: Port, time: int) -> Tensor:
    batch, shape, holds_tokens = int(time == 0), port.shape, len(network.nodes) in network.roles.tokens
    network.rows = shape[batch]
    is_sequence = len(shape) > 2 or (len(shape) == 2 and (holds_tokens or shape[1] is None))
    sizes = [1 if axis == batch or (is_sequence and axis == time) else size or 0 for axis, size in enumerate(shape)]
    inner = tuple(size for axis, size in enumerate(sizes) if axis not in (batch, time))
    with located(f"the input {port.name!r}"):
        if not all(sizes):
            raise ModelError(f"its shape is {tuple(shape)}, but only the rows and the steps may vary in number")
        if holds_tokens and math.prod(sizes) > 1:
            raise ModelError("several tokens in each step are not supported")
        steps = shape[time] if is_sequence else 1 if holds_tokens else None
        if holds_tokens:
            stage = Input(port.name, "tokens", 1, steps)
        else:
            kind: Kind = "sequence" if is_sequence else "vector"
            stage = Input(port.name, kind, math.prod(sizes), steps, inner * (len(inner) > 1), is_sequence and time == 2)
        node = network.add(stage)
    return Tensor(network, node, numbered(sizes), batch, time if is_sequence else None, is_boolean=port.is_boolean)


def _finished(network: Network, inputs: list[Tensor], results: list[tuple[str, Tensor]]) -> Spec:
    """What return_state gives is left to h and c, unless there is nothing else."""
    states = [(name, y) for name, y in results if y.is_state]
    shown = [(name, y) for name, y in results if not y.is_state] or states[:1]
    outputs = []
    for name, y in shown:
        with located(f"the output {name!r}"):
            outputs.append(Output(name, _output(y)))
    behind_states = network.ancestors(y.node for _, y in states)
    also = [place for place in behind_states if isinstance(network.nodes[place].stage, Recurrent)]
    if used := network.states & network.ancestors([*(output.node for output in outputs), *also]):
        network.roles.data |= used
        raise RolesChanged
    given = [x.node for x in inputs if x.node not in network.states]
    spec = network.spec(given, outputs, not any(x.batch for x in inputs), also=also)
    if not spec.layers:
        raise ModelError("there is no LSTM layer, nor a GRU or plain RNN")
    return spec


def _output(y: Tensor) -> int:
    """With Keras's shape, as far as a sequence or a vector can have it."""
    y = moved(y, y.batch, 0)
    if y.rank == 2 and y.steps:
        y = as_vector(y)
    elif y.rank > 2 and y.time is None:
        y = with_time(y, 1)
    return y.flat()
