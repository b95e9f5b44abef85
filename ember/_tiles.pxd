# The weight types and integer tiles of simd/, for the level being built.
from libc.stdint cimport int32_t, int64_t, uint8_t, uintptr_t

from ember._code cimport Code
from ember._simd cimport vi


cdef extern from "simd/int_dots.h" nogil:
    enum:
        FEW_TOKENS
        INT_TILE_TOKENS

    ctypedef struct TokenBlock:
        pass

    bint is_quantized(int kind)
    int span_blocks(int kind)
    int span_bytes(int kind)
    void store_levels(bint fast, TokenBlock *x, const vi *levels)
    void store_sums(TokenBlock *x, float scale, const int32_t *half_sum)


cdef extern from "simd/dot_rows.h" nogil:
    enum:
        NEIGHBOURS
        ZEN5_NEIGHBOURS
        STREAMS
        PACKED_COPY
        ZEN5_PACKED_COPY

    bint made_by_intel()
    bint is_zen5()
    int direct_tokens(int kind, bint packed)
    int most_without_panel(int kind, bint packed)
    bint reads_in_streams(int kind, int64_t tokens, bint has_copy, bint intel)
    bint reads_packed(int kind, int tokens)
    bint takes_twins(int kind, int64_t tokens, int64_t tiles, int threads)
    void dot_rows(
        int kind, Code code, bint fast, int tokens, int layout, const uint8_t *w, int64_t stride,
        int part, int64_t blocks, const TokenBlock *x, int64_t together, float *sums,
    )


cdef extern from "simd/panel_tile.h" nogil:
    ctypedef struct PanelBlock:
        pass

    void unpack_rows(
        int kind, Code code, bint fast, bint packed, const uint8_t *w, int64_t stride, int part,
        int64_t blocks, PanelBlock *panel, uintptr_t ahead, int64_t ahead_step,
    )
    void first_row(int kind, const PanelBlock *panel, float *out)
    void int_tile(
        int kind, bint fast, int tokens, const PanelBlock *panel, int64_t blocks,
        const TokenBlock *x, int64_t together, float *sums, uintptr_t ahead, int64_t ahead_step,
    )


cdef extern from "simd/twin_tile.h" nogil:
    enum:
        TWIN_TOKENS

    void twin_tile(
        int kind, bint fast, int tokens, const PanelBlock *first, const PanelBlock *second,
        int64_t blocks, const TokenBlock *x, int64_t together, float *first_sums,
        float *second_sums, uintptr_t ahead, int64_t ahead_step,
    )
