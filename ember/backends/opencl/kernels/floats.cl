/* The matmul for F32, F16 and BF16 weights: sum = fma(x[k], w[k], sum) in column order.
 *
 * A unit is 16 bytes of one row, and units are in the order [tile][unit][row of the tile]. A work
 * group copies DEPTH units of ROWS rows, and the same columns of TOKENS tokens, to local memory.
 * An item owns the sums of ITEM_ROWS rows for ITEM_TOKENS tokens. Items beyond those only copy. */

#define UNIT_VALUES (128 / BITS)
#define COLUMNS (DEPTH * UNIT_VALUES)
#define ROW_LANES (ROWS / ITEM_ROWS)
#define WEIGHT_LOADS ((DEPTH * ROWS + ITEMS - 1) / ITEMS)
#define X_LOADS ((TOKENS * COLUMNS + ITEMS - 1) / ITEMS)

/* Values 4 * which to 4 * which + 3 of a unit. */
INLINE float4 unit_values(uint4 unit, int which) {
    if (BITS == 32) return as_float4(unit);
    uint2 two = which ? unit.zw : unit.xy;
    if (BFLOAT) return as_float4(two.xxyy << (uint4)(16, 0, 16, 0) & 0xFFFF0000u);
    return (float4)(widen_half(two.x), widen_half(two.x >> 16), widen_half(two.y),
                    widen_half(two.y >> 16));
}

/* Past a row's end, weights are 0 and x is -0. Adding their product changes no sum, not even -0. */
#define FETCH(first) \
    EACH_LOAD(WEIGHT_LOADS, DEPTH * ROWS) { \
        long tile = min(first_row + i / (DEPTH * TILE) * TILE, (int)matrix.width - 1) / TILE; \
        int unit = min((first) + i / TILE % DEPTH, n_units - 1); \
        next_weights[k] = ((global const uint4 *)w)[(tile * n_units + unit) * TILE + i % TILE]; \
    } \
    EACH_LOAD(X_LOADS, TOKENS * COLUMNS) { \
        int token = first_token + i / COLUMNS, column = (first) * UNIT_VALUES + i % COLUMNS; \
        next_x[k] = token < end_token && column < width ? x[(long)token * width + column] : -0.0f; \
    }

MATMUL(floats) {
    local uint4 weights[DEPTH][ROWS];
    local float4 xs[TOKENS][COLUMNS / 4 + 1]; /* Padded against bank conflicts. */
    FIND_WORK(ROWS, TOKENS);
    int item = get_local_id(0), lane = item % ROW_LANES, own_token = item / ROW_LANES * ITEM_TOKENS;
    int width = product.x_width, n_units = pieces(width, UNIT_VALUES);
    bool idle = own_token >= TOKENS || first_token + own_token >= end_token;
    global const float *x = FLOATS_AT(product.x);
    uint4 next_weights[WEIGHT_LOADS];
    float next_x[X_LOADS], sums[ITEM_ROWS][ITEM_TOKENS] = {{0}};
    FETCH(0)
    for (int first = 0; first < n_units; first += DEPTH) {
        EACH_LOAD(WEIGHT_LOADS, DEPTH * ROWS)
            weights[i / TILE % DEPTH][i / (DEPTH * TILE) * TILE + i % TILE] = next_weights[k];
        EACH_LOAD(X_LOADS, TOKENS * COLUMNS)
            ((local float *)xs[i / COLUMNS])[i % COLUMNS] = next_x[k];
        barrier(CLK_LOCAL_MEM_FENCE);
        FETCH(first + DEPTH)
        int count = idle ? 0 : min(DEPTH, n_units - first);
        UNROLL_FOUR for (int u = 0; u < count; u++) {
            EACH(h, UNIT_VALUES / 4) EACH(r, ITEM_ROWS) {
                float4 a = unit_values(weights[u][lane + r * ROW_LANES], h);
                EACH(t, ITEM_TOKENS) {
                    float4 b = xs[own_token + t][u * (UNIT_VALUES / 4) + h];
                    sums[r][t] = add_products(sums[r][t], a, b);
                }
            }
        }
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    EACH(t, ITEM_TOKENS) EACH(r, ITEM_ROWS)
        if (!idle && first_token + own_token + t < end_token)
            write_sum(values, vectors, matrix, first_token + own_token + t,
                      first_row + lane + r * ROW_LANES, sums[r][t]);
}
