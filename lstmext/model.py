"""Pickles of models name this module, so it stays, wherever the code moves."""

from lstmext.runtime.model import _unpickle

__all__ = ["_unpickle"]
