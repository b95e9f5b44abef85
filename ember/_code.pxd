# What a Step says of its matrix beside the bytes, for the types of simd/coded.h.
from libc.stdint cimport uint16_t

from ember._step cimport Step


cdef extern from "simd/weight_types.h" nogil:
    ctypedef struct Code:
        const uint16_t *grid
        float factor


cdef inline Code code_of(const Step *step) noexcept nogil:
    return Code(<const uint16_t *>step.grid, (<const float *>step.factor)[0] if step.factor else 1)
