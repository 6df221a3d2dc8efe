"""The shapes in which a file of one step may be traced: which axis holds the rows, and how wide an open step is."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from functools import cache
from itertools import islice, product

import numpy as np

from lstmext.arrays import Array
from lstmext.errors import ModelError
from lstmext.formats.graph.inputs import Roles
from lstmext.formats.graph.interpreter import Trace
from lstmext.formats.graph.model import Graph
from lstmext.formats.trace.layouts import InputAxes, InputLayout
from lstmext.ir.stages import Convolution, Pool, Select, Window

_MOST_TRIES = 12
_WIDTHS = (512, 256, 1024, 2048, 4096, 8192, 16384)  # These are usual widths of a frame of sound, the likeliest first.


def traces(graph: Graph) -> Iterator[Trace]:
    """Yield traces in which every input is a vector, the likeliest layout first."""
    # An open axis that not every input has is time, along which an operator or a loop takes any number of steps.
    may_take_more = any(node.kind in ("recurrent", "loop") for node in graph.nodes)
    may_take_more &= {shape.count(None) for shape in graph.inputs.values() if shape} != {1}
    for layout in islice(_layouts(graph), _MOST_TRIES):
        if may_take_more and any(list(one.shape) != graph.inputs[name] for name, one in layout.items()):
            continue
        if open_ended := [name for name, axes in layout.items() if not all(axes.features)]:
            yield _widest(graph, layout, open_ended[0])
        else:
            yield Trace(graph, layout, is_one_step=True)


def whole_layouts(graph: Graph) -> Iterator[InputLayout]:
    """Yield the layouts in which every input is a vector, and has just the shape that the file declares."""
    for layout in islice(_layouts(graph), _MOST_TRIES):
        if all(all(axes.features) and list(axes.shape) == graph.inputs[name] for name, axes in layout.items()):
            yield {**layout, **{name: _axes([], None, False) for name in graph.scalars if name not in layout}}


def _layouts(graph: Graph) -> Iterator[InputLayout]:
    tokens = Roles(graph, None).tokens
    shapes = {name: shape for name, shape in graph.inputs.items() if shape}
    leading = {name: shape if name in tokens else shape[:-1] for name, shape in shapes.items()}
    for rows in dict.fromkeys([None, *(size for sizes in leading.values() for size in sizes)]):
        choices = [[axis for axis, size in enumerate(sizes) if size == rows] for sizes in leading.values()]
        for axes in product(*choices) if rows != 1 else ():
            yield {name: _axes(shapes[name], at, name in tokens) for name, at in zip(shapes, axes, strict=True)}
        if rows is None:  # One row needs no axis.
            yield {name: _axes(shape, None, name in tokens) for name, shape in shapes.items()}


def _axes(shape: list[int | None], batch: int | None, tokens: bool) -> InputAxes:
    """An open axis that holds neither the rows nor the features is time, and has one step."""
    last = len(shape) - 1 + tokens
    sizes = tuple(size if axis in (batch, last) else size or 1 for axis, size in enumerate(shape))
    return InputAxes(sizes, None, batch, tokens, is_vector=True)


def _widest(graph: Graph, layout: InputLayout, name: str) -> Trace:
    """Where a file leaves the width of a step open, find the widest step of which it uses every feature."""

    @cache
    def at(width: int) -> Trace:
        return Trace(
            graph,
            {**layout, name: layout[name]._replace(shape=(*layout[name].shape[:-1], width))},
            is_one_step=True,
        )

    def is_too_wide(width: int) -> bool:
        return _drops_positions(graph, at(width)) if at(width).is_complete else width > fits

    fits = next((width for width in _WIDTHS if at(width).is_complete), 0)
    unknown = ModelError(f"the file does not say how many features its input {name!r} has; export it with that fixed")
    if not fits:
        raise unknown
    # Each trace is costly, and widths that differ by less than the first window's stride give it the same steps.
    window = _first_window(graph, at(fits))
    slides_over_input = window and fits <= (window.positions or 0) < 2 * fits
    stride, start = (window.stride, fits - _spare(window)) if window and slides_over_input else (1, 1)
    widths = range(start % stride or stride, max(_WIDTHS) + stride, stride)
    fitting = bisect_right(widths, fits)
    low, high = (0, fitting) if is_too_wide(fits) else _bracket(widths, fitting, is_too_wide)
    if low == len(widths):
        raise unknown
    # A file that fails there may only want a multiple of something.
    if low and not at(widths[high]).is_complete and not any(is_too_wide(one) for one in _WIDTHS if one > fits):
        raise unknown
    width = widths[max(bisect_left(widths, True, low, high, key=is_too_wide) - 1, 0)]
    return at(width - _spare(window) if (window := _first_window(graph, at(width))) else width)


def _bracket(widths: range, first: int, is_too_wide: Callable[[int], bool]) -> tuple[int, int]:
    """Return two places between which the widths become too wide, searching in growing strides from `first`."""
    while first < len(widths):
        last = min(first + max(first // 4, 1), len(widths)) - 1
        if is_too_wide(widths[last]):
            return first, last
        first = last + 1
    return len(widths), len(widths)


def _first_window(graph: Graph, trace: Trace) -> Window | None:
    """Return the first window, if it slides over a step's positions and may leave some over at the end."""
    windows = (stage.window for stage in _stages(graph, trace).values() if isinstance(stage, Convolution | Pool))
    return first if (first := next(windows, None)) and first.positions and not first.is_same else None


def _spare(window: Window) -> int:
    return ((window.positions or 0) + window.before + window.after - window.span) % window.stride


def _stages(graph: Graph, trace: Trace) -> dict[int, object]:
    """Return the stages that the outputs need, in order."""
    return {place: trace.network.stage(place) for place in sorted(trace.places(graph.outputs))}


def _drops_positions(graph: Graph, trace: Trace) -> bool:
    network, used = trace.network, dict[int, Array]()
    for place, stage in _stages(graph, trace).items():
        for read in network.reads(place):
            columns = used.setdefault(read, np.zeros(network.builder.values[read].width, bool))
            columns[stage.indices if isinstance(stage, Select) else ...] = True
    return not all(columns.all() for columns in used.values())
