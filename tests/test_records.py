from dataclasses import FrozenInstanceError, field, replace

import pytest

from lstmext.records import record


@record(frozen=True)
class Pair:
    first: int
    second: str = field(default="b", compare=False)


@record(frozen=True, eq=False)
class Thing:
    first: int


def test_it_compares_as_a_dataclass_does():
    assert Pair(1) == Pair(1, "c") != Pair(2) and hash(Pair(1)) == hash(Pair(1, "c"))
    assert Pair(1) != Thing(1) != Thing(1)
    assert repr(replace(Pair(1), first=3)) == "Pair(first=3, second='b')"


@pytest.mark.parametrize("name", ["first", "second", "third"])
def test_it_is_frozen(name):
    with pytest.raises(FrozenInstanceError):
        setattr(Pair(1), name, 2)
    with pytest.raises(FrozenInstanceError):
        delattr(Pair(1), name)
