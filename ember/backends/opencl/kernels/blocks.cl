/* Reads quantized weights as repack.cl left them, a block of 32 at a time.
 *
 * A unit is one block of one row, and units are in the order [tile][block][row of the tile]. Each
 * part of a unit lies in an array of its own, so that a tile's rows are read side by side:
 *
 *     low      16 bytes   quads 0 to 3 of Q8_0; else nibbles: word i has quad 2i, and 2i + 1 above
 *     more     MORE bytes quads 4 to 7 of Q8_0; else the fifth and sixth bits
 *     shared   4 bytes    for each SPAN blocks, a float16 scale and minimum, or if CODED a float
 *     own      2 bytes    the scale, if there is no `shared`; else factors of it
 *
 * The type is given by the fields of weights.py's Packing, in capitals. */

typedef struct {
    uint4 low, more;
    uint shared, own;
} Stored;

INLINE Stored fetch_block(global const char *w, int n_rows, int n_blocks, int row, int block) {
    long n_units = (long)pieces(n_rows, TILE) * TILE * n_blocks;
    uint tile_block = row / TILE * n_blocks + block, unit = tile_block * TILE + row % TILE;
    Stored stored = {((global const uint4 *)w)[unit], (uint4)0, 0, 0};
    w += 16 * n_units;
    if (MORE == 16) stored.more = ((global const uint4 *)w)[unit];
    if (MORE == 8) stored.more.xy = ((global const uint2 *)w)[unit];
    if (MORE == 4) stored.more.x = ((global const uint *)w)[unit];
    w += MORE * n_units;
    if (SHARED) stored.shared = ((global const uint *)w)[tile_block / SPAN * TILE + row % TILE];
    w += SHARED * n_units / SPAN;
    if (OWN) stored.own = ((global const ushort *)w)[unit];
    return stored;
}

/* The integers at a quad's four places. `shuffle` would take 4 KB of stack under libclc. */
INLINE uint look_up(uint places) {
    const char16 levels = TABLE == 1   ? (char16)(IQ4_LEVELS)
                          : TABLE == 2 ? (char16)(MXFP4_LEVELS)
                          : TABLE == 3 ? (char16)(IQ3_S_LEVELS)
                          : TABLE == 4 ? (char16)(IQ3_XXS_LEVELS)
                          : TABLE == 5 ? (char16)(IQ2_LEVELS)
                                       : (char16)(IQ1_LEVELS);
    const ulong2 packed = as_ulong2(levels);
    uint found = 0;
    EACH(i, 4) {
        const uint place = places >> 8 * i;
        found |= ((uint)((place & 8 ? packed.y : packed.x) >> 8 * (place & 7)) & 0xFF) << 8 * i;
    }
    return found;
}

/* Quads 4 * which to 4 * which + 3, as signed bytes with the type's offset removed. */
INLINE uint4 weight_quads(Stored stored, int which) {
    if (BITS == 8) return which ? stored.more : stored.low;
    uint2 words = which ? stored.low.zw : stored.low.xy;
    uint4 quads = words.xxyy >> (uint4)(0, 4, 0, 4) & 0x0F0F0F0Fu;
    if (TABLE)
        return (uint4)(look_up(quads.x), look_up(quads.y), look_up(quads.z), look_up(quads.w));
    if (BITS == 5) {
        uint bits = which ? stored.more.x : stored.more.x << 4;
        quads |= (uint4)bits >> (uint4)(0, 1, 2, 3) & 0x10101010u;
    }
    if (BITS == 6) {
        uint bits = which ? stored.more.y : stored.more.x;
        quads |= (uint4)(bits << 4, bits << 2, bits, bits >> 2) & 0x30303030u;
    }
    /* No byte carries into the next on its way to 128 + its value. */
    return OFFSET ? (quads + (128 - OFFSET) * 0x01010101u) ^ 0x80808080u : quads;
}

#if HALF_MINIMUMS
typedef uint2 Factors;
INLINE Factors weight_factors(Stored stored) { return (uint2)(stored.shared, stored.own); }
#else
/* The scale, and then the minimum or the scale of the block's second half. */
typedef float2 Factors;
INLINE Factors weight_factors(Stored stored) {
    if (CODED && TABLE == 2)
        return as_float(stored.shared) *
               (float2)(nvfp4_scale(stored.own & 0xFF), nvfp4_scale(stored.own >> 8));
    if (CODED) return as_float(stored.shared) * convert_float2(as_uchar2((ushort)stored.own));
    if (TABLE == 2) return (float2)(mxfp4_scale(stored.own), 0);
    if (!SHARED) return (float2)(widen_half(stored.own), 0);
    float2 shared = (float2)(widen_half(stored.shared), widen_half(stored.shared >> 16));
    if (!OWN) return shared;
    float2 own = convert_float2(as_char2((ushort)stored.own));
    return MINIMUM ? (float2)(shared.x, -shared.y) * own : shared.x * own;
}
#endif

/* sum + the four products of signed bytes. */
INLINE int add_quad_dot(int sum, uint a, uint b) {
#if PTX >= 61
    __asm__("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
    return sum;
#elif defined(__opencl_c_integer_dot_product_input_4x8bit)
    return sum + dot(as_char4(a), as_char4(b));
#else
    int4 products = convert_int4(as_char4(a)) * convert_int4(as_char4(b));
    return sum + products.x + products.y + products.z + products.w;
#endif
}

/* Adds four quads' products: to `x`, or for a type with two SCALES the odd quads' to `y`. */
INLINE int2 add_quad_dots(int2 dots, uint4 a, uint4 b) {
    dots.x = add_quad_dot(add_quad_dot(dots.x, a.x, b.x), a.z, b.z);
    int odd = add_quad_dot(add_quad_dot(SCALES == 2 ? dots.y : dots.x, a.y, b.y), a.w, b.w);
    return SCALES == 2 ? (int2)(dots.x, odd) : (int2)(odd, 0);
}

/* Adds a block's eight quads of levels to the sums of its two halves, which only Q2_K reads. */
INLINE int2 add_half_sums(int2 sums, uint4 front, uint4 back) {
    const uint4 ones = (uint4)0x01010101u;
    return HALF_MINIMUMS ? add_quad_dots(add_quad_dots(sums, ones, front), ones, back) : sums;
}

/* What one block adds to a sum is fma(x, y, sum), and in some types then fma(z, w, sum). */
#if MINIMUM || SCALES == 2
typedef float4 Term;
INLINE Term term_of(int2 dots, int2 half_sums, Factors weight, float2 token) {
#if HALF_MINIMUMS
    int4 factors = as_int4((uint4)weight.y >> (uint4)(0, 8, 4, 12) & 15u);
    int4 products = factors * (int4)(dots, half_sums);
    return (float4)(products.x + products.y, widen_half(weight.x) * token.x,
                    products.z + products.w, -widen_half(weight.x >> 16) * token.x);
#else
    float2 second = MINIMUM ? (float2)(weight.y, token.y) : (float2)(dots.y, weight.y * token.x);
    return (float4)(dots.x, weight.x * token.x, second);
#endif
}
INLINE float add_term(float sum, Term t) { return fma(t.z, t.w, fma(t.x, t.y, sum)); }
#else
typedef float2 Term;
INLINE Term term_of(int2 dots, int2 half_sums, Factors weight, float2 token) {
    return (float2)(dots.x, weight.x * token.x);
}
INLINE float add_term(float sum, Term t) { return fma(t.x, t.y, sum); }
#endif
