"""Format version 3: version 2, more stages, what a model must know to refuse an x, and its options."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from lstmext.arrays import Array
from lstmext.formats.bundle import version2
from lstmext.formats.bundle.records import Record, Take, checked_spec, decode, encode
from lstmext.ir import stages
from lstmext.ir.spec import Spec
from lstmext.options import Options, options_of

RECORDS = version2.RECORDS | {
    "network": version2.RECORDS["network"].extended("length_rule needs_state is_plug_in options"),
    "scaling": version2.RECORDS["scaling"].extended("is_scaler"),
    "options": Record(
        Options,
        """columns decimal window hop forecast target lead id static fill score keep_order
        frame rate mono segments knobs gain""",
    ),
    "input": version2.RECORDS["input"].extended("channels_first time_axis"),
    "convolution": version2.RECORDS["convolution"].extended("inner groups"),
    "pooling": version2.RECORDS["pooling"].extended("inner"),
    "pad": version2.RECORDS["pad"].extended("mode"),
    "attention": Record(stages.Attention, "heads causal additive"),
    "group_norm": Record(stages.GroupNorm, "groups epsilon"),
    "argmax": Record(stages.ArgMax, "groups"),
}


def write(spec: Spec) -> tuple[Any, dict[str, Array]]:
    arrays: dict[str, Array] = {}
    model = encode(spec, RECORDS, arrays)
    return model | {"options": {name: value for name, value in model["options"].items() if value is not None}}, arrays


def read(model: Any, take: Take) -> Spec:
    spec = checked_spec(decode(model, RECORDS, take))
    return replace(spec, options=options_of(spec.options.given)) if isinstance(spec.options, Options) else spec
