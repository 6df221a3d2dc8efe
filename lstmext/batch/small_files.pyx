# cython: language_level=3, boundscheck=False
"""Reads many small files with one release of the GIL.

In Python each system call hands the GIL to another thread, which costs more than the call. This only reports that a
file failed; the ordinary path then tries it again and says why.
"""

from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from libc.stdlib cimport calloc, free
from posix.fcntl cimport O_CLOEXEC, O_RDONLY, open
from posix.unistd cimport close, read

import os


cdef struct Read:
    const char *path
    char *data
    ssize_t size
    bint done


cdef bint read_one(const Read *wanted) noexcept nogil:
    cdef int file = open(wanted.path, O_RDONLY | O_CLOEXEC)
    if file < 0:
        return False
    cdef ssize_t count = read(file, wanted.data, wanted.size)
    close(file)
    return count == wanted.size


def read_all(files):
    """The first `size` bytes of each (path, size), or None where that failed."""
    cdef list paths = [os.fsencode(path) for path, _ in files]
    cdef list contents = [PyBytes_FromStringAndSize(NULL, size) for _, size in files]
    cdef size_t at, count = len(paths)
    cdef Read *reads = <Read *> calloc(count + 1, sizeof(Read))
    if not reads:
        raise MemoryError
    try:
        for at in range(count):
            reads[at] = Read(paths[at], PyBytes_AS_STRING(contents[at]), len(contents[at]), False)
        with nogil:
            for at in range(count):
                reads[at].done = read_one(&reads[at])
        return [contents[at] if reads[at].done else None for at in range(count)]
    finally:
        free(reads)
