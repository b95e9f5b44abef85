/* The quantized matmul for a token or a few, which is bound by memory.
 *
 * A work group has one tile and one token. In a round, each item takes one block of ITEM_ROWS
 * rows, and leaves their terms in local memory. Then one item for each row adds the terms in block
 * order, while the next round's weights are on their way. */

#define ROW_LANES (TILE / ITEM_ROWS)
#define ROUND (ITEMS / ROW_LANES)

#define FETCH(block) \
    if ((block) < n_blocks) { \
        EACH(r, ITEM_ROWS) stored[r] = \
            fetch_block(w, matrix.width, n_blocks, first_row + lane + r * ROW_LANES, block); \
        EACH(p, PLANES) EACH(h, 2) \
            levels[p][h] = x[block].quads[p][h]; \
        factors = x[block].factors; \
    }

MATMUL(stream) {
    local Term terms[ROUND][TILE + ROW_LANES]; /* Padded against bank conflicts. */
    FIND_WORK(TILE, 1);
    int item = get_local_id(0), lane = item % ROW_LANES, own = item / ROW_LANES;
    int n_blocks = product.x_width / 32;
    long token = first_token;
    global const TokenBlock *x = (global const TokenBlock *)(values + product.x) + token * n_blocks;
    Stored stored[ITEM_ROWS];
    uint4 levels[PLANES][2];
    float2 factors;
    float sum = 0;
    FETCH(own)
    for (int first = 0; first < n_blocks; first += ROUND) {
        if (first + own < n_blocks) {
            int2 half_sums = 0;
            UNROLL for (int p = PLANES - 1; p >= 0; p--)
                half_sums = add_half_sums(256 * half_sums, levels[p][0], levels[p][1]);
            EACH(r, ITEM_ROWS) {
                int2 dots = 0;
                UNROLL for (int p = PLANES - 1; p >= 0; p--) {
                    dots *= 256;
                    EACH(h, 2)
                        dots = add_quad_dots(dots, weight_quads(stored[r], h), levels[p][h]);
                }
                Term term = term_of(dots, half_sums, weight_factors(stored[r]), factors);
                terms[own][lane + r * ROW_LANES] = term;
            }
        }
        FETCH(first + ROUND + own)
        barrier(CLK_LOCAL_MEM_FENCE);
        if (item < TILE) {
            int count = min(ROUND, n_blocks - first), i = 0;
            for (; i + 16 <= count; i += 16)
                EACH(j, 16) sum = add_term(sum, terms[i + j][item]);
            for (; i < count; i++) sum = add_term(sum, terms[i][item]);
        }
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    if (item < TILE) write_sum(values, vectors, matrix, token, first_row + item, sum);
}
