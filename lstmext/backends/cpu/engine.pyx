# cython: language_level=3, cdivision=True, auto_pickle=False
"""The bridge to the C engine. Arrays that already fit go straight through; `Signature` deals with the rest."""

cimport cython
cimport numpy as cnp
from cpython.exc cimport PyErr_CheckSignals
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.pycapsule cimport PyCapsule_GetName, PyCapsule_GetPointer
from cpython.pythread cimport PyThread_get_thread_ident
from libc.stddef cimport ptrdiff_t
from libc.stdint cimport int32_t, int64_t, uint64_t
from libc.string cimport memcpy, memset

from lstmext.backends.cpu.api cimport *

import os
import threading

import numpy as np

from lstmext.arguments import check_flag, distinct_rows, whole_number
from lstmext.backends.cpu.describing import describe
from lstmext.backends.layouts import check_chunk
from lstmext.errors import InputError
from lstmext.ir.quantised import Quantised
from lstmext.state import State, state_of

cnp.import_array()

include "arrays.pxi"
include "building.pxi"
include "rows.pxi"

cdef enum:
    MOST_PORTS = 64  # as in limits.py
    MOST_FRAMES = 1024  # the shapes of x that an engine remembers
    RECENT_FRAMES = 61  # the shapes that it finds without building a key
    TIME_MAJOR = -1
    BATCH_FIRST = -2
    OWN_LAYOUT = -3  # the layout that the model records

cdef size_t default_threads = 1
cdef unsigned long main_thread
cdef unsigned long process  # its id, which a fork changes
cdef size_t LARGEST_SPARE = 64 << 20  # bytes of scratch worth keeping between calls
cdef double LONG_CALL_FLOPS = 1 << 26  # about a millisecond, beside which a copy of the state costs little
cdef double FLOPS_PER_CELL = 2000  # what a row costs in even the smallest cell
cdef list spare_workspaces = []


def families():
    """Return the kernel families that this CPU runs, fastest first."""
    names = []
    while lstmext_family_name(len(names)):
        names.append(lstmext_family_name(len(names)).decode())
    return names


def integer_sets(family):
    """Return the integer kernels that this CPU runs beside a family, fastest first."""
    names, number = [], families().index(family)
    while lstmext_integers_name(number, len(names)):
        names.append(lstmext_integers_name(number, len(names)).decode())
    return names


def has_openmp():
    return lstmext_has_openmp()


def core_count():
    return lstmext_core_count()


def set_threads(default, budget, polite=True):
    """Set the thread counts and note the main thread. This runs at import, and again in a forked child."""
    global default_threads, main_thread, process
    main_thread, process = threading.main_thread().ident, os.getpid()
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
        """The bytes of scratch memory that it holds now."""
        return self.scratch.bytes


SPLITS = ("rows", "directions", "layers", "units")  # in the order of lstmext_split


def latest_sharing(Workspace workspace):
    """Return the latest call's split, its threads, and whether one assisted another. Only tests ask."""
    cdef lstmext_sharing latest = workspace.scratch.latest
    return SPLITS[latest.split], latest.threads, latest.assisted


cdef c_bool signal_arrived(void *context) noexcept nogil:
    """Run Python's signal handlers, and keep what they raise in the list `context`."""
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
    cdef bint has_own_start, has_plain_state, carries_memory, takes_plain_arrays, has_categories
    cdef double row_flops  # of one step
    cdef list constants  # the C model borrows those that are tables
    cdef dict frames
    cdef list recent_frames

    def __cinit__(self, signature, family, integer_set, routines):
        cdef lstmext_blas blas
        memset(&blas, 0, sizeof(blas))
        if routines:
            blas = describe_blas(routines)
        program, self.signature, self.frames = signature.program, signature, {}
        self.recent_frames = [None] * RECENT_FRAMES
        self.type_number = signature.dtype.num
        self.input_count, self.output_count = len(program.inputs), len(program.outputs)
        assert max(self.input_count, self.output_count) <= MOST_PORTS
        for number, given in enumerate(program.inputs):
            self.tokens[number] = given.tokens
        self.takes_plain_arrays = not any([given.tokens or given.inner for given in program.inputs])
        self.has_categories = any([given.categories for given in program.inputs])
        self.has_own_start = signature.has_own_start
        self.carries_memory = program.carries_memory
        self.has_plain_state = not (program.carries_memory or signature.ends_sequences)
        self.row_flops = sum(program.flops(dict.fromkeys(program.clocks, 1))) + FLOPS_PER_CELL * max(program.cells, 1)

        description = describe(program)
        kernels = lstmext_family_kernels(families().index(family), self.type_number == cnp.NPY_FLOAT64)
        integers = lstmext_integers(families().index(family), integer_sets(family).index(integer_set))
        self.model = lstmext_model_new(kernels, integers, &blas, description.outline, data_of(description.memory))
        if not self.model:
            raise MemoryError("there is not enough memory for the model")
        self.constants = description.constants
        fill_model(self.model, description)

    def __dealloc__(self):
        lstmext_model_free(self.model)

    def run(
        self, x, state=None, *, lengths=None, batch_first=None, out=None, workspace=None, threads=None,
        bint wants_y=True, bint wants_state=True, cnp.ndarray profile=None,
    ):
        """Run a call, as `backends.Engine.run` describes."""
        inputs = self.read_x(x, True)
        cdef Frame frame = self.frame_of(inputs, mode_of(batch_first))
        cdef lstmext_call call
        cdef lstmext_input xs[MOST_PORTS]
        cdef lstmext_sequence ys[MOST_PORTS]
        start_call(&call, xs, inputs, frame)
        if lengths is not None:
            lengths = self.read_lengths(xs, lengths, frame)
        if self.has_categories:
            self.signature.check_categories(inputs if type(inputs) is tuple else (inputs,), frame.layout, lengths)

        cdef tuple initial = ()
        if state is not None or self.has_own_start:
            initial = self.read_state(state, frame)
            call.h0, call.c0 = data_of(initial[0]), data_of(initial[1])
        memory = None if self.has_plain_state else self.signature.memory_in(state, frame.rows)
        if memory is not None:
            memory = self.signature.convert_memory(memory)
            call.memory0 = data_of(memory)
        cdef tuple final = ()
        if wants_state or profile is not None:  # a profile counts every step
            final = (empty(&frame.h, self.type_number), empty(&frame.c, self.type_number))
            if self.carries_memory:
                final += (np.empty((frame.rows, self.signature.program.memory.size), self.signature.dtype),)
            leave_state_in(&call, final)

        outputs = None
        if wants_y:
            outputs, call.y = self.make_y(ys, frame, out, inputs, initial), ys
        call.profile = <int64_t *> data_of(profile)
        self.execute_until_signal(&call, workspace, threads, [])
        y = None if outputs is None else deliver(outputs, out)
        if not wants_state:
            return y, None
        return y, State(final) if self.has_plain_state else state_of(final, self.signature.ends_sequences)

    cdef advance(self, Stepper stream, x, bint timed, rows, lengths, batch_first, out):
        """Run a step, or a chunk if `timed`, and return y. The stream's contiguous state is updated in place."""
        cdef int64_t *chosen = NULL if rows is None else stream.choose(rows)
        cdef Py_ssize_t count = stream._batch if rows is None else stream.selection.count
        inputs = self.read_x(x, timed)
        cdef Frame frame = self.frame_of(inputs, mode_of(batch_first) if timed else count)
        if <Py_ssize_t> frame.rows != count:
            check_chunk(frame.layout, count, rows is not None)

        cdef lstmext_call call
        cdef lstmext_input xs[MOST_PORTS]
        cdef lstmext_sequence ys[MOST_PORTS]
        start_call(&call, xs, inputs, frame)
        if lengths is not None:
            lengths = self.read_lengths(xs, lengths, frame)
        if self.has_categories:
            self.signature.check_categories(inputs if type(inputs) is tuple else (inputs,), frame.layout, lengths)
        outputs = self.make_y(ys, frame, out, inputs, ())
        leave_state_in(&call, stream._state)
        call.y, call.h0, call.c0, call.memory0 = ys, call.h, call.c, call.memory
        call.state_rows, call.state_batch = chosen, stream._batch
        if count * frame.steps * self.row_flops < LONG_CALL_FLOPS:
            self.execute(&call, stream._workspace, stream._threads)
            return deliver(outputs, out)

        if stream.backup is None:
            stream.backup = tuple([np.empty(part.shape, part.dtype) for part in stream._state])
        copy_rows(stream.backup, stream._state, chosen, count)
        try:
            self.execute_until_signal(&call, stream._workspace, stream._threads, stream.raised)
            result = deliver(outputs, out)
            PyErr_CheckSignals()  # a signal may have come since the engine last looked
        except BaseException:
            copy_rows(stream._state, stream.backup, chosen, count)
            raise
        return result

    cdef read_x(self, x, bint timed):
        """Return the inputs as arrays that C can read: one bare, or several in a tuple."""
        cdef Py_ssize_t number
        if self.takes_plain_arrays and is_one_for_each(x, self.input_count):
            for number in range(self.input_count):
                if not self.has_usable_vectors(part_of(x, number)):
                    break
            else:
                return x
        return self.signature.convert_x(x, timed)

    cdef inline bint has_usable_vectors(self, array) noexcept:
        return (
            type(array) is cnp.ndarray and has_type(<cnp.ndarray> array, self.type_number)
            and has_contiguous_vectors(<cnp.ndarray> array)
        )

    cdef Frame frame_of(self, inputs, Py_ssize_t mode):
        cdef cnp.ndarray first = part_of(inputs, 0)
        cdef size_t place = mode
        cdef Py_ssize_t axis, number
        for axis in range(first.ndim):
            place = place * 31 + first.shape[axis]
        place %= RECENT_FRAMES
        cdef Frame frame = <Frame> self.recent_frames[place]
        if frame is not None and frame.fits(inputs, mode):
            return frame
        shapes = tuple([(<object> part_of(inputs, number)).shape for number in range(self.input_count)])
        if (frame := self.frames.get((shapes, mode))) is None:
            if len(self.frames) >= MOST_FRAMES:
                self.frames.clear()
            signature = self.signature
            asked = None if mode == OWN_LAYOUT else mode == BATCH_FIRST
            layout = signature.step_layout(shapes, mode) if mode >= 0 else signature.layout(shapes, asked)
            frame = self.frames[shapes, mode] = Frame(layout, mode)
        self.recent_frames[place] = frame
        return frame

    cdef tuple read_lengths(self, lstmext_input *xs, lengths, Frame frame):
        """Point `xs` at the checked lengths, and return their arrays, which the caller must keep alive."""
        cdef tuple converted = self.signature.convert_lengths(lengths, frame.layout)
        cdef Py_ssize_t number
        for number in range(self.input_count):
            xs[number].lengths = <const int64_t *> data_of(converted[number])
        return converted

    cdef tuple read_state(self, state, Frame frame):
        if isinstance(state, tuple) and len(state) == 2:
            h, c = state
            if self.is_ready(h, &frame.h) and self.is_ready(c, &frame.c):
                return h, c
        batch = frame.layout.batch
        return self.signature.default_state(batch) if state is None else self.signature.convert_state(state, batch)

    cdef bint is_ready(self, array, Form *form):
        return (
            type(array) is cnp.ndarray and has_type(array, self.type_number)
            and cnp.PyArray_ISCARRAY_RO(array) and has_shape(array, form)
        )

    cdef make_y(self, lstmext_sequence *ys, Frame frame, out, inputs, tuple state):
        """Point `ys` at the arrays of `out`, or at new ones if C can't fill those, and return the arrays."""
        cdef Py_ssize_t number
        outputs = tuple(out) if type(out) is list and self.output_count > 1 else out
        if out is not None and not self.can_fill(outputs, frame, inputs, state):
            self.signature.each_out(out, frame.layout)
            outputs = None
        if outputs is None and self.output_count == 1:
            outputs = empty(frame.y, self.type_number)
        elif outputs is None:
            outputs = tuple([empty(&frame.y[number], self.type_number) for number in range(self.output_count)])
        for number in range(self.output_count):
            ys[number] = sequence_of(part_of(outputs, number), &frame.y[number])
        return outputs

    cdef bint can_fill(self, out, Frame frame, inputs, tuple state) noexcept:
        """Return whether C can address each array of `out`, and would overwrite nothing else there."""
        cdef Py_ssize_t number
        cdef cnp.ndarray y
        if not is_one_for_each(out, self.output_count):
            return False
        for number in range(self.output_count):
            y = part_of(out, number)
            if (
                not isinstance(<object> y, cnp.ndarray)
                or not (has_type(y, self.type_number) and has_contiguous_vectors(y))
                or not (has_shape(y, &frame.y[number]) and cnp.PyArray_ISWRITEABLE(y))
                or is_broadcast(y) or may_overlap(y, out, number)
                or may_overlap(y, inputs, self.input_count) or may_overlap(y, state, len(state))
            ):
                return False
        return True

    cdef check_tokens(self, Py_ssize_t number, const lstmext_input *x, ptrdiff_t rows):
        """Refuse a bad token, unless it is padding. A model that takes lengths reads padding, so that becomes 0."""
        cdef ptrdiff_t row, step
        cdef int64_t *token
        for row in range(rows):
            for step in range(<ptrdiff_t> x.steps):
                token = <int64_t *> x.values.data + step * x.values.step_stride + row * x.values.row_stride
                if 0 <= token[0] < self.tokens[number]:
                    continue
                if not x.lengths or step < x.lengths[row]:
                    self.signature.refuse_token(number, token[0])
                token[0] = 0  # x is a private copy

    cdef execute_until_signal(self, lstmext_call *call, workspace, threads, list raised):
        """Execute the call, and raise what a signal handler raised meanwhile. `raised` starts and ends empty."""
        if <unsigned long> PyThread_get_thread_ident() == main_thread:  # no other thread runs signal handlers
            call.interrupted, call.context = signal_arrived, <void *> raised
        self.execute(call, workspace, threads)
        if raised:
            try:
                raise raised[0]
            finally:
                raised.clear()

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


cdef inline Py_ssize_t mode_of(batch_first) except 0:
    if batch_first is None:
        return OWN_LAYOUT
    return BATCH_FIRST if check_flag("batch_first", batch_first) else TIME_MAJOR


cdef void start_call(lstmext_call *call, lstmext_input *xs, inputs, Frame frame) noexcept:
    cdef Py_ssize_t number
    cdef Form *form
    memset(call, 0, sizeof(call[0]))
    call.batch, call.x = frame.rows, xs
    for number in range(count_of(inputs)):
        form = &frame.x[number]
        xs[number].values, xs[number].lengths = sequence_of(part_of(inputs, number), form), NULL
        xs[number].steps = form.shape[form.time_axis] if form.time_axis >= 0 else 1


cdef void leave_state_in(lstmext_call *call, tuple state) noexcept:
    call.h, call.c = cnp.PyArray_DATA(<cnp.ndarray> state[0]), cnp.PyArray_DATA(<cnp.ndarray> state[1])
    call.memory = cnp.PyArray_DATA(<cnp.ndarray> state[2]) if len(state) > 2 else NULL


cdef size_t read_threads(threads) except 0:
    if type(threads) is not int or threads < 1:
        threads = whole_number("threads", threads, 1)
    return min(threads, 1 << 16)


cdef Workspace borrow(workspace):
    """Mark the caller's workspace, or a spare one, as busy. The GIL makes this atomic."""
    if workspace is None:
        workspace = spare_workspaces.pop() if spare_workspaces else Workspace()
    elif not isinstance(workspace, Workspace):
        raise InputError(f"workspace must be an lstmext.Workspace, not {type(workspace).__name__}")
    cdef Workspace memory = workspace
    if memory.busy:
        raise InputError("this Workspace is in use by another call; give each thread its own")
    memory.busy = True
    return memory


cdef deliver(outputs, out):
    if out is None or out is outputs:
        return outputs
    if type(outputs) is not tuple:
        out[...] = outputs
        return out
    for y, place in zip(outputs, out):
        if y is not place:
            place[...] = y
    return tuple(out)


include "stepping.pxi"
