/* Sums and maxima, and the norms built on them. A group's last vector spills into the next group, which is
 * why groups go in rising order. */

INLINE real sum_of(const real *x, size_t count) {
    vec sums = {0};
    for (size_t at = 0; at < count; at += LANES) sums += vec_first(vec_load(x + at), count - at);
    return vec_total(sums);
}

INLINE real largest_of(const real *x, size_t count) {
    real top = x[0];
    for (size_t at = 1; at < count; at++) top = x[at] > top || x[at] != x[at] ? x[at] : top;
    return top;
}

INLINE real index_of_largest(const real *x, size_t count) {
    const real top = largest_of(x, count);
    for (size_t at = 0; at < count; at++)
        if (x[at] == top) return (real)at;
    return top;
}

static void KERNEL(reduce)(lstmext_rows in, lstmext_rows out, size_t rows, const lstmext_op_spec *op) {
    const size_t groups = op->groups, size = op->size;
    const bool sums = op->operation == LSTMEXT_ADD, argmax = op->argmax;
    for (size_t row = 0; row < rows; row++)
        for (size_t group = 0; group < groups; group++) {
            const real *x = row_of(in, row) + group * size;
            row_of(out, row)[group] = sums     ? sum_of(x, size)
                                      : argmax ? index_of_largest(x, size)
                                               : largest_of(x, size);
        }
}

/* This takes the mean first and then the variance, as TFLite does. */
static void normalize_row(const real *x, real *y, size_t width, const real *weights, const real *bias,
                          double epsilon) {
    const real mean = sum_of(x, width) / (real)width;
    vec squares = {0};
    for (size_t at = 0; at < width; at += LANES) {
        const vec offset = vec_first(vec_load(x + at) - mean, width - at);
        squares = vec_fma(offset, offset, squares);
    }
    const real scale = (real)(1 / __builtin_sqrt((double)vec_total(squares) / (double)width + epsilon));
    for (size_t at = 0; at < width; at += LANES) {
        const vec standard = (vec_load(x + at) - mean) * scale;
        vec_store(y + at, vec_fma(standard, vec_load(weights + at), vec_load(bias + at)));
    }
}

static void KERNEL(normalize)(lstmext_rows in, lstmext_rows out, size_t rows, const lstmext_op_spec *op,
                              const void *weights, const void *bias) {
    for (size_t row = 0; row < rows; row++)
        for (size_t at = 0; at < op->source.width; at += op->size)
            normalize_row(row_of(in, row) + at, row_of(out, row) + at, op->size, weights, bias, op->epsilon);
}

static void softmax_row(const real *x, real *y, size_t width, bool logarithm) {
    const real top = largest_of(x, width);
    vec sums = {0};
    for (size_t at = 0; at < width; at += LANES) {
        const vec shifted = vec_load(x + at) - top, power = vec_decay_plus(shifted, 0);
        sums += vec_first(power, width - at);
        vec_store(y + at, logarithm ? shifted : power);
    }
    const real sum = vec_total(sums), log_sum = logarithm ? (real)__builtin_log(sum) : 0;
    for (size_t at = 0; at < width; at += LANES)
        vec_store(y + at, logarithm ? vec_load(y + at) - log_sum : vec_load(y + at) / sum);
}

static void KERNEL(softmax)(lstmext_rows in, lstmext_rows out, size_t rows, const lstmext_op_spec *op) {
    for (size_t row = 0; row < rows; row++)
        for (size_t at = 0; at < op->source.width; at += op->size)
            softmax_row(row_of(in, row) + at, row_of(out, row) + at, op->size, op->logarithm);
}

static void KERNEL(accumulate)(lstmext_rows in, lstmext_rows totals, size_t rows, size_t width,
                               lstmext_operation how) {
    const size_t padded = (width + LANES - 1) / LANES * LANES;
    for (size_t row = 0; row < rows; row++)
        for (size_t at = 0; at < width; at += LANES) {
            real *total = row_of(totals, row) + at;
            const vec x = vec_load(row_of(in, row) + at), before = vec_load(total);
            if (how == LSTMEXT_MAXIMUM) {
                vec_store(total, vec_larger(before, x));
                continue;
            }
            const vec term = x - vec_load(total + padded), after = before + term,
                      excess = (after - before) - term;
            vec_store(total, after);
            vec_store(total + padded,
                      VEC_WHERE(vec_abs(excess) < (real)__builtin_inf(), excess, vec_splat(0)));
        }
}
