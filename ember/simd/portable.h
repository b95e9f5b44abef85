/* The vector primitives in plain C, for any CPU. Read this level first: it defines what the
 * others must compute, to the bit. */
#include <math.h>

#define LANES 4
#define INT_TILE_TOKENS 2
#define FLOAT_TILE_TOKENS 2
#include "types.h"

#define KEEP_IN_REGISTER(v) (void)(v)

/* a * b + c, rounded once. */
INLINE vf vfma(vf a, vf b, vf c) {
    for (int i = 0; i < LANES; i++) c[i] = fmaf(a[i], b[i], c[i]);
    return c;
}

/* a where it is greater, else b: a NaN in a is passed over. */
INLINE vf vmax(vf a, vf b) { return vselect(a > b, a, b); }

INLINE vi imax(vi a, vi b) { return (a & (a > b)) | (b & ~(a > b)); }

/* Each lane holds two int16 values. Returns a.low * b.low + a.high * b.high. */
INLINE vi dot_pairs(vi a, vi b) {
    return ((vi)((vu)a << 16) >> 16) * ((vi)((vu)b << 16) >> 16) + (a >> 16) * (b >> 16);
}

/* Reads 16 bytes from each of LANES rows: lane r of word[i] is the i-th 4 bytes of row r. */
INLINE void load_words(const uint8_t *p, int64_t stride, vi word[4]) {
    int32_t rows[LANES][4];
    for (int r = 0; r < LANES; r++) memcpy(rows[r], p + r * stride, 16);
    for (int i = 0; i < 4; i++) word[i] = (vi){rows[0][i], rows[1][i], rows[2][i], rows[3][i]};
}

/* The value of the float16 in each lane's low 16 bits. */
INLINE vf widen_half(vu half) {
    vi magnitude = (vi)(half & 0x7FFF);
    vf finite = (vf)(magnitude << 13) * 0x1p112f; /* Moves the exponent bias from 15 to 127. */
    vf value = vselect(magnitude >= 0x7C00, (vf)(magnitude << 13 | 0x7F800000), finite);
    return (vf)((vu)value | (half & 0x8000) << 16);
}

/* Each lane holds two float16 values. */
INLINE void split_halves(vi word, vf *low, vf *high) {
    *low = widen_half((vu)word);
    *high = widen_half((vu)word >> 16);
}

/* Narrows 2 * LANES values to int16. Each four are stored in the order 0, 2, 1, 3. */
INLINE void store_pairs(int16_t *out, vi a, vi b) {
    const int order[4] = {0, 2, 1, 3};
    for (int i = 0; i < 4; i++) {
        out[i] = (int16_t)a[order[i]];
        out[4 + i] = (int16_t)b[order[i]];
    }
}
