"""`from_keras`. It tries several ways to read a model, and keeps the first that agrees with Keras."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from numpy.typing import DTypeLike

from lstmext.errors import InputError, ModelError, collecting_warnings, located, warn
from lstmext.io.extras import require
from lstmext.ir.checks import prepare
from lstmext.ir.spec import Spec
from lstmext.keras import inlining, saving
from lstmext.keras.checking import Original, restoring
from lstmext.runtime.agreement import with_steps
from lstmext.runtime.model import LSTM, model_of
from lstmext.runtime.precisions import Request


def from_keras(
    model: Any,
    example: Any = None,
    *,
    batch_first: bool | None = None,
    backend: str = "auto",
    precision: Request | None = None,
    dtype: DTypeLike | None = None,
) -> LSTM:
    """Make a model of a live Keras model, with its Lambda layers and your own classes. Weights are copied.

    `example` is a batch that the model takes, which is needed if the model has no Input. The result must give what
    Keras gives, on that and on random inputs, or ModelError is raised. The options are those of `load`.
    """
    if not any(kind.__name__ == "Layer" and "keras" in kind.__module__ for kind in type(model).__mro__):
        advice = "wrap a SavedModel in a TFSMLayer" if hasattr(model, "signatures") else "lstmext.load opens a file"
        raise InputError(f"model must be a Keras model, not a {type(model).__name__}; {advice}")
    require("from_keras", "keras", "h5py")
    with located(model.name), warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="keras|tf_keras|torch")  # Each call would repeat them.
        original = Original(model, example)
        with restoring(model.non_trainable_weights):
            spec = _checked_spec(original)
    return model_of(prepare(spec, dtype, batch_first), backend, precision)


def _checked_spec(original: Original) -> Spec:
    reasons: list[str] = []
    for read in _ways(original):
        try:
            with collecting_warnings() as messages:
                spec = original.checked(read())
        except ModelError as error:
            reasons.append(getattr(error, "reason", str(error)).partition(". To run all of it")[0])
            continue
        for message in messages:
            warn(message)
        return spec
    raise ModelError(". Once exported to ONNX, ".join(reasons[-2:]))


def _ways(original: Original) -> Iterator[Callable[[], Spec]]:
    if not inlining.has_own_code(original.model):
        yield partial(saving.as_saved, original.model)
    elif inlining.is_keras_3(original.model):
        yield partial(_for_any_length, original)
        yield partial(_for_one_length, original)
    yield partial(_exported, original)


def _for_any_length(original: Original) -> Spec:
    """Code that runs with the length unknown can't have made a constant of it."""
    freed = [one.with_steps(None) if original.may_be_timed(one) else one for one in original.inputs]
    spec = saving.as_saved(inlining.inlined(original.model, freed, original.arranged))
    timed = {one.name for one in spec.inputs if one.kind != "vector" and not one.steps}
    if any(new != old and new.name not in timed for new, old in zip(freed, original.inputs, strict=True)):
        raise ModelError("the second axis of an input is not time")
    fixed = {one.name: one.shape[1] for one in original.inputs if one.name in timed}
    spec = with_steps(spec, {one.name: one.steps for one in spec.inputs} | fixed)
    return spec if original.has_inputs else replace(spec, length_rule="example")


def _for_one_length(original: Original) -> Spec:
    spec = saving.as_saved(inlining.inlined(original.model, original.inputs, original.arranged))
    return replace(spec, length_rule="only")


def _exported(original: Original) -> Spec:
    """An export is made for one length. It serves others too if Keras agrees with it at those."""
    spec = saving.as_exported(original.model, original.example_inputs, original.arranged)
    if not original.takes_other_lengths or spec.length_rule == "only":
        return spec
    unknown = {one.name for one in original.inputs if None in one.shape[1:]}  # Their length was made up.
    steps = {one.name: None if one.name in unknown else one.steps for one in spec.inputs}
    try:
        return original.checked(replace(with_steps(spec, steps), length_rule="example"))
    except ModelError:
        return replace(spec, length_rule="only")
