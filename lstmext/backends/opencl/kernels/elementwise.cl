/* Kernels with a work-item for each element of `out`. Padding is left undefined until zero_padding. */

#define FIND_ELEMENT                                                                                         \
    const long vector = get_global_id(0) / WIDTH(out), column = get_global_id(0) % WIDTH(out);               \
    const long step = vector / batch, row = vector % batch;                                                  \
    if (step >= steps) return;                                                                               \
    __global real *result = VECTOR(out, step, row) + column

/* What `in` lacks is zero, and so is everything if it is null. */
KERNEL copy(const long steps, const long batch, VIEW(out), VIEW(in)) {
    FIND_ELEMENT;
    *result = in && column < WIDTH(in) ? VECTOR(in, step, row)[column] : 0;
}

/* The host has checked the tokens, and cleared those in the padding. */
KERNEL embed(const long steps, const long batch, VIEW(out), __global const long *tokens,
             const long4 tokens_layout, __global const real *table) {
    FIND_ELEMENT;
    *result = table[*VECTOR(tokens, step, row) * WIDTH(out) + column];
}

KERNEL keep_last(const long steps, const long batch, VIEW(out), VIEW(in), __global const long *lengths,
                 const long steps_in) {
    FIND_ELEMENT;
    const long length = length_of(lengths, row, steps_in);
    *result = length ? VECTOR(in, length - 1, row)[column] : 0;
}

KERNEL zero_padding(const long steps, const long batch, VIEW(out), __global const long *lengths) {
    FIND_ELEMENT;
    if (step >= lengths[row]) *result = 0;
}

enum { ADD, MULTIPLY, AVERAGE };

KERNEL merge(const long steps, const long batch, VIEW(out), VIEW(first), VIEW(second), const long mode) {
    FIND_ELEMENT;
    const real a = VECTOR(first, step, row)[column], b = VECTOR(second, step, row)[column];
    *result = mode == MULTIPLY ? a * b : mode == ADD ? a + b : (a + b) / 2;
}

#ifdef ACTIVATION
KERNEL apply(const long steps, const long batch, VIEW(out), VIEW(in)) {
    FIND_ELEMENT;
    *result = activate(VECTOR(in, step, row)[column], ACTIVATION);
}
#endif
