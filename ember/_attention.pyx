"""Attention over a paged cache, with the same arithmetic for prefill and decode.

A page holds PAGE positions of every layer. At a layer's `offset` lie, for each KV head,
keys[PAGE / GROUP][head_dim][GROUP], so that positions fill the lanes, and then
values[PAGE][head_dim, padded to GROUP]. They are float32, or float16 if the step is `fast`.

For one query: a score is a sum over head_dim in order, times `constant`, under any soft `cap`; the
softmax subtracts the largest score and sums key k into partial sum k % GROUP; an output is a sum
over keys in order. `weight`, if any, is each head's sink: one more score, which has no value and is
added to the softmax's sum last.
A step with a `bias` is relative: a row of y has its own sink for each head, and then each head's
terms. `weight` is a table [terms][distances], the farthest first, and `bias` has those two sizes.
A scaled score goes on as an fma chain over the terms, each times its entry for the key's distance.
A step with a `bias` and no `weight` is blocked: `bias` has a count and a size. A row of y has the
numbers of so many blocks of keys, rising. The keys of other whole blocks score minus infinity.
Keys that a query cannot see never enter its sums, not even with weight zero.

A decode step has too few queries for many threads. On a long context, `attend` then takes two
waves: `score_pages` shares out the keys, and `attend` the columns of the values.
"""
from libc.math cimport INFINITY, NAN, frexp
from libc.stdint cimport int32_t, int64_t, uint16_t, uintptr_t
from libc.string cimport memcpy, memset

from ember._simd cimport (
    FLOAT_TILE_TOKENS, GROUP, LANES, PARTS, Product, float_product, group_sum,
    largest_lane, prefetch_some, store_halves, vadd, vexp, vf, vfma, vload, vload_n, vmax, vmul,
    vsoftcap, vsplat, vstore, vstore_n, vsub,
)
from ember._step cimport Pass, Step, out_row, pieces, rows_of


cdef enum:
    PAGE = 64
    MAX_QUERIES = 24        # queries that share one reading of the keys and values
    FEWEST_SPREAD = 512     # keys. For fewer, a second wave costs more than it shares out.


cdef enum Job:
    WHOLE, TO_SCORES, TO_PATTERN, FROM_PATTERN, TO_COMMON, FROM_COMMON, TO_BLOCKS


# Queries of one sequence and one KV head.
ctypedef struct Queries:
    int64_t count
    int64_t index[MAX_QUERIES]      # row * heads + head
    int64_t first[MAX_QUERIES]      # each sees keys first to end - 1; both never decrease
    int64_t end[MAX_QUERIES]
    bint streaming                  # all of one row, so memory is the limit: prefetch the cache
    bint halves                     # the cache is float16
    char **pages
    int64_t keys_at                 # bytes into a page
    int64_t values_at
    float *vectors                  # [count][vector_stride]: the queries, later the outputs
    int64_t vector_stride
    float *weights                  # [count][weight_stride], by position
    int64_t weight_stride
    int64_t page                    # the only one to score, for TO_COMMON
    int64_t column                  # the outputs' columns to compute, in whole groups
    int64_t n_columns


ctypedef struct Tiling:
    int64_t rows                    # in a tile
    int64_t heads                   # in a tile
    int64_t splits                  # tiles across the query heads of one KV head
    int64_t parts                   # tiles for the same queries


cdef inline int64_t padded(int64_t n) noexcept nogil:
    return pieces(n, GROUP) * GROUP


cdef inline int64_t value_size(bint halves) noexcept nogil:
    return 2 if halves else 4


cdef inline int64_t head_values(int64_t head_dim) noexcept nogil:
    return PAGE * (head_dim + padded(head_dim))


cdef inline int64_t weight_stride(int64_t n_keys) noexcept nogil:
    # An odd number of cache lines, so that the rows of a tile fall in different sets.
    return (pieces(n_keys, GROUP) | 1) * GROUP


cdef void put(
    const float *x, int64_t n, bint halves, char *out, int64_t spacing
) noexcept nogil:
    # out[i * spacing] = x[i], in the cache's type.
    cdef uint16_t rounded[LANES]
    cdef int64_t i, lane
    if halves:
        for i from 0 <= i < n by LANES:
            store_halves(rounded, vload_n(x + i, n - i))
            for lane in range(min(<int64_t>LANES, n - i)):
                (<uint16_t *>out)[(i + lane) * spacing] = rounded[lane]
    else:
        for i in range(n):
            (<float *>out)[i * spacing] = x[i]


cdef void store(const Step *step, const Pass *p, int64_t row, char *scratch) noexcept nogil:
    # Writes keys x and values y to the cache.
    cdef int64_t d = step.head_dim, position = p.positions[row], slot = position % PAGE, head
    cdef int64_t size = value_size(step.fast)
    cdef int64_t key_at = (slot // GROUP * GROUP * d + slot % GROUP) * size
    cdef int64_t value_at = (PAGE * d + slot * padded(d)) * size
    cdef const float *key = <float *>p.buffers[step.x] + row * step.x_width
    cdef const float *value = <float *>p.buffers[step.y] + row * step.x_width
    cdef char *cache = p.pages[row][position // PAGE] + step.offset
    for head in range(step.n_kv_heads):
        put(key + head * d, d, step.fast, cache + key_at, GROUP)
        put(value + head * d, d, step.fast, cache + value_at, 1)
        cache += head_values(d) * size


cdef inline const char *keys_from(const Queries *q, int64_t key, int64_t d) noexcept nogil:
    return q.pages[key // PAGE] + q.keys_at + key % PAGE * d * value_size(q.halves)


cdef inline const char *values_from(const Queries *q, int64_t key) noexcept nogil:
    return q.pages[key // PAGE] + q.values_at + key % PAGE * q.vector_stride * value_size(q.halves)


cdef void score_page(const Queries *q, int64_t d, int64_t page, float *weights) noexcept nogil:
    # It writes whole groups of keys.
    cdef int64_t i, n, first, end, next_key = (page + 1) * PAGE
    cdef Product product
    product.a_stride, product.c_stride = q.vector_stride, q.weight_stride
    product.b_stride, product.b_apart, product.halves = GROUP, GROUP * d, q.halves
    product.from_zero, product.ahead, product.ahead_step = True, <uintptr_t>q.vectors, 0
    if q.streaming and next_key < q.end[0]:
        prefetch_some(<uintptr_t>keys_from(q, next_key, d), PAGE * d * value_size(q.halves))
    for i from 0 <= i < q.count by FLOAT_TILE_TOKENS:
        n = min(<int64_t>FLOAT_TILE_TOKENS, q.count - i)
        first, end = max(q.first[i] // GROUP * GROUP, page * PAGE), min(q.end[i + n - 1], next_key)
        if first < end:
            product.a, product.b = q.vectors + i * q.vector_stride, keys_from(q, first, d)
            product.c = weights + i * q.weight_stride + first
            float_product(n, pieces(end - first, GROUP), d, &product)


cdef inline bint is_blocked(const Step *step) noexcept nogil:
    return step.bias and not step.weight


cdef inline const float *relative_row(
    const Step *step, const Pass *p, int64_t row, int64_t n_heads
) noexcept nogil:
    return <float *>p.buffers[step.y] + row * n_heads * (1 + <int64_t>(<float *>step.bias)[0])


cdef inline const float *sink_of(
    const Step *step, const Pass *p, int64_t query, int64_t n_heads
) noexcept nogil:
    if step.bias and step.weight:
        return relative_row(step, p, query // n_heads, n_heads) + query % n_heads
    return <const float *>step.weight + query % n_heads if step.weight else NULL


cdef void softmax(
    float *weights, int64_t first, int64_t end, float scale, const float *sink
) noexcept nogil:
    cdef int64_t start = first // GROUP * GROUP, stop = padded(end), k
    cdef vf v, top = vsplat(sink[0] if sink else -INFINITY), factor = vsplat(scale)
    cdef float total
    cdef vf sums[PARTS]
    cdef int part
    for k in range(start, first):
        weights[k] = -INFINITY
    for k in range(end, stop):
        weights[k] = -INFINITY
    for k from start <= k < stop by LANES:
        top = vmax(vmul(vload(weights + k), factor), top)
    top = vsplat(largest_lane(top))
    for part in range(PARTS):
        sums[part] = vsplat(0)
    for k from start <= k < stop by GROUP:
        for part in range(PARTS):
            v = vexp(vsub(vmul(vload(weights + k + part * LANES), factor), top))
            vstore(weights + k + part * LANES, v)
            sums[part] = vadd(sums[part], v)
    total = group_sum(sums)
    if sink:
        total += largest_lane(vexp(vsub(vsplat(sink[0]), top)))
    factor = vsplat(<float>1 / total)
    for k from start <= k < stop by LANES:
        vstore(weights + k, vmul(vload(weights + k), factor))


cdef inline void mix_keys(
    const Queries *q, int64_t i, int64_t n, int64_t first, int64_t end
) noexcept nogil:
    # Adds keys first to end - 1, all of one page, to the outputs of n queries from i on.
    cdef int64_t width = q.vector_stride, size = value_size(q.halves)
    if first >= end:
        return
    cdef Product product = Product(
        q.weights + i * q.weight_stride + first, q.weight_stride,
        values_from(q, first) + q.column * size, width, GROUP, q.halves,
        q.vectors + i * width + q.column, width, False, <uintptr_t>q.vectors, 0,
    )
    if i == 0 and q.streaming and end < q.end[0]:
        if q.n_columns == width:
            prefetch_some(<uintptr_t>values_from(q, end), PAGE * width * size)
        else:
            product.ahead = <uintptr_t>values_from(q, end) + q.column * size
            product.ahead_step = width * size
    float_product(n, q.n_columns // GROUP, end - first, &product)


cdef void mix(const Queries *q) noexcept nogil:
    # Sums the values, weighted by the pattern. The keys that all of a tile's queries see are done
    # for them together. Keys before and after those are done a query at a time, in order.
    cdef int64_t page, start, stop, i, j, n, shared_first, shared_end
    memset(q.vectors, 0, q.count * q.vector_stride * sizeof(float))
    for page in range(q.first[0] // PAGE, pieces(q.end[q.count - 1], PAGE)):
        start = page * PAGE
        stop = start + PAGE
        for i from 0 <= i < q.count by FLOAT_TILE_TOKENS:
            n = min(<int64_t>FLOAT_TILE_TOKENS, q.count - i)
            shared_first = max(q.first[i + n - 1], start)
            shared_end = max(min(q.end[i], stop), shared_first)
            for j in range(i, i + n):
                mix_keys(q, j, 1, max(q.first[j], start), min(shared_first, q.end[j], stop))
            mix_keys(q, i, n, shared_first, shared_end)
            for j in range(i, i + n):
                mix_keys(q, j, 1, shared_end, min(q.end[j], stop))


cdef void cap_scores(float *sums, int64_t first, int64_t end, const Step *step) noexcept nogil:
    # Scales the sums and caps them, in whole vectors: `score_page` has written whole groups.
    cdef int64_t k, start = first // GROUP * GROUP
    cdef vf scale = vsplat(step.constant), cap = vsplat(step.cap)
    for k from start <= k < end by LANES:
        vstore(sums + k, vsoftcap(vmul(vload(sums + k), scale), cap))


cdef void bias_scores(
    float *sums, int64_t first, int64_t end, const Step *step, const Pass *p, int64_t query
) noexcept nogil:
    # Scales the sums, and adds the bias of the keys that are near enough to have one.
    cdef int64_t n_heads = heads_of(step), n_terms = <int64_t>(<float *>step.bias)[0], j, k
    cdef int64_t n_distances = <int64_t>(<float *>step.bias)[1]
    cdef int64_t near = max(first, end - n_distances)
    cdef const float *terms = relative_row(step, p, query // n_heads, n_heads)
    cdef const float *column
    cdef vf v, scale = vsplat(step.constant)
    terms += n_heads + query % n_heads * n_terms
    for k from first <= k < near by LANES:
        vstore_n(sums + k, vmul(vload_n(sums + k, near - k), scale), near - k)
    for k from near <= k < end by LANES:
        v = vmul(vload_n(sums + k, end - k), scale)
        column = <const float *>step.weight + (n_distances - (end - k))
        for j in range(n_terms):
            v = vfma(vsplat(terms[j]), vload_n(column + j * n_distances, end - k), v)
        vstore_n(sums + k, v, end - k)


cdef void drop_blocks(
    float *sums, float dropped, const Step *step, const Pass *p, int64_t row
) noexcept nogil:
    cdef int64_t count = <int64_t>(<float *>step.bias)[0], size = <int64_t>(<float *>step.bias)[1]
    cdef const float *chosen = <float *>p.buffers[step.y] + row * count
    cdef int64_t block, k, taken = 0
    if chosen[0] != chosen[0]:
        dropped = NAN
    for block in range((p.positions[row] + 1) // size):
        if taken < count and chosen[taken] == <float>block:
            taken += 1
        else:
            for k in range(block * size, (block + 1) * size):
                sums[k] = dropped


cdef inline int64_t count_from(const int32_t *ranks, int64_t n, int32_t least) noexcept nogil:
    cdef int64_t i, count = 0
    for i in range(n):
        count += ranks[i] >= least
    return count


cdef void best_blocks(
    const float *sums, int64_t stride, int64_t end, const Step *step, int32_t *ranks, float *out
) noexcept nogil:
    # From one row's sums, [heads][stride]. No block's score is negative, so their bits rank them.
    cdef int64_t size = <int64_t>(<float *>step.bias)[1], n_blocks = end // size
    cdef int64_t n_heads = heads_of(step), block, head, taken = 0, n_ties
    cdef int32_t least = 0, bit
    cdef float score, term
    for block in range(step.width):
        out[block] = block
    if n_blocks <= step.width:
        return
    for block in range(n_blocks):
        score = 0
        for head in range(n_heads):
            term = sums[head * stride + (block + 1) * size - 1]
            score += <float>0 if term < 0 else term
        if score != score:
            for taken in range(step.width):
                out[taken] = NAN
            return
        memcpy(ranks + block, &score, sizeof(float))
    for bit in range(30, -1, -1):
        if count_from(ranks, n_blocks, least | 1 << bit) >= step.width:
            least |= 1 << bit
    n_ties = step.width - count_from(ranks, n_blocks, least + 1)
    for block in range(n_blocks):
        n_ties -= ranks[block] == least
        if ranks[block] > least or (ranks[block] == least and n_ties >= 0):
            out[taken] = block
            taken += 1


cdef void write_scores(
    const float *sums, int64_t first, int64_t end, float scale, const Pass *p, float *out
) noexcept nogil:
    cdef int64_t k
    for k in range(p.n_keys):
        out[k] = sums[k] * scale if first <= k < end else <float>-INFINITY


cdef void attend_queries(Job job, const Step *step, const Pass *p, const Queries *q) noexcept nogil:
    cdef int64_t i, d = step.head_dim, first, seen, page
    cdef const float *x = <float *>p.buffers[step.x]
    cdef float *out = <float *>p.buffers[step.out]
    cdef float *weights
    cdef float *common = <float *>p.common
    cdef float scale = 1 if step.cap or (step.bias and step.weight) else step.constant
    cdef bint is_scored = job == FROM_COMMON or (job == TO_BLOCKS and is_spread(step, p))
    if job != FROM_PATTERN and not is_scored:
        for i in range(q.count):
            memcpy(q.vectors + i * q.vector_stride, x + q.index[i] * d, d * sizeof(float))
        if job == TO_COMMON:  # The queries are consecutive heads of one row.
            score_page(q, d, q.page, common + q.index[0] * q.weight_stride)
            return
        for page in range(q.first[0] // PAGE, pieces(q.end[q.count - 1], PAGE)):
            score_page(q, d, page, q.weights)
    if job == TO_BLOCKS:  # A row's ranks overwrite sums that have been read.
        for i from 0 <= i < q.count by heads_of(step):
            weights = q.weights + i * q.weight_stride
            best_blocks(
                common + q.index[i] * q.weight_stride if is_scored else weights, q.weight_stride,
                q.end[i], step, <int32_t *>weights, out_row(step, p, q.index[i] // heads_of(step)),
            )
        return
    for i in range(q.count):
        weights = q.weights + i * q.weight_stride
        first = q.first[i]
        seen = (q.end[i] - first) * sizeof(float)
        if job == FROM_COMMON:
            memcpy(weights + first, common + q.index[i] * q.weight_stride + first, seen)
        if step.cap:
            cap_scores(weights, first, q.end[i], step)
        elif is_blocked(step):
            drop_blocks(weights, -INFINITY, step, p, q.index[i] // heads_of(step))
        elif step.bias:
            bias_scores(weights, first, q.end[i], step, p, q.index[i])
        if job == TO_SCORES:
            write_scores(weights, first, q.end[i], scale, p, out + q.index[i] * p.n_keys)
        elif job == FROM_PATTERN:
            memcpy(weights + first, x + q.index[i] * p.n_keys + first, seen)
        else:
            softmax(weights, first, q.end[i], scale, sink_of(step, p, q.index[i], heads_of(step)))
        if job == TO_PATTERN:
            memset(out + q.index[i] * p.n_keys, 0, p.n_keys * sizeof(float))
            memcpy(out + q.index[i] * p.n_keys + first, weights + first, seen)
    if job != TO_SCORES and job != TO_PATTERN:
        mix(q)
        for i in range(q.count):
            memcpy(
                out + q.index[i] * d + q.column, q.vectors + i * q.vector_stride + q.column,
                min(q.n_columns, d - q.column) * sizeof(float),
            )


cdef inline int64_t heads_of(const Step *step) noexcept nogil:
    # At least one of x and out is [heads][head_dim]. The other may be scores or a pattern, whose
    # width counts only the heads, and so is the smaller. A blocked step's x is its queries.
    return (step.x_width if is_blocked(step) else max(step.width, step.x_width)) // step.head_dim


cdef inline bint is_spread(const Step *step, const Pass *p) noexcept nogil:
    cdef int64_t n_keys = min(p.n_keys, step.window) if step.window > 0 else p.n_keys
    return n_keys >= FEWEST_SPREAD and rows_of(step, p) * heads_of(step) < 2 * p.threads


cdef inline Tiling tiling_of(Job job, const Step *step, const Pass *p) noexcept nogil:
    # Few rows get small tiles, so that every thread has one. `sharing` heads have one KV head.
    cdef int64_t rows = max(rows_of(step, p), 1), sharing = heads_of(step) // step.n_kv_heads
    cdef int64_t groups = pieces(step.head_dim, GROUP), n_caches = rows * step.n_kv_heads
    cdef Tiling tiling
    tiling.parts = pieces(p.n_keys, PAGE) if job == TO_COMMON else 1
    if job == FROM_COMMON:
        tiling.parts = pieces(groups, pieces(groups, pieces(2 * p.threads, n_caches)))
    cdef int64_t splits = 1 if job == TO_BLOCKS else pieces(p.threads, n_caches * tiling.parts)
    tiling.heads = pieces(sharing, max(pieces(sharing, MAX_QUERIES), splits))
    tiling.splits = pieces(sharing, tiling.heads)
    tiling.rows = max(1, min(MAX_QUERIES // tiling.heads, rows // (2 * p.threads)))
    return tiling


cdef inline int64_t count_of(Job job, const Step *step, const Pass *p) noexcept nogil:
    cdef Tiling tiling = tiling_of(job, step, p)
    return pieces(rows_of(step, p), tiling.rows) * step.n_kv_heads * tiling.splits * tiling.parts


cdef int64_t count_tiles(const Step *step, const Pass *p) noexcept nogil:
    return count_of(WHOLE, step, p)


cdef int64_t count_pages(const Step *step, const Pass *p) noexcept nogil:
    return count_of(TO_COMMON, step, p) if is_spread(step, p) else 0


cdef int64_t count_attend(const Step *step, const Pass *p) noexcept nogil:
    return count_of(FROM_COMMON if is_spread(step, p) else WHOLE, step, p)


cdef int64_t count_choices(const Step *step, const Pass *p) noexcept nogil:
    return count_of(TO_BLOCKS, step, p)


cdef void attend_tile(
    Job job, const Step *step, const Pass *p, int64_t index, char *scratch
) noexcept nogil:
    cdef Tiling tiling = tiling_of(job, step, p)
    cdef int64_t tile = index // tiling.parts, part = index % tiling.parts
    cdef int64_t d = step.head_dim, n_heads = heads_of(step), sharing = n_heads // step.n_kv_heads
    cdef int64_t row_tiles = pieces(rows_of(step, p), tiling.rows), row, head
    cdef int64_t first_row = tile % row_tiles * tiling.rows
    cdef int64_t end_row = min(first_row + tiling.rows, rows_of(step, p))
    cdef int64_t kv_head = tile // row_tiles // tiling.splits
    cdef int64_t first_head = kv_head * sharing + tile // row_tiles % tiling.splits * tiling.heads
    cdef int64_t end_head = min(first_head + tiling.heads, (kv_head + 1) * sharing)
    cdef Queries q
    q.count = 0
    q.halves = step.fast
    q.keys_at = step.offset + kv_head * head_values(d) * value_size(q.halves)
    q.values_at = q.keys_at + PAGE * d * value_size(q.halves)
    q.vectors = <float *>scratch
    q.vector_stride = padded(d)
    q.weights = q.vectors + MAX_QUERIES * q.vector_stride
    q.weight_stride = weight_stride(p.n_keys)
    q.page, q.column, q.n_columns = part, 0, q.vector_stride
    if job == FROM_COMMON:
        q.n_columns = pieces(q.vector_stride // GROUP, tiling.parts) * GROUP
        q.column = part * q.n_columns
        q.n_columns = min(q.n_columns, q.vector_stride - q.column)
    for row in range(first_row, end_row):
        q.pages = p.pages[row]
        for head in range(first_head, end_head):
            q.index[q.count] = row * n_heads + head
            q.end[q.count] = p.n_keys if step.window < 0 else p.positions[row] + 1
            q.first[q.count] = max(0, q.end[q.count] - step.window) if step.window > 0 else 0
            q.count += 1
        if (
            row + 1 == end_row
            or p.pages[row + 1] != q.pages
            or p.positions[row + 1] != p.positions[row] + 1
        ):
            q.streaming = q.count == end_head - first_head
            attend_queries(job, step, p, &q)
            q.count = 0


cdef void attend(const Step *step, const Pass *p, int64_t tile, char *scratch) noexcept nogil:
    # Queries x to head outputs.
    attend_tile(FROM_COMMON if is_spread(step, p) else WHOLE, step, p, tile, scratch)


cdef void score_pages(const Step *step, const Pass *p, int64_t tile, char *scratch) noexcept nogil:
    # Queries x to the pass's common memory, as [rows][heads][weight_stride].
    attend_tile(TO_COMMON, step, p, tile, scratch)


cdef void scores(const Step *step, const Pass *p, int64_t tile, char *scratch) noexcept nogil:
    # Queries x to out[rows][heads][n_keys], before the softmax.
    attend_tile(TO_SCORES, step, p, tile, scratch)


cdef void choose_blocks(
    const Step *step, const Pass *p, int64_t tile, char *scratch
) noexcept nogil:
    # Queries x, of one KV head and at most MAX_QUERIES in a row, to the y of a blocked step.
    attend_tile(TO_BLOCKS, step, p, tile, scratch)


cdef int64_t count_rows(const Step *step, const Pass *p) noexcept nogil:
    return rows_of(step, p)


cdef void softmax_row(const Step *step, const Pass *p, int64_t row, char *scratch) noexcept nogil:
    # Scores x to the pattern. Both are [rows][heads][n_keys], and `width` is the heads.
    cdef int64_t end = p.n_keys if step.window < 0 else p.positions[row] + 1, head, at
    cdef int64_t first = max(0, end - step.window) if step.window > 0 else 0
    cdef int64_t seen = (end - first) * sizeof(float)
    cdef const float *x = <float *>p.buffers[step.x]
    cdef float *out = <float *>p.buffers[step.out]
    cdef float *weights = <float *>scratch
    cdef const float *sink
    for head in range(step.width):
        at = (row * step.width + head) * p.n_keys
        memcpy(weights + first, x + at + first, seen)
        sink = sink_of(step, p, row * step.width + head, step.width)
        softmax(weights, first, end, step.constant, sink)
        memset(out + at, 0, p.n_keys * sizeof(float))
        memcpy(out + at + first, weights + first, seen)


cdef void drop_gradient(const Step *step, const Pass *p, int64_t row, char *scratch) noexcept nogil:
    # Blocked. Copies x, [rows][heads][n_keys], with 0 for the keys that are dropped.
    cdef int64_t size = step.width * p.n_keys, head
    cdef float *out = <float *>p.buffers[step.out] + row * size
    memcpy(out, <float *>p.buffers[step.x] + row * size, size * sizeof(float))
    for head in range(step.width):
        drop_blocks(out + head * p.n_keys, 0, step, p, row)


cdef void pattern(const Step *step, const Pass *p, int64_t tile, char *scratch) noexcept nogil:
    # Queries x to out[rows][heads][n_keys].
    attend_tile(TO_PATTERN, step, p, tile, scratch)


cdef void mix_pattern(const Step *step, const Pass *p, int64_t tile, char *scratch) noexcept nogil:
    # x[rows][heads][n_keys] to head outputs.
    attend_tile(FROM_PATTERN, step, p, tile, scratch)


cdef void log_scale(const Step *step, const Pass *p, int64_t row, char *scratch) noexcept nogil:
    # Fills out with 1 + constant * ln max(1, (position + 1) / offset). A series for 2 atanh(z) in
    # float64 stands in for the C library, whose last bit varies by platform.
    cdef int exponent, n
    cdef double ratio = max(1.0, (p.positions[row] + 1.0) / step.offset), series = 0
    cdef double mantissa = 2 * frexp(ratio, &exponent), z = (mantissa - 1) / (mantissa + 1)
    cdef int64_t i
    for n in range(33, 0, -2):
        series = series * (z * z) + 2.0 / n
    cdef double logarithm = z * series + (exponent - 1) * 0.6931471805599453
    for i in range(step.width):
        out_row(step, p, row)[i] = <float>(1 + step.constant * logarithm)


def page_values(int64_t n_kv_heads, int64_t head_dim):
    """The room that one layer takes in a page."""
    return n_kv_heads * head_values(head_dim)


def scratch_bytes(int64_t head_dim, int64_t n_keys):
    """The scratch memory that a thread needs."""
    return MAX_QUERIES * (padded(head_dim) + weight_stride(n_keys)) * sizeof(float)


def common_bytes(int64_t threads, int64_t n_keys):
    """The memory that all the threads need together."""
    return 2 * threads * weight_stride(n_keys) * sizeof(float)


PAGE_POSITIONS = PAGE
#: By a kernel's address, the kernel that must run on the same step in a wave before it.
LEADS = dict.fromkeys(
    (<uintptr_t>attend, <uintptr_t>choose_blocks),
    {"run": <uintptr_t>score_pages, "count": <uintptr_t>count_pages},
)
KERNELS = {
    "store": (<uintptr_t>store, 0),
    "log_scale": (<uintptr_t>log_scale, 0),
    "attend": (<uintptr_t>attend, <uintptr_t>count_attend),
    "choose_blocks": (<uintptr_t>choose_blocks, <uintptr_t>count_choices),
    "drop_gradient": (<uintptr_t>drop_gradient, 0),
    "scores": (<uintptr_t>scores, <uintptr_t>count_tiles),
    "softmax": (<uintptr_t>softmax_row, <uintptr_t>count_rows),
    "pattern": (<uintptr_t>pattern, <uintptr_t>count_tiles),
    "mix": (<uintptr_t>mix_pattern, <uintptr_t>count_tiles),
}
