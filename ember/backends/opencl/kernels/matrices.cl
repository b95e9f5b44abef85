/* What the matmuls share: their arguments, and the tiles in which weights lie.
 *
 * One launch multiplies the same x by up to three matrices of one type, such as a layer's
 * queries, keys and values. A tile is TILE rows of a matrix. The last is filled with zeros. */

typedef struct {
    long first_group; /* of those work groups that have this matrix */
    long width, out;
    long bias;        /* a place in `vectors`, or -1 */
} Matrix;

typedef struct {
    long x, x_width, n_rows;
    Matrix matrices[3];
} Product;

#define MATMUL(name) \
    KERNEL(ITEMS) name(global char *values, global const float *vectors, global const char *w0, \
                       global const char *w1, global const char *w2, Product product)

/* Declares `w` and `matrix` for this work group, and `first_row` of its `rows` rows. Groups that
 * differ only in their tokens are neighbours, and so find the weights in the device's cache. */
#define FIND_MATRIX(rows) \
    int group = get_group_id(1); \
    int which = (group >= product.matrices[1].first_group) + \
                (group >= product.matrices[2].first_group); \
    global const char *w = which == 0 ? w0 : which == 1 ? w1 : w2; \
    Matrix matrix = which == 0 ? product.matrices[0] : \
                    which == 1 ? product.matrices[1] : product.matrices[2]; \
    int first_row = (group - (int)matrix.first_group) * (rows)

INLINE void write_sum(global char *values, global const float *vectors, Matrix matrix, long token,
                      int row, float sum) {
    if (row < matrix.width)
        FLOATS_AT(matrix.out)[token * matrix.width + row] =
            matrix.bias < 0 ? sum : sum + vectors[matrix.bias + row];
}
