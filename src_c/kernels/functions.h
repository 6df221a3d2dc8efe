/* The functions that need more than the bounded exponential of the gates. NaN in gives NaN out. */

/* This is erfc(z) e^(z^2) / t as a polynomial in 2t - 1, where t = 3 / (3 + z). It is a Chebyshev fit over
 * every z >= 0 at which erfc is a normal number; its error is under 2e-9, or 2e-16. */
#if REAL_BITS == 32
static const real erfc_series[] = {0.358002302f,     0.294464823f,   0.196742827f,     0.103488778f,
                                   0.0398423015f,    0.00894626505f, -0.000405982887f, -0.00102739031f,
                                   -0.000164542817f, 0.00011062094f};
#else
static const real erfc_series[] = {0.35800230236277997,    0.2944648177232963,      0.1967427857013407,
                                   0.10348908730004298,    0.03984258709703385,     0.008942411544977793,
                                   -0.0004041388996190037, -0.001011354035962223,   -0.00018276966681158197,
                                   9.225945611577136e-05,  3.585254190605073e-05,   -1.0133067034098796e-05,
                                   -5.81912686864812e-06,  1.582726666751469e-06,   9.125032037249545e-07,
                                   -3.297481137340332e-07, -1.2419240558445582e-07, 7.108610863694065e-08,
                                   7.285868156209347e-09,  -1.0273468193337542e-08, 1.680942297416864e-09};
#endif

#define ROOT_HALF 0.707106781186547524401

/* Squaring e^(x / 2) covers every x, and overflows and underflows where e^x does. */
INLINE vec vec_exp(vec x) {
    const vec root = vec_exp_plus(vec_clamp(x * (real)0.5, -EXP_LIMIT, EXP_LIMIT), 1, 0);
    return root * root;
}

/* With x = 2^n m and m between the roots of 1/2 and 2, ln m = 2 atanh((m - 1) / (m + 1)). */
INLINE vec vec_log(vec x) {
    const real_bits mantissa = ((real_bits)1 << MANTISSA_BITS) - 1;
    const vec_bits lowest = (vec_bits)vec_splat((real)ROOT_HALF);
    const vec_bits shifted = (vec_bits)x + ((vec_bits)vec_splat(1) - lowest);
    const vec integral = vec_splat((real)(mantissa + 1)); /* its low bits count in ones */
    const vec n = (vec)(shifted >> MANTISSA_BITS | (vec_bits)integral) - (integral + (real)EXPONENT_BIAS);
    const vec m = (vec)((shifted & mantissa) + lowest), infinity = vec_splat((real)__builtin_inf());
    const vec inside = vec_fma(n, vec_splat((real)LN2), twice_atanh_plus((m - 1) / (m + 1), vec_splat(0)));
    const vec outside = VEC_WHERE(x == 0, -infinity, VEC_WHERE(x < 0, vec_splat((real)__builtin_nan("")), x));
    return VEC_WHERE((x > 0) & (x < infinity), inside, outside);
}

INLINE vec erfc_of_size(vec x) {
    enum { TERMS = sizeof erfc_series / sizeof *erfc_series };
    const vec t = (real)3 / (vec_abs(x) + 3), u = vec_fma(t, vec_splat(2), vec_splat(-1));
    vec series = vec_splat(erfc_series[TERMS - 1]);
    UNROLL (done, TERMS - 1) series = vec_fma(series, u, vec_splat(erfc_series[TERMS - 2 - done]));
    return series * t * vec_exp(-x * x);
}

INLINE vec vec_erf(vec x) {
    const vec tail = erfc_of_size(x);
    return VEC_WHERE(x == 0, x, VEC_WHERE(x < 0, tail - 1, 1 - tail));
}

INLINE vec vec_gelu(vec x) {
    const vec tail = erfc_of_size(x * (real)ROOT_HALF) * (real)0.5;
    return x * VEC_WHERE(x < 0, tail, 1 - tail);
}

/* Returns x * sigmoid(z). The gates' sigmoid never reaches zero, which a large x would show. */
INLINE vec gated(vec x, vec z) { return x / (vec_exp(-z) + 1); }

INLINE vec vec_gelu_tanh(vec x) {
    const real twice_root = (real)1.5957691216057307118; /* of 2 / pi */
    return gated(x, x * vec_fma(x * x, vec_splat(twice_root * (real)0.044715), vec_splat(twice_root)));
}

INLINE vec vec_elu(vec x, real alpha) { return VEC_WHERE(x < 0, vec_decay_plus(x, -1) * alpha, x); }

INLINE vec vec_selu(vec x) { return vec_elu(x, (real)1.6732632423543772848) * (real)1.0507009873554804934; }

/* This compares the bits too, since a comparison of floats takes a denormal for zero. */
INLINE vec vec_differs(vec x, vec other) {
    const vec_bits sizes_differ = (vec_bits)((vec_bits)x << 1 != (vec_bits)other << 1);
    return vec_select((vec_bits)(x != other) | sizes_differ, vec_splat(1), vec_splat(0));
}
