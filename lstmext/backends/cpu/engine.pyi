from typing import Any, final

from numpy.typing import ArrayLike

from lstmext.arrays import Array, State
from lstmext.backends.cpu.blas import Routines
from lstmext.backends.signature import Signature
from lstmext.ir.spec import Spec

def families() -> list[str]: ...
def has_openmp() -> bool: ...
def core_count() -> int: ...
def set_threads(default: int, budget: int, polite: bool = True) -> None: ...

class Workspace:
    @property
    def nbytes(self) -> int: ...

@final
class Engine:
    def __new__(cls, spec: Spec, signature: Signature, family: str, routines: Routines | None) -> Engine: ...
    @property
    def signature(self) -> Signature: ...
    def run(
        self,
        x: Any,
        state: Any,
        lengths: Any,
        batch_first: bool | None,
        out: Array | None,
        workspace: Workspace | None,
        threads: int | None,
        wants_y: bool,
        profile: Array | None = None,
    ) -> tuple[Array, State]: ...

@final
class Guard:
    def __enter__(self) -> None: ...
    def __exit__(self, *error: object) -> None: ...

class Stepper:
    _state: State
    _threads: int | None
    @property
    def _workspace(self) -> Workspace: ...
    @property
    def _guard(self) -> Guard: ...
    def step(self, x_t: ArrayLike, *, out: Array | None = None) -> Array: ...
