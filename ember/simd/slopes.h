/* The slopes of the element-wise functions of formulas.h, and their ratios f(x) / x. */
#pragma once
#include "vector.h"

INLINE vf sigmoid(vf minus_z) { return 1.0f / (1.0f + vexp(minus_z)); }

INLINE vf silu_ratio(vf x) { return sigmoid(x * -1.0f); }

INLINE vf silu_slope(vf x) {
    vf s = silu_ratio(x);
    return vfma(x * s, 1.0f - s, s);
}

INLINE vf gelu_ratio(vf x) {
    return sigmoid(x * vfma(x * x, vsplat(-0.0713548163f), vsplat(-1.5957691216f)));
}

INLINE vf gelu_slope(vf x) {
    vf s = gelu_ratio(x), z_slope = vfma(x * x, vsplat(0.2140644489f), vsplat(1.5957691216f));
    return vfma(x * s * (1.0f - s), z_slope, s);
}

/* The normal distribution function. */
INLINE vf exact_gelu_ratio(vf x) {
    vf tail = normal_tails(vmax(x, x * -1.0f)) * 0.5f;
    return vselect(x > 0.0f, 1.0f - tail, tail);
}

INLINE vf exact_gelu_slope(vf x) {
    return vfma(x * 0.3989422804f, vexp(x * -0.5f * x), exact_gelu_ratio(x));
}

INLINE vf softcap_slope(vf x, vf cap) {
    vf t = vtanh(x / cap);
    return vfma(t * -1.0f, t, vsplat(1));
}

/* Near 0 the quotient would be of subnormals, and the ratio rounds to 1. */
INLINE vf softcap_ratio(vf x, vf cap) {
    vf u = x / cap;
    return vselect(u * u < 1e-8f, vsplat(1), vtanh(u) / u);
}

INLINE vf capped_silu_ratio(vf x, vf cap) { return softcap_ratio(x, cap) * silu_ratio(x); }

INLINE vf capped_silu_slope(vf x, vf cap) {
    return vfma(vsoftcap(x, cap), sigmoid(x), softcap_slope(x, cap)) * silu_ratio(x);
}
