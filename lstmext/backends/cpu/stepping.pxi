# Part of engine.pyx: the base of Stream, so that a step runs no Python code.

@cython.final
cdef class Guard:
    """A `with` block that only one thread may be in. The GIL makes it atomic, even under Ctrl-C."""

    cdef bint busy

    cdef take(self):
        if self.busy:
            raise InputError("this Stream is in use by another thread; give each thread its own")
        self.busy = True

    def __enter__(self):
        self.take()

    def __exit__(self, *error):
        self.busy = False


cdef class Stepper:
    cdef public object _engine, _threads
    cdef public tuple _state
    cdef readonly Workspace _workspace
    cdef readonly Guard _guard

    def __cinit__(self):
        self._workspace, self._guard = Workspace(), Guard()

    def step(self, x_t, *, out=None):
        """Advance one step and return its y. x_t is (B, I), or (I,) when B is 1."""
        self._guard.take()
        try:
            if type(self._engine) is Engine:
                return (<Engine> self._engine).step(x_t, self, out)
            return self._step_as_a_run(x_t, out)
        finally:
            self._guard.busy = False
