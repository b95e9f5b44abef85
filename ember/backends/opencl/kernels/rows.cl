/* Takes a row through a chain of ops: norms, RoPE, element-wise arithmetic, activation blocks, the
 * write to the cache, and routing. A launch costs more than any of them, so they share one.
 *
 * A work group has one chunk of one row's columns, and waits at a barrier after each phase of each
 * op. The host chooses chunks that cut no head, norm or block. In norms, RoPE and element-wise
 * ops, out may be x.
 *
 * Between a mixture's matmuls the rows are its pairs. For GATHER, GATHER_BLOCKS and COMBINE, y is
 * the table of those. */

typedef struct {
    long op, out, x, y;
    long width;        /* of out, or of x if there is no out of floats */
    long unit;         /* a norm's group, or head_dim; for COLUMNS, the width of x;
                        * for CHOOSE, how many, negated if the sum is over all experts */
    long weight, bias; /* places in `vectors`, or -1 */
    long number;       /* a float's bits; for COLUMNS, the first column; for RoPE, `turned` */
} Link;

typedef struct {
    long n_links, chunk;
    Link links[MAX_LINKS];
} Chain;

/* An item loads this many values before it stores any, so that their waits overlap. */
#define BATCH 4
#define EACH_BATCH(first, end) for (int at = (first) + item; at < (end); at += BATCH * ITEMS)
#define EACH_OF_BATCH(end) \
    EACH(b, BATCH) for (int i = at + b * ITEMS; i < (end); i = (end))

INLINE float formula(int op, float x, float y, float number) {
    switch (op) {
    case ADD: return x + y;
    case MULTIPLY: return x * y;
    case SCALE: return x * number;
    case SILU: return vsilu(x);
    case GELU: return vgelu(x);
    case EXACT_GELU: return vexact_gelu(x);
    case SOFTCAP: return vsoftcap(x, number);
    case CAPPED_SILU: return vcapped_silu(x, number);
    case SIGMOID: return silu_ratio(x);
    case CLIPPED_GATE: return clipped_gate(x);
    case CLIPPED_UP: return clipped_up(x);
    default: return x;
    }
}

INLINE void each_value(int op, global const float *x, global const float *y, float number,
                       global float *out, int first, int end, int item) {
    EACH_BATCH(first, end) {
        float xs[BATCH], ys[BATCH];
        EACH_OF_BATCH(end) xs[b] = x[i], ys[b] = op == ADD || op == MULTIPLY ? y[i] : 0;
        EACH_OF_BATCH(end) out[i] = formula(op, xs[b], ys[b], number);
    }
}

/* The three phases of a norm. LayerNorm goes through them twice, first to subtract the mean.
 * partial[g] has the partial sums of the chunk's group g, and then what the group is scaled by. */
INLINE void normalize_part(int phase, bool centring, global const float *x, global float *out,
                           global const float *weight, global const float *bias, float eps,
                           int group, int first, int end, int item, local float *partial) {
    int n_groups = (end - first) / group;
    if (phase == 0) {
        for (int i = item; i < n_groups * GROUP; i += ITEMS)
            partial[i] = partial_sum(x + first + i / GROUP * group, i % GROUP, group, !centring);
    } else if (phase == 1) {
        for (int g = item; g < n_groups; g += ITEMS) {
            float mean = group_sum(partial + g * GROUP) / (float)group;
            partial[g * GROUP] = centring ? mean : 1.0f / sqrt(mean + eps);
        }
    } else {
        EACH_BATCH(first, end) {
            float v[BATCH];
            EACH_OF_BATCH(end) {
                int g = n_groups == 1 ? 0 : (i - first) / group, column = i - first - g * group;
                v[b] = centring ? x[i] - partial[g * GROUP] : x[i] * partial[g * GROUP];
                if (weight && !centring) v[b] *= weight[column];
                if (bias && !centring) v[b] += bias[column];
            }
            EACH_OF_BATCH(end) out[i] = v[b];
        }
    }
}

/* In each head, turns pair i of the first `turned` values by angle i, and copies the others.
 * `angles` has the cosines, then the sines. */
INLINE void rotate_pairs(bool adjacent, global const float *x, global const float *angles,
                         global float *out, int head_dim, int turned, int first, int end,
                         int item) {
    int n = turned / 2;
    for (int pair = first / 2 + item; pair < end / 2; pair += ITEMS) {
        int i = pair % (head_dim / 2);
        if (i >= n) {
            out[2 * pair] = x[2 * pair];
            out[2 * pair + 1] = x[2 * pair + 1];
            continue;
        }
        int at = adjacent ? 2 * pair : 2 * pair - i, other = at + (adjacent ? 1 : n);
        float a = x[at], b = x[other], cosine = angles[i], sine = angles[n + i];
        out[at] = fma(a, cosine, -(b * sine));
        out[other] = fma(a, sine, b * cosine);
    }
}

INLINE uint quad_of(int4 levels) { return as_uint(convert_uchar4(levels & 255)); }

INLINE void quantize_block(global const float4 *x, global TokenBlock *out) {
    float4 v[8];
    uint4 bits = 0; /* As integers, magnitudes sort with infinity and then NaN on top. */
    EACH(q, 8) {
        v[q] = x[QUAD_START(q) / 4];
        bits = max(bits, as_uint4(v[q]) & 0x7FFFFFFFu);
    }
    float largest = as_float(max(max(bits.x, bits.y), max(bits.z, bits.w)));
    float top = FAST ? FAST_TOP_LEVEL : TOP_LEVEL, to_levels = top / largest;
    /* Too small to invert, or not finite: then the scale turns every product into NaN. */
    bool usable = largest >= SMALLEST_BLOCK && largest < INFINITY;
    uint quads[2][8];
    int4 total = 0;
    EACH(q, 8) {
        float4 s = usable ? v[q] * to_levels : (float4)0;
        int4 levels = as_int4(
            (uint4)(rounded_bits(s.x), rounded_bits(s.y), rounded_bits(s.z), rounded_bits(s.w)));
        total += levels;
        quads[0][q] = quad_of(levels);
        quads[1][q] = quad_of((levels + 128) >> 8);
    }
    EACH(p, PLANES) EACH(h, 2) {
        const uint *four = quads[p] + 4 * h;
        out->quads[p][h] = (uint4)(four[0], four[1], four[2], four[3]);
    }
    float scale = largest / top;
    out->factors = (float2)(scale, scale * (float)(total.x + total.y + total.z + total.w));
}

INLINE void put(float value, global Cached *cache, long at) {
#if FAST
    vstore_half_rte(value, at, (global half *)cache);
#else
    cache[at] = value;
#endif
}

INLINE void store_row(global const float *key, global const float *value, global Cached *cache,
                      int slot, int width, int head_dim, int first, int end, int item) {
    int page = slot / PAGE, within = slot % PAGE, n_kv_heads = width / head_dim;
    for (int i = first + item; i < end; i += ITEMS) {
        int head = i / head_dim, d = i % head_dim;
        float k = key[i], v = value[i];
        int key_at = (d / 4 * PAGE + within) * 4 + d % 4;
        put(k, cache, keys_at(page, n_kv_heads, head, head_dim) + key_at);
        put(v, cache, values_at(page, n_kv_heads, head, head_dim) + within * padded(head_dim) + d);
    }
}

/* slots[row] is the row's place in the cache: its page times PAGE, plus its place in the page. */
KERNEL(ITEMS) run_chain(global char *values, global const float *vectors, global const int *slots,
                        global Cached *cache, Chain chain) {
    local float partial[MAX_GROUPS * GROUP];
    int item = get_local_id(0), first = get_group_id(1) * (int)chain.chunk;
    long row = get_group_id(0); /* Only the first dimension may pass 65,535 on every device. */
    for (int at = 0, phase = 0; at < chain.n_links;) {
        int op = chain.links[at].op, width = chain.links[at].width, unit = chain.links[at].unit;
        int end = max(first, min(first + (int)chain.chunk, width));
        int n_phases = op == RMS_NORM || op == CHOOSE ? 3 : op == LAYER_NORM ? 6 : 1;
        long out_at = chain.links[at].out, x_at = chain.links[at].x, y_at = chain.links[at].y;
        global float *out = FLOATS_AT(out_at) + row * width;
        global const float *x = FLOATS_AT(x_at) + row * width, *y = FLOATS_AT(y_at) + row * width;
        int number = chain.links[at].number;
        if (op == GATHER || op == GATHER_BLOCKS) {
            global Table *table = TABLE_AT(y_at);
            if (row < table->n_pairs) x = FLOATS_AT(x_at) + (long)pairs_of(table)[row].row * width;
            else end = first;
        }
        if (op == CHOOSE) {
            long bias = chain.links[at].bias;
            choose_part(phase, x, bias < 0 ? 0 : vectors + bias, as_float(number), out,
                        first ? 0 : width, abs(unit), unit > 0, item, partial);
        } else if (op == COMBINE) {
            combine_row(TABLE_AT(y_at), row, FLOATS_AT(x_at), out, width, first, end, item);
        } else if (n_phases > 1) {
            long weight = chain.links[at].weight, bias = chain.links[at].bias;
            normalize_part(phase % 3, phase < n_phases - 3, phase < 3 ? x : out, out,
                           weight < 0 ? 0 : vectors + weight, bias < 0 ? 0 : vectors + bias,
                           as_float(number), unit, first, end, item, partial);
        } else if (op == ROPE_ADJACENT || op == ROPE_HALVES) {
            y = FLOATS_AT(y_at) + row * number;
            rotate_pairs(op == ROPE_ADJACENT, x, y, out, unit, number, first, end, item);
        } else if (op == QUANTIZE || op == GATHER_BLOCKS) {
            global TokenBlock *blocks = (global TokenBlock *)(values + out_at) + row * (width / 32);
            for (int i = first / 32 + item; i < end / 32; i += ITEMS)
                quantize_block((global const float4 *)x + 8 * i, blocks + i);
        } else if (op == STORE) {
            store_row(x, y, cache, slots[row], width, unit, first, end, item);
        } else {
            if (op == COLUMNS) x = FLOATS_AT(x_at) + row * unit + number;
            if (op == GAIN) y = vectors + chain.links[at].weight;
            each_value(op == GAIN ? MULTIPLY : op, x, y, as_float(number), out, first, end, item);
        }
        barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
        if (++phase == n_phases) at++, phase = 0;
    }
}
