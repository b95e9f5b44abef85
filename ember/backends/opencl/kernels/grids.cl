/* What simd/coded.h asks of its reader. simd/portable.h says what it computes. */

typedef global const ushort *Grid;

INLINE uint look_up_pairs(Grid grid, int size, uint indices) {
    return grid[indices & 0xFFFF] | (uint)grid[indices >> 16] << 16;
}
