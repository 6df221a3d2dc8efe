"""Fills in the templates.

`$name` is a value. Lines between `//if name`, `//if not name`, `//else` and `//end` are kept or dropped by whether
that value is true. `//== name` begins a named part of a file.
"""

import re
import textwrap
from collections.abc import Iterable, Mapping
from functools import cache
from importlib import resources
from string import Template

_COMMENT = re.compile(r"/\*.*?\*/", re.DOTALL)
_HELPERS = ("vectors.c", "products.c", "fourier.c", "activations.c", "helpers.c")  # each calls only those before it


@cache
def template(file: str) -> str:
    return (resources.files("lstmext.backends.codegen") / "templates" / f"{file}.in").read_text("utf-8")


@cache
def parts(file: str) -> dict[str, str]:
    _, *pieces = re.split(r"^//== (\w+)\n", template(file), flags=re.MULTILINE)
    return {name: text.rstrip() for name, text in zip(pieces[::2], pieces[1::2], strict=True)}


def render(text: str, values: Mapping[str, object]) -> str:
    kept, conditions = [], []
    for line in text.splitlines():
        match line.split():
            case ["//if", name]:
                conditions.append(bool(values[name]))
            case ["//if", "not", name]:
                conditions.append(not values[name])
            case ["//else"]:
                conditions[-1] = not conditions[-1]
            case ["//end"]:
                conditions.pop()
            case _ if all(conditions):
                kept.append(line)
    return Template("\n".join(kept)).substitute(values)


def indented(lines: Iterable[str], depth: int = 1) -> str:
    return textwrap.indent("\n".join(lines), "    " * depth)


def without_comments(code: str) -> str:
    return _COMMENT.sub("", code)


def mentions(code: str, name: str) -> bool:
    """Return whether the code, outside its comments, uses a name that is not a struct's member."""
    return bool(re.search(rf"(?<![\w.]){name}\b", without_comments(code)))


def helpers_for(code: str) -> str:
    """Return only the helpers that the code calls, directly or not, because compilers warn of unused ones."""
    needed: list[str] = []
    called = _called_in(code)
    for name, text in reversed([part for file in _HELPERS for part in parts(file).items()]):
        if name in called:
            needed.insert(0, text)
            called |= _called_in(text)
    return "\n\n".join(needed)


def _called_in(code: str) -> set[str]:
    return set(re.findall(r"(\w+)\(", without_comments(code)))
