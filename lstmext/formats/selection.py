"""The `select` argument, as every format reads it."""

import re
import shlex
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import accumulate

from lstmext.errors import InputError, ModelError, listed, warn
from lstmext.formats.chain import FLATTEN
from lstmext.ir.checks import prepare
from lstmext.ir.spec import Spec
from lstmext.ir.stages import FINAL, LAST, Activation, Softmax, Stage, Total

_LONGEST_LIST = 720  # characters: nine lines of a terminal
_PLAIN_FUNCTIONS = ("identity", "sigmoid", "tanh", "relu", "softsign", "softplus", "gelu", "silu", "selu")
BUILT_IN: dict[str, Stage] = {
    "last": LAST,
    "final": FINAL,
    "mean": Total("mean"),
    "max": Total("max"),
    "flatten": FLATTEN,
    **{function: Activation(function) for function in _PLAIN_FUNCTIONS},
    "softmax": Softmax(),
    "log_softmax": Softmax(logarithm=True),
    "linear": Activation("identity"),
    "leaky_relu": Activation("leaky_relu", 0.01),
    "elu": Activation("elu", 1.0),
    "relu6": Activation("clamp", 0.0, 6.0),
}


def split(select: str) -> list[str]:
    names = [name.strip() for name in select.split(",")] if isinstance(select, str) else []
    if not names or not all(names):
        raise InputError(f"select must be names separated by commas, such as 'lstm,last,fc', not {select!r}")
    return names


class SelectNeeded(ModelError):
    """A file that can't be run whole, though a part of it can."""

    reason: str
    parts: Mapping[str, str]  # each name that select may use, and what it is
    suggestion: str


def foremost(parts: Mapping[str, str], most: int) -> dict[str, str]:
    """As many parts as there is room to show, in the file's order. Cells are the last to be left out."""
    kept = set(sorted(parts, key=lambda name: not re.search("lstm|gru|rnn", parts[name].lower()))[:most])
    return {name: kind for name, kind in parts.items() if name in kept}


def contents(parts: Mapping[str, str]) -> str:
    """Names and kinds, in a few lines however many there are."""
    for most in range(30, 0, -1):
        shown = foremost(parts, most)
        if len(text := ", ".join(f"{name} ({kind})" for name, kind in shown.items())) <= _LONGEST_LIST:
            break
    return text + (f" and {len(parts) - len(shown)} more" if len(shown) < len(parts) else "")


def needed(reason: str, parts: Mapping[str, str], suggestion: str) -> SelectNeeded:
    error = SelectNeeded(
        f"{reason}. The file holds {contents(parts)}. To run part of it, name the parts in order, "
        f"as in select={suggestion!r} or --select {shlex.quote(suggestion)}"
    )
    error.reason, error.parts, error.suggestion = reason, parts, suggestion
    return error


def works(read: Callable[[], Spec]) -> bool:
    """Whether a select is fit to suggest."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            prepare(read())
    except ModelError:
        return False
    return True


def first_working(read: Callable[[str], Spec], candidates: Iterable[str]) -> str | None:
    """The first of some selects that runs. No other may be suggested."""
    return next((select for select in candidates if works(partial(read, select))), None)


def counted(kinds: Iterable[str]) -> str:
    """Each kind of part once, with its count, the commonest first."""
    return listed((f"{kind} ({count})" for kind, count in Counter(kinds).most_common()), 20)


def warn_of_skipped(parts: Mapping[str, str]) -> None:
    """`parts` are the names and kinds of the layers that lie between two that select names."""
    if parts:
        skipped = contents(parts)
        warn(f"select skips {skipped}, between parts that it names, so the results may differ from the whole model's")


def built_in(name: str, parts: Iterable[str], words: Mapping[str, Stage] = BUILT_IN) -> Stage:
    """The stage for a name that is not among the file's own `parts`. `words` are what its framework means."""
    if name not in words:
        names = list(map(repr, parts))
        most = sum(length <= _LONGEST_LIST for length in accumulate(len(part) + 2 for part in names))
        raise ModelError(
            f"select names {name!r}, but the file's parts are {listed(names, max(most, 1))}. "
            f"The other choices are {listed(words, 40)}"
        )
    return words[name]
