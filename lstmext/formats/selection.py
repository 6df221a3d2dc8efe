"""The `select` argument, as every format reads it."""

import shlex
import warnings
from collections.abc import Callable, Iterable, Mapping

from lstmext.checks import prepare
from lstmext.errors import InputError, ModelError, listed
from lstmext.spec import Activation, Pooling, Spec, Stage

_PLAIN_FUNCTIONS = ("identity", "sigmoid", "tanh", "relu", "softsign", "softplus", "softmax", "log_softmax")
BUILT_IN: dict[str, Stage] = {
    "last": Pooling("last"),
    "final": Pooling("final"),
    **{function: Activation(function) for function in _PLAIN_FUNCTIONS},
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


def needed(reason: str, parts: Mapping[str, str], suggestion: str) -> SelectNeeded:
    contents = listed((f"{name} ({kind})" for name, kind in parts.items()), 30)
    error = SelectNeeded(
        f"{reason}. The file holds {contents}. To run part of it, name the parts in order, "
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


def built_in(name: str, parts: Iterable[str]) -> Stage:
    """The stage for a name that is not in the file, whose own names are `parts`."""
    if name not in BUILT_IN:
        raise ModelError(
            f"select names {name!r}, but the file's parts are {listed(map(repr, parts), 40)}. "
            f"The other choices are {listed(BUILT_IN, 40)}"
        )
    return BUILT_IN[name]
