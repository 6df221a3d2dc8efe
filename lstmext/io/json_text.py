"""JSON, held to the limits before it is parsed."""

import json
from typing import Any

from lstmext import limits
from lstmext.io.sources import Source, size_in_bytes


def parse(text: bytes | str, error: type[ValueError], **options: Any) -> Any:
    """Raise `error` if the text is past a limit, and a plain ValueError if it is not JSON."""
    limits.check("the size of the JSON in bytes", len(text), limits.MOST_JSON_BYTES, error)
    data = text.encode(errors="replace") if isinstance(text, str) else text
    limits.check("the number of values in the JSON", data.count(b","), limits.MOST_JSON_VALUES, error)
    nests = sum(map(data.count, b"[{:"))
    limits.check("the number of lists, objects and keys in the JSON", nests, limits.MOST_JSON_NESTS, error)
    return json.loads(text, **options)


def read(path: Source, error: type[ValueError]) -> Any:
    limits.check("the size of a JSON file in bytes", size_in_bytes(path), limits.MOST_JSON_BYTES, error)
    with path.open("rb") as file:
        return parse(file.read(limits.MOST_JSON_BYTES + 1), error)  # a pipe or a device states no size
