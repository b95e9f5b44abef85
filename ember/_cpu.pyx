"""What this CPU and this build can do. Compiled for the baseline, so always safe to import."""

cdef extern from "simd/detect.h":
    bint has_avx2()
    bint has_avxvnni()
    bint has_avx512()
    bint has_neon()
    bint HAS_OPENMP
    const char *COMPILER_VERSION "__VERSION__"

OPENMP = HAS_OPENMP
COMPILER = COMPILER_VERSION.decode("ascii")


def supported_levels():
    """The CPU levels that can run here, slowest first."""
    runs = {"portable": True, "avx2": has_avx2(), "avxvnni": has_avxvnni()}
    runs |= {"avx512": has_avx512(), "neon": has_neon()}
    return [level for level in runs if runs[level]]
