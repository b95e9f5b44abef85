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

/* (x - top) - log, for DOUBLE_LANES floats. */
INLINE vd load_shifted(const float *x, double top, double log) {
    vd wide;
    UNROLL for (int i = 0; i < DOUBLE_LANES; i++) wide[i] = x[i];
    return wide - top - log;
}

INLINE vd dload(const double *p) {
    vd v;
    memcpy(&v, p, sizeof v);
    return v;
}

INLINE void dstore(double *p, vd v) { memcpy(p, &v, sizeof v); }

/* For x <= 0, exp(x) is the result times exp(-place / EXP_STEPS), within a few units of the last
 * place. A NaN gives a NaN, and the place 0. */
INLINE vd split_exp_below_zero(vd x, int64_t places[DOUBLE_LANES]) {
    const double step = 1.0 / EXP_STEPS, rounder = 0x1.8p52;
    vd rest = dselect(x < EXP_LOWEST, EXP_LOWEST - (vd){0}, x) * -EXP_STEPS;
    const vd rounded = rest + rounder;
    const vl place = ((vl)rounded & 0xFFFFFFFF) & (x <= 0);
    memcpy(places, &place, sizeof place);
    rest -= rounded - rounder;
    vd series = rest * (1.0 / 24 * (step * step * step * step));
    series = (series + -1.0 / 6 * (step * step * step)) * rest;
    series = (series + 1.0 / 2 * (step * step)) * rest;
    return (series - step) * rest + 1;
}

/* share * (p - q). A token that is ruled out adds nothing, whatever its logs. */
INLINE vd divergence_term(vd share, vd p, vd q) {
    return dselect(share != 0, share * (p - q), share);
}
