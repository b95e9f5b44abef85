/* Unpacks GGUF's weight types, LANES rows at a time, one row a lane.
 *
 * A block's integers come as 16 pairs of int16: pairs 2i and 2i + 1 hold weights (4i, 4i + 2) and
 * (4i + 1, 4i + 3), because shifts and masks give that order for free. For 8-bit activations they
 * come as 8 quads of bytes, in order.
 *
 * `type`, `block` and `k` are constants wherever these are inlined, so the switches fold away. */
#pragma once
#include "weight_types.h"

typedef struct {
    vi word[52];     /* The span's payload, four bytes at a time; or a coded block's quads. */
    vi fifth_bit[2]; /* Q5_0 and Q5_1: see spread_fifth_bits. */
    vf scale, minimum;
    vf of_half[2];   /* A coded block's scales. */
} Span;

/* Reads 4 or 8 words from byte `at` of each row. */
INLINE void load_run(Rows *rows, int at, int count, vi *word) {
    forget_addresses(rows);
#ifdef LOADS_EIGHT_WORDS
    if (count == 8) return load_eight_words(rows, at, word);
#endif
    UNROLL for (int i = 0; i < count; i += 4) load_words(rows, at + 4 * i, word + i);
}

/* For a span that is whole words from its start. */
INLINE void load_payload(Rows *rows, int first, int count, Span *span) {
    load_run(rows, 4 * first, count, span->word + first);
}

/* For each 16 weights: bit e of a lane's low half is weight e's, and of its high half
 * weight e + 2's. */
INLINE void spread_fifth_bits(vu bits, Span *span) {
    span->fifth_bit[0] = (vi)((bits & 0xFFFF) | bits >> 2 << 16);
    span->fifth_bit[1] = (vi)(bits >> 16 | bits >> 18 << 16);
}

/* The scale of a span that starts with it, and any minimum. */
INLINE void read_header(int type, vi word, Span *span) {
    if (type == MXFP4) span->scale = mxfp4_scale((vu)word & 0xFF);
    else split_halves(word, &span->scale, &span->minimum);
}

/* Loads what `block` needs and the blocks before it did not: loaded any earlier, a long span's
 * words would not stay in registers. Reads nothing outside the span. */
INLINE void load_block(int type, Rows *rows, int block, Span *span) {
    if (type == Q6_K) {
        if (block == 0) {
            load_payload(rows, 48, 4, span);
            span->scale = gather_halves(rows, 208);
        }
        if (block % 4 == 0) load_payload(rows, 32 + 2 * block, 8, span);
        if (block % 4 < 2) load_payload(rows, 16 * (block / 4) + 8 * (block % 4), 8, span);
    } else if (type == Q3_K) {
        if (block == 0) {
            load_payload(rows, 23, 4, span);
            span->scale = gather_halves(rows, 108);
            load_payload(rows, 0, 8, span);
        }
        if (block % 4 == 0) load_payload(rows, 8 + 2 * block, 8, span);
    } else if (type == Q2_K) {
        if (block == 0) {
            load_payload(rows, 17, 4, span);
            split_halves(span->word[20], &span->scale, &span->minimum);
            load_payload(rows, 0, 4, span);
        }
        if (block % 4 == 0) load_payload(rows, 4 + 2 * block, 8, span);
    } else if (span_blocks(type) > 1) {
        int first_nibbles = span_bytes(type) / 4 - 32;
        if (block == 0) {
            load_payload(rows, 0, 4, span);
            if (type == Q5_K) load_payload(rows, 4, 8, span);
            split_halves(span->word[0], &span->scale, &span->minimum);
        }
        if (block % 2 == 0) load_payload(rows, first_nibbles + 4 * block, 8, span);
    } else {
        int header = span_bytes(type) % 16;
        vi edge[4];
        if (header == 2) {
            forget_addresses(rows);
            span->scale = gather_halves(rows, 0);
        } else {
            load_run(rows, 0, 4, edge);
            read_header(type, edge[0], span);
        }
        if (type == Q5_0) spread_fifth_bits((vu)edge[0] >> 16 | (vu)edge[1] << 16, span);
        if (type == Q5_1) spread_fifth_bits((vu)edge[1], span);
        load_run(rows, header, (span_bytes(type) - header) / 4, span->word);
    }
}

/* Where a pair's nibbles lie in their 16 bits. In the 32-weight types, low nibbles are weights 0
 * to 15 and high nibbles the rest; in the others they belong to two blocks. */
INLINE int nibble_at(int type, int block, int k) {
    return 8 * (k % 2) + 4 * (span_blocks(type) == 1 ? k / 8 : block % 2);
}

/* The 4-bit types mask three of their four nibbles where they lie, which saves a shift each.
 * Such a pair is too large by 2 to this power. 16 products with it still fit in 32 bits. */
INLINE int pair_shift(int type, int block, int k) {
    return weight_bits(type) == 4 ? nibble_at(type, block, k) % 12 : 0;
}

/* Shifts both 16-bit halves of each lane so that bit `from` lands on bit `to`, and masks them. */
INLINE vi move_bits(vi word, int from, int to, uint16_t mask) {
    vu16 moved = from > to ? (vu16)word >> (from - to) : (vu16)word << (to - from);
    return (vi)(to == 0 && 0xFFFF >> from == mask ? moved : moved & mask);
}

/* The byte-wide weights of the two types that are put together from two places. With every step
 * on one type of vector, GCC makes one instruction of the last two for AVX-512. */
INLINE vi joined_quad(int type, const vi *word, int block, int quad) {
    int half = block / 4, g = block % 4, five = type == Q5_K;
    vu low = (vu)(five ? word[12 + 8 * (block / 2) + quad] : word[16 * half + 8 * (g % 2) + quad]);
    vu high = (vu)(five ? word[4 + quad] : word[32 + 8 * half + quad]);
    int low_at = 4 * (five ? block % 2 : g / 2), high_at = five ? block : 2 * g;
    high = high_at > 4 ? high >> (high_at - 4) : high << (4 - high_at);
    return (vi)((low >> low_at & 0x0F0F0F0F) | (high & (five ? 0x10101010 : 0x30303030)));
}

/* What must be subtracted from a quad's bytes to give the true integers. */
INLINE int quad_offset(int type) {
    return weight_bits(type) == 8 ? BYTE_OFFSET : level_offset(type);
}

INLINE vi quad_at_places(int type, vi places) {
    int8_t table[16];
    UNROLL for (int i = 0; i < 16; i++) table[i] = (int8_t)(table_of(type)[i] + quad_offset(type));
    return look_up(table, places);
}

/* For a type that has a table. Low nibbles are a block's weights 0 to 15. */
INLINE vi table_quad(int type, const vi *word, int block, int quad) {
    vi both = word[(type == IQ4_XS ? 2 + 4 * block : 0) + quad % 4];
    return quad_at_places(type, move_bits(both, 4 * (quad / 4), 0, 0x0F0F));
}

/* Q2_K has a byte for each 16 weights, with factors of their scale (0) and their minimum (1). */
INLINE vi four_bit_factor(const Span *span, int block, int half, int which) {
    const int i = 2 * block + half;
    return (vi)((vu)span->word[i / 4] >> (8 * (i % 4) + 4 * which) & 15);
}

/* Q2_K and Q3_K keep two bits of four blocks in each byte. */
INLINE vi two_bit_quad(int type, const Span *span, int block, int quad) {
    const vi *word = span->word + (type == Q2_K ? 4 : 8) + 8 * (block / 4);
    vi low = move_bits(word[quad], 2 * (block % 4), 0, 0x0303);
    if (type == Q2_K) { /* At most 3 * 15, so no byte carries into the next. */
        vi factor = four_bit_factor(span, block, quad / 4, 0);
        return (vi)((vu16)low * (vu16)(factor | factor << 16));
    }
    /* Q3_K's three bits are 4 too large, and level_offset is 32. */
    return (low | move_bits(span->word[quad], block, 2, 0x0404)) + 0x1C1C1C1C;
}

/* For the types whose pairs are made of their quads. */
INLINE vi byte_wide_quad(int type, const Span *span, int block, int quad) {
    if (type == Q8_0) return (vi)((vu)span->word[quad] ^ BYTE_OFFSET * 0x01010101u);
    if (is_coded(type)) return span->word[quad];
    if (has_table(type)) return table_quad(type, span->word, block, quad);
    if (type == Q2_K || type == Q3_K) return two_bit_quad(type, span, block, quad);
    return joined_quad(type, span->word, block, quad);
}

/* Pair k of a block as it is stored: see level_offset and pair_shift. */
INLINE vi stored_pair(int type, const Span *span, int block, int k) {
    const vi *word = span->word;
    int quad = k / 2, byte = 8 * (k % 2);
    int nibble = nibble_at(type, block, k), shift = pair_shift(type, block, k);
    switch (type) {
    case Q4_0:
    case Q4_1: return move_bits(word[quad % 4], nibble, shift, 15 << shift);
    case Q5_0:
    case Q5_1:
        return move_bits(word[quad % 4], nibble, 0, 15) |
               move_bits(span->fifth_bit[k / 8], 4 * (quad % 4) + k % 2, 4, 16);
    case Q4_K: return move_bits(word[4 + 8 * (block / 2) + quad], nibble, shift, 15 << shift);
    }
    vi bytes = byte_wide_quad(type, span, block, quad);
    if (weight_bits(type) < 8) return move_bits(bytes, byte, 0, 0xFF);
    bytes = (vi)((vu)bytes ^ BYTE_OFFSET * 0x01010101u); /* Pairs are signed. */
    return byte ? (vi)((vi16)bytes >> 8) : low_bytes(bytes);
}

INLINE vi stored_quad(int type, const Span *span, int block, int quad) {
    const vi *word = span->word;
    switch (type) {
    case Q4_0:
    case Q4_1: return move_bits(word[quad % 4], 4 * (quad / 4), 0, 0x0F0F);
    case Q5_0:
    case Q5_1:
        return stored_pair(type, span, block, 2 * quad) |
               (vi)((vu16)stored_pair(type, span, block, 2 * quad + 1) << 8);
    case Q4_K: return move_bits(word[4 + 8 * (block / 2) + quad], 4 * (block % 2), 0, 0x0F0F);
    default: return byte_wide_quad(type, span, block, quad);
    }
}

/* Pair k of a block as its true integers. */
INLINE vi true_pair(int type, const Span *span, int block, int k) {
    vu16 pair = (vu16)stored_pair(type, span, block, k) >> pair_shift(type, block, k);
    return (vi)(pair - (uint16_t)level_offset(type));
}

/* Q4_K and Q5_K pack a 6-bit factor for each block's scale (0) and minimum (1) in 12 bytes. */
INLINE vf six_bit_factor(const Span *span, int block, int which) {
    vu own = (vu)span->word[1 + which], shared = (vu)span->word[3];
    vu four = block < 4 ? own & 0x3F3F3F3F
                        : (shared >> 4 * which & 0x0F0F0F0F) | (own >> 2 & 0x30303030);
    return to_float(move_byte((vi)four, block % 4, 0));
}

/* Q3_K has a factor for each half of a block, and IQ4_XS one for each block. Each is four bits in
 * one place and two in another, and 32 too large. */
INLINE vf split_factor(int type, const Span *span, int block, int half) {
    const vu *word = (const vu *)span->word;
    const int i = 2 * block + half, byte = 8 * (i % 4);
    vu low = type == Q3_K ? word[24 + i % 8 / 4] >> (byte + 4 * (i / 8)) : word[1] >> 4 * block;
    vu high = type == Q3_K ? word[26] >> (byte + 2 * (i / 4)) : word[0] >> (16 + 2 * block);
    return to_float((vi)((low & 15) | (high & 3) << 4) - 32);
}

/* The products below are exact: an 11-bit significand times at most 8 bits. Q6_K's signed byte is
 * converted at the top of its lane, where it needs no extending. */
INLINE vf span_scale(int type, const Span *span, int block, int half) {
    if (is_coded(type)) return span->of_half[half];
    if (type == Q6_K) {
        int i = 2 * block + half;
        return span->scale * 0x1p-24f * to_float(move_byte(span->word[48 + i / 4], i % 4, 3));
    }
    if (type == Q3_K || type == IQ4_XS) return span->scale * split_factor(type, span, block, half);
    if (type == Q4_K || type == Q5_K) return span->scale * six_bit_factor(span, block, 0);
    return span->scale;
}

/* For Q2_K: the factors of a block's two minimums, in a lane's low and high 16 bits. */
INLINE vi minimum_factors(const Span *span, int block) {
    return four_bit_factor(span, block, 0, 1) | four_bit_factor(span, block, 1, 1) << 16;
}

INLINE vf span_minimum(int type, const Span *span, int block) {
    return span_blocks(type) == 1 ? span->minimum : -span->minimum * six_bit_factor(span, block, 1);
}
