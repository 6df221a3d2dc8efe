# cython: language_level=3, boundscheck=False
"""Reads and writes many small files with one release of the GIL.

In Python each system call hands the GIL to another thread, which costs more than the call. These only report that a
file failed; the ordinary path then tries it again and says why.
"""

from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from libc.stdio cimport rename
from libc.stdlib cimport calloc, free
from posix.fcntl cimport O_CLOEXEC, O_CREAT, O_EXCL, O_RDONLY, O_WRONLY, open
from posix.stat cimport S_ISREG, fchmod, lstat, struct_stat
from posix.uio cimport iovec, writev
from posix.unistd cimport close, read, unlink

import os


cdef struct Transfer:
    const char *path
    const char *partial
    iovec pieces[2]
    bint done


cdef Transfer *new_transfers(size_t count) except NULL:
    cdef Transfer *transfers = <Transfer *> calloc(count + 1, sizeof(Transfer))
    if not transfers:
        raise MemoryError
    return transfers


cdef bint read_one(const Transfer *transfer) noexcept nogil:
    cdef int file = open(transfer.path, O_RDONLY | O_CLOEXEC)
    if file < 0:
        return False
    cdef ssize_t count = read(file, transfer.pieces[0].iov_base, transfer.pieces[0].iov_len)
    close(file)
    return count == <ssize_t> transfer.pieces[0].iov_len


cdef bint write_one(const Transfer *transfer) noexcept nogil:
    cdef struct_stat old
    cdef bint replaces = lstat(transfer.path, &old) == 0
    if replaces and not S_ISREG(old.st_mode):
        return False
    cdef int file = open(transfer.partial, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0o666)
    if file < 0:
        return False
    if replaces:
        fchmod(file, old.st_mode)
    cdef ssize_t count = writev(file, transfer.pieces, 2)
    cdef bint whole = count == <ssize_t> (transfer.pieces[0].iov_len + transfer.pieces[1].iov_len)
    if close(file) == 0 and whole and rename(transfer.partial, transfer.path) == 0:
        return True
    unlink(transfer.partial)
    return False


def read_all(files):
    """The first `size` bytes of each (path, size), or None where that failed."""
    cdef list paths = [os.fsencode(path) for path, _ in files]
    cdef list contents = [PyBytes_FromStringAndSize(NULL, size) for _, size in files]
    cdef size_t at, count = len(paths)
    cdef Transfer *transfers = new_transfers(count)
    try:
        for at in range(count):
            transfers[at].path = paths[at]
            transfers[at].pieces[0] = iovec(PyBytes_AS_STRING(contents[at]), len(contents[at]))
        with nogil:
            for at in range(count):
                transfers[at].done = read_one(&transfers[at])
        return [contents[at] if transfers[at].done else None for at in range(count)]
    finally:
        free(transfers)


def write_all(files):
    """Writes each (path, partial path, header, values) whole or not at all, and returns which were written."""
    cdef list paths = [(os.fsencode(path), os.fsencode(partial)) for path, partial, _, _ in files]
    cdef const unsigned char[::1] values
    cdef size_t at, count = len(paths)
    cdef Transfer *transfers = new_transfers(count)
    try:
        for at in range(count):
            header, values = files[at][2:]
            transfers[at].path, transfers[at].partial = paths[at]
            transfers[at].pieces[0] = iovec(<char *> <bytes?> header, len(header))
            transfers[at].pieces[1] = iovec(<void *> &values[0], values.shape[0])
        with nogil:
            for at in range(count):
                transfers[at].done = write_one(&transfers[at])
        return [transfers[at].done for at in range(count)]
    finally:
        free(transfers)
