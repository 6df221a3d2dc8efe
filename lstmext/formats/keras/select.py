"""The layers and words that `select` names, each run on the result of the one before."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from lstmext.errors import ModelError, located
from lstmext.formats.common import selection
from lstmext.formats.common.chain import FLATTEN
from lstmext.formats.common.selection import Word
from lstmext.formats.keras import activations, model, operations, ports
from lstmext.formats.keras.files.config import RECURRENT, Layer, Ref, input_shape, leaves, refs_in, release, substituted
from lstmext.formats.keras.layers.core import WITHOUT_EFFECT
from lstmext.formats.keras.layers.settings import Use
from lstmext.formats.keras.ports import Port
from lstmext.formats.keras.tensors import Network, Tensor, vector
from lstmext.formats.keras.walk import Tracer, Values
from lstmext.ir.spec import Spec
from lstmext.ir.stages import FINAL, IDENTITY, Activation, Flatten

MOST_SUGGESTED = 30  # layers in a select, so that a refusal fits a screen
_GLOBAL_MEAN = Layer("GlobalAveragePooling1D", {})
_MASK_USERS = (*RECURRENT, _GLOBAL_MEAN.kind)


class Chain:
    """`model` holds the layers that may be named. Of a file of weights alone, it has no calls."""

    def __init__(self, model: Layer, names: Sequence[Word], tracer: Tracer) -> None:
        self._model, self._names, self._tracer = model, names, tracer

    def spec(self) -> Spec:
        sources = self._sources()
        shape = input_shape(self._model.parts[sources[-1].layer]) if sources else None
        if not shape or self._model.parts[sources[-1].layer].kind != "InputLayer" or shape[1:] == [None, None]:
            shape = model.sequence_for(self._layers(0), self._tracer)

        def body(network: Network, xs: list[Tensor]) -> list[tuple[str, Tensor]]:
            return [("y", self._run(xs[0], dict.fromkeys(sources, xs[0])))]

        spec = ports.spec_of([Port("x", shape)], body)
        return replace(spec, needs_state=any(map(self._starts_from_another, self._layers(0))))

    def _starts_from_another(self, layer: Layer) -> bool:
        """Whether the file computes its initial state, as it does for a decoder."""
        calls = layer.calls[:1] if layer.kind in RECURRENT else []
        states = refs_in([[call.args, call.options.get("initial_state")] for call in calls])[1:]
        return any(self._model.parts[ref.layer].kind != "InputLayer" for ref in states)

    def _layers(self, start: int) -> list[Layer]:
        return [self._model.parts[name] for name in self._names[start:] if name in self._model.parts]

    def _sources(self) -> list[Ref]:
        """What x stands for in the file: that which the first layer reads, before and after any dropout."""
        parts, found = self._model.parts, list[Ref]()
        first = next((name for name in self._names if name not in parts or parts[name].kind not in WITHOUT_EFFECT), "")
        layer = parts.get(first)
        while layer and layer.calls and len(found) < len(parts):  # a damaged file may hold a loop
            found += refs_in(layer.calls[0])[:1]
            layer = parts[found[-1].layer] if found and parts[found[-1].layer].kind in WITHOUT_EFFECT else None
        return found

    def _run(self, x: Tensor, values: Values) -> Tensor:
        lost_at = None
        for number, name in enumerate(self._names):
            if not (layer := self._model.parts.get(name)):
                x = self._word(name, x, number)
            elif layer.kind != "InputLayer":
                name.only(["mask"] * (layer.kind in _MASK_USERS))
                if lost_at and x.mask and layer.kind in _MASK_USERS:
                    _check_settled(
                        name, f"Keras 3.16 loses the mask between {lost_at!r} and {name!r}, and others keep it", x
                    )
                x = replace(x, mask=None) if name.flag("mask") is False else x
                with located(f"the layer {name!r} ({layer.kind})"):
                    y = self._flattened(x, number) if _is_open_flatten(layer, x) else x
                    y = self._layer(name, layer, y, values)
                is_loop = layer.kind in (*RECURRENT, "TimeDistributed") and y.rank > 2
                if is_loop and x.mask and (self._tracer.version == "3" or release(self._tracer.version) >= (3, 16)):
                    y, lost_at = replace(y, mask=x.mask), lost_at or name
                x = values[Ref(name)] = y
        return x

    def _layer(self, name: Word, layer: Layer, x: Tensor, values: Values) -> Tensor:
        if operations.is_operation(layer, self._tracer.version):
            if len(set(refs_in(layer.calls[:1]))) != 1:
                raise ModelError("it joins several tensors, but is given one")
            results = operations.apply(layer, substituted(layer.calls[0], lambda _: x))
        else:
            results = self._tracer.use(layer, Use([x], self._given_mask(name, layer, x, values), wants_states=False))
        if sum(not y.is_state for y in results) > 1:
            raise ModelError("it gives several outputs, so it can't be selected")
        return results[0]

    def _given_mask(self, name: Word, layer: Layer, x: Tensor, values: Values) -> Tensor | None:
        given = leaves([call.options.get("mask") for call in layer.calls[:1]] or None)[0]
        if given is None or name.flag("mask") is False:
            return None
        if isinstance(given, Ref):
            with suppress(ModelError):
                return self._tracer.evaluate(x.network, self._model, dict(values), [given])[0]
        _check_settled(name, "it is given a mask that does not follow from the selected input", x)
        return None

    def _word(self, name: Word, x: Tensor, number: int) -> Tensor:
        """It means what Keras means by it."""
        stage, function = selection.BUILT_IN.get(name), activations.named(name, self._tracer.version)
        if not function:
            stage = selection.built_in(name, self._model.parts)
        elif isinstance(function, Activation):
            function = selection.with_settings(function, name)
        else:
            name.only()
        if (before := x.network.nodes[x.node].stage) == (function if isinstance(function, Activation) else stage):
            if before == FINAL:  # which a layer without return_sequences has kept already
                return x
            raise ModelError(f"select names {name!r}, but the layer before it applies that itself")
        with located(f"the word {name!r}"):
            if function:
                return replace(activations.applied(function, x), mask=x.mask)
            if stage == FLATTEN:
                return self._flattened(x, number)
            if name == "mean" and x.rank == 3:
                return self._tracer.use(_GLOBAL_MEAN, Use([x]))[0]
            assert stage is not None
            return x if stage == IDENTITY else vector(x.network, x.network.add(stage, x.flat()))

    def _flattened(self, x: Tensor, number: int) -> Tensor:
        """Of as many steps as the next weights take, or else as the file was built for."""
        width, step = next(filter(None, map(self._tracer.width, self._layers(number))), None), x.index.size
        if width and width % step:
            raise ModelError(f"the layer after it takes {width} features, but a step has {step}")
        if not (steps := width // step if width else x.steps):
            raise ModelError("it needs a layer after it, whose width tells the number of steps")
        return vector(x.network, x.network.add(Flatten(steps), x.flat()))


def _check_settled(name: Word, doubt: str, x: Tensor) -> None:
    if name.flag("mask") is None:
        keep = f", or {name}:mask=True to give it the mask of the layers before" * bool(x.mask)
        raise ModelError(
            f"{doubt}. In select, write {name}:mask=False to run it with no mask but the call's lengths{keep}"
        )


def _is_open_flatten(layer: Layer, x: Tensor) -> bool:
    """Whether it flattens steps whose number the file does not give here."""
    return (
        layer.kind == "Flatten" and x.time == 1 and not x.steps and layer.config.get("data_format") != "channels_first"
    )
