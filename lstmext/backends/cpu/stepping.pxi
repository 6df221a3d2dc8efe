# Part of engine.pyx: the base of Stream, so that a step or a chunk runs no Python code.

@cython.final
cdef class Guard:
    """A lock that threads get in the order in which they ask, so that a busy one can't keep the others out.

    The GIL makes it atomic, even under Ctrl-C, so a thread that need not wait makes no system call.
    """

    cdef bint busy
    cdef unsigned long owner, process
    cdef dict waiting  # a held lock for each thread that waits, in their order

    def __cinit__(self):
        self.waiting = {}

    cdef inline take(self):
        if self.busy:
            self.wait()
        self.busy, self.owner, self.process = True, PyThread_get_thread_ident(), process

    cdef wait(self):
        thread = <unsigned long> PyThread_get_thread_ident()
        if (self.owner == thread or thread in self.waiting) and self.process == process:
            raise InputError("this Stream is in the middle of a call, so an observer or a signal handler can't use it")
        if self.process != process:
            raise InputError("another thread was using this Stream when the process forked, so its state is not whole")
        turn = threading.Lock()
        turn.acquire()
        self.waiting[thread] = turn
        if not self.busy:  # Making the lock may have run the collector, and so let the owner finish.
            del self.waiting[thread]
            return
        try:
            turn.acquire()
        except BaseException:
            if self.waiting.pop(thread) is None:  # Its turn has just come.
                self.release()
            raise
        del self.waiting[thread]

    cdef inline release(self):
        self.owner = 0
        if self.waiting:
            for thread in self.waiting:
                break
            turn, self.waiting[thread] = self.waiting[thread], None
            turn.release()
        else:
            self.busy = False

    def __enter__(self):
        self.take()

    def __exit__(self, *error):
        self.release()


cdef class Stepper:
    cdef public object _core, _engine, _threads
    cdef public Py_ssize_t _batch
    cdef public tuple _state
    cdef readonly Workspace _workspace
    cdef readonly Guard _guard
    cdef Selection selection
    cdef tuple backup  # a copy of the state, to restore if a long call is interrupted
    cdef list raised  # what signal handlers raise during such a call

    def __cinit__(self):
        self._workspace, self._guard, self.raised = Workspace(), Guard(), []

    def step(self, x_t, *, rows=None, out=None):
        """Advance one step and return its y. x_t is (B, I), or (I,) when B is 1.

        With `rows`, those alone advance, and x_t and y have one row for each.
        """
        self._guard.take()
        try:
            if type(self._engine) is Engine:
                return (<Engine> self._engine).advance(self, x_t, False, rows, None, None, out)
            return self._step_as_a_run(x_t, rows, out)
        finally:
            self._guard.release()

    def feed(self, chunk, *, rows=None, lengths=None, batch_first=None, out=None):
        """Advance over a chunk, shaped as for the model's call, and return its y.

        With `rows`, those alone advance, and the chunk, `lengths` and y have one row for each.
        """
        self._guard.take()
        try:
            if type(self._engine) is Engine and not self._core.observers:
                return (<Engine> self._engine).advance(self, chunk, True, rows, lengths, batch_first, out)
            return self._feed_as_a_run(chunk, rows, lengths, batch_first, out)
        finally:
            self._guard.release()

    def _put(self, rows, parts):
        """Write rows of a state that is on the host. No Python runs here, so Ctrl-C can't leave that half done."""
        for whole, part in zip(self._state, parts):
            whole[..., rows, :] = part

    cdef int64_t *choose(self, rows) except NULL:
        if self.selection is None:
            self.selection = Selection(self._batch)
        self.selection.read(rows)
        return self.selection.rows
