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

INLINE vf vselect(vi mask, vf yes, vf no) { return (vf)((mask & (vi)yes) | (~mask & (vi)no)); }
