"""Has Keras write a model as a file, and reads that as any other file is read."""

from __future__ import annotations

import io
import re
import tempfile
import warnings
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

from lstmext import formats
from lstmext.errors import ModelError
from lstmext.ir.spec import Node, Spec
from lstmext.keras.inlining import Arrange, KerasInput, is_keras_3, layers_in, summary

_READS_A_VALUE = re.compile("Converting a tensor to a (Python (boolean|float|number|list)|NumPy)")  # PyTorch warns so.
_LIBRARY = re.compile(r"[/\\](keras[/\\]src|torch|optree)[/\\]")


def as_saved(model: Any) -> Spec:
    return _through("model.keras", lambda path: model.save(path), "save")


def as_exported(model: Any, inputs: Sequence[KerasInput], arrange: Arrange) -> Spec:
    def by_keras(path: str) -> None:
        import keras

        specs = [keras.InputSpec(one.dtype, one.shape, name=one.name) for one in inputs]
        modes = [(layer, layer.training) for layer in layers_in(model) if hasattr(layer, "training")]
        try:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                keras.Model.export(model, path, "onnx", verbose=False, input_signature=[arrange(specs)])
        finally:
            for layer, mode in modes:  # PyTorch's exporter leaves its modules evaluating.
                layer.training = mode
        for one in caught:
            if _READS_A_VALUE.search(str(one.message)) and not _LIBRARY.search(one.filename):
                place = f"line {one.lineno} of {one.filename}"
                raise ModelError(f"its code reads a tensor in Python, which an export can't keep ({place})")

    def by_tf2onnx(path: str) -> None:
        tensorflow, tf2onnx = import_module("tensorflow"), import_module("tf2onnx")
        specs = [tensorflow.TensorSpec(one.shape, one.dtype, one.name) for one in inputs]
        call = tensorflow.function(lambda *xs: model(arrange(xs), training=False))
        tf2onnx.convert.from_function(call, specs, output_path=path)

    on_tensorflow = not is_keras_3(model) or import_module("keras").backend.backend() == "tensorflow"
    spec = _through("model.onnx", by_tf2onnx if on_tensorflow else by_keras, "export")
    # An exporter may change the case of a name, and what it can't have in one.
    names = {_plain(one.name): one.name for one in inputs}
    renamed = tuple(Node(replace(one, name=names.get(_plain(one.name), one.name))) for one in spec.inputs)
    return replace(spec, nodes=renamed + spec.nodes[len(renamed) :])


def _plain(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))


def _through(name: str, write: Callable[[str], object], verb: str) -> Spec:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, name)
        try:
            with warnings.catch_warnings(), redirect_stdout(io.StringIO()):
                warnings.simplefilter("ignore")
                write(str(path))
        except ModelError:
            raise
        except ModuleNotFoundError as cause:
            raise ModelError(f"to {verb} it, Keras needs another package: pip install {cause.name}") from cause
        except Exception as cause:  # It runs the user's code, which can fail in any way.
            advice = "; give its Input a fixed length" * ("dynamic time" in str(cause))
            raise ModelError(f"Keras can't {verb} it ({summary(cause)}){advice}") from cause
        return formats.read(path, None)
