/* Multiplies a few tokens by weight rows as they lie in memory, with no panel. See int_dots.h. */
#pragma once
#include "along_rows.h"
#include "coded_rows.h"
#include "int_dots.h"
#include "packed.h"
#include "prefetch.h"
#include "tile_table.h"

/* Q4_K's high nibbles are masked where they lie, and so are too large by 2 to this power. Only
 * AVX-512's sums have room for that. For many tokens, shifting the weights costs less. */
INLINE int quad_shift(int type, int tokens, int block) {
    return LANES == 16 && type == Q4_K && tokens <= 4 ? 4 * (block % 2) : 0;
}

INLINE vi shifted_quad(int type, int tokens, const Span *span, int block, int quad) {
    if (!quad_shift(type, tokens, block)) return stored_quad(type, span, block, quad);
    return move_bits(span->word[4 + 8 * (block / 2) + quad], 4, 4, 0xF0F0);
}

/* The exact dot products of LANES rows with a few tokens, over a block or one half of it. */
INLINE void dot_block(int type, int form, int tokens, const Span *span, int block, int half,
                      const TokenBlock *x, vi dot[]) {
    const int quads = 8 / scales_per_block(type), bits = weight_bits(type);
    const int first = half * quads, end = first + quads;
    vi sum[FEW_TOKENS][3]; /* By pair_shift; or of the low bytes, and of the high ones. */
    EACH_TOKEN sum[t][0] = sum[t][1] = sum[t][2] = isplat(0);
    if (!SPLIT_LEVELS && form == PAIRS) {
        UNROLL for (int k = 2 * first; k < 2 * end; k++) EACH_TOKEN {
            /* For several tokens, one shift of the weights costs less than the extra sums. */
            const int shift = pair_shift(type, block, k);
            vi w = stored_pair(type, span, block, k), *own = sum[t] + (tokens > 1 ? 0 : shift / 4);
            if (tokens > 1) w = (vi)((vu16)w >> shift);
            *own = add_pair_dots(*own, w, token_pair(x + t, k));
            KEEP_IN_REGISTER(*own);
        }
        EACH_TOKEN dot[t] = sum[t][0] + (sum[t][1] >> 4) + (sum[t][2] >> 8) -
                            excess(type, level_offset(type), x + t, half);
        return;
    }
    /* A few tokens sum their high bytes apart, so that more is under way at once. More take them
     * first, in the same register, which is 4% faster for 6 and 8 on Zen 4. */
    const int apart = form == SPLIT && tokens <= 4;
    if (form == SPLIT && !apart) {
        UNROLL for (int k = first; k < end; k++) EACH_TOKEN {
            vi w = shifted_quad(type, tokens, span, block, k);
            sum[t][0] = add_quad_dots(bits, sum[t][0], w, token_word(x + t, 8 + k));
        }
        EACH_TOKEN sum[t][0] *= 256;
    }
    UNROLL for (int k = first; k < end; k++) EACH_TOKEN {
        vi w = shifted_quad(type, tokens, span, block, k), *own = sum[t];
        own[0] = add_quad_dots(bits, own[0], w, token_word(x + t, k));
        if (apart) own[1] = add_quad_dots(bits, own[1], w, token_word(x + t, 8 + k));
        KEEP_IN_REGISTER(own[0]);
    }
    EACH_TOKEN {
        dot[t] = quad_total(bits, sum[t][0]) - excess(type, quad_offset(type), x + t, half);
        if (apart) dot[t] += quad_total(bits, sum[t][1]) * 256;
        dot[t] >>= quad_shift(type, tokens, block);
    }
}

INLINE void add_block(int type, int form, int tokens, Source *source, Span *span, int block,
                      const TokenBlock *x, vf sum[]) {
    const int along = runs_along_rows(type, tokens) && !source->packed;
    vi dot[2][FEW_TOKENS];
    if (along) {
        load_scales(type, &source->rows, block, span);
        dot_along_rows(type, form, tokens, &source->rows, block, x, dot);
    } else {
        read_block(type, source, block, span);
    }
    UNROLL for (int half = 0; half < scales_per_block(type); half++) {
        if (!along) dot_block(type, form, tokens, span, block, half, x, dot[half]);
        vf scale = span_scale(type, span, block, half);
        EACH_TOKEN sum[t] = vfma(to_float(dot[half][t]), scale * x[t].scale, sum[t]);
    }
    if (has_minimum(type))
        EACH_TOKEN sum[t] = vfma(span_minimum(type, span, block), vsplat(x[t].total), sum[t]);
    if (type == Q2_K) EACH_TOKEN
        sum[t] = add_half_minimums(sum[t], minimum_factors(span, block), -span->minimum, x + t);
}

/* Where a tile's rows lie: side by side in the file, far apart in it, or in a packed copy. Zen 5's
 * layouts differ only in how they are prefetched. */
enum { NEIGHBOURS, ZEN5_NEIGHBOURS, STREAMS, PACKED_COPY, ZEN5_PACKED_COPY };

/* Neighbouring rows are many short streams, which the hardware does not follow. So they ask for
 * the next group's rows, in the order in which those lie.
 *
 * Zen 5 asks for those twice, and then again for its own rows, as streams do. Each of the two
 * repetitions is worth up to a tenth in Q8_0 decode, and a twentieth with K-quants. */
INLINE void dot_rows_of(int type, int form, int tokens, Source source, int layout, int64_t blocks,
                        const TokenBlock *x, int64_t together, float *sums) {
    const int block_bytes = LANES * span_bytes(type) / span_blocks(type);
    uintptr_t ahead = (uintptr_t)source.group + (GROUP + source.part * LANES) * source.rows.stride;
    const int in_streams = !source.packed && (prefers_streams(type) || layout == STREAMS);
    const int on_zen5 = !source.packed && layout == ZEN5_NEIGHBOURS;
    vf sum[FEW_TOKENS];
    EACH_TOKEN sum[t] = vsplat(0);
    int odd = 0;
    const TokenBlock *end = x + blocks * together;
    for (; x < end; next_span(type, &source), odd ^= 1) {
        Span span;
        UNROLL for (int block = 0; block < span_blocks(type); block++, x += together) {
            if (on_zen5 && !in_streams) {
                prefetch_twice(ahead, block_bytes);
            } else if (source.packed && layout == ZEN5_PACKED_COPY && fetches_own_copy(type)) {
                prefetch(ahead - GROUP * source.rows.stride + NEAR_LEAD, block_bytes);
            } else if (!in_streams) {
                prefetch_far(ahead + FURTHER_AHEAD, block_bytes);
                if (fetches_near(type, tokens) && !source.packed) prefetch(ahead, block_bytes);
            }
            ahead += block_bytes;
            if (in_streams || on_zen5) prefetch_rows(type, &source.rows, block, odd);
            add_block(type, form, tokens, &source, &span, block, x, sum);
        }
    }
    EACH_TOKEN vstore(sums + t * GROUP + source.part * LANES, sum[t]);
}

/* As dot_rows_of, for one token and a coded type. */
INLINE void dot_coded_rows(int type, int form, Source source, Code code, int layout, int64_t blocks,
                           const TokenBlock *x, int64_t together, float *sums) {
    const int block_bytes = LANES * span_bytes(type) / span_blocks(type);
    const int in_streams = prefers_streams(type) || layout == STREAMS;
    uintptr_t ahead = (uintptr_t)source.group + (GROUP + source.part * LANES) * source.rows.stride;
    vf sum = vsplat(0);
    EACH_DECODED_BLOCK(type, source.rows, code, 0, blocks, {
        if (!in_streams) prefetch(ahead, block_bytes);
        else if (block == 0)
            UNROLL for (int i = 0; i < 8; i++) prefetch_rows(type, &source.rows, i, 0);
        UNROLL for (int half = 0; half < scales_per_block(type); half++) {
            vi dot[FEW_TOKENS];
            dot_block(type, form, 1, &span, 0, half, x, dot);
            sum = vfma(to_float(dot[0]), span.of_half[half] * x->scale, sum);
        }
        ahead += block_bytes;
        x += together;
    })
    vstore(sums + source.part * LANES, sum);
}

/* A function for each type and count: as one, they take the compiler two fifths longer. */
#define FUNCTION(TYPE, n) \
    static __attribute__((noinline, unused)) void dot_##TYPE##_##n( \
        Code code, int fast, int layout, const uint8_t *w, int64_t stride, int part, \
        int64_t blocks, const TokenBlock *x, int64_t together, float *sums)
#define DOT(TYPE, FORM, n, PACKED) \
    return dot_rows_of(TYPE, FORM, n, source_at(PACKED, w, stride, part), layout, blocks, \
                       x, together, sums)
#define EITHER_FORM(TYPE, n, PACKED) \
    if (n <= DIRECT_TOKENS(TYPE, PACKED) && (layout >= PACKED_COPY) == PACKED) { \
        if (fast) DOT(TYPE, BYTES, n, PACKED); \
        DOT(TYPE, WIDE, n, PACKED); \
    }
#define DEFINE(TYPE, n) FUNCTION(TYPE, n) { EITHER_FORM(TYPE, n, 0) EITHER_FORM(TYPE, n, 1) }
#define EVERY(n) EACH_PLAIN_TYPE(DEFINE, n)
EVERY(1) EVERY(2) EVERY(3) EVERY(4) EVERY(5) EVERY(6)
EVERY(7) EVERY(8) EVERY(9) EVERY(10) EVERY(11) EVERY(12)
#undef DEFINE
#undef DOT
#define DOT(TYPE, FORM) \
    dot_coded_rows(TYPE, FORM, source_at(0, w, stride, part), code, layout, blocks, x, \
                   together, sums)
#define DEFINE(TYPE, n) \
    FUNCTION(TYPE, n) { \
        if (HAS_DIRECT_TILES) fast ? DOT(TYPE, BYTES) : DOT(TYPE, WIDE); \
    }
EACH_CODED_TYPE(DEFINE, 1)
#undef EVERY
#undef DEFINE
#undef EITHER_FORM
#undef DOT
#undef FUNCTION

/* One part of sums[tokens][GROUP] = whole rows of a group, which in the file are `stride` bytes
 * apart. There are at most direct_tokens(type, packed) tokens, of `together` in x. */
static inline void dot_rows(int type, Code code, int fast, int tokens, int layout,
                            const uint8_t *w, int64_t stride, int part, int64_t blocks,
                            const TokenBlock *x, int64_t together, float *sums) {
#define CASE(TYPE, n) \
    case TYPE: \
        return dot_##TYPE##_##n(code, fast, layout, w, stride, part, blocks, x, together, sums);
#define ANY_TYPE(n) switch (type) { EACH_PLAIN_TYPE(CASE, n) }
    switch (type) { EACH_CODED_TYPE(CASE, 1) }
    WITH_CONSTANT(tokens, FEW_TOKENS, ANY_TYPE)
#undef ANY_TYPE
#undef CASE
}
