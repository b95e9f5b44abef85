/* Lane-wise float arithmetic, written once over the primitives of the level being built. */
#pragma once
#include <math.h>

#include LEVEL_HEADER

INLINE vf vsplat(float x) { return x - (vf){0}; } /* Subtracting keeps the sign of -0. */
INLINE vi isplat(int32_t x) { return x + (vi){0}; }
INLINE vf vadd(vf a, vf b) { return a + b; }
INLINE vf vsub(vf a, vf b) { return a - b; }
INLINE vf vmul(vf a, vf b) { return a * b; }
INLINE vi iadd(vi a, vi b) { return a + b; }
INLINE vf to_float(vi a) { return __builtin_convertvector(a, vf); }

INLINE vf vload(const float *p) {
    vf v;
    memcpy(&v, p, sizeof v);
    return v;
}

INLINE void vstore(float *p, vf v) { memcpy(p, &v, sizeof v); }

/* Touch only the first n values, for the ends of rows. Missing lanes read as zero. */
INLINE vf vload_n(const float *p, int64_t n) {
    if (__builtin_expect(n >= LANES, 1)) return vload(p);
    float padded[LANES] = {0};
    for (int64_t i = 0; i < n; i++) padded[i] = p[i];
    return vload(padded);
}

INLINE void vstore_n(float *p, vf v, int64_t n) {
    if (__builtin_expect(n >= LANES, 1)) {
        vstore(p, v);
        return;
    }
    float padded[LANES];
    vstore(padded, v);
    for (int64_t i = 0; i < n; i++) p[i] = padded[i];
}

/* Adds a group's lanes by halving: i with i + 8, then i + 4, i + 2 and i + 1. */
INLINE float group_sum(const vf part[PARTS]) {
    float lane[GROUP];
    memcpy(lane, part, sizeof lane);
    UNROLL for (int half = GROUP / 2; half; half /= 2)
        UNROLL for (int i = 0; i < half; i++) lane[i] += lane[i + half];
    return lane[0];
}

INLINE float largest_lane(vf v) {
    float largest = v[0];
    UNROLL for (int i = 1; i < LANES; i++) largest = v[i] > largest ? v[i] : largest;
    return largest;
}

/* The bits of |x|. As integers they sort by size, with infinity and then NaN on top. */
INLINE vi magnitude_bits(vf x) { return (vi)x & 0x7FFFFFFF; }

INLINE float largest_magnitude(vi bits) {
    int32_t largest = lane_maximum(bits);
    float value;
    memcpy(&value, &largest, sizeof value);
    return value;
}

INLINE vu float_bits(vf x) { return (vu)x; }
INLINE vf bits_float(vu bits) { return (vf)bits; }
#include "formulas.h"

INLINE vi round_to_int(vf x) { return (vi)rounded_bits(x); }

/* For a constant number of bytes. No address can fault. */
INLINE void prefetch(uintptr_t address, int bytes) {
    UNROLL for (int i = 0; i < bytes; i += 64) __builtin_prefetch((const void *)(address + i));
}

/* For any number, though it is usually at most a cache line. */
INLINE void prefetch_some(uintptr_t address, int64_t bytes) {
    prefetch(address, 1);
    for (int64_t i = 64; __builtin_expect(i < bytes, 0); i += 64) prefetch(address + i, 1);
}
