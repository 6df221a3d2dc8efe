# Part of engine.pyx: what it asks of NumPy's arrays, and a Layout in a form that costs no Python to use.

cdef inline Py_ssize_t count_of(arrays) noexcept:
    """Count `arrays`, which is a tuple or one bare array, so that a lone input costs no tuple."""
    return len(<tuple> arrays) if type(arrays) is tuple else 1


cdef inline cnp.ndarray part_of(arrays, Py_ssize_t number):
    return <cnp.ndarray> ((<tuple> arrays)[number] if type(arrays) is tuple else arrays)


cdef inline bint is_one_for_each(given, Py_ssize_t ports) noexcept:
    """Return whether `given` has the form in which users pass `ports` arrays: one bare, or several in a tuple."""
    return count_of(given) == ports and (type(given) is tuple) == (ports > 1)


cdef inline bint has_type(cnp.ndarray array, int type_number) noexcept:
    return cnp.PyArray_TYPE(array) == type_number and cnp.PyArray_ISNOTSWAPPED(array)


cdef inline bint has_contiguous_vectors(cnp.ndarray array) noexcept:
    cdef int last = array.ndim - 1
    if last < 0 or not cnp.PyArray_ISALIGNED(array):
        return False
    return array.shape[last] == 1 or array.strides[last] == cnp.PyArray_ITEMSIZE(array)


cdef inline bint is_broadcast(cnp.ndarray array) noexcept:
    cdef int axis
    for axis in range(array.ndim):
        if array.shape[axis] > 1 and not array.strides[axis]:
            return True
    return False


cdef (size_t, size_t) extent(cnp.ndarray array) noexcept:
    """Return the address of an array's lowest byte, and the one past its highest."""
    cdef size_t low = <size_t> cnp.PyArray_DATA(array), high = low + cnp.PyArray_ITEMSIZE(array)
    cdef int axis
    for axis in range(array.ndim):
        if array.strides[axis] < 0:
            low += array.strides[axis] * (array.shape[axis] - 1)
        else:
            high += array.strides[axis] * (array.shape[axis] - 1)
    return low, high


cdef bint may_overlap(cnp.ndarray array, others, Py_ssize_t count) noexcept:
    """Return whether the array's extent meets that of any of the first `count` others."""
    cdef (size_t, size_t) first = extent(array), second
    cdef Py_ssize_t number
    for number in range(count):
        second = extent(part_of(others, number))
        if first[0] < second[1] and second[0] < first[1]:
            return True
    return False


cdef struct Form:
    int ndim, time_axis, batch_axis  # an axis of -1 is absent
    cnp.npy_intp shape[3]


cdef Form form_of(tuple shape, time_axis=None, batch_axis=None) except *:
    cdef Form form
    form.ndim = len(shape)
    form.time_axis = -1 if time_axis is None else time_axis
    form.batch_axis = -1 if batch_axis is None else batch_axis
    for axis, size in enumerate(shape):
        form.shape[axis] = size
    return form


cdef inline bint has_shape(cnp.ndarray array, Form *form) noexcept:
    cdef int axis
    if array.ndim != form.ndim:
        return False
    for axis in range(form.ndim):
        if array.shape[axis] != form.shape[axis]:
            return False
    return True


cdef inline cnp.ndarray empty(Form *form, int type_number):
    return cnp.PyArray_EMPTY(form.ndim, form.shape, type_number, 0)


cdef inline lstmext_sequence sequence_of(cnp.ndarray array, Form *form) noexcept:
    cdef int shift = 2 + (cnp.PyArray_ITEMSIZE(array) == 8)
    return lstmext_sequence(
        cnp.PyArray_DATA(array),
        array.strides[form.time_axis] >> shift if form.time_axis >= 0 else 0,
        array.strides[form.batch_axis] >> shift if form.batch_axis >= 0 else 0,
    )


@cython.final
cdef class Frame:
    cdef object layout
    cdef Py_ssize_t mode  # a stream's rows for a step, or else TIME_MAJOR, BATCH_FIRST or OWN_LAYOUT
    cdef size_t rows
    cdef double steps  # of the longest input, and at least one
    cdef Form h, c
    cdef Form *x
    cdef Form *y

    def __cinit__(self, layout, mode):
        self.layout, self.mode, self.rows = layout, mode, layout.rows
        self.steps = max(1, *layout.steps)
        self.h, self.c = form_of(layout.h), form_of(layout.c)
        self.x = <Form *> PyMem_Malloc((len(layout.x) + len(layout.y)) * sizeof(Form))
        if not self.x:
            raise MemoryError
        self.y = self.x + len(layout.x)
        for place, form in enumerate(layout.x + layout.y):
            self.x[place] = form_of(form.shape, form.time_axis, form.batch_axis)

    def __dealloc__(self):
        PyMem_Free(self.x)

    cdef bint fits(self, inputs, Py_ssize_t mode) noexcept:
        cdef Py_ssize_t number
        for number in range(count_of(inputs)):
            if not has_shape(part_of(inputs, number), &self.x[number]):
                return False
        return mode == self.mode
