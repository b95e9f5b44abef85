"""Kernels that take one row at a time: norms, RoPE, streams and element-wise arithmetic.

In norms, RoPE's turns and element-wise arithmetic, out may be the same buffer as x.
"""
from libc.math cimport fmaf, rint, sqrtf
from libc.stdint cimport int32_t, int64_t, uintptr_t
from libc.string cimport memcpy, memset

from ember._simd cimport (
    GROUP, LANES, PARTS, center, dot, group_sum, vadd, vf, vfma, vload_n, vmul, vsoftcap, vsplat,
    vstore_n,
)
from ember._step cimport Pass, Step, out_row, pieces, rows_of, x_row, y_row


cdef extern from "simd/vector.h" nogil:
    vf vsilu(vf x)
    vf vgelu(vf x)
    vf vexact_gelu(vf x)
    vf vcapped_silu(vf x, vf cap)


cdef inline void normalize(const Step *step, const float *x, float *out) noexcept nogil:
    # out = x / sqrt(mean(x^2) + constant) * weight + bias, over head_dim values.
    cdef int64_t i, n = step.head_dim
    cdef vf v, factor = vsplat(<float>1 / sqrtf(dot(x, x, n) / <float>n + step.constant))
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
    cdef float *out = out_row(step, p, row)
    center(x_row(step, p, row), out, step.width)
    normalize(step, out, out)


cdef void shorten(const Step *step, const Pass *p, int64_t row, char *scratch) noexcept nogil:
    # Each head_dim values times min(1, constant / (their length + cap)).
    cdef int64_t i, at, n = step.head_dim
    cdef const float *x
    cdef float scale
    cdef vf factor
    for at from 0 <= at < step.width by n:
        x = x_row(step, p, row) + at
        scale = step.constant / (sqrtf(dot(x, x, n)) + step.cap)
        factor = vsplat(1 if scale >= 1 else scale)
        for i from 0 <= i < n by LANES:
            vstore_n(out_row(step, p, row) + at + i, vmul(vload_n(x + i, n - i), factor), n - i)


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
    cdef const float *cosine = y_row(step, p, row, step.offset)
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


cdef void constant(const Step *step, const Pass *p, int64_t row, char *scratch) noexcept nogil:
    memcpy(out_row(step, p, row), <const float *>step.weight, step.width * sizeof(float))


cdef void outer(const Step *step, const Pass *p, int64_t row, char *scratch) noexcept nogil:
    # out[s] = x * y[s]. Here and in the next two, there are `offset` streams of head_dim values.
    cdef int64_t s, i, n = step.head_dim
    cdef const float *x = x_row(step, p, row)
    cdef float *out = out_row(step, p, row)
    cdef vf weight
    for s in range(step.offset):
        weight = vsplat(y_row(step, p, row, step.offset)[s])
        for i from 0 <= i < n by LANES:
            vstore_n(out + s * n + i, vmul(vload_n(x + i, n - i), weight), n - i)


cdef void weighted_sum(const Step *step, const Pass *p, int64_t row, char *scratch) noexcept nogil:
    # out = the sum of x[s] * y[s]: an fma chain over the streams in order.
    cdef int64_t s, i, n = step.head_dim
    cdef const float *x = x_row(step, p, row)
    cdef const float *weights = y_row(step, p, row, step.offset)
    cdef float *out = out_row(step, p, row)
    cdef vf v
    for i from 0 <= i < n by LANES:
        v = vsplat(0)
        for s in range(step.offset):
            v = vfma(vload_n(x + s * n + i, n - i), vsplat(weights[s]), v)
        vstore_n(out + i, v, n - i)


cdef void stream_dots(const Step *step, const Pass *p, int64_t row, char *scratch) noexcept nogil:
    # out[s] = x[s] . y
    cdef int64_t s, n = step.head_dim
    cdef const float *y = y_row(step, p, row, n)
    for s in range(step.offset):
        out_row(step, p, row)[s] = dot(x_row(step, p, row) + s * n, y, n)


cdef enum:
    TILE_COLUMNS = 16               # a cache line of out
    VECTORS = 4                     # So many meet so many rows at once, with the sums in registers.
    ROWS = 1 + 3 * (LANES // GROUP)


cdef inline void add_products(
    const float **x, const float **w, int64_t at, int64_t n, int part, vf *sums
) noexcept nogil:
    cdef vf v
    cdef int r, k, own
    for r in range(ROWS):
        v = vload_n(x[r] + at, n)
        for k in range(VECTORS):
            own = (r * VECTORS + k) * PARTS + part
            sums[own] = vfma(v, vload_n(w[k] + at, n), sums[own])


cdef inline void dots(const float **x, const float **w, int64_t n, float *out) noexcept nogil:
    # out[r][k] = x[r] . w[k], each summed in the order of `dot`.
    cdef vf sums[ROWS * VECTORS * PARTS]
    cdef int64_t i, at, whole = n // GROUP * GROUP
    cdef int part, own
    for own in range(ROWS * VECTORS * PARTS):
        sums[own] = vsplat(0)
    for i from 0 <= i < whole by GROUP:
        for part in range(PARTS):
            add_products(x, w, i + part * LANES, LANES, part, sums)
    for part in range(PARTS if whole < n else 0):
        at = min(whole + part * LANES, n)
        add_products(x, w, at, n - at, part, sums)
    for own in range(ROWS * VECTORS):
        out[own] = group_sum(sums + own * PARTS)


cdef int64_t count_along(const Step *step, const Pass *p) noexcept nogil:
    return p.n_keys * pieces(step.width, TILE_COLUMNS)


cdef void along(const Step *step, const Pass *p, int64_t tile, char *scratch) noexcept nogil:
    # out[j] = x . weight[bias[position] + j], or 0 from bias[position + 1] on. `bias` is int32.
    # A tile is some columns of all the rows of one position, so its vectors stay in the cache.
    cdef const int32_t *starts = <const int32_t *>step.bias
    cdef int64_t position = tile % p.n_keys, first = tile // p.n_keys * TILE_COLUMNS
    cdef int64_t end = min(first + TILE_COLUMNS, step.width), row = 0, n_rows, r, j, k
    cdef int64_t count = min(starts[position + 1] - starts[position], end)
    cdef const float *own = <const float *>step.weight + starts[position] * step.x_width
    cdef const float *vectors[VECTORS]
    cdef const float *rows[ROWS]
    cdef float *outs[ROWS]
    cdef float sums[ROWS * VECTORS]
    for r in range(ROWS):  # A last group that is not full also reads rows whose sums it drops.
        rows[r], outs[r] = x_row(step, p, 0), NULL
    while row < rows_of(step, p):
        n_rows = 0
        while row < rows_of(step, p) and n_rows < ROWS:
            if p.positions[row] == position:
                rows[n_rows], outs[n_rows] = x_row(step, p, row), out_row(step, p, row)
                memset(outs[n_rows] + first, 0, (end - first) * sizeof(float))
                n_rows += 1
            row += 1
        for j from first <= j < (count if n_rows else 0) by VECTORS:
            for k in range(VECTORS):
                vectors[k] = own + min(j + k, count - 1) * step.x_width
            dots(rows, vectors, step.x_width, sums)
            for r in range(n_rows):
                memcpy(outs[r] + j, sums + r * VECTORS, min(VECTORS, count - j) * sizeof(float))


cdef enum Formula:
    ADD, MULTIPLY, SCALE, SILU, GELU, EXACT_GELU, SOFTCAP, CAPPED_SILU


cdef inline void each_value(
    Formula formula, const Step *step, const Pass *p, int64_t row
) noexcept nogil:
    cdef int64_t i, n = step.width
    cdef const float *x = x_row(step, p, row)
    cdef const float *y = x
    cdef float *out = out_row(step, p, row)
    cdef vf v, constant = vsplat(step.constant)
    if formula == ADD or formula == MULTIPLY:
        y = y_row(step, p, row, n)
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
        elif formula == CAPPED_SILU:
            v = vcapped_silu(v, constant)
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


cdef void capped_silu(const Step *step, const Pass *p, int64_t row, char *scratch) noexcept nogil:
    each_value(CAPPED_SILU, step, p, row)


KERNELS = {
    "rms_norm": (<uintptr_t>rms_norm, 0),
    "layer_norm": (<uintptr_t>layer_norm, 0),
    "shorten": (<uintptr_t>shorten, 0),
    "angles": (<uintptr_t>angles, 0),
    "rope_adjacent": (<uintptr_t>rope_adjacent, 0),
    "rope_halves": (<uintptr_t>rope_halves, 0),
    "columns": (<uintptr_t>columns, 0),
    "constant": (<uintptr_t>constant, 0),
    "outer": (<uintptr_t>outer, 0),
    "weighted_sum": (<uintptr_t>weighted_sum, 0),
    "stream_dots": (<uintptr_t>stream_dots, 0),
    "along": (<uintptr_t>along, <uintptr_t>count_along),
    "add": (<uintptr_t>add, 0),
    "multiply": (<uintptr_t>multiply, 0),
    "scale": (<uintptr_t>scale, 0),
    "silu": (<uintptr_t>silu, 0),
    "gelu": (<uintptr_t>gelu, 0),
    "exact_gelu": (<uintptr_t>exact_gelu, 0),
    "softcap": (<uintptr_t>softcap, 0),
    "capped_silu": (<uintptr_t>capped_silu, 0),
}
