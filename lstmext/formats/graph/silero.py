"""Silero VAD, whose files leave its rate and its frames to the caller. It is known by its inputs."""

from __future__ import annotations

from dataclasses import replace

from lstmext.errors import InputError
from lstmext.formats import Constants
from lstmext.formats.graph.model import Graph
from lstmext.ir.spec import Spec
from lstmext.options import Options

RATE = 16000
_HOPS = {RATE: 512, 8000: 256}  # A frame has this many new samples, after any samples of context.
_STATES = ({"state": 128}, {"h": 64, "c": 64})  # It has had the first since its version 5.


def rate_of(graph: Graph, constants: Constants) -> int | None:
    """Return the sample rate to run Silero at, or None for any other model."""
    states = {name: shape[-1] for name, shape in graph.inputs.items() if shape and len(shape) == 3 and shape[0] == 2}
    if (
        states not in _STATES
        or graph.inputs.keys() - {"sr"} != {"input", *states}
        or len(graph.inputs["input"] or ()) != 2
    ):
        return None
    if (rate := constants.get("sr", RATE)) not in _HOPS:
        raise InputError(
            f"Silero VAD takes an sr of 8000 or 16000, not {rate:g}. Leave it out: a sound of any rate is resampled"
        )
    return int(rate)


def with_frames(spec: Spec, rate: int) -> Spec:
    hop, frame = _HOPS[rate], spec.inputs[0].width
    return replace(spec, sample_rate=rate, options=Options(frame=frame, hop=hop)) if hop <= frame < 2 * hop else spec
