/* Register tiles of the quantized matmul. Each gives every (weight row, token) the same sum:
 *
 *     for each block, in order:
 *         sum = fma(float(exact integer dot), weight scale * token scale, sum)
 *         sum = fma(weight minimum, token total, sum)        in the types that have a minimum
 *
 * Q6_K takes the first step twice, once for each half of the block. The dot is exact, so how its
 * integers are laid out and multiplied is each level's own affair. */
#pragma once
#include "unpack.h"

/* PAIRS: int16 by int16. BYTES: 8-bit levels. SPLIT: 16-bit levels as 256 * high + low. */
enum { PAIRS, BYTES, SPLIT };
#define WIDE (SPLIT_LEVELS ? SPLIT : PAIRS)

/* Up to here, streams beat a panel: by 18% for two tokens, and 5% for four. */
#define STREAM_TOKENS 4

/* 32 activations of one token. `total` is scale * float(sum of all the levels). */
typedef struct {
    union {
        int16_t level[32];
        int8_t byte[2][32]; /* Low, then high. */
    };
    float scale, total;
    int32_t half_sum[2]; /* Of levels 0 to 15, and of the rest. */
} TokenBlock;

/* 32 weights of each of GROUP rows, unpacked. */
typedef struct {
    vf scale[2][PARTS], minimum[PARTS];
    vi word[16][PARTS]; /* 16 true pairs, or 8 stored quads. */
} PanelBlock;

/* The same of Q8_0, only transposed: it takes the room that it does in the file. */
typedef struct {
    int32_t quad[8][GROUP];
    uint16_t scale[GROUP];
} PackedBlock;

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

/* The k-th four bytes of the levels, in every lane. */
INLINE vi token_word(const TokenBlock *x, int k) {
    int32_t word;
    memcpy(&word, x->level + 2 * k, sizeof word);
    return isplat(word);
}

/* What weights that are `offset` too large have added to a dot. */
INLINE int32_t excess(int type, int offset, const TokenBlock *x, int half) {
    return offset * (x->half_sum[half] + (scales_per_block(type) == 1 ? x->half_sum[1] : 0));
}

#define EACH_TOKEN UNROLL for (int t = 0; t < tokens; t++)

/* The exact dot products of LANES rows with a few tokens, which lie `stride` blocks apart, over a
 * block or one half of it. */
INLINE void dot_block(int type, int form, int tokens, const Span *span, int block, int half,
                      const TokenBlock *x, int64_t stride, vi dot[]) {
    const int quads = 8 / scales_per_block(type), bits = weight_bits(type);
    vi sum[STREAM_TOKENS][3]; /* By pair_shift; or of the low bytes, and of the high ones. */
    EACH_TOKEN sum[t][0] = sum[t][1] = sum[t][2] = isplat(0);
    if (form == PAIRS) {
        EACH_TOKEN sum[t][0] -= excess(type, level_offset(type), x + t * stride, half);
        UNROLL for (int k = 2 * half * quads; k < 2 * (half + 1) * quads; k++) EACH_TOKEN {
            vi *own = sum[t] + pair_shift(type, block, k) / 4, w = stored_pair(type, span, block, k);
            *own = add_pair_dots(*own, w, token_word(x + t * stride, k));
            KEEP_IN_REGISTER(*own);
        }
        EACH_TOKEN dot[t] = sum[t][0] + (sum[t][1] >> 4) + (sum[t][2] >> 8);
        return;
    }
    UNROLL for (int k = half * quads; k < (half + 1) * quads; k++) EACH_TOKEN {
        vi w = stored_quad(type, span, block, k), *own = sum[t];
        own[0] = add_quad_dots(bits, own[0], w, token_word(x + t * stride, k));
        if (form == SPLIT) own[1] = add_quad_dots(bits, own[1], w, token_word(x + t * stride, 8 + k));
        KEEP_IN_REGISTER(own[0]);
    }
    EACH_TOKEN {
        dot[t] = quad_total(bits, sum[t][0]) - excess(type, quad_offset(type), x + t * stride, half);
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
    for (const TokenBlock *end = x + blocks; x < end; w += span_bytes(type), odd ^= 1) {
        Span span;
        UNROLL for (int block = 0; block < span_blocks(type); block++, x++, ahead += block_bytes) {
            if (reads_in_streams(type)) { /* A lane needs a new line every other block. */
                uintptr_t half = (uintptr_t)w + odd * (LANES / 2) * stride + 448;
                UNROLL for (int r = 0; r < LANES / 2; r++) prefetch(half + r * stride, 1);
            } else {
                prefetch(ahead, block_bytes);
            }
            load_block(type, w, stride, block, &span);
            UNROLL for (int half = 0; half < scales_per_block(type); half++) {
                vi dot[STREAM_TOKENS];
                dot_block(type, form, tokens, &span, block, half, x, blocks, dot);
                vf scale = span_scale(type, &span, block, half);
                EACH_TOKEN sum[t] = vfma(to_float(dot[t]), scale * x[t * blocks].scale, sum[t]);
            }
            if (has_minimum(type)) EACH_TOKEN sum[t] =
                vfma(span_minimum(type, &span, block), vsplat(x[t * blocks].total), sum[t]);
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

INLINE void store_words(int type, int form, const Span *span, int block, PanelBlock *panel,
                        int part) {
    if (form == PAIRS)
        UNROLL for (int k = 0; k < 16; k++) panel->word[k][part] = true_pair(type, span, block, k);
    else
        UNROLL for (int k = 0; k < 8; k++) panel->word[k][part] = stored_quad(type, span, block, k);
}

INLINE void unpack_rows_of(int type, int form, const uint8_t *w, int64_t stride, int64_t blocks,
                           PanelBlock *panel, int part, uintptr_t ahead, int64_t ahead_step) {
    for (const PanelBlock *end = panel + blocks; panel < end; w += span_bytes(type)) {
        Span span;
        UNROLL for (int block = 0; block < span_blocks(type); block++, panel++, ahead += ahead_step) {
            prefetch_some(ahead, ahead_step);
            load_block(type, w, stride, block, &span);
            store_words(type, form, &span, block, panel, part);
            UNROLL for (int half = 0; half < scales_per_block(type); half++)
                panel->scale[half][part] = span_scale(type, &span, block, half);
            if (has_minimum(type)) panel->minimum[part] = span_minimum(type, &span, block);
        }
    }
}

/* Unpacks whole spans of LANES rows into one part of a panel. It prefetches as int_tile does. */
static inline void unpack_rows(int type, int fast, const uint8_t *w, int64_t stride, int64_t blocks,
                               PanelBlock *panel, int part, uintptr_t ahead, int64_t ahead_step) {
#define CASE(TYPE) \
    case TYPE: \
        if (fast || SPLIT_LEVELS) \
            return unpack_rows_of(TYPE, BYTES, w, stride, blocks, panel, part, ahead, ahead_step); \
        return unpack_rows_of(TYPE, PAIRS, w, stride, blocks, panel, part, ahead, ahead_step);
    switch (type) { EACH_QUANTIZED_TYPE(CASE) }
#undef CASE
}

/* As unpack_rows, for all the parts at once. */
static inline void unpack_packed(int fast, const PackedBlock *w, int64_t blocks, PanelBlock *panel,
                                 uintptr_t ahead, int64_t ahead_step) {
    for (const PanelBlock *end = panel + blocks; panel < end; panel++, w++, ahead += ahead_step) {
        prefetch_some(ahead, ahead_step);
        UNROLL for (int part = 0; part < PARTS; part++) {
            Span span;
            UNROLL for (int k = 0; k < 8; k++)
                memcpy(span.word + k, w->quad[k] + part * LANES, sizeof(vi));
            store_words(Q8_0, fast || SPLIT_LEVELS ? BYTES : PAIRS, &span, 0, panel, part);
            panel->scale[0][part] = load_halves(w->scale + part * LANES);
        }
    }
}

/* The 32 weights of the first row of a panel block of quads, as floats. */
INLINE void first_row(int type, const PanelBlock *panel, float *out) {
    for (int i = 0; i < 32; i++) {
        int level = (int8_t)((panel->word[i / 4][0][0] >> 8 * (i % 4)) - quad_offset(type));
        out[i] = panel->scale[i * scales_per_block(type) / 32][0][0] * (float)level;
        if (has_minimum(type)) out[i] += panel->minimum[0][0];
    }
}

#define EACH_OUTPUT EACH_TOKEN UNROLL for (int part = 0; part < PARTS; part++)

/* As dot_block, for a panel block and several tokens. */
INLINE void dot_panel(int type, int form, int tokens, const PanelBlock *panel, int half,
                      const TokenBlock *x, int64_t stride, vi dot[][PARTS]) {
    const int words = (form == PAIRS ? 16 : 8) / scales_per_block(type), bits = weight_bits(type);
    EACH_OUTPUT dot[t][part] = isplat(0);
    UNROLL for (int plane = form == SPLIT; plane >= 0; plane--) {
        UNROLL for (int k = half * words; k < (half + 1) * words; k++) EACH_OUTPUT {
            vi w = panel->word[k][part], levels = token_word(x + t * stride, 8 * plane + k);
            dot[t][part] = form == PAIRS ? add_pair_dots(dot[t][part], w, levels)
                                         : add_quad_dots(bits, dot[t][part], w, levels);
            KEEP_IN_REGISTER(dot[t][part]);
        }
        if (plane) EACH_OUTPUT dot[t][part] *= 256; /* A level that splits has plain sums. */
    }
    if (form != PAIRS) EACH_OUTPUT dot[t][part] =
        quad_total(bits, dot[t][part]) - excess(type, quad_offset(type), x + t * stride, half);
}

INLINE void int_tile_of(int type, int form, int tokens, const PanelBlock *panel, int64_t blocks,
                        const TokenBlock *x, int64_t stride, vf (*sums)[PARTS], uintptr_t ahead,
                        int64_t ahead_step) {
    for (const PanelBlock *end = panel + blocks; panel < end; panel++, x++, ahead += ahead_step) {
        prefetch_some(ahead, ahead_step);
        UNROLL for (int half = 0; half < scales_per_block(type); half++) {
            vi dot[INT_TILE_TOKENS][PARTS];
            dot_panel(type, form, tokens, panel, half, x, stride, dot);
            EACH_TOKEN {
                vf scale = vsplat(x[t * stride].scale), total = vsplat(x[t * stride].total);
                UNROLL for (int part = 0; part < PARTS; part++) {
                    vf both = panel->scale[half][part] * scale;
                    vf sum = vfma(to_float(dot[t][part]), both, sums[t][part]);
                    sums[t][part] = has_minimum(type) ? vfma(panel->minimum[part], total, sum) : sum;
                }
            }
            __asm__("" ::: "memory"); /* Or GCC holds the sums in registers, and spills them too. */
        }
    }
}

/* Adds a panel's blocks to sums[tokens][GROUP], for up to INT_TILE_TOKENS tokens that lie
 * `stride` blocks apart. On the way it prefetches `ahead_step` bytes a block. */
static inline void int_tile(int type, int fast, int tokens, const PanelBlock *panel, int64_t blocks,
                            const TokenBlock *x, int64_t stride, float *sums, uintptr_t ahead,
                            int64_t ahead_step) {
#define TILE(TYPE, FORM, n) \
    return int_tile_of(TYPE, FORM, n, panel, blocks, x, stride, (void *)sums, ahead, ahead_step)
    /* Types whose panels are alike share a tile. */
#define QUAD_TILE(FORM, n) \
    switch (type) { \
    case Q8_0: TILE(Q8_0, FORM, n); \
    case Q6_K: TILE(Q6_K, FORM, n); \
    case Q4_0: TILE(Q4_0, FORM, n); \
    case Q5_0: TILE(Q5_0, FORM, n); \
    case Q4_1: \
    case Q4_K: TILE(Q4_1, FORM, n); \
    default: TILE(Q5_1, FORM, n); \
    }
#define ANY_TILE(n) \
    if (fast) QUAD_TILE(BYTES, n) \
    if (SPLIT_LEVELS) QUAD_TILE(SPLIT, n) \
    if (has_minimum(type)) TILE(Q4_1, PAIRS, n); \
    if (scales_per_block(type) == 2) TILE(Q6_K, PAIRS, n); \
    TILE(Q8_0, PAIRS, n)
    WITH_CONSTANT(tokens, INT_TILE_TOKENS, ANY_TILE)
#undef ANY_TILE
#undef QUAD_TILE
#undef TILE
}
