/* Unpacks GGUF's weight types, LANES rows at a time, one row a lane.
 *
 * A span is one stored block: 32 or 256 weights. Every type is presented as blocks of 32
 * integers with a scale, so the tiles serve them all. A block's integers come as 16 pairs of
 * int16: pairs 2i and 2i + 1 hold weights (4i, 4i + 2) and (4i + 1, 4i + 3), because shifts and
 * masks give that order for free. For 8-bit activations they come as 8 quads of bytes, in order.
 *
 * `type`, `block` and `k` are constants wherever these are inlined, so the switches fold away. */
#pragma once
#include "vector.h"

enum { F32 = 0, F16 = 1, Q4_0 = 2, Q4_1 = 3, Q5_0 = 6, Q5_1 = 7, Q8_0 = 8,
       Q4_K = 12, Q5_K = 13, Q6_K = 14, BF16 = 30 };

#define EACH_QUANTIZED_TYPE(X, n) \
    X(Q8_0, n) X(Q4_0, n) X(Q4_1, n) X(Q5_0, n) X(Q5_1, n) X(Q4_K, n) X(Q5_K, n) X(Q6_K, n)

INLINE int is_quantized(int type) { return type != F32 && type != F16 && type != BF16; }

INLINE int span_blocks(int type) { return type == Q4_K || type == Q5_K || type == Q6_K ? 8 : 1; }

INLINE int span_bytes(int type) {
    switch (type) {
    case Q8_0: return 34;
    case Q4_0: return 18;
    case Q4_1: return 20;
    case Q5_0: return 22;
    case Q5_1: return 24;
    case Q4_K: return 144;
    case Q5_K: return 176;
    default: return 210;
    }
}

INLINE int weight_bits(int type) {
    if (type == Q8_0 || type == Q6_K) return type == Q8_0 ? 8 : 6;
    return type == Q4_0 || type == Q4_1 || type == Q4_K ? 4 : 5;
}

/* A weight is scale * integer, plus a minimum in some types. Q6_K has a scale for each half. */
INLINE int has_minimum(int type) {
    return type == Q4_1 || type == Q5_1 || type == Q4_K || type == Q5_K;
}

INLINE int scales_per_block(int type) { return type == Q6_K ? 2 : 1; }

typedef struct {
    vi word[52];     /* The span's payload, four bytes at a time. */
    vi fifth_bit[2]; /* Q5_0 and Q5_1: see spread_fifth_bits. */
    vf scale, minimum;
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

/* Loads what `block` needs and the blocks before it did not: loaded any earlier, a long span's
 * words would not stay in registers. Reads nothing outside the span. */
INLINE void load_block(int type, Rows *rows, int block, Span *span) {
    if (type == Q6_K) { /* The only type whose scale comes last. */
        if (block == 0) {
            load_payload(rows, 48, 4, span);
            span->scale = gather_halves(rows, 208);
        }
        if (block % 4 == 0) load_payload(rows, 32 + 2 * block, 8, span);
        if (block % 4 < 2) load_payload(rows, 16 * (block / 4) + 8 * (block % 4), 8, span);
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
            split_halves(edge[0], &span->scale, &span->minimum);
        }
        if (type == Q5_0) spread_fifth_bits((vu)edge[0] >> 16 | (vu)edge[1] << 16, span);
        if (type == Q5_1) spread_fifth_bits((vu)edge[1], span);
        load_run(rows, header, (span_bytes(type) - header) / 4, span->word);
    }
}

/* A stored integer is this much too large. */
INLINE int level_offset(int type) {
    return type == Q4_0 ? 8 : type == Q5_0 ? 16 : type == Q6_K ? 32 : 0;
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

/* Pair k of a block as it is stored: see level_offset and pair_shift. */
INLINE vi stored_pair(int type, const Span *span, int block, int k) {
    const vi *word = span->word;
    int quad = k / 2, byte = 8 * (k % 2);
    int nibble = nibble_at(type, block, k), shift = pair_shift(type, block, k);
    switch (type) {
    case Q8_0: return byte ? (vi)((vi16)word[quad] >> 8) : low_bytes(word[quad]);
    case Q4_0:
    case Q4_1: return move_bits(word[quad % 4], nibble, shift, 15 << shift);
    case Q5_0:
    case Q5_1:
        return move_bits(word[quad % 4], nibble, 0, 15) |
               move_bits(span->fifth_bit[k / 8], 4 * (quad % 4) + k % 2, 4, 16);
    case Q4_K: return move_bits(word[4 + 8 * (block / 2) + quad], nibble, shift, 15 << shift);
    default: return move_bits(joined_quad(type, word, block, quad), byte, 0, 0xFF);
    }
}

/* A quad's bytes are this much too large. */
INLINE int quad_offset(int type) { return type == Q8_0 ? BYTE_OFFSET : level_offset(type); }

INLINE vi stored_quad(int type, const Span *span, int block, int quad) {
    const vi *word = span->word;
    switch (type) {
    case Q8_0: return BYTE_OFFSET ? (vi)((vu)word[quad] ^ 0x80808080) : word[quad];
    case Q4_0:
    case Q4_1: return move_bits(word[quad % 4], 4 * (quad / 4), 0, 0x0F0F);
    case Q5_0:
    case Q5_1:
        return stored_pair(type, span, block, 2 * quad) |
               (vi)((vu16)stored_pair(type, span, block, 2 * quad + 1) << 8);
    case Q4_K: return move_bits(word[4 + 8 * (block / 2) + quad], 4 * (block % 2), 0, 0x0F0F);
    default: return joined_quad(type, word, block, quad);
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

/* The products below are exact: an 11-bit significand times at most 8 bits. Q6_K's signed byte is
 * converted at the top of its lane, where it needs no extending. */
INLINE vf span_scale(int type, const Span *span, int block, int half) {
    if (type == Q6_K) {
        int i = 2 * block + half;
        return span->scale * 0x1p-24f * to_float(move_byte(span->word[48 + i / 4], i % 4, 3));
    }
    return span_blocks(type) == 1 ? span->scale : span->scale * six_bit_factor(span, block, 0);
}

INLINE vf span_minimum(int type, const Span *span, int block) {
    return span_blocks(type) == 1 ? span->minimum : -span->minimum * six_bit_factor(span, block, 1);
}

/* Widens 16 bytes of each row to floats: column c goes to out + c * GROUP. */
INLINE void unpack_floats(int type, const uint8_t *p, int64_t stride, float *out) {
    vi word[4];
    Rows rows = rows_from(p, stride);
    load_words(&rows, 0, word);
    UNROLL for (int i = 0; i < 4; i++) {
        if (type == F32) {
            vstore(out + i * GROUP, (vf)word[i]);
            continue;
        }
        vf low = (vf)((vu)word[i] << 16), high = (vf)((vu)word[i] & 0xFFFF0000);
        if (type == F16) split_halves(word[i], &low, &high);
        vstore(out + 2 * i * GROUP, low);
        vstore(out + (2 * i + 1) * GROUP, high);
    }
}
