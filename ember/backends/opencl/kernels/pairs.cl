/* The table that sorts a pass's rows by expert. sort.cl writes it.
 *
 * A pair is a row and one of the experts that it uses. Pairs are in the order of their experts, so
 * one expert's are an ordinary batch for a matmul. The host never reads the table: it launches
 * enough work groups for any routing, and the spare ones do nothing. */

typedef struct {
    int row, expert;
    float weight;
} Pair;

/* The arrays below follow it, within the room that plan/ops/expert_steps.py reserves. */
typedef struct {
    int n_experts, n_rows;
    int n_pairs; /* -1 if there were more than the buffers hold */
} Table;

#define TABLE_AT(offset) ((global Table *)(values + (offset)))

/* [expert]: its number of pairs. */
INLINE global int *batch_sizes(global Table *t) { return (global int *)(t + 1); }

/* [expert]: its first pair. */
INLINE global int *batch_starts(global Table *t) { return batch_sizes(t) + t->n_experts; }

/* The row's number of pairs, and then those pairs. */
INLINE global int *pairs_of_row(global Table *t, long row) {
    return batch_starts(t) + t->n_experts + row * (t->n_experts + 1);
}

INLINE global Pair *pairs_of(global Table *t) { return (global Pair *)pairs_of_row(t, t->n_rows); }
