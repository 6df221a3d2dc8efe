/* Pooling and depthwise convolution, with the channels across the lanes. A window's last vector spills into
 * the next window, which is why they go in rising order. */

typedef enum { TAKE_LARGEST, TAKE_SUM, TAKE_WEIGHTED_SUM } tap_rule;

enum { CHANNEL_VECTORS = 4 }; /* A tap waits for the one before, so several vectors take turns. */

INLINE void take_taps(const real *x, real *y, const int64_t *starts, size_t taps, const real *weights,
                      size_t channels, const size_t vectors, const tap_rule rule) {
    vec results[CHANNEL_VECTORS];
    UNROLL (at, vectors)
        results[at] = rule == TAKE_WEIGHTED_SUM ? vec_load(weights + at * LANES)
                                                : vec_splat(rule == TAKE_SUM ? 0 : -(real)__builtin_inf());
    for (size_t tap = 0; tap < taps; tap++) {
        if (starts[tap] < 0) continue;
        UNROLL (at, vectors) {
            const vec value = vec_load(x + starts[tap] + at * LANES);
            if (rule == TAKE_WEIGHTED_SUM)
                results[at] =
                    vec_fma(value, vec_load(weights + (1 + tap) * channels + at * LANES), results[at]);
            else
                results[at] = rule == TAKE_SUM ? results[at] + value : vec_larger(results[at], value);
        }
    }
    UNROLL (at, vectors) vec_store(y + at * LANES, results[at]);
}

INLINE void take_windows(lstmext_rows in, lstmext_rows out, size_t rows, const lstmext_op_spec *op,
                         const int64_t *starts, const real *weights, const tap_rule rule) {
    const size_t windows = op->groups, taps = op->size, channels = op->inner;
    for (size_t row = 0; row < rows; row++)
        for (size_t window = 0; window < windows; window++) {
            const real *x = row_of(in, row);
            real *y = row_of(out, row) + window * channels;
            const int64_t *own = starts + window * taps;
            for (size_t at = 0; at < channels;) {
                const real *factors = rule == TAKE_WEIGHTED_SUM ? weights + at : NULL;
                if (channels - at > (CHANNEL_VECTORS - 1) * LANES) {
                    take_taps(x + at, y + at, own, taps, factors, channels, CHANNEL_VECTORS, rule);
                    at += CHANNEL_VECTORS * LANES;
                } else {
                    take_taps(x + at, y + at, own, taps, factors, channels, 1, rule);
                    at += LANES;
                }
            }
        }
}

static void KERNEL(channelwise)(lstmext_rows in, lstmext_rows out, size_t rows, const lstmext_op_spec *op,
                                const int64_t *starts, const void *weights) {
    if (weights)
        take_windows(in, out, rows, op, starts, weights, TAKE_WEIGHTED_SUM);
    else if (op->operation == LSTMEXT_ADD)
        take_windows(in, out, rows, op, starts, NULL, TAKE_SUM);
    else
        take_windows(in, out, rows, op, starts, NULL, TAKE_LARGEST);
}
