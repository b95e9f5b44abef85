"""The matmuls that multiply floats: of F32, F16 and BF16 weights, and backwards of any weights.

Both put some weights in a panel that stays in the cache, as [depth][lanes], and pass every token
of a tile over it. A few tokens need no panel of float weights. Each output is the one fma chain
that simd/float_tile.h defines.
"""
from libc.stdint cimport int64_t, uint8_t, uintptr_t
from libc.string cimport memcpy, memset

from ember._code cimport Code, code_of
from ember._simd cimport (
    FLOAT_TILE_TOKENS, GROUP, LANES, Product, count_float_tiles, float_product, vadd, vf, vload,
    vload_n, vstore_n,
)
from ember._step cimport Pass, Step, out_row, pieces, rows_of, wanted_tiles, x_row


cdef extern from "simd/float_rows.h" nogil:
    enum:
        DIRECT_FLOAT_TOKENS
        FURTHER_AHEAD
        RUN_BYTES

    bint made_by_intel()
    bint floats_in_streams(bint intel)
    bint takes_wide_tiles(int64_t tokens)
    int float_size(int kind)
    void dot_float_rows(
        int kind, int tokens, bint streams, const uint8_t *w, int64_t stride, int64_t depth,
        const float *x, float *sums,
    )
    void unpack_columns(
        int kind, const uint8_t *w, int64_t stride, int64_t depth, float *out, int64_t out_stride,
        uintptr_t ahead, int64_t ahead_step,
    )


cdef extern from "simd/dequantize.h" nogil:
    ctypedef struct Columns:
        const uint8_t *row
        int64_t stride
        int64_t first
        int64_t count
        Code code

    bint is_quantized(int kind)
    void dequantize_columns(int kind, Columns columns, int64_t depth, float *out, int64_t lanes)


cdef enum:
    WIDEST = 64             # lanes of a tile: FLOAT_TILE_GROUPS groups
    MOST_TOKENS = 264       # of a tile, which share an unpacking of weights
    ENOUGH_TOKENS = 24      # to pay for an unpacking. A tile has fewer only if a thread is idle.
    # 128 KB, for the second-level cache. On Zen 5, a panel that fits the first reads too little of
    # each row at a time, and passes of 12 to 52 tokens then take 1.04 to 1.2 times as long.
    PANEL_VALUES = 32768
    BACKWARD_PANEL_VALUES = 16384
    # Backwards, a tile of 64 quantized weights uses half of the cache lines that it reads. For a
    # few tokens that is most of the time, and on Zen 5 long tiles are up to 1.9 times as fast.
    FEW_TOKENS = 16
    LONGEST = 512           # lanes. FEW_TOKENS rows of those fit in `sums`.
    LONG_PANEL_VALUES = 6144  # for the first-level cache


cdef bint as_intel = made_by_intel()


# After it comes room for LANES weight rows.
ctypedef struct Scratch:
    float panel[PANEL_VALUES]
    float sums[MOST_TOKENS * WIDEST]


# A tile's outputs: `tokens` rows of `columns`, in whole groups of `lanes`.
ctypedef struct Tile:
    int64_t token
    int64_t tokens
    int64_t column
    int64_t columns
    int64_t lanes


cdef inline Tile full_tile(const Step *step, const Pass *p, int64_t narrowest) noexcept nogil:
    # Tiles shrink until every thread has some. Only its tokens and its lanes are set.
    cdef int64_t rows = max(rows_of(step, p), 1), down = pieces(rows, MOST_TOKENS)
    cdef Tile tile
    cdef bint is_tall
    tile.lanes = WIDEST if takes_wide_tiles(rows) else narrowest
    while down * pieces(step.width, tile.lanes) < wanted_tiles(p):
        is_tall = rows >= 2 * down * ENOUGH_TOKENS
        if tile.lanes > narrowest and (tile.lanes > 2 * GROUP or not is_tall):
            tile.lanes //= 2
        elif is_tall or (rows > down and down * pieces(step.width, tile.lanes) < p.threads):
            down *= 2
        else:
            break
    tile.tokens = pieces(rows, down)
    if tile.tokens >= ENOUGH_TOKENS:
        tile.tokens = pieces(tile.tokens, FLOAT_TILE_TOKENS) * FLOAT_TILE_TOKENS
    return tile


cdef inline Tile backward_tile(const Step *step, const Pass *p) noexcept nogil:
    # It has whole blocks of 32 weights.
    cdef int64_t n_across = pieces(pieces(step.width, LONGEST), p.threads) * p.threads
    cdef Tile tile = full_tile(step, p, 32)
    cdef int64_t lanes = pieces(pieces(step.width, n_across), 32) * 32
    if 0 < rows_of(step, p) <= FEW_TOKENS and lanes > WIDEST and is_quantized(step.weight_type):
        tile.tokens, tile.lanes = rows_of(step, p), lanes
    return tile


cdef inline int64_t count_tiles(const Step *step, const Pass *p, Tile full) noexcept nogil:
    return pieces(rows_of(step, p), full.tokens) * pieces(step.width, full.lanes)


cdef inline Tile tile_at(const Step *step, const Pass *p, Tile tile, int64_t index) noexcept nogil:
    # `tile` is a full one.
    cdef int64_t n_across = pieces(step.width, tile.lanes)
    tile.token, tile.column = index // n_across * tile.tokens, index % n_across * tile.lanes
    tile.tokens = min(tile.tokens, rows_of(step, p) - tile.token)
    tile.columns = min(tile.lanes, step.width - tile.column)
    tile.lanes = pieces(tile.columns, GROUP) * GROUP
    return tile


cdef inline Product product_of(
    const Step *step, const Pass *p, const Tile *tile, Scratch *scratch
) noexcept nogil:
    return Product(
        x_row(step, p, tile.token), step.x_width, &scratch.panel[0], tile.lanes, GROUP, False,
        &scratch.sums[0], tile.lanes, True, <uintptr_t>scratch, 0,
    )


cdef inline void add_panel(Product *product, const Tile *tile, int64_t depth) noexcept nogil:
    float_product(tile.tokens, tile.lanes // GROUP, depth, product)
    product.a += depth
    product.from_zero = False


cdef inline void write_out(
    const Step *step, const Pass *p, const Tile *tile, const float *sums
) noexcept nogil:
    cdef const float *bias = <const float *>step.bias + tile.column if step.bias else NULL
    cdef float *out = out_row(step, p, tile.token) + tile.column
    cdef int64_t t, i, n = tile.columns, lanes = tile.lanes, width = step.width
    cdef vf value
    for t in range(tile.tokens):
        for i from 0 <= i < n by LANES:
            value = vload(sums + t * lanes + i)
            if bias:
                value = vadd(value, vload_n(bias + i, n - i))
            vstore_n(out + t * width + i, value, n - i)


cdef inline bint is_direct(const Step *step, const Pass *p) noexcept nogil:
    return 0 < rows_of(step, p) <= DIRECT_FLOAT_TOKENS and step.row_bytes % RUN_BYTES == 0


cdef void multiply_directly(const Step *step, const Pass *p, int64_t index) noexcept nogil:
    # In streams, the rows are cut into GROUP runs, and a tile takes one row of each. Their length
    # is odd, so that they fall in different sets of the cache. The rows left over are neighbours.
    cdef int64_t run = (step.width // GROUP - 1) | 1, tokens = rows_of(step, p), t, lane, column
    cdef bint streams = index < run and floats_in_streams(as_intel)
    cdef int64_t first = index if streams else index * GROUP, apart = run if streams else 1
    cdef const float *bias = <const float *>step.bias
    cdef float sums[DIRECT_FLOAT_TOKENS * GROUP]
    cdef float total
    dot_float_rows(
        step.weight_type, tokens, streams, <const uint8_t *>step.weight + first * step.row_bytes,
        apart * step.row_bytes, step.x_width, x_row(step, p, 0), sums,
    )
    for t in range(tokens):
        for lane in range(GROUP):
            column, total = first + lane * apart, sums[t * GROUP + lane]
            out_row(step, p, t)[column] = total + bias[column] if bias else total


cdef int64_t count_matmul(const Step *step, const Pass *p) noexcept nogil:
    if is_direct(step, p):
        return pieces(step.width, GROUP)
    return count_tiles(step, p, full_tile(step, p, GROUP))


cdef void matmul(const Step *step, const Pass *p, int64_t index, char *memory) noexcept nogil:
    # out = x times weight[width][x_width] transposed, plus bias.
    cdef Tile tile
    if not is_direct(step, p):
        tile = tile_at(step, p, full_tile(step, p, GROUP), index)
    elif index < step.width // GROUP:
        multiply_directly(step, p, index)
        return
    else:
        tile = Tile(0, rows_of(step, p), index * GROUP, step.width % GROUP, GROUP)
    cdef Scratch *scratch = <Scratch *>memory
    cdef Product product = product_of(step, p, &tile, scratch)
    cdef int kind = step.weight_type
    cdef int64_t stride = step.row_bytes, size = float_size(kind), first, depth, lane
    cdef int64_t deepest = PANEL_VALUES // tile.lanes // GROUP * GROUP
    cdef int64_t whole = tile.columns // LANES * LANES
    cdef const uint8_t *w = <const uint8_t *>step.weight + tile.column * stride
    cdef uint8_t *padded = <uint8_t *>(scratch + 1)
    if whole < tile.lanes:  # The matrix may end where the mapping does.
        memset(padded, 0, LANES * stride)
        memcpy(padded, w + whole * stride, (tile.columns - whole) * stride)
    # The next tile's rows are fetched in their order, evenly over all the work on these. Unpacking
    # takes about as long as three tokens.
    cdef int64_t n_calls = count_float_tiles(tile.tokens, tile.lanes // GROUP)
    cdef int64_t n_bytes = tile.lanes * size  # of a column
    product.ahead_step = min(n_bytes * tile.tokens // (tile.tokens + 3) // n_calls, 64)
    cdef int64_t line_step = pieces(64 * (n_bytes - product.ahead_step * n_calls), n_bytes)
    product.ahead = <uintptr_t>w + tile.lanes * stride + FURTHER_AHEAD
    for first from 0 <= first < step.x_width by deepest:
        depth = min(deepest, step.x_width - first)
        for lane from 0 <= lane < tile.lanes by LANES:
            unpack_columns(
                kind, (w + lane * stride if lane < whole else padded) + first * size, stride, depth,
                scratch.panel + lane, tile.lanes, product.ahead, line_step,
            )
            product.ahead += LANES * depth * size * line_step // 64
        add_panel(&product, &tile, depth)
    write_out(step, p, &tile, scratch.sums)


cdef int64_t count_transposed(const Step *step, const Pass *p) noexcept nogil:
    return count_tiles(step, p, backward_tile(step, p))


cdef void transposed_matmul(
    const Step *step, const Pass *p, int64_t index, char *memory
) noexcept nogil:
    # out = x times weight[x_width][width].
    cdef Scratch *scratch = <Scratch *>memory
    cdef Tile tile = tile_at(step, p, backward_tile(step, p), index)
    cdef Product product = product_of(step, p, &tile, scratch)
    cdef int64_t room = LONG_PANEL_VALUES if tile.lanes > WIDEST else BACKWARD_PANEL_VALUES
    cdef int64_t deepest = room // tile.lanes, first, depth
    cdef Columns columns = Columns(
        <const uint8_t *>step.weight, step.row_bytes, tile.column, tile.columns, code_of(step)
    )
    if tile.columns < tile.lanes:
        memset(scratch.panel, 0, min(deepest, step.x_width) * tile.lanes * sizeof(float))
    for first from 0 <= first < step.x_width by deepest:
        depth = min(deepest, step.x_width - first)
        dequantize_columns(step.weight_type, columns, depth, scratch.panel, tile.lanes)
        columns.row += depth * step.row_bytes
        add_panel(&product, &tile, depth)
    write_out(step, p, &tile, scratch.sums)


def scratch_bytes(int64_t row_bytes):
    """The scratch memory that a thread needs for weights whose longest row has this size."""
    return sizeof(Scratch) + LANES * row_bytes


def choose_tiles(bint intel):
    """As in _q8.pyx."""
    global as_intel
    as_intel = intel


KERNELS = {
    "float_matmul": (<uintptr_t>matmul, <uintptr_t>count_matmul),
    "transposed_matmul": (<uintptr_t>transposed_matmul, <uintptr_t>count_transposed),
}
