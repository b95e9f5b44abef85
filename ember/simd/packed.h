/* Reads the copies that backends/cpu/packing.py makes, which need no gathering and no transposing.
 *
 * A packed span takes the room of GROUP rows' spans in the file. It holds each of their whole words
 * as [GROUP], in order, and then, in the types that have one left over, their scale. */
#pragma once
#include "unpack.h"

/* As load_block, for one part of the rows. The compiler drops what a block has no use for. */
INLINE void load_packed(int type, const uint8_t *p, int part, Span *span) {
    const int words = span_bytes(type) / 4;
    const int header = span_blocks(type) > 1 ? 0 : words - (type == Q8_0 ? 8 : 4);
#define WORD(i) (vi) vload((const float *)p + (i) * GROUP + part * LANES)
    _Pragma("GCC unroll 52") for (int i = header; i < words; i++) span->word[i - header] = WORD(i);
    const uint8_t *scales = p + 4 * words * GROUP;
    if (type == MXFP4) {
        typedef uint8_t Exponents __attribute__((vector_size(LANES), aligned(1), may_alias));
        span->scale = mxfp4_scale(__builtin_convertvector(((const Exponents *)scales)[part], vu));
    } else if (span_bytes(type) % 4) {
        span->scale = load_halves((const uint16_t *)scales + part * LANES);
    } else {
        split_halves(WORD(type == Q2_K ? words - 1 : 0), &span->scale, &span->minimum);
    }
    if (type == Q5_0 || type == Q5_1) spread_fifth_bits((vu)WORD(header - 1), span);
#undef WORD
}

/* One part of a group of weight rows, as a tile walks along it: LANES rows of the file, or a packed
 * group. `packed` is a constant wherever these are inlined. */
typedef struct {
    int packed, part;
    const uint8_t *group;
    Rows rows;
} Source;

/* `w` is in the group's first row, or its packed span. */
INLINE Source source_at(int packed, const uint8_t *w, int64_t stride, int part) {
    return (Source){packed, part, w, rows_from(w + part * LANES * stride, stride)};
}

INLINE void read_block(int type, Source *source, int block, Span *span) {
    if (source->packed) load_packed(type, source->group, source->part, span);
    else load_block(type, &source->rows, block, span);
}

INLINE void next_span(int type, Source *source) {
    source->group += GROUP * span_bytes(type);
    advance_rows(&source->rows, span_bytes(type));
}
