/* The arithmetic's constants and polynomials, for the CPU's kernels and the GPU's alike.
 *
 * It is both C and OpenCL C. Whoever includes it first defines the types vf and vu, which are
 * vectors on a CPU and single numbers on a GPU, and INLINE, vsplat, vfma, vmax, vselect, float_bits
 * and bits_float. */

/* An activation block's largest level: 127 * 256, so that a level splits into two signed bytes. */
#define TOP_LEVEL 32512
#define FAST_TOP_LEVEL 127
/* A block whose largest magnitude is below this has zero levels. */
#define SMALLEST_BLOCK 1e-30f

/* The integers that the nibbles of IQ4_NL and IQ4_XS stand for, and those of MXFP4. */
#define IQ4_LEVELS -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113
#define MXFP4_LEVELS 0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12

/* Those of the places that coded.h finds. NVFP4 has MXFP4's. */
#define IQ3_S_LEVELS 1, 3, 5, 7, 9, 11, 13, 15, -1, -3, -5, -7, -9, -11, -13, -15
#define IQ3_XXS_LEVELS 4, 12, 20, 28, 36, 44, 52, 62, -4, -12, -20, -28, -36, -44, -52, -62
#define IQ2_LEVELS 8, 25, 43, 0, 0, 0, 0, 0, -8, -25, -43, 0, 0, 0, 0, 0
#define IQ1_LEVELS -7, 1, 9, 0, 0, 0, 0, 0, -9, -1, 7, 0, 0, 0, 0, 0

/* NVFP4's scale, for a byte e: half of an unsigned E4M3 float, whose NaN counts as 0. */
INLINE vf nvfp4_scale(vu e) {
    vu bits = (e & 0x7F) << 20;
    vf subnormal = bits_float(bits + (120 << 23)) - 0x1p-7f;
    vf value = vselect(bits < 1 << 23, subnormal, bits_float(bits + (119 << 23)));
    return vselect(e == 0x7F, vsplat(0), value);
}

/* MXFP4's scale, 2^(e - 128), for a byte e. It is subnormal for 0 and 1. */
INLINE vf mxfp4_scale(vu e) {
    return vselect(e < 2, bits_float((e + 1) << 21), bits_float((e - 1) << 23));
}

/* Adding this leaves the nearest integer, ties to even, in a float's low bits. */
#define ROUNDER 0x1.8p23f

INLINE vu rounded_bits(vf x) { return float_bits(x + ROUNDER) - float_bits(vsplat(ROUNDER)); }

/* Writes exp(x) as power * (1 + result), where power is 2^round(x / ln 2). For |x| <= 88.
 * The series to r^7 is short by at most 5e-9, a twelfth of a rounding error. */
INLINE vf split_exp(vf x, vf *power) {
    vf rounded = vfma(x, vsplat(0x1.715476p0f), vsplat(ROUNDER));
    vf n = rounded - ROUNDER;
    vf r = vfma(n, vsplat(0x1.05c610p-29f), vfma(n, vsplat(-0x1.62e430p-1f), x));
    vf series = vfma(r, vsplat(1.0f / 5040), vsplat(1.0f / 720));
    series = vfma(r, series, vsplat(1.0f / 120));
    series = vfma(r, series, vsplat(1.0f / 24));
    series = vfma(r, series, vsplat(1.0f / 6));
    series = vfma(r, series, vsplat(1.0f / 2));
    *power = bits_float((float_bits(rounded) + 127) << 23);
    return vfma(r * r, series, r);
}

/* Zero below -86, so that no result is subnormal, and infinite above 88. NaN stays NaN. */
INLINE vf vexp(vf x) {
    vf power, rest = split_exp(x, &power);
    vf value = vselect(x > 88.0f, vsplat(INFINITY), vfma(power, rest, power));
    return vselect(x < -86.0f, vsplat(0), value);
}

/* Through exp(2|x|) - 1, which keeps its relative accuracy near zero. */
INLINE vf vtanh(vf x) {
    vf size = bits_float(float_bits(x) & 0x7FFFFFFFu);
    vf power, rest = split_exp(vselect(size > 10.0f, vsplat(20), size + size), &power);
    vf grown = vfma(power, rest, power - 1.0f);
    return bits_float(float_bits(grown / (grown + 2.0f)) | (float_bits(x) & 0x80000000u));
}

INLINE vf times_sigmoid(vf x, vf minus_z) { return x / (1.0f + vexp(minus_z)); }

INLINE vf vsilu(vf x) { return times_sigmoid(x, x * -1.0f); }

/* (1 + tanh(u)) / 2 is sigmoid(2u), with u = sqrt(2 / pi) * (x + 0.044715 x^3). */
INLINE vf vgelu(vf x) {
    return times_sigmoid(x, x * vfma(x * x, vsplat(-0.0713548163f), vsplat(-1.5957691216f)));
}

/* erfc(size / sqrt(2)) for size >= 0, by Abramowitz and Stegun 7.1.26: within 1.5e-7. */
INLINE vf normal_tails(vf size) {
    vf t = 1.0f / vfma(size, vsplat(0.2316418883f), vsplat(1));
    vf series = vfma(t, vsplat(1.061405429f), vsplat(-1.453152027f));
    series = vfma(t, series, vsplat(1.421413741f));
    series = vfma(t, series, vsplat(-0.284496736f));
    series = vfma(t, series, vsplat(0.254829592f));
    return t * series * vexp(size * -0.5f * size);
}

/* max(x, 0) - |x| / 2 * erfc(|x| / sqrt(2)). */
INLINE vf vexact_gelu(vf x) {
    vf size = vmax(x, x * -1.0f);
    return vfma(size * -0.5f, normal_tails(size), vmax(x, vsplat(0)));
}

INLINE vf vsoftcap(vf x, vf cap) { return vtanh(x / cap) * cap; }

INLINE vf vcapped_silu(vf x, vf cap) { return times_sigmoid(vsoftcap(x, cap), x * -1.0f); }
