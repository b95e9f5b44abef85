/* GGUF's weight types, as the kernels see them.
 *
 * A span is one stored block: 32, 64 or 256 weights. Every type is presented as blocks of 32 integers
 * with a scale, so the tiles serve them all. */
#pragma once
#include "vector.h"

enum { F32 = 0, F16 = 1, Q4_0 = 2, Q4_1 = 3, Q5_0 = 6, Q5_1 = 7, Q8_0 = 8, Q2_K = 10, Q3_K = 11,
       Q4_K = 12, Q5_K = 13, Q6_K = 14, IQ2_XXS = 16, IQ2_XS = 17, IQ3_XXS = 18, IQ1_S = 19,
       IQ4_NL = 20, IQ3_S = 21, IQ2_S = 22, IQ4_XS = 23, IQ1_M = 29, BF16 = 30, MXFP4 = 39,
       NVFP4 = 40 };

typedef const uint16_t *Grid;
#include "coded.h"

/* What a coded type needs beside its bytes: an IQ type's grid, or the factor of an NVFP4 matrix. */
typedef struct {
    Grid grid;
    float factor;
} Code;

#define EACH_CODED_TYPE(X, n) \
    X(IQ3_S, n) X(IQ3_XXS, n) X(IQ2_S, n) X(IQ2_XS, n) X(IQ2_XXS, n) X(IQ1_S, n) X(IQ1_M, n) \
    X(NVFP4, n)
#define EACH_PLAIN_TYPE(X, n) \
    X(Q8_0, n) X(Q4_0, n) X(Q4_1, n) X(Q5_0, n) X(Q5_1, n) X(Q4_K, n) X(Q5_K, n) X(Q6_K, n) \
    X(Q2_K, n) X(Q3_K, n) X(IQ4_NL, n) X(IQ4_XS, n) X(MXFP4, n)

INLINE int is_quantized(int type) { return type != F32 && type != F16 && type != BF16; }

INLINE int span_blocks(int type) {
    if (type == NVFP4) return 2;
    return (type >= Q2_K && type <= Q6_K) || type == IQ4_XS || is_coded(type) ? 8 : 1;
}

INLINE int span_bytes(int type) {
    switch (type) {
    case Q8_0: return 34;
    case MXFP4: return 17;
    case IQ4_NL:
    case Q4_0: return 18;
    case Q4_1: return 20;
    case Q5_0: return 22;
    case Q5_1: return 24;
    case NVFP4: return 36;
    case IQ1_S: return 50;
    case IQ1_M: return 56;
    case IQ2_XXS: return 66;
    case IQ2_XS: return 74;
    case IQ2_S: return 82;
    case Q2_K: return 84;
    case IQ3_XXS: return 98;
    case IQ3_S:
    case Q3_K: return 110;
    case IQ4_XS: return 136;
    case Q4_K: return 144;
    case Q5_K: return 176;
    default: return 210;
    }
}

/* Whether its nibbles are places in a table of integers. */
INLINE int has_table(int type) { return type == IQ4_NL || type == IQ4_XS || type == MXFP4; }

/* The 16 integers of such a type, or of a coded one. */
INLINE const int8_t *table_of(int type) {
    static const int8_t iq4[] = {IQ4_LEVELS}, mxfp4[] = {MXFP4_LEVELS}, iq3_s[] = {IQ3_S_LEVELS},
                        iq3_xxs[] = {IQ3_XXS_LEVELS}, iq2[] = {IQ2_LEVELS}, iq1[] = {IQ1_LEVELS};
    if (type == IQ4_NL || type == IQ4_XS) return iq4;
    if (type == MXFP4 || type == NVFP4) return mxfp4;
    if (type == IQ1_S || type == IQ1_M) return iq1;
    return type == IQ3_S ? iq3_s : type == IQ3_XXS ? iq3_xxs : iq2;
}

/* The type whose unpacked blocks have the same form, so that one tile multiplies both. */
INLINE int unpacks_as(int type) {
    switch (type) {
    case IQ2_XXS:
    case IQ3_XXS:
    case IQ4_NL:
    case IQ4_XS: return Q8_0;
    case IQ1_S:
    case IQ3_S:
    case MXFP4: return Q5_0;
    case IQ2_S: return IQ2_XS;
    case IQ1_M:
    case NVFP4:
    case Q3_K: return Q6_K;
    case Q4_K: return Q4_1;
    case Q5_K: return Q5_1;
    default: return type;
    }
}

/* Of an unpacked integer. Q2_K's have been multiplied by a 4-bit factor for each 16. */
INLINE int weight_bits(int type) {
    switch (unpacks_as(type)) {
    case IQ2_XS:
    case Q8_0: return 8;
    case Q2_K:
    case Q6_K: return 6;
    case Q5_0:
    case Q5_1: return 5;
    default: return 4;
    }
}

/* What must be subtracted from an unpacked integer to give the true one. */
INLINE int level_offset(int type) {
    const int like = unpacks_as(type);
    return like == Q4_0 ? 8 : like == Q5_0 ? 16 : like == Q6_K ? 32 : 0;
}

/* A weight is scale * integer, plus a minimum in some types. Q2_K has one for each half of a block,
 * and is handled apart. */
INLINE int has_minimum(int type) { return unpacks_as(type) == Q4_1 || unpacks_as(type) == Q5_1; }

INLINE int scales_per_block(int type) {
    return unpacks_as(type) == Q6_K || unpacks_as(type) == IQ2_XS ? 2 : 1;
}
