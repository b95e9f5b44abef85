/* The vector primitives for NEON with the dot product. portable.h says what each computes. */
#include <arm_neon.h>

#define LANES 4
#define INT_TILE_TOKENS 4
#define FLOAT_TILE_SUMS 6
#define SPLIT_LEVELS 1 /* Two sdot take 16 products. Widening multiplies would need four. */
#define BYTE_OFFSET 0
#include "types.h"

#define KEEP_IN_REGISTER(v) __asm__("" : "+w"(v))

INLINE vf vfma(vf a, vf b, vf c) {
    return (vf)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
}

/* Not fmax, which treats NaN and the sign of zero in its own way. */
INLINE vf vmax(vf a, vf b) { return vselect(a > b, a, b); }

INLINE vi imax(vi a, vi b) { return (vi)vmaxq_s32((int32x4_t)a, (int32x4_t)b); }

INLINE vi add_quad_dots(int bits, vi sum, vi w, const Word *x) {
    return (vi)vdotq_s32((int32x4_t)sum, (int8x16_t)w, (int8x16_t)vdupq_n_s32(*x));
}

INLINE vi quad_total(int bits, vi sum) { return sum; }

INLINE vi low_bytes(vi word) { return (vi)((vi16)((vu16)word << 8) >> 8); }

INLINE vi move_byte(vi word, int from, int to) {
    return (vi)(((vu)word >> 8 * from & 0xFF) << 8 * to);
}

INLINE vi look_up(const int8_t table[16], vi indices) {
    return (vi)vqtbl1q_s8(vld1q_s8(table), (uint8x16_t)indices);
}

INLINE vu look_up_pairs(const uint16_t *table, int size, vu indices) {
    vu16 both = (vu16)indices, found = both;
    UNROLL for (int i = 0; i < 2 * LANES; i++) found[i] = table[both[i]];
    return (vu)found;
}

INLINE int32_t lane_total(vi v) { return vaddvq_s32((int32x4_t)v); }

INLINE int32_t lane_maximum(vi v) { return vmaxvq_s32((int32x4_t)v); }

INLINE void load_words(const Rows *rows, int at, vi word[4]) {
    int32x4_t row[4];
    UNROLL for (int r = 0; r < 4; r++) row[r] = (int32x4_t)vld1q_u8(row_start(rows, r) + at);
    int64x2_t even01 = (int64x2_t)vtrn1q_s32(row[0], row[1]);
    int64x2_t even23 = (int64x2_t)vtrn1q_s32(row[2], row[3]);
    int64x2_t odd01 = (int64x2_t)vtrn2q_s32(row[0], row[1]);
    int64x2_t odd23 = (int64x2_t)vtrn2q_s32(row[2], row[3]);
    word[0] = (vi)vtrn1q_s64(even01, even23);
    word[1] = (vi)vtrn1q_s64(odd01, odd23);
    word[2] = (vi)vtrn2q_s64(even01, even23);
    word[3] = (vi)vtrn2q_s64(odd01, odd23);
}

INLINE void split_halves(vi word, vf *low, vf *high) {
    *low = (vf)vcvt_f32_f16((float16x4_t)vmovn_u32((uint32x4_t)word));
    *high = (vf)vcvt_f32_f16((float16x4_t)vshrn_n_u32((uint32x4_t)word, 16));
}

INLINE vf load_halves(const uint16_t *p) { return (vf)vcvt_f32_f16((float16x4_t)vld1_u16(p)); }

INLINE vf gather_halves(const Rows *rows, int at) {
    uint16_t halves[LANES];
    UNROLL for (int r = 0; r < LANES; r++) halves[r] = half_at(rows, r, at);
    return load_halves(halves);
}

INLINE void store_halves(uint16_t *out, vf v) {
    vst1_u16(out, (uint16x4_t)vcvt_f16_f32((float32x4_t)v));
}

INLINE void store_bytes(int8_t *out, const vi level[BLOCK_VECTORS]) {
    UNROLL for (int i = 0; i < 8; i += 4) {
        int16x8_t front = vuzp1q_s16((int16x8_t)level[i], (int16x8_t)level[i + 1]);
        int16x8_t back = vuzp1q_s16((int16x8_t)level[i + 2], (int16x8_t)level[i + 3]);
        vst1q_s8(out + 4 * i, vuzp1q_s8((int8x16_t)front, (int8x16_t)back));
    }
}

/* With SPLIT_LEVELS nothing calls these. */
#define add_pair_dots(sum, w, x) (__builtin_trap(), (sum))
#define store_pairs(out, level) __builtin_trap()
