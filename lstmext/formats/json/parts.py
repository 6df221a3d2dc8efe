"""What the JSON formats have in common."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from lstmext.arrays import Array
from lstmext.errors import ModelError
from lstmext.formats.common import selection
from lstmext.formats.common.chain import first_width
from lstmext.ir.building import Builder, StoredStates
from lstmext.ir.fields import check_count
from lstmext.ir.spec import Output, Spec
from lstmext.ir.stages import Constant, Input, Join, Scale, Select, Stage


class Slopes(NamedTuple):
    """A PReLU, which is a join with a constant rather than one stage."""

    values: Array


Link = Stage | Slopes


def selected(parts: Mapping[str, Sequence[Link]], select: str | None) -> list[Link]:
    """`parts` are in running order, by the names that select uses."""
    if select is None:
        return [link for links in parts.values() for link in links]
    words, order, chain = selection.split(select), list(parts), list[Link]()
    for word in words:
        chain += parts[word] if word in parts and not word.only() else [selection.built_in(word, parts)]
    places = [order.index(word) for word in words if word in parts]
    between = order[min(places) : max(places)] if places else []
    selection.check_skipped(select, {name: "a layer" for name in between if name not in words})
    return chain


def effect(
    body: Sequence[Link], skip: int = 0, gains: tuple[float, float] | None = None, stored: StoredStates | None = None
) -> Spec:
    """The first `skip` features of x are added to y. The first gain scales feature 0 alone: any others are knobs."""
    width = first_width([link for link in body if not isinstance(link, Slopes)]) or 1
    check_count("the number of features that skip the network", skip, 0, width)
    builder = Builder()
    x = builder.add(Input("x", "sequence", width))
    wet = dry = x if gains is None else builder.add(Scale(np.r_[gains[0], np.ones(width - 1)]), x)
    for link in body:
        if isinstance(link, Slopes):
            wet = builder.add(Join("prelu"), wet, builder.add(Constant(link.values)))
        else:
            wet = builder.add(link, wet)
    wet = builder.add(Join("add"), wet, builder.add(Select(np.arange(skip)), dry)) if skip else wet
    y = wet if gains is None else builder.add(Scale(np.r_[gains[1]]), wet)
    spec = builder.spec([x], [Output("y", y)], False, stored)
    return replace(spec, is_plug_in=builder.values[y].width == 1 and builder.values[y].kind == "sequence")


def sample_rate(document: Mapping[str, Any]) -> int | None:
    """Trainers put the rate in several places, as a number or as text. NAM writes -1 for one that it does not know."""
    holders = (document, document.get("metadata"), document.get("model_data"))
    for holder in (holder for holder in holders if isinstance(holder, dict)):
        if rate := holder.get("sample_rate") or holder.get("samplerate"):
            try:
                return round(float(rate)) if float(rate) >= 1 else None
            except (TypeError, ValueError, OverflowError):
                raise ModelError(f"its sample rate is {rate!r}, which is no number of hertz") from None
    return None
