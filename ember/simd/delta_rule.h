/* The delta rule's inner loops, and the formulas of its gates.
 *
 * A head's state is cut into strips of STRIP columns, each [rows][STRIP]. No column reads another,
 * and a strip of 128 rows stays in the first-level cache from one token to the next. */
#pragma once
#include "slopes.h"

#define STRIP 32
/* Vectors worked on together: with their sums and factors, they fit 16 registers. */
#define ABREAST 2
#define EACH_VECTOR UNROLL for (int j = 0; j < ABREAST; j++)

/* max(x, 0) + log(1 + t) with t = exp(-|x|). The logarithm is 2 atanh(z) with z = t / (2 + t), and
 * its series to z^15 is short by at most 2e-9 of the result. */
INLINE vf vsoftplus(vf x) {
    vf t = vexp(vmax(x, x * -1.0f) * -1.0f), z = t / (t + 2.0f), series = vsplat(2.0f / 15);
    UNROLL for (int n = 13; n > 0; n -= 2) series = vfma(series, z * z, vsplat(2.0f / n));
    return vfma(z, series, vmax(x, vsplat(0)));
}

/* out[STRIP] = the strip's rows, weighted: an fma chain down each column. */
INLINE void read_strip(const float *strip, int64_t n_rows, const float *weights, float *out) {
    for (int at = 0; at < STRIP; at += ABREAST * LANES) {
        vf sums[ABREAST] = {0};
        for (int64_t i = 0; i < n_rows; i++) {
            const float *row = strip + i * STRIP + at;
            EACH_VECTOR sums[j] = vfma(vsplat(weights[i]), vload(row + j * LANES), sums[j]);
        }
        EACH_VECTOR vstore(out + at + j * LANES, sums[j]);
    }
}

/* after = fma(decay, before, key * change), and the two may be the same memory. In the same sweep
 * `after` is read as read_strip reads it: by `query` into `out`, and by `next_key` into `recalled`.
 *
 * decay * before is never rounded by itself. It is often subnormal, which is slow on x86. */
INLINE void write_strip(
    const float *before, float *after, int64_t n_rows, float decay, const float *key,
    const float *change, const float *query, float *out, const float *next_key, float *recalled
) {
    for (int at = 0; at < STRIP; at += ABREAST * LANES) {
        vf changes[ABREAST], outs[ABREAST] = {0}, recalls[ABREAST] = {0};
        EACH_VECTOR changes[j] = vload(change + at + j * LANES);
        for (int64_t i = 0; i < n_rows; i++) {
            vf k = vsplat(key[i]), q = vsplat(query[i]), next = vsplat(next_key[i]);
            EACH_VECTOR {
                int64_t place = i * STRIP + at + j * LANES;
                vf state = vfma(vsplat(decay), vload(before + place), k * changes[j]);
                vstore(after + place, state);
                outs[j] = vfma(q, state, outs[j]);
                recalls[j] = vfma(next, state, recalls[j]);
            }
        }
        EACH_VECTOR {
            vstore(out + at + j * LANES, outs[j]);
            vstore(recalled + at + j * LANES, recalls[j]);
        }
    }
}

/* x . y over n values, a multiple of GROUP. Product i joins partial sum i % GROUP, in order. */
INLINE float strip_dot(const float *x, const float *y, int64_t n) {
    vf sums[PARTS] = {0};
    for (int64_t i = 0; i < n; i += GROUP)
        UNROLL for (int j = 0; j < PARTS; j++)
            sums[j] = vfma(vload(x + i + j * LANES), vload(y + i + j * LANES), sums[j]);
    return group_sum(sums);
}
