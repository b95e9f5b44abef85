/* The register tiles of attention's backward pass. Several rows share each vector that is loaded,
 * and every sum keeps the order that it has for a row alone. */
#pragma once
#include "vector.h"

#define SUMMED_ROWS 4
#define SUMMED_VECTORS (LANES == 16 ? 4 : 2)
#define LONGEST_DOT 256

/* A term is a position p and one of `heads` heads h. With row = row_at[p], output r gains
 *
 *     weights[row * by_row + p * by_position + h * by_head + r * by_output]
 *         * vectors[row * vector_stride + h * size ...]
 *
 * in each of its `size` values. */
typedef struct {
    const int64_t *row_at;
    const float *weights;
    int64_t by_row, by_position, by_head, by_output;
    const float *vectors;
    int64_t vector_stride, heads, size;
    float *out;
    int64_t out_stride;
} Terms;

#define EACH_TERM_SUM \
    UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < width; v++)

/* `width` vectors from `column` on, each of which has `n` values. */
INLINE void add_tile_of_terms(int rows, int width, int64_t n, const Terms *t, int64_t output,
                              int64_t column, int64_t first, int64_t end) {
    float *out = t->out + output * t->out_stride + column;
    vf sum[SUMMED_ROWS][SUMMED_VECTORS], x[SUMMED_VECTORS];
    EACH_TERM_SUM sum[r][v] = vload_n(out + r * t->out_stride + v * LANES, n);
    for (int64_t p = first; p < end; p++) {
        const int64_t row = t->row_at[p];
        const float *vector = t->vectors + row * t->vector_stride + column;
        const float *weight =
            t->weights + row * t->by_row + p * t->by_position + output * t->by_output;
        for (int64_t h = 0; h < t->heads; h++, vector += t->size, weight += t->by_head) {
            UNROLL for (int v = 0; v < width; v++) x[v] = vload_n(vector + v * LANES, n);
            EACH_TERM_SUM sum[r][v] = vfma(vsplat(weight[r * t->by_output]), x[v], sum[r][v]);
        }
    }
    EACH_TERM_SUM vstore_n(out + r * t->out_stride + v * LANES, sum[r][v], n);
}
#undef EACH_TERM_SUM

/* Adds the positions from `first` to before `end`, to `rows` outputs from `output` on. */
INLINE void add_terms(int rows, const Terms *t, int64_t output, int64_t first, int64_t end) {
    int64_t at = 0;
    if (first >= end) return;
    for (; at + SUMMED_VECTORS * LANES <= t->size; at += SUMMED_VECTORS * LANES)
        add_tile_of_terms(rows, SUMMED_VECTORS, LANES, t, output, at, first, end);
    for (; at < t->size; at += LANES)
        add_tile_of_terms(rows, 1, t->size - at, t, output, at, first, end);
}

/* Output r gains the positions from firsts[r] to before ends[r]. Neither list ever falls. */
static void add_ranges_of_terms(const Terms *t, int64_t rows, const int64_t *firsts,
                                const int64_t *ends) {
    const int64_t first = firsts[rows - 1], end = ends[0];
    const int is_shared = rows == SUMMED_ROWS && first < end;
    for (int64_t r = 0; r < rows; r++) add_terms(1, t, r, firsts[r], is_shared ? first : ends[r]);
    if (!is_shared) return;
    add_terms(SUMMED_ROWS, t, 0, first, end);
    for (int64_t r = 0; r < rows; r++) add_terms(1, t, r, end, ends[r]);
}

/* The dots of y with LANES rows, which `columns` has as [size][LANES]. `size` is a multiple of
 * GROUP. Product i joins partial sum i % GROUP, and those are added as group_sum adds them. */
INLINE vf dots_with_columns(const float *columns, const float *y, int64_t size) {
    vf sum[GROUP];
    UNROLL for (int i = 0; i < GROUP; i++) sum[i] = vsplat(0);
    for (int64_t at = 0; at < size; at += GROUP)
        UNROLL for (int i = 0; i < GROUP; i++)
            sum[i] = vfma(vload(columns + (at + i) * LANES), vsplat(y[at + i]), sum[i]);
    UNROLL for (int half = GROUP / 2; half; half /= 2)
        UNROLL for (int i = 0; i < half; i++) sum[i] = vadd(sum[i], sum[i + half]);
    return sum[0];
}
