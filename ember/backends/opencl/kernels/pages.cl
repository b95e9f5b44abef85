/* Copies pages of one layer's cache, when a fork is about to write to them. */

typedef struct {
    long n_units; /* of 16 bytes: in a page */
} Extent;

/* For each pair of page numbers, copies the second page over the first. */
KERNEL(ITEMS) copy_pages(global uint4 *cache, global const int2 *pairs, Extent extent) {
    int2 pair = pairs[get_group_id(1)];
    long i = get_global_id(0);
    if (i < extent.n_units) cache[pair.x * extent.n_units + i] = cache[pair.y * extent.n_units + i];
}
