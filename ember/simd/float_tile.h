/* The register tile of every float product: float weights, query times keys, pattern times values.
 *
 *     for k in order:  c[t][lane] = fma(a[t][k], b[k][lane], c[t][lane])
 *
 * for GROUP lanes and up to FLOAT_TILE_TOKENS rows t. b is float, or float16 if `halves`. Strides
 * count values. */
#pragma once
#include "vector.h"

INLINE void float_tile_of(int rows, int halves, int64_t depth, const float *a, int64_t a_stride,
                          const void *b, int64_t b_stride, float *c, int64_t c_stride,
                          int from_zero) {
    vf sum[FLOAT_TILE_TOKENS][PARTS];
    UNROLL for (int t = 0; t < rows; t++)
        UNROLL for (int part = 0; part < PARTS; part++)
            sum[t][part] = from_zero ? vsplat(0) : vload(c + t * c_stride + part * LANES);
    _Pragma("GCC unroll 2") for (int64_t k = 0, at = 0; k < depth; k++, at += b_stride) {
        vf column[PARTS];
        UNROLL for (int part = 0; part < PARTS; part++)
            column[part] = halves ? load_halves((const uint16_t *)b + at + part * LANES)
                                  : vload((const float *)b + at + part * LANES);
        UNROLL for (int t = 0; t < rows; t++)
            UNROLL for (int part = 0; part < PARTS; part++)
                sum[t][part] = vfma(vsplat(a[t * a_stride + k]), column[part], sum[t][part]);
    }
    UNROLL for (int t = 0; t < rows; t++)
        UNROLL for (int part = 0; part < PARTS; part++)
            vstore(c + t * c_stride + part * LANES, sum[t][part]);
}

static inline void float_tile(int rows, int halves, int64_t depth, const float *a, int64_t a_stride,
                              const void *b, int64_t b_stride, float *c, int64_t c_stride,
                              int from_zero) {
#define TILE(n) \
    if (halves) float_tile_of(n, 1, depth, a, a_stride, b, b_stride, c, c_stride, from_zero); \
    else float_tile_of(n, 0, depth, a, a_stride, b, b_stride, c, c_stride, from_zero)
    WITH_CONSTANT(rows, FLOAT_TILE_TOKENS, TILE)
#undef TILE
}
