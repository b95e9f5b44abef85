# The vector primitives of simd/, for the level being built, and the sums that kernels share.
from libc.stdint cimport int32_t, int64_t, uint16_t, uintptr_t


cdef extern from "simd/vector.h" nogil:
    enum:
        LANES
        GROUP
        PARTS
        BLOCK_VECTORS

    ctypedef struct vf:
        pass

    ctypedef struct vi:
        pass

    vf vsplat(float x)
    vf vload(const float *p)
    vf vload_n(const float *p, int64_t n)
    void vstore(float *p, vf v)
    void vstore_n(float *p, vf v, int64_t n)
    void store_halves(uint16_t *p, vf v)
    vf vadd(vf a, vf b)
    vf vsub(vf a, vf b)
    vf vmul(vf a, vf b)
    vf vfma(vf a, vf b, vf c)
    vf vmax(vf a, vf b)
    vf vexp(vf x)
    vf vsoftcap(vf x, vf cap)
    float group_sum(const vf *parts)
    float largest_lane(vf v)

    void prefetch(uintptr_t address, int n_bytes)
    void prefetch_some(uintptr_t address, int64_t n_bytes)

    vi isplat(int32_t x)
    vi iadd(vi a, vi b)
    vi imax(vi a, vi b)
    vi magnitude_bits(vf x)
    vi round_to_int(vf x)
    float largest_magnitude(vi bits)
    int32_t lane_total(vi v)


cdef extern from "simd/float_tile.h" nogil:
    enum:
        FLOAT_TILE_TOKENS

    ctypedef struct Product:
        const float *a
        int64_t a_stride
        const void *b
        int64_t b_stride
        int64_t b_apart
        bint halves
        float *c
        int64_t c_stride
        bint from_zero
        uintptr_t ahead
        int64_t ahead_step

    int64_t count_float_tiles(int64_t rows, int64_t groups)
    void float_product(int64_t rows, int64_t groups, int64_t depth, Product *p)


cdef inline float ordered_sum(
    const float *x, const float *y, int64_t n, bint times_y
) noexcept nogil:
    # The order in which norms add: term i joins partial sum i % GROUP, and group_sum adds those.
    cdef vf sums[PARTS]
    cdef vf v
    cdef int64_t i, at
    cdef int part
    for part in range(PARTS):
        sums[part] = vsplat(0)
    for i from 0 <= i < n by GROUP:
        for part in range(PARTS):
            at = min(i + part * LANES, n)
            v = vload_n(x + at, n - at)
            sums[part] = (
                vfma(v, vload_n(y + at, n - at), sums[part]) if times_y else vadd(v, sums[part])
            )
    return group_sum(sums)


cdef inline float dot(const float *x, const float *y, int64_t n) noexcept nogil:
    return ordered_sum(x, y, n, True)


cdef inline float sum_of(const float *x, int64_t n) noexcept nogil:
    return ordered_sum(x, x, n, False)


cdef inline void center(const float *x, float *out, int64_t n) noexcept nogil:
    cdef int64_t i
    cdef vf mean = vsplat(sum_of(x, n) / <float>n)
    for i from 0 <= i < n by LANES:
        vstore_n(out + i, vsub(vload_n(x + i, n - i), mean), n - i)
