# cython: language_level=3, cdivision=True, auto_pickle=False
"""The bridge to the C engine. Arrays that already fit go straight through; `Signature` deals with the rest."""

cimport cython
cimport numpy as cnp
from cpython.exc cimport PyErr_CheckSignals
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.pycapsule cimport PyCapsule_GetName, PyCapsule_GetPointer
from cpython.pythread cimport PyThread_get_thread_ident
from libc.stddef cimport ptrdiff_t
from libc.stdint cimport int64_t
from libc.string cimport memset

from lstmext.backends.cpu.api cimport *

import threading

from lstmext.arguments import check_flag, whole_number
from lstmext.backends.cpu.describing import describe
from lstmext.errors import InputError

cnp.import_array()

include "arrays.pxi"
include "building.pxi"

cdef enum:
    MOST_PORTS = 64  # as in limits.py
    MOST_FRAMES = 1024  # shapes of x that an engine remembers
    TIME_MAJOR = -1
    BATCH_FIRST = -2

cdef size_t default_threads = 1
cdef unsigned long main_thread
cdef size_t LARGEST_SPARE = 64 << 20  # bytes of scratch worth keeping between calls
cdef double LONG_STEP_FLOPS = 1 << 26  # about a millisecond, beside which a new state costs little
cdef double FLOPS_PER_CELL = 2000  # what a row costs in even the smallest cell
cdef list spare_workspaces = []


def families():
    """The kernel families that this CPU runs, fastest first."""
    names = []
    while lstmext_family_name(len(names)):
        names.append(lstmext_family_name(len(names)).decode())
    return names


def has_openmp():
    return lstmext_has_openmp()


def core_count():
    return lstmext_core_count()


def set_threads(default, budget, polite=True):
    """Called at import, and again in a forked child."""
    global default_threads, main_thread
    main_thread = threading.main_thread().ident
    default_threads = min(default, budget)
    lstmext_set_thread_budget(budget, polite)


cdef class Workspace:
    """Scratch memory that grows to fit, and can serve any model, one call at a time."""

    cdef lstmext_workspace scratch
    cdef bint busy

    def __dealloc__(self):
        lstmext_workspace_release(&self.scratch)

    def __reduce__(self):
        return Workspace, ()

    @property
    def nbytes(self):
        """The memory held now."""
        return self.scratch.bytes


cdef c_bool signal_arrived(void *context) noexcept nogil:
    """Runs Python's signal handlers, and keeps what they raise in the list `context`."""
    with gil:
        try:
            PyErr_CheckSignals()
        except BaseException as error:
            (<list> context).append(error)
            return True
    return False


@cython.final
cdef class Engine:
    """A packed model. Any number of threads may run it."""

    cdef lstmext_model *model
    cdef readonly object signature
    cdef int type_number
    cdef Py_ssize_t input_count, output_count
    cdef int64_t tokens[MOST_PORTS]  # the size of each input's vocabulary
    cdef bint batch_first, stores_state, takes_plain_arrays
    cdef double row_flops  # of one step
    cdef dict frames
    cdef Frame latest_frame

    def __cinit__(self, signature, family, routines):
        cdef lstmext_blas blas
        memset(&blas, 0, sizeof(blas))
        if routines:
            blas = describe_blas(routines)
        program, self.signature, self.frames = signature.program, signature, {}
        self.type_number, self.batch_first = signature.dtype.num, signature.batch_first
        self.input_count, self.output_count = len(program.inputs), len(program.outputs)
        assert max(self.input_count, self.output_count) <= MOST_PORTS
        for number, given in enumerate(program.inputs):
            self.tokens[number] = given.tokens
        self.takes_plain_arrays = not any([given.tokens or given.inner for given in program.inputs])
        self.stores_state = signature.stored_state is not None
        self.row_flops = sum(program.flops(dict.fromkeys(program.clocks, 1))) + FLOPS_PER_CELL * program.cells

        description = describe(program)
        kernels = lstmext_family_kernels(families().index(family), self.type_number == cnp.NPY_FLOAT64)
        self.model = lstmext_model_new(kernels, &blas, description.outline, data_of(description.memory))
        if not self.model:
            raise MemoryError("there is not enough memory for the model")
        fill_model(self.model, description)

    def __dealloc__(self):
        lstmext_model_free(self.model)

    def run(
        self, x, state=None, *, lengths=None, batch_first=None, out=None, workspace=None, threads=None,
        bint wants_y=True, cnp.ndarray memory=None, cnp.ndarray profile=None,
    ):
        """As in backends.Engine."""
        cdef bint rows_first = self.batch_first if batch_first is None else check_flag("batch_first", batch_first)
        cdef tuple inputs = self.read_x(x, True)
        cdef Frame frame = self.frame_of(inputs, BATCH_FIRST if rows_first else TIME_MAJOR)
        cdef lstmext_call call
        cdef lstmext_input xs[MOST_PORTS]
        cdef lstmext_sequence ys[MOST_PORTS]
        start_call(&call, xs, inputs, frame)
        cdef Py_ssize_t number
        if lengths is not None:
            lengths = self.signature.convert_lengths(lengths, frame.layout)
            for number in range(self.input_count):
                xs[number].lengths = <const int64_t *> data_of(lengths[number])

        cdef tuple initial = ()
        if state is not None or self.stores_state:
            initial = self.read_state(state, frame)
            call.h0, call.c0 = data_of(initial[0]), data_of(initial[1])
        cdef tuple final = (empty(&frame.h, self.type_number), empty(&frame.c, self.type_number))
        if memory is not None:
            call.memory0 = data_of(memory)
            final += (like(memory),)
        leave_state_in(&call, final)

        cdef tuple outputs = None
        if wants_y:
            outputs, call.y = self.make_y(ys, frame, out, inputs, initial), ys
        call.profile = <int64_t *> data_of(profile)
        self.execute_until_signal(&call, workspace, threads)
        return None if outputs is None else deliver(outputs, out), final

    cdef step(self, x, Stepper stream, out):
        """Runs one step and returns y. A short one updates the stream's contiguous state in place."""
        cdef tuple inputs = self.read_x(x, False), state = stream._state
        cdef Frame frame = self.frame_of(inputs, (<cnp.ndarray> state[0]).shape[1])
        cdef lstmext_call call
        cdef lstmext_input xs[MOST_PORTS]
        cdef lstmext_sequence ys[MOST_PORTS]
        start_call(&call, xs, inputs, frame)
        cdef tuple outputs = self.make_y(ys, frame, out, inputs, ())
        leave_state_in(&call, state)
        call.y, call.h0, call.c0, call.memory0 = ys, call.h, call.c, call.memory
        if frame.rows * self.row_flops < LONG_STEP_FLOPS:
            self.execute(&call, stream._workspace, stream._threads)
            return deliver(outputs, out)

        cdef tuple final = tuple([like(part) for part in state])
        leave_state_in(&call, final)
        self.execute_until_signal(&call, stream._workspace, stream._threads)
        result = deliver(outputs, out)
        PyErr_CheckSignals()  # for one that came after the last look
        stream._state = final
        return result

    cdef tuple read_x(self, x, bint timed):
        given = (x,) if self.input_count == 1 else x
        if self.takes_plain_arrays and type(given) is tuple and len(<tuple> given) == self.input_count:
            for part in <tuple> given:
                if not (type(part) is cnp.ndarray and has_type(part, self.type_number)
                        and has_contiguous_vectors(part)):
                    break
            else:
                return given
        return self.signature.convert_x(x, timed)

    cdef Frame frame_of(self, tuple inputs, Py_ssize_t mode):
        cdef Frame frame = self.latest_frame
        if frame is not None and frame.fits(inputs, mode):
            return frame
        shapes = tuple([part.shape for part in inputs])
        if (frame := self.frames.get((shapes, mode))) is None:
            if len(self.frames) >= MOST_FRAMES:
                self.frames.clear()
            signature = self.signature
            layout = signature.step_layout(shapes, mode) if mode >= 0 else signature.layout(shapes, mode == BATCH_FIRST)
            frame = self.frames[shapes, mode] = Frame(layout, mode)
        self.latest_frame = frame
        return frame

    cdef tuple read_state(self, state, Frame frame):
        if type(state) is tuple and len(<tuple> state) == 2:
            if self.is_ready(state[0], &frame.h) and self.is_ready(state[1], &frame.c):
                return state
        batch = frame.layout.batch
        return self.signature.default_state(batch) if state is None else self.signature.convert_state(state, batch)

    cdef bint is_ready(self, array, Form *form):
        return (
            type(array) is cnp.ndarray and has_type(array, self.type_number)
            and cnp.PyArray_ISCARRAY_RO(array) and has_shape(array, form)
        )

    cdef tuple make_y(self, lstmext_sequence *ys, Frame frame, out, tuple inputs, tuple state):
        """The arrays for C to fill: those of `out`, unless C can't address one or would overwrite something."""
        cdef tuple outputs = ()
        cdef Py_ssize_t number
        cdef cnp.ndarray y
        if out is not None:
            is_plain = self.output_count == 1 and self.is_ready(out, frame.y) and cnp.PyArray_ISWRITEABLE(out)
            out = (out,) if is_plain else self.signature.each_out(out, frame.layout)
        for number in range(self.output_count):
            y = None if out is None else out[number]
            if (
                y is None or not has_contiguous_vectors(y)
                or may_overlap(y, inputs) or may_overlap(y, state) or may_overlap(y, outputs)
            ):
                y = empty(&frame.y[number], self.type_number)
            ys[number] = sequence_of(y, &frame.y[number])
            outputs = outputs + (y,) if number else (y,)
        return outputs

    cdef check_tokens(self, Py_ssize_t number, const lstmext_input *x, ptrdiff_t rows):
        """Padding may hold anything. A model that takes lengths looks it up too, and so finds token 0 there."""
        cdef ptrdiff_t row, step
        cdef int64_t *token
        for row in range(rows):
            for step in range(<ptrdiff_t> x.steps):
                token = <int64_t *> x.values.data + step * x.values.step_stride + row * x.values.row_stride
                if 0 <= token[0] < self.tokens[number]:
                    continue
                if not x.lengths or step < x.lengths[row]:
                    self.signature.refuse_token(number, token[0])
                token[0] = 0  # in a private copy

    cdef execute_until_signal(self, lstmext_call *call, workspace, threads):
        cdef list raised = []
        if <unsigned long> PyThread_get_thread_ident() == main_thread:  # no other runs signal handlers
            call.interrupted, call.context = signal_arrived, <void *> raised
        self.execute(call, workspace, threads)
        if raised:
            raise raised.pop()

    cdef execute(self, lstmext_call *call, workspace, threads):
        cdef Py_ssize_t number
        for number in range(self.input_count):
            if self.tokens[number]:
                self.check_tokens(number, &call.x[number], call.batch)
        call.threads = default_threads if threads is None else read_threads(threads)
        cdef Workspace memory = borrow(workspace)
        cdef lstmext_status status
        with nogil:
            status = lstmext_run(self.model, call, &memory.scratch)
        memory.busy = False
        if workspace is None and memory.scratch.bytes <= LARGEST_SPARE:
            spare_workspaces.append(memory)
        if status == LSTMEXT_NO_MEMORY:
            raise MemoryError(f"there is not enough scratch memory for {call.x.steps} steps of {call.batch} rows")


cdef void start_call(lstmext_call *call, lstmext_input *xs, tuple inputs, Frame frame) noexcept:
    cdef Py_ssize_t number
    cdef Form *form
    memset(call, 0, sizeof(call[0]))
    call.batch, call.x = frame.rows, xs
    for number in range(len(inputs)):
        form = &frame.x[number]
        xs[number].values, xs[number].lengths = sequence_of(<cnp.ndarray> inputs[number], form), NULL
        xs[number].steps = form.shape[form.time_axis] if form.time_axis >= 0 else 1


cdef void leave_state_in(lstmext_call *call, tuple state) noexcept:
    call.h, call.c = cnp.PyArray_DATA(<cnp.ndarray> state[0]), cnp.PyArray_DATA(<cnp.ndarray> state[1])
    call.memory = cnp.PyArray_DATA(<cnp.ndarray> state[2]) if len(state) > 2 else NULL


cdef cnp.ndarray like(cnp.ndarray array):
    return cnp.PyArray_EMPTY(array.ndim, array.shape, cnp.PyArray_TYPE(array), 0)


cdef size_t read_threads(threads) except 0:
    if type(threads) is not int or threads < 1:
        threads = whole_number("threads", threads, 1)
    return min(threads, 1 << 16)


cdef Workspace borrow(workspace):
    """Marks the caller's workspace, or a spare one, as busy. The GIL makes this atomic."""
    if workspace is None:
        workspace = spare_workspaces.pop() if spare_workspaces else Workspace()
    elif not isinstance(workspace, Workspace):
        raise InputError(f"workspace must be an lstmext.Workspace, not {type(workspace).__name__}")
    cdef Workspace memory = workspace
    if memory.busy:
        raise InputError("this Workspace is in use by another call; give each thread its own")
    memory.busy = True
    return memory


cdef deliver(tuple outputs, out):
    if out is None or out is outputs[0]:
        return outputs if len(outputs) > 1 else outputs[0]
    for y, place in zip(outputs, out if len(outputs) > 1 else (out,)):
        if y is not place:
            place[...] = y
    return tuple(out) if len(outputs) > 1 else out


include "stepping.pxi"
