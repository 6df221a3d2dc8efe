"""PyTorch's state dicts as nested lists: bare, or in the SimpleRNN file of GuitarML's trainers."""

from collections.abc import Mapping
from typing import Any

from lstmext.arrays import real_array
from lstmext.errors import ModelError, listed
from lstmext.formats import state_dict
from lstmext.formats.common.entries import entry
from lstmext.formats.json.parts import effect
from lstmext.ir.spec import Spec


def read(tensors: Mapping[str, Any], select: str | None) -> Spec:
    """Entries that are not lists are settings, or counters."""
    arrays = {name: real_array(name, value, ModelError) for name, value in tensors.items() if isinstance(value, list)}
    # JSON may write 1.0 as 1, and whole numbers would pass for quantised weights.
    return state_dict.read({name: array.astype(float) for name, array in arrays.items()}, select, keeps_order=False)


def read_simple_rnn(document: Mapping[str, Any]) -> Spec:
    settings, tensors = entry(document, "model_data", dict), entry(document, "state_dict", dict)
    if settings.get("model", "SimpleRNN") != "SimpleRNN":
        raise ModelError(f"its model is {settings['model']}, but only SimpleRNN can be run")
    if others := [name for name in tensors if not name.startswith(("rec.", "lin."))]:
        raise ModelError(f"a SimpleRNN has only rec and lin, but this one also has {listed(others, 6)}")
    if settings.get("bias_fl") and "lin.bias" not in tensors:
        raise ModelError("bias_fl says that the head has a bias, but there is no lin.bias")
    chain = read(tensors, "rec,lin")
    if (unit := chain.cells[0].family.upper()) != settings.get("unit_type", unit):
        raise ModelError(f"its unit_type is {settings['unit_type']}, but its weights are those of the unit {unit}")
    return effect([node.stage for node in chain.nodes[1:]], int(entry(settings, "skip", int)))
