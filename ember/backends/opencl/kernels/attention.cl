/* Attention in three launches: the scores, their softmax, and the mix of values. The sums are those
 * of _attention.pyx, so an item owns each whole score and each whole output.
 *
 * `weights` is [rows from first_row on][heads][n_keys]. A run is consecutive rows of one sequence.
 * Its queries for one KV head are counted row by row, and a work group has some of them, so that
 * they share one reading of the keys or values. */

typedef struct {
    long vectors; /* the queries; for the softmax the scores, and for the mix the outputs */
    long weights, first_row, n_keys;
    long runs, positions; /* places in `table` */
    long n_heads, n_kv_heads, head_dim, window, scale;
    long n_groups;   /* for one run and KV head */
    long whole_rows; /* whether the softmax writes the zeros of unseen keys too */
    long cap;        /* If not 0, `scores` scales and caps its sums, and the others get scale 1. */
    long sinks;      /* their place in `constants`, or -1 */
    /* With n_terms, the rows at `relative` have the sinks and terms, and `scores` scales too. */
    long relative, n_terms, n_distances, distances; /* the last is a place in `constants` */
} Attention;

#define ATTENTION(name, items) \
    KERNEL(items) name(global char *values, global const int *table, global const Cached *cache, \
                       global const float *constants, Attention a)

INLINE int first_seen(int position, int window) {
    return window ? max(0, position + 1 - window) : 0;
}

INLINE float4 widen(Cached4 stored) {
#if FAST
    return (float4)(widen_half(stored.x), widen_half(stored.x >> 16), widen_half(stored.y),
                    widen_half(stored.y >> 16));
#else
    return stored;
#endif
}

/* Declares what a work group with `count` queries has. It sees keys first_key to end_key - 1. A run
 * is its first row, its number of rows, its first position and the place of its table of pages. */
#define FIND_QUERIES(count) \
    int item = get_local_id(0), d = a.head_dim, n_keys = a.n_keys, window = a.window; \
    int n_heads = a.n_heads, sharing = n_heads / (int)a.n_kv_heads; \
    int4 run = ((global const int4 *)(table + a.runs))[get_group_id(2)]; \
    int kv_head = (int)get_group_id(1) / (int)a.n_groups; \
    int first_query = (int)get_group_id(1) % (int)a.n_groups * (count); \
    int last_query = min(first_query + (count), run.y * sharing) - 1; \
    int first_key = first_seen(run.z + first_query / sharing, window); \
    int end_key = last_query < first_query ? 0 : run.z + last_query / sharing + 1; \
    global float *weights = FLOATS_AT(a.weights) - a.first_row * n_heads * n_keys

#define POSITION_OF(query) (run.z + (query) / sharing)
#define INDEX_OF(query) \
    ((long)(run.x + (query) / sharing) * n_heads + kv_head * sharing + (query) % sharing)

#define RELATIVE_ROW(row) (FLOATS_AT(a.relative) + (row) * a.n_heads * (1 + a.n_terms))

/* A work group has a page, and an item one key and ITEM_QUERIES queries. */
ATTENTION(scores, PAGE * SCORE_LANES) {
    FIND_QUERIES(SCORE_LANES * ITEM_QUERIES);
    int key = get_group_id(0) * PAGE + item % PAGE, own = first_query + item / PAGE * ITEM_QUERIES;
    if (own > last_query || key < first_key || key >= end_key) return;
    global const Cached *keys =
        cache + keys_at(table[run.w + key / PAGE], a.n_kv_heads, kv_head, d) + key % PAGE * 4;
    global const float *queries[ITEM_QUERIES];
    float sums[ITEM_QUERIES];
    EACH(j, ITEM_QUERIES) {
        queries[j] = FLOATS_AT(a.vectors) + INDEX_OF(min(own + j, last_query)) * d;
        sums[j] = 0;
    }
    int i = 0;
    for (; d % 4 == 0 && i + 4 * KEY_BATCH <= d; i += 4 * KEY_BATCH) {
        Cached4 batch[KEY_BATCH];
        EACH(k, KEY_BATCH)
            batch[k] = ((global const Cached4 *)keys)[(i / 4 + k) * PAGE];
        EACH(k, KEY_BATCH) EACH(j, ITEM_QUERIES) {
            float4 query = ((global const float4 *)(queries[j] + i))[k];
            sums[j] = add_products(sums[j], query, widen(batch[k]));
        }
    }
    for (; i < d; i++) {
        Cached stored = keys[i / 4 * 4 * PAGE + i % 4];
        EACH(j, ITEM_QUERIES)
            sums[j] = fma(queries[j][i], FAST ? widen_half(stored) : stored, sums[j]);
    }
    if (a.cap) EACH(j, ITEM_QUERIES)
        sums[j] = vsoftcap(sums[j] * as_float((int)a.scale), as_float((int)a.cap));
    if (a.n_terms) EACH(j, ITEM_QUERIES) {
        int query = min(own + j, last_query), distance = POSITION_OF(query) - key;
        sums[j] *= as_float((int)a.scale);
        if (distance < 0 || distance >= a.n_distances) continue;
        global const float *terms = RELATIVE_ROW(INDEX_OF(query) / n_heads) + n_heads +
                                    INDEX_OF(query) % n_heads * a.n_terms;
        global const float *column = constants + a.distances + a.n_distances - 1 - distance;
        for (int t = 0; t < a.n_terms; t++)
            sums[j] = fma(terms[t], column[t * a.n_distances], sums[j]);
    }
    EACH(j, ITEM_QUERIES)
        if (own + j <= last_query) weights[INDEX_OF(own + j) * n_keys + key] = sums[j];
}

/* Makes the sums of `scores` into the site's values. A work group has one head of one row. */
ATTENTION(scale_scores, SOFTMAX_ITEMS) {
    int position = table[a.positions + a.first_row + get_group_id(1)];
    int first = first_seen(position, a.window);
    long query = get_group_id(1) * a.n_heads + get_group_id(0);
    global float *w = FLOATS_AT(a.weights) + query * a.n_keys;
    for (int k = get_local_id(0); k < a.n_keys; k += SOFTMAX_ITEMS)
        w[k] = k >= first && k <= position ? w[k] * as_float((int)a.scale) : -INFINITY;
}

/* A work group has one head of one row. The scores may lie where the weights go. */
ATTENTION(softmax, SOFTMAX_ITEMS) {
    local float tops[SOFTMAX_ITEMS], partial[GROUP];
    int item = get_local_id(0), position = table[a.positions + a.first_row + get_group_id(1)];
    int first = first_seen(position, a.window), end = position + 1;
    long query = get_group_id(1) * a.n_heads + get_group_id(0);
    global float *w = FLOATS_AT(a.weights) + query * a.n_keys;
    global const float *x = FLOATS_AT(a.vectors) + query * a.n_keys;
    float scale = as_float((int)a.scale);
    float sink = a.sinks < 0 ? -INFINITY : constants[a.sinks + get_group_id(0)];
    if (a.n_terms) sink = RELATIVE_ROW(a.first_row + get_group_id(1))[get_group_id(0)];
    float top = sink;
    for (int k = first + item; k < end; k += SOFTMAX_ITEMS) top = vmax(x[k] * scale, top);
    tops[item] = top;
    barrier(CLK_LOCAL_MEM_FENCE);
    if (item < GROUP) {
        UNROLL for (int i = GROUP; i < SOFTMAX_ITEMS; i += GROUP) top = vmax(tops[item + i], top);
        tops[item] = top;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    EACH(i, GROUP) top = vmax(tops[i], top);
    for (int k = first + item; k < end; k += SOFTMAX_ITEMS) w[k] = vexp(x[k] * scale - top);
    barrier(CLK_GLOBAL_MEM_FENCE);
    if (item < GROUP) partial[(first + item) % GROUP] = partial_sum(w, first + item, end, false);
    barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
    float total = group_sum(partial);
    float factor = 1.0f / (a.sinks < 0 && !a.n_terms ? total : total + vexp(sink - top));
    int start = a.whole_rows ? 0 : first, stop = a.whole_rows ? a.n_keys : end;
    for (int k = start + item; k < stop; k += SOFTMAX_ITEMS)
        w[k] = k >= first && k < end ? w[k] * factor : 0;
}

#define ITEMS (32 * MIX_LANES)
#define QUERIES (MIX_LANES * ITEM_QUERIES)
#define VALUE_LOADS (KEYS * 8 / ITEMS)
#define WEIGHT_LOADS (KEYS * QUERIES / ITEMS)

#define FETCH(start) \
    EACH_LOAD(VALUE_LOADS, KEYS * 8) { \
        int key = (start) + i / 8, column = first_column + i % 8 * 4; \
        next_values[k] = 0; \
        if (key < end_key && column < d) next_values[k] = *(global const Cached4 *)( \
            cache + values_at(table[run.w + key / PAGE], a.n_kv_heads, kv_head, d) + \
            key % PAGE * padded(d) + column); \
    } \
    EACH_LOAD(WEIGHT_LOADS, KEYS * QUERIES) { \
        int query = i / KEYS, key = (start) + i % KEYS; \
        next_weights[k] = key < ends[query] ? weights[starts[query] + key] : 0; \
    }

/* A work group has 32 columns of a head, and an item one column of ITEM_QUERIES queries. All fetch
 * the next KEYS keys' values and weights while the sums take in those in local memory. */
ATTENTION(mix_values, ITEMS) {
    local float4 shared_values[KEYS * 8], shared_weights[QUERIES][KEYS / 4];
    local long starts[QUERIES];
    local int ends[QUERIES];
    FIND_QUERIES(QUERIES);
    int first_column = get_group_id(0) * 32, lane = item % 32, own = item / 32 * ITEM_QUERIES;
    if (item < QUERIES) {
        starts[item] = INDEX_OF(first_query + item) * n_keys;
        ends[item] = first_query + item <= last_query ? POSITION_OF(first_query + item) + 1 : 0;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    /* The keys that all of this item's queries see, and those that any does. */
    int last_own = min(first_query + own + ITEM_QUERIES - 1, last_query);
    int all_first = first_seen(POSITION_OF(last_own), window), all_end = ends[own];
    int any_end = all_end ? POSITION_OF(last_own) + 1 : 0;
    local const float *v = (local const float *)shared_values + lane;
    Cached4 next_values[VALUE_LOADS];
    float next_weights[WEIGHT_LOADS], sums[ITEM_QUERIES] = {0};
    FETCH(first_key)
    for (int start = first_key; start < end_key; start += KEYS) {
        EACH_LOAD(VALUE_LOADS, KEYS * 8) shared_values[i] = widen(next_values[k]);
        EACH_LOAD(WEIGHT_LOADS, KEYS * QUERIES)
            ((local float *)shared_weights)[i] = next_weights[k];
        barrier(CLK_LOCAL_MEM_FENCE);
        FETCH(start + KEYS)
        for (int k = 0, count = min(KEYS, any_end - start); k < count; k += 16) {
            if (start + k >= all_first && start + k + 16 <= all_end) {
                UNROLL for (int i = k; i < k + 16; i += 4) {
                    local const float *at = v + 32 * i;
                    float4 four = (float4)(at[0], at[32], at[64], at[96]);
                    EACH(j, ITEM_QUERIES)
                        sums[j] = add_products(sums[j], shared_weights[own + j][i / 4], four);
                }
                continue;
            }
            /* A key that a query cannot see never enters its sum, not even with weight zero. */
            EACH(j, ITEM_QUERIES) {
                local const float *w = (local const float *)shared_weights[own + j];
                int end = ends[own + j] - start;
                int first = first_seen(ends[own + j] - 1, window) - start;
                UNROLL for (int i = k; i < k + 16; i++)
                    sums[j] = i >= first && i < end ? fma(w[i], v[32 * i], sums[j]) : sums[j];
            }
        }
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    global float *out = FLOATS_AT(a.vectors) + first_column + lane;
    EACH(j, ITEM_QUERIES)
        if (ends[own + j] && first_column + lane < d)
            out[INDEX_OF(first_query + own + j) * d] = sums[j];
}
