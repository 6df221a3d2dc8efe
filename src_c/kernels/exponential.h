/* The exponential, and the smooth functions built on it. NaN in gives NaN out. */

#if REAL_BITS == 32
enum { MANTISSA_BITS = 23, EXPONENT_BIAS = 127, ATANH_TERMS = 8 };
#define EXP_LIMIT 60.0f  /* e^60 * e^(2 * TANH_LIMIT) is still finite */
#define TANH_LIMIT 10.0f /* tanh rounds to 1 beyond it */
/* (e^r - 1) / r for |r| <= ln(2) / 2: a minimax fit with relative error under 2e-8. */
static const real expm1_series[] = {1.0f,          0.49999997f,    0.16666548f,
                                    0.0416680798f, 0.00836602133f, 0.00138193427f};
#else
enum { MANTISSA_BITS = 52, EXPONENT_BIAS = 1023, ATANH_TERMS = 17 };
#define EXP_LIMIT 600.0
#define TANH_LIMIT 20.0
static const real expm1_series[] = {
    1.0,         1.0 / 2,      1.0 / 6,       1.0 / 24,       1.0 / 120,       1.0 / 720,       1.0 / 5040,
    1.0 / 40320, 1.0 / 362880, 1.0 / 3628800, 1.0 / 39916800, 1.0 / 479001600, 1.0 / 6227020800};
#endif

#define LN2 0.693147180559945309417

INLINE vec vec_clamp(vec x, real low, real high) {
    return vec_at_most(vec_at_least(x, vec_splat(low)), vec_splat(high));
}

INLINE vec vec_abs(vec x) { return (vec)((vec_bits)x & ~(vec_bits)vec_splat((real)-0.0)); }

/* e^(rate * x) + offset, for |rate * x| <= EXP_LIMIT and a constant rate of -1, 1 or 2.
 *
 * With rate * x = n ln 2 + r, this is 2^n (e^r - 1) + (2^n + offset), which keeps its relative
 * precision near zero when the offset is -1. The rate is folded into the constants. */
INLINE vec vec_exp_plus(vec x, real rate, real offset) {
    enum { TERMS = sizeof expm1_series / sizeof *expm1_series };
    /* Adding this rounds to a whole n and leaves n's biased exponent in the low bits. */
    const real rounder = (real)((real_bits)3 << (MANTISSA_BITS - 1)) + EXPONENT_BIAS;
    vec shifted = vec_fma(x, vec_splat(rate / (real)LN2), vec_splat(rounder));
    vec power = (vec)((vec_bits)shifted << MANTISSA_BITS);
    vec rest = vec_fma(shifted - rounder, vec_splat((real)-LN2 / rate), x);

    real scale = 1;
#pragma GCC unroll 16
    for (size_t term = 0; term < TERMS; term++) scale *= rate;
    vec series = vec_splat(scale * expm1_series[TERMS - 1]);
#pragma GCC unroll 16
    for (size_t term = TERMS - 1; term > 0; term--) {
        scale /= rate;
        series = vec_fma(series, rest, vec_splat(scale * expm1_series[term - 1]));
    }
    return vec_fma(power * rest, series, power + offset);
}

/* e^x + offset for x <= 0; below -EXP_LIMIT, e^x stays at e^-EXP_LIMIT. */
INLINE vec vec_decay_plus(vec x, real offset) { return vec_exp_plus(vec_clamp(x, -EXP_LIMIT, 0), 1, offset); }

/* sigmoid(x) = 1 / d and tanh(x) = n / (n + 2), left undivided so that gates can share a division. */
INLINE vec sigmoid_denominator(vec x) { return vec_exp_plus(vec_clamp(x, -EXP_LIMIT, EXP_LIMIT), -1, 1); }

INLINE vec tanh_numerator(vec x) { return vec_exp_plus(vec_clamp(x, -TANH_LIMIT, TANH_LIMIT), 2, -1); }

INLINE vec vec_sigmoid(vec x) { return (real)1 / sigmoid_denominator(x); }

INLINE vec vec_tanh(vec x) {
    vec numerator = tanh_numerator(x);
    return numerator / (numerator + 2);
}

/* max(x, 0) + ln(1 + u) with u = e^-|x|, where ln(1 + u) = 2 atanh(s) and s = u / (2 + u) <= 1/3. */
INLINE vec vec_softplus(vec x) {
    vec u = vec_decay_plus(-vec_abs(x), 0), s = u / (u + 2), series = {0};
#pragma GCC unroll 17
    for (int odd = 2 * ATANH_TERMS - 1; odd > 0; odd -= 2)
        series = vec_fma(series, s * s, vec_splat((real)2 / (real)odd));
    return vec_fma(series, s, vec_at_least(x, vec_splat(0)));
}
