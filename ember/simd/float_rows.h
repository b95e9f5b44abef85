/* Reads rows of F32, F16 or BF16 weights as columns: into a panel for float_tile.h, or straight
 * into the same sums for a few tokens. */
#pragma once
#include "prefetch.h"
#include "tile_table.h"

#define RUN_BYTES 32 /* of each row at a time */
#define RUN_LINES (LANES * RUN_BYTES / 64)

INLINE int float_size(int type) { return type == F32 ? 4 : 2; }

/* The one or two weights in each lane of a word. */
INLINE void widen_word(int type, vi word, vf column[2]) {
    if (type == F16) return split_halves(word, column, column + 1);
    column[0] = type == F32 ? (vf)word : (vf)((vu)word << 16);
    column[1] = (vf)((vu)word & 0xFFFF0000);
}

/* Asks for what lies a little ahead in half of `count` rows. `odd` alternates from run to run. */
INLINE void prefetch_float_rows(const Rows *rows, int count, int odd) {
    uintptr_t line = (uintptr_t)rows->start[0] + odd * (count / 2) * rows->stride + 256;
    UNROLL for (int r = 0; r < count / 2; r++, line += rows->stride) prefetch(line, 1);
}

INLINE void store_columns(int type, Rows *rows, float *out, int64_t out_stride) {
    const int each = 4 / float_size(type);
    vi word[RUN_BYTES / 4];
    load_run(rows, 0, RUN_BYTES / 4, word);
    UNROLL for (int i = 0; i < RUN_BYTES / 4; i++) {
        vf column[2];
        widen_word(type, word[i], column);
        UNROLL for (int k = 0; k < each; k++) vstore(out + (each * i + k) * out_stride, column[k]);
    }
}

INLINE void unpack_columns_of(int type, const uint8_t *w, int64_t stride, int64_t depth, float *out,
                              int64_t out_stride, uintptr_t ahead, int64_t ahead_step) {
    const int columns = RUN_BYTES / float_size(type);
    Rows rows = rows_from(w, stride);
    for (; depth >= columns; depth -= columns, out += columns * out_stride) {
        UNROLL for (int i = 0; i < RUN_LINES; i++, ahead += ahead_step) prefetch_far(ahead, 1);
        prefetch_float_rows(&rows, LANES, depth / columns & 1);
        store_columns(type, &rows, out, out_stride);
        advance_rows(&rows, RUN_BYTES);
    }
    if (!depth) return;
    uint8_t tail[LANES][RUN_BYTES] = {0};
    for (int r = 0; r < LANES; r++)
        memcpy(tail[r], rows.start[0] + r * stride, depth * float_size(type));
    rows = rows_from(tail[0], RUN_BYTES);
    store_columns(type, &rows, out, out_stride);
}

/* out[depth][LANES] = the LANES rows at w. It writes whole runs, and reads no more than `depth`.
 * For every 64 bytes that it reads, it prefetches at `ahead` and moves that on. */
static void unpack_columns(int type, const uint8_t *w, int64_t stride, int64_t depth, float *out,
                           int64_t out_stride, uintptr_t ahead, int64_t ahead_step) {
#define CASE(TYPE) \
    case TYPE: return unpack_columns_of(TYPE, w, stride, depth, out, out_stride, ahead, ahead_step);
    switch (type) { CASE(F32) CASE(F16) CASE(BF16) }
#undef CASE
}

/* Neighbouring rows also ask for the next group, in the order in which that lies. */
INLINE void dot_float_rows_of(int type, int tokens, int streams, const uint8_t *w, int64_t stride,
                              int64_t depth, const float *x, float *sums) {
    const int each = 4 / float_size(type), words = LANES == 16 ? 8 : 4;
    uintptr_t ahead = (uintptr_t)w + GROUP * stride;
    Rows rows[PARTS];
    vf sum[DIRECT_FLOAT_TOKENS][PARTS];
    UNROLL for (int part = 0; part < PARTS; part++) {
        rows[part] = rows_from(w + part * LANES * stride, stride);
        UNROLL for (int t = 0; t < tokens; t++) sum[t][part] = vsplat(0);
    }
    int odd = 0;
    for (const float *end = x + depth; x < end; x += RUN_BYTES / float_size(type), odd ^= 1) {
        if (!streams) prefetch_twice(ahead, GROUP * RUN_BYTES);
        ahead += GROUP * RUN_BYTES;
        prefetch_float_rows(rows, GROUP, odd);
        UNROLL for (int first = 0; first < RUN_BYTES / 4; first += words)
            UNROLL for (int part = 0; part < PARTS; part++) {
                vi word[8];
                load_run(rows + part, 4 * first, words, word);
                UNROLL for (int i = 0; i < words; i++) {
                    vf column[2];
                    widen_word(type, word[i], column);
                    UNROLL for (int k = 0; k < each; k++) UNROLL for (int t = 0; t < tokens; t++) {
                        const vf own = vsplat(x[t * depth + each * (first + i) + k]);
                        sum[t][part] = vfma(own, column[k], sum[t][part]);
                    }
                }
            }
        UNROLL for (int part = 0; part < PARTS; part++) advance_rows(rows + part, RUN_BYTES);
    }
    UNROLL for (int t = 0; t < tokens; t++) UNROLL for (int part = 0; part < PARTS; part++)
        vstore(sums + t * GROUP + part * LANES, sum[t][part]);
}

/* sums[tokens][GROUP] = x[tokens][depth] times GROUP rows of whole runs, `stride` bytes apart. */
static void dot_float_rows(int type, int tokens, int streams, const uint8_t *w, int64_t stride,
                           int64_t depth, const float *x, float *sums) {
#define DOT(TYPE, n) \
    if (type == TYPE) return dot_float_rows_of(TYPE, n, streams, w, stride, depth, x, sums);
#define ANY_TYPE(n) DOT(F32, n) DOT(F16, n) DOT(BF16, n)
    WITH_CONSTANT(tokens, DIRECT_FLOAT_TOKENS, ANY_TYPE)
#undef ANY_TYPE
#undef DOT
}
