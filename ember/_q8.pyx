"""Kernels that read weight matrices in place: matmul, its activation blocks, and row lookup.

One token is multiplied straight from the file's layout. For more, GROUP rows at a time are
unpacked into a panel that fits the first-level cache, and every token passes over it. Both give
the sums that simd/int_tiles.h and simd/float_tile.h define.
"""
from libc.math cimport INFINITY
from libc.stdint cimport int32_t, int64_t, uint8_t, uintptr_t
from libc.string cimport memcpy, memset

from ember._simd cimport (
    BLOCK_VECTORS, FLOAT_TILE_TOKENS, GROUP, LANES, PARTS, float_tile, iadd, imax, isplat,
    lane_total, largest_magnitude, magnitude_bits, round_to_int, vadd, vf, vi, vload, vload_n, vmul,
    vsplat, vstore_n,
)
from ember._step cimport Pass, Step, out_row, pieces, rows_of, x_row


cdef extern from "simd/int_tiles.h" nogil:
    enum:
        F32
        INT_TILE_TOKENS

    ctypedef struct TokenBlock:
        float scale
        float total
        int32_t half_sum[2]

    ctypedef struct PanelBlock:
        pass

    bint is_quantized(int kind)
    int span_blocks(int kind)
    int span_bytes(int kind)
    void prefetch(uintptr_t address, int n_bytes)
    void unpack_floats(int kind, const uint8_t *p, int64_t stride, float *out)
    void first_row(int kind, const PanelBlock *panel, float *out)
    void store_levels(bint fast, TokenBlock *x, const vi *levels)
    void dot_rows(
        int kind, bint fast, const uint8_t *w, int64_t stride, int64_t blocks, const TokenBlock *x,
        float *sums,
    )
    void unpack_rows(
        int kind, bint fast, const uint8_t *w, int64_t stride, int64_t blocks, PanelBlock *panel,
        int part,
    )
    void int_tile(
        int kind, bint fast, int tokens, const PanelBlock *panel, int64_t blocks, const TokenBlock *x,
        int64_t stride, float *sums, uintptr_t ahead, int64_t ahead_step,
    )


cdef enum:
    TOP_LEVEL = 32512       # 127 * 256, so that a level splits into two signed bytes
    FAST_TOP_LEVEL = 127
    TILE_TOKENS = 128       # tokens that share one unpacking of the weights
    PANEL_BLOCKS = 16       # 19 KB; a multiple of every type's span
    PANEL_COLUMNS = 256     # 16 KB of float weights


ctypedef struct Scratch:
    PanelBlock blocks[PANEL_BLOCKS]
    float columns[PANEL_COLUMNS * GROUP]
    float sums[TILE_TOKENS * GROUP]
    # After it: room for GROUP weight rows.


cdef inline void quantize_block(bint fast, const float *x, TokenBlock *out) noexcept nogil:
    cdef vi bits = isplat(0), total
    cdef vi levels[BLOCK_VECTORS]
    cdef vf to_levels
    cdef int i, half
    for i from 0 <= i < 32 by LANES:
        bits = imax(bits, magnitude_bits(vload(x + i)))
    cdef float largest = largest_magnitude(bits), top = FAST_TOP_LEVEL if fast else TOP_LEVEL
    if <float>1e-30 <= largest < INFINITY:
        to_levels = vsplat(top / largest)
        for half in range(2):
            total = isplat(0)
            for i in range(half * PARTS, (half + 1) * PARTS):
                levels[i] = round_to_int(vmul(vload(x + i * LANES), to_levels))
                total = iadd(total, levels[i])
            out.half_sum[half] = lane_total(total)
        store_levels(fast, out, levels)
    else:
        # Too small to invert, or not finite: then the scale turns every product into NaN.
        memset(out, 0, sizeof(TokenBlock))
    out.scale = largest / top
    out.total = out.scale * <float>(out.half_sum[0] + out.half_sum[1])


cdef void quantize(const Step *step, const Pass *p, int64_t row, char *scratch) noexcept nogil:
    # out = x as TokenBlocks.
    cdef int64_t i, blocks = step.x_width // 32
    cdef const float *x = x_row(step, p, row)
    cdef TokenBlock *out = <TokenBlock *>p.buffers[step.out] + row * blocks
    for i in range(blocks):
        quantize_block(step.fast, x + 32 * i, out + i)


cdef inline int64_t bytes_before(int kind, int64_t block) noexcept nogil:
    return block // span_blocks(kind) * span_bytes(kind)


cdef void multiply_quantized(
    const Step *step, const uint8_t *w, const TokenBlock *x, int64_t tokens, Scratch *scratch
) noexcept nogil:
    # scratch.sums[tokens][GROUP] = x[tokens] times the GROUP rows at w.
    cdef int kind = step.weight_type, part
    cdef int64_t stride = step.row_bytes, blocks = step.x_width // 32, first, depth, t
    if tokens == 1:
        for part in range(PARTS):
            dot_rows(
                kind, step.fast, w + part * LANES * stride, stride, blocks, x,
                scratch.sums + part * LANES,
            )
        return

    # The next rows are fetched a little at a time, spread over all the arithmetic on these.
    cdef uintptr_t ahead = <uintptr_t>w + GROUP * stride
    cdef int64_t ahead_step = pieces(GROUP * stride, blocks * pieces(tokens, INT_TILE_TOKENS))
    memset(scratch.sums, 0, tokens * GROUP * sizeof(float))
    for first from 0 <= first < blocks by PANEL_BLOCKS:
        depth = min(<int64_t>PANEL_BLOCKS, blocks - first)
        for part in range(PARTS):
            unpack_rows(
                kind, step.fast, w + part * LANES * stride + bytes_before(kind, first), stride,
                depth, scratch.blocks, part,
            )
        for t from 0 <= t < tokens by INT_TILE_TOKENS:
            int_tile(
                kind, step.fast, min(<int64_t>INT_TILE_TOKENS, tokens - t), scratch.blocks, depth,
                x + t * blocks + first, blocks, scratch.sums + t * GROUP, ahead, ahead_step,
            )
            ahead += depth * ahead_step


cdef inline int64_t float_size(int kind) noexcept nogil:
    return 4 if kind == F32 else 2


cdef void unpack_columns(
    int kind, const uint8_t *w, int64_t stride, int64_t depth, float *out, uintptr_t ahead
) noexcept nogil:
    # out[depth][GROUP], first LANES lanes = depth columns of the LANES float rows at w.
    cdef int64_t size = float_size(kind), n_bytes = depth * size, done = 0, lane
    cdef uint8_t tail[LANES * 16]
    while done + 16 <= n_bytes:
        prefetch(ahead + done * LANES, 16 * LANES)
        unpack_floats(kind, w + done, stride, out)
        out += (4 if kind == F32 else 8) * GROUP
        done += 16
    if done < n_bytes:
        memset(tail, 0, sizeof(tail))
        for lane in range(LANES):
            memcpy(tail + 16 * lane, w + lane * stride + done, n_bytes - done)
        unpack_floats(kind, tail, 16, out)


cdef void multiply_floats(
    const Step *step, const uint8_t *w, const float *x, int64_t tokens, Scratch *scratch
) noexcept nogil:
    # As multiply_quantized, for F32, F16 and BF16 rows.
    cdef int kind = step.weight_type, part
    cdef int64_t stride = step.row_bytes, size = float_size(kind), first, depth, t
    cdef uintptr_t ahead = <uintptr_t>w + GROUP * stride
    for first from 0 <= first < step.x_width by PANEL_COLUMNS:
        depth = min(<int64_t>PANEL_COLUMNS, step.x_width - first)
        for part in range(PARTS):
            unpack_columns(
                kind, w + part * LANES * stride + first * size, stride, depth,
                scratch.columns + part * LANES, ahead,
            )
            ahead += LANES * depth * size
        for t from 0 <= t < tokens by FLOAT_TILE_TOKENS:
            float_tile(
                min(<int64_t>FLOAT_TILE_TOKENS, tokens - t), False, depth,
                x + t * step.x_width + first, step.x_width, scratch.columns, GROUP,
                scratch.sums + t * GROUP, GROUP, first == 0,
            )


cdef int64_t count_matmul(const Step *step, const Pass *p) noexcept nogil:
    return pieces(rows_of(step, p), TILE_TOKENS) * pieces(step.width, GROUP)


cdef void matmul(const Step *step, const Pass *p, int64_t tile, char *memory) noexcept nogil:
    # out = x times weight[width][x_width] transposed, plus bias. For quantized weights x is
    # TokenBlocks. A tile is GROUP weight rows by up to TILE_TOKENS tokens.
    cdef Scratch *scratch = <Scratch *>memory
    cdef int64_t n_groups = pieces(step.width, GROUP), t, i
    cdef int64_t column = tile % n_groups * GROUP, token = tile // n_groups * TILE_TOKENS
    cdef int64_t n_columns = min(<int64_t>GROUP, step.width - column)
    cdef int64_t tokens = min(<int64_t>TILE_TOKENS, rows_of(step, p) - token)
    cdef const uint8_t *w = <const uint8_t *>step.weight + column * step.row_bytes
    cdef uint8_t *padded = <uint8_t *>(scratch + 1)
    cdef vf value

    if n_columns < GROUP:  # The matrix may end where the mapping does.
        memset(padded, 0, GROUP * step.row_bytes)
        memcpy(padded, w, n_columns * step.row_bytes)
        w = padded
    for t in range(min(tokens, 16)):  # Another core may hold these lines, from reading them.
        prefetch(<uintptr_t>(out_row(step, p, token + t) + column), 1)
    if is_quantized(step.weight_type):
        multiply_quantized(
            step, w, <TokenBlock *>p.buffers[step.x] + token * (step.x_width // 32), tokens, scratch
        )
    else:
        multiply_floats(step, w, x_row(step, p, token), tokens, scratch)

    for t in range(tokens):
        for i from 0 <= i < n_columns by LANES:
            value = vload(scratch.sums + t * GROUP + i)
            if step.bias:
                value = vadd(value, vload_n(<const float *>step.bias + column + i, n_columns - i))
            vstore_n(out_row(step, p, token + t) + column + i, value, n_columns - i)


cdef void dequantize_row(
    const Step *step, int64_t index, float *out, Scratch *scratch
) noexcept nogil:
    # A stride of 0 puts the one row in every lane, so the matmul's unpacking serves here too.
    cdef int kind = step.weight_type
    cdef const uint8_t *w = <const uint8_t *>step.weight + index * step.row_bytes
    cdef int64_t first, depth, i
    for first from 0 <= first < step.width by PANEL_COLUMNS:
        depth = min(<int64_t>PANEL_COLUMNS, step.width - first)
        if is_quantized(kind):
            unpack_rows(
                kind, True, w + bytes_before(kind, first // 32), 0, depth // 32, scratch.blocks, 0
            )
            for i in range(depth // 32):
                first_row(kind, &scratch.blocks[i], out + first + 32 * i)
        else:
            unpack_columns(
                kind, w + first * float_size(kind), 0, depth, scratch.columns, <uintptr_t>w
            )
            for i in range(depth):
                out[first + i] = scratch.columns[i * GROUP]


cdef void embed_token(const Step *step, const Pass *p, int64_t row, char *scratch) noexcept nogil:
    dequantize_row(step, p.tokens[row], out_row(step, p, row), <Scratch *>scratch)


cdef void embed_position(
    const Step *step, const Pass *p, int64_t row, char *scratch
) noexcept nogil:
    dequantize_row(step, p.positions[row], out_row(step, p, row), <Scratch *>scratch)


def scratch_bytes(int64_t row_bytes):
    """What a thread needs for weights whose longest row has this size."""
    return sizeof(Scratch) + GROUP * row_bytes


TOKEN_BLOCK_BYTES = sizeof(TokenBlock)
KERNELS = {
    "quantize": (<uintptr_t>quantize, 0),
    "matmul": (<uintptr_t>matmul, <uintptr_t>count_matmul),
    "embed_token": (<uintptr_t>embed_token, 0),
    "embed_position": (<uintptr_t>embed_position, 0),
}
