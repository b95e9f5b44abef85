/* Which tile serves how many tokens, by level and type. No bit depends on anything here.
 *
 * Few tokens go to dot_rows.h, which is direct. More share a panel, in panel_tile.h. The figures
 * are the direct tile's speed against the panel's, in whole passes on Zen 4.
 *
 *                          2 tokens   3      4      6      8      9      10     12
 *     avx512  Q8_0         1.17              1.16   1.07   1.05   1.12   1.08   1.06
 *             Q4_K, Q6_K   1.30              1.21   1.12   1.10   1.04*  1.05*  1.01*
 *     avx2    Q8_0         1.17+             1.09
 *             Q4_K, Q6_K   1.10+      1.13   0.99
 *
 *     * In two turns.   + With the transpose, and more without: see runs_along_rows.
 *
 * Four tokens of Q4_K and Q6_K with AVX2 give 0.92 to 0.97 without the transpose.
 *
 * Each further count is another copy of the tile, so a limit stops where the gain is small, and
 * sooner for the rarer types, which have not been timed. */
#pragma once
#include "unpack.h"

/* LANES is 16 for avx512, 8 for avx2, and 4 for the levels that have not been timed. */
#define PACKED_TOKENS (LANES > 4 ? 2 : 1)

/* The portable level always uses a panel. Its direct tiles would be a quarter of the build. */
#define HAS_DIRECT_TILES (LANES > 4 || SPLIT_LEVELS)

/* For a plain type. As a macro, it spares the compiler the tiles that are never used. */
#define DIRECT_TOKENS(type, packed) \
    (!HAS_DIRECT_TILES              ? 0 \
     : type == Q2_K || type == Q3_K ? 1 \
     : packed                       ? PACKED_TOKENS \
     : type == Q8_0                 ? FEW_TOKENS \
     : type == Q4_K || type == Q6_K ? (LANES == 16 ? 8 : LANES == 8 ? 3 : 1) \
                                    : (LANES == 16 ? 4 : LANES == 8 ? 2 : 1))

INLINE int direct_tokens(int type, int packed) {
    return is_coded(type) ? HAS_DIRECT_TILES : DIRECT_TOKENS(type, packed);
}

/* Whether the direct tile takes its dots from along_rows.h. With AVX2 on Zen 4, whole passes of one
 * or two rows are then 1.08 to 1.15 times as fast. For Q8_0 the gain ends at three tokens. */
INLINE int runs_along_rows(int type, int tokens) {
    if (LANES != 8) return 0;
    if (type == Q4_K || type == Q5_K || type == Q6_K) return tokens <= 3;
    return (type == Q8_0 || has_table(type)) && tokens <= 2;
}

/* Up to this many tokens, the direct tile takes them in two turns if they are too many for one. */
INLINE int most_without_panel(int type, int packed) {
    const int twice = LANES == 16 && (type == Q4_K || type == Q6_K) && !packed;
    return twice ? FEW_TOKENS : direct_tokens(type, packed);
}

/* Between the two limits, the file's direct tile beats a panel of packed weights. */
INLINE int reads_packed(int type, int tokens) {
    return tokens <= PACKED_TOKENS || tokens > direct_tokens(type, 0) || tokens > INT_TILE_TOKENS;
}

/* The direct tile reads in streams when its lanes lie far apart, each on its own long run of rows.
 * This says where it does so on any maker's CPU.
 *
 * Zen 3 reads several streams a third faster than one. With AVX2 on Zen 4, a matmul of one to three
 * tokens is 1.0 to 1.1 times as fast in streams, which need fewer prefetches. With AVX-512 there,
 * neighbouring rows are as fast or faster: whole passes of one or eight tokens in streams have 0.8
 * to 1.0 of their speed. Zen 5's Q8_0 decode gains nothing from streams either. */
INLINE int prefers_streams(int type) { return LANES == 8 || (LANES == 4 && type == Q8_0); }

/* A core of Ice Lake reads 10 GB/s as one stream and 15 as many. There a matmul of one token is 1.3
 * to 1.6 times as fast in streams, at either level, and one of eight tokens 1.0 to 1.2. Elsewhere a
 * packed copy is faster, except for Q8_0, which waits for memory and not for unpacking. */
INLINE int reads_in_streams(int type, int64_t tokens, int has_copy, int intel) {
    if (tokens > direct_tokens(type, 0)) return 0;
    const int copy_is_faster = has_copy && type != Q8_0 && tokens <= PACKED_TOKENS;
    return intel || (prefers_streams(type) && !copy_is_faster);
}

/* Up to this many tokens, float weights go straight into their sums, in float_rows.h. For one token
 * on Zen 5 that is a third faster than a panel. Each sum waits for its last fma, which limits a core
 * to 33 GB/s of BF16. */
#define DIRECT_FLOAT_TOKENS (LANES == 16 ? 8 : LANES == 8 ? 4 : 2)

/* Whether it reads them in streams. Whole passes on Zen 5 are 1.05 to 1.35 times as fast with
 * neighbouring rows. The other CPUs follow what was measured for the quantized types. */
INLINE int floats_in_streams(int intel) { return intel || LANES < 16; }

/* Whether a tile of float weights has four groups of rows. Only AVX-512 has registers for them all.
 * With AVX2 on Zen 5, one group is 1.1 times as fast for 6 tokens, and as fast for 52 or 256. */
INLINE int takes_wide_tiles(int64_t tokens) { return LANES == 16 || tokens > 64; }

/* Whether Zen 5 passes tokens over two panels at once, in twin_tile.h. With one panel it loads as
 * often as it multiplies, and cannot do both at full speed. With twins, whole passes of 52 tokens
 * or more are 1.06 to 1.11 times as fast, and those of 13 or 16 tokens 0.98 to 1.08. Twins halve
 * the number of pieces of work, so each thread must have enough tiles to share them evenly. */
INLINE int takes_twins(int type, int64_t tokens, int64_t tiles, int threads) {
    return LANES == 16 && tokens > FEW_TOKENS && tiles >= 8 * threads;
}

#ifdef __x86_64__
#include <cpuid.h>
#define made_by_intel() __builtin_cpu_is("intel")

static inline int is_zen5(void) {
    unsigned signature, b, c, d;
    if (!__builtin_cpu_is("amd") || !__get_cpuid(1, &signature, &b, &c, &d)) return 0;
    const unsigned family = (signature >> 8 & 0xF) + (signature >> 20 & 0xFF);
    return family == 0x1A;
}
#else
#define made_by_intel() 0
#define is_zen5() 0
#endif

/* Neighbouring rows fetch the next group's rows into the second-level cache, from this many bytes
 * further on. A group of rows of 1,024 weights alone is too short a lead: with AVX-512 on Zen 4,
 * their matmul of one token is then 1.1 times as fast, and wider ones do not change. */
#define FURTHER_AHEAD 8192

/* Whether they also fetch the next group into the first-level cache. With AVX-512 on Zen 4 that is
 * worth another 5 to 15% on K-quant rows of up to 3,072 weights, and nothing on Q8_0. */
INLINE int fetches_near(int type, int tokens) {
    return LANES == 16 && (span_blocks(type) > 1 || tokens <= 4);
}

/* Whether Zen 5 fetches a packed copy only into the first-level cache, a little ahead of where it
 * reads. Q8_0 decode is then 1.03 to 1.12 times as fast. K-quants lose up to a tenth that way. */
INLINE int fetches_own_copy(int type) { return LANES == 16 && type == Q8_0; }
