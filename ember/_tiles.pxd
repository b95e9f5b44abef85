# The weight types and integer tiles of simd/, for the level being built.
from libc.stdint cimport int32_t, int64_t, uint8_t, uintptr_t

from ember._simd cimport vi


cdef extern from "simd/int_dots.h" nogil:
    enum:
        F32
        INT_TILE_TOKENS

    ctypedef struct TokenBlock:
        float scale
        float total
        int32_t half_sum[2]

    bint is_quantized(int kind)
    int span_blocks(int kind)
    int span_bytes(int kind)
    void unpack_floats(int kind, const uint8_t *p, int64_t stride, float *out)
    void store_levels(bint fast, TokenBlock *x, const vi *levels)


cdef extern from "simd/dot_rows.h" nogil:
    enum:
        STREAM_TOKENS

    bint reads_in_streams(int kind)
    void dot_rows(
        int kind, bint fast, int tokens, const uint8_t *w, int64_t stride, int64_t blocks,
        const TokenBlock *x, float *sums,
    )


cdef extern from "simd/panel_tile.h" nogil:
    ctypedef struct PanelBlock:
        pass

    ctypedef struct PackedBlock:
        pass

    void unpack_rows(
        int kind, bint fast, const uint8_t *w, int64_t stride, int64_t blocks, PanelBlock *panel,
        int part, uintptr_t ahead, int64_t ahead_step,
    )
    void unpack_packed(
        bint fast, const PackedBlock *w, int64_t blocks, PanelBlock *panel, uintptr_t ahead,
        int64_t ahead_step,
    )
    void first_row(int kind, const PanelBlock *panel, float *out)
    void int_tile(
        int kind, bint fast, int tokens, const PanelBlock *panel, int64_t blocks,
        const TokenBlock *x, float *sums, uintptr_t ahead, int64_t ahead_step,
    )
