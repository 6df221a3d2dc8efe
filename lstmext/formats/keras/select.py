"""The layers and words that `select` names, each run on the result of the one before."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from lstmext.errors import ModelError, located
from lstmext.formats.common import selection
from lstmext.formats.common.chain import FLATTEN
from lstmext.formats.common.selection import Word
from lstmext.formats.keras import activations, operations
from lstmext.formats.keras.calls import Context, LayerCall
from lstmext.formats.keras.files.config import RECURRENT, Layer, Ref, input_shape, leaves, refs_in, release, substituted
from lstmext.formats.keras.layers.core import WITHOUT_EFFECT
from lstmext.formats.keras.masks import KerasTensor
from lstmext.formats.keras.model import ModelInput, sequence_for, spec_of
from lstmext.formats.keras.walk import Values, Walker
from lstmext.formats.trace import time_axis
from lstmext.formats.trace.network import places_in
from lstmext.formats.trace.tensors import Tensor, output_of
from lstmext.ir.spec import Spec
from lstmext.ir.stages import FINAL, IDENTITY, Activation, Flatten, Stage

MOST_SUGGESTED = 30  # A suggestion names at most so many layers, so that a refusal fits a screen.
_GLOBAL_MEAN = Layer("GlobalAveragePooling1D", {})
_MASK_USERS = (*RECURRENT, _GLOBAL_MEAN.kind)


class Selection:
    """`model` holds the layers that may be named. For a file of weights alone, it has no calls."""

    def __init__(self, model: Layer, names: Sequence[Word], walker: Walker) -> None:
        self._model, self._names, self._walker = model, names, walker

    def spec(self) -> Spec:
        sources = self._sources()
        shape = input_shape(self._model.part(sources[-1])) if sources else None
        if not shape or self._model.part(sources[-1]).kind != "InputLayer" or shape[1:] == [None, None]:
            shape = sequence_for(self._layers(0), self._walker)

        def body(context: Context, xs: list[KerasTensor]) -> dict[str, KerasTensor]:
            return {"y": self._run(context, xs[0], dict.fromkeys(sources, xs[0]))}

        spec = spec_of({"x": ModelInput(shape)}, body)
        return replace(spec, needs_state=any(map(self._starts_from_another, self._layers(0))))

    def _starts_from_another(self, layer: Layer) -> bool:
        """Return whether the file computes its initial state, as it does for a decoder."""
        calls = layer.calls[:1] if layer.kind in RECURRENT else []
        states = refs_in([[call.args, call.options.get("initial_state")] for call in calls])[1:]
        return any(self._model.part(ref).kind != "InputLayer" for ref in states)

    def _layers(self, start: int) -> list[Layer]:
        return [self._model.parts[name] for name in self._names[start:] if name in self._model.parts]

    def _sources(self) -> list[Ref]:
        """Return what x stands for in the file: that which the first layer reads, before and after any dropout."""
        parts, found = self._model.parts, list[Ref]()
        first = next((name for name in self._names if name not in parts or parts[name].kind not in WITHOUT_EFFECT), "")
        layer = parts.get(first)
        while layer and layer.calls and len(found) < len(parts):  # A damaged file may hold a loop.
            found += refs_in(layer.calls[0])[:1]
            layer = parts[found[-1].layer] if found and self._model.part(found[-1]).kind in WITHOUT_EFFECT else None
        return found

    def _run(self, context: Context, x: KerasTensor, values: Values) -> KerasTensor:
        lost_at, version = None, self._walker.version
        for number, name in enumerate(self._names):
            if not (layer := self._model.parts.get(name)):
                x = self._word(context, name, x, number)
            elif layer.kind != "InputLayer":
                name.only(["mask"] * (layer.kind in _MASK_USERS))
                if lost_at and x.mask and layer.kind in _MASK_USERS:
                    doubt = f"Keras 3.16 loses the mask between {lost_at!r} and {name!r}, and others keep it"
                    _check_settled(name, doubt, x)
                x = x._replace(mask=None) if name.flag("mask") is False else x
                with located(f"the layer {name!r} ({layer.kind})"):
                    y = self._flattened(x.tensor, number) if _is_open_flatten(layer, x.tensor) else x
                    y = self._layer(context, name, layer, y, values)
                is_loop = layer.kind in (*RECURRENT, "TimeDistributed") and y.tensor.ndim > 2
                if is_loop and x.mask and (version == "3" or release(version) >= (3, 16)):
                    y, lost_at = y._replace(mask=x.mask), lost_at or name
                x = values[Ref(name)] = y
        return x

    def _layer(self, context: Context, name: Word, layer: Layer, x: KerasTensor, values: Values) -> KerasTensor:
        if operations.is_operation(layer, self._walker.version):
            if len(set(refs_in(layer.calls[:1]))) != 1:
                raise ModelError("it joins several tensors, but is given one")
            results = self._walker.call(context, layer, substituted(layer.calls[0], lambda _: x))
        else:
            mask = self._given_mask(context, name, layer, x, values)
            results = self._walker.forward(layer, LayerCall(context, [x], mask, wants_states=False))
        if sum(not y.is_state for y in results) > 1 or not results:
            raise ModelError("it gives several outputs, so it can't be selected")
        return results[0]

    def _given_mask(self, context: Context, name: Word, layer: Layer, x: KerasTensor, values: Values) -> Tensor | None:
        given = next(iter(leaves([call.options.get("mask") for call in layer.calls[:1]])), None)
        if given is None or name.flag("mask") is False:
            return None
        if isinstance(given, Ref):
            with suppress(ModelError):
                return self._walker.evaluate(context, self._model, dict(values), [given])[0].tensor
        _check_settled(name, "it is given a mask that does not follow from the selected input", x)
        return None

    def _word(self, context: Context, name: Word, x: KerasTensor, number: int) -> KerasTensor:
        """Apply a word of select that names no layer, with the meaning that Keras gives it."""
        stage, function = selection.BUILT_IN.get(name), activations.named(name, self._walker.version)
        if not function:
            stage = selection.built_in(name, self._model.parts)
        elif isinstance(function, Activation):
            function = selection.with_settings(function, name)
        else:
            name.only()
        before = x.tensor.network.stage(places_in(x.tensor.values)[-1])
        if before == (function if isinstance(function, Activation) else stage):
            if before == FINAL:  # A layer without return_sequences has kept just that already.
                return x
            raise ModelError(f"select names {name!r}, but the layer before it applies that itself")
        with located(f"the word {name!r}"):
            if function:
                return KerasTensor(activations.applied(function, x.tensor), x.mask)
            if stage == FLATTEN:
                return self._flattened(x.tensor, number)
            if name == "mean" and x.tensor.ndim == 3:
                return self._walker.forward(_GLOBAL_MEAN, LayerCall(context, [x]))[0]
            assert stage is not None
            return x if stage == IDENTITY else _to_vector(x.tensor, stage)

    def _flattened(self, x: Tensor, number: int) -> KerasTensor:
        """Flatten as many steps as the next weights take, or else as many as the file was built for."""
        width, step = next(filter(None, map(self._walker.width, self._layers(number))), None), x.values.size
        if width and width % step:
            raise ModelError(f"the layer after it takes {width} features, but a step has {step}")
        if not width and x.time and x.time.open:
            raise ModelError("it needs a layer after it, whose width tells the number of steps")
        return _to_vector(x, Flatten(width // step if width else x.time.size if x.time else 1))


def _to_vector(x: Tensor, stage: Stage) -> KerasTensor:
    network = x.network
    return KerasTensor(output_of(network, network.add(stage, time_axis.output_node(x)), network.batch))


def _check_settled(name: Word, doubt: str, x: KerasTensor) -> None:
    if name.flag("mask") is None:
        keep = f", or {name}:mask=True to give it the mask of the layers before" * bool(x.mask)
        raise ModelError(
            f"{doubt}. In select, write {name}:mask=False to run it with no mask but the call's lengths{keep}"
        )


def _is_open_flatten(layer: Layer, x: Tensor) -> bool:
    """Return whether it flattens steps whose number the file does not give here."""
    is_open = x.time_axis == 1 and x.spans[1][0].open
    return layer.kind == "Flatten" and is_open and layer.config.get("data_format") != "channels_first"
