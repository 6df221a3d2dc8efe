/* Activations, layer norm and merging, on scratch rows that are padded to whole vectors. */

static void softmax_row(real *row, size_t width, bool logarithm) {
    real top = row[0];
    for (size_t at = 1; at < width; at++) top = row[at] > top ? row[at] : top;
    vec sums = {0};
    for (size_t at = 0; at < width; at += LANES) {
        vec shifted = vec_load(row + at) - top, power = vec_decay_plus(shifted, 0);
        sums += vec_first(power, width - at, 0);
        vec_store(row + at, logarithm ? shifted : power);
    }
    real sum = vec_total(sums), log_sum = logarithm ? (real)__builtin_log(sum) : 0;
    for (size_t at = 0; at < width; at += LANES)
        vec_store(row + at, logarithm ? vec_load(row + at) - log_sum : vec_load(row + at) / sum);
}

#define FOR_EACH_X(result)                                                                                   \
    for (size_t at = 0; at < width; at += LANES) {                                                           \
        vec x = vec_load(row + at);                                                                          \
        vec_store(row + at, result);                                                                         \
    }                                                                                                        \
    break

static void activate_row(real *row, size_t width, const lstmext_activation *how) {
    const real alpha = (real)how->alpha, beta = (real)how->beta;
    const vec zero = {0};
    switch (how->function) {
    case LSTMEXT_IDENTITY: break;
    case LSTMEXT_SIGMOID: FOR_EACH_X(vec_sigmoid(x));
    case LSTMEXT_TANH: FOR_EACH_X(vec_tanh(x));
    case LSTMEXT_RELU: FOR_EACH_X(vec_at_least(x, zero));
    case LSTMEXT_LEAKY_RELU: FOR_EACH_X(VEC_WHERE(x < zero, x * alpha, x));
    case LSTMEXT_THRESHOLDED_RELU: FOR_EACH_X(VEC_WHERE(x <= alpha, zero, x));
    case LSTMEXT_ELU: FOR_EACH_X(VEC_WHERE(x < zero, vec_decay_plus(x, -1) * alpha, x));
    case LSTMEXT_SOFTSIGN: FOR_EACH_X(x / (vec_abs(x) + 1));
    case LSTMEXT_SOFTPLUS: FOR_EACH_X(vec_softplus(x));
    case LSTMEXT_HARD_SIGMOID: FOR_EACH_X(vec_clamp(x * alpha + beta, 0, 1));
    case LSTMEXT_AFFINE: FOR_EACH_X(x * alpha + beta);
    case LSTMEXT_SCALED_TANH: FOR_EACH_X(vec_tanh(x * beta) * alpha);
    case LSTMEXT_CLAMP: FOR_EACH_X(vec_clamp(x, alpha, beta));
    case LSTMEXT_SOFTMAX: softmax_row(row, width, false); break;
    case LSTMEXT_LOG_SOFTMAX: softmax_row(row, width, true); break;
    }
}

/* Two passes and this epsilon, as in TFLite. */
static void normalize_row(real *row, size_t width, const real *weights, const real *bias) {
    const double epsilon = 1e-8;
    vec sums = {0}, squares = {0};
    for (size_t at = 0; at < width; at += LANES) sums += vec_first(vec_load(row + at), width - at, 0);
    real mean = vec_total(sums) / (real)width;
    for (size_t at = 0; at < width; at += LANES) {
        vec offset = vec_first(vec_load(row + at) - mean, width - at, 0);
        squares = vec_fma(offset, offset, squares);
    }
    real scale = (real)(1 / __builtin_sqrt((double)vec_total(squares) / (double)width + epsilon));
    for (size_t at = 0; at < width; at += LANES) {
        vec standard = (vec_load(row + at) - mean) * scale;
        vec_store(row + at, vec_fma(standard, vec_load(weights + at), vec_load(bias + at)));
    }
}

static void KERNEL(activate)(lstmext_rows values, size_t rows, size_t width, const lstmext_activation *how) {
    for (size_t row = 0; row < rows; row++) activate_row(row_of(values, row), width, how);
}

static void KERNEL(merge)(lstmext_rows in, lstmext_rows out, size_t rows, size_t width, lstmext_merge mode) {
    const real scale = mode == LSTMEXT_AVERAGE ? (real)0.5 : 1;
    for (size_t row = 0; row < rows; row++)
        for (size_t at = 0; at < width; at += LANES) {
            vec a = vec_load(row_of(in, row) + at), b = vec_load(row_of(in, row) + width + at);
            vec_store(row_of(out, row) + at, mode == LSTMEXT_MULTIPLY ? a * b : (a + b) * scale);
        }
}
