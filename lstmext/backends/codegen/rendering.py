"""Fills in the templates.

`$name` is a value. Lines between `//if name`, `//if not name`, `//else` and `//end` are kept or dropped by whether
that value is true. `//== name` begins a named part of a file.
"""

import re
from collections.abc import Mapping
from functools import cache
from importlib import resources
from string import Template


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


def helpers_for(code: str, values: Mapping[str, object]) -> str:
    """Those that the code calls, and those that they call. Compilers warn of any other."""
    needed: list[str] = []
    for name, text in reversed(parts("helpers.c").items()):
        if re.search(rf"\b{name}\(", re.sub(r"/\*.*?\*/", "", "\n".join([code, *needed]), flags=re.DOTALL)):
            needed.insert(0, render(text, values))
    return "\n\n".join(needed)
