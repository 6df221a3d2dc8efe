"""A live Keras model: what it takes, and whether a model of ours gives what it gives."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from lstmext.arrays import Array, real_array
from lstmext.backends.signature import alone_or_all, each_output
from lstmext.errors import InputError, ModelError
from lstmext.ir.checks import prepare
from lstmext.ir.program import Inlet
from lstmext.ir.spec import Spec
from lstmext.keras.inlining import KerasInput, is_keras_3, layers_in, summary
from lstmext.runtime.agreement import TOLERANCE, readings, relative_error
from lstmext.runtime.model import LSTM, core_of, model_of

TOLERANCE_IN_16_BITS = 3e-2  # Keras rounds every result of such a model, and lstmext computes in float32.
_USUAL_SIZE = 24  # This stands for a size that neither the model nor an example gives.


class _Trial(NamedTuple):
    rows: int
    lowest: float  # Some models take only positive values.
    stretch: float  # A length that the model leaves open is multiplied by this.
    is_padded: bool  # Padding at either end shows whether the masks were kept.


_TRIALS = (_Trial(3, -2, 1, True), _Trial(2, 0.1, 1, False), _Trial(5, 0.1, 2.2, False), _Trial(2, -2, 0.6, True))


class Original:
    def __init__(self, model: Any, example: Any) -> None:
        self.model = model
        self._nests = import_module("keras").tree if is_keras_3(model) else import_module("tensorflow").nest
        self._nest = example  # It shows how the model takes its inputs: alone, in a list or by name.
        self._example = [] if example is None else list(map(_array, self._flat(example)))
        if self._example:
            self._try_the_example()  # This builds a model that has not been called yet.
        given = getattr(model, "inputs", None)
        self.has_inputs = bool(given)
        if given:
            nest = model.input if len(given) > 1 or isinstance(getattr(model, "input", None), dict) else given[0]
            if _is_by_name(nest) and _is_by_name(example):
                self._example = [_array(example[name]) for name in nest]
            self._nest, self.inputs = nest, list(map(_input, self._flat(nest)))
        elif self._example:
            self.inputs = [_like(f"x{at}", x) for at, x in enumerate(self._example)]
        else:
            raise InputError(f"{model.name} has no Input, so from_keras needs an example: a batch that it takes")
        if _is_by_name(self._nest):
            self.inputs = [one._replace(name=name) for one, name in zip(self.inputs, self._nest, strict=True)]

    def _flat(self, nest: Any) -> list[Any]:
        """Keras would sort a dict's keys, and a tuple in the user's order would then be misread."""
        return list(nest.values() if _is_by_name(nest) else self._nests.flatten(nest))

    def arranged(self, xs: Sequence[Any]) -> Any:
        if _is_by_name(self._nest):
            return dict(zip(self._nest, xs, strict=True))
        return self._nests.pack_sequence_as(self._nest, list(xs))

    def may_be_timed(self, one: KerasInput) -> bool:
        has_tokens = any(type(layer).__name__ == "Embedding" for layer in layers_in(self.model))
        is_tokens = has_tokens and ("int" in one.dtype or len(self.inputs) == 1)
        return len(one.shape) > 2 or (is_tokens and one.shape[1:] not in ((), (1,)))

    @property
    def takes_other_lengths(self) -> bool:
        return not self.has_inputs or any(None in one.shape[1:] for one in self.inputs)

    @property
    def example_inputs(self) -> list[KerasInput]:
        """Return the inputs with every size but the number of rows fixed."""
        given = [x.shape for x in self._example] or [(_USUAL_SIZE,) * len(one.shape) for one in self.inputs]
        return [
            one._replace(shape=(one.shape[0], *(size or n for size, n in zip(one.shape[1:], shape[1:], strict=True))))
            for one, shape in zip(self.inputs, given, strict=True)
        ]

    def checked(self, spec: Spec) -> Spec:
        """Return the spec if it agrees with Keras on the example, and on random rows of other numbers and lengths."""
        model, compared = model_of(prepare(spec), "auto"), False
        names = [one.name for one in self.inputs]
        if not {port.name for port in model.inputs} <= {*names}:
            raise ModelError("its inputs can't be told apart by their names")
        places = [names.index(port.name) for port in model.inputs]
        is_coarse = any("float16" in str(layer.compute_dtype) for layer in layers_in(self.model))
        for where, xs in self._trials(model, places):
            xs = [x if at in places else np.zeros_like(x) for at, x in enumerate(xs)]  # The others are states.
            try:
                wanted = self._results(xs)
            except Exception:  # Keras's model, and the user's code in it, may refuse these inputs in any way.
                continue
            compared |= all(np.isfinite(y).any() for y in wanted)
            error = _least_error(model, [xs[at] for at in places], wanted)
            if error > (TOLERANCE_IN_16_BITS if is_coarse else TOLERANCE):
                problem = f"differs from it by {error:.2g}" if np.isfinite(error) else "does not fit its shapes"
                raise ModelError(f"on {where}, the model that was read {problem}")
        if not compared:
            raise ModelError("it can't be checked, since Keras fails or gives NaN; pass an example that it takes")
        return spec

    def _trials(self, model: LSTM, places: Sequence[int]) -> Iterator[tuple[str, list[Array]]]:
        if self._example:
            yield "the example", self._example
        inlets = dict(zip(places, core_of(model).program.inputs, strict=True))
        rng, is_free = np.random.default_rng(0), core_of(model).spec.length_rule != "only"
        for trial in _TRIALS:
            trial = trial if is_free else trial._replace(stretch=1)
            yield "random inputs", [self._random(at, inlets.get(at), trial, rng) for at in range(len(self.inputs))]

    def _random(self, at: int, inlet: Inlet | None, trial: _Trial, rng: np.random.Generator) -> Array:
        one, shape = self.inputs[at], [size or trial.rows for size in self.example_inputs[at].shape]
        time = (inlet.time_axis or 1) if inlet and inlet.port.kind != "vector" and shape[1:] else 0
        if time and (not self.has_inputs or one.shape[time] is None):
            shape[time] = round(trial.stretch * shape[time])
        tokens = inlet.tokens if inlet else 0
        x = rng.integers(0, tokens, shape) if tokens else rng.uniform(trial.lowest, 2, shape)
        for column, count in inlet.categories if inlet else ():
            values = x if inlet and inlet.port.width == 1 else x[..., column]  # One feature may have no axis.
            values[...] = rng.integers(0, count, values.shape)
        if time == 1 and shape[1] > 2 and trial.is_padded:
            masked = (layer.mask_value for layer in layers_in(self.model) if hasattr(layer, "mask_value"))
            x[0, -(shape[1] // 3) :] = x[-1, : shape[1] // 3] = 0 if tokens else next(masked, 0)
        return x > 0 if one.dtype == "bool" else x.astype(one.dtype.replace("bfloat", "float"))

    def _try_the_example(self) -> None:
        try:
            first, second = (self._results(self._example) for _ in range(2))
        except Exception as cause:
            raise InputError(f"the model fails on the example ({summary(cause)})") from cause
        if any(relative_error(a, b) > TOLERANCE for a, b in zip(first, second, strict=True)):
            raise ModelError("it gives another result at each call, as a Dropout with training=True does")

    def _results(self, xs: Sequence[Array]) -> list[Array]:
        """Call the model from a state of zeros. Whatever the call assigns then gets back the value that it had."""
        stateful = [layer for layer in layers_in(self.model) if getattr(layer, "stateful", False)]
        states = [state for layer in stateful for state in self._nests.flatten(getattr(layer, "states", None) or [])]
        states = [state for state in states if state is not None]
        with restoring([*states, *self.model.non_trainable_weights]):
            for state in states:
                state.assign(np.zeros_like(state.numpy()))
            return list(map(_array, self._nests.flatten(self.model(self.arranged(xs), training=False))))


@contextmanager
def restoring(variables: Sequence[Any]) -> Iterator[None]:
    kept = [(variable, np.array(variable.numpy())) for variable in variables]
    try:
        yield
    finally:
        for variable, value in kept:
            variable.assign(value)


def _is_by_name(nest: Any) -> bool:
    return isinstance(nest, dict) and not any(isinstance(part, dict | tuple) for part in nest.values())


def _array(x: Any) -> Array:
    """PyTorch's tensors may be on a device."""
    return real_array("an array of the model", x.cpu() if hasattr(x, "detach") else x, InputError)


def _input(x: Any) -> KerasInput:
    return KerasInput(x._keras_history[0].name, tuple(x.shape), getattr(x.dtype, "name", x.dtype))


def _like(name: str, x: Array) -> KerasInput:
    return KerasInput(name, (None, *x.shape[1:]), "float32" if x.dtype.kind == "f" else x.dtype.name)


def _least_error(model: LSTM, xs: Sequence[Array], wanted: Sequence[Array]) -> float:
    """Each of our outputs must be one of Keras's, which may also have states among them."""
    least = np.inf
    for reading in readings(model, xs):
        with suppress(InputError):
            ys = each_output(model(alone_or_all(reading), batch_first=model.batch_first)[0])
            errors = [[relative_error(y, one) for one in wanted] for y in ys]
            in_order = len(ys) == len(wanted)
            least = min(least, max(row[at] if in_order else min(row) for at, row in enumerate(errors)))
        if least <= TOLERANCE:
            break
    return least
