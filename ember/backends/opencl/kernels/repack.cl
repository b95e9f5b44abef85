/* Moves a matrix from the file's layout to that of blocks.cl or floats.cl. An item has one unit.
 * The types' names are GGUF's numbers for them. */

typedef struct {
    long type, bits, more, shared, own; /* as in blocks.cl */
    long span, span_bytes;              /* the blocks in one of the file's, and its size */
    long n_rows, row_bytes, n_units;    /* n_units of one row */
    long start;                         /* of the matrix in w, in bytes */
    long factor;                        /* of an NVFP4 matrix, as a float's bits */
} Layout;

/* Weight i of block `block` of the span at p, as the unsigned number that is stored. */
INLINE uint stored_weight(int type, global const uchar *p, int block, int i) {
    if (type == Q8_0) return p[2 + i];
    if (type == Q6_K) {
        int part = block / 4, g = block % 4;
        return (p[64 * part + 32 * (g % 2) + i] >> 4 * (g / 2) & 15) |
               (p[128 + 32 * part + i] >> 2 * g & 3) << 4;
    }
    if (type == Q2_K) return p[16 + 32 * (block / 4) + i] >> 2 * (block % 4) & 3;
    if (type == Q3_K)
        return (p[32 + 32 * (block / 4) + i] >> 2 * (block % 4) & 3) | (p[i] >> block & 1) << 2;
    if (type == Q4_K || type == Q5_K) {
        uint nibble = p[(type == Q4_K ? 16 : 48) + 32 * (block / 2) + i] >> 4 * (block % 2) & 15;
        return type == Q4_K ? nibble : nibble | (p[16 + i] >> block & 1) << 4;
    }
    bool five = type == Q5_0 || type == Q5_1;
    if (type == IQ4_XS) p += 8 + 16 * block;
    else p += type == MXFP4 ? 1 : type == Q4_1 || type == Q5_1 ? 4 : 2;
    uint nibble = p[(five ? 4 : 0) + i % 16] >> 4 * (i / 16) & 15;
    return five ? nibble | (p[i / 8] >> i % 8 & 1) << 4 : nibble;
}

INLINE uint two_bytes(global const uchar *p) { return p[0] | p[1] << 8; }

/* Q4_K and Q5_K pack a 6-bit factor for each block's scale (0) and minimum (1) in 12 bytes. */
INLINE uint six_bit_factor(global const uchar *p, int block, int which) {
    uint first = p[4 + 4 * which + block % 4];
    return block < 4 ? first & 63 : (p[8 + block] >> 4 * which & 15) | first >> 6 << 4;
}

/* The factor of Q3_K's g-th 16 weights, as a signed byte. */
INLINE uint q3_factor(global const uchar *p, int g) {
    uint high = p[104 + g % 4] >> 2 * (g / 4) & 3;
    return (((p[96 + g % 8] >> 4 * (g / 8) & 15) | high << 4) - 32) & 0xFF;
}

INLINE uint shared_bytes(int type, global const uchar *p) {
    if (type == Q6_K || type == Q3_K) return two_bytes(p + (type == Q6_K ? 208 : 108));
    if (type == Q2_K) p += 80;
    return two_bytes(p) | two_bytes(p + 2) << 16;
}

INLINE uint own_bytes(int type, global const uchar *p, int block) {
    if (type == MXFP4) return p[0];
    if (type == Q2_K) return two_bytes(p + 2 * block);
    if (type == Q3_K) return q3_factor(p, 2 * block) | q3_factor(p, 2 * block + 1) << 8;
    if (type == IQ4_XS) {
        uint high = two_bytes(p + 2) >> 2 * block & 3;
        return (((p[4 + block / 2] >> 4 * (block % 2) & 15) | high << 4) - 32) & 0xFF;
    }
    if (type == Q6_K) return two_bytes(p + 192 + 2 * block);
    if (type != Q4_K && type != Q5_K) return two_bytes(p);
    return six_bit_factor(p, block, 0) | six_bit_factor(p, block, 1) << 8;
}

/* A block as blocks.cl has it, before its quads are packed. */
typedef struct {
    uint quad[8], shared, own;
} Block;

INLINE Block plain_block(Layout layout, global const uchar *p, int block) {
    Block found = {{0}, layout.shared ? shared_bytes(layout.type, p) : 0,
                   own_bytes(layout.type, p, block)};
    EACH(q, 8) for (int i = 0; i < 4; i++)
        found.quad[q] |= stored_weight(layout.type, p, block, QUAD_START(q) + i) << 8 * i;
    return found;
}

INLINE Block coded_block(Layout layout, Grid grid, global const uchar *p, int block) {
    const int type = layout.type;
    uint word[MOST_CODED_WORDS], places[8];
    for (int i = 0; i < layout.span_bytes / 4; i++) {
        global const uchar *at = p + layout.span_bytes % 4 + 4 * i;
        word[i] = two_bytes(at) | two_bytes(at + 2) << 16;
    }
    block_places(type, word, block, grid, places);
    Block found = {{0}, layout.factor,
                   half_code(type, word, block, 0) | half_code(type, word, block, 1) << 8};
    EACH(q, 8) found.quad[q] = places[QUAD_START(q) / 4];
    if (type != NVFP4) {
        float scale = widen_half(type == IQ1_M ? scattered_half(word) : two_bytes(p));
        found.shared = as_uint(scale * scale_unit(type));
        found.own = 2 * found.own + 0x0101;
    }
    return found;
}

KERNEL(ITEMS) repack(global const uchar *file, global uchar *w, Grid grid, Layout layout) {
    long unit = get_global_id(0), total = pieces(layout.n_rows, TILE) * TILE * layout.n_units;
    if (unit >= total) return;
    w += layout.start;
    uint tile_unit = unit / TILE, n_units = layout.n_units, index = tile_unit % n_units;
    int row = tile_unit / n_units * TILE + unit % TILE, type = layout.type, bits = layout.bits;
    bool real = row < layout.n_rows;
    file += (real ? row : 0) * layout.row_bytes;
    if (bits > 8) {
        for (int i = 0; i < 16; i++)
            w[16 * unit + i] = real && 16 * index + i < layout.row_bytes ? file[16 * index + i] : 0;
        return;
    }

    int span = layout.span, block = index % span;
    global const uchar *p = file + index / span * layout.span_bytes;
    Block found = {{0}, 0, 0};
    if (real && is_coded(type)) found = coded_block(layout, grid, p, block);
    else if (real) found = plain_block(layout, p, block);
    uint low[4] = {0, 0, 0, 0}, more[4] = {0, 0, 0, 0};
    EACH(q, 8) {
        const uint quad = found.quad[q];
        if (bits == 8 && q < 4) low[q % 4] = quad;
        if (bits == 8 && q >= 4) more[q % 4] = quad;
        if (bits < 8) low[q / 2] |= (quad & 0x0F0F0F0F) << 4 * (q % 2);
        if (bits == 5) more[0] |= (quad >> 4 & 0x01010101) << q;
        if (bits == 6) more[q / 4] |= (quad >> 4 & 0x03030303) << 2 * (q % 4);
    }
    ((global uint4 *)w)[unit] = (uint4)(low[0], low[1], low[2], low[3]);
    w += 16 * total;
    EACH(i, 4)
        if (4 * i < layout.more) ((global uint *)(w + layout.more * unit))[i] = more[i];
    w += layout.more * total;
    if (layout.shared && block == 0)
        ((global uint *)w)[(long)(tile_unit / span) * TILE + unit % TILE] = found.shared;
    w += layout.shared * total / span;
    if (layout.own) ((global ushort *)w)[unit] = found.own;
}
