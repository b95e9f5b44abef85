# For kernels that Python calls with arrays, outside any plan.
from cpython.buffer cimport PyBUF_C_CONTIGUOUS, PyBuffer_Release, PyObject_GetBuffer
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from libc.stdint cimport int64_t, uint64_t, uintptr_t

from ember._step cimport Share


cdef extern from "simd/float_mode.h" nogil:
    const uint64_t IEEE_MODE
    uint64_t swap_float_mode(uint64_t mode)


ctypedef struct Memory:
    char *start
    int64_t n_bytes


cdef inline Memory memory_of(array) except *:
    # Of a contiguous array, which the caller keeps alive.
    cdef Py_buffer view
    PyObject_GetBuffer(array, &view, PyBUF_C_CONTIGUOUS)
    cdef Memory memory = Memory(<char *>view.buf, view.len)
    PyBuffer_Release(&view)
    return memory


cdef inline void *start_of(array) except? NULL:
    return NULL if array is None else memory_of(array).start


cdef inline int share_out(
    Share work, void *job, int64_t n_tiles, int64_t scratch_bytes, team
) except -1:
    # Does every tile, on the threads of a Team of _kernels.pyx, or without one on this thread.
    if team is not None and n_tiles > 1:
        team.share(<uintptr_t>work, <uintptr_t>job, n_tiles, (scratch_bytes + 63) // 64 * 64)
        return 0
    cdef char *scratch = <char *>PyMem_Malloc(scratch_bytes)
    cdef uint64_t mode
    cdef int64_t tile
    if scratch == NULL:
        raise MemoryError
    with nogil:
        mode = swap_float_mode(IEEE_MODE)
        for tile in range(n_tiles):
            work(job, tile, scratch)
        swap_float_mode(mode)
    PyMem_Free(scratch)
    return 0
