# What the kernels that read whole rows of logits share.
from libc.math cimport INFINITY, isnan
from libc.stdint cimport int64_t

from ember._simd cimport (
    LANES, imax, isplat, largest_lane, largest_magnitude, magnitude_bits, vf, vi, vload, vmax,
    vsplat,
)


ctypedef fused real:
    float
    double


cdef inline real pairwise_sum(const real *x, int64_t n) noexcept nogil:
    # Up to 128 values go to eight partial sums, and the last n % 8 are added to their total. More
    # are halved at a multiple of 8. It is the order of NumPy's sum, with which results were stored.
    cdef real part[8]
    cdef real total = 0
    cdef int64_t i, lane, half = n // 16 * 8, whole = n // 8 * 8
    if n > 128:
        return pairwise_sum(x, half) + pairwise_sum(x + half, n - half)
    if whole:
        for lane in range(8):
            part[lane] = x[lane]
        for i from 8 <= i < whole by 8:
            for lane in range(8):
                part[lane] += x[i + lane]
        total = (part[0] + part[1]) + (part[2] + part[3])
        total += (part[4] + part[5]) + (part[6] + part[7])
    for i in range(whole, n):
        total += x[i]
    return total


cdef inline float largest(const float *x, int64_t n) noexcept nogil:
    # NaN if any value is.
    cdef vf tops = vsplat(-INFINITY)
    cdef vi bits = isplat(0)
    cdef int64_t i, whole = n // LANES * LANES
    for i from 0 <= i < whole by LANES:
        tops, bits = vmax(vload(x + i), tops), imax(bits, magnitude_bits(vload(x + i)))
    cdef float top = largest_magnitude(bits)
    if not isnan(top):
        top = largest_lane(tops)
    for i in range(whole, n):
        if x[i] > top or isnan(x[i]):
            top = x[i]
    return top
