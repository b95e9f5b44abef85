"""The sums of a softmax over rows of logits, in float64. text/probabilities.py checks the arrays.

`rows` is the address of each row. `shifts` is [rows, 2]: a row's largest logit, and the log of its
sum of exponentials. A sum over a row is taken BLOCK values at a time, each by `pairwise_sum`.
"""
from libc.stdint cimport int64_t
from libc.string cimport memcpy, memset

from ember._logit_rows cimport largest, pairwise_sum
from ember._share cimport share_out, start_of


cdef extern from "simd/doubles.h" nogil:
    enum:
        DOUBLE_LANES
        EXP_STEPS
        EXP_LOWEST

    ctypedef struct vd:
        pass

    vd load_shifted(const float *x, double top, double log)
    vd dload(const double *p)
    void dstore(double *p, vd v)
    vd split_exp_below_zero(vd x, int64_t *places)
    vd divergence_term(vd share, vd p, vd q)


cdef enum:
    BLOCK = 8192
    LOOKUPS = 256   # in the table of exp at a time, in a loop of their own


ctypedef struct Shift:
    double top
    double log


ctypedef struct Rows:
    const float **rows
    Shift *shifts


ctypedef struct Job:
    Rows own
    Rows other
    int64_t width
    const double *table
    const int64_t *tokens
    const double *divisors
    void *out


cdef inline const float *in_whole_vectors(const float *x, int64_t n, float *room) noexcept nogil:
    # For up to LOOKUPS values, which may be the last that can be read.
    if n == LOOKUPS:
        return x
    memset(room, 0, LOOKUPS * sizeof(float))
    return <float *>memcpy(room, x, n * sizeof(float))


cdef void write_shares(
    const Job *job, int64_t row, int64_t first, int64_t n, double *out
) noexcept nogil:
    # It writes whole vectors.
    cdef const float *x
    cdef const double *table = job.table
    cdef Shift shift = job.own.shifts[row]
    cdef int64_t places[LOOKUPS]
    cdef float room[LOOKUPS]
    cdef int64_t at, count, i
    cdef vd logs
    for at from first <= at < first + n by LOOKUPS:
        count = min(<int64_t>LOOKUPS, first + n - at)
        x = in_whole_vectors(job.own.rows[row] + at, count, room)
        for i from 0 <= i < count by DOUBLE_LANES:
            logs = load_shifted(x + i, shift.top, shift.log)
            dstore(out + i, split_exp_below_zero(logs, places + i))
        for i in range(count):
            out[i] *= table[places[i]]
        out += count


cdef inline int64_t rank_of(const float *x, int64_t n, int64_t token) noexcept nogil:
    # From 1. Of equal logits, the lower id goes first.
    cdef int64_t i
    cdef int count = 1
    cdef float own = x[token]
    for i in range(token):
        count += x[i] >= own
    for i in range(token, n):
        count += x[i] > own
    return count


cdef void sum_row(void *given, int64_t row, char *scratch) noexcept nogil:
    cdef const Job *job = <Job *>given
    cdef int64_t first, n
    cdef double total = 0
    job.own.shifts[row] = Shift(largest(job.own.rows[row], job.width), 0)
    for first from 0 <= first < job.width by BLOCK:
        n = min(<int64_t>BLOCK, job.width - first)
        write_shares(job, row, first, n, <double *>scratch)
        total += pairwise_sum(<const double *>scratch, n)
    job.own.shifts[row].log = total
    if job.tokens:
        (<int64_t *>job.out)[row] = rank_of(job.own.rows[row], job.width, job.tokens[row])


cdef void divergence_row(void *given, int64_t row, char *scratch) noexcept nogil:
    cdef Job job = (<Job *>given)[0]
    cdef Shift own = job.own.shifts[row], other = job.other.shifts[row]
    cdef const float *x
    cdef const float *y
    cdef double *terms = <double *>scratch
    cdef double total = 0
    cdef float rooms[2][LOOKUPS]
    cdef int64_t first, n, at, count, i
    cdef vd p, q
    for first from 0 <= first < job.width by BLOCK:
        n = min(<int64_t>BLOCK, job.width - first)
        for at from 0 <= at < n by LOOKUPS:
            count = min(<int64_t>LOOKUPS, n - at)
            write_shares(&job, row, first + at, count, terms + at)
            x = in_whole_vectors(job.own.rows[row] + first + at, count, rooms[0])
            y = in_whole_vectors(job.other.rows[row] + first + at, count, rooms[1])
            for i from 0 <= i < count by DOUBLE_LANES:
                p = load_shifted(x + i, own.top, own.log)
                q = load_shifted(y + i, other.top, other.log)
                dstore(terms + at + i, divergence_term(dload(terms + at + i), p, q))
        total += pairwise_sum(<const double *>terms, n)
    (<double *>job.out)[row] = total


cdef void softmax_row(void *given, int64_t row, char *scratch) noexcept nogil:
    cdef const Job *job = <Job *>given
    cdef double *shares = <double *>scratch
    cdef int64_t first, n, i
    for first from 0 <= first < job.width by BLOCK:
        n = min(<int64_t>BLOCK, job.width - first)
        write_shares(job, row, first, n, shares)
        for i in range(n):
            (<double *>job.out)[row * job.width + first + i] = shares[i]


cdef void slope_row(void *given, int64_t row, char *scratch) noexcept nogil:
    cdef const Job *job = <Job *>given
    cdef float *out = (<float **>job.out)[row]
    cdef double *shares = <double *>scratch
    cdef double divisor = job.divisors[row]
    cdef int64_t first, n, i, token = job.tokens[row]
    for first from 0 <= first < job.width by BLOCK:
        n = min(<int64_t>BLOCK, job.width - first)
        write_shares(job, row, first, n, shares)
        for i in range(n):
            out[first + i] = <float>(-shares[i] / divisor)
        if first <= token < first + n:
            out[token] = <float>((1 - shares[token - first]) / divisor)


cdef Rows rows_at(rows, shifts) except *:
    return Rows(<const float **>start_of(rows), <Shift *>start_of(shifts))


cdef Job job_of(rows, shifts, int64_t width, table, tokens, out) except *:
    return Job(
        rows_at(rows, shifts), Rows(NULL, NULL), width, <const double *>start_of(table),
        <const int64_t *>start_of(tokens), NULL, start_of(out),
    )


def sums(rows, shifts, width, table, team, tokens, ranks):
    """Fill `shifts`, but with each sum in the place of its log. With `tokens`, also rank them."""
    cdef Job job = job_of(rows, shifts, width, table, tokens, ranks)
    share_out(sum_row, &job, len(rows), BLOCK * sizeof(double), team)


def divergences(rows, shifts, width, table, team, other_rows, other_shifts, out):
    cdef Job job = job_of(rows, shifts, width, table, None, out)
    job.other = rows_at(other_rows, other_shifts)
    share_out(divergence_row, &job, len(rows), BLOCK * sizeof(double), team)


def softmax(rows, shifts, width, table, team, out):
    cdef Job job = job_of(rows, shifts, width, table, None, out)
    share_out(softmax_row, &job, len(rows), BLOCK * sizeof(double), team)


def slopes(rows, shifts, width, table, team, tokens, divisors, out_rows):
    """The gradient of each token's log-probability over its divisor, into float32 `out_rows`."""
    cdef Job job = job_of(rows, shifts, width, table, tokens, out_rows)
    job.divisors = <const double *>start_of(divisors)
    share_out(slope_row, &job, len(rows), BLOCK * sizeof(double), team)


STEPS, LOWEST = EXP_STEPS, EXP_LOWEST
