"""Kernels of recurrent layers: a convolution, the delta rule, n-grams, their gates, gradients.

A recurrence walks each sequence's rows in order. It reads the state at byte `offset` of the walk's
`before`, never changes that, and writes the same place of its `after`. Rows of a state are padded
to whole strips. For a gradient, each sequence must lie whole in the pass.
"""
from libc.math cimport ceil, copysignf, fabsf, sqrt, sqrtf
from libc.stdint cimport int32_t, int64_t, uint64_t, uintptr_t
from libc.string cimport memcpy, memset

from ember._simd cimport LANES, vadd, vexp, vf, vfma, vload, vload_n, vmul, vsplat, vstore_n
from ember._step cimport Pass, Run, Step, Walk, out_row, pieces, x_row, y_row


cdef extern from "simd/delta_rule.h" nogil:
    enum:
        STRIP

    vf vsigmoid "silu_ratio"(vf x)
    vf vsoftplus(vf x)
    void read_strip(const float *strip, int64_t n_rows, const float *weights, float *out)
    void write_strip(
        const float *before, float *after, int64_t n_rows, float decay, const float *key,
        const float *change, const float *query, float *out, const float *next_key, float *recalled,
    )
    float strip_dot(const float *x, const float *y, int64_t n)


cdef enum:
    TILE_CHANNELS = 512
    MAX_TAPS = 16

STRIP_COLUMNS = STRIP

cdef float ROOT_FLOOR = 1e-6
cdef Run embed_token


cdef void join(const Step *step, const Pass *p, int64_t row, char *scratch) noexcept nogil:
    cdef int64_t rest = step.width - step.x_width
    memcpy(out_row(step, p, row), x_row(step, p, row), step.x_width * sizeof(float))
    memcpy(out_row(step, p, row) + step.x_width, y_row(step, p, row, rest), rest * sizeof(float))


cdef void pick_heads(const Step *step, const Pass *p, int64_t row, char *scratch) noexcept nogil:
    # Head i of out is head weight[i] of x, or zeros if that is negative.
    cdef int64_t i, source, d = step.head_dim
    cdef float *out = out_row(step, p, row)
    for i in range(step.width // d):
        source = (<const int32_t *>step.weight)[i]
        if source < 0:
            memset(out + i * d, 0, d * sizeof(float))
        else:
            memcpy(out + i * d, x_row(step, p, row) + source * d, d * sizeof(float))


cdef enum Gate:
    SIGMOID, SIGMOID_SLOPE, DECAY, DECAY_SLOPE


cdef inline void gate(Gate kind, const Step *step, const Pass *p, int64_t row) noexcept nogil:
    # decay = exp(weight * softplus(x + bias)). A slope is multiplied by y.
    cdef int64_t i, n = step.width
    cdef vf x, v, rate
    for i from 0 <= i < n by LANES:
        x = vload_n(x_row(step, p, row) + i, n - i)
        if kind == SIGMOID:
            v = vsigmoid(x)
        elif kind == SIGMOID_SLOPE:
            v = vmul(vsigmoid(x), vsigmoid(vmul(x, vsplat(-1))))
        else:
            x = vadd(x, vload_n(<const float *>step.bias + i, n - i))
            rate = vload_n(<const float *>step.weight + i, n - i)
            v = vexp(vmul(rate, vsoftplus(x)))
            if kind == DECAY_SLOPE:
                v = vmul(v, vmul(rate, vsigmoid(x)))
        if kind == SIGMOID_SLOPE or kind == DECAY_SLOPE:
            v = vmul(v, vload_n(y_row(step, p, row, n) + i, n - i))
        vstore_n(out_row(step, p, row) + i, v, n - i)


cdef void sigmoid(const Step *step, const Pass *p, int64_t row, char *scratch) noexcept nogil:
    gate(SIGMOID, step, p, row)


cdef void by_sigmoid(const Step *step, const Pass *p, int64_t row, char *scratch) noexcept nogil:
    gate(SIGMOID_SLOPE, step, p, row)


cdef void decay(const Step *step, const Pass *p, int64_t row, char *scratch) noexcept nogil:
    gate(DECAY, step, p, row)


cdef void by_decay(const Step *step, const Pass *p, int64_t row, char *scratch) noexcept nogil:
    gate(DECAY_SLOPE, step, p, row)


cdef inline int64_t tile_channels(const Step *step, const Pass *p) noexcept nogil:
    # With enough rows to be worth sharing, tiles narrow until each thread has one.
    cdef int64_t size = TILE_CHANNELS
    while size > 32 and p.n_rows >= 16 and p.n_walks * pieces(step.width, size) < p.threads:
        size //= 2
    return size


cdef void signed_root(const Step *step, const Pass *p, int64_t row, char *scratch) noexcept nogil:
    cdef int64_t i
    cdef float x, size
    for i in range(step.width):
        x = x_row(step, p, row)[i]
        size = ROOT_FLOOR if fabsf(x) < ROOT_FLOOR else fabsf(x)
        out_row(step, p, row)[i] = 0 if x == 0 else copysignf(sqrtf(size), x)


cdef void by_root(const Step *step, const Pass *p, int64_t row, char *scratch) noexcept nogil:
    cdef int64_t i
    cdef float size, half
    for i in range(step.width):
        size, half = fabsf(x_row(step, p, row)[i]), y_row(step, p, row, step.width)[i] * <float>0.5
        out_row(step, p, row)[i] = 0 if size < ROOT_FLOOR else half / sqrtf(size)


cdef inline int64_t id_at(
    const Step *step, const Pass *p, const Walk *walk, int64_t t
) noexcept nogil:
    # Token t of a walk, or -1 before the sequence. The state has window - 1 ids, each plus 1.
    if t >= 0:
        return p.tokens[walk.rows[t]]
    if walk.before == NULL:
        return -1
    return <int64_t>(<const float *>(walk.before + step.offset))[t + step.window - 1] - 1


cdef int64_t count_heads(const Step *step, const Pass *p) noexcept nogil:
    return p.n_walks * (step.width // step.head_dim)


cdef void embed_ngrams(
    const Step *step, const Pass *p, int64_t index, char *scratch
) noexcept nogil:
    # A tile is one head of one walk. `window` is N, and `bias` the `hashing` of plan/ops/ngrams.py.
    # A row is read by embed_token, as the one row of a pass whose token is that row's number.
    cdef int64_t n_heads = step.width // step.head_dim, head = index % n_heads, t, j, token
    cdef int64_t order = 2 + head // (n_heads // (step.window - 1))
    cdef const int64_t *multipliers = <const int64_t *>step.bias + 1
    cdef const int64_t *sizes = multipliers + step.window
    cdef int64_t eos = (<const int64_t *>step.bias)[0]
    cdef const Walk *walk = &p.walks[index // n_heads]
    cdef uint64_t mixed
    cdef int32_t number
    cdef char *out
    cdef Step one = step[0]
    cdef Pass alone = p[0]
    one.width, one.out, alone.tokens, alone.buffers = step.head_dim, 0, &number, &out
    for t in range(walk.n_rows):
        mixed, token = 0, -1
        for j in range(order):
            if j < 2 or token != eos:
                token = id_at(step, p, walk, t - j)
                token = eos if token < 0 else token
            mixed ^= <uint64_t>token * <uint64_t>multipliers[j]
        number = <int32_t>(sizes[n_heads + head] + <int64_t>(mixed % <uint64_t>sizes[head]))
        out = <char *>(out_row(step, p, walk.rows[t]) + head * step.head_dim)
        embed_token(&one, &alone, 0, scratch)
    for j in range(step.window - 1 if walk.after and head == 0 else 0):
        token = id_at(step, p, walk, walk.n_rows + j + 1 - step.window)
        (<float *>(walk.after + step.offset))[j] = <float>(token + 1)


cdef int64_t count_channels(const Step *step, const Pass *p) noexcept nogil:
    return p.n_walks * pieces(step.width, tile_channels(step, p))


cdef inline const float *input_at(
    const Step *step, const Pass *p, const Walk *walk, int64_t t, int64_t n_taps
) noexcept nogil:
    # Row t of a walk. Before its start, that is the state's: [taps - 1][width]. NULL means zeros.
    if 0 <= t < walk.n_rows:
        return x_row(step, p, walk.rows[t])
    if t > 0 or walk.before == NULL:
        return NULL
    t += n_taps - 1
    return <const float *>(walk.before + step.offset) + t * pieces(step.width, STRIP) * STRIP


cdef void convolve(const Step *step, const Pass *p, int64_t index, char *scratch) noexcept nogil:
    # weight is [|window| taps][width]. An output is an fma chain over the taps in order. The last
    # tap is the present; if window is negative, as for a gradient, the others read later rows.
    cdef int64_t size = tile_channels(step, p), n_across = pieces(step.width, size), t, i, j
    cdef int64_t first = index % n_across * size, n_taps = max(step.window, -step.window)
    cdef int64_t end = min(first + size, step.width)
    cdef const Walk *walk = &p.walks[index // n_across]
    cdef const float *weight = <const float *>step.weight
    cdef const float *inputs[MAX_TAPS]
    cdef float *out
    cdef vf total, x
    for t in range(walk.n_rows):
        for j in range(n_taps):
            i = n_taps - 1 - j
            inputs[j] = input_at(step, p, walk, t - i if step.window > 0 else t + i, n_taps)
        out = out_row(step, p, walk.rows[t])
        for i from first <= i < end by LANES:
            total = vsplat(0)
            for j in range(n_taps):
                x = vload_n(inputs[j] + i, end - i) if inputs[j] else vsplat(0)
                total = vfma(vload_n(weight + j * step.width + i, end - i), x, total)
            vstore_n(out + i, total, end - i)
    for j in range(step.window - 1 if walk.after else 0):
        inputs[0] = input_at(step, p, walk, walk.n_rows + j + 1 - n_taps, n_taps)
        out = <float *>(walk.after + step.offset) + j * pieces(step.width, STRIP) * STRIP
        if inputs[0]:
            memcpy(out + first, inputs[0] + first, (end - first) * sizeof(float))
        else:
            memset(out + first, 0, (end - first) * sizeof(float))


# Where one strip's inputs are in a row of x, which holds every query, key, value, beta and decay.
ctypedef struct Places:
    int64_t query
    int64_t key
    int64_t value
    int64_t beta
    int64_t decay
    int64_t out             # in a row of the heads' outputs
    int64_t n_columns       # that are not padding


cdef Places places_of(const Step *step, int64_t head, int64_t strip) noexcept nogil:
    # There are n_kv_heads key heads. Value head h reads key head h % n_kv_heads.
    cdef int64_t d = step.head_dim, keys = step.n_kv_heads * d, query = head % step.n_kv_heads * d
    cdef int64_t n_heads = (step.x_width - 2 * keys) // (d + 2), out = head * d + strip * STRIP
    cdef int64_t beta = 2 * keys + n_heads * d + head
    return Places(
        query, keys + query, 2 * keys + out, beta, beta + n_heads, out,
        min(<int64_t>STRIP, d - strip * STRIP),
    )


cdef inline void find_change(
    const float *x, const Places *at, const float *recalled, float *error, float *change
) noexcept nogil:
    # error = value - decay * recalled, and change = beta * error. Padding gets zeros.
    cdef int64_t j
    cdef vf v
    for j from 0 <= j < STRIP by LANES:
        v = vload_n(x + at.value + min(j, at.n_columns), at.n_columns - j)
        v = vfma(vsplat(-x[at.decay]), vload(recalled + j), v)
        vstore_n(error + j, v, LANES)
        vstore_n(change + j, vmul(vsplat(x[at.beta]), v), LANES)


cdef void advance(
    const Step *step, const Pass *p, const int32_t *rows, int64_t n_rows, const Places *at,
    const float *before, float *after, int64_t stride, bint has_output,
) noexcept nogil:
    # Takes a strip through these rows. The state after row t goes to after + t * stride.
    cdef float recalled[STRIP]
    cdef float error[STRIP]
    cdef float change[STRIP]
    cdef float out[STRIP]
    cdef const float *x = x_row(step, p, rows[0])
    cdef const float *following
    cdef int64_t t
    read_strip(before, step.head_dim, x + at.key, recalled)
    for t in range(n_rows):
        following = x_row(step, p, rows[min(t + 1, n_rows - 1)])
        find_change(x, at, recalled, error, change)
        write_strip(
            before, after + t * stride, step.head_dim, x[at.decay], x + at.key, change,
            x + at.query, out, following + at.key, recalled,
        )
        if has_output:
            memcpy(out_row(step, p, rows[t]) + at.out, out, at.n_columns * sizeof(float))
        before, x = after + t * stride, following


cdef int64_t count_strips(const Step *step, const Pass *p) noexcept nogil:
    return p.n_walks * (step.width // step.head_dim) * pieces(step.head_dim, STRIP)


cdef void delta_rule(const Step *step, const Pass *p, int64_t index, char *scratch) noexcept nogil:
    # The state is [value head][strip][head_dim][STRIP].
    cdef int64_t n_across = pieces(step.head_dim, STRIP), size = step.head_dim * STRIP
    cdef int64_t n_strips = step.width // step.head_dim * n_across, strip = index % n_strips
    cdef const Walk *walk = &p.walks[index // n_strips]
    cdef Places at = places_of(step, strip // n_across, strip % n_across)
    cdef float *after = <float *>scratch
    cdef const float *before = after
    if walk.after:
        after = <float *>(walk.after + step.offset) + strip * size
    if walk.before:
        before = <const float *>(walk.before + step.offset) + strip * size
    else:
        memset(scratch, 0, size * sizeof(float))
    advance(step, p, walk.rows, walk.n_rows, &at, before, after, 0, True)


cdef void step_back(
    const Step *step, const Pass *p, int64_t row, const Places *at, const float *before,
    const float *after, float *carried,
) noexcept nogil:
    # `carried` is the gradient of the strip `after`, and becomes that of `before`. This strip's
    # terms are added to the gradients of the query, the key, beta and the decay.
    cdef int64_t i, d = step.head_dim
    cdef int64_t n_heads = at.decay - at.beta
    cdef const float *x = x_row(step, p, row)
    cdef float *out = out_row(step, p, row)
    cdef float recalled[STRIP]
    cdef float error[STRIP]
    cdef float change[STRIP]
    cdef float unused[STRIP]
    cdef float of_output[STRIP]
    cdef float of_change[STRIP]
    cdef float of_value[STRIP]
    cdef float of_recalled[STRIP]
    memset(of_output, 0, sizeof(of_output))
    memcpy(of_output, y_row(step, p, row, n_heads * d) + at.out, at.n_columns * sizeof(float))
    read_strip(before, d, x + at.key, recalled)
    find_change(x, at, recalled, error, change)
    write_strip(carried, carried, d, 1, x + at.query, of_output, x, unused, x + at.key, of_change)
    for i in range(STRIP):
        of_value[i] = x[at.beta] * of_change[i]
        of_recalled[i] = -x[at.decay] * of_value[i]
    memcpy(out + at.value, of_value, at.n_columns * sizeof(float))
    out[at.beta] += strip_dot(of_change, error, STRIP)
    out[at.decay] += strip_dot(carried, before, d * STRIP) - strip_dot(of_value, recalled, STRIP)
    for i in range(d):
        out[at.query + i] += strip_dot(after + i * STRIP, of_output, STRIP)
        out[at.key + i] += (
            strip_dot(carried + i * STRIP, change, STRIP)
            + strip_dot(before + i * STRIP, of_recalled, STRIP)
        )
    write_strip(carried, carried, d, x[at.decay], x + at.key, of_recalled, x, unused, x, unused)


cdef inline int64_t stretch_of(int64_t n_rows) noexcept nogil:
    return <int64_t>ceil(sqrt(n_rows))


cdef void walk_back(
    const Step *step, const Pass *p, const Walk *walk, const Places *at, float *carried
) noexcept nogil:
    # Going back needs the state after every row, which would take too much memory. So only the
    # state at the start of each stretch of rows is kept, and the rest are computed again from it.
    cdef int64_t size = step.head_dim * STRIP, stretch = stretch_of(walk.n_rows), s, t, count
    cdef int64_t n_stretches = pieces(walk.n_rows, stretch)
    cdef float *starts = carried + size
    cdef float *states = starts + n_stretches * size
    cdef const int32_t *rows
    cdef float *start
    memset(carried, 0, 2 * size * sizeof(float))
    for s in range(n_stretches - 1):
        start = starts + s * size
        advance(step, p, walk.rows + s * stretch, stretch, at, start, start + size, 0, False)
    for s in range(n_stretches - 1, -1, -1):
        rows, count = walk.rows + s * stretch, min(stretch, walk.n_rows - s * stretch)
        start = starts + s * size
        advance(step, p, rows, count, at, start, states, size, False)
        for t in range(count - 1, -1, -1):
            step_back(
                step, p, rows[t], at, states + (t - 1) * size if t else start, states + t * size,
                carried,
            )


cdef int64_t count_key_heads(const Step *step, const Pass *p) noexcept nogil:
    return p.n_walks * step.n_kv_heads


cdef void delta_rule_gradient(
    const Step *step, const Pass *p, int64_t index, char *scratch
) noexcept nogil:
    # From x and its heads' gradient y, the gradient of x. Each strip of each value head adds a term
    # to the gradients of its query and key: in the order of the heads, and then of the strips.
    cdef const Walk *walk = &p.walks[index // step.n_kv_heads]
    cdef int64_t d = step.head_dim, first = index % step.n_kv_heads, head, strip, t
    cdef Places at = places_of(step, first, 0)
    cdef int64_t n_heads = at.decay - at.beta
    cdef float *out
    for t in range(walk.n_rows):
        out = out_row(step, p, walk.rows[t])
        memset(out + at.query, 0, d * sizeof(float))
        memset(out + at.key, 0, d * sizeof(float))
        for head from 0 <= head < n_heads by step.n_kv_heads:
            out[at.beta + head] = out[at.decay + head] = 0
    for head from first <= head < n_heads by step.n_kv_heads:
        for strip in range(pieces(d, STRIP)):
            at = places_of(step, head, strip)
            walk_back(step, p, walk, &at, <float *>scratch)


def scratch_bytes(int64_t head_dim, int64_t n_keys):
    """The scratch memory that a thread needs, forwards or backwards."""
    return (2 * stretch_of(n_keys) + 1) * head_dim * STRIP * sizeof(float)


def borrow(dict kernels):
    """Take the kernel that reads a row of any type from the same level's other modules."""
    global embed_token
    embed_token = <Run><uintptr_t>kernels["embed_token"][0]


KERNELS = {
    "signed_root": (<uintptr_t>signed_root, 0),
    "signed_root_slope": (<uintptr_t>by_root, 0),
    "embed_ngrams": (<uintptr_t>embed_ngrams, <uintptr_t>count_heads),
    "join": (<uintptr_t>join, 0),
    "pick_heads": (<uintptr_t>pick_heads, 0),
    "sigmoid": (<uintptr_t>sigmoid, 0),
    "sigmoid_slope": (<uintptr_t>by_sigmoid, 0),
    "decay": (<uintptr_t>decay, 0),
    "decay_slope": (<uintptr_t>by_decay, 0),
    "convolve": (<uintptr_t>convolve, <uintptr_t>count_channels),
    "delta_rule": (<uintptr_t>delta_rule, <uintptr_t>count_strips),
    "delta_rule_gradient": (<uintptr_t>delta_rule_gradient, <uintptr_t>count_key_heads),
}
