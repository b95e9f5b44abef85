/* The quantized matmul for many tokens, which is bound by arithmetic.
 *
 * A work group unpacks DEPTH blocks of ROWS rows and of TOKENS tokens into local memory. Its items
 * work in teams of 32, ROW_TEAMS by TOKEN_TEAMS. A patch is 16 rows by 8 tokens, which is one
 * instruction of a tensor core for each block, and a team has ROW_PATCHES by TOKEN_PATCHES of them.
 * Item 4g + t of a team owns the sums of a patch's rows g and g + 8 for tokens 2t and 2t + 1. */

#define ROWS (ROW_TEAMS * ROW_PATCHES * 16)
#define TOKENS (TOKEN_TEAMS * TOKEN_PATCHES * 8)
#define WEIGHT_LOADS ((DEPTH * ROWS + ITEMS - 1) / ITEMS)
#define LEVEL_LOADS ((DEPTH * TOKENS * PLANES * 2 + ITEMS - 1) / ITEMS)
#define FACTOR_LOADS ((DEPTH * TOKENS + ITEMS - 1) / ITEMS)

/* Adds to an item's four dots of a patch: [row g or g + 8][token 2t or 2t + 1]. `w` has the quads
 * of the patch's first row, and `x` those of its first token. */
INLINE void add_patch_dots(int2 dots[2][2], local const uint4 *w, local const uint4 *x, int g,
                           int t) {
#if PTX >= 80
    uint2 upper = ((local const uint2 *)w)[4 * g + t];
    uint2 lower = ((local const uint2 *)w)[32 + 4 * g + t];
    uint2 levels = ((local const uint2 *)x)[4 * g + t];
    EACH(s, SCALES) {
        int a = s ? dots[0][0].y : dots[0][0].x, b = s ? dots[0][1].y : dots[0][1].x;
        int c = s ? dots[1][0].y : dots[1][0].x, d = s ? dots[1][1].y : dots[1][1].x;
#if SCALES == 1
        __asm__ volatile("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 "
                     "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                     : "+r"(a), "+r"(b), "+r"(c), "+r"(d)
                     : "r"(upper.x), "r"(lower.x), "r"(upper.y), "r"(lower.y), "r"(levels.x),
                       "r"(levels.y));
#else
        __asm__ volatile("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 "
                     "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
                     : "+r"(a), "+r"(b), "+r"(c), "+r"(d)
                     : "r"(s ? upper.y : upper.x), "r"(s ? lower.y : lower.x),
                       "r"(s ? levels.y : levels.x));
#endif
        if (s) dots[0][0].y = a, dots[0][1].y = b, dots[1][0].y = c, dots[1][1].y = d;
        else dots[0][0].x = a, dots[0][1].x = b, dots[1][0].x = c, dots[1][1].x = d;
    }
#else
    EACH(i, 2) EACH(j, 2)
        EACH(h, 2)
            dots[i][j] = add_quad_dots(dots[i][j], w[2 * (g + 8 * i) + h], x[2 * (2 * t + j) + h]);
#endif
}

/* Past the last row, token or block, the last is read again. */
#define TOKEN_BLOCK(first, n) \
    x[(long)min(first_token + (n) / DEPTH, end_token - 1) * n_blocks + \
      min((first) + (n) % DEPTH, n_blocks - 1)]

#define FETCH(first) \
    EACH_LOAD(WEIGHT_LOADS, DEPTH * ROWS) stored[k] = \
        fetch_block(w, matrix.width, n_blocks, min(first_row + i % ROWS, (int)matrix.width - 1), \
                    min((first) + i / ROWS, n_blocks - 1)); \
    EACH_LOAD(LEVEL_LOADS, DEPTH * TOKENS * PLANES * 2) \
        next_levels[k] = TOKEN_BLOCK(first, i / (2 * PLANES)).quads[i / 2 % PLANES][i % 2]; \
    EACH_LOAD(FACTOR_LOADS, DEPTH * TOKENS) next_factors[k] = TOKEN_BLOCK(first, i).factors;

MATMUL(panel) {
    /* The 2 pads against bank conflicts. */
    local uint4 weights[DEPTH][ROWS * 2], levels[DEPTH][PLANES][TOKENS * 2 + 2];
    local Factors of_weights[DEPTH][ROWS];
    local float4 of_tokens[DEPTH][TOKENS / 2];
    FIND_WORK(ROWS, TOKENS);
    int item = get_local_id(0), g = item % 32 / 4, t = item % 4;
    int own_row = item / 32 % ROW_TEAMS * ROW_PATCHES * 16;
    int own_token = item / 32 / ROW_TEAMS * TOKEN_PATCHES * 8;
    int n_blocks = product.x_width / 32;
    bool idle = first_token + own_token >= end_token || first_row + own_row >= matrix.width;
    global const TokenBlock *x = (global const TokenBlock *)(values + product.x);
    Stored stored[WEIGHT_LOADS];
    uint4 next_levels[LEVEL_LOADS];
    float2 next_factors[FACTOR_LOADS];
    float sums[ROW_PATCHES][TOKEN_PATCHES][2][2] = {{{{0}}}};
    FETCH(0)
    for (int first = 0; first < n_blocks; first += DEPTH) {
        EACH_LOAD(WEIGHT_LOADS, DEPTH * ROWS) {
            EACH(h, 2)
                weights[i / ROWS][i % ROWS * 2 + h] = weight_quads(stored[k], h);
            of_weights[i / ROWS][i % ROWS] = weight_factors(stored[k]);
        }
        EACH_LOAD(LEVEL_LOADS, DEPTH * TOKENS * PLANES * 2) {
            int n = i / (2 * PLANES);
            levels[n % DEPTH][i / 2 % PLANES][n / DEPTH * 2 + i % 2] = next_levels[k];
        }
        EACH_LOAD(FACTOR_LOADS, DEPTH * TOKENS)
            ((local float2 *)of_tokens[i % DEPTH])[i / DEPTH] = next_factors[k];
        barrier(CLK_LOCAL_MEM_FENCE);
        FETCH(first + DEPTH)
        for (int b = 0; b < (idle ? 0 : min(DEPTH, n_blocks - first)); b++) {
            EACH(n, TOKEN_PATCHES) EACH(m, ROW_PATCHES) {
                int row = own_row + 16 * m, token = own_token + 8 * n;
                int2 dots[2][2] = {{(int2)0, (int2)0}, {(int2)0, (int2)0}};
                int2 half_sums[2] = {(int2)0, (int2)0};
                UNROLL for (int p = PLANES - 1; p >= 0; p--) {
                    EACH(i, 4) dots[i / 2][i % 2] *= 256;
                    add_patch_dots(dots, weights[b] + 2 * row, levels[b][p] + 2 * token, g, t);
                    EACH(j, 2) {
                        local const uint4 *own = levels[b][p] + 2 * (token + 2 * t + j);
                        half_sums[j] = add_half_sums(256 * half_sums[j], own[0], own[1]);
                    }
                }
                float4 both = of_tokens[b][token / 2 + t];
                EACH(i, 2) EACH(j, 2) {
                    Factors of_row = of_weights[b][row + g + 8 * i];
                    Term term = term_of(dots[i][j], half_sums[j], of_row, j ? both.zw : both.xy);
                    sums[m][n][i][j] = add_term(sums[m][n][i][j], term);
                }
            }
        }
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    EACH(n, TOKEN_PATCHES) EACH(j, 2) {
        int token = first_token + own_token + 8 * n + 2 * t + j;
        EACH(m, ROW_PATCHES) EACH(i, 2)
            if (token < end_token)
                write_sum(values, vectors, matrix, token, first_row + own_row + 16 * m + g + 8 * i,
                          sums[m][n][i][j]);
    }
}
