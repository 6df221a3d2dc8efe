"""Neural Amp Modeler's LSTM, whose weights are one flat list."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from lstmext import limits
from lstmext.errors import ModelError
from lstmext.formats.common.entries import entry
from lstmext.formats.json.parts import effect, selected
from lstmext.ir.fields import check_count, weight
from lstmext.ir.spec import Spec
from lstmext.ir.stages import Cell, Dense, Recurrent


def read(document: Mapping[str, Any], select: str | None) -> Spec:
    if document["architecture"] not in ("LSTM", "CatLSTM"):  # The second has knobs after the sample in each step.
        raise ModelError(f"its architecture is {document['architecture']}, but only NAM's LSTM and CatLSTM can be run")
    config = entry(document, "config")
    inputs, hidden, layers = (entry(config, name) for name in ("input_size", "hidden_size", "num_layers"))
    check_count("input_size", inputs)
    check_count("hidden_size", hidden)
    check_count("num_layers", layers, most=limits.MOST_STAGES)
    check_count("out_channels", outputs := config.get("out_channels", 1))

    widths = [inputs, *[hidden] * (layers - 1)]
    sizes = [size for width in widths for size in (4 * hidden * (width + hidden), 4 * hidden, hidden, hidden)]
    sizes += [outputs * hidden, outputs]
    flat = weight("weights", document["weights"], ("values",)).astype(float)
    if len(flat) != sum(sizes):
        raise ModelError(f"it has {len(flat):,} weights, but its config needs {sum(sizes):,}")

    pieces, stored = iter(np.split(flat, np.cumsum(sizes))), {}
    for width in widths:
        matrix = next(pieces).reshape(4 * hidden, -1)
        cell = Cell(matrix[:, :width], matrix[:, width:], next(pieces))
        stored[cell] = next(pieces)[None], next(pieces)[None]
    head = Dense(next(pieces).reshape(outputs, hidden), next(pieces))
    return effect(selected({"lstm": [Recurrent((cell,)) for cell in stored], "head": [head]}, select), stored=stored)
