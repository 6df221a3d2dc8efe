/* Functions of one or two values, element by element. */

INLINE vec vec_trunc(vec x) {
    for (size_t lane = 0; lane < LANES; lane++) x[lane] = (real)__builtin_trunc(x[lane]);
    return x;
}

#define FOR_EACH_X(result)                                                                                   \
    for (size_t row = 0; row < rows; row++)                                                                  \
        for (size_t at = 0; at < width; at += LANES) {                                                       \
            const vec x = vec_load(row_of(in, row) + at);                                                    \
            vec_store(row_of(out, row) + at, result);                                                        \
        }                                                                                                    \
    break

static void KERNEL(activate)(lstmext_rows in, lstmext_rows out, size_t rows, size_t width,
                             const lstmext_activation *how) {
    const real alpha = (real)how->alpha, beta = (real)how->beta;
    const vec zero = {0};
    switch (how->function) {
    case LSTMEXT_IDENTITY: FOR_EACH_X(x);
    case LSTMEXT_SIGMOID: FOR_EACH_X(vec_sigmoid(x));
    case LSTMEXT_TANH: FOR_EACH_X(vec_tanh(x));
    case LSTMEXT_RELU: FOR_EACH_X(vec_at_least(x, zero));
    case LSTMEXT_LEAKY_RELU: FOR_EACH_X(VEC_WHERE(x < zero, x * alpha, x));
    case LSTMEXT_THRESHOLDED_RELU: FOR_EACH_X(VEC_WHERE(x <= alpha, zero, x));
    case LSTMEXT_ELU: FOR_EACH_X(vec_elu(x, alpha));
    case LSTMEXT_SOFTSIGN: FOR_EACH_X(x / (vec_abs(x) + 1));
    case LSTMEXT_SOFTPLUS: FOR_EACH_X(vec_softplus(x));
    case LSTMEXT_HARD_SIGMOID: FOR_EACH_X(vec_clamp(x * alpha + beta, 0, 1));
    case LSTMEXT_AFFINE: FOR_EACH_X(x * alpha + beta);
    case LSTMEXT_SCALED_TANH: FOR_EACH_X(vec_tanh(x * beta) * alpha);
    case LSTMEXT_CLAMP: FOR_EACH_X(vec_clamp(x, alpha, beta));
    case LSTMEXT_GELU: FOR_EACH_X(vec_gelu(x));
    case LSTMEXT_GELU_TANH: FOR_EACH_X(vec_gelu_tanh(x));
    case LSTMEXT_SILU: FOR_EACH_X(gated(x, x));
    case LSTMEXT_SELU: FOR_EACH_X(vec_selu(x));
    case LSTMEXT_ERF: FOR_EACH_X(vec_erf(x));
    case LSTMEXT_EXP: FOR_EACH_X(vec_exp(x));
    case LSTMEXT_LOG: FOR_EACH_X(vec_log(x));
    case LSTMEXT_ABS: FOR_EACH_X(vec_abs(x));
    case LSTMEXT_SQUARE: FOR_EACH_X(x * x);
    case LSTMEXT_SQRT: FOR_EACH_X(vec_sqrt(x));
    case LSTMEXT_DIFFERS: FOR_EACH_X(vec_differs(x, vec_splat(alpha)));
    case LSTMEXT_TRUNC: FOR_EACH_X(vec_trunc(x));
    }
}

INLINE void activate_row(real *row, size_t width, const lstmext_activation *how) {
    KERNEL(activate)((lstmext_rows){row, 0}, (lstmext_rows){row, 0}, 1, width, how);
}

INLINE vec operand_at(lstmext_operand operand, size_t row, size_t column) {
    const real *values = row_of(operand.rows, row);
    return operand.width == 1 ? vec_splat(*values) : vec_load(values + column);
}

#define FOR_EACH_PAIR(result)                                                                                \
    for (size_t row = 0; row < rows; row++)                                                                  \
        for (size_t at = 0; at < width; at += LANES) {                                                       \
            const vec a = operand_at(first, row, at), b = operand_at(second, row, at);                       \
            vec_store(row_of(out, row) + at, result);                                                        \
        }                                                                                                    \
    break

static void KERNEL(combine)(lstmext_operand first, lstmext_operand second, lstmext_rows out, size_t rows,
                            lstmext_operation how) {
    const size_t width = first.width > second.width ? first.width : second.width;
    switch (how) {
    case LSTMEXT_ADD: FOR_EACH_PAIR(a + b);
    case LSTMEXT_SUBTRACT: FOR_EACH_PAIR(a - b);
    case LSTMEXT_MULTIPLY: FOR_EACH_PAIR(a * b);
    case LSTMEXT_DIVIDE: FOR_EACH_PAIR(a / b);
    case LSTMEXT_MAXIMUM: FOR_EACH_PAIR(vec_larger(a, b));
    case LSTMEXT_MINIMUM: FOR_EACH_PAIR(-vec_larger(-a, -b));
    case LSTMEXT_PRELU: FOR_EACH_PAIR(VEC_WHERE(a < 0, a * b, a));
    case LSTMEXT_WHERE: FOR_EACH_PAIR(VEC_WHERE(b != 0, a, vec_splat(0)));
    }
}
