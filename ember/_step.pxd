# What the executor hands to a kernel. Python has checked all of it: see backends/cpu/encoding.py.
from libc.stdint cimport int32_t, int64_t, uintptr_t


# One op of a lowered plan. A kernel reads the fields that its comment names. The notes here give
# each field's usual meaning. A kernel that needs other numbers borrows `offset`, `head_dim` or
# `window`, and its comment says for what.
ctypedef struct Step:
    uintptr_t run           # a Run
    uintptr_t count         # a Count; 0 for a kernel that takes one row at a time
    bint logit_rows_only
    bint fast               # 8-bit activation blocks, and a float16 cache
    int64_t out             # out, x and y index Pass.buffers
    int64_t x
    int64_t y
    int64_t width           # values in a row of out
    int64_t x_width
    int64_t offset          # first column, or a state's byte in a page or a snapshot
    uintptr_t weight        # a matrix, a vector, or RoPE's float64 angles
    int weight_type
    int64_t row_bytes
    uintptr_t packed        # the weights again, as backends/cpu/packing.py lays them out; or 0
    uintptr_t grid          # of an IQ type; or 0
    uintptr_t factor        # of an NVFP4 matrix, or of each expert's: a float; or 0
    uintptr_t bias
    int64_t head_dim        # values that go together: a head, or a norm's group
    int64_t n_kv_heads
    int64_t window          # 0: every earlier key; -1: every key of the pass
    float constant
    float cap               # a soft cap on attention's scores, or 0
    int64_t slots           # with experts: rows of out for each row of the pass; see rows_of


# The rows of one sequence in a pass, and where its recurrent states come from and go.
ctypedef struct Walk:
    const int32_t *rows     # in the order of their positions
    int64_t n_rows
    const char *before      # the states at its start, or NULL for zeros
    char *after             # where those at its end go, or NULL


# One forward pass. The rows that want logits come first, so a step that only they need
# runs on a prefix of the same buffers.
ctypedef struct Pass:
    int64_t n_rows
    int64_t n_logit_rows
    int64_t n_keys          # the highest position, plus one
    int threads
    const int32_t *tokens
    const int32_t *positions
    const Walk *walks
    int64_t n_walks
    char ***pages           # for each row, its sequence's cache pages
    char **buffers
    int64_t n_slots         # the most experts that an experiment has given a row
    char *common            # scratch memory of all the threads, from one wave to the next
    float **kept            # for each row, its record on a tape


# Does one row or tile. `scratch` belongs to the thread and is aligned to 64 bytes.
ctypedef void (*Run)(const Step *step, const Pass *p, int64_t index, char *scratch) noexcept nogil

# How many tiles a step has.
ctypedef int64_t (*Count)(const Step *step, const Pass *p) noexcept nogil

# As a Run, for work that is in no plan: see _share.pxd.
ctypedef void (*Share)(void *job, int64_t index, char *scratch) noexcept nogil


cdef inline int64_t rows_of(const Step *step, const Pass *p) noexcept nogil:
    # A value with slots has a row for each expert that a row uses. An edit may add experts.
    cdef int64_t n_rows = p.n_logit_rows if step.logit_rows_only else p.n_rows
    return n_rows * max(step.slots, p.n_slots) if step.slots else n_rows


cdef inline float *out_row(const Step *step, const Pass *p, int64_t row) noexcept nogil:
    return <float *>p.buffers[step.out] + row * step.width


cdef inline float *x_row(const Step *step, const Pass *p, int64_t row) noexcept nogil:
    return <float *>p.buffers[step.x] + row * step.x_width


cdef inline float *y_row(const Step *step, const Pass *p, int64_t row, int64_t n) noexcept nogil:
    # A row of y has n values.
    return <float *>p.buffers[step.y] + row * n


cdef inline int64_t pieces(int64_t total, int64_t size) noexcept nogil:
    return (total + size - 1) // size


cdef inline int64_t wanted_tiles(const Pass *p) noexcept nogil:
    # With fewer tiles, the threads that get one more than the others would keep those waiting.
    return 3 * p.threads if p.threads > 1 else 1
