/* What the tiles of the quantized matmul share. Each gives a (weight row, token) the same sum:
 *
 *     for each block, in order:
 *         sum = fma(float(exact integer dot), weight scale * token scale, sum)
 *         sum = fma(weight minimum, token total, sum)        in the types that have a minimum
 *
 * Types with two scales_per_block take the first step twice, once for each half. Q2_K takes it
 * twice too, the second time with its minimums' factors as the weights. A dot is exact, so how its
 * integers are laid out and multiplied is each level's own affair.
 *
 * Winograd's inner product is not worth its code. With AVX-512 on Zen 4 and 5 it makes the tile
 * alone 1.1 to 1.25 times as fast, but whole passes only 0.9 to 1.05, since it must widen
 * the panels. */
#pragma once
#include "unpack.h"

/* PAIRS: int16 by int16. BYTES: 8-bit levels. SPLIT: 16-bit levels as 256 * high + low. */
enum { PAIRS, BYTES, SPLIT };
#define WIDE (SPLIT_LEVELS ? SPLIT : PAIRS)

/* 32 activations of one token. `total` is scale * float(sum of all the levels).
 *
 * The tokens of one tile, or all if they are FEW_TOKENS or fewer, are stored together, as
 * [blocks][tokens]. The even levels of PAIRS come before the odd ones. A row apart, tokens can
 * collide in the first-level cache, which costs long prompts 1 to 3% on Zen 3. */
typedef struct {
    union {
        int16_t level[32];
        int8_t byte[2][32]; /* Low, then high. */
    };
    float scale, total;
    /* Sums of levels, times the offsets that need them most: see `excess`. */
    int32_t sum_by_128, half_sum_by_32[2];
} TokenBlock;

/* `half_sum` is of levels 0 to 15, and of the rest. */
INLINE void store_sums(TokenBlock *x, float scale, const int32_t half_sum[2]) {
    x->scale = scale;
    x->total = scale * (float)(half_sum[0] + half_sum[1]);
    x->sum_by_128 = 128 * (half_sum[0] + half_sum[1]);
    UNROLL for (int half = 0; half < 2; half++) x->half_sum_by_32[half] = 32 * half_sum[half];
}

INLINE void store_levels(int fast, TokenBlock *x, const vi level[BLOCK_VECTORS]) {
    if (fast) return store_bytes(x->byte[0], level);
    if (!SPLIT_LEVELS) return store_pairs(x->level, level);
    vi high[BLOCK_VECTORS], low[BLOCK_VECTORS];
    UNROLL for (int i = 0; i < BLOCK_VECTORS; i++) {
        high[i] = (level[i] + 128) >> 8;
        low[i] = level[i] - high[i] * 256;
    }
    store_bytes(x->byte[0], low);
    store_bytes(x->byte[1], high);
}

/* The k-th four bytes of the levels. */
INLINE const Word *token_word(const TokenBlock *x, int k) { return (const Word *)x->level + k; }

/* The levels that pair k of the weights meets. */
INLINE const Word *token_pair(const TokenBlock *x, int k) {
    return token_word(x, k % 2 * 8 + k / 2);
}

INLINE vi token_words(const TokenBlock *x, int first) {
    vi words;
    memcpy(&words, token_word(x, first), sizeof words);
    return words;
}

/* What weights that are `offset` too large have added to a dot. */
INLINE vi excess(int type, int offset, const TokenBlock *x, int half) {
    if (!offset) return isplat(0);
    const int halves = scales_per_block(type) == 2;
    vi sum = isplat(halves ? x->half_sum_by_32[half] : x->sum_by_128);
    if (offset == (halves ? 32 : 128)) return sum;
    KEEP_IN_REGISTER(sum); /* Otherwise GCC shifts a scalar, and is slow to spread it. */
    return halves ? sum * (offset / 32) : sum >> __builtin_ctz(128 / offset);
}

/* Q2_K's second step. `factors` are minimum_factors, and `unit` is what they multiply. */
INLINE vf add_half_minimums(vf sum, vi factors, vf unit, const TokenBlock *x) {
    const int32_t *half_sum = x->half_sum_by_32;
    vi dot_by_32 = (factors & 0xFFFF) * half_sum[0] + (factors >> 16) * half_sum[1];
    return vfma(to_float(dot_by_32 >> 5), unit * x->scale, sum);
}

#define EACH_TOKEN UNROLL for (int t = 0; t < tokens; t++)
