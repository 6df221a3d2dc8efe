"""Merges idioms that files spell in several stages. Each merge keeps the results, and some let a model stream."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lstmext.ir.spec import Node
from lstmext.ir.stages import (
    IDENTITY,
    Concatenate,
    Convolution,
    Crop,
    Dense,
    Join,
    Pad,
    Repeat,
    Reverse,
    Select,
    Value,
    Window,
)


def simplified(node: Node, nodes: Sequence[Node], values: Sequence[Value]) -> Node | int | None:
    """Return a simpler node with the same result as this checked one, or the place of one that exists, or None."""
    stage, reads = node
    if not reads:
        return None
    if stage in (IDENTITY, Crop(), Pad(0, 0)) or (isinstance(stage, Concatenate) and len(reads) == 1):
        return reads[0]
    if isinstance(stage, Join | Concatenate):
        return _without_repeats(node, nodes, values)

    earlier, sources = nodes[reads[0]]
    match earlier, stage:
        case Select(indices=first), Select(indices=second):
            return Node(Select(first[second]), sources)
        case _, Select(indices=indices) if np.array_equal(indices, np.arange(values[reads[0]].width)):
            return reads[0]
        case Select() as order, Dense(groups=1) as dense if order.permutes(values[sources[0]].width):
            return Node(Dense(dense.weights[:, np.argsort(order.indices)], dense.bias), sources)
        case Reverse(), Reverse():
            return sources[0]
        case Pad(value=0, mode="constant") as pad, Convolution() as convolution if _is_given_over_time(
            convolution.window
        ):
            return Node(_padded(convolution, pad.before, pad.after), sources)
        case Convolution() as convolution, Crop() as crop if _only_drops_padding(crop, convolution.window):
            return Node(_padded(convolution, -crop.start, crop.stop or 0), sources)
    return None


def _without_repeats(node: Node, nodes: Sequence[Node], values: Sequence[Value]) -> Node | None:
    """Drop a Repeat beside a sequence, since a vector there already counts for every step."""
    reads = tuple(nodes[read].reads[0] if isinstance(nodes[read].stage, Repeat) else read for read in node.reads)
    beside_an_input = any(values[read].clock.input is not None for read in reads)
    return Node(node.stage, reads) if reads != node.reads and beside_an_input else None


def _is_given_over_time(window: Window) -> bool:
    return window.padding == "given" and not window.positions


def _only_drops_padding(crop: Crop, window: Window) -> bool:
    """Return whether the crop drops only what padding added, as a temporal convolutional network does to be causal."""
    at_the_ends = 0 <= crop.start <= window.before and (crop.stop is None or 0 < -crop.stop <= window.after)
    return at_the_ends and window.stride == 1 and _is_given_over_time(window)


def _padded(convolution: Convolution, before: int, after: int) -> Convolution:
    window = convolution.window
    return replace(convolution, window=replace(window, before=window.before + before, after=window.after + after))
