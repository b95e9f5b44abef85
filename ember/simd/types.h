/* Vector types of LANES 32-bit lanes, as GCC and Clang define them. A level sets LANES. */
#include <stdint.h>
#include <string.h>

#if LANES == 16 && defined(EMULATE_AVX512) || defined(__SANITIZE_ADDRESS__)
#define INLINE static inline /* Unrolled, these test builds take many minutes to compile. */
#define UNROLL
#else
#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#endif

/* Every level works on groups of 16 lanes, in PARTS vectors, so no result depends on LANES. */
#define GROUP 16
#define PARTS (GROUP / LANES)

/* A pass of this many tokens or fewer has them stored together: see TokenBlock. */
#define FEW_TOKENS (LANES == 16 ? 12 : INT_TILE_TOKENS)

/* Runs BODY(n) with n as a constant equal to `count`, from 1 to `most`. */
#define WITH_CONSTANT(count, most, BODY) \
    switch (count) { \
        CONSTANT_CASE(1, most, BODY) CONSTANT_CASE(2, most, BODY) CONSTANT_CASE(3, most, BODY) \
        CONSTANT_CASE(4, most, BODY) CONSTANT_CASE(5, most, BODY) CONSTANT_CASE(6, most, BODY) \
        CONSTANT_CASE(7, most, BODY) CONSTANT_CASE(8, most, BODY) CONSTANT_CASE(9, most, BODY) \
        CONSTANT_CASE(10, most, BODY) CONSTANT_CASE(11, most, BODY) CONSTANT_CASE(12, most, BODY) \
    }
#define CONSTANT_CASE(n, most, BODY) case n: if (n <= most) { BODY(n); } break;

/* A block of 32 activations takes this many vectors. */
#define BLOCK_VECTORS (32 / LANES)

typedef float vf __attribute__((vector_size(4 * LANES)));
typedef int32_t vi __attribute__((vector_size(4 * LANES)));
typedef uint32_t vu __attribute__((vector_size(4 * LANES)));
typedef int16_t vi16 __attribute__((vector_size(4 * LANES)));
typedef uint16_t vu16 __attribute__((vector_size(4 * LANES)));
typedef uint8_t vu8 __attribute__((vector_size(4 * LANES)));

INLINE vf vselect(vi mask, vf yes, vf no) { return (vf)((mask & (vi)yes) | (~mask & (vi)no)); }

/* Reads four bytes of any type, without breaking C's rules on aliasing. */
typedef int32_t Word __attribute__((may_alias));

/* LANES rows of weights, `stride` bytes apart. x86 has too few registers for 16 pointers, but
 * reaches four rows from one pointer at no cost. */
#define ROWS_A_POINTER (LANES == 16 ? 4 : 1)

typedef struct {
    const uint8_t *start[LANES / ROWS_A_POINTER];
    int64_t stride, thrice;
} Rows;

INLINE Rows rows_from(const uint8_t *p, int64_t stride) {
    Rows rows = {.stride = stride, .thrice = 3 * stride};
    UNROLL for (int i = 0; i < LANES / ROWS_A_POINTER; i++)
        rows.start[i] = p + i * ROWS_A_POINTER * stride;
    return rows;
}

INLINE const uint8_t *row_start(const Rows *rows, int r) {
    int own = r % ROWS_A_POINTER;
    return rows->start[r / ROWS_A_POINTER] + (own == 3 ? rows->thrice : own * rows->stride);
}

INLINE int16_t half_at(const Rows *rows, int r, int at) {
    int16_t half;
    memcpy(&half, row_start(rows, r) + at, 2);
    return half;
}

/* Called before each reading of the rows, so that GCC does not keep 16 addresses on the stack. */
INLINE void forget_addresses(Rows *rows) {
    if (ROWS_A_POINTER == 1) return;
    __asm__("" : "+r"(rows->stride), "+r"(rows->thrice));
    UNROLL for (int i = 0; i < LANES / ROWS_A_POINTER; i++) __asm__("" : "+r"(rows->start[i]));
}

INLINE void advance_rows(Rows *rows, int bytes) {
    UNROLL for (int i = 0; i < LANES / ROWS_A_POINTER; i++) rows->start[i] += bytes;
}
