/* The vector primitives for AVX2 with FMA and F16C. portable.h says what each computes. */
#include <immintrin.h>

#define LANES 8
#define INT_TILE_TOKENS 4
#define FLOAT_TILE_TOKENS 6
#include "types.h"

/* Without this GCC regroups a tile's integer sums into a tree, and spills it. */
#define KEEP_IN_REGISTER(v) __asm__("" : "+x"(v))

INLINE vf vfma(vf a, vf b, vf c) { return _mm256_fmadd_ps(a, b, c); }

INLINE vf vmax(vf a, vf b) { return _mm256_max_ps(a, b); }

INLINE vi imax(vi a, vi b) { return (vi)_mm256_max_epi32((__m256i)a, (__m256i)b); }

INLINE vi dot_pairs(vi a, vi b) { return (vi)_mm256_madd_epi16((__m256i)a, (__m256i)b); }

INLINE void load_words(const uint8_t *p, int64_t stride, vi word[4]) {
    /* Rows r and r + 4 share a register from the start, so no shuffle crosses its halves. */
    __m256i row[4];
    UNROLL for (int r = 0; r < 4; r++)
        row[r] = _mm256_loadu2_m128i((const __m128i_u *)(p + (r + 4) * stride),
                                     (const __m128i_u *)(p + r * stride));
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

INLINE void store_pairs(int16_t *out, vi a, vi b) {
    __m256i packed = _mm256_packs_epi32(_mm256_shuffle_epi32((__m256i)a, 0xD8),
                                        _mm256_shuffle_epi32((__m256i)b, 0xD8));
    _mm256_storeu_si256((__m256i_u *)out, _mm256_permute4x64_epi64(packed, 0xD8));
}
