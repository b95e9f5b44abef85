/* What the matmuls share: their arguments, and the tiles in which weights lie.
 *
 * One launch multiplies the same x by up to three matrices of one type, such as a layer's
 * queries, keys and values. A tile is TILE rows of a matrix. The last is filled with zeros.
 *
 * In a mixture, x has a row for each pair of pairs.cl, and a matrix is a stack of the experts'.
 * A work group first narrows both to one expert's, and then does what it would do for any other. */

typedef struct {
    long first_group; /* of those work groups that have this matrix */
    long width, out;
    long bias;        /* a place in `vectors`, or -1 */
    long stride;      /* in bytes, from one expert's matrix to the next */
} Matrix;

typedef struct {
    long x, x_width, n_rows;
    long table;  /* of pairs, or -1 */
    long singly; /* whether each pair has work groups of its own */
    Matrix matrices[3];
} Product;

#define MATMUL(name) \
    KERNEL(ITEMS) name(global char *values, global const float *vectors, global const char *w0, \
                       global const char *w1, global const char *w2, Product product)

/* Some rows of x, which one expert multiplies. */
typedef struct {
    int expert, first, size;
} Batch;

/* What the work groups with this first index take. A size below 1 means nothing.
 *
 * Expert e has the indices from e + (its first pair) / tokens on. That always leaves it enough, and
 * n_experts + n_pairs / tokens in all are enough for any routing. */
INLINE Batch find_batch(global char *values, Product product, int tokens) {
    int index = get_group_id(0);
    if (product.table < 0)
        return (Batch){0, index * tokens, min(tokens, (int)product.n_rows - index * tokens)};
    global Table *table = TABLE_AT(product.table);
    if (table->n_pairs < (product.singly ? index + 1 : 1)) return (Batch){0, 0, 0};
    if (product.singly) return (Batch){pairs_of(table)[index].expert, index, 1};
    global const int *starts = batch_starts(table);
    int expert = 0;
    for (int end = table->n_experts; end - expert > 1;) {
        int middle = (expert + end) / 2;
        if (middle + starts[middle] / tokens <= index) expert = middle;
        else end = middle;
    }
    int done = (index - expert - starts[expert] / tokens) * tokens;
    return (Batch){expert, starts[expert] + done, min(tokens, batch_sizes(table)[expert] - done)};
}

/* Declares `w` and `matrix` for this work group, `first_row` of its `rows` rows, and `first_token`
 * and `end_token` of its `tokens` tokens at most. A group without any returns. Groups that differ
 * only in their tokens are neighbours, and so find the weights in the device's cache. */
#define FIND_WORK(rows, tokens) \
    Batch batch = find_batch(values, product, tokens); \
    if (batch.size < 1) return; \
    int first_token = batch.first, end_token = batch.first + batch.size; \
    int group = get_group_id(1); \
    int which = (group >= product.matrices[1].first_group) + \
                (group >= product.matrices[2].first_group); \
    global const char *w = which == 0 ? w0 : which == 1 ? w1 : w2; \
    Matrix matrix = which == 0 ? product.matrices[0] : \
                    which == 1 ? product.matrices[1] : product.matrices[2]; \
    w += batch.expert * matrix.stride; \
    if (matrix.bias >= 0) matrix.bias += batch.expert * matrix.width; \
    int first_row = (group - (int)matrix.first_group) * (rows)

INLINE void write_sum(global char *values, global const float *vectors, Matrix matrix, long token,
                      int row, float sum) {
    if (row < matrix.width)
        FLOATS_AT(matrix.out)[token * matrix.width + row] =
            matrix.bias < 0 ? sum : sum + vectors[matrix.bias + row];
}
