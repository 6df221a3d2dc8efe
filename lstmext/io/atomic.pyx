# cython: language_level=3, boundscheck=False, auto_pickle=False
"""The one atomic write: fill a hidden partial file, then rename it.

A writer locks its partial file, and the lock dies with its process, so a file that can be locked is a leftover. Only
the holder of a file's lock may rename or remove it. A target's partial files are numbered from zero, and a writer takes
the first that is free, so leftovers are found without listing a folder that may be huge.

This is Cython so that many small files share one release of the GIL. With the same calls made from Python, the two
jobs of benchmarks/many_files.py took 1.21 and 1.11 times as long.
"""

from libc.errno cimport EACCES, EAGAIN, EEXIST, EINVAL, ENAMETOOLONG, ENOENT, errno
from libc.stdio cimport rename, snprintf
from libc.stdlib cimport calloc, free
from libc.time cimport time
from posix.fcntl cimport O_CLOEXEC, O_CREAT, O_EXCL, O_NONBLOCK, O_RDONLY, O_RDWR, open
from posix.stat cimport S_ISREG, fchmod, fstat, lstat, struct_stat
from posix.uio cimport iovec, writev
from posix.unistd cimport W_OK, access, close, dup, fchown, fsync, unlink

import os
import re
import zlib


cdef extern from "<limits.h>":
    enum: PATH_MAX

cdef extern from "<fcntl.h>":
    enum: O_NOFOLLOW

cdef extern from "<sys/file.h>" nogil:
    enum: LOCK_EX, LOCK_NB, LOCK_SH
    int flock(int file, int operation)


cdef enum:
    NUMBERS_SEARCHED = 8  # more writers of one target than this, all killed, leave files that only a sweep finds
    SECONDS_TO_EXPIRE = 24 * 60 * 60  # where there are no locks, age is the only sign of a leftover
    NOT_A_FILE = -1

_PARTIAL_NAME = re.compile(r"\..*\.[0-9a-f]{8}\.[0-9a-f]+\.partial", re.DOTALL)


cdef struct Draft:
    const char *target
    const char *stem
    char path[PATH_MAX]
    int file


cdef struct Write:
    const char *target
    const char *stem
    iovec pieces[2]
    bint done


cdef bytes stem_of(str target):
    """Hidden, never too long, and different for names that begin alike."""
    folder, separator, name = target.rpartition(os.sep)
    return os.fsencode(f"{folder}{separator}.{name[:40]}.{zlib.crc32(os.fsencode(name)):08x}")


cdef bint name_draft(Draft *draft, int number) noexcept nogil:
    return snprintf(draft.path, PATH_MAX, "%s.%d.partial", draft.stem, number) < PATH_MAX


cdef bint is_at(int file, const char *path) noexcept nogil:
    cdef struct_stat opened, named
    if fstat(file, &opened) != 0 or lstat(path, &named) != 0:
        return False
    return opened.st_ino == named.st_ino and opened.st_dev == named.st_dev


cdef bint is_left_over(int file) noexcept nogil:
    cdef struct_stat status
    if flock(file, LOCK_EX | LOCK_NB) == 0:
        return True
    return errno != EAGAIN and fstat(file, &status) == 0 and time(NULL) - status.st_mtime > SECONDS_TO_EXPIRE


cdef bint remove_if_left_over(const char *path) noexcept nogil:
    cdef int flags = O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK
    cdef int file = open(path, O_RDWR | flags)  # NFS locks only what is open for writing
    if file < 0 and errno != ENOENT:
        file = open(path, O_RDONLY | flags)
    if file < 0:
        return False
    cdef bint removed = is_left_over(file) and is_at(file, path) and unlink(path) == 0
    close(file)
    return removed


cdef void take_over(int file, const struct_stat *old) noexcept nogil:
    """Only the superuser may give a file away, but others may still keep its group."""
    if fchown(file, old.st_uid, old.st_gid) != 0 and fchown(file, -1, old.st_gid) != 0:
        fchmod(file, old.st_mode & 0o707 | (old.st_mode & 0o7) << 3)  # our own group gets what anyone had
    else:
        fchmod(file, old.st_mode)


cdef int begin(Draft *draft) noexcept nogil:
    """Creates and locks a partial file with the target's owner and mode. Returns zero, an errno or NOT_A_FILE."""
    cdef struct_stat old
    cdef bint replaces = lstat(draft.target, &old) == 0
    if replaces and not S_ISREG(old.st_mode):
        return NOT_A_FILE
    # A rename would replace even a read-only file, and so would the superuser's write.
    if replaces and (not old.st_mode & 0o222 or access(draft.target, W_OK) != 0):
        return EACCES
    cdef int file, number = 0
    while name_draft(draft, number):
        file = open(draft.path, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0o600 if replaces else 0o666)
        if file < 0:
            if errno != EEXIST:
                return errno
            number += not remove_if_left_over(draft.path)
        elif (flock(file, LOCK_EX | LOCK_NB) == 0 or errno != EAGAIN) and is_at(file, draft.path):
            if replaces:
                take_over(file, &old)
            draft.file = file
            return 0
        else:  # before we could lock it, another writer took it for a leftover
            close(file)
            number += 1
    return ENAMETOOLONG


cdef int commit(Draft *draft) noexcept nogil:
    """Returns zero or an errno."""
    # After a power cut, a rename may have reached the disk before the contents, and then both versions are lost.
    cdef struct_stat old
    if lstat(draft.target, &old) == 0 and fsync(draft.file) != 0 and errno != EINVAL:
        return errno
    # NFS reports a failed write at a close, which a copy can have while the original keeps the lock.
    cdef int copy = dup(draft.file)
    if copy < 0 or close(copy) != 0:
        return errno
    if not is_at(draft.file, draft.path):  # it was removed, and the name may now be another writer's
        return ENOENT
    if rename(draft.path, draft.target) != 0:
        return errno
    close(draft.file)
    draft.file = -1
    return 0


cdef void discard(Draft *draft) noexcept nogil:
    if draft.file < 0:
        return
    if is_at(draft.file, draft.path):
        unlink(draft.path)
    close(draft.file)
    draft.file = -1


cdef class Partial:
    """A locked file beside `target`. Unless it is committed, it is removed at the end of its `with` block."""

    cdef Draft draft
    cdef bytes target, stem

    def __cinit__(self):
        self.draft.file = -1

    def __init__(self, str target):
        self.target, self.stem = os.fsencode(target), stem_of(target)
        self.draft.target, self.draft.stem = self.target, self.stem
        cdef Draft earlier = self.draft
        cdef int number, error
        with nogil:
            for number in range(NUMBERS_SEARCHED):
                if name_draft(&earlier, number):
                    remove_if_left_over(earlier.path)
            error = begin(&self.draft)
        self.check(EEXIST if error == NOT_A_FILE else error)

    cdef check(self, int error):
        if error:
            raise OSError(error, os.strerror(error), os.fsdecode(self.target))

    @property
    def path(self):
        return os.fsdecode(<bytes> self.draft.path)

    def fileno(self):
        return self.draft.file

    def admit_readers(self):
        """On SMB, a writer's lock keeps them out."""
        flock(self.draft.file, LOCK_SH | LOCK_NB)

    def commit(self):
        cdef int error
        with nogil:
            error = commit(&self.draft)
        self.check(error)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        with nogil:
            discard(&self.draft)

    def __dealloc__(self):
        discard(&self.draft)  # Ctrl-C can come before the block is entered


def sweep(folder):
    """Removes what killed writers left in a folder, whatever their targets."""
    for name in os.listdir(folder):
        if name.startswith(".") and _PARTIAL_NAME.fullmatch(name):
            remove_if_left_over(os.fsencode(os.path.join(folder, name)))


cdef bint write_one(const Write *write) noexcept nogil:
    cdef Draft draft
    draft.target, draft.stem = write.target, write.stem
    if begin(&draft) != 0:
        return False
    cdef ssize_t size = write.pieces[0].iov_len + write.pieces[1].iov_len
    cdef bint done = writev(draft.file, write.pieces, 2) == size and commit(&draft) == 0
    discard(&draft)
    return done


def write_all(files):
    """Writes each (target, header, values) with one release of the GIL for all, and returns which were written."""
    cdef list paths = [(os.fsencode(target), stem_of(target)) for target, _, _ in files]
    cdef const unsigned char[::1] values
    cdef size_t at, count = len(paths)
    cdef Write *writes = <Write *> calloc(count + 1, sizeof(Write))
    if not writes:
        raise MemoryError
    try:
        for at in range(count):
            header, values = files[at][1:]
            writes[at].target, writes[at].stem = paths[at]
            writes[at].pieces[0] = iovec(<char *> <bytes?> header, len(header))
            writes[at].pieces[1] = iovec(<void *> &values[0], values.shape[0])
        with nogil:
            for at in range(count):
                writes[at].done = write_one(&writes[at])
        return [writes[at].done for at in range(count)]
    finally:
        free(writes)
