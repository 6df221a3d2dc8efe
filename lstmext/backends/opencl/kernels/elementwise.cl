/* Kernels with a work-item for each element of `out`. Padding is left undefined until zero_padding. */

#define FIND_ELEMENT                                                                                         \
    const long place = get_global_id(0) / WIDTH(out), column = get_global_id(0) % WIDTH(out);                \
    const long step = place / batch, row = place % batch;                                                    \
    if (step >= steps) return

#define ELEMENT(name) VECTOR(name, step, row)[column]

/* ---- Moves ---- */

/* Columns past the width of `in` become zero, and so does everything if `in` is null. */
KERNEL copy(const long steps, const long batch, VIEW(out), VIEW(in)) {
    FIND_ELEMENT;
    ELEMENT(out) = in && column < WIDTH(in) ? ELEMENT(in) : 0;
}

/* An index of -1 gives zero. */
KERNEL gather(const long steps, const long batch, VIEW(out), VIEW(in), __global const long *indices) {
    FIND_ELEMENT;
    ELEMENT(out) = indices[column] < 0 ? 0 : VECTOR(in, step, row)[indices[column]];
}

KERNEL look_up(const long steps, const long batch, VIEW(out), VIEW(in), VIEW(table), const long rows) {
    FIND_ELEMENT;
    const real number = VECTOR(in, step, row)[column / WIDTH(table)];
    ELEMENT(out) = number > -1 && number < rows ? VECTOR(table, (long)number, 0)[column % WIDTH(table)] : NAN;
}

/* Returns the step that pads a sequence at `time`. */
INLINE long padding_step(long mode, long time, long length) {
    if (mode == EDGE || length == 1) return time < 0 ? 0 : length - 1;
    const long period = mode == WRAP ? length : 2 * (length - (mode == REFLECT));
    const long place = (time % period + period) % period;
    return place < length ? place : period - place - (mode == SYMMETRIC);
}

INLINE long anchor_of(long anchor, long source_length, long length, long needed) {
    const long lacking = max(needed - source_length, 0L);
    switch (anchor) {
    case END: return source_length - length;
    case LAST: return source_length - 1;
    case SAME: return -(lacking / 2);
    case SAME_LOWER: return -((lacking + 1) / 2);
    default: return 0;
    }
}

/* The width of `out` is that of all its taps. If there are tokens, they choose the steps of `in`, a table;
 * the host has checked them. */
KERNEL read_taps(const long steps, const long batch, VIEW(out), VIEW(in), __global const long *tokens,
                 const long4 tokens_layout, __global const long *lengths, __global const long *source_lengths,
                 const long4 taps, const long4 sizes, const real fill, const long mode) {
    FIND_ELEMENT;
    const long stride = taps.x, dilation = taps.y, offset = taps.z, anchor = taps.w;
    const long source_steps = sizes.x, size = sizes.y, pitch = sizes.z, hop = sizes.w;
    const long tap = column / WIDTH(in), feature = column % WIDTH(in);
    const long length = length_of(lengths, row, steps),
               source_length = length_of(source_lengths, row, source_steps);
    const long needed = (length - 1) * stride + (size - 1) * dilation + 1;
    long time = anchor_of(anchor, source_length, length, needed) + offset + step * stride + tap * dilation;
    if (mode != CONSTANT && source_length && (time < 0 || time >= source_length))
        time = padding_step(mode, time, source_length);
    real value = fill;
    if (time >= 0 && time < source_length)
        value = VECTOR(in, tokens ? *VECTOR(tokens, time, row) : time, row)[step * hop + feature];
    VECTOR(out, step, row)[tap * pitch + feature] = value;
}

/* A row that has no such step gets what an earlier piece of the call found, or zeros. */
KERNEL keep_step(const long steps, const long batch, VIEW(out), VIEW(in), VIEW(earlier),
                 __global const long *lengths, const long source_steps, const long index) {
    FIND_ELEMENT;
    const long length = length_of(lengths, row, source_steps), time = index < 0 ? length + index : index;
    ELEMENT(out) = time >= 0 && time < length ? VECTOR(in, time, row)[column]
                   : earlier                  ? ELEMENT(earlier)
                                              : 0;
}

KERNEL zero_padding(const long steps, const long batch, VIEW(out), __global const long *lengths,
                    const long kept) {
    FIND_ELEMENT;
    if (step >= length_of(lengths, row, kept)) ELEMENT(out) = 0;
}

/* ---- Arithmetic ---- */

KERNEL apply(const long steps, const long batch, VIEW(out), VIEW(in), const long function, const real alpha,
             const real beta) {
    FIND_ELEMENT;
    ELEMENT(out) = activate(ELEMENT(in), function, alpha, beta);
}

/* Unlike fmax, this keeps NaN. */
INLINE real larger(real a, real b) { return a > b || isnan(a) ? a : b; }

INLINE real operate(long operation, real a, real b) {
    switch (operation) {
    case ADD: return a + b;
    case SUBTRACT: return a - b;
    case MULTIPLY: return a * b;
    case DIVIDE: return a / b;
    case MAXIMUM: return larger(a, b);
    case MINIMUM: return -larger(-a, -b);
    case PRELU: return a < 0 ? a * b : a;
    case WHERE: return b != 0 ? a : 0;
    default: return NAN;
    }
}

KERNEL combine(const long steps, const long batch, VIEW(out), VIEW(a), VIEW(b), const long operation) {
    FIND_ELEMENT;
    ELEMENT(out) = operate(operation, VECTOR(a, step, row)[WIDTH(a) > 1 ? column : 0],
                           VECTOR(b, step, row)[WIDTH(b) > 1 ? column : 0]);
}

/* Takes a value into a running sum, with Kahan's compensation, or into a running maximum. */
INLINE real include(real total, real *excess, real value, bool sums) {
    if (!sums) return larger(total, value);
    const real term = value - *excess, after = total + term, error = (after - total) - term;
    *excess = isfinite(error) ? error : 0;
    return after;
}

KERNEL reduce_groups(const long steps, const long batch, VIEW(out), VIEW(in), const long sums,
                     const long argmax) {
    FIND_ELEMENT;
    const long size = WIDTH(in) / WIDTH(out);
    __global const real *x = VECTOR(in, step, row) + column * size;
    real total = *x, excess = 0;
    for (long at = 1; at < size; at++) total = include(total, &excess, x[at], sums);
    long index = 0;
    while (argmax && index < size && x[index] != total) index++;
    ELEMENT(out) = argmax && index < size ? index : total;
}

/* `weights` may be null. */
KERNEL channelwise(const long steps, const long batch, VIEW(out), VIEW(in), __global const long *starts,
                   __global const real *weights, const long taps, const long channels, const long sums) {
    FIND_ELEMENT;
    const long channel = column % channels;
    real total = weights ? weights[channel] : sums ? 0 : -INFINITY, excess = 0;
    for (long tap = 0; tap < taps; tap++) {
        const long start = starts[column / channels * taps + tap];
        if (start < 0) continue;
        const real value = VECTOR(in, step, row)[start + channel];
        total =
            include(total, &excess, weights ? value * weights[(1 + tap) * channels + channel] : value, sums);
    }
    ELEMENT(out) = total;
}

/* ---- What a row carries. `before` is its memory as the call found it. ---- */

/* Taps the memory and `in` as one sequence. Shifted by a row's length, that gives the row's next memory. */
KERNEL recall(const long steps, const long batch, VIEW(out), VIEW(in), VIEW(before),
              __global const long *shifts, const long shift, const long dilation) {
    FIND_ELEMENT;
    const long history = WIDTH(before) / WIDTH(in), feature = column % WIDTH(in);
    const long time = length_of(shifts, row, shift) + step + column / WIDTH(in) * dilation;
    ELEMENT(out) = time < history ? VECTOR(before, 0, row)[time * WIDTH(in) + feature]
                                  : VECTOR(in, time - history, row)[feature];
}

/* `out` is the next memory. It, `running` and `final` may be null. */
KERNEL accumulate(const long steps, const long batch, VIEW(out), VIEW(before), VIEW(in), VIEW(running),
                  VIEW(final), __global const long *lengths, const long source_steps, const long backward,
                  const long sums) {
    FIND_ELEMENT;
    const long length = length_of(lengths, row, source_steps);
    real total = ELEMENT(before), excess = sums ? VECTOR(before, 0, row)[WIDTH(out) + column] : 0;
    for (long visit = 0; visit < length; visit++) {
        const long time = backward ? length - 1 - visit : visit;
        total = include(total, &excess, VECTOR(in, time, row)[column], sums);
        if (running) VECTOR(running, time, row)[column] = total;
    }
    if (final) ELEMENT(final) = total;
    if (out) ELEMENT(out) = total;
    if (out && sums) VECTOR(out, 0, row)[WIDTH(out) + column] = excess;
}

/* Chooses a cell's first h or c. `before` and `after` say whether the row has started. */
KERNEL start(const long steps, const long batch, VIEW(out), VIEW(computed), VIEW(given), VIEW(before),
             VIEW(after)) {
    FIND_ELEMENT;
    ELEMENT(out) = computed && *VECTOR(before, 0, row) == 0 ? ELEMENT(computed) : given ? ELEMENT(given) : 0;
    if (after && column == 0) ELEMENT(after) = 1;
}
