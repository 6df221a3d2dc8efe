# Part of engine.pyx: the rows of a stream that one call advances.

@cython.final
cdef class Selection:
    """A checked and private copy of `rows`. Plain indices run no Python, and `distinct_rows` takes the rest."""

    cdef int64_t *rows  # (batch)
    cdef uint64_t *chosen_in  # (batch) the latest turn that named each row, so that nothing need be cleared
    cdef uint64_t turn
    cdef Py_ssize_t batch, count

    def __cinit__(self, Py_ssize_t batch):
        cdef size_t size = batch * (sizeof(int64_t) + sizeof(uint64_t))
        self.batch, self.rows = batch, <int64_t *> PyMem_Malloc(size)
        if not self.rows:
            raise MemoryError
        memset(self.rows, 0, size)
        self.chosen_in = <uint64_t *> (self.rows + batch)

    def __dealloc__(self):
        PyMem_Free(self.rows)

    cdef read(self, given):
        if not self.read_plain(given):
            self.read_plain(distinct_rows(given, self.batch))

    cdef bint read_plain(self, given) except -1:
        self.turn += 1
        self.count = 0
        if type(given) is cnp.ndarray:
            return self.add_array(<cnp.ndarray> given)
        if type(given) is not list and type(given) is not tuple:
            return self.add_number(given)
        for row in given:
            if not self.add_number(row):
                return False
        return True

    cdef bint add_array(self, cnp.ndarray array) noexcept:
        if array.ndim != 1 or not cnp.PyArray_ISCARRAY_RO(array):
            return False
        cdef void *data = cnp.PyArray_DATA(array)
        cdef Py_ssize_t at, size = array.shape[0]
        cdef bint is_wide = has_type(array, cnp.NPY_INT64)
        if is_wide or has_type(array, cnp.NPY_INT32):
            for at in range(size):
                if not self.add((<int64_t *> data)[at] if is_wide else (<int32_t *> data)[at]):
                    return False
            return True
        if not has_type(array, cnp.NPY_BOOL) or size != self.batch:
            return False
        for at in range(size):
            if (<cnp.npy_bool *> data)[at]:
                self.add(at)
        return True

    cdef inline bint add_number(self, row) except -1:
        cdef int overflow = 0
        if type(row) is not int:
            return False
        cdef int64_t number = PyLong_AsLongLongAndOverflow(row, &overflow)
        return not overflow and self.add(number)

    cdef inline bint add(self, int64_t row) noexcept:
        if row < 0:
            row += self.batch
        if not 0 <= row < self.batch or self.chosen_in[row] == self.turn:
            return False
        self.chosen_in[row], self.rows[self.count] = self.turn, row
        self.count += 1
        return True


cdef void copy_rows(tuple targets, tuple sources, const int64_t *rows, Py_ssize_t count) noexcept:
    """Copy these rows, or all if `rows` is NULL, between contiguous arrays of (..., batch, width)."""
    cdef cnp.ndarray source
    cdef Py_ssize_t number, plane, at, batch, size, start
    cdef char *target
    for number in range(len(sources)):
        source, target = part_of(sources, number), cnp.PyArray_BYTES(part_of(targets, number))
        if not rows:
            memcpy(target, cnp.PyArray_BYTES(source), cnp.PyArray_NBYTES(source))
            continue
        batch, size = source.shape[source.ndim - 2], source.shape[source.ndim - 1] * cnp.PyArray_ITEMSIZE(source)
        for plane in range(source.shape[0] if source.ndim == 3 else 1):
            for at in range(count):
                start = (plane * batch + rows[at]) * size
                memcpy(target + start, cnp.PyArray_BYTES(source) + start, size)
