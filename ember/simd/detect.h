/* Which levels this CPU runs. The x86 built-in also checks that the system saves the registers. */
#if defined(__x86_64__)
#include <cpuid.h>
#define HAS __builtin_cpu_supports

static int has_avx2(void) {
    unsigned a, b, c, d;
    return HAS("avx2") && HAS("fma") && __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
}

static int has_avxvnni(void) {
#ifndef BUILT_WITH_AVXVNNI
    return 0;
#elif defined(EMULATE_AVX512)
    return has_avx2();
#else
    unsigned a, b, c, d;
    return has_avx2() && __get_cpuid_count(7, 0, &a, &b, &c, &d) && a >= 1 &&
           __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a >> 4 & 1);
#endif
}

static int has_avx512(void) {
#ifdef EMULATE_AVX512
    return has_avx2();
#else
    return has_avx2() && HAS("avx512f") && HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl") &&
           HAS("avx512vnni");
#endif
}

#define has_neon() 0
#else
#define has_avx2() 0
#define has_avxvnni() 0
#define has_avx512() 0
#if defined(__linux__)
#include <sys/auxv.h>
#define has_neon() ((getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0)
#elif defined(__APPLE__)
#define has_neon() 1 /* Every Mac with an Arm CPU has the dot product. */
#else
#define has_neon() 0
#endif
#endif

#ifdef _OPENMP
#define HAS_OPENMP 1
#else
#define HAS_OPENMP 0
#endif
