/* The coded types: the IQ types that have a grid, and NVFP4. Each of their weights is one of 16
 * integers, and this file finds its place among them. A GPU's repack.cl reads it too.
 *
 * `word` is a span's bytes after any float16 at its start. formats/grids.py lays out a grid. */
#pragma once

INLINE int is_coded(int type) {
    return (type >= IQ2_XXS && type <= IQ1_S) || type == IQ3_S || type == IQ2_S || type == IQ1_M ||
           type == NVFP4;
}

#define MOST_CODED_WORDS 27

INLINE int grid_entries(int type) {
    if (type == IQ2_XXS || type == IQ3_XXS) return 256;
    return type == IQ2_XS || type == IQ3_S ? 512 : type == IQ2_S ? 1024 : 2048;
}

/* Number `i` of the fields of `bits` bits that start at a word, with junk above it. */
INLINE vu field(const vu *word, int bits, unsigned i) {
    return word[i / (32 / bits)] >> bits * (i % (32 / bits));
}

/* IQ1_M's float16 scale is the top four bits of four numbers. */
INLINE vu scattered_half(const vu *word) {
    return (word[12] >> 12 & 0xF) | (word[12] >> 24 & 0xF0) | (word[13] >> 4 & 0xF00) |
           (word[13] >> 16 & 0xF000);
}

/* Of a block's first or `second` half: the s of its scale, d * (2s + 1), or NVFP4's scale's byte. */
INLINE vu half_code(int type, const vu *word, int block, int second) {
    if (type == NVFP4) return field(word, 8, 2 * block + second) & 0xFF;
    if (type == IQ2_XXS) return word[2 * block + 1] >> 28;
    if (type == IQ3_XXS) return word[16 + block] >> 28;
    if (type == IQ3_S) return field(word + 26, 4, block) & 15;
    if (type == IQ1_S) return field(word + 8, 16, block) >> 12 & 7;
    if (type == IQ1_M) return field(word + 12, 16, block / 2) >> (6 * (block % 2) + 3 * second) & 7;
    return field(word + (type == IQ2_XS ? 16 : 18), 8, block) >> 4 * second & 15;
}

/* What turns the stored float16 into that d. */
INLINE float scale_unit(int type) { return type == IQ3_S ? 1.0f : type == IQ3_XXS ? 0.25f : 0.125f; }

/* Gives each byte of seven signs an eighth, which makes their count even. */
INLINE vu with_parity(vu signs) {
    vu parity = signs ^ signs >> 4;
    parity ^= parity >> 2;
    parity ^= parity >> 1;
    return signs | (parity << 7 & 0x80808080u);
}

/* IQ2_XS has 16 bits for each run of 8 weights. These are runs 0 and 2, or 1 and 3. */
INLINE vu alternate_runs(const vu *word, int odd) {
    return odd ? word[0] >> 16 | (word[1] & 0xFFFF0000u) : (word[0] & 0xFFFF) | word[1] << 16;
}

/* A bit for each of a block's weights. */
INLINE vu block_signs(int type, const vu *word, int block) {
    if (type == IQ3_S || type == IQ2_S) return word[(type == IQ3_S ? 18 : 8) + block];
    if (type == IQ1_S) return 0 - (field(word + 8, 16, block) >> 15 & 1);
    if (type == IQ1_M) {
        vu bits = field(word + 8, 16, block);
        return ((bits >> 3 & 1) | (bits << 1 & 0x100) | (bits << 5 & 0x10000) |
                (bits << 9 & 0x1000000)) * 255;
    }
    if (type == IQ2_XS)
        return with_parity((alternate_runs(word + 2 * block, 0) >> 9 & 0x007F007F) |
                           (alternate_runs(word + 2 * block, 1) >> 1 & 0x7F007F00));
    vu codes = word[type == IQ2_XXS ? 2 * block + 1 : 16 + block];
    return with_parity((codes & 0x7F) | (codes << 1 & 0x7F00) | (codes << 2 & 0x7F0000) |
                       (codes << 3 & 0x7F000000));
}

/* A block's indices number `first` and `first` + 2, in the low and the high 16 bits. */
INLINE vu index_pair(int type, const vu *word, int block, int first) {
    if (type == IQ2_XS) return alternate_runs(word + 2 * block, first) & 0x01FF01FF;
    const int one_word = type == IQ2_S || type == IQ1_S || type == IQ1_M;
    vu low = word[one_word ? block : 2 * block + first / 4] >> 8 * (first % 4) & 0x00FF00FF;
    if (type == IQ2_XXS || type == IQ3_XXS) return low;
    const int apart = type == IQ3_S ? 1 : type == IQ2_S ? 2 : type == IQ1_S ? 3 : 4;
    vu high = apart < 3 ? field(word + 16, 8, block) : field(word + 8, 16, block);
    high = (high & 0xFFFF) | high >> 2 * apart << 16;
    return low | (high >> apart * first << 8 & (grid_entries(type) - 256) * 0x10001u);
}

/* Each bit in `mask` changes places with the one that is `apart` above it. */
INLINE vu swap_bits(vu bits, unsigned mask, int apart) {
    vu differ = (bits ^ bits >> apart) & mask;
    return bits ^ differ ^ differ << apart;
}

/* A block's 8 quads of places, a byte each. In an IQ type, bit 3 is the sign. */
INLINE void block_places(int type, const vu *word, int block, Grid grid, vu quad[8]) {
    if (type == NVFP4) {
        UNROLL for (int k = 0; k < 8; k++)
            quad[k] = word[1 + 4 * block + 2 * (k / 4) + k % 2] >> 4 * (k / 2 % 2) & 0x0F0F0F0F;
        return;
    }
    /* An entry of the grid is one quad, or two. */
    const int quads = type == IQ3_S || type == IQ3_XXS ? 1 : 2;
    UNROLL for (int pair = 0; pair < 4; pair++) {
        if (pair * quads >= 4) break;
        const int first = 4 * (pair / 2) + pair % 2;
        vu both = look_up_pairs(grid, grid_entries(type), index_pair(type, word, block, first));
        vu later = both >> 4 / quads;
        vu entry[2] = {(both & 0xFFFF) | later << 16, both >> 16 | (later & 0xFFFF0000u)};
        UNROLL for (int i = 0; i < 2; i++) {
            const int k = (first + 2 * i) * quads;
            quad[k] = entry[i] & (quads == 1 ? 0x07070707 : 0x03030303);
            if (quads == 2) quad[k + 1] = entry[i] >> 4 & 0x03030303;
        }
    }
    /* Bit j of quad k's nibble goes to byte j, as its bit k / 2 + 4 * (k % 2). */
    vu signs = swap_bits(block_signs(type, word, block), 0x00AA00AA, 7);
    signs = swap_bits(signs, 0x0000CCCC, 14);
    UNROLL for (int k = 0; k < 8; k++)
        quad[k] |= (k % 2 ? signs >> (k / 2 + 1) : signs << (3 - k / 2)) & 0x08080808;
}
