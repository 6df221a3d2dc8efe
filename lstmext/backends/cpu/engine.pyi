from collections.abc import Sequence
from typing import Any, final

from numpy.typing import ArrayLike

from lstmext.arrays import Array
from lstmext.backends.cpu.blas import Routines
from lstmext.backends.signature import Signature

def families() -> list[str]: ...
def integer_sets(family: str) -> list[str]: ...
def has_openmp() -> bool: ...
def core_count() -> int: ...
def set_threads(default: int, budget: int, polite: bool = True) -> None: ...

class Workspace:
    @property
    def nbytes(self) -> int: ...

SPLITS: tuple[str, ...]

def latest_sharing(workspace: Workspace) -> tuple[str, int, bool]: ...

@final
class Engine:
    def __new__(cls, signature: Signature, family: str, integer_set: str, routines: Routines | None) -> Engine: ...
    @property
    def signature(self) -> Signature: ...
    def run(
        self,
        x: Any,
        state: Any = None,
        *,
        lengths: Any = None,
        batch_first: bool | None = None,
        out: Any = None,
        workspace: Workspace | None = None,
        threads: int | None = None,
        wants_y: bool = True,
        wants_state: bool = True,
        profile: Array | None = None,
    ) -> tuple[Any, Any]: ...

@final
class Guard:
    def __enter__(self) -> None: ...
    def __exit__(self, *error: object) -> None: ...

class Stepper:
    _batch: int
    _state: tuple[Array, ...]
    _threads: int | None
    @property
    def _workspace(self) -> Workspace: ...
    @property
    def _guard(self) -> Guard: ...
    def step(self, x_t: Any, *, rows: ArrayLike | None = None, out: Any = None) -> Any: ...
    def feed(
        self,
        chunk: Any,
        *,
        rows: ArrayLike | None = None,
        lengths: Any = None,
        batch_first: bool | None = None,
        out: Any = None,
    ) -> Any: ...
    def _put(self, rows: Array, parts: Sequence[Array]) -> None: ...
