"""`typing.assert_never`, which Python 3.10 lacks."""

from typing import NoReturn


def assert_never(value: NoReturn) -> NoReturn:
    """End a `match`, so that the type checker finds a missing case."""
    raise AssertionError(f"{value!r} was not handled")
