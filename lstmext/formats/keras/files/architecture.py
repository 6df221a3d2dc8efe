"""The JSON that `model.to_json()` gives, and the file of weights that goes with it."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from lstmext import limits
from lstmext.errors import ModelError
from lstmext.formats import START
from lstmext.formats.common.entries import entry
from lstmext.formats.keras.files import legacy_configs
from lstmext.formats.keras.files.config import Layer, layer_of
from lstmext.io import json_text
from lstmext.io.sources import Source, start_of


class Architecture(NamedTuple):
    text: str
    version: str  # Keras 3 records none here, so this is then just "3".
    on_theano: bool

    def model(self) -> Layer:
        """Return new layers, which have no weights yet."""
        return layer_of(legacy_configs.parsed(self.text, self.version, self.on_theano))


def read(source: Source) -> Architecture:
    try:
        text = source.read_bytes().decode("utf-8-sig")
        text = json_text.parse(text, ModelError) if text.lstrip().startswith('"') else text
        document = json_text.parse(text, ModelError)
    except ModelError:
        raise
    except ValueError as cause:
        raise ModelError(f"the file is not JSON, or is cut short: {cause}") from None
    version = entry(document, "keras_version", str, "3" if "module" in document else "1")
    return Architecture(text, version, document.get("backend") == "theano")


def files_beside(source: Source, sign: re.Pattern[bytes]) -> Iterator[Path]:
    """Yield the files in the same folder that begin so. A link may lead out of the folder, as a cache's links do."""
    with suppress(OSError):
        paths = sorted(source.parent.iterdir()) if isinstance(source, Path) else []
        for path in paths[: limits.MOST_ENTRIES]:
            with suppress(OSError):
                if path.is_file() and sign.match(start_of(path, START)):
                    yield path
