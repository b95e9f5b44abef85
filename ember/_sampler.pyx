"""Narrows rows of logits to candidates and draws from them, a row to a thread.

Candidates are kept by rising id, so that the lowest id wins every tie. A weight is ember's own
float32 exp of a logit less the largest, so that a seed draws the same token on every CPU.
"""
from libc.math cimport INFINITY, isfinite, log
from libc.stdint cimport int32_t, int64_t, uint32_t
from libc.string cimport memcpy, memset

from ember._logit_rows cimport largest, pairwise_sum
from ember._share cimport share_out, start_of
from ember._simd cimport LANES, vexp, vload_n, vsplat, vstore_n, vsub
from ember._step cimport pieces


cdef enum:
    BLOCK = 256         # weights that are summed in float32, before a running total takes them
    DIGIT_BITS = 11     # of the sort, which so takes three turns
    DIGITS = 1 << DIGIT_BITS
    STRETCH = 64        # logits that are passed over at once, if all are too low
    N_ARRAYS = 5        # of a row's length, in a thread's scratch memory


cpdef enum Kind:
    TEMPERATURE, TOP_K, TOP_P, MIN_P, PENALTIES, BIAS


cpdef enum Failure:
    NOT_FINITE = -1
    RULED_OUT = -2


# `pairs` holds `count` times an id and a number: its occurrences, or its bias.
ctypedef struct Filter:
    Kind kind
    double value
    double frequency
    double presence
    int64_t count
    const double *pairs


# `ids` is NULL while they are 0, 1 and so on. `logits` may be the caller's, which are only read.
ctypedef struct Candidates:
    int64_t n
    const int32_t *ids
    const float *logits
    int32_t *own_ids
    float *own_logits
    float *spare[3]


ctypedef struct Draw:
    const float *logits
    const int32_t *ids
    int64_t n
    const Filter *filters   # NULL takes the best
    int64_t n_filters
    double uniform
    int64_t token


ctypedef struct Selection:
    const float **rows
    int64_t width
    int64_t count
    int32_t *out


cdef Candidates candidates_in(
    const float *logits, const int32_t *ids, int64_t n, char *scratch
) noexcept nogil:
    cdef Candidates c
    cdef int i
    c.n, c.ids, c.logits = n, ids, logits
    c.own_ids, c.own_logits = <int32_t *>scratch, <float *>scratch + n + 1
    for i in range(3):
        c.spare[i] = c.own_logits + (i + 1) * (n + 1)
    return c


cdef inline int32_t id_at(const Candidates *c, int64_t index) noexcept nogil:
    return c.ids[index] if c.ids else index


cdef inline uint32_t falling_digit(uint32_t bits, int turn) noexcept nogil:
    # As unsigned numbers, these keys rise as the floats fall.
    cdef uint32_t key = bits ^ (((bits >> 31) - <uint32_t>1) >> 1)
    return key >> (turn * DIGIT_BITS) & (DIGITS - 1)


cdef const float *sort_falling(float *values, float *room, int64_t n) noexcept nogil:
    # Returns the sorted values, in `room`. It overwrites `values`.
    cdef uint32_t places[3][DIGITS]
    cdef uint32_t bits, total, count, digit
    cdef int64_t i
    cdef int turn
    memset(places, 0, sizeof(places))
    for i in range(n):
        memcpy(&bits, values + i, 4)
        for turn in range(3):
            places[turn][falling_digit(bits, turn)] += 1
    for turn in range(3):
        total = 0
        for digit in range(DIGITS):
            count = places[turn][digit]
            places[turn][digit] = total
            total += count
        for i in range(n):
            memcpy(&bits, values + i, 4)
            digit = falling_digit(bits, turn)
            memcpy(room + places[turn][digit], &bits, 4)
            places[turn][digit] += 1
        values, room = room, values
    return values


cdef int64_t at_least(const Candidates *c, float floor, float *out) noexcept nogil:
    # Copies those logits, and returns their number.
    cdef const float *x = c.logits
    cdef int64_t first, i, n = 0
    for first from 0 <= first < c.n by STRETCH:
        if first + STRETCH > c.n or not largest(x + first, STRETCH) < floor:
            for i in range(first, min(first + STRETCH, c.n)):
                out[n] = x[i]
                n += x[i] >= floor
    return n


cdef void keep_down_to(Candidates *c, float floor, int64_t n_equal) noexcept nogil:
    # Keeps the logits above the floor, and the first `n_equal` that are at it.
    cdef int64_t first, i, n = 0
    cdef float logit
    cdef bint is_equal
    for first from 0 <= first < c.n by STRETCH:
        if first + STRETCH > c.n or not largest(c.logits + first, STRETCH) < floor:
            for i in range(first, min(first + STRETCH, c.n)):
                logit = c.logits[i]
                c.own_ids[n], c.own_logits[n] = id_at(c, i), logit
                is_equal = (logit == floor) & (n_equal > 0)
                n_equal -= is_equal
                n += (logit > floor) | is_equal
    c.n, c.ids, c.logits = n, c.own_ids, c.own_logits


cdef void keep_first(Candidates *c, const float *ranked, int64_t count) noexcept nogil:
    cdef int64_t n_above = count - 1
    while n_above and ranked[n_above - 1] == ranked[count - 1]:
        n_above -= 1
    keep_down_to(c, ranked[count - 1], count - n_above)


cdef void keep_best(Candidates *c, int64_t count) noexcept nogil:
    # At least `count` logits reach the `count`th best of some blocks' maxima, so none below that
    # needs sorting.
    if count >= c.n:
        return
    cdef int64_t size = max(c.n // (4 * count) // LANES * LANES, <int64_t>LANES), block
    cdef float floor = -INFINITY
    if c.n // size >= count:
        for block in range(c.n // size):
            c.spare[0][block] = largest(c.logits + block * size, size)
        floor = sort_falling(c.spare[0], c.spare[1], c.n // size)[count - 1]
    keep_first(c, sort_falling(c.spare[0], c.spare[1], at_least(c, floor, c.spare[0])), count)


cdef void write_weights(const float *logits, int64_t n, float top, float *out) noexcept nogil:
    cdef int64_t i
    for i from 0 <= i < n by LANES:
        vstore_n(out + i, vexp(vsub(vload_n(logits + i, n - i), vsplat(top))), n - i)


cdef inline bint passes(double total, double goal, bint or_reaches) noexcept nogil:
    return total >= goal if or_reaches else total > goal


cdef int64_t passing(
    const float *weights, int64_t n, double share, bint or_reaches, float *sums
) noexcept nogil:
    # The index at which the running total passes this share of the weights. The search goes by
    # blocks first, since a running total of every weight would cost more than the rest of a draw.
    cdef int64_t block, i, n_blocks = pieces(n, BLOCK)
    cdef double total = 0, before = 0, goal
    for block in range(n_blocks):
        i = block * BLOCK
        sums[block] = weights[i] + pairwise_sum(weights + i + 1, min(<int64_t>BLOCK, n - i) - 1)
        total += sums[block]
    goal, block = share * total, 0
    while block + 1 < n_blocks and not passes(before + sums[block], goal, or_reaches):
        before += sums[block]
        block += 1
    share = min((goal - before) / (before + sums[block] - before), 1 - 2.0**-52)
    weights, n, total = weights + block * BLOCK, min(<int64_t>BLOCK, n - block * BLOCK), 0
    for i in range(n):
        total += weights[i]
    goal, total, i = share * total, weights[0], 0
    while i + 1 < n and not passes(total, goal, or_reaches):
        i += 1
        total += weights[i]
    return block * BLOCK + i


cdef void keep_nucleus(Candidates *c, double p, int64_t min_keep) noexcept nogil:
    cdef float top = largest(c.logits, c.n)
    write_weights(c.logits, c.n, top, c.spare[0])
    cdef double total = pairwise_sum(<const float *>c.spare[0], c.n)
    # The tokens below this floor hold less than 1 - p between them, so need no sorting.
    cdef int64_t n = at_least(c, <float>(top + log(total * (1 - p) / c.n / 2)), c.spare[0])
    cdef const float *ranked = sort_falling(c.spare[0], c.spare[1], n)
    write_weights(ranked, n, top, c.spare[0])
    cdef double share = min(p * total / pairwise_sum(<const float *>c.spare[0], n), 1)
    cdef int64_t count = passing(c.spare[0], n, share, True, c.spare[2]) + 1
    if count < min_keep:
        keep_best(c, min_keep)
    else:
        keep_first(c, ranked, count)


cdef void keep_likely(Candidates *c, double p, int64_t min_keep) noexcept nogil:
    cdef float floor = largest(c.logits, c.n) + <float>log(p)
    if at_least(c, floor, c.spare[0]) < min_keep:
        keep_best(c, min_keep)
    else:
        keep_down_to(c, floor, c.n)


cdef void divide(Candidates *c, double temperature) noexcept nogil:
    # Where the result would not be finite, only the best is kept.
    cdef float divisor = <float>temperature
    cdef float *scaled = c.spare[0]
    cdef const float *x = c.logits
    cdef int64_t i
    for i in range(c.n):
        scaled[i] = x[i] / divisor
    if isfinite(largest(scaled, c.n)):
        c.spare[0] = c.own_logits
        c.logits = c.own_logits = scaled
    else:
        keep_best(c, 1)


cdef int64_t index_of(const Candidates *c, int64_t token) noexcept nogil:
    # Or -1.
    cdef int64_t low = 0, high = c.n, middle
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if id_at(c, middle) < token else (low, middle)
    return low if low < c.n and id_at(c, low) == token else -1


cdef void adjust(Candidates *c, const Filter *step) noexcept nogil:
    # Penalties or biases. A logit stays within float32, unless it is ruled out.
    cdef int64_t i, at
    cdef double logit, number
    if c.logits != c.own_logits:
        c.logits = <float *>memcpy(c.own_logits, c.logits, c.n * sizeof(float))
    for i in range(step.count):
        at, number = index_of(c, <int64_t>step.pairs[2 * i]), step.pairs[2 * i + 1]
        if at < 0:
            continue
        logit = c.logits[at]
        if step.kind == BIAS:
            logit += number
        else:
            logit = logit / step.value if logit > 0 else logit * step.value
            logit = logit - number * step.frequency - step.presence
        c.own_logits[at] = <float>(logit if logit == -INFINITY else min(max(logit, -3e38), 3e38))


cdef int64_t drawn(const Draw *draw, char *scratch) noexcept nogil:
    cdef Candidates c = candidates_in(draw.logits, draw.ids, draw.n, scratch)
    cdef float top = largest(c.logits, c.n)
    cdef const Filter *step
    cdef int64_t i
    if not isfinite(top):
        return NOT_FINITE
    if draw.filters == NULL:
        keep_down_to(&c, top, 1)
        return c.ids[0]
    for i in range(draw.n_filters):
        step = draw.filters + i
        if step.kind == TEMPERATURE:
            divide(&c, step.value)
        elif step.kind == TOP_K:
            keep_best(&c, step.count)
        elif step.kind == TOP_P:
            if step.value < 1:
                keep_nucleus(&c, step.value, step.count)
        elif step.kind == MIN_P:
            keep_likely(&c, step.value, step.count)
        else:
            adjust(&c, step)
            if not isfinite(largest(c.logits, c.n)):
                return RULED_OUT
    write_weights(c.logits, c.n, largest(c.logits, c.n), c.spare[0])
    return id_at(&c, passing(c.spare[0], c.n, draw.uniform, False, c.spare[1]))


cdef void draw_row(void *draws, int64_t row, char *scratch) noexcept nogil:
    (<Draw *>draws)[row].token = drawn(<Draw *>draws + row, scratch)


cdef void select_row(void *given, int64_t row, char *scratch) noexcept nogil:
    cdef const Selection *job = <Selection *>given
    cdef Candidates c = candidates_in(job.rows[row], NULL, job.width, scratch)
    cdef int64_t i
    if isfinite(largest(c.logits, c.n)):
        keep_best(&c, job.count)
    for i in range(job.count):
        job.out[row * job.count + i] = id_at(&c, i)


cdef inline int64_t scratch_for(int64_t width) noexcept:
    return N_ARRAYS * (width + 1) * sizeof(float)


def draw(list draws, team):
    """A token or a `Failure` for each of text/sampler_steps.py's draws."""
    cdef int64_t i, width = 0
    cdef Draw *each
    cdef Filter *step
    n_filters = sum([len(filters or ()) for _, _, filters, _ in draws])
    room = bytearray(len(draws) * sizeof(Draw) + n_filters * sizeof(Filter))
    each = <Draw *>start_of(room)
    step = <Filter *>(each + len(draws))
    for i in range(len(draws)):
        logits, ids, filters, uniform = draws[i]
        each[i] = Draw(
            <const float *>start_of(logits), <const int32_t *>start_of(ids), len(logits),
            step, len(filters or ()), uniform, 0,
        )
        if filters is None:
            each[i].filters = NULL
        width = max(width, each[i].n)
        for kind, value, count, pairs, frequency, presence in filters or ():
            step[0] = Filter(kind, value, frequency, presence, count, <double *>start_of(pairs))
            step += 1
    share_out(draw_row, each, len(draws), scratch_for(width), team)
    return [each[i].token for i in range(len(draws))]


def select(rows, int64_t width, out, team):
    """Fill int32 [rows, count] with the ids of the best logits, rising. `rows` has addresses."""
    cdef Selection job = Selection(
        <const float **>start_of(rows), width, out.shape[1], <int32_t *>start_of(out)
    )
    share_out(select_row, &job, len(rows), scratch_for(width), team)
