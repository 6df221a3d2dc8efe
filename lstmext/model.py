"""The functions that rebuild our objects from pickles.

A pickle stores the module and name of the function that rebuilds it. Ours name only this module, so that all other code
is free to move. Never rename one of these functions, or change the meaning of its arguments.
"""

from typing import Any

import lstmext


def _unpickle(arrays: Any, backend: str, precision: Any = None) -> Any:
    return lstmext.LSTM.from_arrays(arrays, backend=backend, precision=precision)


def _unpickle_core(arrays: Any, backend: str, precision: Any) -> Any:
    return _unpickle(arrays, backend, precision)._core


def _unpickle_stream(core: Any, state: Any, threads: int | None) -> Any:
    return lstmext.Stream._restored(core, state, threads)


def _unpickle_workspace() -> Any:
    return lstmext.Workspace()


def _unpickle_state(pair: Any) -> Any:
    return lstmext.State(pair)
