"""The `select` argument, as every format reads it."""

import re
import shlex
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Any

from lstmext.errors import InputError, ModelError, listed
from lstmext.formats.common.chain import FLATTEN
from lstmext.ir.checks import prepare
from lstmext.ir.fields import check_number
from lstmext.ir.spec import Spec
from lstmext.ir.stages import FINAL, IDENTITY, LAST, Activation, Softmax, Stage, Total

POOLING, ACTIVATION = "POOLING", "ACTIVATION"  # A suggestion has these for what the file leaves open.
_CHOICES = {
    POOLING: "all, last, final, mean, max or flatten",
    ACTIVATION: "relu, tanh, another activation, or identity",
}
_SETTING = re.compile(r"(.+):\s*(\w+)\s*=\s*([^:=]+)", re.DOTALL)
_LITERALS = {"true": True, "false": False, "none": None}
_LONGEST_LIST = 720  # So many characters fill nine lines of a terminal.
_PLAIN_FUNCTIONS = ("identity", "sigmoid", "tanh", "relu", "softsign", "softplus", "gelu", "silu", "selu")
BUILT_IN: dict[str, Stage] = {
    "all": IDENTITY,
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


class Word(str):
    """A name in `select`, with the settings that follow it as `:key=value`."""

    settings: Mapping[str, Any]

    def __new__(cls, name: str, settings: Mapping[str, Any] = {}) -> "Word":
        word = super().__new__(cls, name)
        word.settings = settings
        return word

    def only(self, keys: Collection[str] = ()) -> Mapping[str, Any]:
        """Return its settings, and refuse any that has another key."""
        if unknown := [key for key in self.settings if key not in keys]:
            known = f"its settings are {listed(keys)}" if keys else "it has none"
            raise ModelError(f"select gives {str(self)!r} the setting {unknown[0]}, but {known}")
        return self.settings

    def flag(self, key: str) -> bool | None:
        if not isinstance(value := self.settings.get(key), bool | None):
            raise ModelError(f"select gives {str(self)!r} {key}={value}, but that must be True or False")
        return value


def split(select: str) -> list[Word]:
    """Return the parts to run, which leaves out those that have a minus."""
    entries = [entry.strip() for entry in select.split(",")] if isinstance(select, str) else []
    if not all(entries) or not (words := [_word(entry) for entry in entries if not entry.startswith("-")]):
        raise InputError(f"select must be names separated by commas, such as 'lstm,last,fc', not {select!r}")
    return words


def _word(name: str) -> Word:
    settings: dict[str, Any] = {}
    while "=" in name and (match := _SETTING.fullmatch(name)):
        name, key, text = (part.strip() for part in match.groups())
        settings.setdefault(key, _value(text.strip("'\"")))
    return Word(name, settings)


def _value(text: str) -> Any:
    with suppress(ValueError):
        return float(text)
    return _LITERALS.get(text.lower(), text)


def check_skipped(select: str, parts: Mapping[str, str]) -> None:
    """`parts` are the names and kinds of the layers that select leaves out, though they may lie inside its chain."""
    meant = [entry.strip()[1:] for entry in select.split(",") if entry.strip().startswith("-")]
    prefixes = tuple(name + joint for name in meant for joint in "./")
    if skipped := {name: kind for name, kind in parts.items() if name not in meant and not name.startswith(prefixes)}:
        raise ModelError(
            f"select skips {contents(skipped)}, which may lie between parts that it names. Name each in its place; "
            f"or, if the result that you want does not pass through one, add it with a minus, as in "
            + ",".join(f"-{name}" for name in list(skipped)[:8])
        )


@dataclass(eq=False)
class SelectNeeded(ModelError):
    """A file can't be run whole, though a part of it can."""

    reason: str
    parts: Mapping[str, str]  # These are the names that select may use, each with its kind.
    suggestion: str
    first_advice: str = ""  # This is a surer way than the suggestion, for a file that records no connections.
    notes: Sequence[str] = ()  # These say how to complete such a suggestion.
    way_out: str = ""  # This says how to run the whole file after all.

    def __post_init__(self) -> None:
        select = f"select={self.suggestion!r} or --select {shlex.quote(self.suggestion)}"
        if self.first_advice:
            held = contents(self.parts, _LONGEST_LIST // 2)  # The notes need the room.
            way = f"{self.first_advice}. Or else name the parts in order; the file holds {held}. The likely chain is"
        else:
            way = f"The file holds {contents(self.parts)}. To run part of it, name the parts in order, as in"
        self.args = (
            "\n  ".join([f"{self.reason}. {way} {select}", *self.notes, *[self.way_out] * bool(self.way_out)]),
        )

    def __reduce__(self) -> tuple[type[ModelError], tuple[object, ...]]:
        return ModelError, self.args


def foremost(parts: Mapping[str, str], most: int) -> dict[str, str]:
    """Return as many parts as there is room to show, in the file's order. Cells are the last to be left out."""
    kept = set(sorted(parts, key=lambda name: not re.search("lstm|gru|rnn", parts[name].lower()))[:most])
    return {name: kind for name, kind in parts.items() if name in kept}


def contents(parts: Mapping[str, str], longest: int = _LONGEST_LIST) -> str:
    """List the parts' names and kinds in a few lines, however many there are."""
    for most in range(30, 0, -1):
        shown = foremost(parts, most)
        if len(text := ", ".join(f"{name} ({kind})" for name, kind in shown.items())) <= longest:
            break
    return text + (f" and {len(parts) - len(shown)} more" if len(shown) < len(parts) else "")


def open_order(widths: Mapping[str, int | None]) -> list[str]:
    """Return a note on the layers that take the same width, and so could change places or stand side by side."""
    counts = Counter(widths.values())
    alike = [name for name, width in widths.items() if counts[width] > 1]
    note = f"The widths leave the order of {listed(alike, 6)} open, so check it against the model's code."
    return [note, "Heads side by side, a repeated vector, or a state that is handed on are no chain."] if alike else []


def works(read: Callable[[], Spec]) -> bool:
    """Return whether a select is fit to suggest."""
    try:
        prepare(read())
    except ModelError:
        return False
    return True


def first_working(read: Callable[[str], Spec], candidates: Iterable[str]) -> str | None:
    """Return the first of some selects that runs. No other may be suggested."""
    return next((select for select in candidates if works(partial(read, select))), None)


def counted(kinds: Iterable[str]) -> str:
    """List each kind of part once, with its count, the commonest first."""
    return listed((f"{kind} ({count})" for kind, count in Counter(kinds).most_common()), 20)


def built_in(word: Word, parts: Iterable[str], words: Mapping[str, Stage] = BUILT_IN) -> Stage:
    """Return the stage for a name that is not among the file's own `parts`. `words` are what its framework means."""
    if word in _CHOICES:
        raise ModelError(f"{word} stands for what the file does not record; replace it with {_CHOICES[word]}")
    if word not in words:
        names = list(map(repr, parts))
        most = sum(length <= _LONGEST_LIST for length in accumulate(len(part) + 2 for part in names))
        raise ModelError(
            f"select names {str(word)!r}, but the file's parts are {listed(names, max(most, 1))}. "
            f"The other choices are {listed(words, 40)}"
        )
    if isinstance(stage := words[word], Activation):
        return with_settings(stage, word)
    word.only()
    return stage


def with_settings(activation: Activation, word: Word) -> Activation:
    """Apply a word's settings, which go by the names that PyTorch and Keras give them."""
    keys = {"leaky_relu": ["negative_slope", "alpha"], "elu": ["alpha"], "gelu": ["approximate"]}
    for key, value in word.only(keys.get(activation.function, ())).items():
        if key != "approximate":
            check_number(f"{word}'s {key}", value)
            activation = replace(activation, alpha=value)
        elif value in ("tanh", True):
            activation = Activation("gelu_tanh")
        elif value not in (None, False):
            raise ModelError(f"select gives gelu approximate={value}, but that must be none, tanh, True or False")
    return activation
