# cython: language_level=3, cdivision=True, auto_pickle=False
"""The bridge to the C engine. Arrays that already fit go straight through; `Signature` deals with the rest."""

cimport cython
cimport numpy as cnp
from cpython.exc cimport PyErr_CheckSignals
from cpython.pycapsule cimport PyCapsule_GetName, PyCapsule_GetPointer
from cpython.pythread cimport PyThread_get_thread_ident
from libc.math cimport INFINITY
from libc.stddef cimport ptrdiff_t
from libc.stdint cimport int64_t
from libc.string cimport memset

from lstmext.backends.cpu.api cimport *

import threading

from lstmext.ir import spec as specs
from lstmext.ir.checks import check_flag
from lstmext.errors import InputError
from lstmext.backends.signature import whole_number
from lstmext.ir.summary import stage_flops

cnp.import_array()

include "building.pxi"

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


cdef inline bint has_type(cnp.ndarray array, int type_number) noexcept:
    return cnp.PyArray_TYPE(array) == type_number and cnp.PyArray_ISNOTSWAPPED(array)


cdef inline bint has_contiguous_vectors(cnp.ndarray array) noexcept:
    cdef int last = array.ndim - 1
    if last < 0 or not cnp.PyArray_ISALIGNED(array):
        return False
    return array.shape[last] == 1 or array.strides[last] == cnp.PyArray_ITEMSIZE(array)


cdef inline bint has_shape(cnp.ndarray array, int ndim, cnp.npy_intp *shape) noexcept:
    return array.ndim == ndim and cnp.PyArray_CompareLists(array.shape, shape, ndim)


cdef tuple shape_of(cnp.ndarray array):
    return (<object> array).shape


cdef (size_t, size_t) extent(cnp.ndarray array) noexcept:
    """The address of an array's lowest byte, and the one past its highest."""
    cdef size_t low = <size_t> cnp.PyArray_DATA(array), high = low + cnp.PyArray_ITEMSIZE(array)
    cdef int axis
    for axis in range(array.ndim):
        if array.strides[axis] < 0:
            low += array.strides[axis] * (array.shape[axis] - 1)
        else:
            high += array.strides[axis] * (array.shape[axis] - 1)
    return low, high


cdef bint may_overlap(cnp.ndarray a, cnp.ndarray b) noexcept:
    if b is None:
        return False
    cdef (size_t, size_t) first = extent(a), second = extent(b)
    return first[0] < second[1] and second[0] < first[1]


cdef lstmext_sequence sequence_of(cnp.ndarray array, int time_axis, int batch_axis) noexcept:
    """An axis of -1 is absent."""
    cdef ptrdiff_t size = cnp.PyArray_ITEMSIZE(array)
    return lstmext_sequence(
        cnp.PyArray_DATA(array),
        array.strides[time_axis] // size if time_axis >= 0 else 0,
        array.strides[batch_axis] // size if batch_axis >= 0 else 0,
    )


cdef int state_shape(cnp.npy_intp *shape, cnp.npy_intp cells, cnp.npy_intp batch, cnp.npy_intp width) noexcept:
    """Fills in the shape and returns its length. A batch of -1 is absent."""
    cdef int ndim = 2 + (batch >= 0)
    shape[0], shape[1] = cells, batch
    shape[ndim - 1] = width
    return ndim


@cython.final
cdef class Engine:
    """A packed model. Immutable, so any number of threads may run it."""

    cdef lstmext_model *model
    cdef readonly object signature
    cdef int type_number
    cdef cnp.npy_intp input_size, output_size, tokens, cells, h_width, c_width
    cdef bint batch_first, pooled, stores_state
    cdef double row_flops

    def __cinit__(self, spec, signature, family, routines):
        cdef lstmext_blas blas
        memset(&blas, 0, sizeof(blas))
        if routines:
            blas = describe_blas(routines)
        self.signature = signature
        self.type_number = signature.dtype.num
        self.input_size, self.output_size = signature.input_size, signature.output_size
        self.cells, self.h_width, self.c_width = signature.cells, signature.h_width, signature.c_width
        self.tokens, self.batch_first, self.pooled = signature.tokens, signature.batch_first, signature.pooled
        self.stores_state = signature.stored_state is not None
        self.row_flops = sum(stage_flops(spec, 1, 1)) + FLOPS_PER_CELL * self.cells

        kernels = lstmext_family_kernels(families().index(family), self.type_number == cnp.NPY_FLOAT64)
        self.model = lstmext_model_new(kernels, &blas, self.input_size, len(spec.stages))
        if not self.model:
            raise MemoryError("there is not enough memory for the model")
        for index in spec.running_order:
            add_stage(self.model, spec.stages[index])

    def __dealloc__(self):
        lstmext_model_free(self.model)

    def run(self, x, state, lengths, batch_first, out, workspace, threads, bint wants_y, cnp.ndarray profile=None):
        """Runs whole sequences and returns y, (h, c). `profile` is as in lstmext.h."""
        cdef bint rows_first = self.batch_first if batch_first is None else check_flag("batch_first", batch_first)
        cdef cnp.ndarray inputs = self.read_x(x)
        cdef int axes = self.leading_axes(inputs)
        if axes != 1 and axes != 2:
            self.signature.refuse_x(shape_of(inputs), rows_first)
        cdef int time_axis = axes == 2 and rows_first
        cdef int batch_axis = 1 - time_axis if axes == 2 else -1
        cdef cnp.npy_intp batch = inputs.shape[batch_axis] if axes == 2 else -1

        cdef lstmext_call call
        memset(&call, 0, sizeof(call))
        call.steps, call.batch = inputs.shape[time_axis], abs(batch)
        call.x = sequence_of(inputs, time_axis, batch_axis)
        if lengths is not None:
            lengths = self.signature.convert_lengths(lengths, call.steps, (batch,) if axes == 2 else ())
            call.lengths = <const int64_t *> data_of(lengths)

        cdef cnp.ndarray h0 = None, c0 = None
        if state is not None or self.stores_state:
            h0, c0 = self.read_state(state, batch)
        cdef cnp.ndarray h = self.new_state(batch, self.h_width), c = self.new_state(batch, self.c_width)
        call.h0, call.c0, call.h, call.c = data_of(h0), data_of(c0), cnp.PyArray_DATA(h), cnp.PyArray_DATA(c)

        cdef cnp.ndarray y = None
        if wants_y and self.pooled:
            y = self.make_y(axes - 1, &batch, out, inputs, h0, c0)
            call.y = sequence_of(y, -1, axes - 2)
        elif wants_y:
            y = self.make_y(axes, inputs.shape, out, inputs, h0, c0)
            call.y = sequence_of(y, time_axis, batch_axis)

        call.profile = <int64_t *> data_of(profile)
        self.execute_until_signal(&call, workspace, threads)
        return deliver(y, out), (h, c)

    cdef step(self, x, Stepper stream, out):
        """Runs one step and returns y. A short one updates the stream's contiguous (h, c) in place."""
        cdef cnp.ndarray inputs = self.read_x(x), h = stream._state[0], c = stream._state[1]
        cdef int axes = self.leading_axes(inputs)
        cdef cnp.npy_intp batch = h.shape[1]
        if not (axes == 1 and inputs.shape[0] == batch or axes == 0 and batch == 1):
            self.signature.refuse_step(shape_of(inputs), batch)
        cdef cnp.ndarray y = self.make_y(axes, inputs.shape, out, inputs, None, None)

        cdef lstmext_call call
        memset(&call, 0, sizeof(call))
        call.steps, call.batch = 1, batch
        call.x, call.y = sequence_of(inputs, -1, axes - 1), sequence_of(y, -1, axes - 1)
        call.h0 = call.h = cnp.PyArray_DATA(h)
        call.c0 = call.c = cnp.PyArray_DATA(c)
        if batch * self.row_flops < LONG_STEP_FLOPS:
            self.execute(&call, stream._workspace, stream._threads)
            return deliver(y, out)

        h, c = self.new_state(batch, self.h_width), self.new_state(batch, self.c_width)
        call.h, call.c = cnp.PyArray_DATA(h), cnp.PyArray_DATA(c)
        self.execute_until_signal(&call, stream._workspace, stream._threads)
        result = deliver(y, out)
        PyErr_CheckSignals()  # for one that came after the last look
        stream._state = h, c
        return result

    cdef cnp.ndarray read_x(self, x):
        if not self.tokens and type(x) is cnp.ndarray and has_type(x, self.type_number) and has_contiguous_vectors(x):
            return x
        return self.signature.convert_x(x)

    cdef int leading_axes(self, cnp.ndarray x) noexcept:
        """The number of axes before the features, or -1 if those don't fit."""
        if self.tokens:
            return x.ndim
        return x.ndim - 1 if x.ndim and x.shape[x.ndim - 1] == self.input_size else -1

    cdef tuple read_state(self, state, cnp.npy_intp batch):
        if type(state) is tuple and len(<tuple> state) == 2:
            if self.state_fits(state[0], batch, self.h_width) and self.state_fits(state[1], batch, self.c_width):
                return state
        rows = (batch,) if batch >= 0 else ()
        return self.signature.default_state(rows) if state is None else self.signature.convert_state(state, rows)

    cdef bint state_fits(self, part, cnp.npy_intp batch, cnp.npy_intp width):
        cdef cnp.npy_intp shape[3]
        cdef int ndim = state_shape(shape, self.cells, batch, width)
        return (
            type(part) is cnp.ndarray and has_type(part, self.type_number)
            and cnp.PyArray_ISCARRAY_RO(part) and has_shape(part, ndim, shape)
        )

    cdef cnp.ndarray new_state(self, cnp.npy_intp batch, cnp.npy_intp width):
        cdef cnp.npy_intp shape[3]
        return cnp.PyArray_EMPTY(state_shape(shape, self.cells, batch, width), shape, self.type_number, 0)

    cdef cnp.ndarray make_y(self, int axes, cnp.npy_intp *sizes, out, cnp.ndarray x, cnp.ndarray h0, cnp.ndarray c0):
        """The array for C to fill: `out` itself, unless C can't address it or would overwrite an input."""
        cdef cnp.npy_intp shape[3]
        cdef int axis
        for axis in range(axes):
            shape[axis] = sizes[axis]
        shape[axes] = self.output_size
        if out is not None:
            if not (
                isinstance(out, cnp.ndarray) and has_type(out, self.type_number)
                and has_shape(out, axes + 1, shape) and cnp.PyArray_ISCARRAY(out)
            ):
                self.signature.check_out(out, tuple([shape[axis] for axis in range(axes + 1)]))
            is_an_input = may_overlap(out, x) or may_overlap(out, h0) or may_overlap(out, c0)
            if has_contiguous_vectors(out) and not is_an_input:
                return out
        return cnp.PyArray_EMPTY(axes + 1, shape, self.type_number, 0)

    cdef check_tokens(self, const lstmext_call *call):
        cdef ptrdiff_t row, step
        cdef int64_t token
        for row in range(<ptrdiff_t> call.batch):
            for step in range(call.lengths[row] if call.lengths else <ptrdiff_t> call.steps):
                token = (<const int64_t *> call.x.data)[step * call.x.step_stride + row * call.x.row_stride]
                if not 0 <= token < self.tokens:
                    self.signature.refuse_token(token)

    cdef execute_until_signal(self, lstmext_call *call, workspace, threads):
        cdef list raised = []
        if <unsigned long> PyThread_get_thread_ident() == main_thread:  # no other runs signal handlers
            call.interrupted, call.context = signal_arrived, <void *> raised
        self.execute(call, workspace, threads)
        if raised:
            raise raised.pop()

    cdef execute(self, lstmext_call *call, workspace, threads):
        if self.tokens:
            self.check_tokens(call)
        call.threads = default_threads if threads is None else read_threads(threads)
        cdef Workspace memory = borrow(workspace)
        cdef lstmext_status status
        with nogil:
            status = lstmext_run(self.model, call, &memory.scratch)
        memory.busy = False
        if workspace is None and memory.scratch.bytes <= LARGEST_SPARE:
            spare_workspaces.append(memory)
        if status == LSTMEXT_NO_MEMORY:
            raise MemoryError(f"there is not enough scratch memory for {call.steps} steps of {call.batch} rows")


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


cdef deliver(y, out):
    if out is None or out is y:
        return y
    out[...] = y
    return out


include "stepping.pxi"
