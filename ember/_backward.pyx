"""Kernels of the backward pass, but for its matmul. docs/arithmetic.md has the order of each sum.

Those of attention read other rows of their sequence, which must lie whole in the pass.
"""
from libc.math cimport sqrtf
from libc.stdint cimport int64_t, uintptr_t
from libc.string cimport memcpy, memset

from ember._simd cimport (
    GROUP, LANES, center, dot, sum_of, vf, vfma, vload_n, vmul, vsplat, vstore, vstore_n,
)
from ember._step cimport Pass, Step, out_row, pieces, rows_of, wanted_tiles, x_row, y_row


cdef extern from "simd/slopes.h" nogil:
    vf silu_slope(vf x)
    vf silu_ratio(vf x)
    vf gelu_slope(vf x)
    vf gelu_ratio(vf x)
    vf exact_gelu_slope(vf x)
    vf exact_gelu_ratio(vf x)
    vf softcap_slope(vf x, vf cap)
    vf softcap_ratio(vf x, vf cap)
    vf capped_silu_slope(vf x, vf cap)
    vf capped_silu_ratio(vf x, vf cap)


cdef extern from "simd/attention_tiles.h" nogil:
    enum:
        SUMMED_ROWS
        LONGEST_DOT

    ctypedef struct Terms:
        const int64_t *row_at
        const float *weights
        int64_t by_row, by_position, by_head, by_output
        const float *vectors
        int64_t vector_stride, heads, size
        float *out
        int64_t out_stride

    void add_ranges_of_terms(
        const Terms *t, int64_t rows, const int64_t *firsts, const int64_t *ends
    )
    vf dots_with_columns(const float *columns, const float *y, int64_t size)


cdef inline void norm_gradient(
    bint centered, bint frozen, const Step *step, const Pass *p, int64_t row, float *scratch
) noexcept nogil:
    # x is the norm's input and y its output's gradient. With u = y * weight and s the scale,
    # out = (u - x * (u . x) * s^2 / n) * s. A frozen scale drops the second term.
    cdef int64_t i, at, n = step.head_dim
    cdef const float *x
    cdef const float *y
    cdef float *out
    cdef float scale, along
    cdef vf u
    for at from 0 <= at < step.width by n:
        x, out = x_row(step, p, row) + at, out_row(step, p, row) + at
        y = y_row(step, p, row, step.width) + at
        if centered:
            center(x, scratch, n)
            x = scratch
        scale = <float>1 / sqrtf(dot(x, x, n) / <float>n + step.constant)
        for i from 0 <= i < n by LANES:
            u = vload_n(y + i, n - i)
            if step.weight:
                u = vmul(u, vload_n(<const float *>step.weight + i, n - i))
            vstore_n(out + i, u, n - i)
        along = 0 if frozen else dot(out, x, n) / <float>n * scale * scale
        for i from 0 <= i < n by LANES:
            u = vload_n(out + i, n - i)
            if not frozen:
                u = vfma(vload_n(x + i, n - i), vsplat(-along), u)
            vstore_n(out + i, vmul(u, vsplat(scale)), n - i)
        if centered:
            center(out, out, n)


cdef void rms_norm_gradient(
    const Step *step, const Pass *p, int64_t row, char *scratch
) noexcept nogil:
    norm_gradient(False, step.offset, step, p, row, <float *>scratch)


cdef void layer_norm_gradient(
    const Step *step, const Pass *p, int64_t row, char *scratch
) noexcept nogil:
    norm_gradient(True, step.offset, step, p, row, <float *>scratch)


cdef void shorten_gradient(
    const Step *step, const Pass *p, int64_t row, char *scratch
) noexcept nogil:
    # x is the input of `shorten` and y its output's gradient. For a head of length l that it
    # multiplied by s < 1, out = (y - x * (y . x) / l / (l + cap)) * s. `offset` freezes s.
    cdef int64_t i, at, n = step.head_dim
    cdef const float *x
    cdef const float *y
    cdef float length, scale, along
    cdef vf u
    for at from 0 <= at < step.width by n:
        x, y = x_row(step, p, row) + at, y_row(step, p, row, step.width) + at
        length = sqrtf(dot(x, x, n))
        scale, along = step.constant / (length + step.cap), 0
        if scale >= 1:
            scale = 1
        elif not step.offset:
            along = dot(y, x, n) / length / (length + step.cap)
        for i from 0 <= i < n by LANES:
            u = vfma(vload_n(x + i, n - i), vsplat(-along), vload_n(y + i, n - i))
            vstore_n(out_row(step, p, row) + at + i, vmul(u, vsplat(scale)), n - i)


cdef enum Slope:
    SILU, SILU_RATIO, GELU, GELU_RATIO, EXACT_GELU, EXACT_GELU_RATIO, SOFTCAP, SOFTCAP_RATIO,
    CAPPED_SILU, CAPPED_SILU_RATIO


cdef inline void times_slope(
    Slope slope, const Step *step, const Pass *p, int64_t row
) noexcept nogil:
    # out = y times the slope at x. It may be the same buffer as x.
    cdef int64_t i, n = step.width
    cdef const float *y = y_row(step, p, row, n)
    cdef vf v
    for i from 0 <= i < n by LANES:
        v = vload_n(x_row(step, p, row) + i, n - i)
        if slope == SILU:
            v = silu_slope(v)
        elif slope == SILU_RATIO:
            v = silu_ratio(v)
        elif slope == GELU:
            v = gelu_slope(v)
        elif slope == GELU_RATIO:
            v = gelu_ratio(v)
        elif slope == EXACT_GELU:
            v = exact_gelu_slope(v)
        elif slope == EXACT_GELU_RATIO:
            v = exact_gelu_ratio(v)
        elif slope == SOFTCAP_RATIO:
            v = softcap_ratio(v, vsplat(step.constant))
        elif slope == CAPPED_SILU:
            v = capped_silu_slope(v, vsplat(step.constant))
        elif slope == CAPPED_SILU_RATIO:
            v = capped_silu_ratio(v, vsplat(step.constant))
        else:
            v = softcap_slope(v, vsplat(step.constant))
        vstore_n(out_row(step, p, row) + i, vmul(v, vload_n(y + i, n - i)), n - i)


cdef void by_silu(const Step *step, const Pass *p, int64_t row, char *scratch) noexcept nogil:
    times_slope(SILU, step, p, row)


cdef void by_silu_ratio(const Step *step, const Pass *p, int64_t row, char *scratch) noexcept nogil:
    times_slope(SILU_RATIO, step, p, row)


cdef void by_gelu(const Step *step, const Pass *p, int64_t row, char *scratch) noexcept nogil:
    times_slope(GELU, step, p, row)


cdef void by_gelu_ratio(const Step *step, const Pass *p, int64_t row, char *scratch) noexcept nogil:
    times_slope(GELU_RATIO, step, p, row)


cdef void by_exact_gelu(const Step *step, const Pass *p, int64_t row, char *scratch) noexcept nogil:
    times_slope(EXACT_GELU, step, p, row)


cdef void by_exact_gelu_ratio(
    const Step *step, const Pass *p, int64_t row, char *scratch
) noexcept nogil:
    times_slope(EXACT_GELU_RATIO, step, p, row)


cdef void by_softcap(const Step *step, const Pass *p, int64_t row, char *scratch) noexcept nogil:
    times_slope(SOFTCAP, step, p, row)


cdef void by_cap_ratio(const Step *step, const Pass *p, int64_t row, char *scratch) noexcept nogil:
    times_slope(SOFTCAP_RATIO, step, p, row)


cdef void by_capped(const Step *step, const Pass *p, int64_t row, char *scratch) noexcept nogil:
    times_slope(CAPPED_SILU, step, p, row)


cdef void by_capped_ratio(
    const Step *step, const Pass *p, int64_t row, char *scratch
) noexcept nogil:
    times_slope(CAPPED_SILU_RATIO, step, p, row)


cdef void spread(const Step *step, const Pass *p, int64_t row, char *scratch) noexcept nogil:
    # x has only the rows that want logits. The others become zero.
    if row < p.n_logit_rows:
        memcpy(out_row(step, p, row), x_row(step, p, row), step.width * sizeof(float))
    else:
        memset(out_row(step, p, row), 0, step.width * sizeof(float))


cdef inline void copy_kept(
    bint keeps, float *values, int64_t width, const Step *step, const Pass *p, int64_t row
) noexcept nogil:
    # `offset` and `window` are a Slot of plan/ops/kept.py. With `head_dim`, the value has keys.
    cdef int64_t n_seen = p.positions[row] + 1, part
    cdef int64_t size = n_seen if step.head_dim else width
    cdef int64_t stride = p.n_keys if step.head_dim else width
    cdef int64_t n_parts = width if step.head_dim else 1
    cdef float *record = p.kept[row] + step.offset + step.window * n_seen
    values += row * n_parts * stride
    for part in range(n_parts):
        if keeps:
            memcpy(record + part * size, values + part * stride, size * sizeof(float))
        else:
            memcpy(values + part * stride, record + part * size, size * sizeof(float))
            memset(values + part * stride + size, 0, (stride - size) * sizeof(float))


cdef void keep(const Step *step, const Pass *p, int64_t row, char *scratch) noexcept nogil:
    copy_kept(True, <float *>p.buffers[step.x], step.x_width, step, p, row)


cdef void recall(const Step *step, const Pass *p, int64_t row, char *scratch) noexcept nogil:
    copy_kept(False, <float *>p.buffers[step.out], step.width, step, p, row)


cdef void keyed_sum(const Step *step, const Pass *p, int64_t row, char *scratch) noexcept nogil:
    cdef const float *x = <float *>p.buffers[step.x]
    cdef const float *y = <float *>p.buffers[step.y]
    cdef float *out = <float *>p.buffers[step.out]
    cdef int64_t i, n = step.width * p.n_keys
    for i in range(row * n, (row + 1) * n):
        out[i] = x[i] + y[i]


cdef int64_t count_rows(const Step *step, const Pass *p) noexcept nogil:
    return rows_of(step, p)


cdef int64_t find_rows(const Pass *p, int64_t row, int64_t *row_at) noexcept nogil:
    # Writes the row of each position of this row's sequence, and returns how many there are.
    cdef int64_t other, length = 0
    for other in range(p.n_rows):
        if p.pages[other] == p.pages[row]:
            row_at[p.positions[other]] = other
            length += 1
    return length


cdef inline int64_t first_key(const Step *step, int64_t position) noexcept nogil:
    return max(0, position + 1 - step.window) if step.window else 0


cdef inline int64_t run_from(const Pass *p, int64_t row, int64_t end) noexcept nogil:
    # How many rows, from this one to before `end`, are consecutive positions of one sequence.
    cdef int64_t n = 1
    while row + n < end and p.pages[row + n] == p.pages[row]:
        if p.positions[row + n] != p.positions[row] + n:
            break
        n += 1
    return n


cdef inline void dots_of_run(
    const Step *step, const Pass *p, int64_t row, int64_t n, int64_t head, const int64_t *row_at
) noexcept nogil:
    cdef int64_t d = step.head_dim, stride = step.width * p.n_keys, r, i, key
    cdef int64_t position = p.positions[row], y_stride = step.n_kv_heads * d
    cdef const float *y = <float *>p.buffers[step.y] + head // (step.width // step.n_kv_heads) * d
    cdef float *out = <float *>p.buffers[step.out] + row * stride + head * p.n_keys
    cdef float columns[LONGEST_DOT * LANES]
    cdef float dots[LANES]
    for r in range(n):
        memset(out + r * stride, 0, p.n_keys * sizeof(float))
    if d % GROUP or d > LONGEST_DOT or 4 * n < LANES:
        for r in range(n):
            for key in range(first_key(step, position + r), position + r + 1):
                out[r * stride + key] = dot(
                    x_row(step, p, row + r) + head * d, y + row_at[key] * y_stride, d
                )
        return
    memset(columns, 0, d * LANES * sizeof(float))
    for r in range(n):
        for i in range(d):
            columns[i * LANES + r] = x_row(step, p, row + r)[head * d + i]
    for key in range(first_key(step, position), position + n):
        vstore(dots, dots_with_columns(columns, y + row_at[key] * y_stride, d))
        for r in range(
            max(0, key - position), min(n, key + step.window - position) if step.window else n
        ):
            out[r * stride + key] = dots[r]


cdef int64_t count_key_dots(const Step *step, const Pass *p) noexcept nogil:
    return pieces(rows_of(step, p), LANES) * step.width


cdef void key_dots(const Step *step, const Pass *p, int64_t index, char *scratch) noexcept nogil:
    # out[row][head][key] = x[row][head] . y[key][its KV head], and 0 for keys that are not seen.
    # A tile is one head of LANES rows.
    cdef int64_t n_down = pieces(rows_of(step, p), LANES), row = index % n_down * LANES, n
    cdef int64_t end = min(row + LANES, rows_of(step, p))
    while row < end:
        n = run_from(p, row, end)
        find_rows(p, row, <int64_t *>scratch)
        dots_of_run(step, p, row, n, index // n_down, <int64_t *>scratch)
        row += n


cdef void softmax_gradient(
    const Step *step, const Pass *p, int64_t row, char *scratch
) noexcept nogil:
    # With x the pattern and y its gradient: out = x * (y - x . y), over the keys that are seen.
    cdef int64_t first = first_key(step, p.positions[row]), end = p.positions[row] + 1
    cdef int64_t head, at, key
    cdef const float *x = <float *>p.buffers[step.x]
    cdef const float *y = <float *>p.buffers[step.y]
    cdef float *out = <float *>p.buffers[step.out]
    cdef float mean
    for head in range(step.width):
        at = (row * step.width + head) * p.n_keys
        mean = dot(x + at + first, y + at + first, end - first)
        memset(out + at, 0, p.n_keys * sizeof(float))
        for key in range(at + first, at + end):
            out[key] = x[key] * (y[key] - mean)


cdef void cap_gradient(const Step *step, const Pass *p, int64_t row, char *scratch) noexcept nogil:
    # With x the scores before their cap: out = y times the cap's slope, over the keys seen.
    cdef int64_t first = first_key(step, p.positions[row]), end = p.positions[row] + 1
    cdef int64_t head, at, key
    cdef const float *x = <float *>p.buffers[step.x]
    cdef const float *y = <float *>p.buffers[step.y]
    cdef float *out = <float *>p.buffers[step.out]
    cdef vf slope
    for head in range(step.width):
        at = (row * step.width + head) * p.n_keys
        memset(out + at, 0, p.n_keys * sizeof(float))
        for key from first <= key < end by LANES:
            slope = softcap_slope(vload_n(x + at + key, end - key), vsplat(step.cap))
            vstore_n(out + at + key, vmul(slope, vload_n(y + at + key, end - key)), end - key)


cdef void relative_gradient(
    const Step *step, const Pass *p, int64_t row, char *scratch
) noexcept nogil:
    # From the scores' gradient x, that of a relative row: see _attention.pyx. With a table `weight`
    # of `offset` distances it is the terms', and else the sinks'. The other part is 0.
    cdef int64_t n_heads = step.x_width, n_terms = step.width // n_heads - 1, head, j
    cdef int64_t first = first_key(step, p.positions[row]), end = p.positions[row] + 1
    cdef int64_t n_near = min(end - first, step.offset)
    cdef const float *x
    cdef const float *column
    cdef float *out = out_row(step, p, row)
    memset(out, 0, step.width * sizeof(float))
    for head in range(n_heads):
        x = <float *>p.buffers[step.x] + (row * n_heads + head) * p.n_keys
        if not step.weight:
            out[head] = -sum_of(x + first, end - first)
            continue
        for j in range(n_terms):
            column = <const float *>step.weight + (j + 1) * step.offset - n_near
            out[n_heads + head * n_terms + j] = dot(x + end - n_near, column, n_near)


cdef inline void scale_row(const Step *step, float *out) noexcept nogil:
    cdef int64_t i
    for i in range(step.width):
        out[i] *= step.constant


cdef inline void sum_over_keys(
    const Step *step, const Pass *p, int64_t row, int64_t n, const int64_t *row_at
) noexcept nogil:
    cdef int64_t d = step.head_dim, sharing = step.x_width // step.n_kv_heads, head, r
    cdef int64_t firsts[SUMMED_ROWS]
    cdef int64_t ends[SUMMED_ROWS]
    cdef Terms terms
    for r in range(n):
        firsts[r], ends[r] = first_key(step, p.positions[row + r]), p.positions[row + r] + 1
    for head in range(step.x_width):
        terms = Terms(
            row_at=row_at,
            weights=<float *>p.buffers[step.x] + (row * step.x_width + head) * p.n_keys,
            by_row=0, by_position=1, by_head=0, by_output=step.x_width * p.n_keys,
            vectors=<float *>p.buffers[step.y] + head // sharing * d,
            vector_stride=step.n_kv_heads * d, heads=1, size=d,
            out=out_row(step, p, row) + head * d, out_stride=step.width,
        )
        add_ranges_of_terms(&terms, n, firsts, ends)


cdef inline void sum_over_queries(
    const Step *step, const Pass *p, int64_t row, int64_t n, const int64_t *row_at, int64_t length
) noexcept nogil:
    cdef int64_t d = step.head_dim, sharing = step.x_width // step.n_kv_heads, kv_head, r
    cdef int64_t firsts[SUMMED_ROWS]
    cdef int64_t ends[SUMMED_ROWS]
    cdef Terms terms
    for r in range(n):
        firsts[r] = p.positions[row + r]
        ends[r] = min(length, firsts[r] + step.window) if step.window else length
    for kv_head in range(step.n_kv_heads):
        terms = Terms(
            row_at=row_at,
            weights=<float *>p.buffers[step.x] + kv_head * sharing * p.n_keys + firsts[0],
            by_row=step.x_width * p.n_keys, by_position=0, by_head=p.n_keys, by_output=1,
            vectors=<float *>p.buffers[step.y] + kv_head * sharing * d,
            vector_stride=step.x_width * d, heads=sharing, size=d,
            out=out_row(step, p, row) + kv_head * d, out_stride=step.width,
        )
        add_ranges_of_terms(&terms, n, firsts, ends)


cdef inline int64_t summed_rows(const Step *step, const Pass *p) noexcept nogil:
    # The rows of a tile.
    return SUMMED_ROWS if rows_of(step, p) >= SUMMED_ROWS * wanted_tiles(p) else 1


cdef int64_t count_sums(const Step *step, const Pass *p) noexcept nogil:
    return pieces(rows_of(step, p), summed_rows(step, p))


cdef inline void sum_tile(
    bint of_keys, const Step *step, const Pass *p, int64_t index, int64_t *row_at
) noexcept nogil:
    cdef int64_t first = index * summed_rows(step, p), row = first, n, length
    cdef int64_t end = min(first + summed_rows(step, p), rows_of(step, p))
    memset(out_row(step, p, first), 0, (end - first) * step.width * sizeof(float))
    while row < end:
        n, length = run_from(p, row, end), find_rows(p, row, row_at)
        if of_keys:
            sum_over_keys(step, p, row, n, row_at)
        else:
            sum_over_queries(step, p, row, n, row_at, length)
        row += n
    for row in range(first, end):
        scale_row(step, out_row(step, p, row))


cdef void over_keys(const Step *step, const Pass *p, int64_t index, char *scratch) noexcept nogil:
    # out[row][head] = constant * the sum, over the keys seen, of x[row][head][key] * y[key].
    sum_tile(True, step, p, index, <int64_t *>scratch)


cdef void over_queries(
    const Step *step, const Pass *p, int64_t index, char *scratch
) noexcept nogil:
    # out[key][KV head] = constant * the sum of x[query][head][key] * y[query][head], over the
    # positions that see the key, and within each over the heads that share the KV head.
    sum_tile(False, step, p, index, <int64_t *>scratch)


def scratch_bytes(int64_t width, int64_t n_keys):
    """The scratch memory that a thread needs, for norms of up to this width."""
    return max(width * sizeof(float), n_keys * sizeof(int64_t))


KERNELS = {
    "rms_norm_gradient": (<uintptr_t>rms_norm_gradient, 0),
    "layer_norm_gradient": (<uintptr_t>layer_norm_gradient, 0),
    "silu_slope": (<uintptr_t>by_silu, 0),
    "silu_ratio": (<uintptr_t>by_silu_ratio, 0),
    "gelu_slope": (<uintptr_t>by_gelu, 0),
    "gelu_ratio": (<uintptr_t>by_gelu_ratio, 0),
    "exact_gelu_slope": (<uintptr_t>by_exact_gelu, 0),
    "exact_gelu_ratio": (<uintptr_t>by_exact_gelu_ratio, 0),
    "softcap_slope": (<uintptr_t>by_softcap, 0),
    "softcap_ratio": (<uintptr_t>by_cap_ratio, 0),
    "capped_silu_slope": (<uintptr_t>by_capped, 0),
    "capped_silu_ratio": (<uintptr_t>by_capped_ratio, 0),
    "shorten_gradient": (<uintptr_t>shorten_gradient, 0),
    "spread": (<uintptr_t>spread, 0),
    "keep": (<uintptr_t>keep, 0),
    "recall": (<uintptr_t>recall, 0),
    "keyed_sum": (<uintptr_t>keyed_sum, 0),
    "key_dots": (<uintptr_t>key_dots, <uintptr_t>count_key_dots),
    "softmax_gradient": (<uintptr_t>softmax_gradient, <uintptr_t>count_rows),
    "cap_gradient": (<uintptr_t>cap_gradient, <uintptr_t>count_rows),
    "relative_gradient": (<uintptr_t>relative_gradient, <uintptr_t>count_rows),
    "over_keys": (<uintptr_t>over_keys, <uintptr_t>count_sums),
    "over_queries": (<uintptr_t>over_queries, <uintptr_t>count_sums),
}
