/* What the machine can do at best: read memory, and multiply and add in registers. */
#include "simd/vector.h"

/* As four streams a thread, which is quicker than one. No word can be skipped. */
int32_t read_all(const char *data, int64_t bytes, int threads) {
    int32_t total = 0;
#pragma omp parallel for num_threads(threads) schedule(dynamic) reduction(^ : total)
    for (int64_t piece = 0; piece < bytes >> 22; piece++) {
        vu sum = {0};
        for (const char *p = data + (piece << 22), *end = p + (1 << 20); p < end; p += 128)
            UNROLL for (int stream = 0; stream < 4; stream++)
                UNROLL for (int i = 0; i < 128; i += sizeof(vf))
                    sum ^= (vu)vload((const float *)(p + (stream << 20) + i));
        for (int i = 0; i < LANES; i++) total ^= sum[i];
    }
    return total;
}

static volatile vi kept;

/* Returns how many products of an 8-bit weight and a 16-bit level it has summed. */
int64_t multiply_add(int64_t rounds, int threads) {
#pragma omp parallel num_threads(threads)
    {
        vi sum[12] = {0}, w = isplat(threads), x = w + 1;
        for (int64_t round = 0; round < rounds; round++) UNROLL for (int i = 0; i < 12; i++) {
            KEEP_IN_REGISTER(w);
            sum[i] = SPLIT_LEVELS ? add_quad_dots(8, sum[i], w, x) : add_pair_dots(sum[i], w, x);
            KEEP_IN_REGISTER(sum[i]);
        }
        UNROLL for (int i = 0; i < 12; i++) kept = sum[i];
    }
    return rounds * threads * 12 * 2 * LANES;
}
