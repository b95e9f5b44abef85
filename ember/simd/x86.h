/* What avx2.h and avx512.h share. */

/* The 16 bits at byte `at` of eight rows, from `first` on. */
INLINE __m128i eight_halves(const Rows *rows, int first, int at) {
    __m128i halves = _mm_setzero_si128();
#define INSERT(r) halves = _mm_insert_epi16(halves, half_at(rows, first + r, at), r);
    INSERT(0) INSERT(1) INSERT(2) INSERT(3) INSERT(4) INSERT(5) INSERT(6) INSERT(7)
#undef INSERT
    return halves;
}
