/* The vector primitives in plain C, for any CPU. Read this level first: it defines what the
 * others must compute, to the bit. */
#include <math.h>

#define LANES 4
#define INT_TILE_TOKENS 2
/* How many groups of float sums fit in registers. */
#define FLOAT_TILE_SUMS 2
/* Whether 16-bit levels are multiplied as two bytes each, and not as pairs of int16. */
#define SPLIT_LEVELS 0
/* What add_quad_dots wants added to 8-bit weights: 128 makes them unsigned. */
#define BYTE_OFFSET 0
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

/* Each lane holds two int16 values. Adds w.low * x.low + w.high * x.high, with one x for all. */
INLINE vi add_pair_dots(vi sum, vi w, const Word *levels) {
    vi x = *levels + (vi){0};
    return sum + ((vi)((vu)w << 16) >> 16) * ((vi)((vu)x << 16) >> 16) + (w >> 16) * (x >> 16);
}

/* Each lane holds four bytes. Adds their four products. Weights of fewer than 8 `bits` are not
 * negative. A sum starts at zero, takes at most eight steps, and is read with quad_total. */
INLINE vi add_quad_dots(int bits, vi sum, vi w, const Word *levels) {
    vi x = *levels + (vi){0};
    for (int at = 0; at < 32; at += 8) sum += ((vi)((vu)w << at) >> 24) * ((vi)((vu)x << at) >> 24);
    return sum;
}

INLINE vi quad_total(int bits, vi sum) { return sum; }

/* Each 16 bits hold two signed bytes. Returns the lower one as an int16. */
INLINE vi low_bytes(vi word) { return (vi)((vi16)((vu16)word << 8) >> 8); }

/* Byte `from` of each lane becomes its byte `to`, and the others zero. */
INLINE vi move_byte(vi word, int from, int to) {
    return (vi)(((vu)word >> 8 * from & 0xFF) << 8 * to);
}

/* Each byte is a number below 16, and becomes that entry of a table. Inlined, its copies
 * would take the compiler a minute. */
static __attribute__((noinline, unused)) vi look_up(const int8_t table[16], vi indices) {
    vu8 bytes = (vu8)indices;
    for (int i = 0; i < 4 * LANES; i++) bytes[i] = table[bytes[i]];
    return (vi)bytes;
}

/* Each 16 bits are a number below `size`, a power of two from 256 on, and become that entry of a
 * table. The entry after its last may be read. */
INLINE vu look_up_pairs(const uint16_t *table, int size, vu indices) {
    vu16 both = (vu16)indices;
    for (int i = 0; i < 2 * LANES; i++) both[i] = table[both[i]];
    return (vu)both;
}

INLINE int32_t lane_total(vi v) { return v[0] + v[1] + v[2] + v[3]; }

INLINE int32_t lane_maximum(vi v) {
    v = imax(v, (vi){v[2], v[3]});
    return v[0] > v[1] ? v[0] : v[1];
}

/* Reads 16 bytes from byte `at` of each row: lane r of word[i] is the i-th 4 bytes of row r. */
INLINE void load_words(const Rows *rows, int at, vi word[4]) {
    int32_t row[LANES][4];
    for (int r = 0; r < LANES; r++) memcpy(row[r], row_start(rows, r) + at, 16);
    for (int i = 0; i < 4; i++) word[i] = (vi){row[0][i], row[1][i], row[2][i], row[3][i]};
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

INLINE vf load_halves(const uint16_t *p) { return widen_half((vu){p[0], p[1], p[2], p[3]}); }

/* The float16 at byte `at` of each row. */
INLINE vf gather_halves(const Rows *rows, int at) {
    uint16_t halves[LANES];
    UNROLL for (int r = 0; r < LANES; r++) halves[r] = half_at(rows, r, at);
    return load_halves(halves);
}

/* Rounds to float16, ties to even. What is too large becomes infinite. */
INLINE void store_halves(uint16_t *out, vf v) {
    vi size = (vi)v & 0x7FFFFFFF;
    /* Below 2^-14, adding 0.5 leaves the rounded count of 2^-24 in the low bits. */
    vi tiny = (vi)((vf)size + 0.5f) - 0x3F000000;
    vi normal = (size - 0x38000000 + 0xFFF + (size >> 13 & 1)) >> 13;
    for (int i = 0; i < LANES; i++) {
        int bits = size[i] < 0x38800000 ? tiny[i] : normal[i] < 0x7C00 ? normal[i] : 0x7C00;
        out[i] = (uint16_t)(bits | (size[i] > 0x7F800000) << 9 | (((vi)v)[i] >> 16 & 0x8000));
    }
}

/* Narrows a block's levels to int16. The even ones come first, and then the odd ones. */
INLINE void store_pairs(int16_t *out, const vi level[BLOCK_VECTORS]) {
    for (int i = 0; i < 32; i++) out[i % 2 * 16 + i / 2] = (int16_t)level[i / 4][i % 4];
}

/* Narrows them to int8, in order. */
INLINE void store_bytes(int8_t *out, const vi level[BLOCK_VECTORS]) {
    for (int i = 0; i < 32; i++) out[i] = (int8_t)level[i / 4][i % 4];
}
