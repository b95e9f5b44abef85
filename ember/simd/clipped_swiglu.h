/* The two factors of a neuron of gpt-oss, with their slopes and their ratios as in slopes.h.
 *
 *     min(gate, 7) * sigmoid(1.702 * min(gate, 7))    times    clip(up, -7, 7) + 1
 */
#pragma once
#include "slopes.h"

#define LIMIT 7.0f
#define SHARPNESS 1.702f

INLINE vf at_most_limit(vf x) { return vselect(x > LIMIT, vsplat(LIMIT), x); }
INLINE vf size_of(vf x) { return (vf)magnitude_bits(x); }

/* What clipping leaves of x, as a share. */
INLINE vf share_left(vf x) { return vselect(x > LIMIT, LIMIT / x, vsplat(1)); }

INLINE vf clipped_gate(vf x) {
    return times_sigmoid(at_most_limit(x), at_most_limit(x) * -SHARPNESS);
}

INLINE vf clipped_gate_slope(vf x) {
    return vselect(x > LIMIT, vsplat(0), silu_slope(x * SHARPNESS));
}

INLINE vf clipped_gate_ratio(vf x) {
    return sigmoid(at_most_limit(x) * -SHARPNESS) * share_left(x);
}

INLINE vf clipped_up(vf x) { return vselect(x < -LIMIT, vsplat(-LIMIT), at_most_limit(x)) + 1.0f; }
INLINE vf clipped_up_slope(vf x) { return vselect(size_of(x) > LIMIT, vsplat(0), vsplat(1)); }
INLINE vf clipped_up_ratio(vf x) { return share_left(size_of(x)); }
