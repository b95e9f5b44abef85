"""Kernels that take one row at a time: norms, RoPE and element-wise arithmetic.

In all but `columns` and `angles`, out may be the same buffer as x.
"""
from libc.math cimport fmaf, rint, sqrtf
from libc.stdint cimport int64_t, uintptr_t
from libc.string cimport memcpy

from ember._simd cimport (
    GROUP, LANES, PARTS, group_sum, vadd, vf, vfma, vload_n, vmul, vsoftcap, vsplat,
    vstore_n, vsub,
)
from ember._step cimport Pass, Step, out_row, x_row


cdef extern from "simd/vector.h" nogil:
    vf vsilu(vf x)
    vf vgelu(vf x)
    vf vexact_gelu(vf x)


cdef inline float average(const float *x, int64_t n, bint squares) noexcept nogil:
    # Value i joins partial sum i % GROUP, in order; group_sum then adds the partial sums.
    cdef vf sums[PARTS]
    cdef vf v
    cdef int64_t i, at
    cdef int part
    for part in range(PARTS):
        sums[part] = vsplat(0)
    for i from 0 <= i < n by GROUP:
        for part in range(PARTS):
            at = min(i + part * LANES, n)
            v = vload_n(x + at, n - at)
            sums[part] = vfma(v, v, sums[part]) if squares else vadd(v, sums[part])
    return group_sum(sums) / <float>n


cdef inline void normalize(const Step *step, const float *x, float *out) noexcept nogil:
    # out = x / sqrt(mean(x^2) + constant) * weight + bias, over head_dim values.
    cdef int64_t i, n = step.head_dim
    cdef vf v, factor = vsplat(<float>1 / sqrtf(average(x, n, True) + step.constant))
    for i from 0 <= i < n by LANES:
        v = vmul(vload_n(x + i, n - i), factor)
        if step.weight:
            v = vmul(v, vload_n(<const float *>step.weight + i, n - i))
        if step.bias:
            v = vadd(v, vload_n(<const float *>step.bias + i, n - i))
        vstore_n(out + i, v, n - i)


cdef void rms_norm(const Step *step, const Pass *p, int64_t row, char *scratch) noexcept nogil:
    cdef int64_t head, at
    for head in range(step.width // step.head_dim):
        at = head * step.head_dim
        normalize(step, x_row(step, p, row) + at, out_row(step, p, row) + at)


cdef void layer_norm(const Step *step, const Pass *p, int64_t row, char *scratch) noexcept nogil:
    cdef const float *x = x_row(step, p, row)
    cdef float *out = out_row(step, p, row)
    cdef int64_t i, n = step.width
    cdef vf mean = vsplat(average(x, n, False))
    for i from 0 <= i < n by LANES:
        vstore_n(out + i, vsub(vload_n(x + i, n - i), mean), n - i)
    normalize(step, out, out)


cdef void angles(const Step *step, const Pass *p, int64_t row, char *scratch) noexcept nogil:
    # out = the cosines, then the sines, of position * weight[i] quarter turns (float64).
    # Taylor series in float64 stand in for the C library, whose last bit varies by platform.
    # With a `bias` of `offset` floats, both are multiplied by bias[position / window], or the last.
    cdef int64_t i, n = step.width // 2, quadrant
    cdef float *out = out_row(step, p, row)
    cdef double quarters, whole, x, sine, cosine, length = 1
    cdef int k
    if step.bias:
        length = (<const float *>step.bias)[min(p.positions[row] // step.window, step.offset - 1)]
    for i in range(n):
        quarters = p.positions[row] * (<const double *>step.weight)[i]
        whole = rint(quarters)
        x = (quarters - whole) * 1.5707963267948966
        sine = cosine = 1
        for k in range(14, 0, -2):
            sine = 1 - sine * (x * x) * (1.0 / (k * (k + 1)))
            cosine = 1 - cosine * (x * x) * (1.0 / (k * (k - 1)))
        sine *= x
        quadrant = <int64_t>whole
        if quadrant & 1:
            cosine, sine = -sine, cosine
        if quadrant & 2:
            cosine, sine = -cosine, -sine
        out[i] = <float>(cosine * length)
        out[n + i] = <float>(sine * length)


cdef inline void rotate(
    const Step *step, const Pass *p, int64_t row, int64_t spacing, int64_t partner
) noexcept nogil:
    # In each head, turns the pair at (i * spacing, i * spacing + partner) by angle i of y.
    # Only a head's first `offset` values are turned.
    cdef int64_t head, i, at, n = step.offset // 2
    cdef const float *x = x_row(step, p, row)
    cdef const float *cosine = <float *>p.buffers[step.y] + row * step.offset
    cdef const float *sine = cosine + n
    cdef float *out = out_row(step, p, row)
    cdef float a, b
    if step.offset < step.head_dim and out != x:
        memcpy(out, x, step.width * sizeof(float))
    for head in range(step.width // step.head_dim):
        for i in range(n):
            at = head * step.head_dim + i * spacing
            a = x[at]
            b = x[at + partner]
            out[at] = fmaf(a, cosine[i], -(b * sine[i]))
            out[at + partner] = fmaf(a, sine[i], b * cosine[i])


cdef void rope_adjacent(const Step *step, const Pass *p, int64_t row, char *scratch) noexcept nogil:
    rotate(step, p, row, 2, 1)


cdef void rope_halves(const Step *step, const Pass *p, int64_t row, char *scratch) noexcept nogil:
    rotate(step, p, row, 1, step.offset // 2)


cdef void columns(const Step *step, const Pass *p, int64_t row, char *scratch) noexcept nogil:
    memcpy(out_row(step, p, row), x_row(step, p, row) + step.offset, step.width * sizeof(float))


cdef enum Formula:
    ADD, MULTIPLY, SCALE, SILU, GELU, EXACT_GELU, SOFTCAP


cdef inline void each_value(
    Formula formula, const Step *step, const Pass *p, int64_t row
) noexcept nogil:
    cdef int64_t i, n = step.width
    cdef const float *x = x_row(step, p, row)
    cdef const float *y = x
    cdef float *out = out_row(step, p, row)
    cdef vf v, constant = vsplat(step.constant)
    if formula == ADD or formula == MULTIPLY:
        y = <float *>p.buffers[step.y] + row * n
    for i from 0 <= i < n by LANES:
        v = vload_n(x + i, n - i)
        if formula == ADD:
            v = vadd(v, vload_n(y + i, n - i))
        elif formula == MULTIPLY:
            v = vmul(v, vload_n(y + i, n - i))
        elif formula == SCALE:
            v = vmul(v, constant)
        elif formula == SILU:
            v = vsilu(v)
        elif formula == GELU:
            v = vgelu(v)
        elif formula == EXACT_GELU:
            v = vexact_gelu(v)
        else:
            v = vsoftcap(v, constant)
        vstore_n(out + i, v, n - i)


cdef void add(const Step *step, const Pass *p, int64_t row, char *scratch) noexcept nogil:
    each_value(ADD, step, p, row)


cdef void multiply(const Step *step, const Pass *p, int64_t row, char *scratch) noexcept nogil:
    each_value(MULTIPLY, step, p, row)


cdef void scale(const Step *step, const Pass *p, int64_t row, char *scratch) noexcept nogil:
    each_value(SCALE, step, p, row)


cdef void silu(const Step *step, const Pass *p, int64_t row, char *scratch) noexcept nogil:
    each_value(SILU, step, p, row)


cdef void gelu(const Step *step, const Pass *p, int64_t row, char *scratch) noexcept nogil:
    each_value(GELU, step, p, row)


cdef void exact_gelu(const Step *step, const Pass *p, int64_t row, char *scratch) noexcept nogil:
    each_value(EXACT_GELU, step, p, row)


cdef void softcap(const Step *step, const Pass *p, int64_t row, char *scratch) noexcept nogil:
    each_value(SOFTCAP, step, p, row)


KERNELS = {
    "rms_norm": (<uintptr_t>rms_norm, 0),
    "layer_norm": (<uintptr_t>layer_norm, 0),
    "angles": (<uintptr_t>angles, 0),
    "rope_adjacent": (<uintptr_t>rope_adjacent, 0),
    "rope_halves": (<uintptr_t>rope_halves, 0),
    "columns": (<uintptr_t>columns, 0),
    "add": (<uintptr_t>add, 0),
    "multiply": (<uintptr_t>multiply, 0),
    "scale": (<uintptr_t>scale, 0),
    "silu": (<uintptr_t>silu, 0),
    "gelu": (<uintptr_t>gelu, 0),
    "exact_gelu": (<uintptr_t>exact_gelu, 0),
    "softcap": (<uintptr_t>softcap, 0),
}
