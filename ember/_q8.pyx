"""Kernels that read quantized matrices in place: matmul, its activation blocks, and row lookup.

A few tokens are multiplied straight from the file's layout: simd/tile_table.h says how many. For
more, GROUP rows at a time are unpacked into a panel that fits the first-level cache, and every
token passes over it. Both give the sums that simd/int_dots.h defines.
"""
from libc.math cimport INFINITY
from libc.stdint cimport int32_t, int64_t, uint8_t, uintptr_t
from libc.string cimport memcpy, memset

from ember._code cimport code_of
from ember._simd cimport (
    BLOCK_VECTORS, GROUP, LANES, PARTS, iadd, imax, isplat, lane_total, largest_magnitude,
    magnitude_bits, prefetch, round_to_int, vadd, vf, vi, vload, vload_n, vmul, vsplat, vstore_n,
)
from ember._step cimport Pass, Step, out_row, pieces, rows_of, wanted_tiles, x_row
from ember._tiles cimport (
    FEW_TOKENS, INT_TILE_TOKENS, NEIGHBOURS, PACKED_COPY, STREAMS, TWIN_TOKENS, ZEN5_NEIGHBOURS,
    ZEN5_PACKED_COPY, PanelBlock, TokenBlock, direct_tokens, dot_rows, first_row, int_tile,
    is_quantized, is_zen5, made_by_intel, most_without_panel, reads_in_streams, reads_packed,
    span_blocks, span_bytes, store_levels, store_sums, takes_twins, twin_tile, unpack_rows,
)


cdef extern from "simd/dequantize.h" nogil:
    void widen_floats(int kind, const uint8_t *p, int64_t count, float *out)


cdef extern from "simd/limits.h" nogil:
    int64_t read_in_streams(const uint8_t *data, int64_t n_bytes)
    int64_t sum_products(bint fast, int64_t rounds)
    int64_t sum_float_products(int64_t rounds)


cdef extern from "simd/vector.h" nogil:
    enum:
        TOP_LEVEL
        FAST_TOP_LEVEL

    const float SMALLEST_BLOCK


cdef enum:
    TILE_TOKENS = 128       # that share an unpacking of weights; a multiple of INT_TILE_TOKENS
    PANEL_BLOCKS = 16       # 19 KB of pairs, or 11 of quads; a multiple of every type's span
    ENOUGH_TOKENS = 16      # to pay for an unpacking; a multiple of INT_TILE_TOKENS


cdef bint as_intel = made_by_intel(), as_zen5 = is_zen5()


# GROUP weight rows by up to TILE_TOKENS tokens. Only `columns` of the rows are real.
ctypedef struct Tile:
    const uint8_t *w
    bint packed                 # whether w is in a packed copy
    int64_t columns
    int64_t tokens
    int64_t first               # its first token among those that were quantized as one Tile
    int64_t n_quantized         # how many those are
    const float *bias
    float *out
    int64_t out_stride


# Tokens whose blocks are stored together.
ctypedef struct Company:
    int64_t first
    int64_t size


# For one Tile. A thread has two of these, and after them room for GROUP weight rows.
ctypedef struct Scratch:
    PanelBlock blocks[PANEL_BLOCKS]
    float sums[TILE_TOKENS * GROUP]


cdef inline void quantize_block(bint fast, const float *x, TokenBlock *out) noexcept nogil:
    cdef vi bits = isplat(0), total
    cdef vi levels[BLOCK_VECTORS]
    cdef int32_t half_sum[2]
    cdef vf to_levels
    cdef int i, half
    for i from 0 <= i < 32 by LANES:
        bits = imax(bits, magnitude_bits(vload(x + i)))
    cdef float largest = largest_magnitude(bits), top = FAST_TOP_LEVEL if fast else TOP_LEVEL
    if SMALLEST_BLOCK <= largest < INFINITY:
        to_levels = vsplat(top / largest)
        for half in range(2):
            total = isplat(0)
            for i in range(half * PARTS, (half + 1) * PARTS):
                levels[i] = round_to_int(vmul(vload(x + i * LANES), to_levels))
                total = iadd(total, levels[i])
            half_sum[half] = lane_total(total)
        store_levels(fast, out, levels)
    else:
        # Too small to invert, or not finite: then the scale turns every product into NaN.
        memset(out, 0, sizeof(TokenBlock))
        half_sum[0] = half_sum[1] = 0
    store_sums(out, largest / top, half_sum)


cdef inline Company company_of(int64_t token, int64_t n_tokens) noexcept nogil:
    # For one of a Tile's tokens.
    if n_tokens <= FEW_TOKENS:
        return Company(0, n_tokens)
    cdef int64_t first = token - token % INT_TILE_TOKENS
    return Company(first, min(<int64_t>INT_TILE_TOKENS, n_tokens - first))


cdef void quantize(const Step *step, const Pass *p, int64_t row, char *scratch) noexcept nogil:
    # out = x as TokenBlocks: for each Company of rows, [blocks][rows].
    cdef int64_t i, blocks = step.x_width // 32, token = row % TILE_TOKENS, before = row - token
    cdef Company company = company_of(token, min(<int64_t>TILE_TOKENS, rows_of(step, p) - before))
    cdef const float *x = x_row(step, p, row)
    cdef TokenBlock *out = <TokenBlock *>p.buffers[step.out] + (before + company.first) * blocks
    out += token - company.first
    for i in range(blocks):
        # Another core may hold the lines. Waiting for them would be much of this kernel's time.
        prefetch(<uintptr_t>(out + (i + 4) * company.size), sizeof(TokenBlock))
        quantize_block(step.fast, x + 32 * i, out + i * company.size)


cdef inline int64_t bytes_before(int kind, int64_t block) noexcept nogil:
    return block // span_blocks(kind) * span_bytes(kind)


cdef inline void write_out(
    const Tile *tile, const Scratch *scratch, int64_t first, int64_t count
) noexcept nogil:
    # Called for a few tokens at a time, so that arithmetic goes on while their lines are fetched.
    cdef int64_t t, i
    cdef vf value
    for t in range(first, first + count):
        for i from 0 <= i < tile.columns by LANES:
            value = vload(scratch.sums + t * GROUP + i)
            if tile.bias:
                value = vadd(value, vload_n(tile.bias + i, tile.columns - i))
            vstore_n(tile.out + t * tile.out_stride + i, value, tile.columns - i)


cdef void multiply_directly(
    const Step *step, const Tile *tile, const TokenBlock *x, Scratch *scratch
) noexcept nogil:
    cdef int neighbours = ZEN5_NEIGHBOURS if as_zen5 else NEIGHBOURS
    cdef int copy = ZEN5_PACKED_COPY if as_zen5 else PACKED_COPY
    cdef int kind = step.weight_type, part, layout = copy if tile.packed else neighbours
    cdef int64_t t = 0, count = tile.tokens
    if count > direct_tokens(kind, tile.packed):
        count = pieces(count, 2)
    while count:
        for part in range(PARTS):
            dot_rows(
                kind, code_of(step), step.fast, count, layout, tile.w, step.row_bytes, part,
                step.x_width // 32, x + t, tile.tokens, scratch.sums + t * GROUP,
            )
        t += count
        count = tile.tokens - t
    write_out(tile, scratch, 0, tile.tokens)


cdef void multiply_by_panels(
    const Step *step, const Tile *tiles, int n_tiles, const TokenBlock *x, Scratch *scratch
) noexcept nogil:
    # One tile, or twins: two with the same tokens and consecutive groups of rows.
    cdef int kind = step.weight_type, part, i
    cdef int64_t stride = step.row_bytes, blocks = step.x_width // 32, first, depth, t, count
    cdef int64_t tokens = tiles.tokens, most = TWIN_TOKENS if n_tiles == 2 else INT_TILE_TOKENS
    cdef Company company
    cdef const TokenBlock *own
    # The next rows are fetched a little at a time, spread evenly over all the work on these.
    # Unpacking one part takes about as long as a token.
    cdef uintptr_t ahead = <uintptr_t>tiles.w + n_tiles * GROUP * stride
    cdef const uint8_t *w
    cdef int64_t share = pieces(n_tiles * GROUP * stride, blocks * (tokens + n_tiles * PARTS))
    for i in range(n_tiles):
        memset(scratch[i].sums, 0, tokens * GROUP * sizeof(float))
    for first from 0 <= first < blocks by PANEL_BLOCKS:
        depth = min(<int64_t>PANEL_BLOCKS, blocks - first)
        for i in range(n_tiles):
            w = tiles[i].w + (GROUP if tiles[i].packed else 1) * bytes_before(kind, first)
            for part in range(PARTS):
                unpack_rows(
                    kind, code_of(step), step.fast, tiles[i].packed, w, stride, part, depth,
                    scratch[i].blocks, ahead, share,
                )
                ahead += depth * share
        for t from 0 <= t < tokens by most:
            count, company = min(most, tokens - t), company_of(tiles.first + t, tiles.n_quantized)
            own = x + company.first * blocks + first * company.size
            own += tiles.first + t - company.first
            if n_tiles == 2:
                twin_tile(
                    kind, step.fast, count, scratch[0].blocks, scratch[1].blocks, depth, own,
                    company.size, scratch[0].sums + t * GROUP, scratch[1].sums + t * GROUP, ahead,
                    count * share,
                )
            else:
                int_tile(
                    kind, step.fast, count, scratch.blocks, depth, own, company.size,
                    scratch.sums + t * GROUP, ahead, count * share,
                )
            ahead += depth * count * share
            if first + depth == blocks:
                for i in range(n_tiles):
                    write_out(tiles + i, scratch + i, t, count)


cdef void multiply_in_streams(
    const Step *step, const Pass *p, int64_t index, int64_t run
) noexcept nogil:
    # The weight rows are cut into LANES runs of `run` rows, one for each lane. Piece `index` of the
    # work takes PARTS consecutive rows from every run.
    cdef float sums[FEW_TOKENS * GROUP]
    cdef const float *bias = <const float *>step.bias
    cdef float total
    cdef int64_t first, t, lane, row, tokens = rows_of(step, p)
    for first in range(index * PARTS, (index + 1) * PARTS):
        dot_rows(
            step.weight_type, code_of(step), step.fast, tokens, STREAMS,
            <const uint8_t *>step.weight + first * step.row_bytes, run * step.row_bytes, 0,
            step.x_width // 32, <TokenBlock *>p.buffers[step.x], tokens, sums,
        )
        for t in range(tokens):
            for lane in range(LANES):
                row, total = first + lane * run, sums[t * GROUP + lane]
                out_row(step, p, t)[row] = total + bias[row] if bias else total


cdef inline Tile tile_at(
    const Step *step, const Pass *p, int64_t token, int64_t most, int64_t column, uint8_t *padded
) noexcept nogil:
    # The last group of a matrix may lack rows, and is then copied to `padded`.
    cdef Tile tile
    tile.w = <const uint8_t *>step.weight + column * step.row_bytes
    tile.columns = min(<int64_t>GROUP, step.width - column)
    tile.tokens, tile.first = min(most, rows_of(step, p) - token), token % TILE_TOKENS
    tile.n_quantized = min(<int64_t>TILE_TOKENS, rows_of(step, p) - token + tile.first)
    tile.bias = <const float *>step.bias + column if step.bias else NULL
    tile.out = out_row(step, p, token) + column
    tile.out_stride = step.width
    tile.packed = step.packed != 0 and tile.columns == GROUP
    tile.packed &= reads_packed(step.weight_type, tile.n_quantized)
    if tile.packed:
        tile.w = <const uint8_t *>step.packed + column * step.row_bytes

    if tile.columns < GROUP:  # The matrix may end where the mapping does.
        memset(padded, 0, GROUP * step.row_bytes)
        memcpy(padded, tile.w, tile.columns * step.row_bytes)
        tile.w = padded
    prefetch(<uintptr_t>tile.out, 1)  # Another core may still hold this line of the output.
    return tile


cdef inline bint has_twins(const Step *step, const Pass *p) noexcept nogil:
    cdef int64_t rows = rows_of(step, p), n_tiles = pieces(rows, TILE_TOKENS) * step.width // GROUP
    return as_zen5 and takes_twins(step.weight_type, rows, n_tiles, p.threads)


cdef inline int64_t count_across(const Step *step, bint twins) noexcept nogil:
    return pieces(step.width, 2 * GROUP) if twins else pieces(step.width, GROUP)


cdef inline int64_t tile_tokens(const Step *step, const Pass *p) noexcept nogil:
    cdef int64_t most = TILE_TOKENS, across = pieces(step.width, GROUP)
    while most > ENOUGH_TOKENS and pieces(rows_of(step, p), most) * across < wanted_tiles(p):
        most //= 2
    return most


cdef int64_t count_matmul(const Step *step, const Pass *p) noexcept nogil:
    return pieces(rows_of(step, p), tile_tokens(step, p)) * count_across(step, has_twins(step, p))


cdef void matmul(const Step *step, const Pass *p, int64_t index, char *memory) noexcept nogil:
    # out = x times weight[width][x_width] transposed, plus bias. x is TokenBlocks.
    cdef Scratch *scratch = <Scratch *>memory
    # How many groups may be read in streams. It is odd, so that the streams fall in different sets
    # of the cache. The groups left over are read as neighbouring rows.
    cdef int64_t n_streamed = (step.width // GROUP - 1) | 1, n_rows = rows_of(step, p)
    cdef bint has_copy = step.packed != 0
    if index < n_streamed and reads_in_streams(step.weight_type, n_rows, has_copy, as_intel):
        multiply_in_streams(step, p, index, n_streamed * PARTS)
        return

    cdef bint twins = has_twins(step, p)
    cdef int64_t columns = 2 * GROUP if twins else GROUP, n_across = count_across(step, twins)
    cdef int64_t most = tile_tokens(step, p)
    cdef int64_t column = index % n_across * columns, token = index // n_across * most
    cdef int i, n_tiles = pieces(min(columns, step.width - column), GROUP)
    cdef Tile tiles[2]
    for i in range(n_tiles):
        tiles[i] = tile_at(step, p, token, most, column + i * GROUP, <uint8_t *>(scratch + 2))
    cdef TokenBlock *x = <TokenBlock *>p.buffers[step.x]
    x += (token - tiles[0].first) * (step.x_width // 32)
    cdef int64_t most_direct = most_without_panel(step.weight_type, tiles[0].packed)
    if n_tiles == 1 and tiles[0].n_quantized <= most_direct:
        multiply_directly(step, tiles, x, scratch)
    else:
        multiply_by_panels(step, tiles, n_tiles, x, scratch)


cdef void dequantize_row(
    const Step *step, int64_t index, float *out, Scratch *scratch
) noexcept nogil:
    # A stride of 0 puts the one row in every lane, so the matmul's unpacking serves here too.
    cdef int kind = step.weight_type
    cdef const uint8_t *w = <const uint8_t *>step.weight + index * step.row_bytes
    cdef int64_t first, depth, i, blocks = step.width // 32
    if not is_quantized(kind):
        widen_floats(kind, w, step.width, out)
        return
    for first from 0 <= first < blocks by PANEL_BLOCKS:
        depth = min(<int64_t>PANEL_BLOCKS, blocks - first)
        unpack_rows(
            kind, code_of(step), True, False, w + bytes_before(kind, first), 0, 0, depth,
            scratch.blocks, <uintptr_t>w, 0,
        )
        for i in range(depth):
            first_row(kind, &scratch.blocks[i], out + 32 * (first + i))


cdef void embed_token(const Step *step, const Pass *p, int64_t row, char *scratch) noexcept nogil:
    dequantize_row(step, p.tokens[row], out_row(step, p, row), <Scratch *>scratch)


cdef void embed_position(
    const Step *step, const Pass *p, int64_t row, char *scratch
) noexcept nogil:
    dequantize_row(step, p.positions[row], out_row(step, p, row), <Scratch *>scratch)


def scratch_bytes(int64_t row_bytes):
    """The scratch memory that a thread needs for weights whose longest row has this size."""
    return 2 * sizeof(Scratch) + GROUP * row_bytes


def choose_tiles(bint intel, bint zen5):
    """Choose the tiles of certain CPUs, so that tests run them all. Returns the choice before."""
    global as_intel, as_zen5
    before = as_intel, as_zen5
    as_intel, as_zen5 = intel, zen5
    return before


def read_memory(uintptr_t address, int64_t n_bytes):
    """Read memory as fast as one thread can, without the GIL. Returns how many bytes."""
    with nogil:
        n_bytes = read_in_streams(<const uint8_t *>address, n_bytes)
    return n_bytes


def multiply_add(bint quantized, bint fast, int64_t rounds):
    """Sum products as fast as one thread can, without the GIL. Returns how many."""
    cdef int64_t n_products
    with nogil:
        n_products = sum_products(fast, rounds) if quantized else sum_float_products(rounds)
    return n_products


TOKEN_BLOCK_BYTES = sizeof(TokenBlock)
KERNELS = {
    "quantize": (<uintptr_t>quantize, 0),
    "matmul": (<uintptr_t>matmul, <uintptr_t>count_matmul),
    "embed_token": (<uintptr_t>embed_token, 0),
    "embed_position": (<uintptr_t>embed_position, 0),
}
