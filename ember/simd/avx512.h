/* The vector primitives for AVX-512 with BW and VNNI. portable.h says what each computes. */
#ifdef EMULATE_AVX512 /* For tests on other CPUs. */
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#define KEEP_IN_REGISTER(v) (void)(v)
#else
#define KEEP_IN_REGISTER(v) __asm__("" : "+v"(v))
#endif
#include <immintrin.h>

#define LANES 16
#define INT_TILE_TOKENS 8
#define FLOAT_TILE_SUMS 24
/* Two vpdpbusd take as many products as two vpdpwssd, but the weights stay bytes, so a panel is
 * half the size. On Zen 4 that is 1.17 times as fast for 8 tokens, and 1.04 for 52. */
#define SPLIT_LEVELS 1
#define BYTE_OFFSET 128
#include "types.h"
#include "x86.h"

INLINE vf vfma(vf a, vf b, vf c) { return _mm512_fmadd_ps(a, b, c); }

INLINE vf vmax(vf a, vf b) { return _mm512_max_ps(a, b); }

INLINE vi imax(vi a, vi b) { return (vi)_mm512_max_epi32((__m512i)a, (__m512i)b); }

INLINE vi add_quad_dots(int bits, vi sum, vi w, const Word *x) {
#ifdef EMULATE_AVX512
    return (vi)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)w, _mm512_set1_epi32(*x));
#else /* It can broadcast x as it loads it, but GCC 12 spends another instruction on that. */
    __asm__("vpdpbusd %2%{1to16%}, %1, %0" : "+v"(sum) : "v"(w), "m"(*x));
    return sum;
#endif
}

/* As add_quad_dots, with x in a register. Only this level has it, for twin_tile.h. */
INLINE vi add_lane_dots(vi sum, vi w, vi x) {
#ifdef EMULATE_AVX512
    return (vi)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)w, (__m512i)x);
#else
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(w), "v"(x));
    return sum;
#endif
}

INLINE vi quad_total(int bits, vi sum) { return sum; }

INLINE vi low_bytes(vi word) {
    return (vi)_mm512_maddubs_epi16(_mm512_set1_epi16(1), (__m512i)word);
}

INLINE vi move_byte(vi word, int from, int to) {
    const vu first_bytes = {0, 4, 8, 12, 0, 4, 8, 12, 0, 4, 8, 12, 0, 4, 8, 12};
    vu order = (first_bytes + from) << 8 * to | ~(0xFFu << 8 * to);
    return (vi)_mm512_shuffle_epi8((__m512i)word, (__m512i)order);
}

INLINE vi look_up(const int8_t table[16], vi indices) {
    __m512i entries = _mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i_u *)table));
    return (vi)_mm512_shuffle_epi8(entries, (__m512i)indices);
}

/* A permutation chooses among 64 entries. Eight of them take a quarter of two gathers' time. Where
 * its mask is clear it leaves the index, so a second permutation can fill in the rest. */
INLINE vu look_up_pairs(const uint16_t *table, int size, vu indices) {
#define HAS(bit) _mm512_test_epi16_mask((__m512i)indices, _mm512_set1_epi16(bit))
#define AMONG_64(at, mask, among) \
    _mm512_mask2_permutex2var_epi16(_mm512_loadu_si512(table + (at)), (__m512i)(among), mask, \
                                    _mm512_loadu_si512(table + (at) + 32))
    const __mmask32 later = HAS(64), earlier = ~later;
    __m512i found[16];
    UNROLL for (int i = 0; i < size / 128; i++)
        found[i] = AMONG_64(128 * i + 64, later, AMONG_64(128 * i, earlier, indices));
    UNROLL for (int level = 0; level < 4; level++)
        UNROLL for (int i = 0; i < size >> (8 + level); i++)
            found[i] = _mm512_mask_blend_epi16(HAS(128 << level), found[2 * i], found[2 * i + 1]);
    return (vu)found[0];
#undef AMONG_64
#undef HAS
}

#define LOWER(v) _mm512_castsi512_si256((__m512i)(v))
#define UPPER(v) _mm512_extracti64x4_epi64((__m512i)(v), 1)
#define JOIN(a, b) _mm512_inserti64x4(_mm512_castsi256_si512((__m256i)(a)), (__m256i)(b), 1)

#define FOLD(op, v) \
    __m256i wide = _mm256_##op(LOWER(v), UPPER(v)); \
    __m128i r = _mm_##op(_mm256_castsi256_si128(wide), _mm256_extracti128_si256(wide, 1)); \
    r = _mm_##op(r, _mm_shuffle_epi32(r, 0x4E)); \
    return _mm_cvtsi128_si32(_mm_##op(r, _mm_shuffle_epi32(r, 0xB1)))

INLINE int32_t lane_total(vi v) { FOLD(add_epi32, v); }

INLINE int32_t lane_maximum(vi v) { FOLD(max_epi32, v); }

/* Within each quarter of four registers. */
INLINE void transpose_quarters(const __m512i row[4], vi word[4]) {
    __m512i front01 = _mm512_unpacklo_epi32(row[0], row[1]);
    __m512i front23 = _mm512_unpacklo_epi32(row[2], row[3]);
    __m512i back01 = _mm512_unpackhi_epi32(row[0], row[1]);
    __m512i back23 = _mm512_unpackhi_epi32(row[2], row[3]);
    word[0] = (vi)_mm512_unpacklo_epi64(front01, front23);
    word[1] = (vi)_mm512_unpackhi_epi64(front01, front23);
    word[2] = (vi)_mm512_unpacklo_epi64(back01, back23);
    word[3] = (vi)_mm512_unpackhi_epi64(back01, back23);
}

INLINE void load_words(const Rows *rows, int at, vi word[4]) {
    /* Rows r, r + 4, r + 8 and r + 12 share a register, so no shuffle crosses its quarters. */
#define ROW(r) _mm_loadu_si128((const __m128i_u *)(row_start(rows, r) + at))
    __m512i row[4];
    UNROLL for (int r = 0; r < 4; r++) {
        row[r] = _mm512_inserti32x4(_mm512_castsi128_si512(ROW(r)), ROW(r + 4), 1);
        row[r] = _mm512_inserti32x4(_mm512_inserti32x4(row[r], ROW(r + 8), 2), ROW(r + 12), 3);
    }
#undef ROW
    transpose_quarters(row, word);
}

/* Two load_words in half their loads, and four fifths of their shuffles. */
#define LOADS_EIGHT_WORDS
INLINE void load_eight_words(const Rows *rows, int at, vi word[8]) {
#define ROW(r) _mm256_loadu_si256((const __m256i_u *)(row_start(rows, r) + at))
    __m512i front[4], back[4];
    UNROLL for (int r = 0; r < 4; r++) {
        __m512i early = JOIN(ROW(r), ROW(r + 4)), late = JOIN(ROW(r + 8), ROW(r + 12));
        front[r] = _mm512_shuffle_i32x4(early, late, 0x88);
        back[r] = _mm512_shuffle_i32x4(early, late, 0xDD);
    }
#undef ROW
    transpose_quarters(front, word);
    transpose_quarters(back, word + 4);
}

typedef uint16_t Halves __attribute__((vector_size(32)));
typedef int8_t Bytes __attribute__((vector_size(16)));

#ifdef EMULATE_AVX512 /* SIMDe 0.7 lacks these two conversions. */
#define _mm512_cvtph_ps(h) \
    (vf) JOIN(_mm256_cvtph_ps(_mm256_castsi256_si128(h)), \
              _mm256_cvtph_ps(_mm256_extracti128_si256(h, 1)))
#define _mm512_cvtps_ph(v, mode) \
    _mm256_set_m128i(_mm256_cvtps_ph((__m256)UPPER(v), mode), \
                     _mm256_cvtps_ph((__m256)LOWER(v), mode))
#endif

INLINE void split_halves(vi word, vf *low, vf *high) {
    *low = _mm512_cvtph_ps((__m256i) __builtin_convertvector(word, Halves));
    *high = _mm512_cvtph_ps((__m256i) __builtin_convertvector(word >> 16, Halves));
}

INLINE vf load_halves(const uint16_t *p) {
    return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i_u *)p));
}

INLINE vf gather_halves(const Rows *rows, int at) {
    return _mm512_cvtph_ps(_mm256_set_m128i(eight_halves(rows, 8, at), eight_halves(rows, 0, at)));
}

INLINE void store_halves(uint16_t *out, vf v) {
    _mm256_storeu_si256((__m256i_u *)out, _mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}

INLINE void store_bytes(int8_t *out, const vi level[BLOCK_VECTORS]) {
    UNROLL for (int i = 0; i < 2; i++) {
        Bytes narrow = __builtin_convertvector(level[i], Bytes);
        memcpy(out + 16 * i, &narrow, 16);
    }
}

/* With SPLIT_LEVELS nothing calls these. */
#define add_pair_dots(sum, w, x) (__builtin_trap(), (sum))
#define store_pairs(out, level) __builtin_trap()
