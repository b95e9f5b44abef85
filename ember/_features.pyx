"""Row kernels for sparse autoencoders. They need no SIMD, so one build serves every CPU level.

Each product and each sum is rounded by itself. In all but `decode`, out may be the buffer of x.
"""
from libc.math cimport sqrt
from libc.stdint cimport int64_t, uint8_t, uint16_t, uint32_t, uintptr_t
from libc.string cimport memcpy, memset

from ember._step cimport Pass, Step, out_row, x_row, y_row


cdef enum:
    F32 = 0     # GGUF's numbers for the types
    F16 = 1

cdef enum Ranking:
    POSITIVE
    MAGNITUDE
    SIGNED


cdef inline uint32_t bits_of(float value) noexcept nogil:
    cdef uint32_t bits
    memcpy(&bits, &value, 4)
    return bits


cdef inline float float_of(uint32_t bits) noexcept nogil:
    cdef float value
    memcpy(&value, &bits, 4)
    return value


# Preparing the input

cdef void affine(const Step *step, const Pass *p, int64_t row, char *scratch) noexcept nogil:
    # out = x * weight + bias. Either vector may be absent.
    cdef const float *x = x_row(step, p, row)
    cdef const float *factors = <const float *>step.weight
    cdef const float *offsets = <const float *>step.bias
    cdef float *out = out_row(step, p, row)
    cdef float value
    cdef int64_t i
    for i in range(step.width):
        value = x[i] * factors[i] if factors else x[i]
        out[i] = value + offsets[i] if offsets else value


cdef inline double total(const float *x, int64_t n) noexcept nogil:
    cdef double result = 0
    cdef int64_t i
    for i in range(n):
        result += x[i]
    return result


cdef inline double spread(const Step *step, const float *x) noexcept nogil:
    # sqrt(sum of squares / head_dim), summed in order in float64.
    cdef double squares = 0
    cdef int64_t i
    for i in range(step.width):
        squares += <double>x[i] * x[i]
    return sqrt(squares / step.head_dim)


cdef void center(const Step *step, const Pass *p, int64_t row, char *scratch) noexcept nogil:
    cdef const float *x = x_row(step, p, row)
    cdef float *out = out_row(step, p, row)
    cdef double mean = total(x, step.width) / step.width
    cdef int64_t i
    for i in range(step.width):
        out[i] = <float>(x[i] - mean)


cdef void over_spread(const Step *step, const Pass *p, int64_t row, char *scratch) noexcept nogil:
    # out = x / (spread(x) + constant). A row of zeros stays so.
    cdef const float *x = x_row(step, p, row)
    cdef float *out = out_row(step, p, row)
    cdef double divisor = spread(step, x) + step.constant
    cdef int64_t i
    for i in range(step.width):
        out[i] = <float>(x[i] / divisor) if divisor != 0 else 0


cdef void times_spread(const Step *step, const Pass *p, int64_t row, char *scratch) noexcept nogil:
    # out = x * spread(y). A zero stays one, whatever y holds.
    cdef const float *x = x_row(step, p, row)
    cdef float *out = out_row(step, p, row)
    cdef double factor = spread(step, y_row(step, p, row, step.width))
    cdef int64_t i
    for i in range(step.width):
        out[i] = <float>(x[i] * factor) if x[i] != 0 else 0


# Choosing the active features

cdef void threshold(const Step *step, const Pass *p, int64_t row, char *scratch) noexcept nogil:
    # out = x where x > 0 and y > weight, and else 0. A NaN passes both tests, so that it shows.
    cdef const float *x = x_row(step, p, row)
    cdef const float *y = y_row(step, p, row, step.width)
    cdef const float *thresholds = <const float *>step.weight
    cdef float *out = out_row(step, p, row)
    cdef int64_t i
    for i in range(step.width):
        out[i] = 0 if (x[i] <= 0) | (y[i] <= thresholds[i]) else x[i]


cdef void signed_threshold(
    const Step *step, const Pass *p, int64_t row, char *scratch
) noexcept nogil:
    cdef const float *x = x_row(step, p, row)
    cdef const float *thresholds = <const float *>step.weight
    cdef float *out = out_row(step, p, row)
    cdef int64_t i
    for i in range(step.width):
        out[i] = 0 if x[i] <= thresholds[i] else x[i]


cdef inline uint32_t rank_of(float value, Ranking ranking) noexcept nogil:
    # A rank is an integer that sorts as the value does. A value that can never be active has rank
    # 0, and a NaN has the highest.
    cdef uint32_t size = min(bits_of(value) & 0x7FFFFFFFU, 0x7F800001U)
    if ranking == SIGNED:
        return 0x80000000U - size if value < 0 else 0x80000000U + size
    return 0 if ranking == POSITIVE and value <= 0 else size


cdef inline void keep_largest(
    const float *x, float *out, int64_t n, int64_t k, Ranking ranking
) noexcept nogil:
    # A radix selection. `last` becomes the rank of the k-th largest value, a byte at a time from
    # the top. Meanwhile k is lowered to how many values of exactly that rank are kept.
    cdef int64_t counts[256]
    cdef uint32_t last = 0, known = 0, rank
    cdef int64_t i
    cdef int shift, digit
    for shift in range(24, -8, -8):
        memset(counts, 0, sizeof(counts))
        for i in range(n):
            rank = rank_of(x[i], ranking)
            if rank & known == last:
                counts[rank >> shift & 255] += 1
        digit = 255
        while counts[digit] < k:
            k -= counts[digit]
            digit -= 1
        last |= <uint32_t>digit << shift
        known |= 255U << shift
    for i in range(n):
        rank = rank_of(x[i], ranking)
        if rank == last:
            k -= 1
        out[i] = x[i] if rank > last or (rank == last and rank != 0 and k >= 0) else 0


cdef inline void in_groups(
    const Step *step, const Pass *p, int64_t row, Ranking ranking
) noexcept nogil:
    # Keeps the `window` largest of each head_dim values. Of equal values, the first are kept.
    cdef int64_t group, n = step.head_dim
    for group in range(step.width // n):
        keep_largest(
            x_row(step, p, row) + group * n, out_row(step, p, row) + group * n, n, step.window,
            ranking,
        )


cdef void top_k(const Step *step, const Pass *p, int64_t row, char *scratch) noexcept nogil:
    in_groups(step, p, row, POSITIVE)


cdef void abs_top_k(const Step *step, const Pass *p, int64_t row, char *scratch) noexcept nogil:
    in_groups(step, p, row, MAGNITUDE)


cdef void signed_top_k(const Step *step, const Pass *p, int64_t row, char *scratch) noexcept nogil:
    in_groups(step, p, row, SIGNED)


# Writing back

cdef inline uint32_t bits16_at(const uint8_t *w, int64_t i) noexcept nogil:
    cdef uint16_t bits
    memcpy(&bits, w + 2 * i, 2)
    return bits


cdef inline float half_to_float(uint32_t half) noexcept nogil:
    # Multiplying by 2^112 moves the exponent to float's bias, for subnormal values too.
    cdef uint32_t size = bits_of(float_of((half & 0x7FFF) << 13) * float_of(0x77800000))
    if half & 0x7C00 == 0x7C00:
        size |= 0x7F800000
    return float_of(size | (half & 0x8000) << 16)


cdef inline void add_weights(
    int kind, const uint8_t *w, float amount, float *out, int64_t n
) noexcept nogil:
    # An .npz file does not align its arrays, so the weights are read as bytes.
    cdef float weight
    cdef int64_t i
    if kind == F32:
        for i in range(n):
            memcpy(&weight, w + 4 * i, 4)
            out[i] += amount * weight
    elif kind == F16:
        for i in range(n):
            out[i] += amount * half_to_float(bits16_at(w, i))
    else:
        for i in range(n):
            out[i] += amount * float_of(bits16_at(w, i) << 16)


cdef void decode(const Step *step, const Pass *p, int64_t row, char *scratch) noexcept nogil:
    # out = the sum of x[j] * weight[j][width], over the j with x[j] != 0, in rising order.
    cdef const float *x = x_row(step, p, row)
    cdef const uint8_t *w = <const uint8_t *>step.weight
    cdef float *out = out_row(step, p, row)
    cdef int64_t j
    memset(out, 0, step.width * sizeof(float))
    for j in range(step.x_width):
        if x[j] != 0:
            add_weights(step.weight_type, w + j * step.row_bytes, x[j], out, step.width)


cdef void change(const Step *step, const Pass *p, int64_t row, char *scratch) noexcept nogil:
    # out = x - y, but 0 where both are the same infinity or both are NaN.
    cdef const float *x = x_row(step, p, row)
    cdef const float *y = y_row(step, p, row, step.width)
    cdef float *out = out_row(step, p, row)
    cdef int64_t i
    for i in range(step.width):
        out[i] = 0 if (x[i] == y[i]) | ((x[i] != x[i]) & (y[i] != y[i])) else x[i] - y[i]


cdef void add_change(const Step *step, const Pass *p, int64_t row, char *scratch) noexcept nogil:
    # out = x + y, but x itself where y is 0: adding 0.0 would turn -0.0 into 0.0.
    cdef const float *x = x_row(step, p, row)
    cdef const float *y = y_row(step, p, row, step.width)
    cdef float *out = out_row(step, p, row)
    cdef int64_t i
    for i in range(step.width):
        out[i] = x[i] if y[i] == 0 else x[i] + y[i]


# The backward pass

cdef void where_active(const Step *step, const Pass *p, int64_t row, char *scratch) noexcept nogil:
    # out = x where y is not 0.
    cdef const float *x = x_row(step, p, row)
    cdef const float *y = y_row(step, p, row, step.width)
    cdef float *out = out_row(step, p, row)
    cdef int64_t i
    for i in range(step.width):
        out[i] = 0 if y[i] == 0 else x[i]


cdef void over_spread_gradient(
    const Step *step, const Pass *p, int64_t row, char *scratch
) noexcept nogil:
    # x is the output's gradient and y the input. With s = spread(y) and d = s + constant,
    # out = (x - y * (x . y) / (d * s * head_dim)) / d. A set `offset` drops the second term.
    cdef const float *x = x_row(step, p, row)
    cdef const float *y = y_row(step, p, row, step.width)
    cdef float *out = out_row(step, p, row)
    cdef double size = spread(step, y), divisor = size + step.constant, along = 0
    cdef int64_t i
    if size != 0 and not step.offset:
        for i in range(step.width):
            along += <double>x[i] * y[i]
        along /= divisor * size * step.head_dim
    for i in range(step.width):
        out[i] = <float>((x[i] - y[i] * along) / divisor) if divisor != 0 else 0


cdef void spread_gradient(
    const Step *step, const Pass *p, int64_t row, char *scratch
) noexcept nogil:
    # out = y * sum(x) / (spread(y) * head_dim).
    cdef const float *y = y_row(step, p, row, step.width)
    cdef float *out = out_row(step, p, row)
    cdef double size = spread(step, y), factor = 0
    cdef int64_t i
    if size != 0:
        factor = total(x_row(step, p, row), step.width) / (size * step.head_dim)
    for i in range(step.width):
        out[i] = <float>(y[i] * factor)


KERNELS = {
    "affine": (<uintptr_t>affine, 0),
    "center": (<uintptr_t>center, 0),
    "over_spread": (<uintptr_t>over_spread, 0),
    "times_spread": (<uintptr_t>times_spread, 0),
    "threshold": (<uintptr_t>threshold, 0),
    "signed_threshold": (<uintptr_t>signed_threshold, 0),
    "signed_top_k": (<uintptr_t>signed_top_k, 0),
    "top_k": (<uintptr_t>top_k, 0),
    "abs_top_k": (<uintptr_t>abs_top_k, 0),
    "decode": (<uintptr_t>decode, 0),
    "change": (<uintptr_t>change, 0),
    "add_change": (<uintptr_t>add_change, 0),
    "where_active": (<uintptr_t>where_active, 0),
    "over_spread_gradient": (<uintptr_t>over_spread_gradient, 0),
    "spread_gradient": (<uintptr_t>spread_gradient, 0),
}
