"""A session checks its feeds against the file, and remembers how to run each set of shapes."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lstmext import formats
from lstmext.arguments import whole_number
from lstmext.arrays import Array
from lstmext.errors import InputError, ModelError, listed, located, warn
from lstmext.formats.onnx.metadata import Declaration, ModelMetadata, NodeArg, declarations_of, metadata_of
from lstmext.io.sources import Given, source_of_model
from lstmext.onnxruntime.binding import Binding
from lstmext.onnxruntime.planning import Planner, reading
from lstmext.onnxruntime.settings import PROVIDER, RunOptions, SessionOptions

Providers = Sequence[str | tuple[str, Mapping[str, Any]]]


class InferenceSession:
    """Runs an ONNX file on its own inputs, and keeps nothing between calls. Any number of threads may call one."""

    def __init__(
        self,
        path_or_bytes: Given,
        sess_options: SessionOptions | None = None,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **ignored: object,
    ) -> None:
        """Raise ModelError if lstmext can't run the file."""
        self._options = copy.copy(sess_options) or SessionOptions()
        threads = whole_number("intra_op_num_threads", self._options.intra_op_num_threads, 0) or None
        self.set_providers(providers)
        source = source_of_model(path_or_bytes)
        with located(source):
            formats.check_is_onnx(source)
        from lstmext.formats.onnx.file import graph_of, model_in, rounds_data

        with reading(source):
            model = model_in(source)
            self._metadata, (self._inputs, self._outputs) = metadata_of(model), declarations_of(model)
            if rounds_data(model) and not self._options.dequantise:
                raise ModelError(
                    "the file rounds its data to integers, and lstmext does not, so its results would differ from "
                    "ONNX Runtime's. To run it in float32 all the same, set dequantise = True in the SessionOptions"
                )
            graph = graph_of(model, source)
        self._planner = Planner(graph, source, {one.arg.name: one.dtype for one in self._outputs}, threads)
        self._names = [one.arg.name for one in self._inputs]
        self._fixed = [self._names.index(name) for name in self._planner.fixed]
        self._places = {name: place for place, name in enumerate(dict.fromkeys(graph.outputs))}

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[Array]:
        """Return the outputs that are named, or all of them, in the file's own shapes and types."""
        try:
            arrays = [input_feed[name] for name in self._names]
            binding = self._planner.bindings[self._key(arrays)] if len(input_feed) == len(arrays) else None
        except (LookupError, AttributeError, TypeError, ValueError):  # The feeds are new to it, or wrong.
            binding = None
        if binding is None:
            binding = self._binding(arrays := self._checked(input_feed))
        results = binding(arrays)
        if not output_names:
            return results
        if isinstance(output_names, str) or not all(name in self._places for name in output_names):
            raise InputError(f"output_names is {output_names!r}, but must be None or a list of {listed(self._places)}")
        return [results[self._places[name]] for name in output_names]

    def _key(self, arrays: Sequence[Array]) -> tuple[object, ...]:
        key: list[object] = [(type(array), array.shape, array.dtype) for array in arrays]
        for place in self._fixed:
            key.append(arrays[place].item())
        return tuple(key)

    def _binding(self, arrays: Sequence[Array]) -> Binding:
        key = self._key(arrays)
        return self._planner.bindings.get(key) or self._planner.bind(key, dict(zip(self._names, arrays, strict=True)))

    def _checked(self, feed: Mapping[str, Any]) -> list[Array]:
        if not isinstance(feed, Mapping) or feed.keys() != set(self._names):
            found = f"has {listed(feed) or 'nothing'}" if isinstance(feed, Mapping) else f"is a {type(feed).__name__}"
            raise InputError(f"input_feed {found}, but must be a dict of the file's inputs: {listed(self._names)}")
        return [_checked_input(one, feed[one.arg.name]) for one in self._inputs]

    def get_inputs(self) -> list[NodeArg]:
        return [copy.deepcopy(one.arg) for one in self._inputs]

    def get_outputs(self) -> list[NodeArg]:
        return [copy.deepcopy(one.arg) for one in self._outputs]

    def get_modelmeta(self) -> ModelMetadata:
        return copy.deepcopy(self._metadata)

    def get_session_options(self) -> SessionOptions:
        return self._options

    def get_providers(self) -> list[str]:
        return [PROVIDER]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {PROVIDER: {}}

    def disable_fallback(self) -> None:
        """There is no other provider to fall back on."""

    def set_providers(self, providers: Providers | None = None, provider_options: object = None) -> None:
        """Warn of any provider but the CPU's, as ONNX Runtime does of one that it lacks."""
        names = [one if isinstance(one, str) else one[0] for one in providers or ()]
        if others := [name for name in names if name != PROVIDER]:
            warn(f"lstmext has no {listed(others)}, so the session runs on the CPU")


def _checked_input(declared: Declaration, value: Any) -> Array:
    """An array must have the file's type. Lists and plain numbers are given it, as ONNX Runtime gives it to lists."""
    name, shape = declared.arg.name, declared.arg.shape
    try:
        array = np.asarray(value, None if hasattr(value, "dtype") else declared.dtype)
    except (TypeError, ValueError, OverflowError) as cause:
        raise InputError(f"the input {name!r} is no array of {declared.dtype} ({cause})") from cause
    if array.dtype != declared.dtype:
        raise InputError(f"the input {name!r} holds {array.dtype}, but the file takes {declared.dtype}")
    sizes = (None,) * array.ndim if declared.sizes is None else declared.sizes
    if sizes == () and array.size == 1:  # ONNX Runtime does not check the shape of a scalar.
        return array.reshape(())
    if len(sizes) != array.ndim or any(size not in (None, n) for size, n in zip(sizes, array.shape, strict=True)):
        raise InputError(f"the input {name!r} has shape {array.shape}, but the file takes {shape}")
    return array
