"""Limits well above real use. A file past them is refused before its contents are inflated or allocated."""

from lstmext.errors import ModelError

MOST_BYTES = 4 << 30  # a model's file, or an input .npz, may hold or declare this much
MOST_JSON_BYTES = 1 << 28  # JSON takes several times its size once it is parsed
MOST_JSON_VALUES = 1 << 24  # each takes some 30 bytes once it is parsed, however short it is in the file
MOST_JSON_NESTS = 1 << 21  # lists, objects and their keys, each of which takes 60 or more
MOST_LINE = 1 << 22  # bytes in a line of a table
MOST_ENTRIES = 20_000  # tensors or members in a file
MOST_NODES = 200_000  # in a graph, which may hold a cell once for every step
MOST_STAGES = 4096  # in a network, LSTM layers included
MOST_STAGES_TRIED = 32 * MOST_STAGES  # reading a file makes stages before it drops those that no output needs
MOST_PORTS = 64  # inputs, and outputs
MOST_REACH = 1 << 31  # steps that strides, windows and crops span together
MOST_MEMORY = 1 << 26  # values that a row carries from step to step, besides h and c
MOST_UNITS = 1 << 16  # units in a cell, which is H
MOST_FEATURES = 1 << 22  # in any vector
MOST_FORECAST = 1 << 24  # steps
MOST_HERTZ = 1 << 20  # of a sound, before and after it is resampled
MOST_RATIO = 1 << 18  # either term of the two rates' ratio; the filter has 20 times as many taps
MOST_WEIGHTS_IN_C = 1 << 26  # these make a gigabyte of source
MOST_SESSION_BYTES = 1 << 30  # in generated C; linkers refuse static data much larger


def check(what: str, count: int, limit: int, error: type[ValueError] = ModelError) -> None:
    if count > limit:
        raise error(f"{what} is {count:,}, past the limit of {limit:,}")
