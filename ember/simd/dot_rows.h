/* Multiplies a few tokens by weight rows as they lie in the file. See int_dots.h. */
#pragma once
#include "int_dots.h"

/* Up to here, streams beat a panel: by 14% for two tokens, and 11% for four. */
#define STREAM_TOKENS (INT_TILE_TOKENS < 4 ? INT_TILE_TOKENS : 4)

/* The exact dot products of LANES rows with a few tokens, over a block or one half of it. */
INLINE void dot_block(int type, int form, int tokens, const Span *span, int block, int half,
                      const TokenBlock *x, vi dot[]) {
    const int quads = 8 / scales_per_block(type), bits = weight_bits(type);
    vi sum[STREAM_TOKENS][3]; /* By pair_shift; or of the low bytes, and of the high ones. */
    EACH_TOKEN sum[t][0] = sum[t][1] = sum[t][2] = isplat(0);
    if (form == PAIRS) {
        EACH_TOKEN sum[t][0] -= excess(type, level_offset(type), x + t, half);
        UNROLL for (int k = 2 * half * quads; k < 2 * (half + 1) * quads; k++) EACH_TOKEN {
            vi *own = sum[t] + pair_shift(type, block, k) / 4;
            *own = add_pair_dots(*own, stored_pair(type, span, block, k), token_word(x + t, k));
            KEEP_IN_REGISTER(*own);
        }
        EACH_TOKEN dot[t] = sum[t][0] + (sum[t][1] >> 4) + (sum[t][2] >> 8);
        return;
    }
    UNROLL for (int k = half * quads; k < (half + 1) * quads; k++) EACH_TOKEN {
        vi w = stored_quad(type, span, block, k), *own = sum[t];
        own[0] = add_quad_dots(bits, own[0], w, token_word(x + t, k));
        if (form == SPLIT) own[1] = add_quad_dots(bits, own[1], w, token_word(x + t, 8 + k));
        KEEP_IN_REGISTER(own[0]);
    }
    EACH_TOKEN {
        dot[t] = quad_total(bits, sum[t][0]) - excess(type, quad_offset(type), x + t, half);
        if (form == SPLIT) dot[t] += quad_total(bits, sum[t][1]) * 256;
    }
}

/* Whether the lanes of dot_rows should lie far apart, each on its own long run of rows. Several
 * streams read memory a third faster than one. Only Q8_0 waits for memory enough to gain. */
INLINE int reads_in_streams(int type) { return type == Q8_0; }

/* Neighbouring rows are many short streams, which the hardware does not follow. So they ask for
 * the rows after their own, in file order. */
INLINE void dot_rows_of(int type, int form, int tokens, const uint8_t *w, int64_t stride,
                        int64_t blocks, const TokenBlock *x, float *sums) {
    const int block_bytes = LANES * span_bytes(type) / span_blocks(type);
    uintptr_t ahead = (uintptr_t)w + LANES * stride;
    vf sum[STREAM_TOKENS];
    EACH_TOKEN sum[t] = vsplat(0);
    int odd = 0;
    for (const TokenBlock *end = x + blocks * tokens; x < end; w += span_bytes(type), odd ^= 1) {
        Span span;
        UNROLL for (int block = 0; block < span_blocks(type); block++, x += tokens) {
            if (reads_in_streams(type)) { /* A lane needs a new line every other block. */
                uintptr_t half = (uintptr_t)w + odd * (LANES / 2) * stride + 448;
                UNROLL for (int r = 0; r < LANES / 2; r++) prefetch(half + r * stride, 1);
            } else {
                prefetch(ahead, block_bytes);
                ahead += block_bytes;
            }
            load_block(type, w, stride, block, &span);
            UNROLL for (int half = 0; half < scales_per_block(type); half++) {
                vi dot[STREAM_TOKENS];
                dot_block(type, form, tokens, &span, block, half, x, dot);
                vf scale = span_scale(type, &span, block, half);
                EACH_TOKEN sum[t] = vfma(to_float(dot[t]), scale * x[t].scale, sum[t]);
            }
            if (has_minimum(type)) EACH_TOKEN sum[t] =
                vfma(span_minimum(type, &span, block), vsplat(x[t].total), sum[t]);
        }
    }
    EACH_TOKEN vstore(sums + t * GROUP, sum[t]);
}

/* sums[tokens][GROUP], first LANES lanes = whole rows, `stride` bytes apart, straight from the
 * file's layout. There is one token, or up to STREAM_TOKENS if the type reads in streams. */
static inline void dot_rows(int type, int fast, int tokens, const uint8_t *w, int64_t stride,
                            int64_t blocks, const TokenBlock *x, float *sums) {
#define DOT(TYPE, n) \
    if (fast) return dot_rows_of(TYPE, BYTES, n, w, stride, blocks, x, sums); \
    return dot_rows_of(TYPE, WIDE, n, w, stride, blocks, x, sums)
#define CASE(TYPE) case TYPE: DOT(TYPE, 1);
#define SEVERAL(n) DOT(Q8_0, n)
    if (tokens == 1) switch (type) { EACH_QUANTIZED_TYPE(CASE) }
    else WITH_CONSTANT(tokens, STREAM_TOKENS, SEVERAL)
#undef SEVERAL
#undef CASE
#undef DOT
}
