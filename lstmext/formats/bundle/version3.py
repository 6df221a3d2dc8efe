"""Format version 3: version 2, and what a model must know to refuse an x that it would misread."""

from __future__ import annotations

from typing import Any

from lstmext.arrays import Array
from lstmext.formats.bundle import version2
from lstmext.formats.bundle.records import Take, encode
from lstmext.ir.spec import Spec

RECORDS = version2.RECORDS | {
    "network": version2.RECORDS["network"].extended("length_rule needs_state"),
    "input": version2.RECORDS["input"].extended("channels_first"),
}


def write(spec: Spec) -> tuple[Any, dict[str, Array]]:
    arrays: dict[str, Array] = {}
    return encode(spec, RECORDS, arrays), arrays


def read(model: Any, take: Take) -> Spec:
    return version2.read(model, take, RECORDS)
