/* The register tile of every float product: float weights, query times keys, pattern times values.
 *
 *     for k in order:  c[t][lane] = fma(a[t][k], b[k][lane], c[t][lane])
 *
 * A level has registers for FLOAT_TILE_SUMS groups of sums. With AVX-512, 6 rows by 4 groups load
 * 10 vectors for 24 products, and 12 rows by one group 13 for 12. */
#pragma once
#include "prefetch.h"

#define FLOAT_TILE_GROUPS 4
/* A multiple of the rows of every tile that is full. */
#define FLOAT_TILE_TOKENS (FLOAT_TILE_SUMS < 12 ? FLOAT_TILE_SUMS : 12)

/* b is float, or float16 if `halves`. Strides count values. In b, groups of lanes are `b_apart`,
 * and in c side by side. Each step of each tile prefetches at `ahead`, and moves that on. */
typedef struct {
    const float *a;
    int64_t a_stride;
    const void *b;
    int64_t b_stride, b_apart;
    int halves;
    float *c;
    int64_t c_stride;
    int from_zero;
    uintptr_t ahead;
    int64_t ahead_step;
} Product;

#define EACH_SUM \
    UNROLL for (int t = 0; t < rows; t++) UNROLL for (int v = 0; v < groups * PARTS; v++)

INLINE void float_tile_of(int rows, int groups, int halves, int64_t row, int64_t group,
                          int64_t depth, Product *p) {
    const int64_t a_stride = p->a_stride, b_stride = p->b_stride, b_apart = p->b_apart;
    const int64_t c_stride = p->c_stride, ahead_step = p->ahead_step;
    const float *a = p->a + row * a_stride;
    const void *b = p->b;
    float *c = p->c + row * c_stride + group * GROUP;
    uintptr_t ahead = p->ahead;
    vf sum[FLOAT_TILE_TOKENS][FLOAT_TILE_GROUPS * PARTS];
    if (p->from_zero) EACH_SUM sum[t][v] = vsplat(0);
    else EACH_SUM sum[t][v] = vload(c + t * c_stride + v * LANES);
    int64_t at = group * b_apart;
    _Pragma("GCC unroll 2") for (int64_t k = 0; k < depth; k++, at += b_stride) {
        vf column[FLOAT_TILE_GROUPS * PARTS];
        prefetch_far(ahead, 1);
        ahead += ahead_step;
        UNROLL for (int v = 0; v < groups * PARTS; v++) {
            const int64_t own = at + v / PARTS * b_apart + v % PARTS * LANES;
            column[v] = halves ? load_halves((const uint16_t *)b + own)
                               : vload((const float *)b + own);
        }
        EACH_SUM sum[t][v] = vfma(vsplat(a[t * a_stride + k]), column[v], sum[t][v]);
    }
    EACH_SUM vstore(c + t * c_stride + v * LANES, sum[t][v]);
    p->ahead = ahead;
}

/* The widest tile that has registers for the rows, or for six of them. */
INLINE int tile_groups(int64_t rows, int64_t groups) {
    int width = FLOAT_TILE_GROUPS;
    while (width > 1 && (width > groups || width * (rows < 6 ? rows : 6) > FLOAT_TILE_SUMS))
        width /= 2;
    return width;
}

INLINE int tile_rows(int groups) {
    const int rows = FLOAT_TILE_SUMS / groups;
    return rows < FLOAT_TILE_TOKENS ? rows : FLOAT_TILE_TOKENS;
}

/* About how many tiles float_product takes. */
INLINE int64_t count_float_tiles(int64_t rows, int64_t groups) {
    const int width = tile_groups(rows, groups), height = tile_rows(width);
    return (rows + height - 1) / height * ((groups + width - 1) / width);
}

/* For any number of rows and groups. */
static __attribute__((unused)) void float_product(int64_t rows, int64_t groups, int64_t depth,
                                                  Product *p) {
#define TILE(n, GROUPS) \
    if (p->halves) float_tile_of(n, GROUPS, 1, row, group, depth, p); \
    else float_tile_of(n, GROUPS, 0, row, group, depth, p)
#define TILE_1(n) TILE(n, 1)
#define TILE_2(n) TILE(n, 2)
#define TILE_4(n) TILE(n, 4)
    for (int64_t group = 0, width; group < groups; group += width) {
        width = tile_groups(rows, groups - group);
        for (int64_t row = 0, count, most = tile_rows(width); row < rows; row += count) {
            /* The last two tiles share their rows evenly, so that neither waits for its sums. */
            count = rows - row;
            count = count <= most ? count : count < 2 * most ? (count + 1) / 2 : most;
            if (width == 4) WITH_CONSTANT(count, FLOAT_TILE_SUMS / 4, TILE_4)
            else if (width == 2) WITH_CONSTANT(count, FLOAT_TILE_SUMS / 2, TILE_2)
            else WITH_CONSTANT(count, FLOAT_TILE_TOKENS, TILE_1)
        }
    }
#undef TILE_4
#undef TILE_2
#undef TILE_1
#undef TILE
}
#undef EACH_SUM
