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

KERNEL gather(const long steps, const long batch, VIEW(out), VIEW(in), __global const long *indices) {
    FIND_ELEMENT;
    ELEMENT(out) = VECTOR(in, step, row)[indices[column]];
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
                 const long4 taps, const long4 sizes, const real fill) {
    FIND_ELEMENT;
    const long stride = taps.x, dilation = taps.y, offset = taps.z, anchor = taps.w;
    const long source_steps = sizes.x, size = sizes.y, pitch = sizes.z, hop = sizes.w;
    const long tap = column / WIDTH(in), feature = column % WIDTH(in);
    const long length = length_of(lengths, row, steps),
               source_length = length_of(source_lengths, row, source_steps);
    const long needed = (length - 1) * stride + (size - 1) * dilation + 1;
    const long time =
        anchor_of(anchor, source_length, length, needed) + offset + step * stride + tap * dilation;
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

KERNEL reduce_groups(const long steps, const long batch, VIEW(out), VIEW(in), const long4 sizes) {
    FIND_ELEMENT;
    const long size = sizes.x, inner = sizes.y, hop = sizes.z, sums = sizes.w;
    __global const real *first = VECTOR(in, step, row) + column / inner * hop + column % inner;
    real total = *first, excess = 0;
    for (long at = 1; at < size; at++) total = include(total, &excess, first[at * inner], sums);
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
