/* Weights as floats in the order of their row, for the matmul that runs down the columns.
 *
 * A weight is scale * integer, rounded, and then in some types plus a minimum, rounded again. The
 * loops are plain so that every level's compiler vectorises them. */
#pragma once
#include "coded_rows.h"
#include "prefetch.h"
#ifdef __F16C__
#include <immintrin.h>
#endif

INLINE float half_value(const uint8_t *p) {
    uint16_t half;
    memcpy(&half, p, 2);
#ifdef __F16C__
    return _cvtsh_ss(half);
#else
    uint32_t bits = (uint32_t)(half & 0x7FFF) << 13;
    float value;
    if ((half & 0x7C00) == 0) {
        value = (float)(half & 0x3FF) * 0x1p-24f;
    } else {
        bits += (half & 0x7C00) == 0x7C00 ? 224u << 23 : 112u << 23;
        memcpy(&value, &bits, 4);
    }
    return half & 0x8000 ? -value : value;
#endif
}

/* One of the 6-bit factors of Q4_K and Q5_K: a block's scale (0) or its minimum (1). */
INLINE int packed_factor(const uint8_t *factors, int block, int which) {
    const uint8_t *own = factors + 4 * which;
    if (block < 4) return own[block] & 63;
    return (factors[block + 4] >> 4 * which & 15) | own[block - 4] >> 6 << 4;
}

INLINE void dequantize_small(int type, const uint8_t *restrict span, float *restrict out) {
    const uint8_t *nibbles = span + span_bytes(type) - 16;
    uint32_t fifth_bits = 0;
    if (weight_bits(type) == 5) memcpy(&fifth_bits, nibbles - 4, 4);
    float scale = half_value(span), minimum = has_minimum(type) ? half_value(span + 2) : 0;
    for (int half = 0; half < 2; half++)
        for (int i = 0; i < 16; i++) {
            int level = (nibbles[i] >> 4 * half & 15) | (fifth_bits >> (16 * half + i) & 1) << 4;
            float value = scale * (float)(level - level_offset(type));
            out[16 * half + i] = has_minimum(type) ? value + minimum : value;
        }
}

INLINE void dequantize_k(int type, const uint8_t *restrict span, int block, float *restrict out) {
    const uint8_t *nibbles = span + span_bytes(type) - 128 + 32 * (block / 2);
    float scale = half_value(span) * (float)packed_factor(span + 4, block, 0);
    float minimum = half_value(span + 2) * (float)packed_factor(span + 4, block, 1);
    for (int i = 0; i < 32; i++) {
        int level = nibbles[i] >> 4 * (block % 2) & 15;
        if (type == Q5_K) level |= (span[16 + i] >> block & 1) << 4;
        out[i] = scale * (float)level - minimum;
    }
}

INLINE void dequantize_q6(const uint8_t *restrict span, int block, float *restrict out) {
    int half = block / 4, quarter = block % 4;
    const uint8_t *low = span + 64 * half + 32 * (quarter % 2), *high = span + 128 + 32 * half;
    for (int part = 0; part < 2; part++) {
        float scale = half_value(span + 208) * (float)(int8_t)span[192 + 2 * block + part];
        for (int i = 16 * part; i < 16 * part + 16; i++) {
            int level = (low[i] >> 4 * (quarter / 2) & 15) | (high[i] >> 2 * quarter & 3) << 4;
            out[i] = scale * (float)(level - 32);
        }
    }
}

INLINE void dequantize_q2(const uint8_t *restrict span, int block, float *restrict out) {
    const uint8_t *low = span + 16 + 32 * (block / 4);
    for (int part = 0; part < 2; part++) {
        int factors = span[2 * block + part];
        float scale = half_value(span + 80) * (float)(factors & 15);
        float minimum = half_value(span + 82) * (float)(factors >> 4);
        for (int i = 16 * part; i < 16 * part + 16; i++)
            out[i] = scale * (float)(low[i] >> 2 * (block % 4) & 3) - minimum;
    }
}

INLINE void dequantize_q3(const uint8_t *restrict span, int block, float *restrict out) {
    const uint8_t *low = span + 32 + 32 * (block / 4), *factors = span + 96;
    for (int part = 0; part < 2; part++) {
        int g = 2 * block + part, high = factors[8 + g % 4] >> 2 * (g / 4) & 3;
        int factor = (factors[g % 8] >> 4 * (g / 8) & 15) | high << 4;
        float scale = half_value(span + 108) * (float)(factor - 32);
        for (int i = 16 * part; i < 16 * part + 16; i++) {
            int level = (low[i] >> 2 * (block % 4) & 3) | (span[i] >> block & 1) << 2;
            out[i] = scale * (float)(level - 4);
        }
    }
}

INLINE void dequantize_by_table(int type, const uint8_t *restrict span, int block,
                                float *restrict out) {
    const uint8_t *nibbles = span + span_bytes(type) - 16 * (span_blocks(type) - block);
    float scale = type == MXFP4 ? mxfp4_scale((vu)isplat(span[0]))[0] : half_value(span);
    if (type == IQ4_XS) {
        int high = span[2 + block / 4] >> 2 * (block % 4) & 3;
        scale *= (float)(((span[4 + block / 2] >> 4 * (block % 2) & 15) | high << 4) - 32);
    }
    int8_t levels[4 * LANES + 32] = {0};
    for (int i = 0; i < 16; i++) levels[i] = nibbles[i] & 15, levels[16 + i] = nibbles[i] >> 4;
    for (int i = 0; i < 32; i += 4 * LANES) {
        vi some = look_up(table_of(type), (vi)vload((const float *)(levels + i)));
        memcpy(levels + i, &some, sizeof some);
    }
    for (int i = 0; i < 32; i++) out[i] = scale * (float)levels[i];
}

INLINE void dequantize_block(int type, const uint8_t *restrict row, int64_t block,
                             float *restrict out) {
    const uint8_t *span = row + block / span_blocks(type) * span_bytes(type);
    if (type == Q8_0) {
        float scale = half_value(span);
        for (int i = 0; i < 32; i++) out[i] = scale * (float)(int8_t)span[2 + i];
    } else if (has_table(type)) {
        dequantize_by_table(type, span, block % span_blocks(type), out);
    } else if (type == Q2_K) {
        dequantize_q2(span, block % 8, out);
    } else if (type == Q3_K) {
        dequantize_q3(span, block % 8, out);
    } else if (type == Q6_K) {
        dequantize_q6(span, block % 8, out);
    } else if (span_blocks(type) > 1) {
        dequantize_k(type, span, block % 8, out);
    } else {
        dequantize_small(type, span, out);
    }
}

INLINE void widen_floats(int type, const uint8_t *restrict p, int64_t count, float *restrict out) {
    int64_t i = 0;
    if (type == F32) {
        memcpy(out, p, 4 * count);
    } else if (type == F16) {
        for (; i + LANES <= count; i += LANES) vstore(out + i, load_halves((const uint16_t *)p + i));
        for (; i < count; i++) out[i] = half_value(p + 2 * i);
    } else {
        for (; i < count; i++) {
            uint32_t bits = (uint32_t)((const uint16_t *)p)[i] << 16;
            memcpy(out + i, &bits, 4);
        }
    }
}

/* The offset in a row of the bytes that hold a column, or of its span. */
INLINE int64_t byte_of_column(int type, int64_t column) {
    if (!is_quantized(type)) return column * (type == F32 ? 4 : 2);
    return column / 32 / span_blocks(type) * span_bytes(type);
}

/* Some columns of `depth` rows. In a quantized type they are whole blocks. */
typedef struct {
    const uint8_t *row;
    int64_t stride, first, count;
    Code code;
} Columns;

/* Of the row that is 16 further on. A tile reads a little of each row, which no CPU foresees. */
INLINE void prefetch_columns(int type, const Columns *from) {
    const int64_t start = byte_of_column(type, from->first);
    const int64_t bytes = byte_of_column(type, from->first + from->count - 1) - start
                          + (is_quantized(type) ? span_bytes(type) : 4);
    const uintptr_t ahead = (uintptr_t)from->row + 16 * from->stride + start;
    for (int64_t i = 0; i < bytes; i += 64) prefetch(ahead + i, 1);
    prefetch(ahead + bytes - 1, 1);
}

INLINE void columns_of(int type, Columns from, int64_t depth, float *out, int64_t lanes) {
    const int64_t start = byte_of_column(type, from.first);
    for (const float *end = out + depth * lanes; out < end; out += lanes, from.row += from.stride) {
        prefetch_columns(type, &from);
        if (!is_quantized(type)) widen_floats(type, from.row + start, from.count, out);
        else for (int64_t at = 0; at < from.count; at += 32)
            dequantize_block(type, from.row, (uint64_t)(from.first + at) / 32, out + at);
    }
}

/* The first `n_rows` lanes of a decoded block, each as a row of floats. */
static __attribute__((noinline, unused)) void set_rows_apart(const Span *span, int offset,
                                                             int n_rows, float *out, int64_t lanes) {
    int32_t of_row[LANES][8];
    for (int k = 0; k < 8; k++) {
        const vi quad = (vi)((vu8)span->word[k] - (uint8_t)offset);
        UNROLL for (int r = 0; r < LANES; r++) of_row[r][k] = quad[r];
    }
    for (int r = 0; r < n_rows; r++) UNROLL for (int half = 0; half < 2; half++) {
        const int8_t *restrict level = (const int8_t *)of_row[r] + 16 * half;
        float *restrict own = out + r * lanes + 16 * half, scale = span->of_half[half][r];
        _Pragma("GCC unroll 1") for (int i = 0; i < 16; i++) own[i] = scale * (float)level[i];
    }
}

/* A coded type's rows are decoded LANES at a time, and those that are left over one by one. */
INLINE void coded_columns_of(int type, Columns from, int64_t depth, float *out, int64_t lanes) {
    const int64_t first = from.first / 32 % span_blocks(type), end = first + from.count / 32;
    for (int n_rows; depth; depth -= n_rows, out += n_rows * lanes) {
        n_rows = depth < LANES ? 1 : LANES;
        const int64_t stride = n_rows > 1 ? from.stride : 0;
        Rows rows = rows_from(from.row + byte_of_column(type, from.first), stride);
        for (int r = 0; r < n_rows; r++, from.row += from.stride) prefetch_columns(type, &from);
        EACH_DECODED_BLOCK(type, rows, from.code, first, end, {
            set_rows_apart(&span, quad_offset(type), n_rows, out + 32 * (at + block - first), lanes);
            if (at + block + 1 == end) break;
        })
    }
}

/* Writes them as [depth][lanes]. */
static inline void dequantize_columns(int type, Columns from, int64_t depth, float *out,
                                      int64_t lanes) {
#define CASE(kind, function) \
    case kind: return function(kind, from, depth, out, lanes);
    switch (type) { EACH_PLAIN_TYPE(CASE, columns_of) EACH_CODED_TYPE(CASE, coded_columns_of) }
#undef CASE
    if (type == F32) columns_of(F32, from, depth, out, lanes);
    else if (type == F16) columns_of(F16, from, depth, out, lanes);
    else columns_of(BF16, from, depth, out, lanes);
}
