/* The vector primitives for AVX2 with FMA and F16C. portable.h says what each computes. */
#ifndef HAS_VNNI
#define HAS_VNNI 0
#elif defined(EMULATE_AVX512) /* For tests on other CPUs. */
#include <simde/x86/avx512.h>
#endif
#include <immintrin.h>

#define LANES 8
#define INT_TILE_TOKENS 4
#define FLOAT_TILE_SUMS 6
#define SPLIT_LEVELS 0
#define BYTE_OFFSET (HAS_VNNI ? 128 : 0)
#include "types.h"
#include "x86.h"

/* Without this GCC regroups a tile's integer sums into a tree, and spills it. */
#define KEEP_IN_REGISTER(v) __asm__("" : "+x"(v))

INLINE vf vfma(vf a, vf b, vf c) { return _mm256_fmadd_ps(a, b, c); }

INLINE vf vmax(vf a, vf b) { return _mm256_max_ps(a, b); }

INLINE vi imax(vi a, vi b) { return (vi)_mm256_max_epi32((__m256i)a, (__m256i)b); }

INLINE vi pair_dots(vi w, vi x) { return (vi)_mm256_madd_epi16((__m256i)w, (__m256i)x); }

#if HAS_VNNI
#ifdef EMULATE_AVX512
#define VNNI(name) sum = (vi)simde_mm256_##name##_epi32((__m256i)sum, (__m256i)w, (__m256i)x)
#else
#define VNNI(name) __asm__("%{vex%} vp" #name " %2, %1, %0" : "+x"(sum) : "x"(w), "xm"(x))
#endif

/* As add_pair_dots and add_quad_dots, with an x for each lane. */
INLINE vi add_lane_pairs(vi sum, vi w, vi x) {
    VNNI(dpwssd);
    return sum;
}

INLINE vi add_lane_dots(int bits, vi sum, vi w, vi x) {
    VNNI(dpbusd);
    return sum;
}

INLINE vi add_dots(int bits, vi a, vi b) { return a + b; }

INLINE vi quad_total(int bits, vi sum) { return sum; }
#else
INLINE vi add_lane_pairs(vi sum, vi w, vi x) { return sum + pair_dots(w, x); }

INLINE vi widen_sums(vi sums) { return pair_dots(sums, (vi)_mm256_set1_epi16(1)); }

/* maddubs wants w unsigned, so a signed w gives its sign to x, which is never -128. A whole
 * block of 4-bit products fits in int16, 16 * 15 * 127, so they stay two to a lane. */
INLINE vi quad_dots(int bits, vi w, vi x) {
    __m256i a = (__m256i)w, b = (__m256i)x;
    __m256i products = bits == 8 ? _mm256_maddubs_epi16(_mm256_abs_epi8(a), _mm256_sign_epi8(b, a))
                                 : _mm256_maddubs_epi16(a, b);
    return bits == 4 ? (vi)products : widen_sums((vi)products);
}

INLINE vi add_dots(int bits, vi a, vi b) { return bits == 4 ? (vi)((vi16)a + (vi16)b) : a + b; }

INLINE vi add_lane_dots(int bits, vi sum, vi w, vi x) {
    return add_dots(bits, sum, quad_dots(bits, w, x));
}

INLINE vi quad_total(int bits, vi sum) { return bits == 4 ? widen_sums(sum) : sum; }
#endif

INLINE vi add_pair_dots(vi sum, vi w, const Word *x) {
    return add_lane_pairs(sum, w, (vi)_mm256_set1_epi32(*x));
}

INLINE vi add_quad_dots(int bits, vi sum, vi w, const Word *x) {
    return add_lane_dots(bits, sum, w, (vi)_mm256_set1_epi32(*x));
}

/* Three steps from a vector of dots for each row to a lane for each row. After the second, each
 * half of a vector holds four rows' sums of that half. */
INLINE vi fold_two_rows(int bits, vi a, vi b) {
    return add_dots(bits, (vi)_mm256_unpacklo_epi32((__m256i)a, (__m256i)b),
                    (vi)_mm256_unpackhi_epi32((__m256i)a, (__m256i)b));
}

INLINE vi fold_four_rows(int bits, vi a, vi b) {
    return add_dots(bits, (vi)_mm256_unpacklo_epi64((__m256i)a, (__m256i)b),
                    (vi)_mm256_unpackhi_epi64((__m256i)a, (__m256i)b));
}

INLINE vi fold_eight_rows(int bits, vi a, vi b) {
    vi straight = (vi)_mm256_blend_epi32((__m256i)a, (__m256i)b, 0xF0);
    vi crossed = (vi)_mm256_permute2x128_si256((__m256i)a, (__m256i)b, 0x21);
    return quad_total(bits, add_dots(bits, straight, crossed));
}

/* The lower halves of a and b, or the upper ones. */
INLINE vi join_halves(vi a, vi b, int upper) {
    return (vi)(upper ? _mm256_permute2x128_si256((__m256i)a, (__m256i)b, 0x31)
                      : _mm256_inserti128_si256((__m256i)a, _mm256_castsi256_si128((__m256i)b), 1));
}

INLINE vi move_byte(vi word, int from, int to) {
    const vu first_bytes = {0, 4, 8, 12, 0, 4, 8, 12};
    vu order = (first_bytes + from) << 8 * to | ~(0xFFu << 8 * to);
    return (vi)_mm256_shuffle_epi8((__m256i)word, (__m256i)order);
}

INLINE vi look_up(const int8_t table[16], vi indices) {
    __m128i entries = _mm_loadu_si128((const __m128i_u *)table);
    return (vi)_mm256_shuffle_epi8(_mm256_set_m128i(entries, entries), (__m256i)indices);
}

INLINE vu look_up_pairs(const uint16_t *table, int size, vu indices) {
    __m256i low = _mm256_i32gather_epi32((const int *)table, (__m256i)(indices & 0xFFFF), 2);
    __m256i high = _mm256_i32gather_epi32((const int *)table, (__m256i)(indices >> 16), 2);
    return (vu)_mm256_blend_epi16(low, _mm256_slli_epi32(high, 16), 0xAA);
}

/* 16 bytes as 32: their low nibbles, and then their high ones. Each byte's top half is junk. */
INLINE vi spread_nibbles(const uint8_t *p) {
    vu twice = (vu)_mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i_u *)p));
    return (vi)(twice >> (vu){0, 0, 0, 0, 4, 4, 4, 4});
}

/* One multiplication, where two shifts would queue behind the shuffles of load_words. */
INLINE vi low_bytes(vi word) {
    return (vi)_mm256_maddubs_epi16(_mm256_set1_epi16(1), (__m256i)word);
}

#define FOLD(op, v) \
    __m128i r = op(_mm256_castsi256_si128((__m256i)v), _mm256_extracti128_si256((__m256i)v, 1)); \
    r = op(r, _mm_shuffle_epi32(r, 0x4E)); \
    return _mm_cvtsi128_si32(op(r, _mm_shuffle_epi32(r, 0xB1)))

INLINE int32_t lane_total(vi v) { FOLD(_mm_add_epi32, v); }

INLINE int32_t lane_maximum(vi v) { FOLD(_mm_max_epi32, v); }

INLINE void load_words(const Rows *rows, int at, vi word[4]) {
    /* Rows r and r + 4 share a register from the start, so no shuffle crosses its halves. */
    __m256i row[4];
    UNROLL for (int r = 0; r < 4; r++)
        row[r] = _mm256_loadu2_m128i((const __m128i_u *)(row_start(rows, r + 4) + at),
                                     (const __m128i_u *)(row_start(rows, r) + at));
    __m256i front01 = _mm256_unpacklo_epi32(row[0], row[1]);
    __m256i front23 = _mm256_unpacklo_epi32(row[2], row[3]);
    __m256i back01 = _mm256_unpackhi_epi32(row[0], row[1]);
    __m256i back23 = _mm256_unpackhi_epi32(row[2], row[3]);
    word[0] = (vi)_mm256_unpacklo_epi64(front01, front23);
    word[1] = (vi)_mm256_unpackhi_epi64(front01, front23);
    word[2] = (vi)_mm256_unpacklo_epi64(back01, back23);
    word[3] = (vi)_mm256_unpackhi_epi64(back01, back23);
}

INLINE void split_halves(vi word, vf *low, vf *high) {
    const __m128i lows_first = _mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15);
    __m256i sorted = _mm256_shuffle_epi8((__m256i)word, _mm256_broadcastsi128_si256(lows_first));
    sorted = _mm256_permute4x64_epi64(sorted, 0xD8);
    *low = _mm256_cvtph_ps(_mm256_castsi256_si128(sorted));
    *high = _mm256_cvtph_ps(_mm256_extracti128_si256(sorted, 1));
}

INLINE vf load_halves(const uint16_t *p) {
    return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i_u *)p));
}

INLINE vf gather_halves(const Rows *rows, int at) {
    return _mm256_cvtph_ps(eight_halves(rows, 0, at));
}

INLINE void store_halves(uint16_t *out, vf v) {
    _mm_storeu_si128((__m128i_u *)out, _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}

INLINE void store_pairs(int16_t *out, const vi level[BLOCK_VECTORS]) {
    const __m128i evens_first = _mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15);
    UNROLL for (int i = 0; i < 2; i++) {
        __m256i packed = _mm256_packs_epi32((__m256i)level[2 * i], (__m256i)level[2 * i + 1]);
        packed = _mm256_shuffle_epi8(packed, _mm256_broadcastsi128_si256(evens_first));
        packed = _mm256_permutevar8x32_epi32(packed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
        _mm256_storeu2_m128i((__m128i_u *)(out + 16 + 8 * i), (__m128i_u *)(out + 8 * i), packed);
    }
}

INLINE void store_bytes(int8_t *out, const vi level[BLOCK_VECTORS]) {
    __m256i packed = _mm256_packs_epi16(_mm256_packs_epi32((__m256i)level[0], (__m256i)level[1]),
                                        _mm256_packs_epi32((__m256i)level[2], (__m256i)level[3]));
    __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
    _mm256_storeu_si256((__m256i_u *)out, _mm256_permutevar8x32_epi32(packed, order));
}
