/* What a core can do at best: read memory, and multiply and add in registers. */
#pragma once
#include "int_dots.h"
#include "prefetch.h"

#define READ_STREAMS 8 /* A core of Zen 4 reads 23 GB/s in eight streams, and 17 in one. */

/* Returns how many of the `bytes` it has read, which is all but the last kilobyte at most. */
static inline int64_t read_in_streams(const uint8_t *data, int64_t bytes) {
    /* An odd number, so that the streams fall in different sets of the cache. */
    const int64_t lines = bytes / READ_STREAMS / 64, length = lines ? ((lines - 1) | 1) * 64 : 0;
    vu sum = {0};
    for (const uint8_t *p = data; p < data + length; p += 64)
        UNROLL for (int stream = 0; stream < READ_STREAMS; stream++) {
            prefetch_far((uintptr_t)p + stream * length + 1024, 1);
            UNROLL for (int i = 0; i < 64; i += sizeof(vf))
                sum ^= (vu)vload((const float *)(p + stream * length + i));
        }
    volatile vu kept = sum;
    (void)kept;
    return READ_STREAMS * length;
}

INLINE int64_t sum_products_of(int form, int64_t rounds) {
    volatile vi unknown = {1};
    vi sum[12] = {0}, w = unknown;
    const Word x = w[0];
    for (int64_t round = 0; round < rounds; round++) UNROLL for (int i = 0; i < 12; i++) {
        KEEP_IN_REGISTER(w);
        sum[i] = form == PAIRS ? add_pair_dots(sum[i], w, &x) : add_quad_dots(8, sum[i], w, &x);
        KEEP_IN_REGISTER(sum[i]);
    }
    UNROLL for (int i = 0; i < 12; i++) unknown = sum[i];
    return rounds * 12 * LANES * (form == BYTES ? 4 : 2);
}

/* Returns how many products of an 8-bit weight and an activation it has summed. */
static inline int64_t sum_products(int fast, int64_t rounds) {
    return fast ? sum_products_of(BYTES, rounds) : sum_products_of(WIDE, rounds);
}

/* The same for floats. */
static inline int64_t sum_float_products(int64_t rounds) {
    volatile vf unknown = {1};
    vf sum[12], w = unknown;
    UNROLL for (int i = 0; i < 12; i++) sum[i] = unknown; /* Equal sums would be merged. */
    for (int64_t round = 0; round < rounds; round++) UNROLL for (int i = 0; i < 12; i++) {
        sum[i] = vfma(w, w, sum[i]);
        KEEP_IN_REGISTER(sum[i]);
    }
    UNROLL for (int i = 0; i < 12; i++) unknown = sum[i];
    return rounds * 12 * LANES;
}
