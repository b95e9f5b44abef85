/* Register tiles of the quantized matmul. Each gives every (weight row, token) the same sum:
 *
 *     for each block, in order:
 *         sum = fma(float(exact integer dot), weight scale * token scale, sum)
 *         sum = fma(weight minimum, token total, sum)        in the types that have a minimum
 *
 * Q6_K takes the first step twice, once for each half of the block. */
#pragma once
#include "unpack.h"

/* 32 activations of one token. `total` is scale * float(sum of all the levels). */
typedef struct {
    int16_t level[32];
    float scale, total;
    int32_t half_sum[2]; /* Of levels 0 to 15, and of the rest. */
} TokenBlock;

/* 32 weights of each of GROUP rows, unpacked. */
typedef struct {
    vi pair[16][PARTS];
    vf scale[2][PARTS], minimum[PARTS];
} PanelBlock;

INLINE vi token_pair(const TokenBlock *x, int k) {
    int32_t pair;
    memcpy(&pair, x->level + 2 * k, sizeof pair);
    return isplat(pair);
}

/* The rows of a tile are read as many short streams, which the hardware does not follow.
 * So each tile asks for the rows after its own, in file order. */
INLINE void prefetch(uintptr_t address, int bytes) {
    UNROLL for (int i = 0; i < bytes; i += 64) __builtin_prefetch((const void *)(address + i));
}

/* The exact dot products of one token's block with LANES rows, over pairs first to end - 1. */
INLINE vi dot_block(int type, const Span *span, int block, int first, int end,
                    const TokenBlock *x) {
    int32_t levels = (first < 8 ? x->half_sum[0] : 0) + (end > 8 ? x->half_sum[1] : 0);
    vi by_shift[3] = {isplat(-level_offset(type) * levels)};
    UNROLL for (int k = first; k < end; k++) {
        vi *sum = by_shift + pair_shift(type, block, k) / 4;
        *sum += dot_pairs(stored_pair(type, span, block, k), token_pair(x, k));
        KEEP_IN_REGISTER(*sum);
    }
    return by_shift[0] + (by_shift[1] >> 4) + (by_shift[2] >> 8);
}

INLINE void dot_rows_of(int type, const uint8_t *w, int64_t stride, int64_t blocks,
                        const TokenBlock *x, float *sums) {
    const int pairs = 16 / scales_per_block(type);
    const int block_bytes = LANES * span_bytes(type) / span_blocks(type);
    uintptr_t ahead = (uintptr_t)w + LANES * stride;
    vf sum = {0};
    for (const TokenBlock *end = x + blocks; x < end; w += span_bytes(type)) {
        Span span;
        UNROLL for (int block = 0; block < span_blocks(type); block++, x++, ahead += block_bytes) {
            prefetch(ahead, block_bytes);
            load_block(type, w, stride, block, &span);
            UNROLL for (int half = 0; half < scales_per_block(type); half++) {
                vi dot = dot_block(type, &span, block, half * pairs, (half + 1) * pairs, x);
                sum = vfma(to_float(dot), span_scale(type, &span, block, half) * x->scale, sum);
            }
            if (has_minimum(type))
                sum = vfma(span_minimum(type, &span, block), vsplat(x->total), sum);
        }
    }
    vstore(sums, sum);
}

/* One token against LANES whole rows, straight from the file's layout. */
static inline void dot_rows(int type, const uint8_t *w, int64_t stride, int64_t blocks,
                            const TokenBlock *x, float *sums) {
#define CASE(TYPE) case TYPE: dot_rows_of(TYPE, w, stride, blocks, x, sums); break;
    switch (type) { EACH_QUANTIZED_TYPE(CASE) }
#undef CASE
}

INLINE void unpack_rows_of(int type, const uint8_t *w, int64_t stride, int64_t blocks,
                           PanelBlock *panel, int part) {
    for (const PanelBlock *end = panel + blocks; panel < end; w += span_bytes(type)) {
        Span span;
        UNROLL for (int block = 0; block < span_blocks(type); block++, panel++) {
            load_block(type, w, stride, block, &span);
            UNROLL for (int k = 0; k < 16; k++)
                panel->pair[k][part] = true_pair(type, &span, block, k);
            UNROLL for (int half = 0; half < scales_per_block(type); half++)
                panel->scale[half][part] = span_scale(type, &span, block, half);
            if (has_minimum(type)) panel->minimum[part] = span_minimum(type, &span, block);
        }
    }
}

/* Unpacks whole spans of LANES rows into one part of a panel. */
static inline void unpack_rows(int type, const uint8_t *w, int64_t stride, int64_t blocks,
                               PanelBlock *panel, int part) {
#define CASE(TYPE) case TYPE: unpack_rows_of(TYPE, w, stride, blocks, panel, part); break;
    switch (type) { EACH_QUANTIZED_TYPE(CASE) }
#undef CASE
}

/* The 32 weights of a panel block's first row, as floats. */
INLINE void first_row(int type, const PanelBlock *panel, float *out) {
    for (int i = 0; i < 32; i++) {
        int level = ((vi16)panel->pair[i / 4 * 2 + i % 2][0])[i / 2 % 2];
        out[i] = panel->scale[i * scales_per_block(type) / 32][0][0] * (float)level;
        if (has_minimum(type)) out[i] += panel->minimum[0][0];
    }
}

INLINE void int_tile_of(int type, int tokens, const PanelBlock *panel, int64_t blocks,
                        const TokenBlock *x, int64_t stride, vf (*sums)[PARTS], uintptr_t ahead,
                        int64_t ahead_step) {
    const int pairs = 16 / scales_per_block(type);
    for (const PanelBlock *end = panel + blocks; panel < end; panel++, x++, ahead += ahead_step) {
        for (int64_t i = 0; i < ahead_step; i += 64) prefetch(ahead + i, 1);
        UNROLL for (int half = 0; half < scales_per_block(type); half++) {
            vi dot[INT_TILE_TOKENS][PARTS] = {0};
            UNROLL for (int k = half * pairs; k < (half + 1) * pairs; k++)
                UNROLL for (int t = 0; t < tokens; t++)
                    UNROLL for (int part = 0; part < PARTS; part++) {
                        vi levels = token_pair(x + t * stride, k);
                        dot[t][part] += dot_pairs(panel->pair[k][part], levels);
                        KEEP_IN_REGISTER(dot[t][part]);
                    }
            UNROLL for (int t = 0; t < tokens; t++)
                UNROLL for (int part = 0; part < PARTS; part++) {
                    const TokenBlock *token = x + t * stride;
                    vf scale = panel->scale[half][part] * token->scale;
                    vf sum = vfma(to_float(dot[t][part]), scale, sums[t][part]);
                    if (has_minimum(type))
                        sum = vfma(panel->minimum[part], vsplat(token->total), sum);
                    sums[t][part] = sum;
                }
        }
    }
}

/* Adds a panel's blocks to sums[tokens][GROUP], for up to INT_TILE_TOKENS tokens that lie
 * `stride` blocks apart. On the way it prefetches `ahead_step` bytes a block. */
static inline void int_tile(int type, int tokens, const PanelBlock *panel, int64_t blocks,
                            const TokenBlock *x, int64_t stride, float *sums, uintptr_t ahead,
                            int64_t ahead_step) {
#define TILE(TYPE, N) \
    int_tile_of(TYPE, N, panel, blocks, x, stride, (vf(*)[PARTS])sums, ahead, ahead_step)
    UNROLL for (int n = 1; n <= INT_TILE_TOKENS; n++) {
        if (n != tokens) continue;
        if (has_minimum(type)) TILE(Q4_1, n);
        else if (scales_per_block(type) == 2) TILE(Q6_K, n);
        else TILE(Q8_0, n);
    }
#undef TILE
}
