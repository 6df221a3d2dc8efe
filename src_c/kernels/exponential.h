/* The exponential, and the smooth functions built on it. NaN in gives NaN out. */

#if REAL_BITS == 32
enum { MANTISSA_BITS = 23, EXPONENT_BIAS = 127, ATANH_TERMS = 8 };
#define EXP_LIMIT 60.0f
#define TANH_LIMIT 21.0f /* the product of two numerators is still finite */
/* (e^r - 1) / r for |r| <= ln(2) / 2: a minimax fit with relative error under 2e-8. */
static const real expm1_series[] = {1.0f,          0.49999997f,    0.16666548f,
                                    0.0416680798f, 0.00836602133f, 0.00138193427f};
/* Gates whose sums are quantised can use these shorter fits. Their errors are under 3e-5 and 5e-4. */
enum { INT16_TERMS = 4, INT8_TERMS = 3 };
static const real shorter_series[][INT16_TERMS] = {{1.0f, 0.503682224f, 0.167005829f},
                                                   {1.0f, 0.500016528f, 0.167496282f, 0.0416100129f}};
#else
enum { MANTISSA_BITS = 52, EXPONENT_BIAS = 1023, ATANH_TERMS = 17 };
#define EXP_LIMIT 600.0
#define TANH_LIMIT 170.0
static const real expm1_series[] = {
    1.0,         1.0 / 2,      1.0 / 6,       1.0 / 24,       1.0 / 120,       1.0 / 720,       1.0 / 5040,
    1.0 / 40320, 1.0 / 362880, 1.0 / 3628800, 1.0 / 39916800, 1.0 / 479001600, 1.0 / 6227020800};
#endif

enum { ALL_TERMS = sizeof expm1_series / sizeof *expm1_series };

INLINE real coefficient(size_t term, size_t terms) {
#if REAL_BITS == 32
    if (terms < ALL_TERMS) return shorter_series[terms - INT8_TERMS][term];
#endif
    return (void)terms, expm1_series[term];
}

#define LN2 0.693147180559945309417

INLINE vec vec_clamp(vec x, real low, real high) {
    return vec_at_most(vec_at_least(x, vec_splat(low)), vec_splat(high));
}

/* Returns NaN if either operand is NaN. A float with every bit set is one. */
INLINE vec vec_larger(vec a, vec b) { return (vec)((vec_bits)vec_at_least(a, b) | (vec_bits)(b != b)); }

INLINE vec vec_abs(vec x) { return (vec)((vec_bits)x & ~(vec_bits)vec_splat((real)-0.0)); }

enum { MOST_AT_ONCE = ACCUMULATORS < 16 ? 4 : 6 };

/* Sets x = e^(rate * x) + offset, for `count` vectors with |rate * x| <= EXP_LIMIT and a rate of -1, 1 or 2.
 *
 * With rate * x = n ln 2 + r, this is 2^n (e^r - 1) + (2^n + offset), which keeps its relative precision
 * near zero when the offset is -1. The rate is folded into the constants. Each operation depends on the one
 * before, so the vectors take each in turn, which keeps the CPU's pipelines full. */
INLINE void exp_plus(vec *x, const size_t count, real rate, real offset, const size_t terms) {
    /* Adding this rounds n to an integer and leaves n's biased exponent in the low bits. */
    const real rounder = (real)((real_bits)3 << (MANTISSA_BITS - 1)) + EXPONENT_BIAS;
    vec shifted[MOST_AT_ONCE], series[MOST_AT_ONCE];
    UNROLL (at, count) shifted[at] = vec_fma(x[at], vec_splat(rate / (real)LN2), vec_splat(rounder));
    UNROLL (at, count) x[at] = vec_fma(shifted[at] - rounder, vec_splat((real)-LN2 / rate), x[at]);

    real scale = 1;
    UNROLL (term, terms) scale *= rate;
    UNROLL (at, count) series[at] = vec_splat(scale * coefficient(terms - 1, terms));
    UNROLL (done, terms - 1) {
        scale /= rate;
        UNROLL (at, count)
            series[at] = vec_fma(series[at], x[at], vec_splat(scale * coefficient(terms - 2 - done, terms)));
    }
    UNROLL (at, count) {
        vec power = (vec)((vec_bits)shifted[at] << MANTISSA_BITS);
        x[at] = vec_fma(power * x[at], series[at], power + offset);
    }
}

INLINE vec vec_exp_plus(vec x, real rate, real offset) {
    exp_plus(&x, 1, rate, offset, ALL_TERMS);
    return x;
}

/* Returns e^x + offset for x <= 0; below -EXP_LIMIT, e^x stays at e^-EXP_LIMIT. */
INLINE vec vec_decay_plus(vec x, real offset) { return vec_exp_plus(vec_clamp(x, -EXP_LIMIT, 0), 1, offset); }

INLINE vec vec_sigmoid(vec x) { return (real)1 / vec_exp_plus(vec_clamp(x, -EXP_LIMIT, EXP_LIMIT), -1, 1); }

/* x becomes the n of tanh(x) = n / (n + 2), left undivided so that gates can share a division. */
INLINE void tanh_numerators(vec *x, const size_t count, const size_t terms) {
    UNROLL (at, count) x[at] = vec_clamp(x[at], -TANH_LIMIT, TANH_LIMIT);
    exp_plus(x, count, 2, -1, terms);
}

INLINE vec vec_tanh(vec x) {
    tanh_numerators(&x, 1, ALL_TERMS);
    return x / (x + 2);
}

/* Returns 2 atanh(s) + offset, for |s| <= 1/3. */
INLINE vec twice_atanh_plus(vec s, vec offset) {
    vec series = {0};
    UNROLL (done, ATANH_TERMS)
        series = vec_fma(series, s * s, vec_splat(2 / (real)(2 * (ATANH_TERMS - done) - 1)));
    return vec_fma(series, s, offset);
}

/* Returns max(x, 0) + ln(1 + u) with u = e^-|x|, where ln(1 + u) = 2 atanh(u / (2 + u)). */
INLINE vec vec_softplus(vec x) {
    const vec u = vec_decay_plus(-vec_abs(x), 0);
    return twice_atanh_plus(u / (u + 2), vec_at_least(x, vec_splat(0)));
}
