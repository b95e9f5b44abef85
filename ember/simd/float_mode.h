/* Puts a thread in IEEE mode (round to nearest, subnormals kept) and back.
 * Other libraries in the process turn flush-to-zero on, which would change the bits. */
#pragma once
#include <stdint.h>

#if defined(__x86_64__)
#include <xmmintrin.h>
#define IEEE_MODE 0x1F80
static inline uint64_t swap_float_mode(uint64_t mode) {
    uint64_t before = _mm_getcsr();
    _mm_setcsr((unsigned)mode);
    return before;
}
#elif defined(__aarch64__)
#define IEEE_MODE 0
static inline uint64_t swap_float_mode(uint64_t mode) {
    uint64_t before;
    __asm__ volatile("mrs %0, fpcr\n\tmsr fpcr, %1" : "=&r"(before) : "r"(mode) : "memory");
    return before;
}
#else
#error "ember builds for x86-64 and aarch64"
#endif
