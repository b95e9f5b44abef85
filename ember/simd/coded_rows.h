/* Decodes LANES rows of a coded type, a block at a time, into a Span that unpack.h can read.
 *
 * A block's decoding is too long to repeat for each block of a span, as the other types' is. So
 * these types have loops of their own in the tiles. They have no packed copy. */
#pragma once
#include "unpack.h"

typedef struct {
    vu word[MOST_CODED_WORDS];
    vf scale;
} CodedSpan;

INLINE void load_coded_span(int type, Rows *rows, Code code, CodedSpan *span) {
    const int start = span_bytes(type) % 4, words = span_bytes(type) / 4, whole = words / 8 * 8;
    const int rest = words - whole > 4 ? 8 : 4; /* They overlap the words before. */
    vi *word = (vi *)span->word;
    UNROLL for (int i = 0; i < whole; i += 8) load_run(rows, start + 4 * i, 8, word + i);
    if (words > whole) load_run(rows, span_bytes(type) - 4 * rest, rest, word + words - rest);
    vf stored, junk;
    if (type == IQ1_M) split_halves((vi)scattered_half(span->word), &stored, &junk);
    else if (type != NVFP4) stored = gather_halves(rows, 0);
    span->scale = type == NVFP4 ? vsplat(code.factor) : stored * scale_unit(type);
}

/* An IQ type's scales are exact: an 11-bit significand times at most 5 bits. */
INLINE void decode_block(int type, const CodedSpan *from, Code code, int block, Span *to) {
    vu places[8];
    block_places(type, from->word, block, code.grid, places);
    UNROLL for (int k = 0; k < 8; k++) to->word[k] = quad_at_places(type, (vi)places[k]);
    UNROLL for (int half = 0; half < 2; half++) {
        vu own = half_code(type, from->word, block, half);
        vf factor = type == NVFP4 ? nvfp4_scale(own) : to_float((vi)(2 * own + 1));
        to->of_half[half] = from->scale * factor;
    }
}

/* Runs a statement for blocks `first` to `end` of rows, each decoded as `span`. */
#define EACH_DECODED_BLOCK(type, rows, code, first, end, statement) \
    for (int64_t at = 0; at < (end); at += span_blocks(type)) { \
        CodedSpan coded; \
        load_coded_span(type, &rows, code, &coded); \
        _Pragma("GCC unroll 1") \
        for (int block = at ? 0 : (first); block < span_blocks(type); block++) { \
            Span span; \
            decode_block(type, &coded, code, block, &span); \
            statement \
        } \
        advance_rows(&rows, span_bytes(type)); \
    }
