"""What this CPU and this build can do. Compiled for the baseline, so always safe to import."""

cdef extern from *:
    """
    #if defined(__x86_64__)
    #include <cpuid.h>
    /* The built-in also checks that the operating system saves the wide registers. */
    static int has_avx2(void) {
        unsigned a, b, c, d;
        return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")
            && __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
    }
    #else
    static int has_avx2(void) { return 0; }
    #endif

    #ifdef _OPENMP
    #define HAS_OPENMP 1
    #else
    #define HAS_OPENMP 0
    #endif
    """
    bint has_avx2()
    bint HAS_OPENMP
    const char *COMPILER_VERSION "__VERSION__"

OPENMP = HAS_OPENMP
COMPILER = COMPILER_VERSION.decode("ascii")


def supported_levels():
    """The CPU levels that can run here, slowest first."""
    return ["portable", "avx2"] if has_avx2() else ["portable"]
