"""Kernels of a mixture of experts: choosing them, sorting rows by expert, and summing the results.

A pair is a row and one of the experts that it uses. A value with `slots` has a row for each pair,
sorted by expert, so one expert's pairs are an ordinary batch for the matmuls of _q8 and _floats.

No count of tiles may depend on the routing: a thread that lags counts a wave's tiles when later
waves have already reused its buffers. So counts are upper bounds, and spare tiles do nothing.
"""
from libc.math cimport INFINITY, NAN, isnan
from libc.stdint cimport int32_t, int64_t, uintptr_t
from libc.string cimport memcpy, memset

from ember._simd cimport LANES, sum_of, vexp, vf, vfma, vload_n, vmul, vsplat, vstore_n, vsub
from ember._step cimport Count, Pass, Run, Step, out_row, rows_of, x_row, y_row


cdef extern from "simd/clipped_swiglu.h" nogil:
    vf vsigmoid "silu_ratio"(vf x)
    vf clipped_gate(vf x)
    vf clipped_gate_slope(vf x)
    vf clipped_gate_ratio(vf x)
    vf clipped_up(vf x)
    vf clipped_up_slope(vf x)
    vf clipped_up_ratio(vf x)


# The pairs of one expert.
ctypedef struct Batch:
    int32_t expert
    int32_t first
    int32_t size


ctypedef struct Pair:
    int32_t row
    int32_t batch
    float weight


# It is followed by Batch[n_experts], Pair[n_rows * n_experts] and int32_t[n_rows][n_experts], the
# last being each row's pairs, or -1. plan/ops/expert_steps.py reserves the room.
ctypedef struct Table:
    int32_t n_experts
    int32_t n_rows
    int32_t n_batches       # Experts without a row have none.
    int32_t n_pairs         # -1 if there were more than the buffers hold


ctypedef struct Kernel:
    Run run
    Count count


cdef Kernel quantize, matmul, float_matmul, transposed_matmul
cdef int64_t token_block_bytes


cdef inline Batch *batches_of(const Table *table) noexcept nogil:
    return <Batch *>(table + 1)


cdef inline Pair *pairs_of(const Table *table) noexcept nogil:
    return <Pair *>(batches_of(table) + table.n_experts)


cdef inline int32_t *pairs_of_row(const Table *table, int64_t row) noexcept nogil:
    cdef int64_t n = table.n_experts
    return <int32_t *>(pairs_of(table) + table.n_rows * n) + row * n


cdef void mark_best(
    const float *scores, const float *logits, int64_t n, int64_t count, char *chosen
) noexcept nogil:
    # The `count` largest scores. Of equal ones the larger logit goes first, and then the earlier.
    # A NaN counts as the largest.
    cdef int64_t i, best
    memset(chosen, 0, n)
    for _ in range(count):
        best = -1
        for i in range(n):
            if not chosen[i] and (
                best < 0
                or not (scores[i] <= scores[best] or isnan(scores[best]))
                or (scores[i] == scores[best] and logits[i] > logits[best])
            ):
                best = i
        chosen[best] = 1


cdef void find_shares(
    const Step *step, const float *logits, char *chosen, float *out
) noexcept nogil:
    # A softmax or, with a `bias`, sigmoids over their sum plus `constant`. `head_dim` is how many
    # experts a row uses, and the best are marked in `chosen`. If `offset` is not 0, the sum is over
    # those alone.
    cdef int64_t i, n = step.width
    cdef float top = logits[0], total = 0
    if step.bias:
        for i from 0 <= i < n by LANES:
            vstore_n(out + i, vsigmoid(vload_n(logits + i, n - i)), n - i)
        for i in range(n):
            out[i] = -INFINITY if logits[i] == -INFINITY else out[i] + (<float *>step.bias)[i]
        mark_best(out, logits, n, step.head_dim, chosen)
        for i from 0 <= i < n by LANES:
            vstore_n(out + i, vsigmoid(vload_n(logits + i, n - i)), n - i)
    else:
        mark_best(logits, logits, n, step.head_dim, chosen)
        for i in range(n):
            top = max(top, logits[i])
        for i from 0 <= i < n by LANES:
            vstore_n(out + i, vexp(vsub(vload_n(logits + i, n - i), vsplat(top))), n - i)
    for i in range(n):
        if step.offset and not chosen[i]:
            out[i] = 0
        total += out[i]
    total += step.constant
    for i in range(n):
        out[i] /= total


cdef void choose(const Step *step, const Pass *p, int64_t row, char *chosen) noexcept nogil:
    # From a router's logits to the weights of the experts, 0 for those not chosen.
    cdef float *out = out_row(step, p, row)
    cdef int64_t i
    find_shares(step, x_row(step, p, row), chosen, out)
    for i in range(step.width):
        if not chosen[i]:
            out[i] = 0


cdef void choose_gradient(
    const Step *step, const Pass *p, int64_t row, char *chosen
) noexcept nogil:
    # x is the logits, and y the weights' gradient. With s the shares, and u = y for the chosen
    # experts and 0 for the others: out = s * (u - s . u). For sigmoids that is the gradient of
    # their logarithms, so it is multiplied by sigmoid(-x).
    cdef const float *y = y_row(step, p, row, step.width)
    cdef float *out = out_row(step, p, row)
    cdef float mean = 0
    cdef int64_t i, n = step.width
    cdef vf slope
    find_shares(step, x_row(step, p, row), chosen, out)
    for i in range(step.width):
        if chosen[i]:
            mean += out[i] * y[i]
    for i in range(step.width):
        if out[i] != 0:
            out[i] *= y[i] - mean if chosen[i] else -mean
    if step.bias:
        for i from 0 <= i < n by LANES:
            slope = vsigmoid(vmul(vload_n(x_row(step, p, row) + i, n - i), vsplat(-1)))
            vstore_n(out + i, vmul(vload_n(out + i, n - i), slope), n - i)


cdef int64_t count_sort(const Step *step, const Pass *p) noexcept nogil:
    return rows_of(step, p) > 0


cdef void sort_pairs(const Step *step, const Pass *p, int64_t index, char *scratch) noexcept nogil:
    # x is [rows][experts] weights, and out is their Table. Each weight that is not 0 makes a pair,
    # or every weight if `offset` is not 0. `head_dim` is how many pairs a row has room for.
    cdef Table *table = <Table *>p.buffers[step.out]
    table[0] = Table(step.x_width, rows_of(step, p), 0, 0)
    cdef Pair *pairs = pairs_of(table)
    cdef int32_t expert, row, first, n_pairs = 0
    cdef float weight
    for expert in range(table.n_experts):
        first = n_pairs
        for row in range(table.n_rows):
            weight = x_row(step, p, row)[expert]
            if weight != 0 or step.offset:
                pairs[n_pairs] = Pair(row, table.n_batches, weight)
                pairs_of_row(table, row)[expert] = n_pairs
                n_pairs += 1
            else:
                pairs_of_row(table, row)[expert] = -1
        if n_pairs > first:
            batches_of(table)[table.n_batches] = Batch(expert, first, n_pairs - first)
            table.n_batches += 1
    table.n_pairs = n_pairs
    if n_pairs > table.n_rows * max(step.head_dim, p.n_slots):
        table.n_batches, table.n_pairs = 0, -1


cdef void batch_tokens(const Step *step, const Pass *p, int64_t i, char *scratch) noexcept nogil:
    # out is the Table in which each row is a pair of the expert that its token numbers, of
    # `head_dim`. The tokens do not decrease. Empty batches lie evenly between the others, so that
    # every thread's run of tiles has work.
    cdef Table *table = <Table *>p.buffers[step.out]
    cdef int32_t n_rows = rows_of(step, p), n_batches = min(<int32_t>step.head_dim, n_rows)
    cdef int32_t row, batch = 0, n_seen = 0, n_used = 1
    table[0] = Table(step.head_dim, n_rows, n_batches, n_rows)
    memset(batches_of(table), 0, n_batches * sizeof(Batch))
    for row in range(1, n_rows):
        n_used += p.tokens[row] != p.tokens[row - 1]
    for row in range(n_rows):
        if not row or p.tokens[row] != p.tokens[row - 1]:
            batch, n_seen = n_seen * n_batches // n_used, n_seen + 1
            batches_of(table)[batch] = Batch(p.tokens[row], row, 0)
        batches_of(table)[batch].size += 1
        pairs_of(table)[row] = Pair(row, batch, 1)


cdef void gather(const Step *step, const Pass *p, int64_t pair, char *scratch) noexcept nogil:
    # out[pair] = x[its row]. y is the Table, here and below.
    cdef const Table *table = <Table *>p.buffers[step.y]
    if pair < table.n_pairs:
        memcpy(
            out_row(step, p, pair), x_row(step, p, pairs_of(table)[pair].row),
            step.width * sizeof(float),
        )


cdef inline void narrow(Step *step, Pass *p, int64_t n_rows, char **buffers) noexcept nogil:
    # Turns copies of a step and a pass into a plain step of n_rows rows, with no experts, which
    # reads buffers[0] and writes buffers[1]. Another module's kernel can then run on one batch.
    step.x, step.out, step.slots, step.logit_rows_only = 0, 1, 0, False
    p.n_rows, p.buffers = n_rows, buffers


cdef void gather_blocks(
    const Step *step, const Pass *p, int64_t pair, char *scratch
) noexcept nogil:
    # As gather, but each batch is quantized. With `offset`, x already has a row for each pair.
    cdef const Table *table = <Table *>p.buffers[step.y]
    if pair >= table.n_pairs:
        return
    cdef Batch batch = batches_of(table)[pairs_of(table)[pair].batch]
    cdef int64_t member = pair - batch.first
    cdef int64_t row = pair if step.offset else pairs_of(table)[pair].row
    cdef Step own = step[0]
    cdef Pass rows = p[0]
    cdef char *buffers[2]
    # Only the row `member` is read, so the start may lie outside x.
    buffers[0] = <char *>(<uintptr_t>x_row(step, p, row) - member * step.width * sizeof(float))
    buffers[1] = p.buffers[step.out] + batch.first * (step.width // 32) * token_block_bytes
    narrow(&own, &rows, batch.size, buffers)
    quantize.run(&own, &rows, member, scratch)


cdef inline int64_t tiles_of_a_batch(Kernel kernel, const Step *step, const Pass *p) noexcept nogil:
    cdef Step own = step[0]
    cdef Pass one_row = p[0]
    narrow(&own, &one_row, 1, NULL)
    return kernel.count(&own, &one_row)


cdef inline int64_t count_batched(Kernel kernel, const Step *step, const Pass *p) noexcept nogil:
    # `head_dim` is the number of experts. There is at most one batch for each, and for each pair.
    return min(step.head_dim, rows_of(step, p)) * tiles_of_a_batch(kernel, step, p)


cdef inline void run_batched(
    Kernel kernel, int64_t x_row_bytes, const Step *step, const Pass *p, int64_t index,
    char *scratch,
) noexcept nogil:
    # Runs tile `index` of `kernel` on one batch and its expert's matrix. The tiles were counted for
    # one row, so a large batch runs several here. The matrices are `offset` bytes apart.
    cdef const Table *table = <Table *>p.buffers[step.y]
    cdef int64_t stride = tiles_of_a_batch(kernel, step, p), tile = index % stride
    if index // stride >= table.n_batches:
        return
    cdef Batch batch = batches_of(table)[index // stride]
    cdef Step own = step[0]
    cdef Pass rows = p[0]
    cdef char *buffers[2]
    buffers[0] = p.buffers[step.x] + batch.first * x_row_bytes
    buffers[1] = <char *>out_row(step, p, batch.first)
    narrow(&own, &rows, batch.size, buffers)
    own.weight += batch.expert * step.offset
    if own.factor:
        own.factor += batch.expert * sizeof(float)
    if own.bias:
        own.bias += batch.expert * step.width * sizeof(float)
    while tile < kernel.count(&own, &rows):
        kernel.run(&own, &rows, tile, scratch)
        tile += stride


cdef int64_t count_matmul(const Step *step, const Pass *p) noexcept nogil:
    return count_batched(matmul, step, p)


cdef int64_t count_floats(const Step *step, const Pass *p) noexcept nogil:
    return count_batched(float_matmul, step, p)


cdef void matmul_floats(
    const Step *step, const Pass *p, int64_t index, char *scratch
) noexcept nogil:
    run_batched(float_matmul, step.x_width * sizeof(float), step, p, index, scratch)


cdef void matmul_blocks(
    const Step *step, const Pass *p, int64_t index, char *scratch
) noexcept nogil:
    run_batched(matmul, step.x_width // 32 * token_block_bytes, step, p, index, scratch)


cdef int64_t count_transposed(const Step *step, const Pass *p) noexcept nogil:
    return count_batched(transposed_matmul, step, p)


cdef void transposed(const Step *step, const Pass *p, int64_t index, char *scratch) noexcept nogil:
    run_batched(transposed_matmul, step.x_width * sizeof(float), step, p, index, scratch)


cdef void combine(const Step *step, const Pass *p, int64_t row, char *scratch) noexcept nogil:
    # For each of the row's pairs, in the order of the experts: out = fma(weight, x[pair], out).
    cdef const Table *table = <Table *>p.buffers[step.y]
    cdef float *out = out_row(step, p, row)
    cdef const float *x
    cdef int64_t expert, pair, i, n = step.width
    cdef vf weight, total
    for i from 0 <= i < n by LANES:
        vstore_n(out + i, vsplat(NAN if table.n_pairs < 0 else 0), n - i)
    for expert in range(table.n_experts):
        pair = pairs_of_row(table, row)[expert]
        if 0 <= pair < table.n_pairs:
            x, weight = x_row(step, p, pair), vsplat(pairs_of(table)[pair].weight)
            for i from 0 <= i < n by LANES:
                total = vfma(weight, vload_n(x + i, n - i), vload_n(out + i, n - i))
                vstore_n(out + i, total, n - i)


cdef void pair_totals(const Step *step, const Pass *p, int64_t row, char *scratch) noexcept nogil:
    # out[expert] = the sum of x[pair], added as a norm's is, or 0 where there is no pair.
    cdef const Table *table = <Table *>p.buffers[step.y]
    cdef float *out = out_row(step, p, row)
    cdef int64_t expert, pair
    for expert in range(table.n_experts):
        pair = pairs_of_row(table, row)[expert]
        if 0 <= pair < table.n_pairs:
            out[expert] = sum_of(x_row(step, p, pair), step.x_width)
        else:
            out[expert] = NAN if table.n_pairs < 0 else 0


cdef void gain(const Step *step, const Pass *p, int64_t row, char *scratch) noexcept nogil:
    # out = x * weight. It may be the same buffer as x.
    cdef int64_t i, n = step.width
    cdef vf v
    for i from 0 <= i < n by LANES:
        v = vload_n(x_row(step, p, row) + i, n - i)
        v = vmul(v, vload_n(<const float *>step.weight + i, n - i))
        vstore_n(out_row(step, p, row) + i, v, n - i)


cdef enum Formula:
    GATE, UP, GATE_SLOPE, GATE_RATIO, UP_SLOPE, UP_RATIO


cdef inline void clip(Formula formula, const Step *step, const Pass *p, int64_t row) noexcept nogil:
    # out = a factor of x, or y times its slope or ratio at x. It may be the same buffer as x.
    cdef int64_t i, n = step.width
    cdef const float *y = y_row(step, p, row, n)
    cdef vf v
    for i from 0 <= i < n by LANES:
        v = vload_n(x_row(step, p, row) + i, n - i)
        if formula == GATE:
            v = clipped_gate(v)
        elif formula == UP:
            v = clipped_up(v)
        elif formula == GATE_SLOPE:
            v = vmul(clipped_gate_slope(v), vload_n(y + i, n - i))
        elif formula == GATE_RATIO:
            v = vmul(clipped_gate_ratio(v), vload_n(y + i, n - i))
        elif formula == UP_SLOPE:
            v = vmul(clipped_up_slope(v), vload_n(y + i, n - i))
        else:
            v = vmul(clipped_up_ratio(v), vload_n(y + i, n - i))
        vstore_n(out_row(step, p, row) + i, v, n - i)


cdef void gate(const Step *step, const Pass *p, int64_t row, char *scratch) noexcept nogil:
    clip(GATE, step, p, row)


cdef void up(const Step *step, const Pass *p, int64_t row, char *scratch) noexcept nogil:
    clip(UP, step, p, row)


cdef void gate_slope(const Step *step, const Pass *p, int64_t row, char *scratch) noexcept nogil:
    clip(GATE_SLOPE, step, p, row)


cdef void gate_ratio(const Step *step, const Pass *p, int64_t row, char *scratch) noexcept nogil:
    clip(GATE_RATIO, step, p, row)


cdef void up_slope(const Step *step, const Pass *p, int64_t row, char *scratch) noexcept nogil:
    clip(UP_SLOPE, step, p, row)


cdef void up_ratio(const Step *step, const Pass *p, int64_t row, char *scratch) noexcept nogil:
    clip(UP_RATIO, step, p, row)


def borrow(dict kernels, int64_t block_bytes):
    """Take the kernels that these call from the same level's other modules."""
    global quantize, matmul, float_matmul, transposed_matmul, token_block_bytes
    quantize, matmul = kernel_at(kernels["quantize"]), kernel_at(kernels["matmul"])
    float_matmul = kernel_at(kernels["float_matmul"])
    transposed_matmul = kernel_at(kernels["transposed_matmul"])
    token_block_bytes = block_bytes


cdef Kernel kernel_at(tuple addresses):
    return Kernel(<Run><uintptr_t>addresses[0], <Count><uintptr_t>addresses[1])


KERNELS = {
    "choose": (<uintptr_t>choose, 0),
    "choose_gradient": (<uintptr_t>choose_gradient, 0),
    "sort_pairs": (<uintptr_t>sort_pairs, <uintptr_t>count_sort),
    "batch_tokens": (<uintptr_t>batch_tokens, <uintptr_t>count_sort),
    "gather": (<uintptr_t>gather, 0),
    "gather_blocks": (<uintptr_t>gather_blocks, 0),
    "expert_matmul_floats": (<uintptr_t>matmul_floats, <uintptr_t>count_floats),
    "expert_matmul_blocks": (<uintptr_t>matmul_blocks, <uintptr_t>count_matmul),
    "expert_transposed": (<uintptr_t>transposed, <uintptr_t>count_transposed),
    "combine": (<uintptr_t>combine, 0),
    "pair_totals": (<uintptr_t>pair_totals, 0),
    "gain": (<uintptr_t>gain, 0),
    "clipped_gate": (<uintptr_t>gate, 0),
    "clipped_up": (<uintptr_t>up, 0),
    "clipped_gate_slope": (<uintptr_t>gate_slope, 0),
    "clipped_gate_ratio": (<uintptr_t>gate_ratio, 0),
    "clipped_up_slope": (<uintptr_t>up_slope, 0),
    "clipped_up_ratio": (<uintptr_t>up_ratio, 0),
}
