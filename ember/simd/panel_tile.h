/* Unpacks weight rows into a panel, and passes many tokens over it. See int_dots.h. */
#pragma once
#include "coded_rows.h"
#include "int_dots.h"
#include "packed.h"
#include "prefetch.h"

/* 32 weights of each of GROUP rows, unpacked. Q2_K's second scale holds its minimum_factors. */
typedef struct {
    vf scale[2][PARTS], minimum[PARTS];
    vi word[SPLIT_LEVELS ? 8 : 16][PARTS]; /* 16 true pairs, or 8 stored quads. */
} PanelBlock;

INLINE void store_block(int type, int form, const Span *span, int block, PanelBlock *panel,
                        int part) {
    if (form == PAIRS)
        UNROLL for (int k = 0; k < 16; k++) panel->word[k][part] = true_pair(type, span, block, k);
    else
        UNROLL for (int k = 0; k < 8; k++) panel->word[k][part] = stored_quad(type, span, block, k);
    UNROLL for (int half = 0; half < scales_per_block(type); half++)
        panel->scale[half][part] = span_scale(type, span, block, half);
    if (has_minimum(type)) panel->minimum[part] = span_minimum(type, span, block);
    if (type == Q2_K) {
        panel->scale[1][part] = (vf)minimum_factors(span, block);
        panel->minimum[part] = -span->minimum;
    }
}

INLINE void unpack_plain_rows(int type, int form, Source source, Code code, int64_t blocks,
                              PanelBlock *panel, uintptr_t ahead, int64_t ahead_step) {
    for (const PanelBlock *end = panel + blocks; panel < end; next_span(type, &source)) {
        Span span;
        UNROLL for (int block = 0; block < span_blocks(type); block++, panel++) {
            prefetch_some_far(ahead, ahead_step);
            ahead += ahead_step;
            read_block(type, &source, block, &span);
            store_block(type, form, &span, block, panel, source.part);
        }
    }
}

INLINE void unpack_coded_rows(int type, int form, Source source, Code code, int64_t blocks,
                              PanelBlock *panel, uintptr_t ahead, int64_t ahead_step) {
    EACH_DECODED_BLOCK(type, source.rows, code, 0, blocks, {
        prefetch_some_far(ahead, ahead_step);
        ahead += ahead_step;
        store_block(type, form, &span, 0, panel++, source.part);
    })
}

/* Unpacks whole spans of one part of a group into a panel. It prefetches as int_tile does. */
static inline void unpack_rows(int type, Code code, int fast, int packed, const uint8_t *w,
                               int64_t stride, int part, int64_t blocks, PanelBlock *panel,
                               uintptr_t ahead, int64_t ahead_step) {
#define UNPACK(KIND, TYPE, FORM, PACKED) \
    return unpack_##KIND##_rows(TYPE, FORM, source_at(PACKED, w, stride, part), code, blocks, \
                                panel, ahead, ahead_step)
#define CASE(KIND, TYPE, PACKED) \
    case TYPE: \
        if (SPLIT_LEVELS || fast) UNPACK(KIND, TYPE, BYTES, PACKED); \
        else UNPACK(KIND, TYPE, PAIRS, PACKED);
#define PLAIN(TYPE, PACKED) CASE(plain, TYPE, PACKED)
#define CODED(TYPE, PACKED) CASE(coded, TYPE, PACKED)
    if (packed) switch (type) { EACH_PLAIN_TYPE(PLAIN, 1) }
    else switch (type) { EACH_PLAIN_TYPE(PLAIN, 0) EACH_CODED_TYPE(CODED, 0) }
#undef CODED
#undef PLAIN
#undef CASE
#undef UNPACK
}

/* The 32 weights of the first row of a panel block of quads, as floats. */
INLINE void first_row(int type, const PanelBlock *panel, float *out) {
    for (int i = 0; i < 32; i++) {
        int level = (int8_t)((panel->word[i / 4][0][0] >> 8 * (i % 4)) - quad_offset(type));
        out[i] = panel->scale[i * scales_per_block(type) / 32][0][0] * (float)level;
        if (has_minimum(type)) out[i] += panel->minimum[0][0];
        if (type == Q2_K)
            out[i] += panel->minimum[0][0] * (((vi)panel->scale[1][0])[0] >> (i & 16) & 15);
    }
}

#define EACH_OUTPUT EACH_TOKEN UNROLL for (int part = 0; part < PARTS; part++)

#if LANES == 4 && !SPLIT_LEVELS /* A portable product is too long to repeat. */
#define UNROLL_WORDS _Pragma("GCC unroll 1")
#else
#define UNROLL_WORDS UNROLL
#endif

/* As dot_block, for a panel block and several tokens. */
INLINE void dot_panel(int type, int form, int tokens, const PanelBlock *panel, int half,
                      const TokenBlock *x, vi dot[][PARTS]) {
    const int words = (form == PAIRS ? 16 : 8) / scales_per_block(type), bits = weight_bits(type);
    EACH_OUTPUT dot[t][part] = isplat(0);
    UNROLL for (int plane = form == SPLIT; plane >= 0; plane--) {
        UNROLL_WORDS for (int k = half * words; k < (half + 1) * words; k++) EACH_OUTPUT {
            vi w = panel->word[k][part];
            vi sum = dot[t][part];
            dot[t][part] = form == PAIRS
                               ? add_pair_dots(sum, w, token_pair(x + t, k))
                               : add_quad_dots(bits, sum, w, token_word(x + t, 8 * plane + k));
            KEEP_IN_REGISTER(dot[t][part]);
        }
        if (plane) EACH_OUTPUT dot[t][part] *= 256; /* A level that splits has plain sums. */
    }
    if (form != PAIRS) EACH_OUTPUT dot[t][part] =
        quad_total(bits, dot[t][part]) - excess(type, quad_offset(type), x + t, half);
}

/* The steps that int_dots.h defines, for one token's dots with a panel block. */
INLINE void add_scaled(int type, const PanelBlock *panel, int half, const vi dot[PARTS],
                       const TokenBlock *x, vf sums[PARTS]) {
    vf scale = vsplat(x->scale), total = vsplat(x->total);
    UNROLL for (int part = 0; part < PARTS; part++) {
        vf both = panel->scale[half][part] * scale;
        vf sum = vfma(to_float(dot[part]), both, sums[part]);
        if (has_minimum(type)) sum = vfma(panel->minimum[part], total, sum);
        if (type == Q2_K)
            sum = add_half_minimums(sum, (vi)panel->scale[1][part], panel->minimum[part], x);
        sums[part] = sum;
    }
}

INLINE void int_tile_of(int type, int form, int tokens, const PanelBlock *panel, int64_t blocks,
                        const TokenBlock *x, int64_t together, vf (*stored)[PARTS],
                        uintptr_t ahead, int64_t ahead_step) {
    /* Only with one part are there registers for the sums too. */
    vf held[INT_TILE_TOKENS][PARTS], (*sums)[PARTS] = PARTS == 1 ? held : stored;
    if (PARTS == 1) EACH_OUTPUT held[t][part] = stored[t][part];
    for (const PanelBlock *end = panel + blocks; panel < end; panel++, x += together) {
        prefetch_some_far(ahead, ahead_step);
        ahead += ahead_step;
        UNROLL for (int half = 0; half < scales_per_block(type); half++) {
            vi dot[INT_TILE_TOKENS][PARTS];
            dot_panel(type, form, tokens, panel, half, x, dot);
            EACH_TOKEN add_scaled(type, panel, half, dot[t], x + t, sums[t]);
            /* Without this, GCC tries to hold the sums in registers, and spills them. */
            if (PARTS > 1) __asm__("" ::: "memory");
        }
    }
    if (PARTS == 1) EACH_OUTPUT stored[t][part] = held[t][part];
}

/* Runs TILE, which must return, with a constant type. Types whose panels are alike share one. */
#define QUAD_TILE(FORM, n) \
    switch (unpacks_as(type)) { \
    case Q2_K: TILE(Q2_K, FORM, n); \
    case Q8_0: TILE(Q8_0, FORM, n); \
    case Q6_K: TILE(Q6_K, FORM, n); \
    case IQ2_XS: TILE(IQ2_XS, FORM, n); \
    case Q4_0: TILE(Q4_0, FORM, n); \
    case Q5_0: TILE(Q5_0, FORM, n); \
    case Q4_1: TILE(Q4_1, FORM, n); \
    default: TILE(Q5_1, FORM, n); \
    }

/* Adds a panel's blocks to sums[tokens][GROUP], for up to INT_TILE_TOKENS tokens, of `together` in
 * x. On the way it prefetches `ahead_step` bytes a block. */
static inline void int_tile(int type, int fast, int tokens, const PanelBlock *panel, int64_t blocks,
                            const TokenBlock *x, int64_t together, float *sums, uintptr_t ahead,
                            int64_t ahead_step) {
#define TILE(TYPE, FORM, n) \
    return int_tile_of(TYPE, FORM, n, panel, blocks, x, together, (void *)sums, ahead, ahead_step)
#define ANY_TILE(n) \
    if (fast) QUAD_TILE(BYTES, n) \
    else if (SPLIT_LEVELS) QUAD_TILE(SPLIT, n) \
    else if (type == Q2_K) TILE(Q2_K, PAIRS, n); \
    else if (has_minimum(type)) TILE(Q4_1, PAIRS, n); \
    else if (scales_per_block(type) == 2) TILE(Q6_K, PAIRS, n); \
    else TILE(Q8_0, PAIRS, n)
    WITH_CONSTANT(tokens, INT_TILE_TOKENS, ANY_TILE)
#undef ANY_TILE
#undef TILE
}
