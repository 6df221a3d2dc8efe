/* A tiny cell's step is one chain of dependent operations, so any call or store in it adds to its time. Here
 * the sums stay in registers from the bias to h, in a copy of the loop for each number of them. */

enum { TINY_GROUPS = LANES < 16 ? 6 : 4, TINY_UNITS = TINY_GROUPS * LANES };

/* Adds `depth` values times their weights to `count` of the sums, and to the head's if it has weights. */
INLINE void add_terms(vec *sums, const size_t count, const real *values, size_t depth, const real *weights,
                      const size_t vectors, vec *head_sum, const real *head) {
#pragma GCC unroll 2
    for (size_t index = 0; index < depth; index++, weights += vectors * LANES) {
        const vec value = vec_splat(values[index]);
        UNROLL (at, count) sums[at] = vec_fma(value, vec_load(weights + at * LANES), sums[at]);
        if (head_sum) *head_sum = vec_fma(value, vec_load(head + index * PANEL), *head_sum);
    }
}

INLINE void finish_tiny_step(vec *z, const size_t vectors, real *c, real *h, bool leaves_h) {
    const size_t groups = (vectors + 3) / 4, pieces = (vectors + MOST_AT_ONCE - 1) / MOST_AT_ONCE;
    UNROLL (piece, pieces) {
        const size_t first = vectors * piece / pieces;
        tanh_numerators(z + first, vectors * (piece + 1) / pieces - first, ALL_TERMS);
    }
    vec new_c[TINY_GROUPS], output[TINY_GROUPS];
    UNROLL (at, groups) {
        const vec *gates = z + 4 * at;
        const size_t own = vectors - 4 * at < 4 ? vectors - 4 * at : 4;
        new_c[at] = next_c(vec_load(c + at * LANES), gate_of(gates, 0, own), gate_of(gates, 1, own),
                           gate_of(gates, 2, own));
        vec_store(c + at * LANES, new_c[at]);
        output[at] = gate_of(gates, 3, own);
    }
    if (leaves_h) {
        UNROLL (at, groups) vec_store(h + at * LANES, output[at]);
        return;
    }
    tanh_numerators(new_c, groups, ALL_TERMS);
    UNROLL (at, groups) vec_store(h + at * LANES, next_h(output[at], new_c[at]));
}

static __attribute__((noinline)) void finish_tiny_h(lstmext_rows c, lstmext_rows h, size_t rows,
                                                    size_t units) {
    for (size_t unit = 0; unit < units; unit += LANES)
        finish_h(corner_of(c, 0, unit), corner_of(h, 0, unit), rows, ALL_TERMS);
}

/* The head reads the same h as the next step's sums, so it is taken with those, one step late. A cell whose
 * sums outnumber the registers goes in two pieces, and one's gates are finished while the other is summed. */
INLINE void take_tiny_steps(const lstmext_stretch *job, const size_t vectors, const bool has_head) {
    const size_t inputs = job->cell->inputs, hidden = job->cell->hidden, rows = job->rows;
    const size_t step_rows = job->step_rows, end = job->steps * step_rows;
    const size_t pieces = vectors > ACCUMULATORS ? 2 : 1, cut = pieces > 1 ? (vectors + 7) / 8 * 4 : vectors;
    const real *bias = job->cell->by_depth, *input_weights = bias + vectors * LANES;
    const real *weights = input_weights + inputs * vectors * LANES,
               *head = has_head ? job->head->panels : NULL;
    const lstmext_rows x = job->x, h = job->h, c = job->c, y = job->y;
    const bool many = rows > 1;
    lstmext_rows previous = job->previous_h;
    for (size_t step = 0; step < end;
         previous = (lstmext_rows){row_of(h, step), h.stride}, step += step_rows) {
        for (size_t row = 0; row < rows; row++)
            UNROLL (piece, pieces) {
                const size_t column = piece * cut * LANES, count = piece ? vectors - cut : cut;
                const bool with_head = has_head && piece == pieces - 1;
                vec z[ACCUMULATORS], head_sum = with_head ? vec_load(job->head_bias) : vec_splat(0);
                UNROLL (at, count) z[at] = vec_load(bias + column + at * LANES);
                add_terms(z, count, row_of(x, step + row), inputs, input_weights + column, vectors, NULL,
                          NULL);
                add_terms(z, count, row_of(previous, row), hidden, weights + column, vectors,
                          with_head ? &head_sum : NULL, head);
                if (with_head && step) vec_store(row_of(y, step - step_rows + row), head_sum);
                finish_tiny_step(z, count, row_of(c, row) + column / 4, row_of(h, step + row) + column / 4,
                                 many);
            }
        if (many) finish_tiny_h(c, corner_of(h, step, 0), rows, hidden);
    }
}

/* A last group fills one, two or four vectors. */
#define TINY_SIZES(X)                                                                                        \
    X(1) X(2) X(4) X(5) X(6) X(8) X(9) X(10) X(12) X(13) X(14) X(16) X(17) X(18) X(20) X(21) X(22) X(24)

/* Each size has its own function, because GCC spills sums in one that has very many loops. */
#define TINY_LOOPS(vectors)                                                                                  \
    static __attribute__((noinline)) void KERNEL(tiny_##vectors)(const lstmext_stretch *job) {               \
        if (vectors > 4 * TINY_GROUPS) return;                                                               \
        if (job->head)                                                                                       \
            take_tiny_steps(job, vectors, true);                                                             \
        else                                                                                                 \
            take_tiny_steps(job, vectors, false);                                                            \
    }
TINY_SIZES(TINY_LOOPS)

#define TINY_ENTRY(vectors) [vectors] = KERNEL(tiny_##vectors),

static void KERNEL(tiny_steps)(const lstmext_stretch *job) {
    static void (*const loops[])(const lstmext_stretch *) = {TINY_SIZES(TINY_ENTRY)};
    const size_t hidden = job->cell->hidden, last = (hidden - 1) / LANES * LANES;
    loops[4 * (last + lstmext_plain_width(hidden - last, LANES)) / LANES](job);
    const size_t last_step = (job->steps - 1) * job->step_rows;
    for (size_t row = last_step; job->head && row < last_step + job->rows; row++) {
        vec sum = vec_load(job->head_bias);
        add_terms(NULL, 0, row_of(job->h, row), hidden, job->head->panels, 0, &sum, job->head->panels);
        vec_store(row_of(job->y, row), sum);
    }
}
