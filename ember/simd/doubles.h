/* Lane-wise float64 arithmetic, for probabilities. No product is fused with a sum. */
#pragma once
#include "vector.h"

#define DOUBLE_LANES (LANES / 2)
/* The table of exp has this many entries for each unit of x. Four terms of the Taylor series then
 * reach float64's precision between two entries. */
#define EXP_STEPS 256
#define EXP_LOWEST (-746) /* Its exp is 0. */

typedef double vd __attribute__((vector_size(4 * LANES)));
typedef int64_t vl __attribute__((vector_size(4 * LANES)));

INLINE vd dselect(vl mask, vd yes, vd no) { return (vd)((mask & (vl)yes) | (~mask & (vl)no)); }

/* (x - top) - log, for the first n of the floats at x. */
INLINE vd load_shifted(const float *x, int64_t n, double top, double log) {
    typedef float Narrow __attribute__((vector_size(2 * LANES)));
    Narrow narrow = {0};
    if (__builtin_expect(n >= DOUBLE_LANES, 1)) memcpy(&narrow, x, sizeof narrow);
    else memcpy(&narrow, x, n * sizeof *x);
    return __builtin_convertvector(narrow, vd) - top - log;
}

INLINE void dstore(double *p, vd v) { memcpy(p, &v, sizeof v); }

/* exp(x) for x <= 0, within a few units of the last place. A NaN stays a NaN. `table` has
 * exp(-i / EXP_STEPS) at i. */
INLINE vd exp_below_zero(vd x, const double *table) {
    const double step = 1.0 / EXP_STEPS, rounder = 0x1.8p52;
    vd rest = dselect(x < EXP_LOWEST, EXP_LOWEST - (vd){0}, x) * -EXP_STEPS;
    vd rounded = rest + rounder, power;
    const vl index = ((vl)rounded & 0xFFFFFFFF) & (x <= 0);
    UNROLL for (int i = 0; i < DOUBLE_LANES; i++) power[i] = table[index[i]];
    rest -= rounded - rounder;
    vd series = rest * (1.0 / 24 * (step * step * step * step));
    series = (series + -1.0 / 6 * (step * step * step)) * rest;
    series = (series + 1.0 / 2 * (step * step)) * rest;
    series = (series - step) * rest;
    return (series + 1) * power;
}

/* share * (p - q). A token that is ruled out adds nothing, whatever its logs. */
INLINE vd divergence_term(vd share, vd p, vd q) {
    return dselect(share != 0, share * (p - q), share);
}
