"""Models in JSON, as audio plug-ins load them, told apart by their keys."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from lstmext.errors import ModelError, listed
from lstmext.formats.json import nam, rtneural, state_dict
from lstmext.formats.json.parts import sample_rate
from lstmext.io import json_text
from lstmext.ir.spec import Spec

# Files that lie beside a model, by a key that they have.
_WITHOUT_WEIGHTS = {
    "class_name": "a Keras model's architecture; load it and its weights in Keras, and save them as one .keras file",
    "modelTopology": "the index of a TensorFlow.js model; convert it to .h5 with tensorflowjs_converter",
    "weight_map": "the index of a model's shards; name one of the shards",
}


def read(path: Path, select: str | None) -> Spec:
    try:
        document = json_text.read(path, ModelError)
    except ModelError:
        raise
    except ValueError as cause:
        raise ModelError(f"the file is not JSON, or is cut short: {cause}") from None
    if not isinstance(document, dict):
        raise ModelError("the file holds no JSON object, so it is no model")
    try:
        spec = _read_document(document, select)
    except KeyError as missing:
        raise ModelError(f"the file lacks the entry {missing}") from None
    return replace(spec, dtype="float32", sample_rate=sample_rate(document))


def _read_document(document: dict[str, Any], select: str | None) -> Spec:
    if "architecture" in document and "weights" in document:
        return nam.read(document, select)
    if "in_shape" in document and "layers" in document:
        return rtneural.read(document, select)
    if "model_data" in document and select is None:
        return state_dict.read_simple_rnn(document)
    if key := next((key for key in _WITHOUT_WEIGHTS if key in document), None):
        raise ModelError(f"the file has no weights: it is {_WITHOUT_WEIGHTS[key]}")
    tensors = document.get("state_dict", document.get("model_state_dict", document))
    if not any(isinstance(value, list) for value in tensors.values()):
        keys = listed(document, 6) or "no keys"
        raise ModelError(f"the file is no SimpleRNN, RTNeural, AIDA-X or NAM model, nor a state dict: it has {keys}")
    spec = state_dict.read(tensors, select)
    return replace(spec, batch_first=False) if "model_data" in document else spec
