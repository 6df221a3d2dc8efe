"""Models in JSON, as audio plug-ins load them, told apart by their keys."""

from dataclasses import replace
from typing import Any

from lstmext.errors import ModelError, listed
from lstmext.formats.common.entries import entry
from lstmext.formats.json import nam, pytorch, rtneural
from lstmext.formats.json.parts import sample_rate
from lstmext.io import json_text
from lstmext.io.sources import Source
from lstmext.ir.spec import Spec
from lstmext.options import Options

NAM_RATE, AIDAX_RATE, SIMPLE_RNN_RATE = 48_000, 48_000, 44_100
_AIDAX_KEYS = {"in_skip", "in_gain", "out_gain"}

# Files that lie beside a model, by a key that they have.
_WITHOUT_WEIGHTS = {
    "modelTopology": "the index of a TensorFlow.js model; convert it to .h5 with tensorflowjs_converter",
    "weight_map": "the index of a model's shards; name one of the shards",
}


def read(path: Source, select: str | None) -> Spec:
    try:
        document = json_text.read(path, ModelError)
    except ModelError:
        raise
    except ValueError as cause:
        raise ModelError(f"the file is not JSON, or is cut short: {cause}") from None
    if not isinstance(document, dict):
        raise ModelError("the file holds no JSON object, so it is no model")
    spec, implied = _read_document(document, select, path.suffix.lower() == ".aidax")
    rate = sample_rate(document)
    return replace(spec, dtype="float32", sample_rate=rate, options=Options(rate=None if rate else implied))


def _read_document(document: dict[str, Any], select: str | None, is_aidax: bool) -> tuple[Spec, int | None]:
    """Also return the rate that the format implies. RTNeural's list of layers serves plug-ins of several rates."""
    if "architecture" in document and "weights" in document:
        return nam.read(document, select), NAM_RATE
    if "in_shape" in document and "layers" in document:
        is_aidax = is_aidax or bool(document.keys() & _AIDAX_KEYS)
        return rtneural.read(document, select), AIDAX_RATE if is_aidax else None
    if "model_data" in document and select is None:
        return pytorch.read_simple_rnn(document), SIMPLE_RNN_RATE
    if key := next((key for key in _WITHOUT_WEIGHTS if key in document), None):
        raise ModelError(f"the file has no weights: it is {_WITHOUT_WEIGHTS[key]}")
    tensors = entry(document, "state_dict", dict, None) or entry(document, "model_state_dict", dict, document)
    if not any(isinstance(value, list) for value in tensors.values()):
        keys = listed(document, 6) or "no keys"
        raise ModelError(f"the file is no SimpleRNN, RTNeural, AIDA-X or NAM model, nor a state dict: it has {keys}")
    spec = pytorch.read(tensors, select)
    return (replace(spec, batch_first=False), SIMPLE_RNN_RATE) if "model_data" in document else (spec, None)
