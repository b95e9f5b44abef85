"""Survives a read of a mapped file that was cut short, which would end the process with SIGBUS."""
from cpython.buffer cimport PyBUF_SIMPLE, PyBuffer_Release, PyObject_GetBuffer


cdef extern from "_faults.h":
    ctypedef struct Range:
        size_t size
        int faulted

    Range *add_range(void *start, size_t size)
    void take_the_signal()


cdef class Watch:
    """While it lives, a fault in this mapping turns the mapping into zeros. It must go first."""

    cdef Range *range

    def __cinit__(self, mapping):
        cdef Py_buffer view
        PyObject_GetBuffer(mapping, &view, PyBUF_SIMPLE)
        self.range = add_range(view.buf, view.len)
        PyBuffer_Release(&view)
        if self.range is NULL:
            raise MemoryError
        take_the_signal()

    def __dealloc__(self):
        if self.range is not NULL:
            self.range.size = 0

    def has_faulted(self):
        """It also takes the signal back from any handler that was installed since."""
        take_the_signal()
        return self.range.faulted != 0
