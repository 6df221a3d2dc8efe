"""Some features as a function of earlier ones: of one operand, a product or a sum of two, or an affine map."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from lstmext.arrays import Array
from lstmext.formats.trace.evaluation import evaluate
from lstmext.formats.trace.network import NODE_STRIDE, Network, places_in
from lstmext.ir.stages import IDENTITY, Activation, Constant, Dense, Join, Scale, Stage, Step

_LONGEST = 12  # At most this many stages lie between a cell's products and a gate.


class Pointwise(NamedTuple):
    """A chain of functions that each treat a feature alone, in running order."""

    root: Array
    stages: Sequence[Activation | Scale]

    def __call__(self, x: Array) -> Array:
        for stage in self.stages:
            x = evaluate(stage, [x])
        return x


class Summand(NamedTuple):
    """One term of a sum: factors * (weights @ features), or without weights, factors * features."""

    ids: Array
    factors: Array
    weights: Array | None = None  # This is a view, since an unrolled file has a term for every step.

    @property
    def matrix(self) -> Array:
        """Return the term as one matrix of shape (features, results)."""
        return np.diag(self.factors) if self.weights is None else np.asarray(self.weights.T * self.factors)


class Affine(NamedTuple):
    terms: list[Summand]
    bias: Array

    def then(self, scaling: Scale) -> Affine:
        factors = 1 if scaling.scale is None else scaling.scale
        return Affine(
            [one._replace(factors=one.factors * factors) for one in self.terms], evaluate(scaling, [self.bias])
        )


class Gate(NamedTuple):
    function: Activation
    root: Array
    scaling: Scale  # This is applied to the root, before the function.


def maker(network: Network, ids: Array) -> tuple[Stage | None, list[Array]]:
    """Return the one stage that gives these features and, if it treats each alone, the features that it reads."""
    place, *others = places_in(ids)
    if others:
        return None, []
    (stage, reads), columns = network.builder.nodes[place], ids - place * NODE_STRIDE
    if not isinstance(stage, Activation | Scale | Join):
        return stage, []
    if isinstance(stage, Scale):
        parts = (stage.scale, stage.shift, stage.centre)
        stage = Scale(*(part if part is None else part[columns % len(part)] for part in parts))
    return stage, [(whole := network.sources(read))[columns % len(whole)] for read in reads]


def operands(network: Network, ids: Array, operation: str) -> list[tuple[Array, Array]]:
    """Return the operands of a sum or a product in both orders, or nothing if these features are neither."""
    stage, parts = maker(network, ids)
    return [(parts[0], parts[1]), (parts[1], parts[0])] if stage == Join(operation) else []  # type: ignore[arg-type]


def chain_to(network: Network, ids: Array) -> Pointwise:
    stages: list[Activation | Scale] = []
    while len(stages) < _LONGEST:
        stage, parts = maker(network, ids)
        if not isinstance(stage, Activation | Scale):
            break
        stages, ids = [stage, *stages], parts[0]
    return Pointwise(ids, stages)


def gate_of(chain: Pointwise) -> Gate | None:
    """Read a chain as one function of a scaled root. Each spelling of a hard sigmoid becomes a clamp to [0, 1]."""
    scale, shift, function = np.ones(1), np.zeros(1), IDENTITY
    for stage in chain.stages:
        bounds, earlier = _bounds(stage), _bounds(function)
        if isinstance(stage, Scale):
            if function != IDENTITY:
                ends = np.array([evaluate(stage, [np.array([end])]) for end in earlier or ()])
                if not earlier or (ends != ends[:, :1]).any():
                    return None
                function = _clamp(*np.sort(ends[:, 0]))
            scale, shift = evaluate(Scale(stage.scale), [scale]), evaluate(stage, [shift])
        elif function == IDENTITY and stage.function == "hard_sigmoid":
            scale, shift, function = scale * stage.alpha, shift * stage.alpha + stage.beta, _clamp(0, 1)
        elif function == IDENTITY:
            function = stage
        elif bounds and earlier:
            function = _clamp(*np.clip(earlier, *bounds))
        else:
            return None
    return Gate(function, chain.root, Scale(scale, shift))


def _bounds(stage: Stage) -> tuple[float, float] | None:
    if isinstance(stage, Activation) and stage.function == "clamp":
        return stage.alpha, stage.beta
    return (0, float(np.finfo(np.float32).max)) if stage == Activation("relu") else None


def _clamp(low: float, high: float) -> Activation:
    """Make a clamp, and take a bound that is nearly an integer for one, since files round a sixth to float32."""
    return Activation("clamp", *(float(round(end) if abs(end - round(end)) < 1e-7 else end) for end in (low, high)))


def affine(network: Network, ids: Array, depth: int = 0) -> Affine:
    """Write these features as sums, going back as far as one matrix product, whose operand is left as it is."""
    (stage, parts), width = maker(network, ids), len(ids)
    place, columns = int(ids[0] // NODE_STRIDE), ids % NODE_STRIDE
    match stage if depth < _LONGEST else None:
        case Scale() as scaling:
            return affine(network, parts[0], depth + 1).then(scaling)
        case Join(operation="add" | "subtract" as operation):
            a, b = (affine(network, part, depth + 1) for part in parts)
            b = b if operation == "add" else b.then(Scale(-np.ones(1)))
            return Affine(a.terms + b.terms, a.bias + b.bias)
        case Constant(values=values):
            return Affine([], values[columns].astype(np.float64))
        case Dense() as dense if (group := columns.min() // len(dense.weights)) == columns.max() // len(dense.weights):
            rows, source = columns % len(dense.weights), network.sources(network.reads(place)[0])
            bias = np.zeros(width) if dense.bias is None else dense.bias[rows].astype(np.float64)
            weights = dense.weights[rows[0] : rows[0] + width] if (np.diff(rows) == 1).all() else dense.weights[rows]
            return Affine([Summand(source.reshape(dense.groups, -1)[group], np.ones(width), weights)], bias)
        case Step() as step:  # The inputs' product was taken for all steps at once.
            inner = affine(network, network.sources(network.reads(place)[0])[columns], depth + 1)
            terms = [one._replace(ids=network.mapped(one.ids, partial(network.step, step))) for one in inner.terms]
            return inner._replace(terms=terms)
    return Affine([Summand(ids, np.ones(width))], np.zeros(width))


def sums_of(network: Network, gate: Gate) -> Affine:
    return affine(network, gate.root).then(gate.scaling)


def as_output_function(gate: Gate) -> Activation | None:
    """Move a gate's scaling inside its function, for a place where no weights could take it up."""
    scale, shift = (sorted(set(part.tolist())) for part in gate.scaling.parameters)
    if (scale, shift) == ([1], [0]):
        return gate.function
    is_hard_sigmoid = gate.function == _clamp(0, 1) and len(scale) == len(shift) == 1
    return replace(gate.function, function="hard_sigmoid", alpha=scale[0], beta=shift[0]) if is_hard_sigmoid else None
