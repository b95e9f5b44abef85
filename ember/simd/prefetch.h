/* Asks for weights before they are needed. No address can fault. */
#pragma once
#include "unpack.h"

#define NEAR_LEAD 4096 /* On Zen 5, 3 to 6 KB are alike, and 8 KB is slower. */

/* Into the second-level cache, which can await more lines at once than the first, and has room for
 * them. On Zen 4 that makes a panel of two tokens 1.2 to 1.6 times as fast. */
INLINE void prefetch_far(uintptr_t address, int64_t bytes) {
    __builtin_prefetch((const void *)address, 0, 2);
    UNROLL for (int64_t i = 64; i < bytes; i += 64)
        __builtin_prefetch((const void *)(address + i), 0, 2);
}

/* As prefetch_far, for a number of bytes that is no constant, and usually at most a cache line. */
INLINE void prefetch_some_far(uintptr_t address, int64_t bytes) {
    prefetch_far(address, 1);
    for (int64_t i = 64; __builtin_expect(i < bytes, 0); i += 64) prefetch_far(address + i, 1);
}

/* Into the first-level cache, and the lines a little further on too. A caller that moves along thus
 * asks for each line twice, since Zen 5 seems to drop a prefetch while too many are under way. */
INLINE void prefetch_twice(uintptr_t address, int bytes) {
    prefetch(address + NEAR_LEAD, bytes);
    prefetch(address, bytes);
}

/* One block's share of the lines that lie a little ahead in each row. `odd` alternates from span to
 * span. */
INLINE void prefetch_rows(int type, Rows *rows, int block, int odd) {
    const int distance = 448; /* On Zen 4 with AVX2, 256 and 896 bytes are both up to 10% slower. */
    forget_addresses(rows);
    if (span_blocks(type) == 1) { /* A row needs a new line every other block at most. */
        Rows half = rows_from(rows->start[0] + odd * (LANES / 2) * rows->stride, rows->stride);
        UNROLL for (int r = 0; r < LANES / 2; r++)
            prefetch((uintptr_t)row_start(&half, r) + distance, 1);
        return;
    }
    const int count = (span_bytes(type) + 63) / 64 * LANES;
    UNROLL for (int i = block * count / 8; i < (block + 1) * count / 8; i++)
        prefetch((uintptr_t)row_start(rows, i % LANES) + distance + i / LANES * 64, 1);
}
