/* Writes the table of pairs.cl from the experts' weights: a pair for each that is not 0.
 *
 * It is one work group. An item takes an expert down the rows, so that neighbours read neighbouring
 * weights, and no atomic is needed. */

typedef struct {
    long weights, table;
    long n_experts, n_rows;
    long room; /* for pairs */
} Sorting;

/* How many of x[0], x[stride], ... are not 0. */
INLINE int count_used(global const float *x, int n, long stride) {
    int count = 0;
    UNROLL_FOUR for (int i = 0; i < n; i++) count += x[i * stride] != 0;
    return count;
}

INLINE int sum_of(global const int *x, int n) {
    int sum = 0;
    UNROLL_FOUR for (int i = 0; i < n; i++) sum += x[i];
    return sum;
}

KERNEL(ITEMS) sort_pairs(global char *values, Sorting sorting) {
    global const float *weights = FLOATS_AT(sorting.weights);
    global Table *table = TABLE_AT(sorting.table);
    int item = get_local_id(0), n_experts = sorting.n_experts, n_rows = sorting.n_rows;
    if (item == 0) table->n_experts = n_experts, table->n_rows = n_rows;
    for (int expert = item; expert < n_experts; expert += ITEMS)
        batch_sizes(table)[expert] = count_used(weights + expert, n_rows, n_experts);
    barrier(CLK_GLOBAL_MEM_FENCE);

    global Pair *pairs = pairs_of(table);
    for (int expert = item; expert < n_experts; expert += ITEMS) {
        int pair = batch_starts(table)[expert] = sum_of(batch_sizes(table), expert);
        for (int first = 0; first < n_rows; first += 16) {
            float batch[16];
            EACH(i, 16)
                batch[i] = first + i < n_rows ? weights[(long)(first + i) * n_experts + expert] : 0;
            EACH(i, 16) if (batch[i] != 0) pairs[pair++] = (Pair){first + i, expert, batch[i]};
        }
    }
    barrier(CLK_GLOBAL_MEM_FENCE);

    int n_pairs = batch_starts(table)[n_experts - 1] + batch_sizes(table)[n_experts - 1];
    for (int pair = item; pair < n_pairs; pair += ITEMS) {
        long row = pairs[pair].row;
        int n_earlier = count_used(weights + row * n_experts, pairs[pair].expert, 1);
        pairs_of_row(table, row)[1 + n_earlier] = pair;
    }
    for (long row = item; row < n_rows; row += ITEMS)
        pairs_of_row(table, row)[0] = count_used(weights + row * n_experts, n_experts, 1);
    if (item == 0) table->n_pairs = n_pairs > sorting.room ? -1 : n_pairs;
}
