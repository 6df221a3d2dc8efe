"""The way out for a model that holds the user's own code, which a file only names."""

from __future__ import annotations

import re
from collections.abc import Iterable

from lstmext.formats.keras.files.config import Layer
from lstmext.formats.keras.layers import READERS

_BUILT_IN = re.compile(r"InputLayer|Conv.*|(LSTM|GRU|SimpleRNN)Cell|.*OpLambda|TensorFlowOpLayer")
_SIGNS = re.compile("the activation|without the setting|with weights")  # These problems may be the user's code too.


def advice_for(model: Layer, problems: Iterable[str]) -> str:
    """Return nothing for a model that from_keras could do no more for."""
    kinds = [layer.kind for layer in model.walk() if _may_be_own(layer)]
    return advice(kinds) if kinds or any(map(_SIGNS.search, problems)) else ""


def advice(kinds: Iterable[str]) -> str:
    names = dict.fromkeys(re.split(r"[.>]", kind)[-1] for kind in kinds)
    classes = ", ".join(f'"{name}": {name}' for name in names if name != "Lambda")
    options = "" if list(names) == ["Lambda"] else f", custom_objects={{{classes}}}"
    options += ", safe_mode=False" if "Lambda" in names else ""
    return (
        "To run all of it, convert it once where Keras and your own code are at hand:\n"
        f"    model = keras.models.load_model(path{options})\n"
        '    lstmext.from_keras(model).save("model.npz")  # this file runs without Keras'
    )


def _may_be_own(layer: Layer) -> bool:
    """A legacy .h5 does not show where a class comes from, so any layer that we don't know may be the user's."""
    is_known = layer.kind in READERS or layer.parts or _BUILT_IN.fullmatch(layer.kind)
    return not is_known and ("trainable" in layer.config or "." in layer.kind)
