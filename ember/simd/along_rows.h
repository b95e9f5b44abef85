/* Block dots that need no transpose, for a level whose vector holds one row's block as bytes.
 *
 * The lanes then hold parts of one exact sum, and are added up afterwards. That is paid for each
 * token, where a transpose is paid once, but the levels need no broadcast. See int_dots.h. */
#pragma once
#include "int_dots.h"

#if LANES == 8
/* As load_block, for the scales and minimums alone. */
INLINE void load_scales(int type, Rows *rows, int block, Span *span) {
    if (block) return;
    if (type == Q6_K) load_payload(rows, 48, 4, span);
    if (type == Q6_K || type == Q8_0 || type == IQ4_NL) {
        span->scale = gather_halves(rows, type == Q6_K ? 208 : 0);
    } else {
        load_payload(rows, 0, 4, span);
        read_header(type, span->word[0], span);
    }
}

/* A span whose word i is one row's words i to i + 7. So its quad 0 is a whole block, and its pairs
 * 0 and 1 are the block's even and odd weights. The compiler drops what a block has no use for.
 * Words that would reach past p + n_bytes are left out. */
INLINE void view_row(int type, const uint8_t *p, int n_bytes, Span *view) {
    if (has_table(type)) {
        const int first = span_bytes(type) - 16 * span_blocks(type);
        UNROLL for (int block = 0; block < span_blocks(type); block++)
            view->word[first / 4 + 4 * block] = spread_nibbles(p + first + 16 * block);
        return;
    }
    const int header = type == Q8_0 ? 2 : 0;
    UNROLL for (int i = 0; header + 4 * i + 32 <= n_bytes; i += 4)
        memcpy(view->word + i, p + header + 4 * i, sizeof(vi));
}

/* Q4_K's pairs stay 16 times too large in odd blocks. */
INLINE int row_shift(int type, int form, int block) {
    return type == Q4_K && form == PAIRS ? pair_shift(type, block, 0) : 0;
}

INLINE vi odd_weights(int type, const Rows *rows, int r, int block) {
    Span view;
    /* Reading a byte further on saves a shift, but must not pass the end of the last row. */
    const int is_last = r == LANES - 1, further = type == Q4_K && (!is_last || block < 6);
    view_row(type, row_start(rows, r) + further, span_bytes(type) - (further && is_last), &view);
    if (further) return stored_pair(type, &view, block, 0);
    vu16 pair = (vu16)stored_pair(type, &view, block, 1);
    return (vi)(pair >> pair_shift(type, block, 1) << row_shift(type, PAIRS, block));
}

/* For each token, eight parts of row r's dot. The first four are of weights 0 to 15. */
INLINE void dot_row(int type, int form, int tokens, const Rows *rows, int r, int block,
                    const TokenBlock *x, vi parts[]) {
    Span view;
    view_row(type, row_start(rows, r), span_bytes(type), &view);
    if (form == PAIRS) {
        vi even = stored_pair(type, &view, block, 0), odd = odd_weights(type, rows, r, block);
        EACH_TOKEN parts[t] =
            add_lane_pairs(pair_dots(even, token_words(x + t, 0)), odd, token_words(x + t, 8));
    } else {
        vi w = stored_quad(type, &view, block, 0);
        EACH_TOKEN parts[t] = add_lane_dots(weight_bits(type), isplat(0), w, token_words(x + t, 0));
    }
}

/* As dot_block, for the types of runs_along_rows. It gives both halves of a Q6_K block. */
INLINE void dot_along_rows(int type, int form, int tokens, Rows *rows, int block,
                           const TokenBlock *x, vi dot[][FEW_TOKENS]) {
    /* Blocks share bytes. Unless GCC forgets the addresses, it keeps those bytes on the stack for
     * the next block, which is up to a tenth slower than reading them again. */
    UNROLL for (int r = 0; r < LANES; r++) __asm__("" : "+r"(rows->start[r]));
    const int bits = form == PAIRS ? 16 : weight_bits(type);
    vi four[2][FEW_TOKENS];
    UNROLL for (int i = 0; i < 2; i++) {
        vi two[2][FEW_TOKENS], one[2][FEW_TOKENS];
        UNROLL for (int j = 0; j < 2; j++) {
            UNROLL for (int k = 0; k < 2; k++)
                dot_row(type, form, tokens, rows, 4 * i + 2 * j + k, block, x, one[k]);
            EACH_TOKEN two[j][t] = fold_two_rows(bits, one[0][t], one[1][t]);
        }
        EACH_TOKEN four[i][t] = fold_four_rows(bits, two[0][t], two[1][t]);
    }
    const int shift = row_shift(type, form, block);
    const int offset = form == PAIRS ? level_offset(type) : quad_offset(type);
    EACH_TOKEN {
        vi front = four[0][t], back = four[1][t];
        if (type != Q6_K)
            dot[0][t] = (fold_eight_rows(bits, front, back) >> shift) -
                        excess(type, offset, x + t, 0);
        else UNROLL for (int half = 0; half < 2; half++)
            dot[half][t] = join_halves(front, back, half) - excess(type, 32, x + t, half);
    }
}
#else /* Never called at the other levels. They only let dot_rows.h compile. */
#define load_scales(...) __builtin_trap()
#define dot_along_rows(...) __builtin_trap()
#endif
