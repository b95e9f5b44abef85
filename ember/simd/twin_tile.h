/* Passes a few tokens over two panels at once, so that each activation is loaded once for both.
 * Only AVX-512 has the registers for that. See int_dots.h. */
#pragma once
#include "panel_tile.h"

#define TWIN_TOKENS 4

#if LANES == 16
#define EACH_TWIN UNROLL for (int twin = 0; twin < 2; twin++)

/* As dot_panel, for the same block of both panels. The low and the high bytes of the levels are
 * summed apart, since eight sums are too few to keep two multipliers busy. */
INLINE void dot_twins(int type, int form, int tokens, const PanelBlock *const panel[2], int half,
                      const TokenBlock *x, vi dot[][2]) {
    const int words = 8 / scales_per_block(type), planes = form == SPLIT ? 2 : 1;
    vi sum[2][TWIN_TOKENS][2];
    EACH_TOKEN EACH_TWIN sum[0][t][twin] = sum[1][t][twin] = isplat(0);
    UNROLL for (int k = half * words; k < (half + 1) * words; k++) {
        vi w[2];
        EACH_TWIN {
            w[twin] = panel[twin]->word[k][0];
            KEEP_IN_REGISTER(w[twin]);
        }
        EACH_TOKEN UNROLL for (int plane = 0; plane < planes; plane++) {
            vi levels = isplat(*token_word(x + t, 8 * plane + k));
            EACH_TWIN sum[plane][t][twin] = add_lane_dots(sum[plane][t][twin], w[twin], levels);
        }
    }
    EACH_TOKEN EACH_TWIN dot[t][twin] =
        sum[0][t][twin] + 256 * sum[1][t][twin] - excess(type, quad_offset(type), x + t, half);
}

INLINE void twin_tile_of(int type, int form, int tokens, const PanelBlock *first,
                         const PanelBlock *second, int64_t blocks, const TokenBlock *x,
                         int64_t together, float *const stored[2], uintptr_t ahead,
                         int64_t ahead_step) {
    vf sum[TWIN_TOKENS][2];
    EACH_TOKEN EACH_TWIN sum[t][twin] = vload(stored[twin] + t * GROUP);
    for (int64_t block = 0; block < blocks; block++, x += together) {
        const PanelBlock *const panel[2] = {first + block, second + block};
        prefetch_some_far(ahead, ahead_step);
        ahead += ahead_step;
        UNROLL for (int half = 0; half < scales_per_block(type); half++) {
            vi dot[TWIN_TOKENS][2];
            dot_twins(type, form, tokens, panel, half, x, dot);
            EACH_TOKEN EACH_TWIN
                add_scaled(type, panel[twin], half, &dot[t][twin], x + t, &sum[t][twin]);
        }
    }
    EACH_TOKEN EACH_TWIN vstore(stored[twin] + t * GROUP, sum[t][twin]);
}
#endif

/* As int_tile, for two panels with their own sums, and up to TWIN_TOKENS tokens. */
static inline void twin_tile(int type, int fast, int tokens, const PanelBlock *first,
                             const PanelBlock *second, int64_t blocks, const TokenBlock *x,
                             int64_t together, float *first_sums, float *second_sums,
                             uintptr_t ahead, int64_t ahead_step) {
#if LANES == 16
    float *const sums[2] = {first_sums, second_sums};
#define TILE(TYPE, FORM, n) \
    return twin_tile_of(TYPE, FORM, n, first, second, blocks, x, together, sums, ahead, ahead_step)
#define ANY_TILE(n) \
    if (fast) QUAD_TILE(BYTES, n) \
    QUAD_TILE(SPLIT, n)
    WITH_CONSTANT(tokens, TWIN_TOKENS, ANY_TILE)
#undef ANY_TILE
#undef TILE
#else
    __builtin_trap();
#endif
}
