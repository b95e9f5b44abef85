"""The figures that traces and activation statistics give for an array, in one pass over it."""
from cpython.buffer cimport PyBUF_C_CONTIGUOUS, PyBuffer_Release, PyObject_GetBuffer
from libc.math cimport fabsf, sqrt
from libc.stdint cimport int64_t, uint32_t, uint64_t


cdef enum:
    SUMS = 16       # Value i joins sum i % SUMS, which lets the compiler use vectors.


def summarize(values):
    """The L2 norm, the largest magnitude that is no NaN, and a fingerprint of contiguous float32.

    Stored traces and statistics depend on the fingerprint's formula, which is ember 0.1's.
    """
    cdef Py_buffer view
    PyObject_GetBuffer(values, &view, PyBUF_C_CONTIGUOUS)
    cdef const float *x = <const float *>view.buf
    cdef int64_t n = view.len // 4, whole = n - n % SUMS, i, lane
    cdef double squares[SUMS]
    cdef float largest[SUMS]
    cdef uint64_t state = 0x9E3779B97F4A7C15ULL
    for lane in range(SUMS):
        squares[lane] = <double>x[whole + lane] * x[whole + lane] if whole + lane < n else 0
        largest[lane] = max(<float>0, fabsf(x[whole + lane])) if whole + lane < n else 0
    for i from 0 <= i < whole by SUMS:
        for lane in range(SUMS):
            squares[lane] += <double>x[i + lane] * x[i + lane]
        for lane in range(SUMS):
            largest[lane] = max(largest[lane], fabsf(x[i + lane]))
    for lane in range(1, SUMS):
        squares[0] += squares[lane]
        largest[0] = max(largest[0], largest[lane])
    for i from 0 <= i < n by 64:
        # The index is rotated left by 17 bits, but no array is long enough to wrap around.
        state = (state * 6364136223846793005ULL + (<const uint32_t *>x)[i]) ^ (<uint64_t>i << 17)
    PyBuffer_Release(&view)
    return sqrt(squares[0]), largest[0], state
