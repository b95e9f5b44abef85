/* Starts every program. simd/formulas.h follows it.
 *
 * A kernel takes its buffers, and then one struct of 64-bit numbers. A pass's values all lie in
 * one buffer, `values`, and the struct gives their offsets in bytes.
 *
 * A block's integer dot is exact in any order, so work items may share it, and it may use any
 * instruction. On NVIDIA it uses dp4a, and from compute capability 8.0 the tensor cores. Each has a
 * plain twin for other devices. A float sum is never shared: one work item takes it in the written
 * order. The polynomials and constants of formulas.h are also those of the CPU's kernels. */
#pragma OPENCL FP_CONTRACT OFF

#define INLINE static inline __attribute__((always_inline))
#if ON_CPU
#define UNROLL /* Unrolled, the kernels take PoCL minutes to compile. */
#define UNROLL_FOUR
#else
#define UNROLL _Pragma("unroll")
#define UNROLL_FOUR _Pragma("unroll 4")
#endif
#define KERNEL(items) kernel __attribute__((reqd_work_group_size(items, 1, 1))) void
#define FLOATS_AT(offset) ((global float *)(values + (offset)))

/* A loop of a constant length, so that arrays which it indexes stay in registers. */
#define EACH(i, count) UNROLL for (int i = 0; i < (count); i++)

/* Shares `total` things among a work group. It runs its statement for this item's k-th, thing i. */
#define EACH_LOAD(count, total) \
    EACH(k, count) for (int i = item + k * ITEMS; i < (total); i = (total))

/* Norms and the softmax have this many partial sums, as in simd/types.h. */
#define GROUP 16

typedef float vf;
typedef uint vu;
#define vsplat(x) ((float)(x))
#define vfma fma
#define vselect(mask, yes, no) ((mask) ? (yes) : (no))
#define float_bits as_uint
#define bits_float as_float
#define magnitude_bits fabs /* The shared headers only ever cast it back to a float. */

/* a if it is greater, else b. fmax would pass over a NaN in b too. */
INLINE float vmax(float a, float b) { return a > b ? a : b; }

INLINE int pieces(int total, int size) { return (total + size - 1) / size; }

/* The value of the float16 in the low 16 bits. */
INLINE float widen_half(uint bits) {
#if PTX
    float value;
    __asm__("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((ushort)bits));
    return value;
#else
    ushort stored = bits;
    return vload_half(0, (const half *)&stored);
#endif
}

/* sum + a . b, one product after another. */
INLINE float add_products(float sum, float4 a, float4 b) {
    return fma(a.w, b.w, fma(a.z, b.z, fma(a.y, b.y, fma(a.x, b.x, sum))));
}

/* Adds GROUP partial sums by halving: i with i + 8, then i + 4, i + 2 and i + 1. */
INLINE float group_sum(local const float *partial) {
    float16 all = vload16(0, partial);
    float8 eight = all.lo + all.hi;
    float4 four = eight.lo + eight.hi;
    float2 two = four.lo + four.hi;
    return two.x + two.y;
}

/* x[first] + x[first + GROUP] + ..., before `end` and in order, or the same of their squares.
 * The values are fetched in batches, since one at a time each would wait for memory. */
INLINE float partial_sum(global const float *x, int first, int end, bool squares) {
    float sum = 0, batch[32];
    for (int at = first; at < end; at += 32 * GROUP) {
        EACH(i, 32) batch[i] = at + i * GROUP < end ? x[at + i * GROUP] : 0;
        EACH(i, 32) sum = fma(batch[i], squares ? batch[i] : 1.0f, sum);
    }
    return sum;
}

/* A quad is four integers of a block, a byte each. Quad q holds those from QUAD_START(q) on, so
 * that even quads are the block's first half. It is the order in which tensor cores want them. */
#define QUAD_START(q) ((q) / 2 * 4 + (q) % 2 * 16)

/* 32 activations of one token. A level is 256 * high + low, both signed; with FAST it is low. */
typedef struct {
    uint4 quads[2][2]; /* Low, then high. */
    float2 factors;    /* The scale, and the scale times float(sum of the levels). */
    float2 unused;
} TokenBlock;
#define PLANES (FAST ? 1 : 2)

/* The cache. Each layer has a buffer of pages, and a page has for each KV head
 * keys[padded / 4][PAGE][4] and then values[PAGE][padded], where `padded` is head_dim rounded up
 * to 4. So neighbouring work items read neighbouring memory, in the scores and in the mix. */
#if FAST
typedef ushort Cached;
typedef uint2 Cached4;
#else
typedef float Cached;
typedef float4 Cached4;
#endif

INLINE int padded(int head_dim) { return (head_dim + 3) & ~3; }

INLINE long keys_at(int page, int n_kv_heads, int kv_head, int head_dim) {
    return ((long)page * n_kv_heads + kv_head) * (2 * PAGE * padded(head_dim));
}

INLINE long values_at(int page, int n_kv_heads, int kv_head, int head_dim) {
    return keys_at(page, n_kv_heads, kv_head, head_dim) + PAGE * padded(head_dim);
}
